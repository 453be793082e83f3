"""A run's programs, put through the compiler of a device that need not be here."""

import dataclasses
import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from permsnr_jax.analysis.snr import layer_terms
from permsnr_jax.config.fields import Sampling
from permsnr_jax.engine.mesh import make_mesh, usable_cores
from permsnr_jax.engine.plan.hlo import Module
from permsnr_jax.engine.shapes import Shapes
from permsnr_jax.engine.tracing import trace_programs
from permsnr_jax.errors import ModelError, one_line
from permsnr_jax.models.architecture import Architecture, Rotary
from permsnr_jax.models.placement import abstract_decoder


@dataclass(frozen=True)
class Compiled:
    """Bytes are the compiler's count, on one device."""

    modules: dict[str, Module]
    temporaries: int  # of the program that has the most
    working: int  # all beside the weights and the pool


def compile_run(
    arch: Architecture,
    dtype: np.dtype,
    mesh: Mesh,
    shapes: Shapes,
    sampling: Sampling,
    states: tuple[int, ...],
) -> Compiled:
    """`states` is the shape of one layer of the pooled states."""
    if arch.rotaries:  # without the constants that change no buffer, models of a shape compile once
        kinds = list(dict.fromkeys(arch.rotaries))
        rotaries = tuple(Rotary(1e4 * (1 + kinds.index(rotary))) for rotary in arch.rotaries)
        arch = dataclasses.replace(arch, rotaries=rotaries, context=1 << 20)
    return _compile(arch, dtype, mesh, shapes, sampling, states)


@functools.cache
def _compile(
    arch: Architecture,
    dtype: np.dtype,
    mesh: Mesh,
    shapes: Shapes,
    sampling: Sampling,
    states: tuple[int, ...],
) -> Compiled:
    traced = trace_programs(abstract_decoder(arch, mesh, dtype), mesh, shapes, sampling)
    first = NamedSharding(make_mesh([mesh.devices.flat[0]], 1), PartitionSpec())
    traced["snr"] = layer_terms.trace(jax.ShapeDtypeStruct(states, np.float32, sharding=first))
    try:
        with ThreadPoolExecutor(usable_cores()) as pool:
            started = {name: pool.submit(each.lower().compile) for name, each in traced.items()}
        compiled = {name: program.result() for name, program in started.items()}
    except jax.errors.JaxRuntimeError as error:
        raise ModelError(
            f"it does not compile ({one_line(error, 150)}); raise mesh.model or lower batch.slots"
        ) from error
    memory = [program.memory_analysis() for program in compiled.values()]
    temporaries = max(each.temp_size_in_bytes for each in memory)
    made = sum(each.output_size_in_bytes - each.alias_size_in_bytes for each in memory)
    code = sum(each.generated_code_size_in_bytes for each in memory)
    # The next call's arrays are made while this one's are in use.
    working = temporaries + (1 + shapes.platform.lag) * made + code
    return Compiled({name: Module(each) for name, each in compiled.items()}, temporaries, working)
