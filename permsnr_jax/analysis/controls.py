"""Checks on the SNR that the paper does not make. docs/controls.md gives the formulas."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from permsnr_jax.analysis.intervals import jackknife_margin, outwards, quantile
from permsnr_jax.analysis.on_cpu import confirmed
from permsnr_jax.analysis.snr import EPSILON, centred, layer_terms, left_out_snr
from permsnr_jax.analysis.stories import Stories, StoryStates, story_states

RULES = 2  # goes up whenever a control may get another value; the first held the orderings fixed
SHUFFLES = 199
FEWEST = 4  # stories for the corrected value, and orderings too for an interval

# An SNR this close to a relabelled one is a tie: at the embedding both are rounding error.
_TIE = 1e-9
_DRAWN_PROBLEMS, _DRAWN_ORDERINGS = 40, 6
# Most stories whose pairs are all looked at. That many pairs give their noise to within a percent.
_PAIRED = 512

Columns = dict[str, np.ndarray]  # each has a value for each layer, and then for their average


@confirmed
def snr_controls(states: np.ndarray, seed: int, stories: Stories) -> dict[str, Any]:
    """From states [problems, orderings, layers, width] of two stories or more.

    Each entry of `values` has a value `by_layer` and for the `average` over layers.
    """
    rng = np.random.default_rng(seed)
    found = _measure(states, stories, rng)
    columns = _null(found) | _corrected(found) | _plain_interval(found)
    if states.shape[1] > 2:
        shuffled = _measure(states[:, 1:], stories, rng)
        columns |= {f"shuffled_{n}": c for n, c in (_null(shuffled) | _corrected(shuffled)).items()}
    layers = (states[:, :, n] for n in range(states.shape[2]))
    found |= _stacked([jax.device_get(_variants(layer)) for layer in layers])
    columns["standardised"] = _with_average(found["standardised"])
    total = np.maximum(found["problem"] + found["ordering"] + found["interaction"], 1e-300)
    for part in ("problem", "ordering", "interaction"):
        columns[f"{part}_share"] = _with_average(found[part] / total)
    peak = int(found["snr"].argmax())
    return {
        "rules": RULES,
        "shuffles": SHUFFLES,
        "stories": len(set(stories)),
        "values": {
            name: {"by_layer": column[:-1].tolist(), "average": float(column[-1])}
            for name, column in columns.items()
        },
        "projection": {"layer": peak, "points": _projection(states[:, :, peak]).tolist()},
    }


def _with_average(by_layer: np.ndarray) -> np.ndarray:
    return np.concatenate([by_layer, by_layer.mean(0, keepdims=True)])


def _stacked(by_layer: list[dict[str, Any]]) -> dict[str, np.ndarray]:
    return {key: np.array([each[key] for each in by_layer], np.float64) for key in by_layer[0]}


def _measure(
    states: np.ndarray, stories: Stories, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """A story's problems are all given the same wrong labels."""
    _, orderings, layers, _ = states.shape
    shape = SHUFFLES, len(set(stories)), orderings
    labels = np.broadcast_to(np.arange(orderings, dtype=np.int32), shape)
    shuffles = jax.device_put(rng.permuted(labels, axis=-1))
    found, summed, variances = [], np.zeros(1), []
    for index in range(layers):
        layer = story_states(states[:, :, index], stories)
        found.append(own := jax.device_get(_against_null(layer, shuffles)))
        noise = _pair_noise(own.pop("pairs"), own["own"], own["cross"], orderings)
        summed = summed + noise
        variances.append(_pair_variance(noise))
    return _stacked(found) | {"pairwise": np.array([*variances, _pair_variance(summed / layers)])}


def _pair_noise(
    pairs: np.ndarray, own: np.ndarray, cross: np.ndarray, orderings: int
) -> np.ndarray:
    """What each product of two stories adds to the corrected SNR, less what either story does."""
    stories, size = len(own), pairs.shape[-1]
    if stories < FEWEST:
        return np.zeros((1, FEWEST, FEWEST))
    within = own.mean(dtype=np.float64) - cross.mean(dtype=np.float64) / (stories - 1) + EPSILON
    distinct = 1 - np.eye(size)
    rows = (pairs * distinct).sum(-1, keepdims=True) / (size - 2)
    noise = pairs - rows - rows.swapaxes(1, 2) + rows.sum(1, keepdims=True) / (size - 1)
    return noise * distinct * (orderings / (orderings - 1) / within)


def _pair_variance(noise: np.ndarray) -> float:
    groups, size, _ = noise.shape
    return float(np.square(noise).sum() / (groups * size * (size - 3)))


def _energy(vectors: Array) -> Array:
    """For each ordering."""
    return jnp.square(vectors).sum(-1).mean(0)


@jax.jit
def _against_null(
    layer: StoryStates, shuffles: Int[Array, "shuffles stories orderings"]
) -> dict[str, Array]:
    def with_others(rows: Array) -> Array:
        """Each story's products with all the other stories, summed."""
        return (rows * (rows.sum(0, keepdims=True) - rows)).sum(-1).mean(-1)

    def weighted(values: Array) -> Array:
        return (layer.weights * values).sum()

    states, scatter = centred(layer.means), layer.scatter
    stories, orderings, _ = states.shape
    means = states.mean(1, keepdims=True)
    effects = states - means
    centres = effects.mean(0, keepdims=True)

    # Relabelling moves variance between the ordering and interaction terms only.
    offsets = means[:, 0] - (layer.weights[:, None] * means[:, 0]).sum(0, keepdims=True)
    fixed = weighted(jnp.square(offsets).sum(-1) + scatter.mean(1))
    moved = weighted(jnp.square(effects).sum(-1).mean(1))
    relabelled = _relabelled_between(layer.weights[:, None, None] * effects, shuffles)
    snr, without_story, without_shuffle = left_out_snr(layer)
    return {
        "snr": snr,
        "without_story": without_story,
        "without_shuffle": without_shuffle,
        "null": relabelled / (fixed + jnp.maximum(moved - relabelled, 0) + EPSILON),
        # For each story.
        "shared": with_others(effects),
        "cross": with_others(states),
        "own": (jnp.square(states).sum(-1) + scatter).mean(-1),
        "pairs": _in_pairs(effects.reshape(stories, -1)) / orderings,
        # For each ordering, and free of bias but for a factor that they share.
        "signal": stories * _energy(centres) - _energy(effects),
        "within": stories * _energy(states - centres) + (stories - 1) * scatter.mean(0),
    }


def _in_pairs(rows: Array) -> Float[Array, "groups size size"]:
    """Products within groups of stories. They are dealt in turn, as a file may be sorted."""
    groups = -(-len(rows) // _PAIRED)
    dealt = rows[: len(rows) // groups * groups].reshape(-1, groups, rows.shape[1])
    return jnp.einsum("agw,bgw->gab", dealt, dealt, precision=lax.Precision.HIGHEST)


def _relabelled_between(effects: Array, shuffles: Array) -> Array:
    """From weighted effects, a few dimensions at a time so that they stay in the cache."""
    stories, orderings, width = effects.shape
    block = max(min(width, 64, 4096 // orderings), 1)

    def add(totals: Array, story: tuple[Array, Array]) -> tuple[Array, None]:
        return totals + story[0].at[story[1]].get(mode="promise_in_bounds"), None

    def between(part: Array) -> Array:
        zeros = jnp.zeros((len(shuffles), orderings, block))
        totals, _ = lax.scan(add, zeros, (part, shuffles.swapaxes(0, 1)))
        return jnp.square(totals).sum(-1).mean(-1)

    padded = jnp.pad(effects, ((0, 0), (0, 0), (0, -width % block)))
    blocks = jnp.moveaxis(padded.reshape(stories, orderings, -1, block), 2, 0)
    return lax.map(between, blocks).sum(0)


@jax.jit
def _variants(states: Float[Array, "problems orderings width"]) -> dict[str, Array]:
    states = centred(states)
    spread = jnp.sqrt(jnp.square(states).mean((0, 1), keepdims=True))
    # A dimension that varies by rounding error alone is left out, not blown up.
    between, within = layer_terms(jnp.where(spread > 1e-6 * spread.max(), states / spread, 0))
    means = states.mean(1, keepdims=True)
    ordering = _energy((states - means).mean(0, keepdims=True))
    return {
        "standardised": between / (within + EPSILON),
        "problem": _energy(means).mean(),
        "ordering": ordering.mean(),
        "interaction": jnp.maximum(_energy(states - means) - ordering, 0).mean(),
    }


def _null(found: dict[str, np.ndarray]) -> Columns:
    null, observed = _with_average(found["null"]), _with_average(found["snr"])
    reached = (null >= observed[:, None] * (1 - 1e-6) - _TIE).sum(-1)
    return {
        "null_mean": null.mean(-1),
        "null_low": np.quantile(null, 0.025, axis=-1),
        "null_high": np.quantile(null, 0.975, axis=-1),
        "null_p": (1 + reached) / (1 + SHUFFLES),
    }


def _plain_interval(found: dict[str, np.ndarray]) -> Columns:
    """For the mean SNR of studies of this size, bias included."""
    left_out = [_with_average(found[name]) for name in ("without_story", "without_shuffle")]
    if min(left_out[0].shape[1], left_out[1].shape[1] + 1) < FEWEST:
        return {}
    snr, (stories, orderings) = _with_average(found["snr"]), map(jackknife_margin, left_out)
    return {
        "snr_low": np.maximum(snr - np.hypot(stories, orderings), 0),
        "snr_high": snr + np.hypot(stories, outwards(orderings, snr)),
    }


def _corrected(found: dict[str, np.ndarray]) -> Columns:
    """The SNR of all stories, weighted alike, under all orderings, with its 95% interval."""
    stories, orderings = found["own"].shape[1], found["signal"].shape[1]
    if stories < FEWEST:
        return {}
    value, by_story, noise = _over_stories(found, orderings)
    if orderings < FEWEST:
        return {"corrected": value}
    signal, within = found["signal"], found["within"]
    signal = (signal.sum(-1, keepdims=True) - signal * orderings / (orderings - 1)) / (
        orderings - 2
    )
    within = (within.sum(-1, keepdims=True) - within) / (orderings - 1)
    by_ordering = jackknife_margin(_with_average(signal / (within + EPSILON)))
    upwards = outwards(by_ordering, _with_average(found["snr"]))
    # The spread of the orderings holds the noise too.
    return {
        "corrected": value,
        "corrected_low": value - np.hypot(by_story, np.maximum(by_ordering, noise)),
        "corrected_high": value + np.hypot(by_story, np.maximum(upwards, noise)),
    }


def _over_stories(
    found: dict[str, np.ndarray], orderings: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The corrected SNR, and its margins for the draw of stories and for noise.

    Products of different stories carry no noise term, which is what biases the plain estimate.
    """
    signal_rows, cross_rows, own = found["shared"], found["cross"], found["own"]
    stories = own.shape[-1]
    scale = orderings / (orderings - 1)  # the spread of a sample of orderings about its own mean

    def estimate(signal: np.ndarray, cross: np.ndarray, own: np.ndarray, n: int) -> np.ndarray:
        pairs = n * (n - 1)
        return scale * (signal / pairs) / (own / n - cross / pairs + EPSILON)

    signal, cross, owns = (x.sum(-1, keepdims=True) for x in (signal_rows, cross_rows, own))
    whole = estimate(signal, cross, owns, stories)
    without = estimate(signal - 2 * signal_rows, cross - 2 * cross_rows, owns - own, stories - 1)
    pseudo = _with_average(stories * whole - (stories - 1) * without)  # free of the ratio's bias

    # The jackknife counts the variance of pairwise noise twice; near zero SNR that is all there is.
    pairwise = 2 * found["pairwise"] / (stories * (stories - 1))
    per_story = np.maximum(pseudo.var(-1, ddof=1) / stories - 2 * pairwise, 0)
    return (
        pseudo.mean(-1),
        quantile(stories - 1) * np.sqrt(per_story),
        quantile(stories * (stories - 3) // 2) * np.sqrt(pairwise),
    )


def _projection(states: np.ndarray) -> np.ndarray:
    """A few problems and orderings on their first two principal components, less problem means."""
    drawn = states[:_DRAWN_PROBLEMS, :_DRAWN_ORDERINGS].astype(np.float64)
    drawn -= drawn.mean(1, keepdims=True)
    left, strength, _ = np.linalg.svd(drawn.reshape(-1, drawn.shape[-1]), full_matrices=False)
    points = np.pad(left * strength, ((0, 0), (0, 2)))[:, :2]
    return points.reshape(*drawn.shape[:2], 2)
