"""Weights on their devices, with batch sizes fitted to the memory left beside them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from permsnr_jax.engine.mesh import DATA_AXIS, free_memory, make_mesh
from permsnr_jax.engine.shapes import (
    GIB,
    BatchOptions,
    Shapes,
    Workload,
    choose_parts,
    choose_shapes,
    tiling_for,
)
from permsnr_jax.engine.stream import Generation, Outcome, stream
from permsnr_jax.engine.tree import Request, workload
from permsnr_jax.errors import ModelError
from permsnr_jax.models.architecture import Architecture
from permsnr_jax.models.decoder import MODEL_AXIS, Decoder, Edit
from permsnr_jax.models.placement import Reader, Split, parameter_count, place_decoder


@dataclass(frozen=True)
class Hardware:
    """One host's devices: the ones at hand, or a topology that exists only for the compiler."""

    devices: tuple
    memory: int  # free bytes on each device; CPU devices share theirs

    @classmethod
    def at_hand(cls, count: int | None = None) -> "Hardware":
        devices = tuple(jax.local_devices()[:count])
        return cls(devices, min(map(free_memory, devices)))

    @property
    def platform(self) -> str:
        return self.devices[0].platform

    def mesh_for(self, arch: Architecture, dtype: np.dtype, work: Workload, parts: int) -> Mesh:
        if self.platform != "cpu":
            tiling = tiling_for(self.platform)
            parts = parts or choose_parts(work, arch, dtype, tiling, len(self.devices), self.memory)
        elif (weights := parameter_count(arch) * dtype.itemsize) > self.memory:
            raise ModelError(
                f"its weights need {weights / GIB:.1f} GiB in {dtype.name}, and "
                f"{self.memory / GIB:.1f} GiB is free; use dtype=bfloat16 or a larger machine"
            )
        return make_mesh(self.devices, parts or 1)  # CPU devices share one copy of the weights

    def shapes_for(
        self, arch: Architecture, dtype: np.dtype, work: Workload, mesh: Mesh, batch: BatchOptions
    ) -> Shapes:
        """`memory` must be what was free before the weights were placed."""
        split, tiling = Split(arch, mesh.shape[MODEL_AXIS]), tiling_for(self.platform)
        weights = split.parameters_per_part() * dtype.itemsize
        if self.platform == "cpu":
            budget = (self.memory - weights * split.parts) * tiling.usable / len(self.devices)
        else:
            budget = self.memory * tiling.usable - weights
        return choose_shapes(work, split, dtype, tiling, mesh.shape[DATA_AXIS], int(budget), batch)


@dataclass(frozen=True)
class Runner:
    decoder: Decoder
    mesh: Mesh
    hardware: Hardware
    batch: BatchOptions

    @classmethod
    def place(
        cls,
        arch: Architecture,
        read: Reader,
        dtype: np.dtype,
        work: Workload,
        parts: int = 0,
        batch: BatchOptions | None = None,
        hardware: Hardware | None = None,
    ) -> "Runner":
        hardware = hardware or Hardware.at_hand()
        mesh = hardware.mesh_for(arch, dtype, work, parts)
        return cls(place_decoder(read, arch, mesh, dtype), mesh, hardware, batch or BatchOptions())

    def with_edit(self, edit: Edit) -> "Runner":
        placed = jax.device_put(edit, NamedSharding(self.mesh, PartitionSpec()))
        return replace(self, decoder=self.decoder.with_edit(placed))

    def shapes_for(self, work: Workload) -> Shapes:
        decoder = self.decoder
        return self.hardware.shapes_for(decoder.arch, decoder.dtype, work, self.mesh, self.batch)

    def run(
        self, requests: Sequence[Request], generation: Generation | None = None
    ) -> Iterator[Outcome]:
        if not requests:
            return
        work = workload(requests, generation.sampling.max_new_tokens if generation else 0)
        try:
            yield from stream(self.decoder, self.mesh, self.shapes_for(work), requests, generation)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise ModelError(
                "a device is out of memory; lower batch.prompts or batch.slots, or raise mesh.model"
            ) from error
