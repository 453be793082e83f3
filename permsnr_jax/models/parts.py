"""What a layer is made of: products, linear maps and norms, on one device's part of the weights."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint
from jaxtyping import Array, Float

from permsnr_jax.models.architecture import Architecture

MODEL_AXIS = "model"
# Maps that one product can stand for, by the dimension that their outputs make together.
JOINED = {"query_key_value": ("query", "key", "value"), "gate_up": ("gate", "up")}
SPLIT_DIMENSIONS = ("queries", "keys", "heads", "hidden", "vocabulary", *JOINED)  # over that axis

# Supplies a parameter, given its name and the names of its dimensions.
Fill = Callable[[str, tuple[str, ...]], Any]
Columns = Float[Array, "features tokens"]

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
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


def sum_parts(partial: Array) -> Array:
    return lax.psum(partial, MODEL_AXIS) if lax.axis_size(MODEL_AXIS) > 1 else partial


def column(vector: nnx.Param) -> Array:
    return vector[...].astype(jnp.float32)[..., None]


def as_rows(x: Array) -> Array:
    """The same array, stored so that each token's numbers lie together."""
    return with_layout_constraint(x, Layout((x.ndim - 1, *range(x.ndim - 1))))


class Linear(nnx.Module):
    def __init__(
        self, fill: Fill, name: str, outputs: str, inputs: str, bias: bool, in_rows: bool = False
    ) -> None:
        self.in_rows = in_rows
        self.weight = nnx.Param(fill(f"{name}.weight", (outputs, inputs)))
        self.bias = nnx.Param(fill(f"{name}.bias", (outputs,))) if bias else None
        self.inputs_are_split = inputs in SPLIT_DIMENSIONS

    def __call__(
        self, x: Columns, scale: Float[Array, "tokens"] | None = None, rounded: bool = False
    ) -> Float[Array, "*outputs tokens"]:
        """A result `rounded` to the weights' dtype is half as much to write and read back."""
        weight = self.weight[...]
        x = as_rows(x.astype(weight.dtype)) if self.in_rows else x.astype(weight.dtype)

        def multiply(result: Any = jnp.float32) -> Array:
            y = product("...i,it->...t", weight, x, result)
            return as_rows(y) if self.in_rows else y

        if rounded and weight.dtype != jnp.float32:
            y = lax.platform_dependent(  # asked for bfloat16, a CPU would widen the weights
                cpu=lambda: multiply().astype(weight.dtype), default=lambda: multiply(weight.dtype)
            ).astype(jnp.float32)
        else:
            y = multiply()
        if scale is not None:
            y = y * jnp.broadcast_to(scale, y.shape)
        if self.inputs_are_split:
            y = sum_parts(y)
        if self.bias is None:
            return y
        if self.in_rows and scale is None:  # cuBLAS adds a bias only to a copy of the weights
            y = lax.optimization_barrier(y)
        return y + column(self.bias)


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
            square = sum_parts(jnp.square(x).sum((0, 1), keepdims=True)) / features
        else:
            square = jnp.square(x).mean(-2, keepdims=True)
        x = x * lax.rsqrt(square + self.epsilon)
        x = x * jnp.broadcast_to(self.gain_offset + column(self.gain), x.shape)
        return x if self.bias is None else x + column(self.bias)

    def deferred(self, x: Columns) -> tuple[Columns, Float[Array, "tokens"] | None]:
        """Leaves each token's scale to the product that follows, which saves a pass over `x`."""
        if self.bias is not None:
            return self(x), None
        scale = lax.rsqrt(jnp.square(x).mean(0) + self.epsilon)
        return x * (self.gain_offset + column(self.gain)), scale
