"""Checks on the SNR that the paper does not make. docs/controls.md explains them."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from permsnr_jax.analysis.by_layer import Statistic, compute
from permsnr_jax.analysis.columns import (
    FEWEST,
    SHUFFLES,
    Columns,
    against_null,
    as_values,
    with_average,
)
from permsnr_jax.analysis.explained import MOST_SHUFFLES, Features, explained
from permsnr_jax.analysis.intervals import jackknife_margin, outwards, quantile, unseen_snr
from permsnr_jax.analysis.snr import EPSILON, centred, layer_terms, left_out_snr
from permsnr_jax.analysis.stories import Stories, StoryStates, story_states
from permsnr_jax.io.layers import States

_DRAWN_PROBLEMS, _DRAWN_ORDERINGS = 40, 6
# Stories are paired within groups of at most this size, which gives the noise to within a percent.
PAIRED_STORIES = 512


def snr_controls(
    states: States,
    seed: int,
    stories: Stories,
    features: Features | None = None,
    has_reference: bool = True,
    beside: Sequence[Statistic] = (),
) -> dict[str, Any]:
    """From states [problems, orderings, layers, width] of two stories or more.

    Each entry of `values` has a value `by_layer` and for the `average` over layers.
    The statistics `beside` them are computed from the same reading of the states.
    """
    rng = np.random.default_rng(seed)
    nulls = [NullTerms(states, 0, stories, rng)]
    if has_reference and states.shape[1] > 2:
        nulls.append(NullTerms(states, 1, stories, rng, with_products=bool(features)))
    variants = Statistic(variant_terms)
    compute(states, *beside, *nulls, variants)

    found = nulls[0].result() | _stacked(variants.layers)
    columns = _null(found) | _corrected(found) | _plain_interval(found)
    for shuffled in map(NullTerms.result, nulls[1:]):
        shuffled_columns = _null(shuffled) | _corrected(shuffled)
        columns |= {f"shuffled_{name}": column for name, column in shuffled_columns.items()}
        if features and "corrected" in shuffled_columns:
            columns |= explained(shuffled["products"], shuffled_columns, features, rng)
    columns["standardised"] = with_average(found["standardised"])
    total = np.maximum(found["problem"] + found["ordering"] + found["interaction"], 1e-300)
    for part in ("problem", "ordering", "interaction"):
        columns[f"{part}_share"] = with_average(found[part] / total)
    peak = int(found["snr"].argmax())
    drawn = states[:_DRAWN_PROBLEMS, :_DRAWN_ORDERINGS, peak]
    return {
        "values": as_values(columns),
        "left_out": found["without_story"].mean(0).tolist(),
        "projection": {"layer": peak, "points": _projection(drawn).tolist()},
    }


def pooling_controls(
    states: States, seed: int, stories: Stories, beside: Sequence[Statistic] = ()
) -> dict[str, Any]:
    """For a further pooling: the values of its null and its interval."""
    compute(states, *beside, terms := NullTerms(states, 0, stories, np.random.default_rng(seed)))
    found = terms.result()
    return as_values(_null(found) | _plain_interval(found))


def _stacked(by_layer: list[dict[str, Any]]) -> dict[str, np.ndarray]:
    return {key: np.array([terms[key] for terms in by_layer], np.float64) for key in by_layer[0]}


class NullTerms(Statistic):
    """For the orderings from `first` on. All of a story's problems get the same shuffled labels."""

    def __init__(
        self,
        states: States,
        first: int,
        stories: Stories,
        rng: np.random.Generator,
        with_products: bool = False,
    ) -> None:
        self._orderings = states.shape[1] - first
        shape = SHUFFLES, len(set(stories)), self._orderings
        shuffles = rng.permuted(np.broadcast_to(np.arange(shape[2], dtype=np.int32), shape), axis=2)
        self._noise = np.zeros(1)  # summed over the layers, as each layer's can be large

        def of_layer(states: np.ndarray) -> dict[str, Array]:
            layer = story_states(states[:, first:], stories)
            terms = null_terms(layer, shuffles)
            if with_products:
                terms["products"] = _centre_products(layer.means[:, :MOST_SHUFFLES])
            return terms

        super().__init__(of_layer)

    def add(self, found: dict[str, Any]) -> None:
        noise = _pair_noise(found.pop("pairs"), found["own"], found["cross"], self._orderings)
        self._noise = self._noise + noise
        super().add(found | {"pairwise": _pair_variance(noise)})

    def result(self) -> dict[str, np.ndarray]:
        found = _stacked(self.layers)
        pairwise = np.append(found["pairwise"], _pair_variance(self._noise / len(self.layers)))
        return found | {"pairwise": pairwise, "orderings": np.array(self._orderings)}


def _pair_noise(
    pairs: np.ndarray, squares: np.ndarray, cross: np.ndarray, orderings: int
) -> np.ndarray:
    """What each product of two stories adds to the corrected SNR, less what either story does."""
    stories = len(squares)
    size = pairs.shape[-1]
    if stories < FEWEST:
        return np.zeros((1, FEWEST, FEWEST))
    within = squares.mean(dtype=np.float64) - cross.mean(dtype=np.float64) / (stories - 1) + EPSILON
    distinct = 1 - np.eye(size)
    rows = (pairs * distinct).sum(-1, keepdims=True) / (size - 2)
    noise = pairs - rows - rows.swapaxes(1, 2) + rows.sum(1, keepdims=True) / (size - 1)
    return noise * distinct * (orderings / (orderings - 1) / within)


def _pair_variance(noise: np.ndarray) -> float:
    groups, size, _ = noise.shape
    return float(np.square(noise).sum() / (groups * size * (size - 3)))


def _energy(vectors: Array) -> Array:
    """The mean squared length of the vectors, for each ordering."""
    return jnp.square(vectors).sum(-1).mean(0)


@jax.jit
def null_terms(
    layer: StoryStates, shuffles: Int[Array, "shuffles stories orderings"]
) -> dict[str, Array]:
    """One layer's terms of the SNR, of its null and of its interval."""

    def with_others(rows: Array) -> Array:
        """Each story's products with all the other stories, summed."""
        return (rows * (rows.sum(0, keepdims=True) - rows)).sum(-1).mean(-1)

    def weighted(values: Array) -> Array:
        return (layer.weights * values).sum()

    states = centred(layer.means)
    scatter = layer.scatter
    stories, orderings, _ = states.shape
    means = states.mean(1, keepdims=True)
    effects = states - means

    # Relabelling moves variance between the ordering and interaction terms only.
    offsets = means[:, 0] - (layer.weights[:, None] * means[:, 0]).sum(0, keepdims=True)
    fixed = weighted(jnp.square(offsets).sum(-1) + scatter.mean(1))
    moved = weighted(jnp.square(effects).sum(-1).mean(1))
    relabelled = _relabelled_between(layer.weights[:, None, None] * effects, shuffles)
    snr, without_story = left_out_snr(layer)
    return {
        "snr": snr,
        "without_story": without_story,
        "null": relabelled / (fixed + jnp.maximum(moved - relabelled, 0) + EPSILON),
        # For each story.
        "shared": with_others(effects),
        "cross": with_others(states),
        "own": (jnp.square(states).sum(-1) + scatter).mean(-1),
        "pairs": _in_pairs(effects.reshape(stories, -1)) / orderings,
    }


@jax.jit
def _centre_products(states: Float[Array, "stories orderings width"]) -> Array:
    """Products of the orderings' centres, between different stories only so that noise cancels."""
    states = centred(states)
    effects = states - states.mean(1, keepdims=True)
    sums = effects.sum(0)
    exact = lax.Precision.HIGHEST
    same_story = jnp.einsum("spw,sqw->pq", effects, effects, precision=exact)
    return jnp.einsum("pw,qw->pq", sums, sums, precision=exact) - same_story


def _in_pairs(rows: Array) -> Float[Array, "groups size size"]:
    """Products within groups of stories. They are dealt in turn, as a file may be sorted."""
    groups = -(-len(rows) // PAIRED_STORIES)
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
def variant_terms(states: Float[Array, "problems orderings width"]) -> dict[str, Array]:
    """One layer's standardised SNR, and its variance by problem, ordering and interaction."""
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
    return against_null(found["snr"], found["null"])


def _plain_interval(found: dict[str, np.ndarray]) -> Columns:
    """For the mean SNR of studies of this size in these orderings, bias included."""
    if found["without_story"].shape[1] < FEWEST:
        return {}
    snr, margin = with_average(found["snr"]), jackknife_margin(with_average(found["without_story"]))
    high = snr + outwards(margin, snr) + unseen_snr(found["without_story"].shape[1])
    return {"snr_low": np.maximum(snr - margin, 0), "snr_high": high}


def _corrected(found: dict[str, np.ndarray]) -> Columns:
    """The SNR of these orderings over all stories, weighted alike, with its 95% interval.

    Products of different stories carry no noise term, which is what biases the plain estimate.
    """
    if found["own"].shape[1] < FEWEST:
        return {}
    signal_rows = found["shared"]
    cross_rows = found["cross"]
    square_rows = found["own"]
    stories = square_rows.shape[-1]
    orderings = found["orderings"]
    scale = orderings / (orderings - 1)  # the spread of a sample of orderings about its own mean

    def estimate(signal: np.ndarray, cross: np.ndarray, squares: np.ndarray, n: int) -> np.ndarray:
        pairs = n * (n - 1)
        return scale * (signal / pairs) / (squares / n - cross / pairs + EPSILON)

    signal, cross, squares = (
        x.sum(-1, keepdims=True) for x in (signal_rows, cross_rows, square_rows)
    )
    whole = estimate(signal, cross, squares, stories)
    without = estimate(
        signal - 2 * signal_rows, cross - 2 * cross_rows, squares - square_rows, stories - 1
    )
    pseudo = with_average(stories * whole - (stories - 1) * without)  # free of the ratio's bias

    # The jackknife counts the variance of pairwise noise twice; near zero SNR that is all there is.
    pairwise = 2 * found["pairwise"] / (stories * (stories - 1))
    per_story = np.maximum(pseudo.var(-1, ddof=1) / stories - 2 * pairwise, 0)
    value = pseudo.mean(-1)
    margin = np.hypot(
        quantile(stories - 1) * np.sqrt(per_story),
        quantile(stories * (stories - 3) // 2) * np.sqrt(pairwise),
    )
    high = value + outwards(margin, with_average(found["snr"])) + unseen_snr(stories)
    return {"corrected": value, "corrected_low": value - margin, "corrected_high": high}


def _projection(states: np.ndarray) -> np.ndarray:
    """A few problems and orderings on their first two principal components, less problem means."""
    drawn = states.astype(np.float64)
    drawn -= drawn.mean(1, keepdims=True)
    left, strength, _ = np.linalg.svd(drawn.reshape(-1, drawn.shape[-1]), full_matrices=False)
    points = np.pad(left * strength, ((0, 0), (0, 2)))[:, :2]
    return points.reshape(*drawn.shape[:2], 2)
