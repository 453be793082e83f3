"""The SNR of the independent design, in which stories 2k and 2k + 1 alone share their shuffles.

No ordering then has a centre. Products of a pair's states give the corrected SNR without one.
"""

from typing import Any

import numpy as np

from permsnr_jax.analysis.columns import (
    FEWEST,
    SHUFFLES,
    Columns,
    against_null,
    as_values,
    with_average,
)
from permsnr_jax.analysis.intervals import jackknife_margin, outwards
from permsnr_jax.analysis.snr import EPSILON, SnrTerms
from permsnr_jax.analysis.stories import Stories, story_states
from permsnr_jax.errors import UsageError
from permsnr_jax.io.layers import States


def _products(states: States, stories: Stories, first: int) -> tuple[np.ndarray, np.ndarray]:
    """Of a pair's states [layers, pairs, orderings, orderings], and each pair's within term."""
    products, within = [], []
    for layer in range(states.shape[2]):
        means, scatter, _ = story_states(states[:, first:, layer], stories)
        count, orderings = len(means) // 2, means.shape[1]
        a, b = (means[side : 2 * count : 2] - means[0, 0] for side in (0, 1))
        own = np.square(a - b).sum(-1).mean(1, dtype=np.float64) / 2
        within.append(own + scatter[: 2 * count].reshape(count, -1).mean(1))
        a, b = (each - each.mean(1, keepdims=True) for each in (a, b))
        products.append((a @ b.swapaxes(1, 2)).astype(np.float64) / (orderings - 1))
        if not np.isfinite(own).all():
            raise UsageError(f"states are not finite at layer {layer}; remove NaN and infinities")
    return np.array(products), np.array(within)


def pair_terms(states: States, stories: Stories, first: int = 0) -> SnrTerms:
    products, within = _products(states, stories, first)
    return SnrTerms(np.trace(products, axis1=2, axis2=3).mean(1), within.mean(1))


def pair_controls(states: States, seed: int, stories: Stories) -> dict[str, Any]:
    """In the form of `snr_controls`. The SNR is the corrected one already."""
    rng = np.random.default_rng(seed)
    columns, without = _columns(*_products(states, stories, 0), rng)
    columns |= {
        f"snr_{e}": columns[n] for e in ("low", "high") if (n := f"corrected_{e}") in columns
    }
    if states.shape[1] > 2:
        shuffled = _columns(*_products(states, stories, 1), rng)[0]
        columns |= {f"shuffled_{name}": column for name, column in shuffled.items()}
    return {"values": as_values(columns), "left_out": without}


def _columns(
    products: np.ndarray, within: np.ndarray, rng: np.random.Generator
) -> tuple[Columns, list[float]]:
    _, pairs, orderings, _ = products.shape
    signal = np.trace(products, axis1=2, axis2=3)
    snr = signal.mean(1) / (within.mean(1) + EPSILON)
    labels = rng.permuted(np.tile(np.arange(orderings), (SHUFFLES, pairs, 1)), axis=-1)
    rows = np.arange(pairs)[:, None], np.arange(orderings)
    wrong = np.stack([products[:, *rows, own].sum(-1).mean(-1) for own in labels], 1)
    # What relabelling takes from the signal goes to the within term.
    moved = (signal.mean(1)[:, None] - wrong) * (orderings - 1) / orderings
    columns = against_null(snr, wrong / (np.maximum(within.mean(1)[:, None] + moved, 0) + EPSILON))
    columns["corrected"] = value = with_average(snr)
    if pairs < FEWEST:
        return columns, []
    signal, within = ((x.sum(1, keepdims=True) - x) / (pairs - 1) for x in (signal, within))
    without = with_average(signal / (within + EPSILON))
    margin = jackknife_margin(without)
    ends = {"corrected_low": value - margin, "corrected_high": value + outwards(margin, value)}
    return columns | ends, without[-1].tolist()
