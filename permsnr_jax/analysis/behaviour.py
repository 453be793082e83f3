"""How answers depend on the order. Grids are [problems, orderings], with NaN for no answer."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy

from permsnr_jax.analysis.intervals import (
    Ratio,
    Samples,
    difference,
    known_mean,
    mean_where_known,
    slope,
)

SHUFFLES = 999  # of the orderings' labels, for a permutation test
_MOST_SHUFFLED = 1 << 20  # values at once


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


def comparable_part(hits: np.ndarray) -> np.ndarray:
    """Without the problems that have only one answer, which says nothing about order."""
    return np.where(np.isfinite(hits).sum(1, keepdims=True) > 1, hits, np.nan)


class Spread(NamedTuple):
    """The standard deviation of the orderings' accuracies."""

    spread: float
    spread_by_chance: float  # if no ordering were better than another
    spread_p: float


def spread(hits: np.ndarray, samples: Samples) -> Spread:
    """The spread, tested against a null in which each story's ordering labels are shuffled.

    Each hit is taken less its problem's mean, so an ordering gains nothing by missing hard ones.
    """
    hits = comparable_part(hits)
    hits = hits[:, np.isfinite(hits).any(0)]
    sums, counts = np.zeros((2, max(samples.numbers) + 1, hits.shape[1]))
    np.add.at(sums, samples.numbers, np.nan_to_num(hits - known_mean(hits, 1)[:, None]))
    np.add.at(counts, samples.numbers, np.isfinite(hits))
    sums = np.where(counts, sums, np.nan)[(np.abs(sums) > 1e-9).any(1)]
    if not sums.size:
        return Spread(0.0, 0.0, 1.0)
    totals = counts.sum(0)
    found = (np.nansum(sums, 0) / totals).std()
    null = np.concatenate([(batch.sum(1) / totals).var(1) for batch in _shuffled(sums)])
    reached = int((np.sqrt(null) >= found - 1e-12).sum())
    p = (1 + reached) / (1 + SHUFFLES)
    # If no shuffle reaches the spread, a gamma distribution fitted to the null gives a smaller p.
    if not reached and null.var():
        scale = null.var() / null.mean()
        p = min(p, float(scipy.special.gammaincc(null.mean() / scale, found**2 / scale)))
    return Spread(float(found), float(np.sqrt(null.mean())), p)


def _shuffled(values: np.ndarray) -> Iterator[np.ndarray]:
    """Batches of copies with each row shuffled. NaN keeps its place, and becomes 0."""
    rng = np.random.default_rng(0)
    step = max(_MOST_SHUFFLED // values.size, 1)
    for start in range(0, SHUFFLES, step):
        copies = np.tile(values, (min(step, SHUFFLES - start), 1, 1))
        mixed = rng.permuted(copies, axis=2)
        copies[np.isfinite(copies)] = mixed[np.isfinite(mixed)]
        yield np.nan_to_num(copies)


def pull(picks: np.ndarray, at_place: np.ndarray, samples: Samples) -> tuple[Ratio, np.ndarray]:
    """How much more often the pick is what stands at a place than what stands there at other times.

    Returns it over the problems, and for each ordering. Some problem must have two picks.
    """
    picks = comparable_part(picks)
    is_known = np.isfinite(picks)
    things = np.unique(at_place)[:, None, None]
    counts = ((at_place == things) & is_known).sum(-1, keepdims=True)
    shares = counts / is_known.sum(1, keepdims=True).clip(1)
    pulls = np.where(is_known, (picks == at_place) - ((picks == things) * shares).sum(0), np.nan)
    found = mean_where_known(pulls, samples, -float(shares.max()))
    assert found
    return found, known_mean(pulls, 0)


def p_of_mean(by_ordering: np.ndarray) -> float:
    """The p-value of the claim that the mean is above zero, with the orderings as the sample."""
    by_ordering = by_ordering[np.isfinite(by_ordering)]
    count = len(by_ordering)
    return _t_test(by_ordering.mean(), by_ordering - by_ordering.mean(), count - 2, 1 / count)


def p_of_lead(hits: np.ndarray, groups: np.ndarray, high: float, low: float) -> float:
    """The p-value of the claim that group `high` beats `low`, with the orderings as the sample.

    Both groups must have an answer.
    """
    counts = np.isfinite(hits).sum(0)
    # In log-odds: near 0 or 1, accuracies are too skewed for a t-test on a few orderings.
    by_ordering = scipy.special.logit((np.nansum(hits, 0) + 0.5) / (counts + 1))[counts > 0]
    groups = groups[counts > 0]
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
