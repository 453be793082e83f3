"""A mixture of experts in place of a layer's MLP. No token is ever dropped.

A *pair* is a token and one of the experts that the router sends it to. Here a token is a row.
"""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from permsnr_jax.models import expert_kernel
from permsnr_jax.models.architecture import Architecture
from permsnr_jax.models.parts import ACTIVATIONS, Columns, Fill, Linear, product, sum_parts

_ROWS = 16, 32  # that a CPU multiplies at once, where experts have few pairs or many


class Grouping(enum.Enum):
    """How the pairs meet their experts' weights."""

    IN_TURN = "one expert after another, in loops that end with its pairs: for a CPU"
    IN_BLOCKS = "blocks of one expert's pairs, in one product with copies of their weights"
    NONE = "every token through every expert: for so few that reading the weights takes longer"
    BY_KERNEL = "blocks of one expert's pairs, times its weights where they lie: for Hopper"
    INTERPRETED = "the same in Pallas's interpreter"


class Blocks(NamedTuple):
    """Pairs sorted by their experts, with each expert's padded to whole blocks."""

    tokens: Int[Array, "blocks size"]
    owners: Int[Array, "blocks"]  # each one's expert
    used: Int[Array, "1"]
    places: Int[Array, "tokens active"]  # of each pair, among all the blocks' rows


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
        self.in_stack: Any = nnx.data(None)  # the experts of all layers, and this layer's index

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
            if grouping is Grouping.IN_TURN:
                outputs = self._in_turn(rows, chosen, arch)
            elif grouping is Grouping.IN_BLOCKS:
                outputs = self._in_blocks(rows, chosen, arch)
            else:
                outputs = self._by_kernel(rows, chosen, arch, grouping is Grouping.INTERPRETED)
                outputs, shares = lax.optimization_barrier((outputs, shares))
            y = (outputs * shares[..., None]).sum(1)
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
        blocks = _in_blocks(chosen, arch, block_size(len(rows), arch, Grouping.IN_BLOCKS))
        outputs = self.all.picked(blocks.owners)(rows[blocks.tokens], arch)
        return outputs.reshape(-1, arch.width)[blocks.places]

    def _by_kernel(self, rows: Array, chosen: Array, arch: Architecture, interpret: bool) -> Array:
        stack, layer = self.in_stack
        blocks = _in_blocks(chosen, arch, block_size(len(rows), arch, Grouping.BY_KERNEL))
        # Or XLA would work each index out again for every number that it gathers.
        blocks = lax.optimization_barrier(blocks)
        owners = layer * arch.experts + blocks.owners

        def times(linear: Linear, x: Array) -> Array:
            weights = linear.weight[...].reshape(-1, *linear.weight[...].shape[2:])
            return expert_kernel.multiply(x, weights, owners, blocks.used, interpret)

        def with_bias(linear: Linear, x: Array) -> Array:
            y = times(linear, x).astype(jnp.float32)
            return y if linear.bias is None else y + linear.bias[...][layer, blocks.owners, None]

        spread = rows[blocks.tokens]
        hidden = _gated(with_bias(stack.gate, spread), with_bias(stack.up, spread), arch)
        return times(stack.down, hidden.astype(rows.dtype)).reshape(-1, arch.width)[blocks.places]


def _in_blocks(chosen: Array, arch: Architecture, size: int) -> Blocks:
    room = most_blocks(len(chosen), arch, size)
    counts, order, ranks = _sorted_pairs(chosen, arch.experts)
    blocks = (counts + size - 1) // size
    ends = jnp.cumsum(blocks)
    padding = (ends - blocks) * size - (jnp.cumsum(counts) - counts)
    owners = (jnp.arange(room)[:, None] >= ends[None, :-1]).sum(1)
    pairs = jnp.arange(room * size).reshape(room, size) - padding[owners][:, None]
    tokens = order[jnp.minimum(pairs, chosen.size - 1)] // arch.active_experts
    return Blocks(tokens, owners, ends[-1:], ranks + padding[chosen])


def _gated(gate: Array, up: Array, arch: Architecture) -> Array:
    if not arch.clamped_gate:
        return ACTIVATIONS[arch.activation](gate) * up
    sharpness, limit = arch.clamped_gate
    gate = jnp.minimum(gate, limit)
    return gate * jax.nn.sigmoid(sharpness * gate) * (jnp.clip(up, -limit, limit) + 1)


def _on_rows(linear: Linear, rows: Array) -> Array:
    y = product("...ti,...oi->...to", rows, linear.weight[...])
    return y if linear.bias is None else y + linear.bias[...][..., None, :]


def block_size(tokens: int, arch: Architecture, grouping: Grouping) -> int:
    """The pairs in a block. XLA's blocks hold at most half as many pairs again as there are."""
    pairs = tokens * arch.active_experts
    if grouping is Grouping.IN_BLOCKS:
        return max(pairs // (2 * arch.experts), 1)
    return expert_kernel.block_size(pairs, arch.experts)


def most_blocks(tokens: int, arch: Architecture, size: int) -> int:
    """There is room for every expert's last block to be nearly empty, so nothing loops."""
    return (tokens * arch.active_experts + arch.experts * (size - 1)) // size


def _sorted_pairs(chosen: Array, experts: int) -> tuple[Array, Array, Array]:
    """Each expert's count of pairs, the pairs sorted by their experts, and each pair's rank."""
    order = jnp.argsort(chosen.ravel())
    ranks = jnp.zeros_like(order).at[order].set(jnp.arange(chosen.size), unique_indices=True)
    counts = (chosen.reshape(-1, 1) == jnp.arange(experts)[None]).sum(0)  # no scatter: it is slow
    return counts, order, ranks.reshape(chosen.shape)
