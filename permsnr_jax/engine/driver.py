"""Calls the compiled programs, and holds the pool between calls. Scheduling is done elsewhere."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from permsnr_jax.config.fields import Sampling
from permsnr_jax.engine import programs
from permsnr_jax.engine.decode import Rows
from permsnr_jax.engine.mesh import DATA_AXIS
from permsnr_jax.engine.pages import NO_PAGE, Fills, Pool
from permsnr_jax.engine.prefill import Measured
from permsnr_jax.engine.shapes import PAGES_IN_TRANSIT, Shapes
from permsnr_jax.engine.tables import make_fills, make_rows
from permsnr_jax.engine.tracing import compile_programs
from permsnr_jax.engine.tree import Tree, empty_tree
from permsnr_jax.models.decoder import Decoder
from permsnr_jax.models.parts import MODEL_AXIS

SavedPage = list[Pool]  # on the host: its contents in each stack of layers


class Driver:
    """Every sequence passed to its methods has one item for each copy of the weights.

    `save` waits for the devices, and on a GPU so does `forward`.
    """

    def __init__(
        self, stacks: Sequence[Decoder], mesh: Mesh, shapes: Shapes, sampling: Sampling | None
    ) -> None:
        everywhere = NamedSharding(mesh, PartitionSpec())
        stacks = [stack.for_programs(lambda x: jax.device_put(x, everywhere)) for stack in stacks]
        self._stacks = stacks
        self._mesh = mesh
        self._shapes = shapes
        # The programs need neither: rows carry the token limit, and the host finds stop strings.
        self._sampling = sampling and replace(sampling, max_new_tokens=0, stop=())
        if self._sampling and shapes.platform.stacked:
            compile_programs(stacks[0], mesh, shapes, self._sampling)
        self._sized = {"mesh": mesh, "shapes": shapes}
        self.copies = mesh.shape[DATA_AXIS]
        self._pools: list[Any] = [
            programs.empty_pool(stack, **self._sized) if shapes.slots else None for stack in stacks
        ]
        no_tokens = np.zeros((shapes.slots, shapes.platform.steps), np.int32)
        self._last = self._distribute([no_tokens] * self.copies) if shapes.slots else None

    def forward(self, trees: Sequence[Tree], fills: Sequence[Fills] | None = None) -> Measured:
        if self._mesh.shape[MODEL_AXIS] > 1:  # loops that hold collectives must run equally often
            most = np.max([tree.used for tree in trees], axis=0)
            trees = [tree._replace(used=most) for tree in trees]
        if fills:
            self._reach(max(targets.page.max() for targets in fills))
        tree = self._distribute(trees)
        targets = fills and self._distribute(fills)
        so_far = programs.start_pass(self._stacks[0], tree, **self._sized)
        for index, stack in enumerate(self._stacks):
            so_far, self._pools[index] = programs.pass_layers(
                stack, tree, so_far, self._pools[index], targets, **self._sized
            )
        return programs.end_pass(self._stacks[0], tree, so_far, **self._sized)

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
        last: Any = self.forward([empty_tree(shapes)] * copies, fills)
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

    def save(self, pages: Sequence[Sequence[int]]) -> list[list[SavedPage]]:
        saved: list[list[SavedPage]] = [[] for _ in pages]
        for some in self._in_transit(pages):
            taken = jax.device_get(self._take(some))
            for copy, place in np.argwhere(some != NO_PAGE):
                saved[copy].append(
                    [
                        Pool(*(np.split(x, self.copies)[copy][:, place].copy() for x in pool))
                        for pool in taken
                    ]
                )
        return saved

    def restore(self, pages: Sequence[Sequence[int]], saved: Sequence[Sequence[SavedPage]]) -> None:
        sources = [iter(copy_saved) for copy_saved in saved]
        for some in self._in_transit(pages):
            padding = next(copy_saved[0] for copy_saved in saved if copy_saved)
            contents = [
                [padding if page == NO_PAGE else next(source) for page in copy_pages]
                for copy_pages, source in zip(some, sources, strict=True)
            ]
            blocks = [
                jax.tree.map(lambda *xs: np.stack(xs, 1), *copy_contents)
                for copy_contents in contents
            ]
            self._put(some, programs.distribute(blocks, self._mesh, programs.POOL))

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
