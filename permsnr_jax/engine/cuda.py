"""Queries to NVIDIA's driver, which sees other processes' memory and numbers cards as JAX does."""

import contextlib
import ctypes
from typing import NamedTuple


class CardMemory(NamedTuple):
    free: int
    total: int


def _driver() -> ctypes.CDLL | None:
    with contextlib.suppress(OSError):
        driver = ctypes.CDLL("libcuda.so.1")
        return None if driver.cuInit(0) else driver
    return None


def memory_of(number: int) -> CardMemory | None:
    """None where there is no such card, or the card does not accept another process."""
    card = ctypes.c_int()
    context = ctypes.c_void_p()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    if not (driver := _driver()) or driver.cuDeviceGet(ctypes.pointer(card), number):
        return None
    if driver.cuDevicePrimaryCtxRetain(ctypes.pointer(context), card):
        return None
    failed = driver.cuCtxPushCurrent_v2(context)
    if not failed:
        failed = driver.cuMemGetInfo_v2(ctypes.pointer(free), ctypes.pointer(total))
        driver.cuCtxPopCurrent_v2(ctypes.pointer(context))
    driver.cuDevicePrimaryCtxRelease_v2(card)
    return None if failed else CardMemory(free.value, total.value)


def memories() -> list[CardMemory]:
    """The memory of each card that this process sees."""
    count = ctypes.c_int()
    if driver := _driver():
        driver.cuDeviceGetCount(ctypes.pointer(count))
    return list(filter(None, map(memory_of, range(count.value))))
