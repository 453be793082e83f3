"""Seeded shuffles, and the bank of orderings that a setting's problems share (paper B.2)."""

import hashlib
import itertools
import math

from permsnr_jax.errors import UsageError
from permsnr_jax.tasks.problem import Ordering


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


def ordering_bank(lines: int, size: int, seed: int, kinds: int = 1) -> tuple[Ordering, ...]:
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
