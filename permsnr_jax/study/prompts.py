"""A setting, tokenised for one model: tokens, spans, choices and sampling values."""

import functools
import hashlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from permsnr_jax.backend import Generation, Request, Workload, check_context, workload
from permsnr_jax.config.fields import Sampling
from permsnr_jax.errors import ModelError
from permsnr_jax.models.chat import GAP, Chat, UnrenderableError
from permsnr_jax.models.checkpoint import Checkpoint
from permsnr_jax.models.choices import choice_tokens
from permsnr_jax.models.sampling import resolve_sampling
from permsnr_jax.study.study import Study
from permsnr_jax.study.target import Gap
from permsnr_jax.tasks import thinking
from permsnr_jax.tasks.problem import Problem, Setting
from permsnr_jax.workdir.chunks import PromptId
from permsnr_jax.workdir.size import Size


@dataclass(frozen=True)
class Prompts:
    chat: Chat
    requests: list[Request]  # problem by problem
    size: Size
    sampling: Sampling  # in force for this model
    generation: Generation | None
    opens_thinking: bool
    # These spare the engine's process from loading the tokenizer.
    stop_tokens: tuple[int, ...]
    first_text: str
    ordinary_text: np.ndarray
    unrendered: Mapping[int, str] = field(default_factory=dict)  # why, by problem

    @property
    def work(self) -> Workload:
        return workload(self.requests, self.sampling.max_new_tokens if self.generation else 0)

    def request(self, prompt: PromptId) -> Request:
        return self.requests[self._place(prompt)]

    def digest(self, problems: int = 0, orderings: int = 0) -> str:
        """A hash of the tokens of the first `problems` and `orderings`. 0 means all."""
        extent = range(problems or self.size.problems), range(orderings or self.size.orderings)
        tokens = np.concatenate(
            [self.request(prompt).tokens for prompt in itertools.product(*extent)]
        )
        return hashlib.sha256(tokens.astype("<i4").data).hexdigest()

    def work_for(self, gaps: Sequence[Gap]) -> tuple[list[Request], Generation | None]:
        """All of these gaps lack a response, or none does."""
        requests = []
        generation = self.generation
        for gap in gaps:
            request = replace(
                self.request(gap.prompt),
                response=tuple(gap.response or ()),
                nudged=gap.is_repeat,
                most_tokens=gap.limit,
            )
            requests.append(request if gap.choices else replace(request, continuations=()))
        if generation is None or gaps[0].response is None:
            return requests, None
        identities = generation.identities[[self._place(gap.prompt) for gap in gaps]]
        return requests, replace(generation, identities=identities)

    def _place(self, prompt: PromptId) -> int:
        return prompt[0] * self.size.orderings + prompt[1]


def tokenise(
    study: Study, checkpoint: Checkpoint, chat: Chat, setting: Setting, size: Size | None = None
) -> Prompts:
    """`chat` comes from `study.chat`."""
    size = size or study.sizes[setting.name]
    try:
        return _tokenised(study, checkpoint, chat, setting, size)
    except UnrenderableError:
        if setting.banks or study.follow_ups:  # these pair or halve the problems by their numbers
            raise
    unrendered = {}
    problems = list(setting.problems)
    for number, problem in enumerate(problems):
        try:
            chat.encode([problem.messages(ordering) for ordering in setting.orderings])
        except UnrenderableError as error:
            unrendered[number] = str(error).partition(";")[0]
            # It only keeps the others' places, and is never measured.
            problems[number] = Problem(
                "", "", ("-",) * len(problem.lines), "?", None, problem.choices
            )
    prompts = _tokenised(study, checkpoint, chat, replace(setting, problems=tuple(problems)), size)
    shown = next((n for n in range(len(problems)) if n not in unrendered), None)
    first = "" if shown is None else chat.decode(prompts.request((shown, 0)).tokens.tolist())
    return replace(prompts, unrendered=unrendered, first_text=first)


def _tokenised(
    study: Study, checkpoint: Checkpoint, chat: Chat, setting: Setting, size: Size
) -> Prompts:
    prompts = encode(chat, setting, size.poolings[1:], checkpoint.reads_sets)
    end = thinking.closing(chat.render(setting.problems[0].messages(setting.orderings[0])))
    replies = choice_tokens(chat, setting) if size.forced_choice else [()] * len(setting.problems)
    requests = [
        replace(p, continuations=replies[i // size.orderings]) for i, p in enumerate(prompts)
    ]
    check_context(requests, checkpoint.outline.context)
    asked = replace(study.sampling, max_new_tokens=size.new_tokens)
    sampling = resolve_sampling(asked, checkpoint.generation_config)
    generation = None
    if size.new_tokens and not checkpoint.is_twin:
        identities = _identities(study.seed, requests, size.orderings)
        stopped = functools.partial(chat.holds, sampling.stop) if sampling.stop else None
        generation = Generation(sampling, chat.stop_tokens, identities, stopped)
    first = chat.decode(requests[0].tokens.tolist())
    spared = chat.stop_tokens, first, chat.ordinary_text()
    return Prompts(chat, requests, size, sampling, generation, bool(end), *spared)


def encode(chat: Chat, setting: Setting, poolings: Sequence[str], as_sets: bool) -> list[Request]:
    """Each prompt's tokens, with a span for each of these further poolings."""
    if as_sets:
        # In sorted order, so that orderings of the same items give the very same request.
        once = functools.cache(functools.partial(_as_set, chat, tuple(poolings)))
        return [
            once(problem, tuple(sorted(problem.shown_lines(ordering))))
            for problem, ordering in setting.prompts()
        ]
    conversations = setting.conversations()
    prompts = chat.encode(conversations)
    parts = []
    if names := [name for name in poolings if name in ("rules", "question")]:
        for problem, ordering in setting.prompts():
            texts = {"rules": problem.lines_text(ordering), "question": _question(problem)}
            parts.append([texts[name] for name in names])
    located = chat.token_spans(conversations, parts) if names else [[]] * len(prompts)
    return [
        Request(tokens, _spans(len(tokens), poolings, dict(zip(names, spans, strict=True))))
        for tokens, spans in zip(prompts, located, strict=True)
    ]


def _as_set(chat: Chat, poolings: Sequence[str], problem: Problem, items: Sequence[str]) -> Request:
    tokens, pieces = chat.encode_set(problem.saying(problem.around(GAP)), items, problem.separator)
    bounds = tuple(itertools.accumulate(len(piece.tokens) for piece in pieces[:-1]))
    found = {"rules": (bounds[0], bounds[-1])}
    for piece, start in ((pieces[0], 0), (pieces[-1], bounds[-1])):
        if span := piece.span(_question(problem)):
            found["question"] = start + span[0], start + span[1]
    if "question" in poolings and "question" not in found:
        raise ModelError(
            "the question cannot be found in its prompt; drop it from controls.poolings"
        )
    return Request(tokens, _spans(len(tokens), poolings, found), items=bounds)


def _question(problem: Problem) -> str:
    return problem.question or problem.after


def _spans(
    length: int, poolings: Sequence[str], located: dict[str, tuple[int, int]]
) -> tuple[tuple[int, int], ...]:
    found = located | {"without_first": (1, length), "last_token": (length - 1, length)}
    return tuple(found[name] for name in poolings)


def _identities(seed: int, requests: Sequence[Request], orderings: int) -> np.ndarray:
    """Orderings that give the same set share their random draws, and so their response."""
    first: dict[object, int] = {}
    rows = []
    for index, request in enumerate(requests):
        problem, ordering = divmod(index, orderings)
        if request.items:
            ordering = first.setdefault((problem, request.tokens.tobytes()), ordering)
        rows.append((seed, problem, ordering))
    return np.array(rows, np.uint32)
