"""Devices that exist only for the compiler."""

import os
import re
from dataclasses import dataclass
from typing import Any

import jax
from jax.experimental import topologies

from permsnr_jax.engine.hardware import Hardware
from permsnr_jax.engine.memory import gpu_memory_share, quieten_compiler
from permsnr_jax.engine.platforms import GPU, TPU
from permsnr_jax.engine.shapes import GIB
from permsnr_jax.errors import UsageError, one_line


@dataclass(frozen=True)
class Chip:
    """A TPU chip. Rates are per second."""

    memory: float  # GiB of HBM that programs can use
    slice_name: str  # libtpu's name for any one slice of these chips
    flops: float  # dense bfloat16
    bandwidth: float  # bytes to and from HBM
    link: float  # bytes to one neighbour
    cycles: float
    megacore: bool = False  # Cloud TPU joins its two cores into one device


@dataclass(frozen=True)
class Card:
    """A GPU, by its data sheet. Rates are per second."""

    memory: float  # GiB
    capability: tuple[int, int]
    cores: int
    lanes: int  # float32 units in a core
    threads: int  # in a core
    shared_kib: int  # in a core
    cache_mib: int
    bandwidth: float
    gigahertz: float
    flops: float  # dense bfloat16
    link: float  # bytes to another card

    @property
    def float32_flops(self) -> float:
        return 2e9 * self.cores * self.lanes * self.gigahertz

    def description(self) -> str:
        """XLA's GpuTargetConfigProto, as text."""
        return f"""
            platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 12 }}
            gpu_device_info {{
              cuda_compute_capability {{ major: {self.capability[0]} minor: {self.capability[1]} }}
              core_count: {self.cores} fpus_per_core: {self.lanes} clock_rate_ghz: {self.gigahertz}
              threads_per_warp: 32 threads_per_block_limit: 1024
              threads_per_core_limit: {self.threads}
              block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
              registers_per_core_limit: 65536 registers_per_block_limit: 65536
              shared_memory_per_block: 49152 shared_memory_per_core: {self.shared_kib << 10}
              shared_memory_per_block_optin: {(self.shared_kib - 1) << 10}
              l2_cache_size: {self.cache_mib << 20} memory_bandwidth: {int(self.bandwidth)}
              device_memory_size: {int(self.memory * GIB)}
            }}"""


CHIPS = {
    "v4": Chip(30.75, "v4-8", 275e12, 1200e9, 45e9, 1.05e9, megacore=True),
    "v5e": Chip(15.75, "v5litepod-4", 197e12, 819e9, 45e9, 1.5e9),
    "v5p": Chip(95.0, "v5p-8", 459e12, 2765e9, 90e9, 1.75e9, megacore=True),
    "v6e": Chip(31.25, "v6e-4", 918e12, 1640e9, 90e9, 1.75e9),
}
CARDS = {
    "h100": Card(79.1, (9, 0), 132, 128, 2048, 228, 50, 3352e9, 1.98, 989e12, 450e9),
    "h200": Card(139.7, (9, 0), 132, 128, 2048, 228, 50, 4800e9, 1.98, 989e12, 450e9),
    "a100-80": Card(79.1, (8, 0), 108, 64, 2048, 164, 40, 2039e9, 1.41, 312e12, 300e9),
    "a100-40": Card(39.3, (8, 0), 108, 64, 2048, 164, 40, 1555e9, 1.41, 312e12, 300e9),
    "l4": Card(21.9, (8, 9), 58, 128, 1536, 100, 48, 300e9, 2.04, 121e12, 32e9),
}


@dataclass(frozen=True)
class Topology:
    hardware: Hardware  # of one host
    hosts: int = 1
    device: Chip | Card | None = None


def find_target(topology: str) -> Topology:
    """From a TPU slice such as v5e:4x4, or a host's GPUs such as h100 or l4:2."""
    kind, _, shape = topology.partition(":")
    if kind in CHIPS and re.fullmatch(r"\d+x\d+(x\d+)?", shape):
        return _tpu_slice(topology, CHIPS[kind])
    if kind in CARDS and re.fullmatch(r"([1-9]|1[0-6])?", shape):
        return _gpu_host(topology, CARDS[kind], int(shape or 1))
    raise UsageError(
        f"plan.topology is {topology!r}; use a TPU slice such as v5e:4x4 ({', '.join(CHIPS)}), or "
        f"a GPU with an optional count of 1 to 16, such as h100:8 ({', '.join(CARDS)})"
    )


def _tpu_slice(topology: str, chip: Chip) -> Topology:
    # Without these, libtpu would ask a metadata server what it is running on.
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", chip.slice_name)
    os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
    cores = {"chip_config_name": "megacore"} if chip.megacore else {}
    fix = "check the shape, and install the tpu extra"
    devices = _devices(topology, fix, topology_name=topology, platform="tpu", **cores)
    host = tuple(device for device in devices if device.process_index == devices[0].process_index)
    return Topology(Hardware(host, int(chip.memory * GIB), TPU), len(devices) // len(host), chip)


def _gpu_host(topology: str, card: Card, count: int) -> Topology:
    os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")  # compiling needs no cuDNN
    quieten_compiler(sizes := [card.memory * GIB] * count)
    fix = "install the cuda-compiler extra"
    options = {"target_config": card.description(), "topology": f"1x1x{count}"}
    devices = _devices(topology, fix, platform="cuda", **options)
    memory = int(card.memory * GIB * gpu_memory_share(sizes))
    return Topology(Hardware(tuple(devices), memory, GPU), 1, card)


def _devices(name: str, fix: str, **options: Any) -> list[Any]:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)  # such programs cannot be read back
    try:
        jax.devices()  # finds the plugins
        return topologies.get_topology_desc(**options).devices
    except Exception as error:  # a missing compiler and a bad shape raise unrelated types
        raise UsageError(f"cannot compile for {name} ({one_line(error, 150)}); {fix}") from error
