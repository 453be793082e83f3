"""One host's devices, and what suits them: the mesh, the kind of attention, and the sizes."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from permsnr_jax.backend import Workload
from permsnr_jax.config.fields import BatchOptions
from permsnr_jax.engine import fused, hopper
from permsnr_jax.engine.memory import free_memory, is_one_large_card
from permsnr_jax.engine.mesh import DATA_AXIS, make_mesh
from permsnr_jax.engine.platforms import Platform, platform_named
from permsnr_jax.engine.shapes import GIB, Shapes, choose_parts, choose_shapes
from permsnr_jax.errors import ModelError, UsageError
from permsnr_jax.models import expert_kernel
from permsnr_jax.models.architecture import Architecture
from permsnr_jax.models.parts import MODEL_AXIS
from permsnr_jax.models.placement import Split, parameter_count

log = logging.getLogger(__name__)

_USABLE_OF_LARGE = 0.97  # of a single large card


@dataclass(frozen=True)
class Hardware:
    """One host's devices: the ones at hand, or a topology that exists only for the compiler."""

    devices: tuple
    memory: int  # free bytes on each device; CPU devices share theirs
    platform: Platform

    @classmethod
    def at_hand(cls, count: int | None = None) -> "Hardware":
        devices = tuple(jax.local_devices()[:count])
        return cls(devices, min(map(free_memory, devices)), platform_named(devices[0].platform))

    @property
    def shares_memory(self) -> bool:
        return self.devices[0].platform == "cpu"

    def mesh_for(self, arch: Architecture, dtype: np.dtype, work: Workload, parts: int) -> Mesh:
        if not self.shares_memory:
            count = len(self.devices)
            parts = parts or choose_parts(work, arch, dtype, self.platform, count, self.memory)
        elif (weights := parameter_count(arch) * dtype.itemsize) > self.memory:
            raise ModelError(
                f"its weights need {weights / GIB:.1f} GiB in {dtype.name}, and "
                f"{self.memory / GIB:.1f} GiB is free; use dtype=bfloat16 or a larger machine"
            )
        elif not parts and arch.experts and work.new_tokens and len(self.devices) % 2 == 0:
            parts = 2  # a step reads nearly all experts, so each core does better to read half
        return make_mesh(self.devices, parts or 1)  # CPU devices share one copy of the weights

    def with_attention(
        self, asked: str, split: Split, dtype: np.dtype, sampling: bool, planning: bool = False
    ) -> "Hardware":
        """Turns on the kernels that suit the card and the model."""
        if asked == "xla":
            return self
        arch = split.arch
        device = self.devices[0]
        platform = self.platform
        if fused.covers(device, arch, dtype):
            platform = replace(platform, fused=fused.PLANNED if planning else fused.CUDNN)
        as_hopper = platform.interpreted or is_hopper(device)
        if arch.experts and as_hopper:
            platform = replace(platform, grouped=expert_kernel.covers(arch, split.parts, dtype))
        if sampling and as_hopper:
            platform = replace(platform, kernel=hopper.covers(arch.head_width, dtype))
            if not platform.kernel:
                log.warning(
                    "sampling uses XLA's attention, because the kernel does not cover heads of "
                    "width %d in %s",
                    *(arch.head_width, dtype.name),
                )
        return replace(self, platform=platform)

    def without_kernels(self) -> "Hardware":
        return replace(self, platform=replace(self.platform, kernel=False, grouped=False, fused=""))

    def shapes_for(
        self,
        arch: Architecture,
        dtype: np.dtype,
        work: Workload,
        mesh: Mesh,
        batch: BatchOptions,
    ) -> Shapes:
        """`memory` must be what was free before the weights were placed."""
        split = Split(arch, mesh.shape[MODEL_AXIS])
        platform = self.platform
        if arch.experts and platform.serial:  # each expert's weights are copied for each tile
            platform = replace(platform, tokens=2 * platform.tokens)
        weights = split.parameters_per_part() * dtype.itemsize
        if self.shares_memory:
            budget = (self.memory - weights * split.parts) * platform.usable / len(self.devices)
        else:
            is_large = platform.name == "gpu" and is_one_large_card(
                [self.memory] * len(self.devices)
            )
            budget = self.memory * (_USABLE_OF_LARGE if is_large else platform.usable) - weights
        copies = mesh.shape[DATA_AXIS]
        return choose_shapes(work, split, dtype, platform, copies, int(budget), batch)


def check_attention(asked: str, device: Any) -> None:
    if asked == "kernel" and not is_hopper(device):
        raise UsageError(
            "batch.attention=kernel needs a Hopper GPU, such as an H100; use auto or xla"
        )


def is_hopper(device: Any) -> bool:
    return getattr(device, "compute_capability", None) == hopper.CAPABILITY
