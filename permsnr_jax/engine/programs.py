"""The compiled programs. Each copy of the weights owns one stretch of every array's first axis."""

import functools
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from permsnr_jax.engine import decode
from permsnr_jax.engine import forward as forward_pass
from permsnr_jax.engine.cache import Admissions, Cache
from permsnr_jax.engine.cache import admit as admit_prompts
from permsnr_jax.engine.decode import Rows
from permsnr_jax.engine.forward import Measured, Prefill
from permsnr_jax.engine.mesh import DATA_AXIS
from permsnr_jax.engine.shapes import Shapes
from permsnr_jax.engine.slots import empty_slots
from permsnr_jax.engine.tree import Tree
from permsnr_jax.models.decoder import MODEL_AXIS, Decoder
from permsnr_jax.models.placement import Split, partition_specs
from permsnr_jax.models.sampling import Sampling

Arrays = TypeVar("Arrays")

PER_COPY = P(DATA_AXIS)
_THIRD_IS_SPLIT = P(DATA_AXIS, None, MODEL_AXIS)
PREFILL_SPECS = Prefill(_THIRD_IS_SPLIT, PER_COPY)
CACHE_SPECS = Cache(_THIRD_IS_SPLIT, _THIRD_IS_SPLIT, PER_COPY, PER_COPY)


def distribute(per_copy: Sequence[Arrays], mesh: Mesh) -> Arrays:
    """Sends each copy of the weights its own host arrays."""
    joined = jax.tree.map(lambda *arrays: np.concatenate(arrays), *per_copy)
    return jax.device_put(joined, NamedSharding(mesh, PER_COPY))


def _on_each_device(function: Any, mesh: Mesh, in_specs: Any, out_specs: Any) -> Any:
    return jax.shard_map(
        function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
    )


@functools.partial(jax.jit, static_argnames=("mesh", "shapes"))
def forward(
    decoder: Decoder, tree: Tree, mesh: Mesh, shapes: Shapes
) -> tuple[Measured, Prefill | None]:
    body = functools.partial(forward_pass.forward, shapes=shapes)
    in_specs = (partition_specs(decoder, mesh), PER_COPY)
    out_specs = (PER_COPY, PREFILL_SPECS if shapes.slots else None)
    return _on_each_device(body, mesh, in_specs, out_specs)(decoder, tree)


@functools.partial(jax.jit, static_argnames=("split", "dtype", "penalised", "mesh", "shapes"))
def empty_cache(
    split: Split, dtype: np.dtype, penalised: bool, mesh: Mesh, shapes: Shapes
) -> Cache:
    arch, heads = split.arch, split.kv_heads // split.parts

    def body() -> Cache:
        return Cache(
            jnp.zeros((arch.layers, 2, heads, shapes.prefix, arch.head_width), dtype),
            empty_slots(arch.layers, heads, arch.head_width, dtype, shapes),
            jnp.zeros((shapes.slots, arch.width), jnp.float32),
            jnp.zeros((shapes.slots, arch.vocabulary), bool) if penalised else None,
        )

    return _on_each_device(body, mesh, (), CACHE_SPECS)()


@functools.partial(jax.jit, static_argnames=("mesh", "shapes"), donate_argnames="cache")
def admit(
    cache: Cache,
    prefill: Prefill,
    tree: Tree,
    moves: Admissions,
    prefix: Any,
    mesh: Mesh,
    shapes: Shapes,
) -> Cache:
    body = functools.partial(admit_prompts, shapes=shapes)
    in_specs = (CACHE_SPECS, PREFILL_SPECS, PER_COPY, PER_COPY, P())
    return _on_each_device(body, mesh, in_specs, CACHE_SPECS)(cache, prefill, tree, moves, prefix)


@functools.partial(jax.jit, static_argnames=("mesh", "shapes", "sampling"), donate_argnames="cache")
def advance(
    decoder: Decoder,
    cache: Cache,
    rows: Rows,
    prefix: Any,
    stop_tokens: Any,
    mesh: Mesh,
    shapes: Shapes,
    sampling: Sampling,
) -> tuple[Cache, jax.Array]:
    body = functools.partial(decode.advance, shapes=shapes, sampling=sampling)
    in_specs = (partition_specs(decoder, mesh), CACHE_SPECS, PER_COPY, P(), P())
    program = _on_each_device(body, mesh, in_specs, (CACHE_SPECS, PER_COPY))
    return program(decoder, cache, rows, prefix, stop_tokens)
