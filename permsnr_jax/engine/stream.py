"""Feeds prompts through the compiled programs, and hands back each result as it is ready."""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import jax
import numpy as np
from jax.sharding import Mesh

from permsnr_jax.engine import programs
from permsnr_jax.engine.cache import Admissions
from permsnr_jax.engine.decode import NO_TOKEN, NOT_FINITE, Rows
from permsnr_jax.engine.forward import Measured, Prefill
from permsnr_jax.engine.mesh import DATA_AXIS
from permsnr_jax.engine.shapes import Shapes
from permsnr_jax.engine.tree import Request, Tree, build_tree, deal, workload
from permsnr_jax.errors import ModelError
from permsnr_jax.models.decoder import MODEL_AXIS, Decoder
from permsnr_jax.models.placement import Split
from permsnr_jax.models.sampling import Sampling

_NOT_FINITE_FIX = "check the checkpoint for NaN or infinite weights, or try dtype=float32"


@dataclass
class Outcome:
    index: int  # of the prompt
    pooled: np.ndarray  # [poolings, layers + 1, width]; the mean over all tokens is first
    scores: list[float]  # each continuation's log-likelihood
    tokens: list[int] = field(default_factory=list)  # without the stop token
    finished: bool = False


@dataclass(frozen=True)
class Generation:
    sampling: Sampling
    stop_tokens: tuple[int, ...]
    identities: np.ndarray  # [prompts, 3]: the seed, problem and ordering that draws depend on


@dataclass
class _Batch:
    """A forward pass that has been started."""

    indices: list[list[int]]  # per copy of the weights: the requests in its tree
    tree: Tree
    measured: Measured
    prefill: Prefill | None

    def outcomes(self, requests: Sequence[Request]) -> list[list[Outcome]]:
        pooled, scores = jax.device_get(self.measured)
        room = len(pooled) // len(self.indices)

        def outcome(row: int, index: int) -> Outcome:
            choices = len(requests[index].continuations)
            own_scores = scores[row, :choices].tolist() if choices else []
            finite = np.isfinite(pooled[row]).all(axis=(0, 2))
            if not finite.all():
                raise ModelError(
                    f"hidden states are not finite at level {finite.argmin()}; {_NOT_FINITE_FIX}"
                )
            if not np.isfinite(own_scores).all():
                raise ModelError(f"logits are not finite; {_NOT_FINITE_FIX}")
            return Outcome(index, pooled[row].copy(), own_scores)

        return [
            [outcome(copy * room + row, index) for row, index in enumerate(indices)]
            for copy, indices in enumerate(self.indices)
        ]


def stream(
    decoder: Decoder,
    mesh: Mesh,
    shapes: Shapes,
    requests: Sequence[Request],
    generation: Generation | None = None,
) -> Iterator[Outcome]:
    """One outcome a prompt, in roughly the prompts' order."""
    batches = _forward_batches(decoder, mesh, shapes, requests)
    if generation is not None:
        yield from _Sampler(decoder, mesh, shapes, requests, generation).run(batches)
        return
    current = next(batches, None)
    while current is not None:
        # While devices are busy, the next batch is queued, so that they never wait for the host.
        following = None if current.measured.pooled.is_ready() else next(batches, None)
        for outcomes in current.outcomes(requests):
            yield from outcomes
        current = following or next(batches, None)


def _forward_batches(
    decoder: Decoder, mesh: Mesh, shapes: Shapes, requests: Sequence[Request]
) -> Iterator[_Batch]:
    copies = mesh.shape[DATA_AXIS]
    size = copies * shapes.prompts
    for start in range(0, len(requests), size):
        batch = requests[start : start + size]
        runs = deal(batch, copies, shapes)
        trees = [build_tree([batch[index] for index in run], shapes) for run in runs]
        if mesh.shape[MODEL_AXIS] > 1:  # loops that hold collectives must run equally often
            most = np.max([tree.used for tree in trees], axis=0)
            trees = [tree._replace(used=most) for tree in trees]
        tree = programs.distribute(trees, mesh)
        indices = [[start + index for index in run] for run in runs]
        yield _Batch(indices, tree, *programs.forward(decoder, tree, mesh, shapes))


class _Sampler:
    """Keeps the slots full: a finished response hands its slot to the next prompt."""

    def __init__(
        self,
        decoder: Decoder,
        mesh: Mesh,
        shapes: Shapes,
        requests: Sequence[Request],
        generation: Generation,
    ) -> None:
        self._decoder, self._mesh, self._shapes = decoder, mesh, shapes
        self._requests, self._generation = requests, generation
        self._prefix = np.int32(workload(requests, 0).prefix)
        copies = range(mesh.shape[DATA_AXIS])
        self._slots: list[list[Outcome | None]] = [[None] * shapes.slots for _ in copies]
        self._batch: _Batch | None = None
        self._waiting: list[collections.deque[tuple[int, Outcome]]] = []
        split = Split(decoder.arch, mesh.shape[MODEL_AXIS])
        penalised = generation.sampling.repetition_penalty != 1
        self._cache = programs.empty_cache(split, decoder.cache_dtype, penalised, mesh, shapes)

    def run(self, batches: Iterator[_Batch]) -> Iterator[Outcome]:
        while True:
            self._admit()
            if not any(self._waiting) and any(None in slots for slots in self._slots):
                self._batch = None  # its keys and values go before the next batch's arrive
                self._batch = next(batches, None)
                if self._batch is not None:
                    outcomes = self._batch.outcomes(self._requests)
                    self._waiting = [collections.deque(enumerate(each)) for each in outcomes]
                    continue
            if not any(any(slots) for slots in self._slots):
                return
            yield from self._advance()

    def _limit(self, outcome: Outcome) -> int:
        """A response ends at the token limit, or where the model's context does."""
        room = self._decoder.arch.context - len(self._requests[outcome.index].tokens)
        return min(self._generation.sampling.max_new_tokens, max(room, 1))

    def _admit(self) -> None:
        if self._batch is None:
            return
        moves = []
        for slots, waiting in zip(self._slots, self._waiting, strict=True):
            prompts, targets = np.zeros((2, self._shapes.requests), np.int32)
            free = [slot for slot, outcome in enumerate(slots) if outcome is None][: len(waiting)]
            for move, slot in enumerate(free):
                prompts[move], slots[slot] = waiting.popleft()
                targets[move] = slot
            moves.append(Admissions(prompts, targets, np.array([len(free)], np.int32)))
        if any(move.count[0] for move in moves):
            self._cache = programs.admit(
                self._cache,
                self._batch.prefill,
                self._batch.tree,
                programs.distribute(moves, self._mesh),
                self._prefix,
                self._mesh,
                self._shapes,
            )

    def _rows(self, slots: list[Outcome | None]) -> Rows:
        order = np.arange(len(slots), dtype=np.int32)
        if self._shapes.tiling.serial:  # busy rows first, so that tiles of idle rows are skipped
            order = order[np.argsort([outcome is None for outcome in slots], kind="stable")]
        rows = idle_rows(len(slots))._replace(slot=order)
        for row, slot in enumerate(order):
            if outcome := slots[slot]:
                step = len(outcome.tokens)
                rows.position[row] = len(self._requests[outcome.index].tokens) + step
                rows.step[row] = step
                rows.remaining[row] = self._limit(outcome) - step
                rows.identity[row] = self._generation.identities[outcome.index]
        return rows

    def _advance(self) -> Iterator[Outcome]:
        stop_tokens = self._generation.stop_tokens
        rows = [self._rows(slots) for slots in self._slots]
        self._cache, chosen = programs.advance(
            self._decoder,
            self._cache,
            programs.distribute(rows, self._mesh),
            self._prefix,
            np.array(stop_tokens, np.int32),
            self._mesh,
            self._shapes,
            replace(self._generation.sampling, max_new_tokens=0),  # the rows carry the limit
        )
        chosen = np.asarray(chosen).reshape(len(rows), self._shapes.slots, -1)
        if (chosen == NOT_FINITE).any():
            raise ModelError(f"logits are not finite; {_NOT_FINITE_FIX}")
        for slots, own_rows, own_chosen in zip(self._slots, rows, chosen.tolist(), strict=True):
            for slot, tokens in zip(own_rows.slot, own_chosen, strict=True):
                if outcome := slots[slot]:
                    outcome.tokens += [token for token in tokens if token != NO_TOKEN]
                    if outcome.tokens[-1] in stop_tokens:
                        outcome.tokens.pop()
                        outcome.finished = True
                    if outcome.finished or len(outcome.tokens) == self._limit(outcome):
                        slots[slot] = None
                        yield outcome


def idle_rows(count: int) -> Rows:
    slot, position, step, remaining = np.zeros((4, count), np.int32)
    return Rows(slot, position, step, remaining, identity=np.zeros((count, 3), np.uint32))
