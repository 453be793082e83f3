"""The one decoder. Its methods run inside `shard_map`, on one device's part of the weights.

Activations have one column per token: [width, tokens]. Weights are then the left operand of every
product, as checkpoints store them, and the CPU backend does not repack them on each call.
A decoder that is `in_rows` suits a GPU: its activations are stored a token at a time, and the maps
that share an input are joined.
Attention is left to the engine, which knows where the keys and values are.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from permsnr_jax.models.architecture import Architecture
from permsnr_jax.models.experts import Experts, Grouping
from permsnr_jax.models.parts import (
    ACTIVATIONS,
    MODEL_AXIS,
    Columns,
    Fill,
    Linear,
    Norm,
    as_rows,
    capped,
    column,
    product,
    sum_parts,
)

LOGIT_GROUP = 128  # neighbouring tokens that sampling ranks by their best logit
NO_WINDOW = 1 << 30  # positions

# Cosines and sines. A third row scales the queries, where they grow with the position.
Rotations = Float[Array, "kinds rows half_head tokens"] | None


def _rows(table: nnx.Param, indices: Array) -> Array:
    return jnp.take(table[...], indices, axis=0, mode="clip").astype(jnp.float32)


class Edit(nnx.Module):
    """Moves a layer's output by `push @ (basis @ x - centre)`. Zeros leave a layer alone."""

    def __init__(self, basis: Any, centre: Any, push: Any) -> None:
        self.basis = nnx.Param(basis)  # [layers, rank, width]
        self.centre = nnx.Param(centre)  # [layers, rank]
        self.push = nnx.Param(push)  # [layers, width, rank]

    def __call__(self, x: Columns) -> Columns:
        component = product("rw,wt->rt", self.basis[...], x) - column(self.centre)
        return x + product("wr,rt->wt", self.push[...], component)


class Block(nnx.Module):
    """A transformer layer, in two halves: before attention and after it."""

    def __init__(self, fill: Fill, arch: Architecture, in_rows: bool = False) -> None:
        def norm(name: str, present: bool, over: str = "width") -> Norm | None:
            return Norm(fill, name, arch, over) if present else None

        def linear(name: str, present: bool, outputs: str, inputs: str, bias: bool) -> Any:
            return Linear(fill, name, outputs, inputs, bias, in_rows) if present else None

        self.arch = arch
        self.attention_norm = norm("attention_norm", arch.input_norms)
        joined = "query_key_value"
        self.query_key_value = linear(joined, in_rows, joined, "width", arch.qkv_bias)
        self.query = linear("query", not in_rows, "queries", "width", arch.qkv_bias)
        self.key = linear("key", not in_rows, "keys", "width", arch.qkv_bias)
        self.value = linear("value", not in_rows, "keys", "width", arch.qkv_bias)
        over = ("queries", "keys") if arch.qk_norm_spans_heads else ("head_width",) * 2
        self.query_norm = norm("query_norm", arch.qk_norm, over[0])
        self.key_norm = norm("key_norm", arch.qk_norm, over[1])
        self.sinks = nnx.Param(fill("sinks", ("heads",))) if arch.sinks else None
        self.output = Linear(fill, "output", "width", "queries", arch.output_bias, in_rows)
        self.attention_output_norm = norm("attention_output_norm", arch.output_norms)
        self.mlp_norm = norm("mlp_norm", arch.input_norms)
        self.experts = Experts(fill, arch) if arch.experts else None
        is_dense = not arch.experts
        has_gate = is_dense and arch.gated
        joins = has_gate and in_rows
        self.gate_up = linear("gate_up", joins, "gate_up", "width", arch.mlp_bias)
        self.gate = linear("gate", has_gate and not joins, "hidden", "width", arch.mlp_bias)
        self.up = linear("up", is_dense and not joins, "hidden", "width", arch.mlp_bias)
        self.down = linear("down", is_dense, "width", "hidden", arch.mlp_bias)
        self.mlp_output_norm = norm("mlp_output_norm", arch.output_norms)
        self.edit: Edit | None = nnx.data(None)
        # Keys often share a large offset, which no softmax sees but which bfloat16 would round.
        self.key_centre: nnx.Param | None = nnx.data(None)

    def project(
        self, x: Columns, rotation: Float[Array, "rows half_head tokens"] | None
    ) -> tuple[
        Float[Array, "kv_heads group head_width tokens"],
        Float[Array, "2 kv_heads head_width tokens"],
    ]:
        """Scaled queries, and keys stacked on values, in the weights' dtype."""
        x, scale = (x, None) if self.attention_norm is None else self.attention_norm.deferred(x)
        if self.query_key_value is None:
            queries, keys, values = (m(x, scale) for m in (self.query, self.key, self.value))
        else:
            joined = self.query_key_value(x, scale)
            heads = self.output.weight[...].shape[-1] // self.arch.head_width
            queries, keys, values = jnp.split(joined, [heads, (heads + len(joined)) // 2])
        if self.query_norm is not None and self.key_norm is not None:
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        if rotation is not None:
            queries, keys = _rotate(queries, rotation), _rotate(keys, rotation)
            if self.arch.query_growth:
                queries *= rotation[2, 0][None, None]
        if self.key_centre is not None:
            keys -= self.key_centre[...].reshape(*keys.shape[:2], 1)
        queries = queries.reshape(len(keys), -1, *keys.shape[1:]) * self.arch.attention_scale
        dtype = self.output.weight[...].dtype
        return queries.astype(dtype), jnp.stack([keys, values]).astype(dtype)

    def sink_scores(self, kv_heads: int) -> Float[Array, "kv_heads group"] | None:
        """A sink takes part in a head's softmax, like a key whose value is zero."""
        return None if self.sinks is None else column(self.sinks).reshape(kv_heads, -1)

    def finish(
        self, x: Columns, attended: Float[Array, "kv_heads group head tokens"], grouping: Grouping
    ) -> Columns:
        update = self.output(attended.reshape(-1, x.shape[-1]))
        update = self._as_added(update, self.attention_output_norm)
        fed = x if self.arch.parallel else x + update
        x = x + update if self.arch.parallel else fed
        # Without the barriers, a TPU would work these out again for each tile of the next product.
        normed = fed if self.mlp_norm is None else self.mlp_norm(fed)
        normed = lax.optimization_barrier(normed.astype(self.output.weight[...].dtype))
        if self.experts is None:
            update = self._mlp(normed)
        else:
            update = self.experts(normed, self.arch, grouping)
        x = x + self._as_added(update, self.mlp_output_norm)
        return x if self.edit is None else self.edit(x)

    def _mlp(self, normed: Columns) -> Columns:
        activation = ACTIVATIONS[self.arch.activation]
        if self.gate_up is not None:
            gate, up = jnp.split(self.gate_up(normed, rounded=True), 2)
            hidden = activation(gate) * up
        elif self.gate is not None:
            hidden = self.up(normed, rounded=True) * activation(self.gate(normed, rounded=True))
        else:
            hidden = activation(self.up(normed, rounded=True))
        return self.down(lax.optimization_barrier(hidden.astype(normed.dtype)))

    def _as_added(self, update: Columns, norm: Norm | None) -> Columns:
        update = update if norm is None else norm(update)
        return update if self.arch.residual_scale == 1 else update * self.arch.residual_scale


def _rotate(x: Float[Array, "heads head_width tokens"], rotation: Array) -> Array:
    cos, sin = rotation[0][None], rotation[1][None]
    half = cos.shape[1]
    cuts = [half, 2 * half] if 2 * half < x.shape[1] else [half]
    first, second, *rest = jnp.split(x, cuts, axis=1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, *rest], axis=1)


class Decoder(nnx.Module):
    """The residual stream is float32 whatever the weights' dtype."""

    def __init__(self, fill: Fill, arch: Architecture, in_rows: bool = False) -> None:
        def table(name: str, rows: str) -> nnx.Param:
            return nnx.Param(fill(name, (rows, "width")))

        self.arch = arch
        self.embedding = table("embedding", "vocabulary")
        self.head = None if arch.tied else table("head", "vocabulary")
        self.positions = None if arch.rotaries else table("positions", "context")
        # Layers are stacked on a leading axis, so that one loop body compiles for all of them.
        self.blocks = Block(
            lambda name, dims: fill(f"blocks.{name}", ("layers", *dims)), arch, in_rows
        )
        self.final_norm = Norm(fill, "final_norm", arch)
        self.frequencies: nnx.Param | None = nnx.data(None)  # in place of the architecture's

    @property
    def dtype(self) -> np.dtype:
        return self.embedding.get_value().dtype

    @property
    def stack_size(self) -> int:
        """How many of the model's layers `blocks` holds."""
        return self.blocks.output.weight.get_value().shape[0]

    @property
    def kv_heads(self) -> int:
        if not self.in_rows:
            return self.blocks.key.weight.get_value().shape[1] // self.arch.head_width
        joined = self.blocks.query_key_value.weight.get_value().shape[1]
        return (
            (joined - self.blocks.output.weight.get_value().shape[2]) // 2 // self.arch.head_width
        )

    @property
    def in_rows(self) -> bool:
        return self.blocks.output.in_rows

    def with_edit(self, edit: Edit | None) -> "Decoder":
        """A decoder that shares these weights."""
        edited = jax.tree.map(lambda parameter: parameter, self)
        edited.blocks.edit = edit
        return edited

    def with_centres(self, centres: Any) -> "Decoder":
        """A decoder that shares these weights. `centres` is [layers, keys], in float32."""
        centred = jax.tree.map(lambda parameter: parameter, self)
        centred.blocks.key_centre = nnx.Param(centres)
        return centred

    def for_programs(self, place: Callable[[np.ndarray], Any]) -> "Decoder":
        """Shares these weights, in a form that lets models of one shape share compiled programs."""
        shared = jax.tree.map(lambda parameter: parameter, self)
        if self.arch.rotaries and self.frequencies is None:
            shared.frequencies = nnx.Param(place(self.arch.frequencies()))
            shared.arch = shared.blocks.arch = self.arch.as_compiled()
        return shared

    def embed(self, tokens: Int[Array, "tokens"], positions: Int[Array, "tokens"]) -> Columns:
        table = self.embedding[...]
        rows = tokens - lax.axis_index(MODEL_AXIS) * len(table)
        is_here = (rows >= 0) & (rows < len(table))
        x = sum_parts(jnp.where(is_here[:, None], _rows(self.embedding, rows), 0))
        # transformers rounds Gemma's scale to the weights' dtype.
        x = x * float(np.asarray(self.arch.embedding_scale).astype(self.dtype))
        if self.positions is not None:
            x = x + _rows(self.positions, positions)
        return x.T

    def block(self, index: Int[Array, ""]) -> Block:
        """`index` counts within the stack; a `layer`, below, counts within the model."""

        def by_head(x: Array) -> Array:
            return x.reshape(len(x), -1, self.arch.head_width, *x.shape[2:])

        # Reshaping the whole stack is free. A TPU would copy a layer, or a result, to reshape it.
        stack = jax.tree.map(lambda x: x, self.blocks)
        stack.query_key_value, stack.query, stack.key, stack.value = jax.tree.map(
            by_head, (stack.query_key_value, stack.query, stack.key, stack.value)
        )
        if self.arch.qk_norm_spans_heads:
            norms = (stack.query_norm, stack.key_norm)
            stack.query_norm, stack.key_norm = jax.tree.map(by_head, norms)
        block = jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, index, 0, False), stack)
        if stack.experts is not None:
            block.experts.in_stack = stack.experts.all, index
        return block

    def window(self, layer: Int[Array, ""]) -> Int[Array, ""]:
        """How many positions a token sees in this layer, itself included."""
        return jnp.array([window or NO_WINDOW for window in self.arch.windows])[layer]

    def rotations(self, positions: Int[Array, "tokens"]) -> Rotations:
        """Cosines and sines, once for all layers that share them."""
        if not (kinds := self.arch.rotary_kinds):
            return None
        frequencies = self.arch.frequencies() if self.frequencies is None else self.frequencies[...]
        # Elementwise: as a matrix product, a TPU would round the positions to bfloat16.
        angles = frequencies[:, :, None] * positions.astype(jnp.float32)[None, None]
        table = jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=1)
        if any(kind.gain != 1 for kind in kinds):
            table *= np.array([kind.gain for kind in kinds], np.float32)[:, None, None, None]
        if self.arch.query_growth:
            rate, stretch = self.arch.query_growth
            scales = 1 + rate * jnp.log1p(positions // stretch)
            table = jnp.concatenate([table, jnp.broadcast_to(scales, table[:, :1].shape)], 1)
        return table

    def rotation(self, rotations: Rotations, layer: Int[Array, ""]) -> Array | None:
        if rotations is None:
            return None
        kinds = [self.arch.rotary_kinds.index(rotary) for rotary in self.arch.rotaries]
        return rotations[jnp.array(kinds)[layer]]

    def logits(self, normed: Columns) -> Float[Array, "vocabulary tokens"]:
        table = (self.embedding if self.head is None else self.head)[...]
        if len(table) % LOGIT_GROUP == 0:  # a TPU then finds each group's maximum as it multiplies
            table = table.reshape(-1, LOGIT_GROUP, len(normed))
        logits = product("...i,it->...t", table, normed.astype(table.dtype))
        logits = as_rows(logits) if self.in_rows else logits
        if self.arch.logit_scale != 1:
            logits *= self.arch.logit_scale
        logits = capped(logits, self.arch.logit_cap).reshape(-1, normed.shape[1])
        if lax.axis_size(MODEL_AXIS) > 1:
            logits = lax.all_gather(logits, MODEL_AXIS, tiled=True)
        return logits[: self.arch.vocabulary]
