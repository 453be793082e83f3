"""A loaded model, for use from Python."""

import functools
import operator
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from permsnr_jax.backend import Aids, Generation, Loaded, Request, Workload, check_context
from permsnr_jax.commands.backends import EitherBackend
from permsnr_jax.config.fields import Config, Sampling, check_seed
from permsnr_jax.config.reading import build
from permsnr_jax.engine.memory import request_gpu_memory
from permsnr_jax.engine.mesh import request_cpu_devices
from permsnr_jax.errors import ModelError, UsageError, one_line
from permsnr_jax.models.chat import Chat, Prompt, check_keywords, is_conversation
from permsnr_jax.models.checkpoint import Checkpoint
from permsnr_jax.models.choices import lone_choices
from permsnr_jax.models.sampling import resolve_sampling
from permsnr_jax.models.sources import locate
from permsnr_jax.tasks.problem import Answer

# `load` has seen no prompt yet, so it reserves memory for about the size of the paper's study.
_TYPICAL_WORK = Workload(prompts=5000, longest=320, prefix=64, new_tokens=1024)

Spans = Sequence[tuple[int, int]]
Choices = Collection[Answer] | Sequence[Collection[Answer]]


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: list[int]  # without the stop token
    finished: bool  # False where the token limit or the context length cut it off


class Model:
    """Made by `load`. A prompt is a list of chat messages, a string, or a list of token ids."""

    def __init__(self, checkpoint: Checkpoint, chat: Chat, loaded: Loaded) -> None:
        self._checkpoint = checkpoint
        self._chat = chat
        self._loaded = loaded

    def pool(
        self, prompts: Sequence[Prompt], spans: Sequence[Spans] | None = None, **wording: Any
    ) -> np.ndarray:
        """Hidden states, averaged over tokens: [prompts, layers + 1, width], float32.

        `spans` gives each prompt equally many (start, end) ranges of its `tokens`, the end left
        out. The result is then [prompts, spans, layers + 1, width].
        It takes `system`, `suffix` and `template_kwargs` as `generate` does.
        """
        tokens = self._encode(prompts, **wording)
        outline = self._checkpoint.outline
        ranges = [()] * len(tokens) if spans is None else _checked_spans(spans, tokens)
        count = 1 + len(ranges[0]) if ranges else 1
        pooled = np.empty((0, count, outline.layers + 1, outline.width), np.float32)
        for outcome in self._loaded.run(list(map(Request, tokens, ranges)), None):
            if not len(pooled):  # transformers may return another number of layers than expected
                pooled = np.empty((len(tokens), *outcome.pooled.shape), np.float32)
            pooled[outcome.index] = outcome.pooled
        return pooled[:, 0] if spans is None else pooled[:, 1:]

    def score(self, prompts: Sequence[Prompt], choices: Choices, **wording: Any) -> np.ndarray:
        """[prompts, choices]: the log-likelihood of each choice, as task.score=loglik gives it.

        `choices` is one list for all prompts, or a list for each. Shorter lists end in -inf.
        It takes `system`, `suffix` and `template_kwargs` as `generate` does.
        """
        prompts = list(prompts) if isinstance(prompts, Iterator) else prompts
        chat, prompts = self._worded(prompts, **wording)
        tokens = chat.encode(prompts)
        lists = _checked_choices(choices, len(tokens))
        in_reply = lone_choices(chat)
        in_text = lone_choices(chat.using((), template=False))
        requests = []
        for prompt, ids, offered in zip(prompts, tokens, lists, strict=True):
            if is_conversation(prompt):
                continuations = in_reply(chat.render(prompt), offered)  # type: ignore[arg-type]
            else:
                text = prompt if isinstance(prompt, str) else chat.decode(ids.tolist())
                continuations = in_text(_checked_ending(text), offered)
            requests.append(Request(ids, continuations=continuations))
        check_context(requests, self._checkpoint.outline.context)
        scores = np.full((len(lists), max(map(len, lists), default=0)), -np.inf)
        for outcome in self._loaded.run(requests, None):
            scores[outcome.index, : len(outcome.scores)] = outcome.scores
        return scores

    def tokens(self, prompt: Prompt, **wording: Any) -> list[str]:
        """The text of each token that the model reads, for choosing `spans`."""
        return [self._chat.decode([token]) for token in self._encode([prompt], **wording)[0]]

    def generate(
        self,
        prompts: Sequence[Prompt],
        *,
        max_new_tokens: int = Sampling.max_new_tokens,
        temperature: float = Sampling.temperature,
        top_k: int = Sampling.top_k,
        top_p: float = Sampling.top_p,
        repetition_penalty: float = Sampling.repetition_penalty,
        preset: str = Sampling.preset,
        stop: str | Sequence[str] = (),
        seed: int = 0,
        system: str | None = None,
        suffix: str = "",
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[Reply]:
        """One reply a prompt. Its random draws depend on the seed and its place in the list.

        `system`, `suffix` and `template_kwargs` are for prompts that are lists of messages.
        """
        stops = (stop,) if isinstance(stop, str) else tuple(stop)
        values = temperature, top_k, top_p, repetition_penalty, preset, max_new_tokens
        sampling = Sampling(*values, stops)
        check_seed(seed)
        tokens = self._encode(
            prompts, system=system, suffix=suffix, template_kwargs=template_kwargs
        )
        if not max_new_tokens:
            return [Reply("", [], False) for _ in tokens]
        generation = Generation(
            resolve_sampling(sampling, self._checkpoint.generation_config),
            self._chat.stop_tokens,
            np.array([(seed, index, 0) for index in range(len(tokens))], np.uint32),
            functools.partial(self._chat.holds, stops) if stops else None,
        )
        replies = {
            outcome.index: Reply(*self._chat.response(outcome.tokens, outcome.finished, stops))
            for outcome in self._loaded.run(list(map(Request, tokens)), generation)
        }
        return [replies[index] for index in range(len(tokens))]

    def _encode(self, prompts: Sequence[Prompt], **wording: Any) -> list[np.ndarray]:
        chat, prompts = self._worded(prompts, **wording)
        return chat.encode(prompts)

    def _worded(
        self,
        prompts: Sequence[Prompt],
        system: str | None = None,
        suffix: str = "",
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> tuple[Chat, Sequence[Prompt]]:
        def worded(messages: Any) -> Prompt:
            if not is_conversation(messages):
                raise UsageError(
                    "system, suffix and template_kwargs need prompts that are messages"
                )
            *earlier, last = messages
            if system is not None:
                earlier = [message for message in earlier if message["role"] != "system"]
                earlier[:0] = [{"role": "system", "content": system}] if system else []
            return [
                *earlier,
                {**last, "content": "\n\n".join(filter(None, [last["content"], suffix]))},
            ]

        if system is not None or suffix or template_kwargs:
            prompts = list(map(worded, prompts))
        check_keywords(keywords := (template_kwargs or {}).items(), [self._chat])
        return self._chat.using(keywords), prompts


def _checked_choices(choices: Any, prompts: int) -> list[tuple[Answer, ...]]:
    def is_list(values: Any) -> bool:  # a set has no order to give the scores in
        return isinstance(values, Collection) and not isinstance(
            values, str | bytes | set | frozenset
        )

    def is_choice(value: Any) -> bool:
        return isinstance(value, Real) or (isinstance(value, str) and value == value.strip() != "")

    is_shared = is_list(choices) and not any(map(is_list, choices))
    lists = [choices] * prompts if is_shared else choices
    if not (is_list(lists) and len(lists) == prompts and all(map(is_list, lists))):
        raise UsageError("choices must be one list for all prompts, or a list for each")
    for number, offered in enumerate(lists):
        if not (all(map(is_choice, offered)) and len({*map(str, offered)}) == len(offered) > 0):
            raise UsageError(
                f"prompt {number} has the choices {one_line(repr(offered), 80)}; give distinct "
                "texts with no space around them, which is added where it belongs"
            )
    return [tuple(map(str, offered)) for offered in lists]


def _checked_ending(text: str) -> str:
    if text.endswith(" "):
        raise UsageError("a prompt ends in a space, which belongs to the choice's token; drop it")
    return text


def _checked_spans(spans: Sequence[Spans], prompts: Sequence[np.ndarray]) -> list[Any]:
    try:
        ranges = [
            tuple((operator.index(start), operator.index(end)) for start, end in prompt_spans)
            for prompt_spans in spans
        ]
    except (TypeError, ValueError):
        ranges = [()]
    if len(ranges) != len(prompts) or len(set(map(len, ranges))) > 1 or not all(ranges):
        raise UsageError("spans must hold, for each prompt, equally many (start, end) token ranges")
    for number, (prompt_ranges, tokens) in enumerate(zip(ranges, prompts, strict=True)):
        for start, end in prompt_ranges:
            if not 0 <= start < end <= len(tokens):
                raise UsageError(
                    f"prompt {number} has {len(tokens)} tokens, and the span ({start}, {end}); "
                    "keep a span inside it, and not empty"
                )
    return ranges


def load(
    name: str | os.PathLike[str],
    dtype: str = "auto",
    *,
    mesh_model: int = 0,
    batch_prompts: int = 0,
    batch_slots: int = 0,
    batch_attention: str = "auto",
    backend: str = "auto",
    tokenizer: str | os.PathLike[str] | None = None,
) -> Model:
    """Loads a hub id (`org/name`, `org/name@revision`), a folder, an adapter or a conversion.

    The keywords mean what the config fields of those names do.
    """
    batch = {"prompts": batch_prompts, "slots": batch_slots, "attention": batch_attention}
    fields = {"dtype": dtype, "backend": backend, "tokenizer": tokenizer, "batch": batch}
    config = build(Config, fields | {"models": [name], "mesh": {"model": mesh_model}})
    request_cpu_devices()
    request_gpu_memory()
    either = EitherBackend(config)
    try:
        checkpoint = locate(config.models[0], True, config.tokenizer, backend)
        if checkpoint.reads_sets:
            raise UsageError("set: needs to know a prompt's items; use it in a study's models")
        checkpoint.announce()
        with checkpoint.unchanged():
            chat = Chat(checkpoint)
            dtype = either.placement(checkpoint).dtype
            either.warn_of_idle_gpu()
            aids = Aids()
            text = chat.ordinary_text()
            # No prompt is known yet. Backwards, the text has other keys than its centres' own.
            if dtype == "bfloat16" and (
                rounding := either.probe(aids.checker, checkpoint, text[::-1], text)
            ):
                dtype = either.dtype_for(checkpoint, _TYPICAL_WORK, rounding)
                aids = Aids(centres=rounding.centres if dtype == "bfloat16" else None)
            loaded = either.load(checkpoint, _TYPICAL_WORK, dtype, aids)
            return Model(checkpoint, chat, loaded)
    except ModelError as error:
        raise ModelError(f"{name}: {error}") from error
