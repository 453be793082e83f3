"""The one decoder. Its methods run inside `shard_map`, on one device's part of the weights.

Activations have one column per token: [width, tokens]. Weights are then the left operand of every
product, as checkpoints store them, and the CPU backend does not repack them on each call.
Attention is left to the engine, which knows where the keys and values are.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from permsnr_jax.models.architecture import Architecture

MODEL_AXIS = "model"
SPLIT_DIMENSIONS = ("queries", "keys", "hidden", "vocabulary")  # over that axis
LOGIT_GROUP = 128  # neighbouring tokens that sampling ranks by their best logit
NO_WINDOW = 1 << 30  # positions

# Supplies a parameter, given its name and the names of its dimensions.
Fill = Callable[[str, tuple[str, ...]], Any]
Columns = Float[Array, "features tokens"]
Rotations = Float[Array, "kinds 2 half_head tokens"] | None

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
}


def product(subscripts: str, left: Array, right: Array, result: Any = jnp.float32) -> Array:
    """An einsum accumulated in float32. float32 operands stay float32 on GPU and TPU too."""
    precision = lax.Precision.HIGHEST if left.dtype == jnp.float32 else lax.Precision.DEFAULT
    return jnp.einsum(subscripts, left, right, precision=precision, preferred_element_type=result)


def capped(x: Array, cap: float) -> Array:
    return cap * jnp.tanh(x / cap) if cap else x


def _sum_parts(partial: Array) -> Array:
    return lax.psum(partial, MODEL_AXIS) if lax.axis_size(MODEL_AXIS) > 1 else partial


def _rows(table: nnx.Param, indices: Array) -> Array:
    return jnp.take(table[...], indices, axis=0, mode="clip").astype(jnp.float32)


def _column(vector: nnx.Param) -> Array:
    return vector[...].astype(jnp.float32)[..., None]


class Linear(nnx.Module):
    def __init__(self, fill: Fill, name: str, outputs: str, inputs: str, bias: bool) -> None:
        self.weight = nnx.Param(fill(f"{name}.weight", (outputs, inputs)))
        self.bias = nnx.Param(fill(f"{name}.bias", (outputs,))) if bias else None
        self.inputs_are_split = inputs in SPLIT_DIMENSIONS

    def __call__(
        self, x: Columns, scale: Float[Array, "tokens"] | None = None, rounded: bool = False
    ) -> Float[Array, "*outputs tokens"]:
        """A result `rounded` to the weights' dtype is half as much to write and read back."""
        weight = self.weight[...]
        multiply = functools.partial(product, "...i,it->...t", weight, x.astype(weight.dtype))
        if rounded and weight.dtype != jnp.float32:
            y = lax.platform_dependent(  # asked for bfloat16, a CPU would widen the weights
                cpu=lambda: multiply().astype(weight.dtype), default=lambda: multiply(weight.dtype)
            ).astype(jnp.float32)
        else:
            y = multiply()
        if scale is not None:
            y = y * jnp.broadcast_to(scale, y.shape)
        if self.inputs_are_split:
            y = _sum_parts(y)
        return y if self.bias is None else y + _column(self.bias)


class Norm(nnx.Module):
    def __init__(self, fill: Fill, name: str, arch: Architecture, over: str = "width") -> None:
        self.gain = nnx.Param(fill(f"{name}.weight", (over,)))
        self.bias = nnx.Param(fill(f"{name}.bias", (over,))) if arch.centred_norm else None
        self.epsilon = arch.norm_epsilon
        self.gain_offset = arch.gain_offset
        self.spans_heads = over in SPLIT_DIMENSIONS
        # Query heads may be padded with zeros, which must not count. Key heads are copied evenly.
        self.features = arch.heads * arch.head_width if over == "queries" else 0

    def __call__(self, x: Float[Array, "*heads features tokens"]) -> Array:
        if self.bias is not None:
            x = x - x.mean(-2, keepdims=True)
        if self.spans_heads:
            features = self.features or x[..., 0].size * lax.axis_size(MODEL_AXIS)
            square = _sum_parts(jnp.square(x).sum((0, 1), keepdims=True)) / features
        else:
            square = jnp.square(x).mean(-2, keepdims=True)
        x = x * lax.rsqrt(square + self.epsilon)
        x = x * jnp.broadcast_to(self.gain_offset + _column(self.gain), x.shape)
        return x if self.bias is None else x + _column(self.bias)

    def deferred(self, x: Columns) -> tuple[Columns, Float[Array, "tokens"] | None]:
        """Leaves each token's scale to the product that follows, which saves a pass over `x`."""
        if self.bias is not None:
            return self(x), None
        scale = lax.rsqrt(jnp.square(x).mean(0) + self.epsilon)
        return x * (self.gain_offset + _column(self.gain)), scale


class Edit(nnx.Module):
    """Moves a layer's output by `push @ (basis @ x - centre)`. Zeros leave a layer alone."""

    def __init__(self, basis: Any, centre: Any, push: Any) -> None:
        self.basis = nnx.Param(basis)  # [layers, rank, width]
        self.centre = nnx.Param(centre)  # [layers, rank]
        self.push = nnx.Param(push)  # [layers, width, rank]

    def __call__(self, x: Columns) -> Columns:
        component = product("rw,wt->rt", self.basis[...], x) - _column(self.centre)
        return x + product("wr,rt->wt", self.push[...], component)


class Block(nnx.Module):
    """A transformer layer, in two halves: before attention and after it."""

    def __init__(self, fill: Fill, arch: Architecture) -> None:
        def norm(name: str, present: bool, over: str = "width") -> Norm | None:
            return Norm(fill, name, arch, over) if present else None

        self.arch = arch
        self.attention_norm = norm("attention_norm", arch.input_norms)
        self.query = Linear(fill, "query", "queries", "width", arch.qkv_bias)
        self.key = Linear(fill, "key", "keys", "width", arch.qkv_bias)
        self.value = Linear(fill, "value", "keys", "width", arch.qkv_bias)
        over = ("queries", "keys") if arch.qk_norm_spans_heads else ("head_width",) * 2
        self.query_norm = norm("query_norm", arch.qk_norm, over[0])
        self.key_norm = norm("key_norm", arch.qk_norm, over[1])
        self.output = Linear(fill, "output", "width", "queries", arch.output_bias)
        self.attention_output_norm = norm("attention_output_norm", arch.output_norms)
        self.mlp_norm = norm("mlp_norm", arch.input_norms)
        self.gate = Linear(fill, "gate", "hidden", "width", arch.mlp_bias) if arch.gated else None
        self.up = Linear(fill, "up", "hidden", "width", arch.mlp_bias)
        self.down = Linear(fill, "down", "width", "hidden", arch.mlp_bias)
        self.mlp_output_norm = norm("mlp_output_norm", arch.output_norms)
        self.edit: Edit | None = nnx.data(None)

    def project(
        self, x: Columns, rotation: Float[Array, "2 half_head tokens"] | None
    ) -> tuple[
        Float[Array, "kv_heads group head_width tokens"],
        Float[Array, "2 kv_heads head_width tokens"],
    ]:
        """Scaled queries, and keys stacked on values, in the weights' dtype."""
        x, scale = (x, None) if self.attention_norm is None else self.attention_norm.deferred(x)
        queries, keys, values = (linear(x, scale) for linear in (self.query, self.key, self.value))
        if self.query_norm is not None and self.key_norm is not None:
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        if rotation is not None:
            queries, keys = _rotate(queries, rotation), _rotate(keys, rotation)
        queries = queries.reshape(len(keys), -1, *keys.shape[1:]) * self.arch.attention_scale
        dtype = self.key.weight[...].dtype
        return queries.astype(dtype), jnp.stack([keys, values]).astype(dtype)

    def finish(self, x: Columns, attended: Float[Array, "kv_heads group head tokens"]) -> Columns:
        update = self.output(attended.reshape(-1, x.shape[-1]))
        if self.attention_output_norm is not None:
            update = self.attention_output_norm(update)
        fed = x if self.arch.parallel else x + update
        x = x + update if self.arch.parallel else fed
        activation, dtype = _ACTIVATIONS[self.arch.activation], self.up.weight[...].dtype
        # Without the barriers, a TPU would work these out again for each tile of the next product.
        normed = fed if self.mlp_norm is None else self.mlp_norm(fed)
        normed = lax.optimization_barrier(normed.astype(dtype))
        hidden = self.up(normed, rounded=True)
        if self.gate is None:
            hidden = activation(hidden)
        else:
            hidden = activation(self.gate(normed, rounded=True)) * hidden
        hidden = lax.optimization_barrier(hidden.astype(dtype))
        update = self.down(hidden)
        x = x + (update if self.mlp_output_norm is None else self.mlp_output_norm(update))
        return x if self.edit is None else self.edit(x)


def _rotate(x: Float[Array, "heads head_width tokens"], rotation: Array) -> Array:
    cos, sin = rotation[0][None], rotation[1][None]
    half = cos.shape[1]
    cuts = [half, 2 * half] if 2 * half < x.shape[1] else [half]
    first, second, *rest = jnp.split(x, cuts, axis=1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, *rest], axis=1)


class Decoder(nnx.Module):
    """The residual stream is float32 whatever the weights' dtype."""

    def __init__(self, fill: Fill, arch: Architecture) -> None:
        def table(name: str, rows: str) -> nnx.Param:
            return nnx.Param(fill(name, (rows, "width")))

        self.arch = arch
        self.embedding = table("embedding", "vocabulary")
        self.head = None if arch.tied else table("head", "vocabulary")
        self.positions = None if arch.rotaries else table("positions", "context")
        # Layers are stacked on a leading axis, so that one loop body compiles for all of them.
        self.blocks = Block(lambda name, dims: fill(f"blocks.{name}", ("layers", *dims)), arch)
        self.final_norm = Norm(fill, "final_norm", arch)
        self.frequencies: nnx.Param | None = nnx.data(None)  # in place of the architecture's

    @property
    def dtype(self) -> np.dtype:
        return self.embedding.get_value().dtype

    @property
    def stack_size(self) -> int:
        """How many of the model's layers `blocks` holds."""
        return self.blocks.key.weight.get_value().shape[0]

    @property
    def kv_heads(self) -> int:
        return self.blocks.key.weight.get_value().shape[1] // self.arch.head_width

    def with_edit(self, edit: Edit | None) -> "Decoder":
        """A decoder that shares these weights."""
        edited = jax.tree.map(lambda parameter: parameter, self)
        edited.blocks.edit = edit
        return edited

    def for_programs(self, place: Callable[[np.ndarray], Any]) -> "Decoder":
        """With these weights, and the same static part as every other model of its shape."""
        shared = jax.tree.map(lambda parameter: parameter, self)
        if self.arch.rotaries and self.frequencies is None:
            shared.frequencies = nnx.Param(place(self.arch.frequencies()))
            shared.arch = shared.blocks.arch = self.arch.as_compiled()
        return shared

    def embed(self, tokens: Int[Array, "tokens"], positions: Int[Array, "tokens"]) -> Columns:
        table = self.embedding[...]
        rows = tokens - lax.axis_index(MODEL_AXIS) * len(table)
        is_here = (rows >= 0) & (rows < len(table))
        x = _sum_parts(jnp.where(is_here[:, None], _rows(self.embedding, rows), 0))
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
        stack.query, stack.key, stack.value = jax.tree.map(
            by_head, (stack.query, stack.key, stack.value)
        )
        if self.arch.qk_norm_spans_heads:
            norms = (stack.query_norm, stack.key_norm)
            stack.query_norm, stack.key_norm = jax.tree.map(by_head, norms)
        return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, index, 0, False), stack)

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
        logits = capped(logits, self.arch.logit_cap).reshape(-1, normed.shape[1])
        if lax.axis_size(MODEL_AXIS) > 1:
            logits = lax.all_gather(logits, MODEL_AXIS, tiled=True)
        return logits[: self.arch.vocabulary]
