"""How far the pooled states move when prompts are measured again with other rounding."""

import numpy as np

from permsnr_jax.analysis.snr import EPSILON
from permsnr_jax.io.layers import States


def rounding_share(states: States, places: np.ndarray, again: np.ndarray) -> float:
    """Rounding's share of the variance, averaged over the layers as the order's share is.

    `places` [repeats, 2] finds each repeat in `states`, and they come in pairs from one problem.
    What moves both of a pair cannot tell orderings apart, so only their difference counts.
    """
    shares = []
    for layer in range(again.shape[1]):
        first = states[:, :, layer][tuple(places.T)].astype(np.float64)
        moved = again[:, layer] - first
        noise = np.square(moved[::2] - moved[1::2]).sum(1).mean() / 4  # of four measurements
        shares.append(noise / (first.var(0).sum() + EPSILON))
    return float(np.mean(shares))
