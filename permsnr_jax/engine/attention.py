"""Softmax attention over keys that arrive a block at a time.

Einsum letters: b piece, k key-value head, q query, c key, h head width.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint
from jaxtyping import Array, Bool, Float

from permsnr_jax.models.decoder import product

# Finite, so that a block in which a query sees nothing yields no NaN.
_HIDDEN = -1e30


def row_major(x: Array) -> Array:
    """Left to choose, the TPU compiler lays a cache out two ways and copies it between them."""
    return with_layout_constraint(x, Layout(tuple(range(x.ndim))))


class Softmax(NamedTuple):
    """Attention to the keys seen so far, before normalising."""

    peak: Float[Array, "b k q 1"]
    mass: Float[Array, "b k q 1"]
    total: Float[Array, "b k q h"]

    @classmethod
    def start(cls, queries: Float[Array, "b k q h"]) -> "Softmax":
        mass = jnp.zeros((*queries.shape[:-1], 1), jnp.float32)
        return cls(mass + _HIDDEN, mass, jnp.zeros(queries.shape, jnp.float32))

    def add(
        self,
        queries: Float[Array, "b k q h"],
        keys: Float[Array, "b k c h"],
        values: Float[Array, "b k c h"],
        visible: Bool[Array, "b #q c"],
    ) -> "Softmax":
        scores = product("bkqh,bkch->bkqc", queries, keys.astype(queries.dtype))
        return self.add_scores(scores, values.astype(queries.dtype), visible)

    def add_scores(
        self,
        scores: Float[Array, "b k q c"],
        values: Float[Array, "b k c h"],
        visible: Bool[Array, "b #q c"],
    ) -> "Softmax":
        scores = jnp.where(visible[:, None], scores, _HIDDEN)
        peak = jnp.maximum(self.peak, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - peak), jnp.exp(self.peak - peak)
        mixed = product("bkqc,bkch->bkqh", weights.astype(values.dtype), values)
        mass = self.mass * decay + weights.sum(-1, keepdims=True)
        return Softmax(peak, mass, self.total * decay + mixed)

    def result(self) -> Float[Array, "b k q h"]:
        return self.total / self.mass
