"""Blocks of rows, each times its own expert's weights: a kernel for Hopper GPUs.

The weights are read where they lie, in the stack of all layers. XLA would copy them first.
One thread block makes some of the outputs of one block of rows.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from permsnr_jax.models.architecture import Architecture

SCOPE = "grouped_product"

_TILE = 64  # rows, inputs and outputs come in multiples of this
_STAGES = 3  # turns whose factors are being fetched at once


def covers(arch: Architecture, parts: int, dtype: np.dtype) -> bool:
    widths = arch.width, arch.hidden_width / parts
    return dtype == jnp.bfloat16 and all(width % _TILE == 0 for width in widths)


def block_size(pairs: int, experts: int) -> int:
    """Larger blocks multiply faster, but leave more rows empty."""
    return 2 * _TILE if pairs >= 2 * _TILE * experts else _TILE


def multiply(
    rows: Float[Array, "blocks size inputs"],
    weights: Float[Array, "experts outputs inputs"],
    owners: Int[Array, "blocks"],
    used: Int[Array, "1"],
    interpret: bool = False,
) -> Float[Array, "blocks size outputs"]:
    """`owners` gives each block's expert. Blocks from `used` on get arbitrary bits."""
    # Imported late: its interface is unstable, and a change must break only the kernel.
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    blocks, size, inputs = rows.shape
    outputs = weights.shape[1]
    columns = next(count * _TILE for count in (2, 3, 1) if outputs % (count * _TILE) == 0)
    turns = inputs // _TILE
    stages = min(_STAGES + (size == _TILE), turns)

    swizzled = plgpu.TilingTransform((8, _TILE)), plgpu.SwizzleTransform(2 * _TILE)

    def buffer(*shape: int) -> Any:
        return plgpu.SMEM(shape, rows.dtype, transforms=swizzled)

    def kernel(*refs: Any) -> None:
        rows_ref, weights_ref, owners_ref, used_ref, out_ref, ready = refs
        # Neighbouring thread blocks share their rows, and then their weights, in the cache.
        block, part = jnp.divmod(lax.axis_index("piece"), outputs // columns)
        own_outputs = pl.ds(part * columns, columns)
        expert = owners_ref[block]

        def add_up(sums: Any, rows_smem: Any, weights_smem: Any) -> Array:
            def fetch(turn: Array) -> None:
                slot, taken = lax.rem(turn, stages), pl.ds(turn * _TILE, _TILE)
                sources = rows_ref.at[block, :, taken], weights_ref.at[expert, own_outputs, taken]
                for source, slots in zip(sources, (rows_smem, weights_smem), strict=True):
                    plgpu.copy_gmem_to_smem(source, slots.at[slot], ready.at[slot])

            for turn in range(stages):
                fetch(jnp.int32(turn))

            @pl.loop(0, turns)
            def _(turn: Array) -> None:
                slot = lax.rem(turn, stages)
                plgpu.barrier_wait(ready.at[slot])
                plgpu.wgmma(sums, rows_smem.at[slot], weights_smem.at[slot].transpose((1, 0)))
                plgpu.wgmma_wait(1)  # the turn before is done, so its slot is free
                pl.when((turn > 0) & (turn - 1 + stages < turns))(lambda: fetch(turn - 1 + stages))

            return sums[...]

        def in_slots(*slots: Any) -> Array:
            zeros = plgpu.ACC((size, columns), jnp.float32)
            return pl.run_scoped(lambda sums: add_up(sums, *slots), zeros)

        @pl.when(block < used_ref[0])
        def _() -> None:
            sums = pl.run_scoped(
                in_slots, buffer(stages, size, _TILE), buffer(stages, columns, _TILE)
            )

            def store(staged: Any) -> None:  # in the slots' memory, so two thread blocks fit a core
                staged[...] = sums.astype(rows.dtype)
                plgpu.commit_smem()
                plgpu.copy_smem_to_gmem(staged, out_ref.at[block, :, own_outputs])
                plgpu.wait_smem_to_gmem(0)

            pl.run_scoped(store, buffer(size, columns))

    with jax.named_scope(SCOPE):
        return plgpu.kernel(
            kernel,
            out_type=jax.ShapeDtypeStruct((blocks, size, outputs), rows.dtype),
            scratch_types=[plgpu.Barrier(num_arrivals=2, num_barriers=stages)],
            grid=(blocks * outputs // columns,),
            grid_names=("piece",),
            interpret=plgpu.InterpretGPUParams() if interpret else None,  # type: ignore[attr-defined]
        )(rows, weights, owners, used)
