"""The programs of a run on an accelerator, traced against shapes alone."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from permsnr_jax.config.fields import Sampling
from permsnr_jax.engine import programs
from permsnr_jax.engine.mesh import DATA_AXIS
from permsnr_jax.engine.shapes import PAGES_IN_TRANSIT, Shapes
from permsnr_jax.engine.tables import make_fills, make_rows
from permsnr_jax.engine.tree import empty_tree
from permsnr_jax.io.machine import usable_cores
from permsnr_jax.models.decoder import Decoder

SAMPLING = ("start_round", "run_steps")  # each extent has its own of these
FORWARD = ("start_pass", "pass_layers", "end_pass")


def trace_programs(
    decoder: Decoder,
    mesh: Mesh,
    shapes: Shapes,
    sampling: Sampling,
    extent: tuple[int, int] | None = None,
) -> dict[str, Any]:
    """Keyed by their names in `programs`. Sampling is traced at `extent`, or at its largest."""

    def placed(arrays: Any, spec: PartitionSpec = programs.PER_COPY, copies: int = 1) -> Any:
        def one(array: Any) -> jax.ShapeDtypeStruct:
            shape = (array.shape[0] * copies, *array.shape[1:])
            return jax.ShapeDtypeStruct(shape, array.dtype, sharding=NamedSharding(mesh, spec))

        return jax.tree.map(one, arrays)

    def per_copy(arrays: Any) -> Any:
        return placed(arrays, copies=mesh.shape[DATA_AXIS])

    def trace(name: str, *arrays: Any, **static: Any) -> Any:
        traced[name] = getattr(programs, name).trace(*arrays, mesh=mesh, **static)
        return traced[name].out_info

    traced: dict[str, Any] = {}
    tree = per_copy(empty_tree(shapes))
    pool = fills = None
    if shapes.slots:
        pool = placed(
            programs.empty_pool.eval_shape(decoder, mesh=mesh, shapes=shapes), programs.POOL
        )
        fills = per_copy(make_fills([], 0, shapes))
        pages = per_copy(np.zeros(PAGES_IN_TRANSIT, np.int32))
        trace("put_pages", pool, pages, placed(trace("take_pages", pool, pages), programs.POOL))
        rows = per_copy(make_rows([], 0, extent or shapes.extents()[-1], sampling, shapes))
        last = per_copy(np.zeros((shapes.slots, shapes.platform.steps), np.int32))
        cursor = placed(trace("start_round", decoder, rows, last, shapes=shapes))
        trace("run_steps", decoder, rows, cursor, pool, shapes=shapes, sampling=sampling)
    so_far = placed(trace("start_pass", decoder, tree, shapes=shapes))
    trace("pass_layers", decoder, tree, so_far, pool, fills, shapes=shapes)
    trace("end_pass", decoder, tree, so_far, shapes=shapes)
    return traced


def compile_programs(decoder: Decoder, mesh: Mesh, shapes: Shapes, sampling: Sampling) -> None:
    """Call this before making the pool: a GPU's compiler needs that much memory to time kernels."""
    by_extent = [trace_programs(decoder, mesh, shapes, sampling, e) for e in shapes.extents()]
    once = [*by_extent.pop().values()]
    # One at a time on a GPU: it tunes each program on buffers as large as the weights and the pool,
    # and silently drops a candidate kernel if they do not fit.
    at_once = 1 if mesh.devices.flat[0].platform == "gpu" else usable_cores()
    side_by_side(once + [traced[name] for traced in by_extent for name in SAMPLING], at_once)


def side_by_side(traced: Iterable[Any], at_once: int) -> list[Any]:
    """Compiles programs in parallel. One that fails is retried alone, in case memory ran out."""
    lowered = [traced_program.lower() for traced_program in traced]
    with ThreadPoolExecutor(at_once) as pool:
        started = [pool.submit(program.compile) for program in lowered]
    return [
        program.compile() if done.exception() else done.result()
        for program, done in zip(lowered, started, strict=True)
    ]
