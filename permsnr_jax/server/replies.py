"""What we read of a completion."""

import re
from typing import Any, Self

from pydantic import BaseModel, Field, model_validator

_CUT_OFF = re.compile(r"length|max|limit|exceed|cancel|timeout|insufficient", re.I)
_FILTERED = re.compile(r"filter|refus|safety|recitation|prohibited|block|guardrail|sensitive", re.I)
_UNKNOWN = -9999  # what OpenAI gives a token that is not among the likeliest


class _Function(BaseModel):
    name: str
    arguments: Any = None


class _Call(BaseModel):
    function: _Function


class _Message(BaseModel):
    content: str | list[dict[str, Any]] | None = None
    tool_calls: list[_Call] | None = None
    function_call: _Function | None = None  # the older form
    refusal: str | None = None
    reasoning: Any = None  # servers have these two names for it
    reasoning_content: Any = None


class _Token(BaseModel):
    token: str
    logprob: float | None
    top_logprobs: "list[_Token] | None" = None


class _Logprobs(BaseModel):
    content: list[_Token] | None = None  # for a chat, and from llama.cpp for any prompt
    top_logprobs: list[dict[str, float | None] | None] | None = None


class _Choice(BaseModel):
    finish_reason: str | None = None
    message: _Message = _Message()
    text: str | None = None
    logprobs: _Logprobs | None = None

    @model_validator(mode="after")
    def _refuse_failure(self) -> Self:
        is_empty = not self.model_fields_set & {"finish_reason", "message", "text"}
        if is_empty or re.search("abort|error", self.finish_reason or "", re.I):
            raise ValueError("the server gave up")
        return self


class _Usage(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class Reply(BaseModel):
    choices: list[_Choice] = Field(min_length=1)
    model: str | None = None
    usage: _Usage | None = None
    system_fingerprint: str | None = None

    def is_cut_off(self, limit: int) -> bool:
        reason = self.choices[0].finish_reason
        return bool(_CUT_OFF.search(reason)) if reason else self.new_tokens >= limit

    @property
    def is_filtered(self) -> bool:
        choice = self.choices[0]
        return bool(choice.message.refusal or _FILTERED.search(choice.finish_reason or ""))

    @property
    def has_reasoning(self) -> bool:
        """Whether the server kept some thinking apart from the text."""
        message = self.choices[0].message
        parts = message.content if isinstance(message.content, list) else []
        has_part = any(part.get("type") == "thinking" for part in parts)
        return has_part or bool(str(message.reasoning or message.reasoning_content or "").strip())

    @property
    def prompt_tokens(self) -> int:
        """0 where the server does not count them."""
        return (self.usage and self.usage.prompt_tokens) or 0

    @property
    def new_tokens(self) -> int:
        return (self.usage and self.usage.completion_tokens) or 0

    @property
    def text(self) -> str:
        choice = self.choices[0]
        words = choice.message.content or choice.text or ""
        if isinstance(words, list):
            return "".join(str(part["text"]) for part in words if part.get("type") == "text")
        return words

    @property
    def calls(self) -> list[dict[str, Any]]:
        message = self.choices[0].message
        functions = [call.function for call in message.tool_calls or ()]
        functions += [message.function_call] if message.function_call and not functions else []
        return [{"name": f.name, "arguments": f.arguments or "{}"} for f in functions]

    @property
    def top_tokens(self) -> dict[str, float]:
        """The log-probabilities of the likeliest first tokens."""
        found = self.choices[0].logprobs or _Logprobs()
        pairs = [*((found.top_logprobs or [None])[0] or {}).items()]
        if found.content:
            pairs = [(token.token, token.logprob) for token in found.content[0].top_logprobs or ()]
        # Some servers show a token as its vocabulary does, with a mark for the space.
        spaces = str.maketrans("\u0120\u2581", "  ")
        known = [(t.translate(spaces), p) for t, p in pairs if p is not None and p > _UNKNOWN]
        return dict(sorted(known, key=lambda pair: pair[1]))  # of two equal texts, the likelier
