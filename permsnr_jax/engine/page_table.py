"""Who owns which page of the pool."""

import heapq


class PageTable:
    """Pages below `shared` hold the common prefix. Each of the others is free or has one owner.

    The lowest free page goes first, because attention reads the pool up to its last page in use.
    """

    def __init__(self, pages: int, shared: int) -> None:
        self._pages = pages
        self._free = list(range(shared, pages))  # a heap
        self.owned: dict[int, list[int]] = {}  # each owner's pages, in the order of its positions

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def used(self) -> int:
        return self._pages - self.free

    def grow(self, owner: int, count: int) -> list[int]:
        """Brings an owner to at least `count` pages, and returns all of them."""
        pages = self.owned.setdefault(owner, [])
        pages += [heapq.heappop(self._free) for _ in range(count - len(pages))]
        return list(pages)

    def release(self, owner: int) -> list[int]:
        pages = self.owned.pop(owner, [])
        for page in pages:
            heapq.heappush(self._free, page)
        return pages

    def compact(self, end: int) -> list[tuple[int, int]]:
        """Moves all owned pages below `end`, which is at least `used`. Returns (from, to) pairs."""
        moves = []
        for pages in self.owned.values():
            for place, page in enumerate(pages):
                if page >= end:
                    pages[place] = heapq.heapreplace(self._free, page)
                    moves.append((page, pages[place]))
        return moves
