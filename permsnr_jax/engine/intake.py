"""The prompts that wait for a forward pass, and how they are cut into trees."""

import collections
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice

from permsnr_jax.backend import Request, own_tokens, sort_key
from permsnr_jax.engine.shapes import Shapes
from permsnr_jax.engine.tree import count_nodes

_MOST_SORTED = 4096  # pooled states that may wait in memory for the rest of their chunks
_WORTH_WAITING = 1.05
_FULL_ENOUGH = 0.9  # of a pass, for a smaller one not to be preferred
_MANY_TILES = 32  # from this many on, a partly empty tile costs less than an extra pass might


class Intake:
    """Sorts the prompts so that neighbours share long prefixes.

    It sorts one stretch of prompts at a time, so that results stay roughly in order.
    """

    def __init__(self, requests: Sequence[Request], copies: int, shapes: Shapes) -> None:
        self._requests = requests
        self._copies = copies
        self._shapes = shapes
        self._keys = [request.keyed(request.tokens) for request in requests]
        self.waiting = collections.deque(self._sorted(len(requests), self._stretch()))

    def _sorted(self, count: int, stretch: int) -> Iterator[int]:
        for start in range(0, count, stretch):
            indices = range(start, min(start + stretch, count))
            yield from sorted(indices, key=lambda index: sort_key(self._keys[index]))

    def _stretch(self) -> int:
        """How many prompts to sort together: one batch, or more if that shares more prefixes."""
        size = self._shapes.prompts
        batch = self._copies * size
        most = max(_MOST_SORTED // self._shapes.poolings, batch)

        def nodes(stretch: int) -> int:
            keys = [self._keys[i] for i in self._sorted(min(len(self._keys), most), stretch)]
            return sum(sum(own_tokens(keys[at : at + size])) for at in range(0, len(keys), size))

        enough = _WORTH_WAITING * nodes(most)
        shorter = (batch * times for times in (1, 4, 16) if batch * times < most)
        return next((stretch for stretch in shorter if nodes(stretch) <= enough), most)

    def next_batch(self, rooms: Sequence[int] = ()) -> list[list[int]]:
        """Each copy's prompts, no more than it has room for, and as evenly as that allows."""
        most = self._shapes.prompts
        rooms = [min(room, most) for room in rooms] or [most] * self._copies
        counts = [0] * self._copies
        left = len(self.waiting)
        for place, copy in enumerate(sorted(range(self._copies), key=rooms.__getitem__)):
            counts[copy] = min(rooms[copy], -(-left // (self._copies - place)))
            left -= counts[copy]
        batch = []
        for count in counts:
            count = self._fitting(list(islice(self.waiting, count)), whole_tiles=left > 0)
            batch.append([self.waiting.popleft() for _ in range(count)])
        return batch

    def _fitting(self, offered: list[int], whole_tiles: bool) -> int:
        """How many of these prompts fit in a tree. `whole_tiles` avoids a partly empty tile."""
        prompts = [self._keys[index] for index in offered]
        size = self._shapes.platform.tokens
        beyond = (count_nodes([self._requests[i]]) - len(self._keys[i]) for i in offered)
        nodes = accumulate(map(sum, zip(own_tokens(prompts), beyond, strict=True)))
        held = [count for count in nodes if count <= self._shapes.nodes]
        if self._shapes.platform.fixed_loops and held:

            def fullness(room: int) -> tuple[float, int]:
                used = max((count for count in held if count <= room), default=0)
                return min(used / room, _FULL_ENOUGH), room

            room = max(self._shapes.pass_sizes(), key=fullness)
            return sum(count <= room for count in held)
        if whole_tiles and held and held[-1] < _MANY_TILES * size:
            return sum(count <= held[-1] // size * size for count in held) or len(held)
        return len(held)


def tree_sizes(requests: Sequence[Request], copies: int, shapes: Shapes) -> Iterator[list[int]]:
    """Each copy's nodes in each batch: prefixes are shared within a tree, not between trees."""
    intake = Intake(requests, copies, shapes)
    while intake.waiting:
        yield [count_nodes([requests[index] for index in run]) for run in intake.next_batch()]
