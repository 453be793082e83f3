"""Checks on the SNR that the paper does not make. docs/controls.md gives the formulas."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy  # loads scipy.stats, which takes a second, on first use
from jax import lax
from jaxtyping import Array, Float, Int

from permsnr_jax.analysis.snr import EPSILON, centred, layer_terms

SHUFFLES = 199
FEWEST_PROBLEMS = 4  # for the interval

# An SNR this close to a shuffled one is a tie: at the embedding both are rounding error.
_TIE = 1e-9
_DRAWN_PROBLEMS, _DRAWN_ORDERINGS = 40, 6


def snr_controls(states: np.ndarray, lengths: np.ndarray, seed: int) -> dict[str, Any]:
    """From states [problems, orderings, layers, width] and prompt lengths [problems, orderings].

    Each entry has a value `by_layer` and for the `average` over layers.
    """
    labels = np.broadcast_to(
        np.arange(lengths.shape[1], dtype=np.int32), (SHUFFLES, *lengths.shape)
    )
    shuffles = jax.device_put(np.random.default_rng(seed).permuted(labels, axis=-1))
    deviations = (lengths - lengths.mean()).astype(np.float32)
    measured = [
        jax.device_get(_measure_layer(states[:, :, layer], deviations, shuffles))
        for layer in range(states.shape[2])
    ]
    peak = int(np.argmax([found["snr"] for found in measured]))
    return {
        "shuffles": SHUFFLES,
        "values": _values(measured, *lengths.shape),
        "projection": {"layer": peak, "points": _projection(states[:, :, peak]).tolist()},
    }


def _values(measured: list[dict[str, np.ndarray]], problems: int, orderings: int) -> dict[str, Any]:
    found = {key: np.array([m[key] for m in measured], np.float64) for key in measured[0]}
    snr, total = found["snr"], found["problem"] + found["ordering"] + found["interaction"]

    def with_average(by_layer: np.ndarray) -> np.ndarray:
        return np.concatenate([by_layer, by_layer.mean(0, keepdims=True)])

    null, observed = with_average(found["null"]), with_average(snr)
    reached = (null >= observed[:, None] * (1 - 1e-6) - _TIE).sum(-1)
    columns = {
        "null_mean": null.mean(-1),
        "null_low": np.quantile(null, 0.025, axis=-1),
        "null_high": np.quantile(null, 0.975, axis=-1),
        "null_p": (1 + reached) / (1 + SHUFFLES),
        "length_regressed": with_average(found["length_regressed"]),
        "standardised": with_average(found["standardised"]),
    }
    for part in ("problem", "ordering", "interaction"):
        columns[f"{part}_share"] = with_average(found[part] / np.maximum(total, 1e-300))
    if problems >= FEWEST_PROBLEMS and orderings > 1:
        columns |= corrected_snr(found["effects"], found["means"], orderings)
    return {
        name: {"by_layer": column[:-1].tolist(), "average": float(column[-1])}
        for name, column in columns.items()
    }


@jax.jit
def _measure_layer(
    states: Float[Array, "problems orderings width"],
    lengths: Float[Array, "problems orderings"],
    shuffles: Int[Array, "shuffles problems orderings"],
) -> dict[str, Array]:
    def snr(states: Array) -> Array:
        between, within = layer_terms(states)
        return between / (within + EPSILON)

    def gram(rows: Array) -> Array:
        return jnp.matmul(rows, rows.T, precision=lax.Precision.HIGHEST)

    def energy(vectors: Array) -> Array:
        return jnp.square(vectors).sum(-1).mean()

    problems, orderings, _ = states.shape
    states = centred(states)
    means = states.mean(1, keepdims=True)
    effects = states - means
    centres = effects.mean(0, keepdims=True)
    problem, interaction = energy(means), energy(effects - centres)

    def shuffled_snr(labels: Array) -> Array:
        def add(index: Array, total: Array) -> Array:
            return total + effects[index, labels[index]]

        between = energy(lax.fori_loop(0, problems, add, jnp.zeros_like(effects[0])) / problems)
        # Shuffling moves variance between the ordering and interaction terms only.
        return between / (problem + jnp.maximum(energy(effects) - between, 0) + EPSILON)

    slope = (states * lengths[:, :, None]).sum((0, 1), keepdims=True)
    slope = slope / jnp.maximum(jnp.square(lengths).sum(), 1e-6)
    spread = jnp.sqrt(jnp.square(states).mean((0, 1), keepdims=True))
    # A dimension that varies by rounding error alone is left out, not blown up.
    varies = spread > 1e-6 * spread.max()
    return {
        "snr": snr(states),
        "problem": problem,
        "ordering": energy(centres),
        "interaction": interaction,
        "null": lax.map(shuffled_snr, shuffles),
        "length_regressed": snr(states - lengths[:, :, None] * slope),
        "standardised": snr(jnp.where(varies, states / spread, 0)),
        "effects": gram(effects.reshape(problems, -1)) / orderings,
        "means": gram(means[:, 0]),
    }


def corrected_snr(effects: np.ndarray, means: np.ndarray, orderings: int) -> dict[str, np.ndarray]:
    """The bias-corrected SNR and its 95% interval, for each layer and then their average.

    Takes two Gram matrices [layers, problems, problems]: of the states less their problem's mean
    (averaged over orderings), and of those means. Products of different problems carry no noise
    term, which is what biases the plain estimate.
    """
    problems = effects.shape[-1]
    distinct = ~np.eye(problems, dtype=bool)
    scale = orderings / (orderings - 1)  # the spread of a sample of orderings about its own mean
    signal_rows = (effects * distinct).sum(-1)
    cross_rows = ((effects + means) * distinct).sum(-1)
    own = np.einsum("ltt->lt", effects + means)

    def estimate(signal: np.ndarray, cross: np.ndarray, own: np.ndarray, n: int) -> np.ndarray:
        pairs = n * (n - 1)
        return scale * (signal / pairs) / (own / n - cross / pairs + EPSILON)

    signal, cross, owns = (x.sum(-1, keepdims=True) for x in (signal_rows, cross_rows, own))
    whole = estimate(signal, cross, owns, problems)
    without = estimate(signal - 2 * signal_rows, cross - 2 * cross_rows, owns - own, problems - 1)
    pseudo = problems * whole - (problems - 1) * without  # the jackknife removes the ratio's bias
    pseudo = np.concatenate([pseudo, pseudo.mean(0, keepdims=True)])

    # The jackknife counts the variance of pairwise noise twice; near zero SNR that is all there is.
    within = owns / problems - cross / (problems * (problems - 1)) + EPSILON
    row = signal_rows / (problems - 2)
    grand = signal / ((problems - 1) * (problems - 2))
    noise = (effects - row[:, :, None] - row[:, None] + grand[:, :, None]) * distinct
    noise *= scale / within[:, :, None]
    noise = np.concatenate([noise, noise.mean(0, keepdims=True)])
    pairwise = 2 * np.square(noise).sum((1, 2)) / (problems**2 * (problems - 1) * (problems - 3))
    per_problem = np.maximum(pseudo.var(-1, ddof=1) / problems - 2 * pairwise, 0)

    corrected = pseudo.mean(-1)
    # Each part of the variance gets the quantile for its own degrees of freedom.
    freedoms = (problems - 1, problems * (problems - 3) // 2)
    quantiles = [scipy.stats.t.ppf(0.975, freedom) for freedom in freedoms]
    margin = np.sqrt(quantiles[0] ** 2 * per_problem + quantiles[1] ** 2 * pairwise)
    return {
        "corrected": corrected,
        "corrected_low": corrected - margin,
        "corrected_high": corrected + margin,
    }


def _projection(states: np.ndarray) -> np.ndarray:
    """A few problems and orderings on their first two principal components, less problem means."""
    drawn = states[:_DRAWN_PROBLEMS, :_DRAWN_ORDERINGS].astype(np.float64)
    drawn -= drawn.mean(1, keepdims=True)
    left, strength, _ = np.linalg.svd(drawn.reshape(-1, drawn.shape[-1]), full_matrices=False)
    points = np.pad(left * strength, ((0, 0), (0, 2)))[:, :2]
    return points.reshape(*drawn.shape[:2], 2)
