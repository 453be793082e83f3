"""A mixture of experts in place of a layer's MLP. No token is ever dropped.

A *pair* is a token and one of the experts that the router sends it to. Here a token is a row.
"""

import enum

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from permsnr_jax.models.architecture import Architecture
from permsnr_jax.models.parts import ACTIVATIONS, Columns, Fill, Linear, product, sum_parts

_ROWS = 16, 32  # that a CPU multiplies at once, where experts have few pairs or many


class Grouping(enum.Enum):
    """How the pairs meet their experts' weights."""

    IN_TURN = "one expert after another, in loops that end with its pairs: for a CPU"
    IN_BLOCKS = "blocks of one expert's pairs, in one product with copies of their weights"
    NONE = "every token through every expert: for so few that reading the weights takes longer"


class Expert(nnx.Module):
    """Its parameters have a leading axis of experts, until one of them is picked."""

    def __init__(self, fill: Fill, arch: Architecture) -> None:
        def of_experts(name: str, dimensions: tuple[str, ...]) -> object:
            return fill(name, ("experts", *dimensions))

        self.gate = Linear(of_experts, "gate", "hidden", "width", arch.mlp_bias)
        self.up = Linear(of_experts, "up", "hidden", "width", arch.mlp_bias)
        self.down = Linear(of_experts, "down", "width", "hidden", arch.mlp_bias)

    def picked(self, index: Array) -> "Expert":
        return jax.tree.map(lambda x: x.at[index].get(mode="promise_in_bounds"), self)

    def __call__(self, rows: Array, arch: Architecture) -> Float[Array, "*experts rows width"]:
        """This device's part of the output, without its bias."""
        hidden = _gated(_on_rows(self.gate, rows), _on_rows(self.up, rows), arch)
        return product("...ti,...oi->...to", hidden.astype(rows.dtype), self.down.weight[...])

    def by_columns(self, rows: Array, arch: Architecture) -> Float[Array, "rows width"]:
        """The same for one expert. A CPU does not repack weights that are on the left."""
        columns = lax.optimization_barrier(rows.T)
        hidden = _gated(self.gate(columns), self.up(columns), arch).astype(rows.dtype)
        return lax.optimization_barrier(product("oi,it->ot", self.down.weight[...], hidden)).T


class Experts(nnx.Module):
    def __init__(self, fill: Fill, arch: Architecture) -> None:
        self.router = Linear(fill, "router", "experts", "width", arch.mlp_bias)
        self.all = Expert(fill, arch)

    def __call__(self, x: Columns, arch: Architecture, grouping: Grouping) -> Columns:
        """`x` is in the weights' dtype."""
        rows = lax.optimization_barrier(x.T)
        chosen, shares = self._route(rows, arch)
        is_chosen = chosen[..., None] == jnp.arange(arch.experts)[None, None]
        by_expert = jnp.where(is_chosen, shares[..., None], 0).sum(1).T[..., None]
        if grouping is Grouping.NONE:
            outputs = self.all(rows, arch)
            y = jnp.where(by_expert > 0, outputs * by_expert, 0).sum(0)
        else:
            run = self._in_turn if grouping is Grouping.IN_TURN else self._in_blocks
            y = (run(rows, chosen, arch) * shares[..., None]).sum(1)
        y = sum_parts(y)
        if self.all.down.bias is not None:
            y += product("et,ew->tw", by_expert[..., 0], self.all.down.bias[...].astype(y.dtype))
        return y.T

    def _route(
        self, rows: Array, arch: Architecture
    ) -> tuple[Int[Array, "tokens active"], Float[Array, "tokens active"]]:
        logits = _on_rows(self.router, rows)
        best, chosen = lax.top_k(logits, arch.active_experts)
        total = jax.nn.logsumexp(best if arch.shares_sum_to_one else logits, -1, keepdims=True)
        return chosen, jnp.exp(best - total)

    def _in_turn(self, rows: Array, chosen: Array, arch: Architecture) -> Array:
        counts, order, ranks = _sorted_pairs(chosen, arch.experts)
        size = _ROWS[chosen.size > _ROWS[1] * arch.experts]
        tokens = jnp.pad(order // arch.active_experts, (0, size))
        starts, wanted = jnp.cumsum(counts) - counts, jnp.flatnonzero(counts, size=arch.experts)

        def run_expert(turn: Array, outputs: Array) -> Array:
            index = wanted[turn]
            expert = self.all.picked(index)

            # The last block runs into the next expert's pairs, which that one writes again.
            def run_block(block: Array, outputs: Array) -> Array:
                start = starts[index] + block * size
                found = expert.by_columns(rows[lax.dynamic_slice_in_dim(tokens, start, size)], arch)
                return lax.dynamic_update_slice_in_dim(outputs, found, start, 0)

            return lax.fori_loop(0, (counts[index] + size - 1) // size, run_block, outputs)

        outputs = lax.empty((len(tokens), arch.width), jnp.float32)
        return lax.fori_loop(0, (counts > 0).sum(), run_expert, outputs)[ranks]

    def _in_blocks(self, rows: Array, chosen: Array, arch: Architecture) -> Array:
        """There is room for every expert's last block to be nearly empty, so nothing loops."""
        size, room = blocks_for(len(rows), arch)
        counts, order, ranks = _sorted_pairs(chosen, arch.experts)
        blocks = (counts + size - 1) // size
        padding = (jnp.cumsum(blocks) - blocks) * size - (jnp.cumsum(counts) - counts)
        owners = (jnp.arange(room)[:, None] >= jnp.cumsum(blocks)[None, :-1]).sum(1)
        pairs = jnp.arange(room * size).reshape(room, size) - padding[owners][:, None]
        tokens = order[jnp.minimum(pairs, chosen.size - 1)] // arch.active_experts
        outputs = self.all.picked(owners)(rows[tokens], arch)
        return outputs.reshape(-1, arch.width)[ranks + padding[chosen]]


def _gated(gate: Array, up: Array, arch: Architecture) -> Array:
    if not arch.clamped_gate:
        return ACTIVATIONS[arch.activation](gate) * up
    sharpness, limit = arch.clamped_gate
    gate = jnp.minimum(gate, limit)
    return gate * jax.nn.sigmoid(sharpness * gate) * (jnp.clip(up, -limit, limit) + 1)


def _on_rows(linear: Linear, rows: Array) -> Array:
    y = product("...ti,...oi->...to", rows, linear.weight[...])
    return y if linear.bias is None else y + linear.bias[...][..., None, :]


def blocks_for(tokens: int, arch: Architecture) -> tuple[int, int]:
    """The pairs in a block, and the most blocks. Together they hold half as many pairs again."""
    pairs = tokens * arch.active_experts
    size = max(pairs // (2 * arch.experts), 1)
    return size, (pairs + arch.experts * (size - 1)) // size


def _sorted_pairs(chosen: Array, experts: int) -> tuple[Array, Array, Array]:
    """Each expert's count of pairs, the pairs sorted by their experts, and each pair's rank."""
    order = jnp.argsort(chosen.ravel())
    ranks = jnp.zeros_like(order).at[order].set(jnp.arange(chosen.size), unique_indices=True)
    return jnp.bincount(chosen.ravel(), length=experts), order, ranks.reshape(chosen.shape)
