"""The ordering subspace of one level, its random controls, and SNR changes paired by problem."""

from dataclasses import dataclass

import numpy as np

from permsnr_jax.analysis.behaviour import Estimate, mean_interval
from permsnr_jax.analysis.snr import EPSILON

SUBSPACES = ("ordering", "random", "matched")


@dataclass(frozen=True)
class Subspace:
    basis: np.ndarray  # [rank, width], orthonormal rows
    centre: np.ndarray  # [rank]: the mean state's coordinates
    variance_share: float  # of the pooled states' variance


def find_subspaces(states: np.ndarray, rank: int, rng: np.random.Generator) -> dict[str, Subspace]:
    """From one level's states [problems, orderings, width]."""
    mean = states.mean((0, 1), dtype=np.float64)
    centred = states - mean
    flat = centred.reshape(-1, len(mean))
    ordering = np.linalg.svd(centred.mean(0), full_matrices=False)[2][:rank]
    bases = {
        "ordering": ordering,
        "random": _orthonormal(rng.standard_normal(ordering.shape)),
        "matched": _matched(flat, ordering, rng),
    }
    total = max(np.square(flat).sum(), 1e-300)
    return {
        name: Subspace(basis, basis @ mean, float(np.square(flat @ basis.T).sum() / total))
        for name, basis in bases.items()
    }


def _orthonormal(rows: np.ndarray) -> np.ndarray:
    return np.linalg.qr(rows.T)[0].T


def _matched(flat: np.ndarray, ordering: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Random directions at right angles to the ordering subspace that hold as much variance.

    A plain random subspace holds almost none. These are drawn with a lean towards the remaining
    principal components, tuned until the variance matches. Where that many directions cannot hold
    enough there are more, and where all together cannot, all are taken.
    """
    inside = flat @ ordering.T
    target = np.square(inside).sum()
    _, strengths, components = np.linalg.svd(flat - inside @ ordering, full_matrices=False)
    real = strengths > 1e-5 * strengths[0]
    variances, components = np.square(strengths[real]), components[real]
    rank = max(len(ordering), int(np.searchsorted(np.cumsum(variances), 1.05 * target)) + 1)
    if rank >= len(variances):
        return components
    draws = rng.standard_normal((rank, len(variances)))
    # Relative to the last component needed, and capped, so that the rows stay independent.
    lean = np.log(variances / variances[rank - 1])
    low, high = -4.0, 16.0
    for _ in range(40):
        power = (low + high) / 2
        mixture = _orthonormal(draws * np.exp(np.minimum(power * lean, 20)))
        low, high = (
            (power, high) if (np.square(mixture) @ variances).sum() < target else (low, power)
        )
    return mixture @ components


def jackknife_snr(states: np.ndarray) -> np.ndarray:
    """[1 + problems, levels]: the paper's SNR of all problems, then with each one left out."""
    problems, _, levels, _ = states.shape
    result = np.empty((1 + problems, levels))
    counts = np.array([problems] + [problems - 1] * problems)
    for level in range(levels):
        x = states[:, :, level] - states[:, :, level].mean((0, 1), dtype=np.float64)
        x = np.concatenate([np.zeros_like(x[:1]), x])  # leaving out zeros leaves out nothing
        centres = (x.sum(0) - x) / counts[:, None, None]
        energies = np.square(x).sum(-1).mean(-1)
        within = (energies.sum() - energies) / counts - np.square(centres).sum(-1).mean(-1)
        between = np.square(centres - centres.mean(1, keepdims=True)).sum(-1).mean(-1)
        result[:, level] = between / (within + EPSILON)
    return result


def jackknife_interval(values: np.ndarray) -> Estimate:
    """From a statistic of all problems, followed by its value with each left out."""
    whole, without = float(values[0]), values[1:]
    spread = mean_interval(without * (len(without) - 1))
    if spread.high is None:
        return Estimate(whole)
    margin = spread.high - spread.value
    return Estimate(whole, whole - margin, whole + margin)
