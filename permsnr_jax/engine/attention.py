"""Softmax attention over keys that arrive in pieces.

Einsum letters: b piece, k key-value head, g query head in its group, q query, c key, h head width.
The first two may come in either order.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from permsnr_jax.models.parts import capped, product

# Finite, so that a piece in which a query sees nothing yields no NaN.
HIDDEN = -1e30


class Attended(NamedTuple):
    """Attention over some of the keys, with the log of their part of the softmax's denominator."""

    mean: Float[Array, "b k *q h"]
    log_mass: Float[Array, "b k *q"]

    @classmethod
    def over(
        cls,
        scores: Float[Array, "b k *q c"],
        values: Float[Array, "b k c h"],
        visible: Bool[Array, "#b #k *#q c"],
        cap: float,
        sum_by_product: bool = False,
    ) -> "Attended":
        scores = jnp.where(visible, capped(scores, cap), HIDDEN)
        peak = scores.max(-1, keepdims=True)
        weights = jnp.exp(scores - peak)
        if sum_by_product:
            values = jnp.concatenate([values, jnp.ones_like(values)], -1)
        total = product("bk...c,bkch->bk...h", weights.astype(values.dtype), values)
        if sum_by_product:
            total, mass = jnp.split(total, 2, -1)
        else:
            mass = weights.sum(-1, keepdims=True)
        return cls(total / mass, peak[..., 0] + jnp.log(mass[..., 0]))

    def beside_sinks(self, scores: Array) -> "Attended":
        """`scores` has the axes of `log_mass`."""
        share = jax.nn.sigmoid(self.log_mass - scores)
        return Attended(self.mean * share[..., None], jnp.logaddexp(self.log_mass, scores))

    def join(self, other: "Attended") -> "Attended":
        # Both shares are computed directly: `1 - share` would lose the digits of a small share.
        self_share, other_share = (
            jax.nn.sigmoid(a.log_mass - b.log_mass)[..., None]
            for a, b in ((self, other), (other, self))
        )
        mean = self.mean * self_share + other.mean * other_share
        return Attended(mean, jnp.logaddexp(self.log_mass, other.log_mass))
