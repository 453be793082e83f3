"""Calls the compiled programs, and holds the pool between calls. Scheduling is done elsewhere."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from permsnr_jax.config.fields import Sampling
from permsnr_jax.engine import programs
from permsnr_jax.engine.decode import Rows
from permsnr_jax.engine.mesh import DATA_AXIS
from permsnr_jax.engine.pages import NO_PAGE, Fills, Pool
from permsnr_jax.engine.prefill import Measured
from permsnr_jax.engine.shapes import PAGES_IN_TRANSIT, Shapes
from permsnr_jax.engine.tables import make_fills, make_rows
from permsnr_jax.engine.tracing import as_compiled, for_programs
from permsnr_jax.engine.tree import Tree, empty_tree
from permsnr_jax.models.decoder import Decoder
from permsnr_jax.models.parts import MODEL_AXIS

Saved = list[list[Pool]]  # in host memory: a few pages at a time, in each stack of layers


class Driver:
    """Every sequence passed to its methods has one item for each copy of the weights.

    On an accelerator, no method but `idle` waits for the devices.
    """

    def __init__(
        self, stacks: Sequence[Decoder], mesh: Mesh, shapes: Shapes, sampling: Sampling | None
    ) -> None:
        self._stacks = stacks = [for_programs(stack, mesh) for stack in stacks]
        self._mesh = mesh
        self._shapes = shapes
        self._sampling = sampling and as_compiled(sampling)
        self._sized = {"mesh": mesh, "shapes": shapes}
        self.copies = mesh.shape[DATA_AXIS]
        self._pools: list[Any] = [
            programs.empty_pool(stack, **self._sized) if shapes.slots else None for stack in stacks
        ]
        no_tokens = np.zeros((shapes.slots, shapes.platform.steps), np.int32)
        self._last = self._distribute([no_tokens] * self.copies) if shapes.slots else None

    def forward(self, trees: Sequence[Tree], fills: Sequence[Fills] | None = None) -> Measured:
        most = np.max([tree.used for tree in trees], axis=0)
        if self._mesh.shape[MODEL_AXIS] > 1:  # loops that hold collectives must run equally often
            trees = [tree._replace(used=most) for tree in trees]
        if fills:
            self._reach(max(targets.page.max() for targets in fills))
        tree = self._distribute([tree.cut(self._shapes.pass_size_for(most[0])) for tree in trees])
        targets = fills and self._distribute(fills)
        so_far = programs.start_pass(self._stacks[0], tree, **self._sized)
        for index, stack in enumerate(self._stacks):
            so_far, self._pools[index] = programs.pass_layers(
                stack, tree, so_far, self._pools[index], targets, **self._sized
            )
        given = self._stacks[0], tree, so_far
        pooled, scores = programs.end_pass(*given, **self._sized)
        for tile in range(-(-most[1] // self._shapes.platform.queries)):
            tiles = self._distribute([np.array([tile], np.int32)] * self.copies)
            scores = programs.score_tile(*given, scores, tiles, **self._sized)
        return Measured(pooled, scores)

    def sample(self, per_copy: Sequence[Rows]) -> tuple[jax.Array, jax.Array]:
        """One round. Returns the cursor's tokens and logits."""
        rows = self._distribute(per_copy)
        first = self._stacks[0]
        sized = self._sized
        self._resize(len(per_copy[0].ownership.owner))
        cursor = programs.start_round(first, rows, self._last, **sized)
        if self._shapes.platform.stacked:
            cursor, self._pools[0] = programs.run_steps(
                first, rows, cursor, self._pools[0], sampling=self._sampling, **sized
            )
        else:
            unpaged = rows._replace(ownership=None)  # so that one program serves any size of pool
            for _ in range(self._shapes.platform.steps):
                for index, stack in enumerate(self._stacks):
                    cursor, self._pools[index] = programs.step_layers(
                        stack, rows, cursor, self._pools[index], **sized
                    )
                cursor = programs.end_step(first, unpaged, cursor, sampling=self._sampling, **sized)
        self._last = cursor.tokens
        return cursor.tokens, cursor.logits

    def idle(self) -> None:
        """Calls every program once, with nothing to do."""
        shapes = self._shapes
        copies = self.copies
        fills = [make_fills([], 0, shapes)] * copies if self._sampling else None
        for nodes in shapes.pass_sizes():
            tree = empty_tree(shapes)
            tree.used[:] = nodes if shapes.platform.fixed_loops else 0, bool(shapes.choices)
            last: Any = self.forward([tree] * copies, fills)
        if self._sampling:
            self.move([[(0, 0)]] * copies)
            for extent in shapes.extents():
                last = self.sample([make_rows([], 0, extent, self._sampling, shapes)] * copies)
        jax.block_until_ready(last)

    def move(self, moves: Sequence[Sequence[tuple[int, int]]]) -> None:
        sources, targets = (
            [[move[end] for move in copy_moves] for copy_moves in moves] for end in (0, 1)
        )
        for source, target in zip(
            self._in_transit(sources), self._in_transit(targets), strict=True
        ):
            self._put(target, self._take(source))

    def save(self, copy: int, pages: Sequence[int]) -> Saved:
        """Pinned memory takes a copy many times as fast as NumPy's does."""
        pinned = NamedSharding(self._mesh, programs.POOL, memory_kind="pinned_host")
        return [jax.device_put(self._take(some), pinned) for some in self._of_copy(copy, pages)]

    def restore(self, copy: int, pages: Sequence[int], saved: Saved) -> None:
        """There may be more pages than were saved. Those get numbers that nothing reads."""
        on_devices = NamedSharding(self._mesh, programs.POOL)
        for some, contents in zip(self._of_copy(copy, pages), saved, strict=False):
            self._put(some, jax.device_put(contents, on_devices))

    def _of_copy(self, copy: int, pages: Sequence[int]) -> Iterator[np.ndarray]:
        return self._in_transit([pages if other == copy else [] for other in range(self.copies)])

    def _reach(self, page: int) -> None:
        if page >= self._pools[0].keys.shape[1]:
            self._resize(self._shapes.pool_for(page + 1))

    def _resize(self, count: int) -> None:
        if self._shapes.platform.least_pool and count != self._pools[0].keys.shape[1]:
            for index, pool in enumerate(self._pools):  # in turn, so only one is in memory twice
                resized = programs.resize_pool(pool, mesh=self._mesh, count=count)
                self._pools[index] = jax.block_until_ready(resized)

    def _in_transit(self, pages: Sequence[Sequence[int]]) -> Iterator[np.ndarray]:
        for start in range(0, max(map(len, pages)), PAGES_IN_TRANSIT):
            some = np.full((self.copies, PAGES_IN_TRANSIT), NO_PAGE, np.int32)
            for row, copy_pages in zip(some, pages, strict=True):
                row[: max(len(copy_pages) - start, 0)] = copy_pages[
                    start : start + PAGES_IN_TRANSIT
                ]
            yield some

    def _take(self, pages: np.ndarray) -> list[Pool]:
        self._reach(pages.max())
        placed = self._distribute(list(pages))
        return [programs.take_pages(pool, placed, mesh=self._mesh) for pool in self._pools]

    def _put(self, pages: np.ndarray, contents: list[Pool]) -> None:
        self._reach(pages.max())
        placed = self._distribute(list(pages))
        for index, taken in enumerate(contents):
            pool = self._pools[index]
            self._pools[index] = programs.put_pages(pool, placed, taken, mesh=self._mesh)

    def _distribute(self, per_copy: Sequence[Any]) -> Any:
        return programs.distribute(per_copy, self._mesh)
