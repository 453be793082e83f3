"""The programs of a run on an accelerator, traced against shapes alone."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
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
    sampling: Sampling | None,
    extents: Iterable[tuple[int, int]],
    pass_sizes: Iterable[int],
) -> Iterator[tuple[str, Any]]:
    """Each with its name in `programs`, and one at a time, so that compiling can start."""

    def placed(arrays: Any, spec: PartitionSpec = programs.PER_COPY, copies: int = 1) -> Any:
        def one(array: Any) -> jax.ShapeDtypeStruct:
            shape = (array.shape[0] * copies, *array.shape[1:])
            return jax.ShapeDtypeStruct(shape, array.dtype, sharding=NamedSharding(mesh, spec))

        return jax.tree.map(one, arrays)

    def per_copy(arrays: Any) -> Any:
        return placed(arrays, copies=mesh.shape[DATA_AXIS])

    def trace(name: str, *arrays: Any, **static: Any) -> tuple[str, Any]:
        return name, getattr(programs, name).trace(*arrays, mesh=mesh, **static)

    def result(traced: tuple[str, Any], spec: PartitionSpec = programs.PER_COPY) -> Any:
        return placed(traced[1].out_info, spec)

    pool = fills = None
    if sampling and shapes.slots:
        yield (made := trace("empty_pool", decoder, shapes=shapes))
        pool = result(made, programs.POOL)
        fills = per_copy(make_fills([], 0, shapes))
        last = per_copy(np.zeros((shapes.slots, shapes.platform.steps), np.int32))
        for extent in extents:
            rows = per_copy(make_rows([], 0, extent, sampling, shapes))
            yield (begun := trace("start_round", decoder, rows, last, shapes=shapes))
            yield trace(
                "run_steps", decoder, rows, result(begun), pool, shapes=shapes, sampling=sampling
            )
    for nodes in pass_sizes:
        tree = per_copy(empty_tree(shapes).cut(nodes))
        yield (begun := trace("start_pass", decoder, tree, shapes=shapes))
        yield trace("pass_layers", decoder, tree, result(begun), pool, fills, shapes=shapes)
        yield (ended := trace("end_pass", decoder, tree, result(begun), shapes=shapes))
        if shapes.choices:
            so_far = result(begun), result(ended).scores, per_copy(np.zeros(1, np.int32))
            yield trace("score_tile", decoder, tree, *so_far, shapes=shapes)
    if pool:
        pages = per_copy(np.zeros(PAGES_IN_TRANSIT, np.int32))
        yield (taken := trace("take_pages", pool, pages))
        yield trace("put_pages", pool, pages, result(taken, programs.POOL))


def side_by_side(traced: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Compiles programs in parallel. Of those with one name, the last is returned."""
    with ThreadPoolExecutor(usable_cores()) as pool:
        started = [(name, pool.submit(program.lower().compile)) for name, program in traced]
    return {name: compiled.result() for name, compiled in started}


def as_compiled(sampling: Sampling) -> Sampling:
    """Programs need neither: rows carry the token limit, and the host finds stop strings."""
    return replace(sampling, max_new_tokens=0, stop=())


def for_programs(decoder: Decoder, mesh: Mesh) -> Decoder:
    """Takes real weights, or their shapes."""
    everywhere = NamedSharding(mesh, PartitionSpec())
    if isinstance(decoder.embedding.get_value(), jax.ShapeDtypeStruct):
        return decoder.for_programs(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=everywhere)
        )
    return decoder.for_programs(lambda x: jax.device_put(x, everywhere))
