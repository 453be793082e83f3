"""A setting, tokenised for one model: tokens, spans, choices and sampling values."""

import functools
import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from permsnr_jax.backend import Generation, Request, Workload, workload
from permsnr_jax.config.fields import Sampling
from permsnr_jax.errors import ModelError
from permsnr_jax.models.chat import Chat
from permsnr_jax.models.checkpoint import Checkpoint
from permsnr_jax.models.sampling import resolve_sampling
from permsnr_jax.study.study import Study
from permsnr_jax.study.target import Gap
from permsnr_jax.tasks import thinking
from permsnr_jax.tasks.problem import Setting
from permsnr_jax.workdir.chunks import Key
from permsnr_jax.workdir.size import Size


@dataclass(frozen=True)
class Prompts:
    chat: Chat
    requests: list[Request]  # problem by problem
    size: Size
    sampling: Sampling  # in force for this model
    generation: Generation | None
    opens_thinking: bool

    @property
    def work(self) -> Workload:
        return workload(self.requests, self.sampling.max_new_tokens if self.generation else 0)

    def request(self, key: Key) -> Request:
        return self.requests[self._place(key)]

    def digest(self, problems: int = 0, orderings: int = 0) -> str:
        """Of the tokens of the first so many, or of all."""
        extent = range(problems or self.size.problems), range(orderings or self.size.orderings)
        tokens = np.concatenate([self.request(key).tokens for key in itertools.product(*extent)])
        return hashlib.sha256(tokens.astype("<i4").data).hexdigest()

    def work_for(self, gaps: Sequence[Gap]) -> tuple[list[Request], Generation | None]:
        """All of these gaps lack a response, or none does."""
        requests, generation = [], self.generation
        for gap in gaps:
            request = replace(self.request(gap.key), response=tuple(gap.response or ()))
            requests.append(request if gap.choices else replace(request, continuations=()))
        if generation is None or gaps[0].response is None:
            return requests, None
        identities = generation.identities[[self._place(gap.key) for gap in gaps]]
        return requests, replace(generation, identities=identities)

    def _place(self, key: Key) -> int:
        return key[0] * self.size.orderings + key[1]


def tokenise(
    study: Study, checkpoint: Checkpoint, chat: Chat, setting: Setting, size: Size | None = None
) -> Prompts:
    """`chat` comes from `study.chat`."""
    size = size or study.sizes[setting.name]
    prompts = chat.encode(setting.conversations())
    spans = _spans(chat, setting, prompts, size.poolings[1:])
    # An answer that is given at once must first leave any thinking that the template has opened.
    end = thinking.closing(chat.render(setting.problems[0].messages(setting.orderings[0])))
    lead = f"\n{end}\n\n" if end else ""
    replies = [
        tuple(chat.reply_tokens(f"{lead}Answer: {choice}") for choice in problem.choices)
        if size.forced_choice
        else ()
        for problem in setting.problems
    ]
    requests = [Request(p, spans[i], replies[i // size.orderings]) for i, p in enumerate(prompts)]
    work, context = workload(requests, 0), checkpoint.outline.context
    if work.longest + work.choice_length - 1 > context:
        raise ModelError(
            f"a prompt and its choices pass the context length of {context}; use shorter prompts"
        )
    asked = replace(study.sampling, max_new_tokens=size.new_tokens)
    sampling, generation = resolve_sampling(asked, checkpoint.generation_config), None
    if size.new_tokens and not checkpoint.is_twin:
        identities = [(study.seed, *divmod(i, size.orderings)) for i in range(len(prompts))]
        stopped = functools.partial(chat.holds, sampling.stop) if sampling.stop else None
        generation = Generation(
            sampling, chat.stop_tokens, np.array(identities, np.uint32), stopped
        )
    return Prompts(chat, requests, size, sampling, generation, bool(end))


def _spans(
    chat: Chat, setting: Setting, prompts: Sequence[np.ndarray], poolings: Sequence[str]
) -> list[tuple[tuple[int, int], ...]]:
    found = {
        "without_first": [(1, len(prompt)) for prompt in prompts],
        "last_token": [(len(prompt) - 1, len(prompt)) for prompt in prompts],
    }
    texts = {
        "rules": lambda problem, ordering: problem.lines_text(ordering),
        "question": lambda problem, ordering: problem.question or problem.after,
    }
    if names := [name for name in poolings if name in texts]:
        parts = [
            [texts[name](problem, ordering) for name in names]
            for problem in setting.problems
            for ordering in setting.orderings
        ]
        located = chat.token_spans(setting.conversations(), parts)
        found |= {name: [spans[i] for spans in located] for i, name in enumerate(names)}
    return [tuple(found[name][index] for name in poolings) for index in range(len(prompts))]
