"""Seeded shuffles, and the banks of orderings: the paper's (B.2), and the designed ones."""

import functools
import hashlib
import itertools
import math

from permsnr_jax.errors import UsageError

Ordering = tuple[int, ...]
Bank = tuple[Ordering, ...]

_TAUS = (1, 0.5, 0, -0.5, -1)
_MOST_FOR_TAU = 100  # items


def shuffled(count: int, label: str) -> Ordering:
    """A uniform permutation of range(count) that depends on the label alone.

    Sorting by a hash gives the same prompts everywhere; NumPy and `random` may change their
    streams between versions.
    """
    return tuple(
        sorted(range(count), key=lambda index: hashlib.sha256(f"{label}/{index}".encode()).digest())
    )


def count_orderings(lines: int, kinds: int = 1) -> int:
    return math.factorial(lines // kinds) ** kinds


def ordering_bank(lines: int, size: int, seed: int | str, kinds: int = 1) -> Bank:
    """The reference ordering, then distinct shuffles. A larger bank extends a smaller one.

    Line i is of kind i % kinds, and only ever trades places with lines of its kind.
    """
    if size > (possible := count_orderings(lines, kinds)):
        raise UsageError(
            f"task.orderings is {size}, but {lines} rule lines have only {possible} orderings; "
            "lower task.orderings, or raise the depth or the distractors"
        )
    bank = {tuple(range(lines)): None}
    attempts = itertools.count()
    while len(bank) < size:
        label = f"{seed}/ordering/{lines}/{next(attempts)}"
        moves = [shuffled(lines // kinds, f"{label}/{kind}") for kind in range(kinds)]
        bank[tuple(moves[i % kinds][i // kinds] * kinds + i % kinds for i in range(lines))] = None
    return tuple(bank)


def cyclic_bank(lines: int, size: int) -> Bank:
    return tuple((*range(turn, lines), *range(turn)) for turn in range(min(size, lines)))


def positions_bank(lines: int, size: int, needed: int) -> Bank:
    """The first `needed` lines move together, through evenly spaced places from first to last."""
    others = range(needed, lines)
    size = min(size, len(others) + 1)
    places = (step * len(others) // max(size - 1, 1) for step in range(size))
    return tuple((*others[:place], *range(needed), *others[place:]) for place in places)


def tau_bank(lines: int, size: int, seed: int | str, needed: int, chains: int = 1) -> Bank:
    """The first `needed` lines take each Kendall tau in turn, and the others fall at random.

    Where the lines are several `chains`, all of them take that tau. In each round of the taus, the
    needed chain's ending has one rank among the endings, so that copying by rank favours no tau.
    A tau whose orderings are used up loses its turn. A larger bank extends a smaller one.
    """
    if not 2 <= needed <= _MOST_FOR_TAU:
        raise UsageError(
            f"task.design=tau orders 2 to {_MOST_FOR_TAU} needed items, and a problem has "
            f"{needed}; use another design"
        )
    pairs = math.comb(needed, 2)
    swapped = [math.ceil(pairs * (1 - abs(tau)) / 2 - 0.5) for tau in _TAUS]
    levels = [
        swaps if tau >= 0 else pairs - swaps for tau, swaps in zip(_TAUS, swapped, strict=True)
    ]
    mixtures = math.factorial(lines) // math.factorial(needed) ** chains
    room = {level: _by_swaps(needed)[level] ** chains * mixtures for level in levels}
    if chains > 1 and size > len(room):
        size -= size % len(room)  # an unfinished round would give some taus a rank more
    size = min(size, sum(room.values()))
    attempts = itertools.count()
    bank: dict[Ordering, None] = {}
    for turn, level in enumerate(itertools.cycle(list(room))):
        ordering = tuple(range(lines))
        while room[level] and ordering in bank:
            label = f"{seed}/tau/{lines}/{next(attempts)}"
            ordering = _mixed(lines, needed, chains, level, label)
            ordering = _with_ending_at(turn // len(room) % chains, ordering, needed, chains)
        bank[ordering] = None
        room[level] = max(room[level] - 1, 0)
        if len(bank) == size:
            break
    return tuple(bank)


def _mixed(lines: int, length: int, chains: int, swaps: int, label: str) -> Ordering:
    """A shuffle in which each of the first chains has so many of its pairs swapped."""
    steps = [
        iter(_with_swaps(length, swaps, f"{label}/{c}" if c else label)) for c in range(chains)
    ]
    return tuple(
        line - line % length + next(steps[line // length]) if line < chains * length else line
        for line in shuffled(lines, label)
    )


def _with_ending_at(rank: int, ordering: Ordering, length: int, chains: int) -> Ordering:
    """The first chain trades places with the one whose last line has that rank among theirs."""
    endings = [line for line in ordering if line % length == length - 1 and line < chains * length]
    other = endings[rank] // length
    shifts = {0: other * length, other: -other * length}
    return tuple(line + shifts.get(line // length, 0) for line in ordering)


@functools.cache
def _by_swaps(count: int) -> list[int]:
    """How many orderings of so many items swap no pair, one pair, two pairs, and so on."""
    if count < 2:
        return [1]
    fewer = _by_swaps(count - 1)
    return [sum(fewer[max(n - count + 1, 0) : n + 1]) for n in range(math.comb(count, 2) + 1)]


def _with_swaps(count: int, swaps: int, label: str) -> list[int]:
    """Drawn evenly from the orderings that swap so many pairs."""
    rank = int.from_bytes(hashlib.shake_256(label.encode()).digest(128)) % _by_swaps(count)[swaps]
    left = list(range(count))
    ordering = []
    while left:
        rest = _by_swaps(len(left) - 1)
        passed = max(swaps - len(rest) + 1, 0)  # the next item passes so many smaller ones
        while rank >= rest[swaps - passed]:
            rank -= rest[swaps - passed]
            passed += 1
        ordering.append(left.pop(passed))
        swaps -= passed
    return ordering
