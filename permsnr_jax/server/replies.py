"""What we read of a completion. Any other field, such as hidden reasoning, is left out."""

import json
from typing import Any, Literal

from pydantic import BaseModel, Field

_ENDINGS = Literal[
    "stop",
    "length",
    "tool_calls",
    "function_call",
    "content_filter",
    "eos",
    "eos_token",
    "stop_sequence",
]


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


class _Token(BaseModel):
    token: str
    logprob: float | None
    top_logprobs: "list[_Token] | None" = None


class _Logprobs(BaseModel):
    content: list[_Token] | None = None  # for a chat, and from llama.cpp for any prompt
    top_logprobs: list[dict[str, float | None] | None] | None = None


class _Choice(BaseModel):
    finish_reason: _ENDINGS  # a server that gave up says "error" or "abort"
    message: _Message = _Message()
    text: str | None = None
    logprobs: _Logprobs | None = None


class _Usage(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class Reply(BaseModel):
    choices: list[_Choice] = Field(min_length=1)
    model: str | None = None
    usage: _Usage | None = None

    @property
    def finished(self) -> bool:
        return self.choices[0].finish_reason != "length"

    @property
    def prompt_tokens(self) -> int:
        """0 where the server does not count them."""
        return (self.usage and self.usage.prompt_tokens) or 0

    @property
    def new_tokens(self) -> int:
        return (self.usage and self.usage.completion_tokens) or 0

    @property
    def text(self) -> str:
        """With each call as most templates spell it, so that it can be marked like any other."""
        choice = self.choices[0]
        words = choice.message.content or choice.text or ""
        if isinstance(words, list):
            words = "".join(str(part["text"]) for part in words if part.get("type") == "text")
        functions: list[_Function | None] = [
            call.function for call in choice.message.tool_calls or ()
        ]
        called = filter(None, functions or [choice.message.function_call])
        calls = (f"<tool_call>{json.dumps(call.model_dump())}</tool_call>" for call in called)
        return "\n".join(filter(None, [words, *calls]))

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
