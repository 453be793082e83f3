"""One setting, made ready for one model: tokens, spans, choices and sampling."""

import dataclasses
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from permsnr_jax.backend import Generation, Request, Workload, workload
from permsnr_jax.config.fields import Config
from permsnr_jax.errors import ModelError
from permsnr_jax.models.chat import TEMPLATE_DATE, Chat
from permsnr_jax.models.checkpoint import Checkpoint
from permsnr_jax.models.sampling import resolve_sampling
from permsnr_jax.tasks.problem import Setting
from permsnr_jax.workdir.folder import MEAN


@dataclass(frozen=True)
class Job:
    """A setting, tokenised for one model."""

    setting: Setting
    chat: Chat
    requests: list[Request]  # problem by problem
    generation: Generation | None
    details: dict[str, Any]  # stored with the result

    @property
    def problems(self) -> range:
        return range(*self.details["problem_range"])

    @property
    def work(self) -> Workload:
        new_tokens = self.generation.sampling.max_new_tokens if self.generation else 0
        return workload(self.requests, new_tokens)

    def with_details(self, **details: Any) -> "Job":
        return dataclasses.replace(self, details=self.details | details)


def prepare(
    model: str, checkpoint: Checkpoint, chat: Chat, setting: Setting, config: Config
) -> Job:
    conversations = setting.conversations()
    prompts = chat.encode(conversations)
    poolings = sorted(set(config.controls.poolings))
    spans = _spans(chat, setting, prompts, poolings)
    replies = [
        tuple(chat.reply_tokens(f"Answer: {choice}") for choice in problem.choices)
        if config.controls.forced_choice
        else ()
        for problem in setting.problems
    ]
    orderings = len(setting.orderings)
    requests = [Request(p, spans[i], replies[i // orderings]) for i, p in enumerate(prompts)]
    work, context = workload(requests, 0), checkpoint.architecture.context
    if work.longest + work.choice_length - 1 > context:
        raise ModelError(
            f"a prompt and its choices pass the context length of {context}; use shorter prompts"
        )

    sampling = resolve_sampling(config.sampling, checkpoint.generation_config)
    generation = None
    if sampling.max_new_tokens and not checkpoint.is_twin:  # a twin would babble to the limit
        identities = [(config.seed, *divmod(index, orderings)) for index in range(len(prompts))]
        generation = Generation(sampling, chat.stop_tokens, np.array(identities, np.uint32))
    example = chat.render(conversations[0])
    details = {
        "model": model,
        "setting": setting.name,
        # A converted checkpoint has the size and family of the model that it was made from.
        "source": checkpoint.made_from or model,
        "problem_range": [0, len(setting.problems)],
        "orderings": orderings,
        "seed": config.seed,
        "revision": checkpoint.commit,
        "twin": checkpoint.is_twin,
        "poolings": [MEAN, *poolings],
        "sampling": dataclasses.asdict(sampling) | {"preset": config.sampling.preset},
        "stop_tokens": list(chat.stop_tokens),
        "prompt_style": chat.style,
        "template_date": TEMPLATE_DATE,
        "opens_thinking": example.rstrip().endswith("<think>"),
        "tokens_digest": hashlib.sha256(np.concatenate(prompts).astype("<i4").data).hexdigest(),
    }
    return Job(setting, chat, requests, generation, details)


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
