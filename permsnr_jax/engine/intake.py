"""The prompts that wait for a forward pass, and how they are cut into trees."""

import collections
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice

from permsnr_jax.backend import Request, common_prefix
from permsnr_jax.engine.shapes import Shapes
from permsnr_jax.engine.tree import count_nodes


class Intake:
    """Sorted a batch's worth at a time: neighbours share the most, and results stay in order."""

    def __init__(self, requests: Sequence[Request], copies: int, shapes: Shapes) -> None:
        self._requests, self._copies, self._shapes = requests, copies, shapes
        batch = copies * shapes.prompts
        order = sorted(
            range(len(requests)), key=lambda i: (i // batch, requests[i].tokens.tolist())
        )
        self.waiting = collections.deque(order)

    def next_batch(self, rooms: Sequence[int] = ()) -> list[list[int]]:
        """Each copy's prompts, no more than it has room for, and as evenly as that allows."""
        most = self._shapes.prompts
        rooms = [min(room, most) for room in rooms] or [most] * self._copies
        counts, left = [0] * self._copies, len(self.waiting)
        for place, copy in enumerate(sorted(range(self._copies), key=rooms.__getitem__)):
            counts[copy] = min(rooms[copy], -(-left // (self._copies - place)))
            left -= counts[copy]
        batch = []
        for count in counts:
            if left:
                count = self._whole_tiles(list(islice(self.waiting, count)))
            batch.append([self.waiting.popleft() for _ in range(count)])
        return batch

    def _whole_tiles(self, offered: list[int]) -> int:
        """How many to keep, so that none is left to start a tile that would stay part empty."""
        requests, size = [self._requests[index] for index in offered], self._shapes.platform.tokens
        nodes = list(
            accumulate(
                count_nodes([request])
                - (i and common_prefix(requests[i - 1].tokens, request.tokens))
                for i, request in enumerate(requests)
            )
        )
        return sum(count <= nodes[-1] // size * size for count in nodes) or len(nodes)


def tree_sizes(requests: Sequence[Request], copies: int, shapes: Shapes) -> Iterator[list[int]]:
    """Each copy's nodes in each batch: prefixes are shared within a tree, not between trees."""
    intake = Intake(requests, copies, shapes)
    while intake.waiting:
        yield [count_nodes([requests[index] for index in run]) for run in intake.next_batch()]
