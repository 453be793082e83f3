"""From a prompt to a request, and from the reply to a response or the choices' scores."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from permsnr_jax.config.fields import PromptOptions, Sampling
from permsnr_jax.errors import ModelError, UnansweredError
from permsnr_jax.models.catalog import SERVER
from permsnr_jax.server.client import Client, RefusedError
from permsnr_jax.server.replies import Reply
from permsnr_jax.tasks.calls import safe_name
from permsnr_jax.tasks.items import Messages, split_tools
from permsnr_jax.tasks.problem import Answer, gap_after

GENERATE_INSTEAD = "set task.score=auto and sampling.max_new_tokens, or run it locally"

_TOP_TOKENS, _FEWER_TOP_TOKENS = 20, 5  # OpenAI's limits for a chat, and for bare text


class Question(NamedTuple):
    messages: Messages
    choices: Sequence[Answer]  # to be scored; without any, a response is wanted
    new_tokens: int
    seed: int


class Response(NamedTuple):
    text: str
    finished: bool
    tokens: int


class ServedModel:
    def __init__(
        self, client: Client, name: str, sampling: Sampling, prompt: PromptOptions
    ) -> None:
        self._client = client
        self._name = name.removeprefix(SERVER)
        self._prompt = prompt
        self._limit_field = "max_tokens"
        self._top_tokens = _TOP_TOKENS
        # OpenAI's API has no top_k, so only one that the user has chosen is sent.
        self.sampling = replace(sampling, top_k=0) if sampling.top_k == Sampling.top_k else sampling

    def ask(self, question: Question) -> Reply:
        return self._client.complete(self._body(question))

    def probe(self, question: Question) -> Reply:
        """As `ask`, for the first question of its kind. Checks what servers may silently ignore."""
        try:
            reply = self._client.complete(self._body(question), is_first=True)
        except RefusedError as error:
            if "max_completion_tokens" in str(error) and self._limit_field == "max_tokens":
                self._limit_field = "max_completion_tokens"
            elif "logprobs" in str(error) and self._top_tokens == _TOP_TOKENS:
                self._top_tokens = _FEWER_TOP_TOKENS
            else:
                raise
            return self.probe(question)
        asked, served = self._name.lower(), (reply.model or self._name)
        is_other = asked not in served.lower() and served.lower() not in asked
        if is_other and self._client.has_only(served):
            raise ModelError(f"the server has only {served}; name it {SERVER}{served}")
        if question.choices and len(reply.top_tokens) < 2 and not reply.is_filtered:
            raise ModelError(f"the server gives no top log-probabilities; {GENERATE_INSTEAD}")
        tools, messages = split_tools(question.messages)
        if tools and reply.prompt_tokens and "<tool_call>" not in reply.text:
            without = self.ask(question._replace(messages=messages, new_tokens=16))
            if without.prompt_tokens == reply.prompt_tokens:
                raise ModelError("its chat template ignores tools; serve one that shows them")
        return reply

    def response(self, question: Question, reply: Reply) -> Response:
        """A cut-off response counts as having reached the limit, however the server counts."""
        text = reply.text
        limit = question.new_tokens
        stops = [text.index(stop) for stop in self.sampling.stop if stop in text]
        if reply.is_cut_off(limit) and not stops:
            return Response(text, False, limit)
        return Response(text[: min(stops, default=None)], True, min(reply.new_tokens, limit - 1))

    def scores(self, question: Question, reply: Reply) -> list[float | None]:
        """None for a choice that is not among the likeliest tokens."""
        if not (top := reply.top_tokens) and (reply.text or reply.is_cut_off(1)):
            raise UnansweredError(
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

    def _body(self, question: Question) -> dict[str, Any]:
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
        if not question.choices:
            return body | {self._limit_field: question.new_tokens} | self._values(question.seed)
        body |= {self._limit_field: 1, "temperature": 0}
        if self._prompt.chat:
            return body | {"logprobs": True, "top_logprobs": self._top_tokens}
        return body | {"logprobs": self._top_tokens}

    def _values(self, seed: int) -> dict[str, Any]:
        sampling = self.sampling
        values: dict[str, Any] = {"temperature": sampling.temperature}
        if sampling.temperature:
            values["seed"] = seed
            values |= {"top_p": sampling.top_p} if sampling.top_p < 1 else {}
            values |= {"top_k": sampling.top_k} if sampling.top_k else {}
        if sampling.repetition_penalty != 1:  # as vLLM and llama.cpp call it
            names = "repetition_penalty", "repeat_penalty"
            values |= dict.fromkeys(names, sampling.repetition_penalty)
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
