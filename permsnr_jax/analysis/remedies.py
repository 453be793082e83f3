"""The arithmetic of the remedies. None of it sees a key.

`shown` has each choice's probability, as [problems, orderings, choices], in the order of the
prompt. A choice that a server did not score has 0. A pick is a share for each choice: 1 for the
best, or equal parts where several tie. Ties are shared because a file may always list the right
choice first.
"""

from collections import Counter
from collections.abc import Hashable, Iterable

import numpy as np
import scipy

_TIE = 1e-12  # what rounding can leave between equal probabilities


def probabilities(scores: np.ndarray) -> np.ndarray:
    """From log-likelihoods. Each row sums to 1, unless it has no score at all."""
    return np.where(np.isfinite(scores), scipy.special.softmax(scores.clip(-1e30), axis=-1), 0)


def commonest(votes: Iterable[Hashable]) -> list[Hashable]:
    """Several if they tie. None is no vote."""
    counts = Counter(vote for vote in votes if vote is not None)
    most = max(counts.values(), default=0)
    return [vote for vote, count in counts.items() if count == most]


def by_option(shown: np.ndarray, orders: np.ndarray) -> np.ndarray:
    """In the reference's order. `orders` has the option at each place."""
    return np.take_along_axis(shown, np.argsort(orders, axis=-1), -1)


def averaged(shown: np.ndarray, orders: np.ndarray) -> np.ndarray:
    """Picks each problem's option of highest mean probability."""
    mean = by_option(shown, orders).mean(1)
    return _picks(mean, mean > 0)


def letter_prior(scores: np.ndarray) -> np.ndarray:
    """PriDe (Zheng et al. 2024), from the log-likelihoods of some questions in all rotations."""
    return scipy.special.softmax(scores.mean(1), axis=-1).mean(0)


def without_prior(shown: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """The picks in each ordering. A tie follows the letters, and keeps its probability."""
    letters, tie = np.split(shown, [len(prior)], axis=-1)
    divided = letters / prior.clip(1e-300)
    scale = letters.sum(-1, keepdims=True) / divided.sum(-1, keepdims=True).clip(1e-300)
    return _picks(np.concatenate([divided * scale, tie], -1), shown > 0)


def calibrated(shown: np.ndarray) -> np.ndarray:
    """Batch calibration (Zhou et al. 2024). The mean of only the other problems picks the same."""
    scored = shown.any(-1, keepdims=True).sum(0)
    return _picks(shown - shown.sum(0) / scored.clip(1), shown > 0)


def most_even_order(picks: np.ndarray, choices: int) -> int:
    """The first ordering whose picks, as indices, have the most entropy (Lu et al. 2022)."""
    counts = (picks[..., None] == np.arange(choices)).sum(0)
    return int(
        scipy.special.entr(counts / counts.sum(-1, keepdims=True).clip(1))
        .sum(-1)
        .round(12)
        .argmax()
    )


def _picks(values: np.ndarray, is_scored: np.ndarray) -> np.ndarray:
    values = np.where(is_scored, values, -np.inf)
    is_best = is_scored & (values >= values.max(-1, keepdims=True) - _TIE)
    return is_best / is_best.sum(-1, keepdims=True).clip(1)
