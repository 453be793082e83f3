"""From a prompt to a request, and from the reply to a response or the choices' scores."""

import contextlib
import functools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from permsnr_jax.config.fields import PromptOptions, Sampling
from permsnr_jax.errors import ModelError
from permsnr_jax.models.catalog import SERVER
from permsnr_jax.server.client import PROMPT_ERRORS, Client, FailedError, RefusedError
from permsnr_jax.server.replies import Reply
from permsnr_jax.server.window import Window
from permsnr_jax.tasks.calls import safe_name
from permsnr_jax.tasks.items import Messages, split_tools
from permsnr_jax.tasks.problem import Answer, gap_after
from permsnr_jax.tasks.thinking import holds_thoughts

GENERATE_INSTEAD = "set task.score=auto and sampling.max_new_tokens, or run it locally"

_IGNORES_KEYWORDS = (
    "the server ignores prompt.template_kwargs; set those values on the server, and drop the field"
)
_TOP_TOKENS, _FEWER_TOP_TOKENS = 20, 5  # OpenAI's limits for a chat, and for bare text
_PENALTIES = ("repetition_penalty", "repeat_penalty")  # as vLLM and llama.cpp call it
_BEYOND_OPENAI = ("top_k", *_PENALTIES)
_OPTIONAL = (*_BEYOND_OPENAI, "top_p", "seed", "stop")
_OLLAMA = "fp_ollama"  # it passes over what OpenAI's API lacks, and says nothing


class Question(NamedTuple):
    messages: Messages
    choices: Sequence[Answer]  # to be scored; without any, a response is wanted
    new_tokens: int
    seed: int


@dataclass(frozen=True)
class Dialect:
    """How a server wants to be asked, as its refusals show."""

    dropped: frozenset[str]  # optional values
    limit_field: str = "max_tokens"
    top_tokens: int = _TOP_TOKENS
    names_effort: bool = False  # it needs reasoning_effort to keep a model from thinking

    def after(self, refusal: str, body: dict[str, Any]) -> "Dialect":
        """The next to try. It is the same where nothing is left to change."""
        if "max_completion_tokens" in refusal and self.limit_field == "max_tokens":
            return replace(self, limit_field="max_completion_tokens")
        if "logprobs" in refusal and self.top_tokens == _TOP_TOKENS:
            return replace(self, top_tokens=_FEWER_TOP_TOKENS)
        said = re.findall(r"\w+", refusal.rpartition(";")[0])
        named = [word for word in said if word in _OPTIONAL and word in body]
        if "temperature" in said and body.get("temperature") == 1:  # the API's own default
            named.append("temperature")
        return replace(self, dropped=self.dropped.union(named[:1] or body.keys() & _BEYOND_OPENAI))


class ServedModel:
    def __init__(
        self,
        client: Client,
        name: str,
        sampling: Sampling,
        prompt: PromptOptions,
        dropped: Iterable[str],
    ) -> None:
        self._client = client
        self._name = name.removeprefix(SERVER)
        self._prompt = prompt
        self._sampling = sampling
        self._window = Window()
        self.dialect = Dialect(frozenset(dropped))

    def applied(self) -> dict[str, Any]:
        """The sampling values to store, with None for those that the server did not take."""
        dropped = {name for name in self.dialect.dropped if name in self._values(seed=0)}
        dropped -= {"stop"}  # we cut the text ourselves
        if not dropped.issuperset(_PENALTIES):
            dropped -= set(_PENALTIES)
        names = sorted(dropped - {"repeat_penalty"})
        values = self._sampling.values()
        return (
            values
            | dict.fromkeys(values.keys() & dropped - {"temperature"})
            | {"dropped": names or None}
        )

    def ask(self, question: Question) -> Reply:
        reply = self._client.complete(self._body(question, self.dialect))
        if self._thinks_unasked(reply):
            raise ModelError(_IGNORES_KEYWORDS)
        self._check_window(question, reply)
        return reply

    def probe(self, question: Question) -> Reply:
        """As `ask`, for the first question of its kind. Checks what servers may silently ignore."""
        reply, self.dialect = self._first_reply(question, self.dialect)
        asked, served = self._name.lower(), (reply.model or self._name)
        is_other = asked not in served.lower() and served.lower() not in asked
        if is_other and self._client.has_only(served):
            raise ModelError(f"the server has only {served}; name it {SERVER}{served}")
        if reply.system_fingerprint == _OLLAMA:
            if dict(self._prompt.template_kwargs).keys() - {"enable_thinking"}:
                raise ModelError(_IGNORES_KEYWORDS)
            self.dialect = replace(self.dialect, dropped=self.dialect.dropped.union(_BEYOND_OPENAI))
        if question.choices and len(reply.top_tokens) < 2 and not reply.is_filtered:
            raise RefusedError(f"the server gives no top log-probabilities; {GENERATE_INSTEAD}")
        self._check_window(question, reply)
        tools, messages = split_tools(question.messages)
        if tools and reply.prompt_tokens and not reply.calls:
            with contextlib.suppress(*PROMPT_ERRORS):
                if self._count(question, messages) == reply.prompt_tokens:
                    raise ModelError("its chat template ignores tools; serve one that shows them")
        return reply

    def _first_reply(self, question: Question, dialect: Dialect) -> tuple[Reply, Dialect]:
        body = self._body(question, dialect)
        try:
            reply = self._client.complete(body, is_first=True)
        except RefusedError as error:
            if dialect.names_effort and "reasoning_effort" in str(error):
                raise ModelError(_IGNORES_KEYWORDS) from None
            if (other := dialect.after(str(error), body)) == dialect:
                raise
            return self._first_reply(question, other)
        if not self._thinks_unasked(reply):
            return reply, dialect
        if dialect.names_effort:
            raise ModelError(_IGNORES_KEYWORDS)
        return self._first_reply(question, replace(dialect, names_effort=True))

    def _thinks_unasked(self, reply: Reply) -> bool:
        is_off = dict(self._prompt.template_kwargs).get("enable_thinking") is False
        return is_off and (reply.has_reasoning or holds_thoughts(reply.text))

    def _check_window(self, question: Question, reply: Reply) -> None:
        count = functools.partial(self._count, question)
        self._window.check(question.messages, reply.prompt_tokens, count)

    def _count(self, question: Question, messages: Messages) -> int:
        """With the question's own limit, because some servers refuse a small one."""
        body = self._body(question._replace(messages=messages), self.dialect)
        return self._client.complete(body, is_first=True).prompt_tokens

    def response(self, question: Question, reply: Reply) -> dict[str, Any]:
        """A cut-off response counts as having reached the limit, however the server counts."""
        text = reply.text
        limit = question.new_tokens
        stops = [text.index(stop) for stop in self._sampling.stop if stop in text]
        finished = bool(stops) or not reply.is_cut_off(limit)
        tokens = min(reply.new_tokens, limit - 1) if finished else limit
        rare = {"calls": reply.calls, "reasoned": reply.has_reasoning}
        found = {"text": text[: min(stops, default=None)], "finished": finished, "tokens": tokens}
        return found | {name: value for name, value in rare.items() if value}

    def scores(self, question: Question, reply: Reply) -> list[float | None]:
        """None for a choice that is not among the likeliest tokens."""
        if not (top := reply.top_tokens) and (reply.text or reply.is_cut_off(1)):
            raise FailedError(
                "a reply lacks its log-probabilities; run the same command to continue"
            )
        gap = "" if self._prompt.chat else gap_after(question.messages[-1]["content"])
        spelt = [f"{gap}{choice}" for choice in question.choices]
        likeliest = max(top, key=top.__getitem__, default="")
        for choice, token in zip(question.choices, spelt, strict=True):
            is_split = likeliest and token.startswith(likeliest) and token not in top
            if is_split and not is_letter(choice):
                raise ModelError(
                    f"the choice {choice} is several of its tokens; {GENERATE_INSTEAD}"
                )
        if not top.keys() & spelt:  # a template may want a space first, or a server may drop it
            top = {gap + token.strip(" "): score for token, score in top.items()}
        return list(map(top.get, spelt))

    def _body(self, question: Question, dialect: Dialect) -> dict[str, Any]:
        tools, messages = split_tools(question.messages)
        body: dict[str, Any] = {"model": self._name}
        if self._prompt.chat:
            body["messages"] = list(map(_with_safe_names, messages))
        else:
            body["prompt"] = "\n".join(message["content"] for message in messages)
        if tools:
            body["tools"] = list(map(_safely_named, tools))
        if self._prompt.template_kwargs:
            body["chat_template_kwargs"] = dict(self._prompt.template_kwargs)
        if dialect.names_effort:
            body["reasoning_effort"] = "none"
        if not question.choices:
            values = self._values(question.seed).items()
            body[dialect.limit_field] = question.new_tokens
            return body | {name: value for name, value in values if name not in dialect.dropped}
        body |= {dialect.limit_field: 1, "temperature": 0}
        if self._prompt.chat:
            return body | {"logprobs": True, "top_logprobs": dialect.top_tokens}
        return body | {"logprobs": dialect.top_tokens}

    def _values(self, seed: int) -> dict[str, Any]:
        """Our defaults are sent too, or a server would take the checkpoint's."""
        sampling = self._sampling
        values: dict[str, Any] = {"temperature": sampling.temperature}
        if sampling.temperature:
            values |= {"seed": seed, "top_p": sampling.top_p, "top_k": sampling.top_k}
        values |= dict.fromkeys(_PENALTIES, sampling.repetition_penalty)
        return values | ({"stop": list(sampling.stop)} if sampling.stop else {})


def is_letter(choice: Answer) -> bool:
    """Every tokenizer has such a choice as one token."""
    return isinstance(choice, str) and len(choice) == 1 and choice.isascii() and choice.isalpha()


def _safely_named(tool: dict[str, Any]) -> dict[str, Any]:
    return tool | {"function": tool["function"] | {"name": safe_name(tool["function"]["name"])}}


def _with_safe_names(message: dict[str, Any]) -> dict[str, Any]:
    if "tool_calls" not in message:
        return message
    return message | {"tool_calls": list(map(_safely_named, message["tool_calls"]))}
