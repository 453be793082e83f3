"""One query a row against the row's own pages: a kernel for Hopper GPUs, in Pallas Mosaic GPU.

One thread block serves one row and key-value head.
Compiling it for another card aborts the process, so `hardware` decides where it is used.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from permsnr_jax.engine.attention import HIDDEN, Attended
from permsnr_jax.models.parts import capped

CAPABILITY = "9.0"
SCOPE = "paged_attention"

_TILE = 64  # rows that the tensor cores multiply at once; the queries fill the first few
_BLOCK = 64  # keys in one turn
_STAGES = 2  # turns whose keys are being fetched at once


def covers(head_width: int, dtype: np.dtype) -> bool:
    """A wider head's sums would not fit the registers."""
    return dtype == jnp.bfloat16 and head_width % 32 == 0 and head_width <= 256


def attend(
    queries: Float[Array, "rows kv_heads group width"],
    pool: Float[Array, "pages 2*kv_heads page width"],
    table: Int[Array, "rows pages_per_row"],
    starts: Int[Array, "rows"],
    stops: Int[Array, "rows"],
    cap: float,
    interpret: bool = False,
) -> Attended:
    """Each row sees its positions from `starts` to before `stops`, and reads no other block.

    A page holds all heads' keys, and then their values. It must be finite throughout.
    A row with both at 0 gets mean 0 and no mass.
    """
    # Imported late: its interface is unstable, and a change must break only the kernel.
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    rows, kv_heads, group, width = queries.shape
    dtype = queries.dtype
    per_page = pool.shape[2] // _BLOCK
    parts = math.ceil(group / _TILE)  # thread blocks for one row and key-value head
    members = math.ceil(group / parts / 8) * 8  # query heads in each thread block

    def across(column: Array, like: Array) -> Array:
        return lax.broadcast_in_dim(column, like.shape, [0])

    def zeros(dtype: Any) -> Array:
        return plgpu.layout_cast(jnp.zeros((_TILE, width), dtype), plgpu.Layout.WGMMA)

    def column(value: float) -> Array:
        return plgpu.layout_cast(jnp.full(_TILE, value, jnp.float32), plgpu.Layout.WGMMA.reduce(1))

    def kernel(*refs: Any) -> None:
        q_ref, pool_ref, table_ref, starts_ref, stops_ref, mean_ref, mass_ref = refs[:7]
        q_smem, k_smem, v_smem, mass_smem, q_ready, k_ready, v_ready = refs[7:]
        row = lax.axis_index("row")
        part = lax.axis_index("part")
        head = lax.div(part, parts)
        start, stop = starts_ref[row], stops_ref[row]
        first = lax.div(start, _BLOCK)
        turns = lax.div(stop + _BLOCK - 1, _BLOCK) - first

        def fetch(turn: Array) -> None:
            slot = lax.rem(turn, _STAGES)
            page = table_ref[row, lax.div(first + turn, per_page)]
            block = pl.ds(lax.rem(first + turn, per_page) * _BLOCK, _BLOCK)
            keys, values = (pool_ref.at[page, side + head, block] for side in (0, kv_heads))
            plgpu.copy_gmem_to_smem(keys, k_smem.at[slot], k_ready.at[slot])
            plgpu.copy_gmem_to_smem(values, v_smem.at[slot], v_ready.at[slot])

        def add_block(turn: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            total, peak, mass = carry
            slot = lax.rem(turn, _STAGES)

            def score(sums: Any) -> Array:
                plgpu.wgmma(sums, q_smem, k_smem.at[slot].transpose((1, 0)))
                return sums[...]

            plgpu.barrier_wait(k_ready.at[slot])
            scores = pl.run_scoped(score, plgpu.ACC((_TILE, _BLOCK), jnp.float32))
            at = plgpu.broadcasted_iota(jnp.int32, scores.shape, 1, layout=plgpu.Layout.WGMMA)
            at += (first + turn) * _BLOCK
            scores = jnp.where(
                at < stop, jnp.where(at >= start, capped(scores, cap), HIDDEN), HIDDEN
            )
            top = jnp.maximum(peak, scores.max(1))
            weights = jnp.exp(scores - across(top, scores))
            kept = jnp.exp(peak - top)

            def add(sums: Any) -> None:
                plgpu.wgmma(sums, weights.astype(dtype), v_smem.at[slot])

            plgpu.barrier_wait(v_ready.at[slot])
            total = pl.run_state(add)(plgpu.ACC.init(total * across(kept, total)))
            pl.when(turn + _STAGES < turns)(lambda: fetch(turn + _STAGES))
            return total, top, mass * kept + weights.sum(1)

        filled = pl.ds(0, members)
        q_smem[...] = zeros(dtype)
        plgpu.commit_smem()
        plgpu.copy_gmem_to_smem(q_ref.at[row, part], q_smem.at[filled], q_ready)
        for turn in range(_STAGES):
            pl.when(turn < turns)(functools.partial(fetch, jnp.int32(turn)))
        plgpu.barrier_wait(q_ready)

        nothing = zeros(jnp.float32), column(HIDDEN), column(1e-30)
        total, peak, mass = lax.fori_loop(0, turns, add_block, nothing)

        q_smem[...] = (total / across(mass, total)).astype(dtype)
        mass_smem[...] = peak + jnp.log(mass)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(q_smem.at[filled], mean_ref.at[row, part])
        plgpu.copy_smem_to_gmem(mass_smem.at[filled], mass_ref.at[row, part])
        plgpu.wait_smem_to_gmem(0)

    padded = jnp.pad(queries, ((0, 0), (0, 0), (0, parts * members - group), (0, 0)))
    padded = padded.reshape(rows, kv_heads * parts, members, width)
    lanes = math.gcd(width, 64)
    swizzled = plgpu.TilingTransform((8, lanes)), plgpu.SwizzleTransform(2 * lanes)
    buffers = plgpu.SMEM((_STAGES, _BLOCK, width), dtype, transforms=swizzled)
    with jax.named_scope(SCOPE):
        found = plgpu.kernel(
            kernel,
            out_type=(
                jax.ShapeDtypeStruct(padded.shape, dtype),
                jax.ShapeDtypeStruct(padded.shape[:3], jnp.float32),
            ),
            scratch_types=[
                plgpu.SMEM((_TILE, width), dtype, transforms=swizzled),
                buffers,
                buffers,
                plgpu.SMEM((_TILE,), jnp.float32),
                plgpu.Barrier(),
                plgpu.Barrier(num_barriers=_STAGES),
                plgpu.Barrier(num_barriers=_STAGES),
            ],
            grid=(rows, kv_heads * parts),
            grid_names=("row", "part"),
            interpret=plgpu.InterpretGPUParams() if interpret else None,  # type: ignore[attr-defined]
        )(padded, pool, table, starts, stops)
    mean, log_mass = (x.reshape(rows, kv_heads, -1, *x.shape[3:])[:, :, :group] for x in found)
    return Attended(mean.astype(jnp.float32), log_mass)
