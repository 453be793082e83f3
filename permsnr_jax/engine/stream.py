"""Feeds prompts through the devices, and hands back each result as it is ready."""

import collections
from collections.abc import Iterator, Sequence
from itertools import islice

import jax
import numpy as np

from permsnr_jax.backend import NOT_FINITE_FIX, Generation, OnWork, Outcome, Request, workload
from permsnr_jax.engine.decode import NO_ROW, Rows
from permsnr_jax.engine.driver import Driver, Saved
from permsnr_jax.engine.intake import Intake
from permsnr_jax.engine.page_table import PageTable
from permsnr_jax.engine.prefill import Measured
from permsnr_jax.engine.sampler import NOT_FINITE
from permsnr_jax.engine.scheduler import Response, Round, Scheduler
from permsnr_jax.engine.shapes import Shapes, round_up
from permsnr_jax.engine.tables import make_fills, make_rows
from permsnr_jax.engine.tree import build_tree
from permsnr_jax.errors import ModelError

# A forward pass waits until it can be filled, or until this share of the slots can be refilled.
_REFILL = 1 / 8


def extract(
    driver: Driver, shapes: Shapes, requests: Sequence[Request], on_work: OnWork = None
) -> Iterator[Outcome]:
    """One outcome a prompt, in roughly the prompts' order."""

    def passes() -> Iterator[Iterator[Outcome]]:
        intake = Intake(requests, driver.copies, shapes)
        while intake.waiting:
            batch = intake.next_batch()
            trees = [build_tree([requests[index] for index in run], shapes) for run in batch]
            yield _read_pass(driver.forward(trees), batch, requests, on_work)

    return _lagging(passes(), shapes.platform.lag)


def _lagging(readers: Iterator[Iterator[Outcome]], lag: int) -> Iterator[Outcome]:
    """Stays `lag` readers ahead, to keep the devices busy.

    Taking the next reader starts its work on the devices. Iterating over it waits for the results.
    """
    unread: collections.deque[Iterator[Outcome]] = collections.deque()
    for reader in readers:
        unread.append(reader)
        if len(unread) > lag:
            yield from unread.popleft()
    for reader in unread:
        yield from reader


def _read_pass(
    measured: Measured, batch: list[list[int]], requests: Sequence[Request], on_work: OnWork
) -> Iterator[Outcome]:
    pooled, scores = jax.device_get(measured)
    if on_work:
        on_work(sum(map(len, batch)), 0)
    for copy, run in enumerate(batch):
        for row, index in enumerate(run, copy * len(pooled) // len(batch)):
            choices = len(requests[index].continuations)
            own_scores = scores[row, :choices].tolist() if choices else []
            finite = np.isfinite(pooled[row]).all(axis=(0, 2))
            if not finite.all():
                raise ModelError(
                    f"hidden states are not finite at layer {finite.argmin()}; {NOT_FINITE_FIX}"
                )
            if not np.isfinite(own_scores).all():
                raise ModelError(f"logits are not finite; {NOT_FINITE_FIX}")
            yield Outcome(index, pooled[row].copy(), own_scores, list(requests[index].response))


class Generating:
    """Runs the rounds that each copy's scheduler plans, and collects the sampled tokens.

    A round is planned before the last one has been read, so a response that has stopped may run
    for one round more. Its further tokens are dropped.
    """

    def __init__(
        self,
        driver: Driver,
        shapes: Shapes,
        requests: Sequence[Request],
        generation: Generation,
        context: int,
        on_work: OnWork = None,
    ) -> None:
        self._on_work = on_work
        self._driver = driver
        self._shapes = shapes
        self._context = context
        self._requests = requests
        self._generation = generation
        work = workload(requests, 0)
        platform = shapes.platform
        self._prefix = min(work.prefix, shapes.prefix)
        self._mean_own = max(work.mean_own, 1)
        self._positions = [r.positions(len(r.tokens))[0] for r in requests if shapes.sets]
        self._lengths = [len(request.tokens) + len(request.response) for request in requests]
        self._schedulers = [
            Scheduler(
                PageTable(shapes.pages, shapes.prefix_pages),
                platform.page,
                shapes.slots,
                platform.steps,
                shapes.overbooks,
            )
            for _ in range(driver.copies)
        ]
        self._open: dict[int, Outcome] = {}
        self._saved: dict[int, Saved] = {}
        self._last_rows: dict[int, int] = {}  # by prompt
        self._extent = 0, 0  # of the last round

    def run(self) -> Iterator[Outcome]:
        return _lagging(self._work(), self._shapes.platform.lag)

    def _work(self) -> Iterator[Iterator[Outcome]]:
        shapes = self._shapes
        schedulers = self._schedulers
        intake = Intake(self._requests, len(schedulers), shapes)
        filling = min(shapes.prompts, shapes.nodes // self._mean_own + 1)
        enough = len(schedulers) * max(min(filling, int(shapes.slots * _REFILL)), 1)
        while True:
            coming = islice(intake.waiting, len(schedulers) * shapes.prompts)
            start = max(map(self._lengths.__getitem__, coming), default=0) - 1 - self._prefix
            largest = Response(-1, max(start, 0), shapes.response)
            rooms = [scheduler.room(largest) for scheduler in schedulers]
            idle = [scheduler.idle for scheduler in schedulers]
            if intake.waiting and (any(idle) or sum(rooms) >= min(enough, len(intake.waiting))):
                yield self._admit(intake.next_batch(rooms))
            elif not all(idle):
                yield self._sample()
            else:
                return

    def _limit(self, index: int) -> int:
        """A response ends at the token limit, or where the model's context does."""
        request = self._requests[index]
        room = self._context - len(request.tokens)
        return min(request.most_tokens or self._generation.sampling.max_new_tokens, max(room, 1))

    def _response(self, index: int) -> Response:
        request = self._requests[index]
        start = len(request.tokens) - 1 - self._prefix
        return Response(index, start, self._limit(index), scheduled=len(request.response))

    def _admit(self, batch: list[list[int]]) -> Iterator[Outcome]:
        trees, fills = [], []
        for scheduler, run in zip(self._schedulers, batch, strict=True):
            requests = [self._requests[index] for index in run]
            owned = [scheduler.admit(self._response(index)) for index in run]
            trees.append(build_tree(requests, self._shapes))
            fills.append(make_fills(owned, self._prefix, self._shapes))
        measured = self._driver.forward(trees, fills)
        return self._keep(_read_pass(measured, batch, self._requests, self._on_work))

    def _keep(self, outcomes: Iterator[Outcome]) -> Iterator[Outcome]:
        self._open |= {outcome.index: outcome for outcome in outcomes}
        yield from ()

    def _sample(self) -> Iterator[Outcome]:
        rounds = [scheduler.plan() for scheduler in self._schedulers]
        tables = [scheduler.table for scheduler in self._schedulers]
        self._pause_and_resume(rounds)
        used = max(table.used for table in tables)
        run = self._shapes.platform.page_run
        extent = self._shapes.extent_for(max(len(planned.rows) for planned in rounds), used)
        if self._shapes.platform.least_pool and extent[0] == self._extent[0]:
            extent = max(extent, self._extent)  # resizing copies the pool, so it must be rare
        self._extent = extent
        end = min(round_up(used, run), extent[1]) if run else extent[1]
        self._driver.move([table.compact(end) for table in tables])
        rows = [
            self._rows(planned, table, extent)
            for planned, table in zip(rounds, tables, strict=True)
        ]
        tokens, logits = self._driver.sample(rows)
        self._last_rows = {r[0]: row for planned in rounds for row, r in enumerate(planned.rows)}
        for scheduler, planned in zip(self._schedulers, rounds, strict=True):
            scheduler.dispatched(planned)
        return self._read_round(rounds, tokens, logits)

    def _pause_and_resume(self, rounds: list[Round]) -> None:
        """A paused response's pages wait in host memory, bit for bit."""
        for copy, planned in enumerate(rounds):
            for index, pages in planned.paused.items():
                self._saved[index] = self._driver.save(copy, pages)
            for index, pages in planned.resumed.items():
                self._driver.restore(copy, pages, self._saved.pop(index))

    def _rows(self, planned: Round, table: PageTable, extent: tuple[int, int]) -> Rows:
        owned = [table.owned[index] for index, _, _ in planned.rows]
        rows = make_rows(owned, self._prefix, extent, self._generation.sampling, self._shapes)
        for row, (index, step, steps) in enumerate(planned.rows):
            prompt = self._requests[index].tokens
            earlier = self._requests[index].response
            known = self._open[index].tokens if index in self._open else earlier
            rows.token[row] = known[-1] if known else prompt[-1]
            rows.source[row] = self._last_rows.get(index, NO_ROW)
            rows.position[row] = rows.place[row] = len(prompt) - 1 + step
            if rows.positions is not None:
                rows.positions[row, : len(prompt)] = prompt_positions = self._positions[index]
                rows.position[row] = prompt_positions[-1] + step
            rows.step[row], rows.steps[row] = step, steps
            rows.identity[row] = self._generation.identities[index]
            if rows.history is not None:
                rows.history[row] = prompt[0]
                rows.history[row, : len(prompt)] = prompt
                rows.history[row, len(prompt) : len(prompt) + len(known)] = known
        return rows

    def _read_round(
        self, rounds: list[Round], tokens: jax.Array, logits: jax.Array
    ) -> Iterator[Outcome]:
        chosen = np.asarray(tokens).reshape(len(rounds), self._shapes.slots, -1).tolist()
        if self._on_work:
            rows = (row for planned in rounds for row in planned.rows)
            self._on_work(0, sum(n for index, _, n in rows if index in self._open))
        for copy, planned in enumerate(rounds):
            for row, (index, _, steps) in enumerate(planned.rows):
                if (outcome := self._open.get(index)) is None:
                    continue
                for step, token in enumerate(chosen[copy][row][:steps]):
                    if token == NOT_FINITE:
                        raise ModelError(f"logits are not finite; {NOT_FINITE_FIX}")
                    if len(outcome.logits) < self._requests[index].logit_steps:
                        copy_logits = np.split(np.asarray(logits), len(rounds))[copy]
                        outcome.logits.append(copy_logits[step, :, row].copy())
                    if token in self._generation.stop_tokens:
                        outcome.finished = True
                        break
                    outcome.tokens.append(token)
                if (has_stopped := self._generation.has_stopped) and has_stopped(outcome.tokens):
                    outcome.finished = True
                if outcome.finished or len(outcome.tokens) == self._limit(index):
                    self._schedulers[copy].finish(index)
                    self._saved.pop(index, None)
                    yield self._open.pop(index)
