"""The SNR of the independent design, in which stories 2k and 2k + 1 alone share their shuffles.

No ordering then has a centre. Products of a pair's states give the corrected SNR without one.
"""

from collections.abc import Iterator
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
from permsnr_jax.analysis.intervals import jackknife_margin, outwards, unseen_snr
from permsnr_jax.analysis.snr import EPSILON, SnrTerms
from permsnr_jax.analysis.stories import Stories, story_states
from permsnr_jax.errors import UsageError
from permsnr_jax.io.layers import States

_MOST_PRODUCTS = 1 << 22


def _pairs(states: States, stories: Stories, first: int) -> Iterator[tuple[np.ndarray, ...]]:
    """By layer: each side's effects [pairs, orderings, width], and each pair's within term."""
    for layer in range(states.shape[2]):
        means, scatter, _ = story_states(states[:, first:, layer], stories)
        count = len(means) // 2
        a, b = (means[side : 2 * count : 2] - means[0, 0] for side in (0, 1))
        apart = np.square(a - b).sum(-1).mean(1, dtype=np.float64) / 2
        if not np.isfinite(apart).all():
            raise UsageError(f"states are not finite at layer {layer}; remove NaN and infinities")
        within = apart + scatter[: 2 * count].reshape(count, -1).mean(1)
        yield a - a.mean(1, keepdims=True), b - b.mean(1, keepdims=True), within


def _signal(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a * b).sum((1, 2), dtype=np.float64) / (a.shape[1] - 1)


def _relabelled(a: np.ndarray, b: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The mean signal under each shuffle of the labels [shuffles, pairs, orderings].

    All products at once would take memory in the square of the orderings.
    """
    pairs, orderings, _ = a.shape
    total = np.zeros(len(labels))
    step = max(_MOST_PRODUCTS // (pairs * orderings), 1)
    for start in range(0, orderings, step):
        rows = slice(start, start + step)
        products = a[:, rows] @ b.swapaxes(1, 2)
        taken = np.take_along_axis(products, np.moveaxis(labels[..., rows], 0, -1), -1)
        total += taken.sum((0, 1), dtype=np.float64)
    return total / (pairs * (orderings - 1))


def pair_terms(states: States, stories: Stories, first: int = 0) -> SnrTerms:
    terms = [
        (_signal(a, b).mean(), within.mean()) for a, b, within in _pairs(states, stories, first)
    ]
    return SnrTerms(*np.array(terms).T)


def pair_controls(states: States, seed: int, stories: Stories) -> dict[str, Any]:
    """In the form of `snr_controls`. The SNR is the corrected one already."""
    rng = np.random.default_rng(seed)
    columns, without = _columns(states, stories, 0, rng)
    columns |= {
        f"snr_{e}": columns[n] for e in ("low", "high") if (n := f"corrected_{e}") in columns
    }
    # No ordering is shared, so all that varies within a problem is its interaction with them.
    layers = (states[:, :, n].astype(np.float64) for n in range(states.shape[2]))
    within = [x.var(1).mean(0).sum() / max(x.var((0, 1)).sum(), 1e-300) for x in layers]
    columns["interaction_share"] = with_average(np.array(within))
    if states.shape[1] > 2:
        shuffled = _columns(states, stories, 1, rng)[0]
        columns |= {f"shuffled_{name}": column for name, column in shuffled.items()}
    return {"values": as_values(columns), "left_out": without}


def _columns(
    states: States, stories: Stories, first: int, rng: np.random.Generator
) -> tuple[Columns, list[float]]:
    pairs = len(set(stories)) // 2
    orderings = states.shape[1] - first
    in_order = np.broadcast_to(np.arange(orderings, dtype=np.int32), (SHUFFLES, pairs, orderings))
    labels = rng.permuted(in_order, axis=-1)
    by_layer = [
        (_signal(a, b), within, _relabelled(a, b, labels))
        for a, b, within in _pairs(states, stories, first)
    ]
    signal, within, wrong = map(np.array, zip(*by_layer, strict=True))
    snr = signal.mean(1) / (within.mean(1) + EPSILON)
    # What relabelling takes from the signal goes to the within term.
    moved = (signal.mean(1)[:, None] - wrong) * (orderings - 1) / orderings
    columns = against_null(snr, wrong / (np.maximum(within.mean(1)[:, None] + moved, 0) + EPSILON))
    columns["corrected"] = value = with_average(snr)
    if pairs < FEWEST:
        return columns, []
    signal, within = ((x.sum(1, keepdims=True) - x) / (pairs - 1) for x in (signal, within))
    without = with_average(signal / (within + EPSILON))
    margin = jackknife_margin(without)
    high = value + outwards(margin, value) + unseen_snr(pairs)
    ends = {"corrected_low": value - margin, "corrected_high": high}
    return columns | ends, without[-1].tolist()
