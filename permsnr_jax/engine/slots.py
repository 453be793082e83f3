"""Two layouts for each response's own keys and values. In both, the third axis is the kv head."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from permsnr_jax.engine.attention import Softmax
from permsnr_jax.engine.shapes import Shapes, round_up
from permsnr_jax.models.decoder import product

Suffix = Float[Array, "layers 2 kv_heads positions head_width"]
PerRow = Float[Array, "rows kv_heads 2 head_width"]
Queries = Float[Array, "rows kv_heads group head_width"]
Visible = Bool[Array, "rows keys"]


class Paired(NamedTuple):
    """For accelerators. Without its value beside it, a narrow key would fill half a TPU's lanes."""

    pairs: Any  # [layers, slots, kv_heads, capacity, 2 * head_width]

    def fill(self, slot: Array, suffix: Suffix) -> "Paired":
        paired = jnp.concatenate([suffix[:, :1], suffix[:, 1:]], -1)
        return Paired(lax.dynamic_update_slice(self.pairs, paired, (0, slot, 0, 0, 0)))

    def store(self, new: PerRow, layer: Array, slots: Array, offsets: Array) -> "Paired":
        rows, kv_heads = new.shape[:2]
        at = (layer, slots[:, None], jnp.arange(kv_heads)[None], offsets[:, None])
        return Paired(_set(self.pairs, at, new.reshape(rows, kv_heads, -1)))

    def widen(self, queries: Queries, softmax: Softmax) -> tuple[Queries, Softmax]:
        """Narrow keys stay joined to their values, which zeros in the queries then skip."""
        if queries.shape[-1] >= 128:
            return queries, softmax
        total = jnp.tile(softmax.total, (1, 1, 1, 2))
        return jnp.concatenate([queries, jnp.zeros_like(queries)], -1), softmax._replace(
            total=total
        )

    def add_block(
        self, softmax: Softmax, queries: Queries, at: tuple[Array, ...], visible: Visible
    ) -> Softmax:
        (layer, slot, block), (rows, size) = at, visible.shape
        _, _, kv_heads, _, width = self.pairs.shape
        extent = (1, rows, kv_heads, size, width)
        paired = lax.dynamic_slice(self.pairs, (layer, slot, 0, block * size, 0), extent)[0]
        keys, values = (paired,) * 2 if queries.shape[-1] == width else jnp.split(paired, 2, -1)
        return softmax.add(queries, keys, values, visible[:, None])


class Blocked(NamedTuple):
    """For CPUs, where transposing a block of keys takes longer than multiplying by it."""

    keys: Any  # [layers, slots, kv_heads, blocks, head_width, block]
    values: Any  # [layers, slots, kv_heads, blocks, block, head_width]

    def fill(self, slot: Array, suffix: Suffix) -> "Blocked":
        layers, _, kv_heads, positions, head_width = suffix.shape
        size = self.keys.shape[-1]
        padding = [(0, 0)] * 3 + [(0, round_up(positions, size) - positions), (0, 0)]
        blocks = jnp.pad(suffix, padding).reshape(layers, 2, kv_heads, -1, size, head_width)
        start = (0, slot, 0, 0, 0, 0)
        return Blocked(
            lax.dynamic_update_slice(self.keys, blocks[:, :1].swapaxes(-1, -2), start),
            lax.dynamic_update_slice(self.values, blocks[:, 1:], start),
        )

    def store(self, new: PerRow, layer: Array, slots: Array, offsets: Array) -> "Blocked":
        _, kv_heads, _, head_width = new.shape
        block, column = jnp.divmod(offsets[:, None, None], self.keys.shape[-1])
        at = (layer, slots[:, None, None], jnp.arange(kv_heads)[None, :, None], block)
        # Keys go in one number at a time: to skip an axis, XLA would transpose the whole cache.
        return Blocked(
            _set(self.keys, (*at, jnp.arange(head_width)[None, None], column), new[:, :, 0]),
            _set(self.values, (*at, column), new[:, :, 1:]),
        )

    def widen(self, queries: Queries, softmax: Softmax) -> tuple[Queries, Softmax]:
        return queries, softmax

    def add_block(
        self, softmax: Softmax, queries: Queries, at: tuple[Array, ...], visible: Visible
    ) -> Softmax:
        layer, slot, block = at

        def read(whole: Array, mask: Array) -> Array:
            extent = (1, len(visible), whole.shape[2], 1, *whole.shape[-2:])
            part = lax.dynamic_slice(whole, (layer, slot, 0, block, 0, 0), extent)[0, :, :, 0]
            # For speed alone: a plain copy of rows this short is unrolled, and not vectorised.
            return (part * mask.astype(part.dtype)).astype(queries.dtype)

        scores = product("bkqh,bkhc->bkqc", queries, read(self.keys, visible[:, None, None]))
        values = read(self.values, visible[:, None, :, None])
        return softmax.add_scores(scores, values, visible[:, None])


Slots = Paired | Blocked


def empty_slots(
    layers: int, kv_heads: int, head_width: int, dtype: np.dtype, shapes: Shapes
) -> Slots:
    leading, size = (layers, shapes.slots, kv_heads), shapes.tiling.keys
    if not shapes.tiling.serial:
        return Paired(jnp.zeros((*leading, shapes.capacity, 2 * head_width), dtype))
    blocks = (*leading, shapes.capacity // size)
    return Blocked(
        jnp.zeros((*blocks, head_width, size), dtype), jnp.zeros((*blocks, size, head_width), dtype)
    )


def _set(whole: Array, at: tuple[Int[Array, "..."], ...], new: Array) -> Array:
    return whole.at[at].set(new.astype(whole.dtype), unique_indices=True, mode="promise_in_bounds")
