"""Choosing the next token in transformers' order: penalty, temperature, top-k, top-p."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from permsnr_jax.config.fields import Sampling
from permsnr_jax.models.decoder import LOGIT_GROUP

NOT_FINITE = -1  # in place of a token

_SUBGROUP = 8  # tokens


def draw(identities: UInt32[Array, "rows 3"], steps: Int[Array, "rows"]) -> Float[Array, "rows"]:
    """One uniform number a row, from its (seed, problem, ordering) and step alone."""

    def one(identity: Array, step: Array) -> Array:
        key = jax.random.key(0, impl="threefry2x32")
        for part in (*identity, step):
            key = jax.random.fold_in(key, part)
        # A key is a hash already, and its bits do not depend on JAX's configuration flags.
        return (jax.random.key_data(key)[0] >> 8).astype(jnp.float32) / (1 << 24)

    return jax.vmap(one)(identities, steps)


def in_groups(logits: Float[Array, "vocabulary rows"], size: int) -> Float[Array, "_ size rows"]:
    padded = jnp.pad(logits, ((0, -len(logits) % size), (0, 0)), constant_values=-jnp.inf)
    return padded.reshape(-1, size, logits.shape[1])


@jax.named_scope("choose")
def choose(
    logits: Float[Array, "vocabulary rows"],
    seen: Bool[Array, "vocabulary rows"] | None,
    uniform: Float[Array, "rows"],
    sampling: Sampling,
) -> Int[Array, "rows"]:
    """NOT_FINITE where a row's logits hold a NaN, or the largest is infinite."""
    if seen is not None:
        penalty = sampling.repetition_penalty
        logits = jnp.where(seen, jnp.where(logits < 0, logits * penalty, logits / penalty), logits)
    # Reading all logits costs as much as computing them, so the code below reuses these maxima.
    grouped = in_groups(logits, LOGIT_GROUP)
    maxima = lax.optimization_barrier(grouped.max(1))
    top_k = sampling.top_k if sampling.temperature else 1
    if 0 < top_k < len(logits):
        best, candidates = _top_k(grouped, maxima, top_k)
        index = (
            _sample(best, True, uniform, sampling) if top_k > 1 else jnp.zeros_like(uniform, int)
        )
        tokens = jnp.take_along_axis(candidates, index[:, None], -1)[:, 0]
    else:
        tokens = _sample(logits.T, False, uniform, sampling)
    return jnp.where(jnp.isfinite(maxima.max(0)), tokens, NOT_FINITE).astype(jnp.int32)


def _sample(
    logits: Float[Array, "rows candidates"], is_sorted: bool, uniform: Array, sampling: Sampling
) -> Int[Array, "rows"]:
    weights = jax.nn.softmax((logits - logits.max(-1, keepdims=True)) / sampling.temperature)
    if sampling.top_p < 1:
        if not is_sorted:
            keep = weights >= _nucleus_floor(weights, sampling.top_p)
        else:  # the token that crosses the threshold stays
            keep = jnp.cumsum(weights, -1) - weights < sampling.top_p
        weights = jnp.where(keep, weights, 0)

    cumulative = jnp.cumsum(weights, -1)
    # Rounding can make a parallel sum rise at a token of no weight, so those are ruled out.
    reached = jnp.where(weights > 0, cumulative, -1)
    return (reached >= uniform[:, None] * reached.max(-1, keepdims=True)).argmax(-1)


def _top_k(
    grouped: Float[Array, "groups group rows"], maxima: Float[Array, "groups rows"], k: int
) -> tuple[Float[Array, "rows k"], Int[Array, "rows k"]]:
    """Exact top-k: the k best tokens lie in the k groups with the best maxima.

    Those are narrowed in the same way once more, because a wide top-k is slow.
    """
    rows = jnp.arange(maxima.shape[1])[:, None]
    _, groups = lax.top_k(maxima.T, min(k, len(maxima)))
    logits = grouped[groups, :, rows].reshape(len(rows), -1, _SUBGROUP)
    _, subgroups = lax.top_k(lax.optimization_barrier(logits.max(-1)), min(k, logits.shape[1]))
    best, index = lax.top_k(logits[rows, subgroups].reshape(len(rows), -1), k)
    index = subgroups[rows, index // _SUBGROUP] * _SUBGROUP + index % _SUBGROUP
    return best, groups[rows, index // LOGIT_GROUP] * LOGIT_GROUP + index % LOGIT_GROUP


def _nucleus_floor(weights: Array, top_p: float) -> Float[Array, "rows 1"]:
    """The least weight that top-p keeps, found bit by bit instead of by sorting."""

    def try_bit(step: Array, floor: Array) -> Array:
        raised = floor | (1 << (29 - step))  # positive floats order like their bits; 1.0 < 2**30
        kept = jnp.where(weights >= lax.bitcast_convert_type(raised, jnp.float32), weights, 0)
        return jnp.where(kept.sum(-1, keepdims=True) >= top_p, raised, floor)

    floor = lax.fori_loop(0, 30, try_bit, jnp.zeros((len(weights), 1), jnp.int32))
    return lax.bitcast_convert_type(floor, jnp.float32)
