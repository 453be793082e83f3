"""Choosing the next token in transformers' order: penalty, temperature, top-k, top-p."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from permsnr_jax.models.sampling import Sampling

_GROUP = 128


def draw(identities: UInt32[Array, "rows 3"], steps: Int[Array, "rows"]) -> Float[Array, "rows"]:
    """One uniform number a row, from its (seed, problem, ordering) and step alone."""

    def one(identity: Array, step: Array) -> Array:
        key = jax.random.key(0, impl="threefry2x32")
        for part in (*identity, step):
            key = jax.random.fold_in(key, part)
        # A key is a hash already, and its bits do not depend on JAX's configuration flags.
        return (jax.random.key_data(key)[0] >> 8).astype(jnp.float32) / (1 << 24)

    return jax.vmap(one)(identities, steps)


@jax.named_scope("choose")
def choose(
    logits: Float[Array, "rows vocabulary"],
    seen: Bool[Array, "rows vocabulary"] | None,
    uniform: Float[Array, "rows"],
    sampling: Sampling,
) -> Int[Array, "rows"]:
    if seen is not None:
        penalty = sampling.repetition_penalty
        logits = jnp.where(seen, jnp.where(logits < 0, logits * penalty, logits / penalty), logits)
    if sampling.temperature == 0:
        return logits.argmax(-1).astype(jnp.int32)

    candidates = None
    if 0 < sampling.top_k < logits.shape[-1]:
        logits, candidates = _top_k(logits, sampling.top_k)
    weights = jax.nn.softmax((logits - logits.max(-1, keepdims=True)) / sampling.temperature)
    if sampling.top_p < 1:
        if candidates is None:
            keep = weights >= _nucleus_floor(weights, sampling.top_p)
        else:  # sorted already; the token that crosses the threshold stays
            keep = jnp.cumsum(weights, -1) - weights < sampling.top_p
        weights = jnp.where(keep, weights, 0)

    cumulative = jnp.cumsum(weights, -1)
    # Rounding can make a parallel sum rise at a token of no weight, so those are ruled out.
    reached = jnp.where(weights > 0, cumulative, -1)
    index = (reached >= uniform[:, None] * reached.max(-1, keepdims=True)).argmax(-1)
    if candidates is not None:
        index = jnp.take_along_axis(candidates, index[:, None], -1)[:, 0]
    return index.astype(jnp.int32)


def _top_k(logits: Array, k: int) -> tuple[Array, Array]:
    """Exact top-k: the k best tokens lie in the k groups with the best maxima."""
    rows, vocabulary = logits.shape
    if vocabulary <= 2 * k * _GROUP:
        return lax.top_k(logits, k)
    padded = jnp.pad(logits, ((0, 0), (0, -vocabulary % _GROUP)), constant_values=-jnp.inf)
    grouped = padded.reshape(rows, -1, _GROUP)
    _, groups = lax.top_k(grouped.max(-1), k)
    best, index = lax.top_k(grouped[jnp.arange(rows)[:, None], groups].reshape(rows, -1), k)
    return best, jnp.take_along_axis(groups, index // _GROUP, -1) * _GROUP + index % _GROUP


def _nucleus_floor(weights: Array, top_p: float) -> Float[Array, "rows 1"]:
    """The least weight that top-p keeps, found bit by bit instead of by sorting."""

    def try_bit(step: Array, floor: Array) -> Array:
        raised = floor | (1 << (29 - step))  # positive floats order like their bits; 1.0 < 2**30
        kept = jnp.where(weights >= lax.bitcast_convert_type(raised, jnp.float32), weights, 0)
        return jnp.where(kept.sum(-1, keepdims=True) >= top_p, raised, floor)

    floor = lax.fori_loop(0, 30, try_bit, jnp.zeros((len(weights), 1), jnp.int32))
    return lax.bitcast_convert_type(floor, jnp.float32)
