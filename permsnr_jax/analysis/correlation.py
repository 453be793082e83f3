"""Rank correlations across models (paper 3.1 and Appendix C)."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
import scipy  # loads scipy.stats, which takes a second, on first use
from numpy.typing import ArrayLike

from permsnr_jax.errors import UsageError

PERMUTATIONS = 19_999  # a p-value tries every permutation up to this many, and else draws them


class UndefinedCorrelationError(UsageError):
    """The data admit no correlation. The message says why."""


def spearman(accuracy: ArrayLike, snr: ArrayLike) -> float:
    x, y = _unit_ranks(3, accuracy=accuracy, SNR=snr)
    return _clipped(x @ y)


def partial_spearman(accuracy: ArrayLike, snr: ArrayLike, size: ArrayLike) -> tuple[float, float]:
    """Spearman's rho given size, and its two-sided p-value from t with n - 3 degrees of freedom.

    The p-value is never below the least that a permutation test of these ranks could give.
    Where it is undefined, a ValueError says why; the result is never NaN.
    """
    x, y, z = _unit_ranks(4, accuracy=accuracy, SNR=snr, size=size)
    least = 2 / min(_arrangements(x), _arrangements(y), 10**300)
    x, y = x - (x @ z) * z, y - (y @ z) * z
    for name, residual in (("accuracy", x), ("SNR", y)):
        if residual @ residual < 1e-12:
            raise UndefinedCorrelationError(f"size alone determines the ranks of {name}")
    rho = _clipped(x @ y / math.sqrt((x @ x) * (y @ y)))
    return rho, max(partial_p_value(rho, len(x)), least)


def partial_p_value(rho: float, models: int) -> float:
    if abs(rho) == 1:
        return 0.0
    t = rho * math.sqrt((models - 3) / (1 - rho**2))
    return float(2 * scipy.stats.t.sf(abs(t), models - 3))


def permutation_p_value(accuracy: ArrayLike, snr: ArrayLike) -> float:
    """Two-sided, for Spearman's rho. It is exact up to seven models."""
    x, y = _unit_ranks(3, accuracy=accuracy, SNR=snr)
    if math.factorial(len(x)) <= PERMUTATIONS:
        null = np.array([*itertools.permutations(x)]) @ y
    else:
        draws = np.random.default_rng(0).permuted(np.tile(x, (PERMUTATIONS, 1)), axis=1)
        null = np.append(draws @ y, np.inf)  # the observed order is one of them
    return float(np.mean(np.abs(null) >= abs(x @ y) - 1e-10))  # so that ties stay ties


def within_families(accuracy: ArrayLike, snr: ArrayLike, families: Sequence[str]) -> float:
    """The correlation of the ranks, each less its family's mean.

    It has no p-value: relatives that share a base or a kind of tuning are not interchangeable.
    """
    x, y = _unit_ranks(3, accuracy=accuracy, SNR=snr)
    same = np.equal.outer(np.array(families), np.array(families))
    x, y = (ranks - same @ ranks / same.sum(1) for ranks in (x, y))
    if len(x) - len(set(families)) < 2 or min(x @ x, y @ y) < 1e-12:
        raise UndefinedCorrelationError("too few relatives differ in both measures")
    return _clipped(x @ y / math.sqrt((x @ x) * (y @ y)))


def _arrangements(ranks: np.ndarray) -> int:
    ties = Counter(ranks.tolist()).values()
    return math.factorial(len(ranks)) // math.prod(map(math.factorial, ties))


def spearman_interval(rho: float, models: int) -> tuple[float, float]:
    """95%, by Fisher's z with the variance (1 + rho^2 / 2) / (n - 3) of Bonett and Wright."""
    if models < 4:
        raise UndefinedCorrelationError(f"needs at least 4 models, has {models}")
    if abs(rho) == 1:
        raise UndefinedCorrelationError("the ranks match perfectly")
    margin = scipy.stats.norm.ppf(0.975) * math.sqrt((1 + rho**2 / 2) / (models - 3))
    return math.tanh(math.atanh(rho) - margin), math.tanh(math.atanh(rho) + margin)


def _clipped(rho: float) -> float:
    return math.copysign(1.0, rho) if abs(rho) > 1 - 1e-12 else float(rho)


def _unit_ranks(fewest: int, **columns: ArrayLike) -> list[np.ndarray]:
    """Average ranks, centred and scaled to length one."""
    arrays = {name: np.asarray(column, np.float64) for name, column in columns.items()}
    shapes = [array.shape for array in arrays.values()]
    if len(set(shapes)) > 1 or len(shapes[0]) != 1:
        raise UsageError(f"{', '.join(arrays)} have shapes {shapes}; give one number a model each")
    if shapes[0][0] < fewest:
        raise UndefinedCorrelationError(f"needs at least {fewest} models, has {shapes[0][0]}")
    ranked = []
    for name, array in arrays.items():
        if not np.isfinite(array).all():
            raise UsageError(f"{name} holds NaN or an infinity; leave those models out")
        if np.ptp(array) == 0:
            raise UndefinedCorrelationError(f"{name} is the same for every model")
        ranks = scipy.stats.rankdata(array) - (len(array) + 1) / 2
        ranked.append(ranks / np.linalg.norm(ranks))
    return ranked
