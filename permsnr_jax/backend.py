"""What a study asks of a back end, and what comes back."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from permsnr_jax.config.fields import Sampling
from permsnr_jax.errors import ModelError
from permsnr_jax.io.stopwatch import Stopwatch
from permsnr_jax.models.checkpoint import Checkpoint

NOT_FINITE_FIX = "check the checkpoint for NaN or infinite weights, or try dtype=float32"

# Beyond this `Rounding.error`, the SNR is mostly off by more than 5%.
MOST_ROUNDING = 0.02

MOST_WAITING_BYTES = 2 << 30  # of pooled states, before the devices wait for a check or a commit

TOKEN_BITS = 22
NUDGED = 1 << TOKEN_BITS - 1  # added to a token's id in a nudged request
NO_ITEM = 0

_UNSHARED = 32  # tokens of common prefix that the average prompt may give up to join a stream
_SAMPLE = 1024  # prompts that are sampled to estimate how many tokens a workload shares


@dataclass(frozen=True)
class Request:
    """A prompt, and what is wanted of it beside the mean over all its tokens."""

    tokens: np.ndarray
    spans: tuple[tuple[int, int], ...] = ()  # further ranges of tokens to average over
    continuations: tuple[np.ndarray, ...] = ()  # token sequences whose likelihood is wanted
    response: tuple[int, ...] = ()  # tokens sampled earlier, which sampling goes on from
    logit_steps: int = 0  # how many sampling steps to keep the logits of
    # For set attention: where each item starts, and where the last ends. Text must follow that.
    items: tuple[int, ...] = ()
    # Its embeddings move by far less than bfloat16 resolves, which changes only the rounding.
    nudged: bool = False
    most_tokens: int | None = None  # a back end may end its response there

    def positions(self, length: int) -> tuple[np.ndarray, np.ndarray]:
        """For each token of a sequence: its rotary position, and its item's number or NO_ITEM.

        All items start at one position, and the rest starts after the longest.
        """
        positions = np.arange(length)
        numbers = np.full(length, NO_ITEM)
        for number, (start, stop) in enumerate(itertools.pairwise(self.items), NO_ITEM + 1):
            positions[start:stop] -= start - self.items[0]
            numbers[start:stop] = number
        if self.items:
            positions[self.items[-1] :] -= np.ptp(self.items) - np.diff(self.items).max()
        return positions, numbers

    def keyed(self, sequence: np.ndarray) -> np.ndarray:
        """A key for each token, with its id in the low bits. Equal prefixes have equal states."""
        sequence = sequence + NUDGED if self.nudged else sequence
        if not self.items:
            return sequence
        positions, numbers = self.positions(len(sequence))
        shifts = np.arange(len(sequence)) - positions
        return sequence + (shifts << TOKEN_BITS) + (numbers << 2 * TOKEN_BITS)

    def sequences(self) -> list[np.ndarray]:
        """What a model must read, sampling's first. A continuation's last token is never read."""
        extended = [np.concatenate([self.tokens, more[:-1]]) for more in self.continuations]
        sampled = np.concatenate([self.tokens, np.array(self.response, self.tokens.dtype)])
        return [sampled, *extended]


@dataclass
class Outcome:
    index: int  # of the prompt
    pooled: np.ndarray  # [poolings, layers + 1, width]; the mean over all tokens is first
    scores: list[float]  # each continuation's log-likelihood
    tokens: list[int] = field(default_factory=list)  # starts with `Request.response`; no stop token
    finished: bool = False
    logits: list[np.ndarray] = field(default_factory=list)  # each step's kept ones, on request


@dataclass(frozen=True)
class Generation:
    sampling: Sampling
    stop_tokens: tuple[int, ...]
    identities: np.ndarray  # [prompts, 3]: the seed, problem and ordering that draws depend on
    # Whether a response holds a stop string. A back end may then end it, at any later token.
    has_stopped: Callable[[list[int]], bool] | None = None


# For progress: a back end may call it with the prompts read and tokens sampled since last time.
OnWork = Callable[[int, int], None] | None


@dataclass(frozen=True)
class Workload:
    """The properties of a list of requests that batch and cache sizes depend on."""

    prompts: int
    longest: int
    prefix: int  # tokens that all prompts start with, the last token of any aside
    new_tokens: int
    poolings: int = 1
    choices: int = 0  # continuations to score after each prompt
    choice_length: int = 0
    mean_length: int = 0  # of a prompt; 0 where it is not known
    mean_own: int = 0  # of those tokens, the ones that it shares with no prompt before it
    sets: bool = False  # some prompts are read with set attention

    def __or__(self, other: "Workload") -> "Workload":
        """A workload that is large enough for both."""
        largest = {name: max(value, getattr(other, name)) for name, value in vars(self).items()}
        return replace(Workload(**largest), prefix=min(self.prefix, other.prefix))


class Steering(NamedTuple):
    """Moves each layer's output x by `push @ (basis @ x - centre)`. Zeros leave a layer alone."""

    basis: np.ndarray  # [layers, rank, width]
    centre: np.ndarray  # [layers, rank]
    push: np.ndarray  # [layers, width, rank]


class Loaded(Protocol):
    """A model on its devices. Its memory is free once nothing refers to it."""

    @property
    def parameters(self) -> int: ...

    def run(
        self, requests: Sequence[Request], generation: Generation | None, on_work: OnWork = None
    ) -> Iterator[Outcome]:
        """One outcome a request, in any order. Other requests can change only its rounding."""

    def steered(self, steering: Steering) -> "Loaded": ...


class Placement(NamedTuple):
    """Where a model runs."""

    library: str
    device: str
    dtype: str

    def __str__(self) -> str:
        return f"{self.library} on {self.device} in {self.dtype}"


class Rounding(NamedTuple):
    """What bfloat16 does to one model."""

    error: float  # the largest relative one of a prompt's pooled states
    centres: np.ndarray | None  # [layers, keys], which were subtracted from the keys


@dataclass(frozen=True)
class Aids:
    """What a study lends to a back end."""

    checker: Executor = field(default_factory=lambda: ThreadPoolExecutor(1))  # for the self-check
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    # The first that will run, so that it can be compiled while the weights load.
    stream: tuple[Sequence[Request], Generation | None] | None = None
    centres: np.ndarray | None = None  # of `Rounding`


class Backend(Protocol):
    dtype: str  # of the workdir; it is empty without devices, and torch may have its own
    chunk_prompts: int  # how many are worth committing together
    helpers: int  # what helpers=None means

    def describe(self) -> dict[str, Any]:
        """Versions and devices, for the manifest."""

    def announce(self) -> None:
        """Says which devices the run uses."""

    def placement(self, checkpoint: Checkpoint) -> Placement: ...

    def probe(
        self, helper: Executor, checkpoint: Checkpoint, prompt: np.ndarray, text: np.ndarray | None
    ) -> Rounding | None:
        """With keys centred on the tokens `text`, where they can be. None if it has no test."""

    def dtype_for(self, checkpoint: Checkpoint, work: Workload, rounding: Rounding) -> str:
        """For a model that would run in bfloat16, once the one before it has left the devices."""

    def load(self, checkpoint: Checkpoint, work: Workload, dtype: str, aids: Aids) -> Loaded: ...


def check_context(requests: Sequence[Request], context: int) -> None:
    if any(len(r.tokens) + len(more) - 1 > context for r in requests for more in r.continuations):
        raise ModelError(
            f"a prompt and its choices pass the context length of {context}; use shorter prompts"
        )


def common_prefix(a: np.ndarray, b: np.ndarray) -> int:
    shorter = min(len(a), len(b))
    differs = np.flatnonzero(a[:shorter] != b[:shorter])
    return int(differs[0]) if len(differs) else shorter


def sort_key(sequence: np.ndarray) -> bytes:
    return sequence.astype(">i8").tobytes()


def own_tokens(sequences: Sequence[np.ndarray]) -> list[int]:
    """For each sequence, how many tokens follow the prefix that it shares with the one before."""
    shared = [0, *itertools.starmap(common_prefix, itertools.pairwise(sequences))]
    return [len(sequence) - count for sequence, count in zip(sequences, shared, strict=False)]


def _shareable(request: Request) -> np.ndarray:
    """The tokens that may be part of a common prefix.

    Not the last one, which sampling feeds again, nor a set's items, which it stores reordered.
    """
    return request.tokens[: request.items[0] if request.items else -1]


def workload(requests: Sequence[Request], new_tokens: int) -> Workload:
    sample = sorted((r.keyed(r.tokens) for r in requests[:_SAMPLE]), key=sort_key)
    return Workload(
        prompts=len(requests),
        longest=max(len(request.tokens) + len(request.response) for request in requests),
        prefix=min(common_prefix(requests[0].tokens, _shareable(request)) for request in requests),
        new_tokens=new_tokens,
        poolings=1 + len(requests[0].spans),
        choices=max(len(request.continuations) for request in requests),
        choice_length=max((len(c) for r in requests for c in r.continuations), default=0),
        mean_length=sum(len(request.tokens) for request in requests) // len(requests),
        mean_own=sum(own_tokens(sample)) // len(sample),
        sets=any(request.items for request in requests),
    )


def run_each_once(
    model: Loaded, requests: Sequence[Request], generation: Generation | None, on_work: OnWork
) -> Iterator[Outcome]:
    """As `model.run`, with one computation for requests that would give the same outcome."""
    alike: dict[object, list[int]] = {}
    for index, request in enumerate(requests):
        draws = generation.identities[index].tobytes() if generation else None
        tokens = tuple(map(sort_key, (request.tokens, *request.continuations)))
        key = tokens, request.items, request.spans, request.response, request.nudged, draws
        alike.setdefault(key, []).append(index)
    groups = list(alike.values())
    firsts = [group[0] for group in groups]
    generation = generation and replace(generation, identities=generation.identities[firsts])
    for outcome in model.run([requests[index] for index in firsts], generation, on_work):
        yield from (replace(outcome, index=index) for index in groups[outcome.index])


def in_streams(works: Sequence[tuple[Sequence[Request], object]]) -> list[list[int]]:
    """Which of these lists of requests can run as one, each given with how it is sampled.

    A stream has one common prefix and one length of path, so unlike prompts would slow it.
    """
    streams: list[list[int]] = []
    sizes = [workload(requests, 0) for requests, _ in works]

    def fit(indices: list[int]) -> bool:
        workloads = [sizes[i] for i in indices]
        firsts = [works[i][0][0] for i in indices]
        prefix = min(workload(firsts, 0).prefix, *(work.prefix for work in workloads))
        lost = sum(work.prompts * (work.prefix - prefix - _UNSHARED) for work in workloads)
        lengths = [work.longest for work in workloads]
        kinds = {(works[i][1], sizes[i].poolings) for i in indices}
        return len(kinds) == 1 and lost <= 0 and max(lengths) <= 2 * min(lengths)

    for index in range(len(works)):
        if streams and fit([*streams[-1], index]):
            streams[-1].append(index)
        else:
            streams.append([index])
    return streams
