"""Compiling the real programs against shapes alone, for devices that need not be here."""

import os
import re
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from permsnr_jax.engine import programs
from permsnr_jax.engine.cache import Admissions
from permsnr_jax.engine.mesh import DATA_AXIS
from permsnr_jax.engine.runner import Hardware
from permsnr_jax.engine.shapes import GIB, Shapes
from permsnr_jax.engine.stream import idle_rows
from permsnr_jax.engine.tree import empty_tree
from permsnr_jax.errors import UsageError, one_line
from permsnr_jax.models.architecture import Architecture
from permsnr_jax.models.decoder import MODEL_AXIS
from permsnr_jax.models.placement import Split, abstract_decoder
from permsnr_jax.models.sampling import Sampling

# GiB of HBM that programs can use, and libtpu's name for a slice of the chips.
_CHIPS = {
    "v4": (30.75, "v4-8"),
    "v5e": (15.75, "v5litepod-4"),
    "v5p": (95.0, "v5p-8"),
    "v6e": (31.25, "v6e-4"),
}


def tpu_hardware(topology: str) -> tuple[Hardware, int]:
    """One host of a slice such as v5e:4x4, and how many hosts the slice has. Needs no TPU."""
    match = re.fullmatch(r"(\w+):\d+x\d+(?:x\d+)?", topology)
    if not match or match[1] not in _CHIPS:
        raise UsageError(
            f"plan.topology is {topology!r}; use chip:shape such as v5e:4x4 or v4:2x2x4, "
            f"with a chip from {', '.join(_CHIPS)}"
        )
    memory, accelerator = _CHIPS[match[1]]
    # Told nothing, libtpu would ask a metadata server what it is running on.
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", accelerator)
    os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)  # such programs cannot be read back
    # Cloud TPU joins these chips' two cores into one device, with all of the chip's memory.
    cores = {"chip_config_name": "megacore"} if match[1] in ("v4", "v5p") else {}
    try:
        devices: list[Any] = topologies.get_topology_desc(topology, "tpu", **cores).devices
    except Exception as error:  # a missing libtpu and a bad shape raise unrelated types
        raise UsageError(
            f"cannot compile for {topology} ({one_line(error, 150)}); check the shape, "
            "and install the tpu extra"
        ) from error
    host = tuple(device for device in devices if device.process_index == devices[0].process_index)
    return Hardware(host, int(memory * GIB)), len(devices) // len(host)


def trace_programs(
    arch: Architecture, dtype: np.dtype, mesh: Mesh, shapes: Shapes, sampling: Sampling
) -> dict[str, Any]:
    """What a run would call, traced and ready to lower."""

    def placed(arrays: Any, specs: Any, copies: int = 1) -> Any:
        def one(array: Any, spec: PartitionSpec) -> jax.ShapeDtypeStruct:
            shape = (array.shape[0] * copies, *array.shape[1:]) if array.shape else ()
            return jax.ShapeDtypeStruct(shape, array.dtype, sharding=NamedSharding(mesh, spec))

        return jax.tree.map(one, arrays, jax.tree.broadcast(specs, arrays))

    def per_copy(arrays: Any) -> Any:
        return placed(arrays, programs.PER_COPY, mesh.shape[DATA_AXIS])

    decoder, tree = abstract_decoder(arch, mesh, dtype), per_copy(empty_tree(shapes))
    traced = {"extraction": programs.forward.trace(decoder, tree, mesh, shapes)}
    if shapes.slots:
        split, penalised = Split(arch, mesh.shape[MODEL_AXIS]), sampling.repetition_penalty != 1
        cache = programs.empty_cache.eval_shape(split, dtype, penalised, mesh, shapes)
        cache = placed(cache, programs.CACHE_SPECS)
        prefill = placed(traced["extraction"].out_info[1], programs.PREFILL_SPECS)
        none = np.zeros(shapes.requests, np.int32)
        moves = per_copy(Admissions(none, none, none[:1]))
        prefix, stops = placed((np.int32(0), np.zeros(3, np.int32)), PartitionSpec())
        rows = per_copy(idle_rows(shapes.slots))
        traced["admission"] = programs.admit.trace(
            cache, prefill, tree, moves, prefix, mesh, shapes
        )
        traced["sampling"] = programs.advance.trace(
            decoder, cache, rows, prefix, stops, mesh, shapes, sampling
        )
    return traced


def program_bytes(compiled: Any) -> int:
    """What one device holds while the program runs, by the compiler's count."""
    memory = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return held + memory.temp_size_in_bytes + memory.generated_code_size_in_bytes
