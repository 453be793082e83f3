"""How much of a device's memory is ours to plan with."""

import contextlib
import math
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import psutil

from permsnr_jax.engine import cuda
from permsnr_jax.errors import UsageError
from permsnr_jax.io.machine import CGROUP

_GPU_SHARE = 0.9  # of a card's memory; JAX would take 0.75
# One large card needs no room for NCCL, and what cuBLAS and cuDNN take is a smaller share of it.
_LARGE_CARD = 64 << 30
_LARGE_CARD_SHARE = 0.94
_OURS_ALONE = 0.96  # at least this share of a card is free when no other process uses it
_LOG_LEVEL = "TF_CPP_MIN_LOG_LEVEL"
_GPU_SHARE_NAMES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")


def request_gpu_memory(share: float | None = None, of_free: bool = True) -> None:
    """Sets JAX's share of GPU memory, unless the user has. No effect once a backend is running.

    JAX takes its share of the whole card, which on a shared card would leave nothing for cuBLAS.
    Without `of_free` the cards are not asked, as they may be those of the run's other hosts.
    """
    cards = cuda.memories() if of_free else []
    sizes = [card.total for card in cards]
    quieten_compiler(sizes)
    if any(map(os.environ.get, _GPU_SHARE_NAMES)):  # JAX refuses to see both
        return
    share = share or gpu_memory_share(sizes)
    if (free := min((card.free / card.total for card in cards), default=1)) < _OURS_ALONE:
        share = max(math.floor(100 * share * free), 1) / 100
    os.environ[_GPU_SHARE_NAMES[0]] = str(share)


def gpu_memory_share(cards: Sequence[float] = ()) -> float:
    """What JAX was told, or else what it would be told for cards of these sizes."""
    usual = _LARGE_CARD_SHARE if is_one_large_card(cards) else _GPU_SHARE
    return float(next(filter(None, map(os.environ.get, _GPU_SHARE_NAMES)), usual))


def is_one_large_card(cards: Sequence[float]) -> bool:
    return len(cards) == 1 and cards[0] > _LARGE_CARD


def quieten_compiler(cards: Sequence[float]) -> None:
    """XLA logs a harmless error for each program whose arguments take over 80% of the card."""
    if is_one_large_card(cards) and os.environ.get(_LOG_LEVEL) == "1":  # JAX's own default
        os.environ[_LOG_LEVEL] = "3"


def free_memory(device: Any) -> int:
    """Bytes at hand: on the device, or for CPU devices in the whole host."""
    if device.platform == "cpu":
        return _free_on_host()
    jax.device_put(np.zeros(1), device).block_until_ready()  # JAX takes its share on first use
    stats = device.memory_stats() or {}
    card = cuda.memory_of(device.local_hardware_id) if device.platform == "gpu" else None
    unclaimed = card.free if card else None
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


def _free_on_host() -> int:
    available = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):
        limit = int((CGROUP / "memory.max").read_text())
        return min(available, limit - psutil.Process().memory_info().rss)
    return available
