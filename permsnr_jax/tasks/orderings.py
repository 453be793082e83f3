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


def ordering_bank(lines: int, size: int, label: str) -> tuple[Ordering, ...]:
    """The reference ordering, then distinct shuffles. A larger bank extends a smaller one."""
    possible = math.factorial(lines)
    if size > possible:
        raise UsageError(
            f"task.orderings is {size}, but {lines} rule lines have only {possible} orderings; "
            "lower task.orderings, or raise the depth or the distractors"
        )
    bank = {tuple(range(lines)): None}
    attempts = itertools.count()
    while len(bank) < size:
        bank[shuffled(lines, f"{label}/ordering/{next(attempts)}")] = None
    return tuple(bank)
