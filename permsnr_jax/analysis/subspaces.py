"""The ordering subspace of one layer, its random controls, and what an edit changes."""

from dataclasses import dataclass

import numpy as np

from permsnr_jax.analysis.intervals import Estimate, jackknife_interval
from permsnr_jax.analysis.snr import left_out_snr
from permsnr_jax.analysis.stories import Stories, story_states

SUBSPACES = ("ordering", "random", "matched")


@dataclass(frozen=True)
class Subspace:
    basis: np.ndarray  # [rank, width], orthonormal rows
    centre: np.ndarray  # [rank]: the mean state's coordinates


def find_subspaces(
    fitted: np.ndarray, held_out: np.ndarray, rank: int, rng: np.random.Generator
) -> dict[str, Subspace]:
    """From one layer's states [problems, orderings, width] of the two halves.

    The ordering subspace knows nothing of the held-out half. Its control is matched on that half,
    which is the one that is edited, and knows nothing of which ordering a state has.
    """
    mean = fitted.mean((0, 1), dtype=np.float64)
    ordering = np.linalg.svd((fitted - mean).mean(0), full_matrices=False)[2][:rank]
    random = _orthonormal(rng.standard_normal(ordering.shape))
    matched = _matched(_flat(held_out), ordering, rng)
    return {
        "ordering": Subspace(ordering, ordering @ mean),
        "random": Subspace(random, random @ mean),
        "matched": Subspace(matched, matched @ held_out.mean((0, 1), dtype=np.float64)),
    }


def variance_share(states: np.ndarray, basis: np.ndarray) -> float:
    flat = _flat(states)
    inside = flat @ np.reshape(basis, (-1, flat.shape[1])).T
    return float(np.square(inside).sum() / max(np.square(flat).sum(), 1e-300))


def _flat(states: np.ndarray) -> np.ndarray:
    return (states - states.mean((0, 1), dtype=np.float64)).reshape(-1, states.shape[-1])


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


def jackknife_snr(states: np.ndarray, stories: Stories) -> np.ndarray:
    """[1 + stories, layers]: the paper's SNR, then with each story left out."""
    layers = (states[:, :, n].astype(np.float64) for n in range(states.shape[2]))
    return np.column_stack([np.hstack(left_out_snr(story_states(x, stories))) for x in layers])


def snr_interval(values: np.ndarray) -> Estimate:
    """From a column of `jackknife_snr`."""
    return jackknife_interval(float(values[0]), values[1:])


def snr_difference(first: np.ndarray, second: np.ndarray) -> Estimate:
    """The difference of two columns of `jackknife_snr`.

    The interval is widened, as an edit may hit a kind of story so rare that the sample has none.
    """
    change = first - second
    share = max(first[0], second[0]) / (len(first) - 1)
    return jackknife_interval(float(change[0]), change[1:], share)
