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

    @property
    def excludes_zero(self) -> bool:
        return (self.low or 0) * (self.high or 0) > 0


class Samples(NamedTuple):
    """Which problems are one piece of evidence: a story, or the two that share their orderings."""

    numbers: Sequence[int] | np.ndarray  # for each problem
    stories_each: int = 1


def quantile(freedom: int) -> float:
    return float(scipy.special.stdtrit(freedom, 0.975))


class Ratio(NamedTuple):
    """A mean over problems, on a scale from `least` to `most`, and what is known of its error.

    A sample can miss a rare kind of problem. So each end is found as if one more story had been
    at that end of the scale. For single hits, that is Clopper-Pearson.
    """

    value: float
    least: float
    most: float
    variance: float
    stories: float  # the effective number of stories; 0 where there is only one

    @property
    def estimate(self) -> Estimate:
        if not self.stories:
            return Estimate(self.value)
        return Estimate(self.value, self.low(), -self.negated.low())

    @property
    def negated(self) -> "Ratio":
        return Ratio(-self.value, -self.most, -self.least, self.variance, self.stories)

    def p_above(self, level: float) -> float:
        """The one-sided p-value of the claim that the truth is above `level`."""
        if self.value <= level or not (shape := self._beta()):
            return 1
        return float(scipy.special.betainc(*shape, self._as_share(level)))

    @property
    def p(self) -> float:
        """The two-sided p-value of the claim that the truth is not zero."""
        return min(2 * self.p_above(0), 2 * self.negated.p_above(0), 1)

    def low(self, risk: float = 0.025) -> float:
        """The value that the truth lies below with this risk."""
        share = scipy.special.betaincinv(*shape, risk) if (shape := self._beta()) else 0
        return min(self.least + float(share) * (self.most - self.least), self.value)

    def _as_share(self, value: float) -> float:
        return min(max((value - self.least) / (self.most - self.least), 0), 1)

    def _beta(self) -> tuple[float, float] | None:
        """The distribution of the truth, with one more story at the low end."""
        share = self._as_share(self.value)
        weight = 1 / (self.stories + 1)
        mean = (1 - weight) * share
        spread = (1 - weight) ** 2 * self.variance / (self.most - self.least) ** 2
        spread += weight * (1 - weight) * share**2 / (self.stories + 2)
        if not 0 < spread < mean * (1 - mean):
            return None
        size = mean * (1 - mean) / spread - 1
        return mean * size, (1 - mean) * size


def ratio(
    counts: ArrayLike, totals: ArrayLike, samples: Samples, least: float = 0, most: float = 1
) -> Ratio:
    """The problems' summed `counts` over their summed `totals`, which are not all zero."""
    counts, totals = (
        np.bincount(samples.numbers, np.broadcast_to(values, len(samples.numbers)))
        for values in (counts, totals)
    )
    counts, totals = counts[totals > 0], totals[totals > 0]
    value = float(counts.sum() / totals.sum())
    if len(totals) < 2:
        return Ratio(value, least, most, 0, 0)
    without = (counts.sum() - counts) / (totals.sum() - totals)
    stories = samples.stories_each * totals.sum() ** 2 / np.square(totals).sum()
    return Ratio(value, least, most, (len(totals) - 1) * float(without.var()), float(stories))


def mean_where_known(values: np.ndarray, samples: Samples, least: float = 0) -> Ratio | None:
    """The mean of one value for each problem, each at most 1. NaN does not count."""
    is_known = ~np.isnan(values)
    return ratio(np.nan_to_num(values), is_known, samples, least) if is_known.any() else None


def share_interval(hits: np.ndarray, samples: Samples) -> Estimate:
    """From hits [problems], or [problems, orderings]."""
    return ratio(_by_problem(hits), 1, samples).estimate


def difference(hits: np.ndarray, others: np.ndarray, samples: Samples) -> Ratio:
    """The difference of two shares, paired by problem."""
    return ratio(_by_problem(hits) - _by_problem(others), 1, samples, -1, 1)


def difference_interval(hits: np.ndarray, others: np.ndarray, samples: Samples) -> Estimate:
    return difference(hits, others, samples).estimate


def slope(hits: np.ndarray, by_prompt: np.ndarray, samples: Samples) -> Ratio | None:
    """The least-squares change within a problem, for each unit of a property of its orderings."""
    centred = by_prompt - by_prompt.mean(1, keepdims=True)
    squares = np.square(centred).sum(1).round(12)
    if not squares.any():
        return None
    steepest = float(np.abs(centred).sum() / 2 / squares.sum())
    return ratio((centred * hits).sum(1), squares, samples, -steepest, steepest)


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


def unseen_snr(samples: int) -> float:
    """What to add to an SNR's upper end, for a rare kind of story that the sample has missed."""
    return 1 / samples


def jackknife_interval(value: float, without: np.ndarray, unseen: float = 0) -> Estimate:
    """From a statistic with each story left out, and how far one more story might move it."""
    if len(without) < 3:
        return Estimate(value)
    near = jackknife_margin(without)
    room = quantile(len(without) - 1) * unseen
    down, up = np.hypot([near, outwards(near, value)], room)[:: 1 if value > 0 else -1]
    return Estimate(value, float(value - down), float(value + up))


def quotient_interval(values: Sequence[float], without: np.ndarray) -> Estimate | None:
    """The ratio of two SNRs of the same prompts, from their values with the same units left out."""
    if min(*values, without.min()) <= 0:
        return None
    value = values[0] / values[1]
    factor = np.exp(jackknife_margin(np.log(without[0] / without[1])))
    return Estimate(float(value), float(value / factor), float(value * factor))
