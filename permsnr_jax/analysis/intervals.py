"""95% intervals. They count the problems as the sample, and take the orderings as they are."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy  # loads scipy.stats, which takes a second, on first use
from numpy.typing import ArrayLike


class Estimate(NamedTuple):
    """A value with its 95% interval, where the sample is large enough for one."""

    value: float
    low: float | None = None
    high: float | None = None

    def exceeds(self, level: float) -> bool:
        return self.low is not None and self.low > level

    def one_of(self, count: int) -> "Estimate":
        """Widened as a normal interval would be, so that so many together miss 5% of the time."""
        if self.low is None or self.high is None:
            return self
        factor = float(scipy.special.ndtri(0.025 / count) / scipy.special.ndtri(0.025))
        low, high = (self.value + factor * (end - self.value) for end in (self.low, self.high))
        return Estimate(self.value, low, high)

    @property
    def excludes_zero(self) -> bool:
        return (self.low or 0) * (self.high or 0) > 0


class Samples(NamedTuple):
    """Which problems are one piece of evidence: a story, or the two that share their orderings."""

    numbers: Sequence[int] | np.ndarray  # for each problem
    stories_each: int = 1


def quantile(freedom: int) -> float:
    return float(scipy.special.stdtrit(freedom, 0.975))


def ratio_interval(
    counts: ArrayLike, totals: ArrayLike, samples: Samples, least: float = 0, most: float = 1
) -> Estimate:
    """Of the problems' summed `counts` over their summed `totals`, which are not all zero.

    A sample can miss a rare kind of problem. So each end is found as if one more story had been
    at that end of the scale, from `least` to `most`. For single hits, that is Clopper-Pearson.
    """
    counts, totals = (
        np.bincount(samples.numbers, np.broadcast_to(each, len(samples.numbers)))
        for each in (counts, totals)
    )
    counts, totals = counts[totals > 0], totals[totals > 0]
    value = float(counts.sum() / totals.sum())
    if len(totals) < 2:
        return Estimate(value)
    without = (counts.sum() - counts) / (totals.sum() - totals)
    share, span = np.clip((value - least) / (most - least), 0, 1), most - least
    variance = (len(totals) - 1) * without.var() / span**2
    stories = samples.stories_each * totals.sum() ** 2 / np.square(totals).sum()

    def upper(share: float) -> float:
        weight = 1 / (stories + 1)
        mean = share + weight * (1 - share)
        spread = (1 - weight) ** 2 * variance + weight * (1 - weight) * (1 - share) ** 2 / (
            stories + 2
        )
        if not 0 < spread < mean * (1 - mean):
            return 1
        size = mean * (1 - mean) / spread - 1
        return max(float(scipy.special.betaincinv(mean * size, (1 - mean) * size, 0.975)), share)

    low, high = most - span * upper(1 - share), least + span * upper(share)
    return Estimate(value, min(float(low), value), max(float(high), value))


def share_interval(hits: np.ndarray, samples: Samples) -> Estimate:
    """From hits [problems], or [problems, orderings]."""
    return ratio_interval(_by_problem(hits), 1, samples)


def difference_interval(hits: np.ndarray, others: np.ndarray, samples: Samples) -> Estimate:
    """Of two shares, paired by problem."""
    return ratio_interval(_by_problem(hits) - _by_problem(others), 1, samples, -1, 1)


def slope_interval(hits: np.ndarray, by_prompt: np.ndarray, samples: Samples) -> Estimate | None:
    """The least-squares change within a problem, for each unit of a property of its orderings."""
    centred = by_prompt - by_prompt.mean(1, keepdims=True)
    squares = np.square(centred).sum(1).round(12)
    if not squares.any():
        return None
    steepest = np.abs(centred).sum() / 2 / squares.sum()
    return ratio_interval((centred * hits).sum(1), squares, samples, -steepest, steepest)


def _by_problem(hits: np.ndarray) -> np.ndarray:
    return hits.reshape(len(hits), -1).mean(1)


def jackknife_margin(without: np.ndarray) -> np.ndarray:
    """Half an interval, from a statistic's values with each unit of the last axis left out."""
    freedom = without.shape[-1] - 1
    return quantile(freedom) * np.sqrt(freedom * without.var(-1))


def outwards(margin: np.ndarray, value: np.ndarray | float) -> np.ndarray:
    """A variance's margin on the side away from zero: a sample tends to miss what lies far out.

    It is the margin on a log scale, capped where the value is too near zero for that.
    """
    return margin * scipy.special.exprel(np.minimum(margin / (np.abs(value) + 1e-12), 1.5))


def jackknife_interval(value: float, without: np.ndarray, unseen: float = 0) -> Estimate:
    """From a statistic with each story left out, and how far one more story might move it."""
    if len(without) < 3:
        return Estimate(value)
    near, room = jackknife_margin(without), quantile(len(without) - 1) * unseen
    down, up = np.hypot([near, outwards(near, value)], room)[:: 1 if value > 0 else -1]
    return Estimate(value, float(value - down), float(value + up))


def quotient_interval(values: Sequence[float], without: np.ndarray) -> Estimate | None:
    """Of two SNRs of the same prompts, from each one's values with the same units left out."""
    if min(*values, without.min()) <= 0:
        return None
    value, factor = values[0] / values[1], np.exp(jackknife_margin(np.log(without[0] / without[1])))
    return Estimate(float(value), float(value / factor), float(value * factor))
