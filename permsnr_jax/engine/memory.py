"""How much of a device's memory is ours to plan with."""

import contextlib
import ctypes
import os
from typing import Any

import jax
import numpy as np
import psutil

from permsnr_jax.engine.mesh import CGROUP
from permsnr_jax.errors import UsageError

_GPU_SHARE = 0.9  # of a card's memory; JAX would take 0.75
_GPU_SHARE_NAMES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")


def request_gpu_memory(share: float = _GPU_SHARE) -> None:
    """Unless the user has set a share. Has no effect once a backend is running."""
    if not any(map(os.environ.get, _GPU_SHARE_NAMES)):  # JAX refuses to see both
        os.environ[_GPU_SHARE_NAMES[0]] = str(share)


def gpu_memory_share() -> float:
    return float(next(filter(None, map(os.environ.get, _GPU_SHARE_NAMES)), _GPU_SHARE))


def free_memory(device: Any) -> int:
    """Bytes at hand: on the device, or for CPU devices in the whole host."""
    if device.platform == "cpu":
        return _free_on_host()
    jax.device_put(np.zeros(1), device).block_until_ready()  # JAX takes its share on first use
    stats = device.memory_stats() or {}
    unclaimed = _free_on_card(device) if device.platform == "gpu" else None
    if "bytes_limit" in stats:
        limit = stats["bytes_limit"]  # a share of the whole card, whoever else is on it
        if unclaimed is not None and "pool_bytes" in stats:
            limit = min(limit, stats["pool_bytes"] + int(_GPU_SHARE * unclaimed))
        return limit - stats["bytes_in_use"]
    if unclaimed is None:
        raise UsageError(
            f"the free memory of {device.device_kind} cannot be read; unset "
            "XLA_PYTHON_CLIENT_ALLOCATOR"
        )
    return int(gpu_memory_share() * unclaimed)


def _free_on_card(device: Any) -> int | None:
    """By the CUDA driver, which sees other processes, and numbers the cards as JAX does."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    card, context = ctypes.c_int(), ctypes.c_void_p()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    if cuda.cuDeviceGet(ctypes.pointer(card), device.local_hardware_id):
        return None
    # JAX holds this context for the life of the process, so it needs no release.
    if cuda.cuDevicePrimaryCtxRetain(ctypes.pointer(context), card):
        return None
    if cuda.cuCtxPushCurrent_v2(context):
        return None
    failed = cuda.cuMemGetInfo_v2(ctypes.pointer(free), ctypes.pointer(total))
    cuda.cuCtxPopCurrent_v2(ctypes.pointer(context))
    return None if failed else free.value


def _free_on_host() -> int:
    available = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):
        limit = int((CGROUP / "memory.max").read_text())
        return min(available, limit - psutil.Process().memory_info().rss)
    return available
