"""A run's programs, put through the compiler of a device that need not be here."""

import functools
from dataclasses import dataclass

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from permsnr_jax.analysis.snr import layer_terms
from permsnr_jax.config.fields import Sampling
from permsnr_jax.engine.mesh import make_mesh
from permsnr_jax.engine.plan.hlo import Module
from permsnr_jax.engine.shapes import Shapes
from permsnr_jax.engine.tracing import side_by_side, trace_programs
from permsnr_jax.errors import ModelError, one_line
from permsnr_jax.io.machine import usable_cores
from permsnr_jax.models.architecture import Architecture
from permsnr_jax.models.placement import abstract_decoder


@dataclass(frozen=True)
class Compiled:
    """Bytes are the compiler's count, on one device."""

    modules: dict[str, Module]
    temporaries: int  # of the program that has the most
    working: int  # everything except the weights and the pool


def compile_run(
    arch: Architecture,
    dtype: np.dtype,
    mesh: Mesh,
    shapes: Shapes,
    sampling: Sampling,
    states: tuple[int, ...],
    extent: tuple[int, int] | None = None,
) -> Compiled:
    """`states` is the shape of one layer of the pooled states. Equal shapes compile only once."""
    extent = extent or shapes.extents()[-1]
    return _compile(arch.as_compiled(), dtype, mesh, shapes, sampling, states, extent)


@functools.cache
def _compile(
    arch: Architecture,
    dtype: np.dtype,
    mesh: Mesh,
    shapes: Shapes,
    sampling: Sampling,
    states: tuple[int, ...],
    extent: tuple[int, int],
) -> Compiled:
    everywhere = NamedSharding(mesh, PartitionSpec())
    decoder = abstract_decoder(arch, mesh, dtype).for_programs(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=everywhere)
    )
    traced = trace_programs(decoder, mesh, shapes, sampling, extent)
    first = NamedSharding(make_mesh([mesh.devices.flat[0]], 1), PartitionSpec())
    traced["snr"] = layer_terms.trace(jax.ShapeDtypeStruct(states, np.float32, sharding=first))
    try:
        compiled = dict(zip(traced, side_by_side(traced.values(), usable_cores()), strict=True))
    except jax.errors.JaxRuntimeError as error:
        raise ModelError(
            f"it does not compile ({one_line(error, 150)}); raise mesh.model or lower batch.slots"
        ) from error
    memory = [program.memory_analysis() for program in compiled.values()]
    temporaries = max(usage.temp_size_in_bytes for usage in memory)
    made = sum(usage.output_size_in_bytes - usage.alias_size_in_bytes for usage in memory)
    code = sum(usage.generated_code_size_in_bytes for usage in memory)
    # The next call's arrays are made while this one's are in use.
    working = temporaries + (1 + shapes.platform.lag) * made + code
    modules = {name: Module(program) for name, program in compiled.items()}
    return Compiled(modules, temporaries, working)
