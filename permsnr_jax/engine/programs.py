"""The compiled programs. Each copy of the weights owns one stretch of every array's first axis."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from permsnr_jax.engine import decode, pages, prefill
from permsnr_jax.engine.mesh import DATA_AXIS
from permsnr_jax.engine.pages import Pool
from permsnr_jax.engine.shapes import Shapes
from permsnr_jax.models.decoder import Decoder
from permsnr_jax.models.experts import Grouping
from permsnr_jax.models.parts import MODEL_AXIS
from permsnr_jax.models.placement import partition_specs

Arrays = TypeVar("Arrays")

PER_COPY = P(DATA_AXIS)
POOL = P(DATA_AXIS, None, MODEL_AXIS)  # its key-value heads are split
_OPTIONS = {
    # On a GPU that the pool nearly fills, rematerialization would run each product up to three
    # times to save a few megabytes. dot-merger would copy a layer's weights to join them.
    "xla_disable_hlo_passes": "rematerialization,dot-merger",
    # Tuning takes many times as long as compiling, and cuBLAS's own choices are as fast.
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
    # cuBLAS then reads a layer's weights where they lie. Earlier, that does not compile.
    "xla_gpu_enable_dynamic_slice_fusion": jax.__version_info__ >= (0, 11, 2),
}


def distribute(per_copy: Sequence[Arrays], mesh: Mesh, spec: P = PER_COPY) -> Arrays:
    """Sends each copy of the weights its own host arrays."""
    joined = jax.tree.map(lambda *arrays: np.concatenate(arrays), *per_copy)
    return jax.device_put(joined, NamedSharding(mesh, spec))


def _program(body: Callable[..., Any], outputs: Any, donated: tuple[int, ...] = ()) -> Any:
    """Runs `body` on each device. Arrays go by position; `mesh` and all else go by keyword."""

    def program(*arrays: Any, mesh: Mesh, **static: Any) -> Any:
        def spec(argument: Any) -> Any:
            if isinstance(argument, Decoder):
                return partition_specs(argument, mesh)
            return POOL if isinstance(argument, Pool) else PER_COPY

        return jax.shard_map(
            functools.partial(body, **static),
            mesh=mesh,
            in_specs=tuple(map(spec, arrays)),
            out_specs=outputs,
            check_vma=False,
        )(*arrays)

    program.__name__ = f"{body.__module__.rpartition('.')[2]}_{body.__name__.lstrip('_')}"
    return jax.jit(
        program,
        static_argnames=("mesh", "shapes", "sampling", "count", "grouping"),
        donate_argnums=donated,
        compiler_options=_OPTIONS,
    )


def _empty_pool(decoder: Decoder, shapes: Shapes) -> Pool:
    head_width = decoder.arch.head_width
    return pages.empty(decoder.stack_size, decoder.kv_heads, head_width, decoder.dtype, shapes)


def _last_experts(decoder: Decoder, x: jax.Array, grouping: Grouping) -> jax.Array:
    experts = decoder.block(jnp.int32(decoder.stack_size - 1)).experts
    assert experts is not None
    return experts(x.T, decoder.arch, grouping).T


start_pass = _program(prefill.start, PER_COPY)
pass_layers = _program(prefill.run_layers, (PER_COPY, POOL), donated=(2, 3))
end_pass = _program(prefill.finish, PER_COPY)
score_tile = _program(prefill.score, PER_COPY, donated=(3,))

empty_pool = _program(_empty_pool, POOL)
resize_pool = _program(pages.resize, POOL)
take_pages = _program(pages.take, POOL)
put_pages = _program(pages.put, POOL, donated=(0,))

start_round = _program(decode.start, PER_COPY)
run_steps = _program(decode.run_steps, (PER_COPY, POOL), donated=(2, 3))
step_layers = _program(decode.run_layers, (PER_COPY, POOL), donated=(2, 3))
end_step = _program(decode.end_step, PER_COPY, donated=(2,))

last_experts = _program(_last_experts, PER_COPY)  # for checks
