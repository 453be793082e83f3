"""The SNR of the independent design, in which stories 2k and 2k + 1 alone share their shuffles.

No ordering then has a centre. Products of a pair's states give the corrected SNR without one.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from permsnr_jax.analysis.by_layer import Statistic, compute
from permsnr_jax.analysis.columns import (
    FEWEST,
    SHUFFLES,
    Columns,
    against_null,
    as_values,
    with_average,
)
from permsnr_jax.analysis.intervals import jackknife_margin, outwards, unseen_snr
from permsnr_jax.analysis.snr import EPSILON
from permsnr_jax.analysis.stories import Stories, story_states
from permsnr_jax.io.layers import States

_MOST_PRODUCTS = 1 << 20  # in each thread


def _pairs(stories: Stories, first: int, layer: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each side's effects [pairs, orderings, width], and each pair's within term."""
    means, scatter, _ = story_states(layer[:, first:], stories)
    count = len(means) // 2
    a, b = (means[side : 2 * count : 2] - means[0, 0] for side in (0, 1))
    apart = np.square(a - b).sum(-1).mean(1, dtype=np.float64) / 2
    within = apart + scatter[: 2 * count].reshape(count, -1).mean(1)
    return a - a.mean(1, keepdims=True), b - b.mean(1, keepdims=True), within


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


def pair_terms(stories: Stories, first: int, layer: np.ndarray) -> tuple[float, float]:
    """One layer's between and within terms, for the orderings from `first` on."""
    a, b, within = _pairs(stories, first, layer)
    return _signal(a, b).mean(), within.mean()


def pair_controls(
    states: States, seed: int, stories: Stories, beside: Sequence[Statistic] = ()
) -> dict[str, Any]:
    """In the form of `snr_controls`. The SNR is the corrected one already."""
    rng = np.random.default_rng(seed)
    orderings = states.shape[1]
    firsts = (0, 1) if orderings > 2 else (0,)
    signals = [_signals(stories, first, orderings - first, rng) for first in firsts]
    compute(states, *beside, *signals, interaction := Statistic(_interaction_share))
    columns, without = _columns(signals[0], orderings)
    columns |= {
        f"snr_{e}": columns[n] for e in ("low", "high") if (n := f"corrected_{e}") in columns
    }
    columns["interaction_share"] = with_average(np.array(interaction.layers))
    if orderings > 2:
        shuffled = _columns(signals[1], orderings - 1)[0]
        columns |= {f"shuffled_{name}": column for name, column in shuffled.items()}
    return {"values": as_values(columns), "left_out": without}


def _interaction_share(layer: np.ndarray) -> float:
    """No ordering is shared, so all that varies within a problem is its interaction with them."""
    layer = layer.astype(np.float64)
    return layer.var(1).mean(0).sum() / max(layer.var((0, 1)).sum(), 1e-300)


def _signals(stories: Stories, first: int, orderings: int, rng: np.random.Generator) -> Statistic:
    shape = SHUFFLES, len(set(stories)) // 2, orderings
    labels = rng.permuted(np.broadcast_to(np.arange(orderings, dtype=np.int32), shape), axis=-1)

    def of_layer(layer: np.ndarray) -> tuple[np.ndarray, ...]:
        a, b, within = _pairs(stories, first, layer)
        return _signal(a, b), within, _relabelled(a, b, labels)

    return Statistic(of_layer)


def _columns(signals: Statistic, orderings: int) -> tuple[Columns, list[float]]:
    signal, within, wrong = map(np.array, zip(*signals.layers, strict=True))
    pairs = signal.shape[1]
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
