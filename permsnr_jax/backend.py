"""What a study asks of a back end, and what comes back."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from permsnr_jax.config.fields import Sampling
from permsnr_jax.models.checkpoint import Checkpoint

NOT_FINITE_FIX = "check the checkpoint for NaN or infinite weights, or try dtype=float32"

_UNSHARED = 32  # tokens of common prefix that the average prompt may give up to join a stream


@dataclass(frozen=True)
class Request:
    """A prompt, and what is wanted of it beside the mean over all its tokens."""

    tokens: np.ndarray
    spans: tuple[tuple[int, int], ...] = ()  # further ranges of tokens to average over
    continuations: tuple[np.ndarray, ...] = ()  # token sequences whose likelihood is wanted
    response: tuple[int, ...] = ()  # tokens sampled earlier, which sampling goes on from
    logit_steps: int = 0  # how many sampling steps to keep the logits of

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
    tokens: list[int] = field(default_factory=list)  # the request's own first; no stop token
    finished: bool = False
    logits: list[np.ndarray] = field(default_factory=list)  # each step's kept ones, on request


@dataclass(frozen=True)
class Generation:
    sampling: Sampling
    stop_tokens: tuple[int, ...]
    identities: np.ndarray  # [prompts, 3]: the seed, problem and ordering that draws depend on
    # Whether a response holds a stop string. A back end may then end it, at any later token.
    has_stopped: Callable[[list[int]], bool] | None = None


@dataclass(frozen=True)
class Workload:
    """What the sizes depend on."""

    prompts: int
    longest: int
    prefix: int  # tokens that all prompts start with, the last token of any aside
    new_tokens: int
    poolings: int = 1
    choices: int = 0  # continuations to score after each prompt
    choice_length: int = 0

    def __or__(self, other: "Workload") -> "Workload":
        """One with room for either."""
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

    def run(self, requests: Sequence[Request], generation: Generation | None) -> Iterator[Outcome]:
        """One outcome a request, in any order. None depends on the other requests."""

    def steered(self, steering: Steering) -> "Loaded": ...


class Placement(NamedTuple):
    """Where a model runs."""

    library: str
    device: str
    dtype: str

    def __str__(self) -> str:
        return f"{self.library} on {self.device} in {self.dtype}"


class Backend(Protocol):
    dtype: str  # of the workdir; a model that runs through torch may have its own
    chunk_prompts: int  # how many are worth committing together

    def describe(self) -> dict[str, Any]:
        """Versions and devices, for the manifest."""

    def announce(self) -> None:
        """Says which devices the run uses."""

    def placement(self, checkpoint: Checkpoint) -> Placement: ...

    def load(self, checkpoint: Checkpoint, work: Workload, dtype: str) -> Loaded: ...


def common_prefix(a: np.ndarray, b: np.ndarray) -> int:
    shorter = min(len(a), len(b))
    differs = np.flatnonzero(a[:shorter] != b[:shorter])
    return int(differs[0]) if len(differs) else shorter


def workload(requests: Sequence[Request], new_tokens: int) -> Workload:
    return Workload(
        prompts=len(requests),
        longest=max(len(request.tokens) + len(request.response) for request in requests),
        # Sampling feeds a prompt's last token again, so that one is never shared.
        prefix=min(common_prefix(requests[0].tokens, request.tokens[:-1]) for request in requests),
        new_tokens=new_tokens,
        poolings=1 + len(requests[0].spans),
        choices=max(len(request.continuations) for request in requests),
        choice_length=max((len(c) for r in requests for c in r.continuations), default=0),
    )


def in_streams(works: Sequence[tuple[Sequence[Request], object]]) -> list[list[int]]:
    """Which of these lists of requests can run as one, each given with how it is sampled.

    A stream has one common prefix and one length of path, so unlike prompts would slow it.
    """
    streams: list[list[int]] = []
    sizes = [workload(requests, 0) for requests, _ in works]

    def fit(indices: list[int]) -> bool:
        own, firsts = [sizes[i] for i in indices], [works[i][0][0] for i in indices]
        prefix = min(workload(firsts, 0).prefix, *(each.prefix for each in own))
        lost = sum(each.prompts * (each.prefix - prefix - _UNSHARED) for each in own)
        lengths, kinds = (
            [each.longest for each in own],
            {(works[i][1], sizes[i].poolings) for i in indices},
        )
        return len(kinds) == 1 and lost <= 0 and max(lengths) <= 2 * min(lengths)

    for index in range(len(works)):
        if streams and fit([*streams[-1], index]):
            streams[-1].append(index)
        else:
            streams.append([index])
    return streams
