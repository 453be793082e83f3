"""How answers depend on the order. Grids are [problems, orderings]."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import scipy

from permsnr_jax.analysis.intervals import (
    Estimate,
    Ratio,
    Samples,
    difference,
    mean_where_known,
    ratio,
    slope,
)

SHUFFLES = 999  # of the orderings' labels, for a permutation test


def kendall_distances(places: np.ndarray) -> np.ndarray:
    """The share of pairs that each ordering swaps: 0 is the reference, and 1 its reverse.

    The last axis holds the places of some lines, or a whole ordering.
    """
    count = places.shape[-1]
    swapped = [(places[..., i, None] > places[..., i + 1 :]).sum(-1) for i in range(count)]
    return np.sum(swapped, 0) / max(count * (count - 1) // 2, 1)


def order_effects(
    hits: np.ndarray, distances: np.ndarray, in_order: np.ndarray, samples: Samples
) -> dict[str, Ratio | None]:
    """The two slopes leave out the reference ordering, which would dominate them."""
    shuffled = hits[:, 1:]
    return {
        "reference_gain": difference(hits[:, 0], shuffled, samples),
        "slope_on_distance": slope(shuffled, distances[:, 1:], samples),
        "in_order_gain": slope(shuffled, in_order[:, 1:], samples),
    }


def agreements(answers: Sequence[Sequence[Hashable]]) -> np.ndarray:
    """For each problem, how often two orderings get the same answer. None is no answer at all."""
    counts = [Counter(answer for answer in row if answer is not None) for row in answers]
    equal = np.array([sum(n * (n - 1) for n in count.values()) for count in counts])
    pairs = np.array([count.total() * (count.total() - 1) for count in counts])
    return np.where(pairs > 0, equal / np.maximum(pairs, 1), np.nan)


def agreement(answers: Sequence[Sequence[Hashable]], samples: Samples) -> Estimate | None:
    return found.estimate if (found := mean_where_known(agreements(answers), samples)) else None


class Spread(NamedTuple):
    """The standard deviation of the orderings' accuracies."""

    spread: float
    spread_by_chance: float  # if no ordering were better than another
    spread_p: float


def spread(hits: np.ndarray, samples: Samples) -> Spread:
    """The spread, tested against a null in which each story's ordering labels are shuffled."""
    sums = np.zeros((max(samples.numbers) + 1, hits.shape[1]))
    np.add.at(sums, samples.numbers, hits / len(hits))
    sums = sums[np.ptp(sums, axis=1) > 0]
    rng = np.random.default_rng(0)
    found = sums.sum(0).std()
    null = np.array([rng.permuted(sums, axis=1).sum(0).var() for _ in range(SHUFFLES)])
    reached = int((np.sqrt(null) >= found - 1e-12).sum())
    p = (1 + reached) / (1 + SHUFFLES)
    # If no shuffle reaches the spread, a gamma distribution fitted to the null gives a smaller p.
    if not reached and null.var():
        scale = null.var() / null.mean()
        p = min(p, float(scipy.special.gammaincc(null.mean() / scale, found**2 / scale)))
    return Spread(float(found), float(np.sqrt(null.mean())), p)


def pull(picks: np.ndarray, at_place: np.ndarray, samples: Samples) -> tuple[Ratio, np.ndarray]:
    """How much more often the pick is what stands at a place than what stands there at other times.

    Returns it over the problems, and for each ordering.
    """
    things = np.unique(at_place)[:, None, None]
    shares = (at_place == things).mean(-1, keepdims=True)
    pulls = (picks == at_place) - ((picks == things) * shares).sum(0)
    return ratio(pulls.mean(1), 1, samples, -float(shares.max()), 1), pulls.mean(0)


def p_of_mean(by_ordering: np.ndarray) -> float:
    """The p-value of the claim that the mean is above zero, with the orderings as the sample."""
    count = len(by_ordering)
    return _t_test(by_ordering.mean(), by_ordering - by_ordering.mean(), count - 2, 1 / count)


def p_of_lead(hits: np.ndarray, groups: np.ndarray, high: float, low: float) -> float:
    """The p-value of the claim that group `high` beats `low`, with the orderings as the sample."""
    # In log-odds: near 0 or 1, accuracies are too skewed for a t-test on a few orderings.
    by_ordering = scipy.special.logit((hits.sum(0) + 0.5) / (len(hits) + 1))
    means = {group: by_ordering[groups == group].mean() for group in np.unique(groups)}
    residuals = by_ordering - [means[group] for group in groups]
    weight = 1 / np.sum(groups == high) + 1 / np.sum(groups == low)
    return _t_test(means[high] - means[low], residuals, len(groups) - len(means), weight)


def _t_test(value: float, residuals: np.ndarray, freedom: int, weight: float) -> float:
    """A one-sided p-value, doubled: in simulation, few orderings give a small p twice too often."""
    if freedom < 1:
        return 1
    error = np.sqrt(weight * np.square(residuals).sum() / freedom)
    return min(2 * float(scipy.special.stdtr(freedom, -value / max(error, 1e-12))), 1)
