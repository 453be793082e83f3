"""A run's programs, put through the compiler of a device that need not be here."""

import functools
from dataclasses import dataclass

import jax
import numpy as np
from jax.sharding import Mesh

from permsnr_jax.config.fields import Sampling
from permsnr_jax.engine.plan.hlo import Module
from permsnr_jax.engine.shapes import Shapes
from permsnr_jax.engine.tracing import for_programs, side_by_side, trace_programs
from permsnr_jax.errors import ModelError, one_line
from permsnr_jax.models.architecture import Architecture
from permsnr_jax.models.placement import abstract_decoder, centred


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
    extent: tuple[int, int] | None = None,
    nodes: int | None = None,
) -> Compiled:
    """Sampling at `extent`, and the pass over so many nodes. The defaults are the largest."""
    sizes = extent or shapes.extents()[-1], shapes.pass_size_for(nodes or shapes.nodes)
    return _compile(arch.as_compiled(), dtype, mesh, shapes, sampling, *sizes)


@functools.cache
def _compile(
    arch: Architecture,
    dtype: np.dtype,
    mesh: Mesh,
    shapes: Shapes,
    sampling: Sampling,
    extent: tuple[int, int],
    nodes: int,
) -> Compiled:
    decoder = abstract_decoder(arch, mesh, dtype, shapes.platform.in_rows)
    if dtype.name == "bfloat16":
        centres = np.zeros((arch.layers, arch.kv_heads * arch.head_width), np.float32)
        (decoder,) = centred((decoder,), mesh, centres)
    decoder = for_programs(decoder, mesh)
    try:
        compiled = side_by_side(trace_programs(decoder, mesh, shapes, sampling, [extent], [nodes]))
    except jax.errors.JaxRuntimeError as error:
        raise ModelError(
            f"it does not compile ({one_line(error, 150)}); raise mesh.model or lower batch.slots"
        ) from error
    compiled.pop("empty_pool", None)
    memory = [program.memory_analysis() for program in compiled.values()]
    temporaries = max(usage.temp_size_in_bytes for usage in memory)
    made = sum(usage.output_size_in_bytes - usage.alias_size_in_bytes for usage in memory)
    code = sum(usage.generated_code_size_in_bytes for usage in memory)
    # The next call's arrays are made while this one's are in use.
    working = temporaries + (1 + shapes.platform.lag) * made + code
    modules = {name: Module(program) for name, program in compiled.items()}
    return Compiled(modules, temporaries, working)
