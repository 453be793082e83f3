"""95% intervals for a grid [problems, orderings] in which both axes are samples.

Problems that share their premises are one sample, and go through `story_rows` first.
"""

import math
from typing import NamedTuple

import numpy as np
import scipy  # loads scipy.stats, which takes a second, on first use


class Estimate(NamedTuple):
    """A value with its 95% interval, where the sample is large enough for one."""

    value: float
    low: float | None = None
    high: float | None = None


def quantile(freedom: int) -> float:
    return float(scipy.special.stdtrit(freedom, 0.975))


def mean_interval(grid: np.ndarray) -> Estimate:
    return _last_coefficient(grid, np.ones((grid.shape[1], 1)))


def slope_interval(grid: np.ndarray, by_ordering: np.ndarray) -> Estimate | None:
    """The least-squares change for each unit of a property of the orderings."""
    if len(set(by_ordering.tolist())) < 2:
        return None
    return _last_coefficient(grid, np.column_stack([np.ones(len(by_ordering)), by_ordering]))


def _last_coefficient(grid: np.ndarray, design: np.ndarray) -> Estimate:
    problems, freedom = len(grid), len(design) - design.shape[1]
    weights = np.linalg.pinv(design)
    fits = grid @ weights.T
    value = float(fits[:, -1].mean())
    if min(problems - 1, freedom) < 1:
        return Estimate(value)
    residuals, scale = grid - fits @ design.T, weights[-1] @ weights[-1]
    # Each prompt's own noise shows in the spread of both axes, and is counted once.
    noise = scale * residuals.var(0, ddof=1).sum() / (freedom * problems)
    by_problem = max(fits[:, -1].var(ddof=1) / problems - noise, 0)
    by_ordering = max(scale * np.square(residuals.mean(0)).sum() / freedom, noise)
    margin = math.sqrt(
        quantile(problems - 1) ** 2 * by_problem + quantile(freedom) ** 2 * by_ordering
    )
    if margin < 1e-9:  # no spread seen is no proof of none
        return Estimate(value)
    return Estimate(value, value - margin, value + margin)


def share_interval(hits: np.ndarray) -> Estimate:
    """Wilson's interval, at the sample size that the two-way variance implies."""
    share, fewer = float(np.clip(hits.mean(), 0, 1)), min(hits.shape)
    if fewer < 2:
        return Estimate(share)
    # The sample may have missed a rare kind of problem or ordering. So it counts as if it held one
    # more, which differs by a half. With no hit, that leaves a sample of the smaller axis's size.
    worst, weight = quantile(fewer - 1) ** 2 / fewer, 1 / (4 * fewer)
    spread = (_margin(hits) ** 2 + weight * worst) / (share * (1 - share) + weight)
    centre = (share + spread / 2) / (1 + spread)
    margin = math.sqrt(spread * share * (1 - share) + spread**2 / 4) / (1 + spread)
    return Estimate(share, min(max(centre - margin, 0), share), max(min(centre + margin, 1), share))


def difference_interval(hits: np.ndarray, others: np.ndarray) -> Estimate:
    """Of two shares of the same prompts: Newcombe's interval, from the two of Wilson."""
    (first, low, high), (second, other_low, other_high) = map(share_interval, (hits, others))
    value = first - second
    if low is None or high is None or other_low is None or other_high is None:
        return Estimate(value)
    a, b, both = _margin(hits), _margin(others), _margin(hits.astype(float) - others)
    correlation = float(np.clip((a**2 + b**2 - both**2) / (2 * a * b), -1, 1)) if a * b else 0

    def margin(a: float, b: float) -> float:
        return math.sqrt(max(a**2 + b**2 - 2 * correlation * a * b, both**2))

    down, up = margin(first - low, other_high - second), margin(high - first, second - other_low)
    return Estimate(value, max(value - down, -1), min(value + up, 1))


def _margin(grid: np.ndarray) -> float:
    value, _, high = mean_interval(grid)
    return 0 if high is None else high - value


def outwards(margin: np.ndarray, value: np.ndarray | float) -> np.ndarray:
    """A variance's margin on the side away from zero: a few orderings tend to miss the far ones.

    It is the margin on a log scale, capped where the value is too near zero for that.
    """
    return margin * scipy.special.exprel(np.minimum(margin / (np.abs(value) + 1e-12), 1.5))


def jackknife_margin(without: np.ndarray) -> np.ndarray:
    """Half an interval, from a statistic's values with each unit of the last axis left out."""
    freedom = without.shape[-1] - 1
    return quantile(freedom) * np.sqrt(freedom * without.var(-1))


def jackknife_interval(value: float, problems: np.ndarray, orderings: np.ndarray) -> Estimate:
    """From an SNR or a change in it, and its values with each problem and shuffle left out."""
    if min(len(problems), len(orderings)) < 3:
        return Estimate(value)
    by_problem, by_ordering = jackknife_margin(problems), jackknife_margin(orderings)
    near, far = (math.hypot(by_problem, m) for m in (by_ordering, outwards(by_ordering, value)))
    down, up = (near, far) if value > 0 else (far, near)
    return Estimate(value, value - down, value + up)
