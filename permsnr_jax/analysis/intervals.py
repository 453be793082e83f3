"""95% intervals. They count the problems as the sample, and take the orderings as they are."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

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


@dataclass(frozen=True, eq=False)
class Ratio:
    """A mean over problems, on a scale from `least` to `most`, and what is known of its error.

    A sample can miss a rare kind of problem. So each end is found as if one more story had been
    at that end of the scale. For single hits, that is Clopper-Pearson.
    """

    counts: np.ndarray  # by story
    totals: np.ndarray
    least: float
    most: float
    stories_each: int

    @cached_property
    def value(self) -> float:
        return float(self.counts.sum() / self.totals.sum())

    @property
    def estimate(self) -> Estimate:
        if len(self.totals) < 2:
            return Estimate(self.value)
        return Estimate(self.value, self.low(), -self.negated.low())

    @cached_property
    def negated(self) -> "Ratio":
        return Ratio(-self.counts, self.totals, -self.most, -self.least, self.stories_each)

    def p_above(self, level: float) -> float:
        """The one-sided p-value of the claim that the truth is above `level`."""
        if self.value <= level or not (shape := self._beta):
            return 1
        return float(scipy.special.betainc(*shape, self._as_share(level)))

    @property
    def p(self) -> float:
        """The two-sided p-value of the claim that the truth is not zero."""
        return min(2 * self.p_above(0), 2 * self.negated.p_above(0), 1)

    def low(self, risk: float = 0.025) -> float:
        """The value that the truth lies below with this risk."""
        share = scipy.special.betaincinv(*shape, risk) if (shape := self._beta) else 0
        return min(self.least + float(share) * (self.most - self.least), self.value)

    def _as_share(self, value: float) -> float:
        return min(max((value - self.least) / (self.most - self.least), 0), 1)

    @cached_property
    def _beta(self) -> tuple[float, float] | None:
        """The distribution of the truth, with one more story at the low end."""
        counts, totals = self.counts, self.totals
        if len(totals) < 2:
            return None
        without = (counts.sum() - counts) / (totals.sum() - totals)
        variance = (len(totals) - 1) * float(without.var())
        stories = float(self.stories_each * totals.sum() ** 2 / np.square(totals).sum())
        share = self._as_share(self.value)
        weight = 1 / (stories + 1)
        mean = (1 - weight) * share
        spread = (1 - weight) ** 2 * variance / (self.most - self.least) ** 2
        spread += weight * (1 - weight) * share**2 / (stories + 2)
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
    return Ratio(counts[totals > 0], totals[totals > 0], least, most, samples.stories_each)


def pooled(parts: Iterable[Ratio | None]) -> Ratio | None:
    """One mean over the problems of several settings."""
    ratios = list(filter(None, parts))
    if len(ratios) < 2:
        return next(iter(ratios), None)
    return Ratio(
        np.concatenate([part.counts for part in ratios]),
        np.concatenate([part.totals for part in ratios]),
        min(part.least for part in ratios),
        max(part.most for part in ratios),
        ratios[0].stories_each,
    )


def estimate_of(found: Ratio | None) -> Estimate | None:
    return found.estimate if found else None


def known_mean(values: np.ndarray, axis: int | None = None) -> Any:
    """NaN does not count, and is the mean of nothing."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis) / np.isfinite(values).sum(axis)


def known_share(values: np.ndarray) -> float | None:
    return float(known_mean(values)) if np.isfinite(values).any() else None


def mean_where_known(values: np.ndarray, samples: Samples, least: float = 0) -> Ratio | None:
    """From [problems] or [problems, orderings], each at most 1. NaN does not count."""
    grid = values.reshape(len(values), -1)
    known = np.isfinite(grid).mean(1)
    return ratio(np.nan_to_num(grid).mean(1), known, samples, least) if known.any() else None


def share_interval(hits: np.ndarray, samples: Samples) -> Estimate | None:
    return estimate_of(mean_where_known(hits, samples))


def paired_means(hits: np.ndarray, others: np.ndarray) -> np.ndarray:
    """[2, problems]: each problem's mean on both sides, or NaN unless it is known on both."""
    means = np.array([known_mean(side.reshape(len(side), -1), 1) for side in (hits, others)])
    return np.where(np.isfinite(means).all(0), means, np.nan)


def difference(hits: np.ndarray, others: np.ndarray, samples: Samples) -> Ratio | None:
    """The difference of two shares, paired by problem."""
    return mean_where_known(np.subtract(*paired_means(hits, others)), samples, -1)


def difference_interval(hits: np.ndarray, others: np.ndarray, samples: Samples) -> Estimate | None:
    return estimate_of(difference(hits, others, samples))


def slope(hits: np.ndarray, by_prompt: np.ndarray, samples: Samples) -> Ratio | None:
    """The least-squares change within a problem, for each unit of a property of its orderings."""
    known = np.where(np.isfinite(hits), by_prompt, np.nan)
    centred = np.nan_to_num(known - known_mean(known, 1)[:, None])
    squares = np.square(centred).sum(1).round(12)
    if not squares.any():
        return None
    steepest = float(np.abs(centred).sum() / 2 / squares.sum())
    return ratio(np.nansum(centred * hits, 1), squares, samples, -steepest, steepest)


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
