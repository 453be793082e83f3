"""What the answers show, with problems as the unit that is sampled."""

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import scipy  # loads scipy.stats, which takes a second, on first use


class Estimate(NamedTuple):
    """A value with its 95% interval, where there are enough problems for one."""

    value: float
    low: float | None = None
    high: float | None = None


def mean_interval(per_problem: np.ndarray) -> Estimate:
    mean, problems = float(per_problem.mean()), len(per_problem)
    if problems < 2 or np.ptp(per_problem) == 0:  # no spread seen is no proof of none
        return Estimate(mean)
    margin = float(scipy.stats.t.ppf(0.975, problems - 1) * scipy.stats.sem(per_problem))
    return Estimate(mean, mean - margin, mean + margin)


def share_interval(hits: np.ndarray) -> Estimate:
    """From booleans [problems, orderings]: Wilson's interval at the effective sample size.

    One problem's orderings tend to succeed together, so they count for less than their number.
    """
    share, problems = float(hits.mean()), len(hits)
    if problems < 2:
        return Estimate(share)
    variance = hits.mean(1).var(ddof=1) / problems
    size = min(share * (1 - share) / variance, hits.size) if variance > 1e-12 else problems
    spread = scipy.stats.t.ppf(0.975, problems - 1) ** 2 / size
    centre = (share + spread / 2) / (1 + spread)
    margin = math.sqrt(spread * share * (1 - share) + spread**2 / 4) / (1 + spread)
    return Estimate(share, max(float(centre - margin), 0), min(float(centre + margin), 1))


def kendall_distances(orderings: Sequence[Sequence[int]]) -> np.ndarray:
    """The share of pairs of lines that each ordering swaps: 0 is the reference, 1 its reverse."""
    bank = np.array(orderings)
    earlier, later = np.triu_indices(bank.shape[1], 1)
    return (bank[:, earlier] > bank[:, later]).sum(1) / max(len(earlier), 1)


def in_order(ordering: Sequence[int], needed: Sequence[int]) -> bool:
    """Whether each needed line is shown before the one that uses it."""
    return all(ordering.index(a) < ordering.index(b) for a, b in itertools.pairwise(needed))


def slope(hits: np.ndarray, distances: np.ndarray) -> Estimate | None:
    """The least-squares change in accuracy from distance 0 to distance 1."""
    if len(distances) < 2 or np.ptp(distances) == 0:
        return None
    offsets = distances - distances.mean()
    return mean_interval((hits - hits.mean(1, keepdims=True)) @ offsets / (offsets @ offsets))


def agreement(answers: Sequence[Sequence[Hashable]]) -> Estimate | None:
    """How often two orderings of one problem get the same answer. No answer agrees with none."""
    orderings = len(answers[0])
    if orderings < 2:
        return None
    equal_pairs = [
        sum(math.comb(count, 2) for answer, count in Counter(row).items() if answer is not None)
        for row in answers
    ]
    value, low, high = mean_interval(np.array(equal_pairs) / math.comb(orderings, 2))
    return (
        Estimate(value)
        if low is None or high is None
        else Estimate(value, max(low, 0), min(high, 1))
    )
