"""How answers depend on the order. Grids are [problems, orderings]."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from permsnr_jax.analysis.intervals import (
    Estimate,
    Samples,
    difference_interval,
    share_interval,
    slope_interval,
)

_SHUFFLES = 999


def kendall_distances(places: np.ndarray) -> np.ndarray:
    """The share of pairs that each ordering swaps: 0 is the reference, and 1 its reverse.

    The last axis holds the places of some lines, or a whole ordering.
    """
    count = places.shape[-1]
    swapped = [(places[..., i, None] > places[..., i + 1 :]).sum(-1) for i in range(count)]
    return np.sum(swapped, 0) / max(count * (count - 1) // 2, 1)


def order_effects(
    hits: np.ndarray, distances: np.ndarray, in_order: np.ndarray, samples: Samples
) -> dict[str, Estimate | None]:
    """The last two leave out the reference, which would rule both."""
    shuffled = hits[:, 1:]
    return {
        "reference_gain": difference_interval(hits[:, 0], shuffled, samples),
        "slope_on_distance": slope_interval(shuffled, distances[:, 1:], samples),
        "in_order_gain": slope_interval(shuffled, in_order[:, 1:], samples),
    }


def agreement(answers: Sequence[Sequence[Hashable]], samples: Samples) -> Estimate:
    """How often two orderings of one problem get the same answer. No answer agrees with none."""
    count = len(answers[0])
    pairs = [
        sum(n * (n - 1) for answer, n in Counter(row).items() if answer is not None)
        for row in answers
    ]
    return share_interval(np.array(pairs) / (count * (count - 1)), samples)


class Spread(NamedTuple):
    """The standard deviation of the orderings' accuracies."""

    spread: float
    spread_by_chance: float  # if no ordering were better than another
    spread_p: float


def spread(hits: np.ndarray, samples: Samples) -> Spread:
    """Against that with each story's ordering labels shuffled."""
    sums = np.zeros((max(samples.numbers) + 1, hits.shape[1]))
    np.add.at(sums, samples.numbers, hits / len(hits))
    sums, rng = sums[np.ptp(sums, axis=1) > 0], np.random.default_rng(0)
    found = sums.sum(0).std()
    null = np.array([rng.permuted(sums, axis=1).sum(0).std() for _ in range(_SHUFFLES)])
    reached = int((null >= found - 1e-12).sum())
    return Spread(float(found), float(np.sqrt(np.mean(null**2))), (1 + reached) / (1 + _SHUFFLES))


def pull_of_last(picks: np.ndarray, last: np.ndarray, samples: Samples) -> Estimate:
    """How much more often the pick is the last example's label than another ordering's last."""
    labels = np.unique(last)[:, None, None]
    by_chance = ((picks == labels).mean(-1) * (last == labels).mean(-1)).sum(0)
    return difference_interval(picks == last, by_chance, samples)
