"""Key-value heads side by side, where a platform wants rows wider than one head."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array, Float


@dataclass(frozen=True)
class Packing:
    """To attention, a bundle of heads is one wide head. With one lane, nothing changes."""

    kv_heads: int
    head_width: int
    lanes: int

    @property
    def together(self) -> int:
        return min(max(self.lanes // self.head_width, 1), self.kv_heads)

    @property
    def bundles(self) -> int:
        return math.ceil(self.kv_heads / self.together)

    @property
    def width(self) -> int:
        return math.ceil(self.together * self.head_width / self.lanes) * self.lanes

    def pack(
        self, x: Float[Array, "*any kv_heads head_width"]
    ) -> Float[Array, "*any bundles width"]:
        x = _padded(x, -2, self.bundles * self.together)
        return _padded(x.reshape(*x.shape[:-2], self.bundles, -1), -1, self.width)

    def spread(
        self, queries: Float[Array, "rows kv_heads group head_width"]
    ) -> Float[Array, "rows bundles members width"]:
        """Each query has zeros where its bundle's other heads lie."""
        rows, _, group, _ = queries.shape
        queries = _padded(queries, 1, self.bundles * self.together)
        queries = queries.reshape(rows, self.bundles, self.together, group, 1, self.head_width)
        spread = jnp.where(self._own_places(), queries, 0)
        return _padded(
            spread.reshape(rows, self.bundles, self.together * group, -1), -1, self.width
        )

    def by_member(self, x: Float[Array, "kv_heads group"]) -> Float[Array, "bundles members"]:
        """A number for each query, in the order that `spread` gives them."""
        return _padded(x, 0, self.bundles * self.together).reshape(self.bundles, -1)

    def pick(
        self, attended: Float[Array, "rows bundles members width"]
    ) -> Float[Array, "rows kv_heads group head_width"]:
        """Undoes `spread` on attention's result: each query keeps only its own head's part."""
        rows = len(attended)
        filled = attended[..., : self.together * self.head_width]
        split = filled.reshape(
            rows, self.bundles, self.together, -1, self.together, self.head_width
        )
        picked = jnp.where(self._own_places(), split, 0).sum(4)
        return picked.reshape(rows, -1, *picked.shape[3:])[:, : self.kv_heads]

    def _own_places(self) -> Array:
        return jnp.eye(self.together, dtype=bool)[None, None, :, None, :, None]


def _padded(x: Array, axis: int, size: int) -> Array:
    padding = [(0, 0)] * x.ndim
    padding[axis] = (0, size - x.shape[axis])
    return jnp.pad(x, padding)
