"""How much of a GPU's memory is taken, on mock devices."""

import ctypes
import os
from types import SimpleNamespace

import jax
import pytest

import permsnr_jax as ps
from permsnr_jax.engine import memory
from permsnr_jax.engine.shapes import GIB


def free_gib(monkeypatch, stats, on_card):
    class Driver:
        def __init__(self, name):
            if on_card is None:
                raise OSError(name)

        def __getattr__(self, name):
            return lambda *_: 0

        def cuMemGetInfo_v2(self, free, total):
            free[0] = on_card * GIB

    in_bytes = stats and {name: value * GIB for name, value in stats.items()}
    card = SimpleNamespace(
        platform="gpu", device_kind="H100", local_hardware_id=0, memory_stats=lambda: in_bytes
    )
    monkeypatch.setattr(ctypes, "CDLL", Driver)
    monkeypatch.setattr(jax, "device_put", lambda x, _: jax.numpy.zeros(()))
    monkeypatch.setattr(memory, "gpu_memory_share", lambda: 0.9)
    return memory.free_memory(card) / GIB


@pytest.mark.parametrize(
    ("stats", "on_card", "expected"),
    [
        ({"bytes_limit": 72, "bytes_in_use": 2, "pool_bytes": 72}, 7, 70),  # the card is ours
        ({"bytes_limit": 72, "bytes_in_use": 2, "pool_bytes": 40}, 0, 38),  # another process
        ({"bytes_limit": 72, "bytes_in_use": 0, "pool_bytes": 0}, 30, 27),  # and no preallocation
        ({"bytes_limit": 72, "bytes_in_use": 2}, None, 70),
        (None, 50, 45),
    ],
)
def test_a_gpu_is_planned_with_what_is_free_on_it(stats, on_card, expected, monkeypatch):
    assert free_gib(monkeypatch, stats, on_card) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("free", "of_free", "share"),
    [
        ([79], True, "0.94"),
        ([79, 79], True, "0.9"),
        ([79, 40], True, "0.45"),
        ([72], True, "0.84"),
        ([79, 7], False, "0.9"),
        ([], True, "0.9"),
    ],
)
def test_jax_is_told_to_take_a_share_of_what_is_free(free, of_free, share, monkeypatch):
    retained = []

    class Driver:
        def __getattr__(self, name):
            return lambda *_: 0

        def cuDeviceGetCount(self, count):
            count[0] = len(free)

        def cuDeviceGet(self, card, number):
            card[0] = number

        def cuDevicePrimaryCtxRetain(self, context, card):
            retained.append(card.value)

        def cuDevicePrimaryCtxRelease_v2(self, card):
            retained.remove(card.value)

        def cuMemGetInfo_v2(self, unclaimed, total):
            unclaimed[0], total[0] = free[retained[-1]] * GIB, 80 * GIB

    monkeypatch.setattr(ctypes, "CDLL", lambda name: Driver())
    monkeypatch.setattr(os, "environ", {})
    memory.request_gpu_memory(of_free=of_free)
    assert (os.environ, retained) == ({"XLA_CLIENT_MEM_FRACTION": share}, [])


def test_a_gpu_is_never_planned_with_the_hosts_memory(monkeypatch):
    with pytest.raises(ps.UsageError, match="XLA_PYTHON_CLIENT_ALLOCATOR"):
        free_gib(monkeypatch, None, None)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {"XLA_CLIENT_MEM_FRACTION": "0.9"}),
        ({"XLA_CLIENT_MEM_FRACTION": ".5"}, {"XLA_CLIENT_MEM_FRACTION": ".5"}),
        ({"XLA_PYTHON_CLIENT_MEM_FRACTION": ".5"}, {"XLA_PYTHON_CLIENT_MEM_FRACTION": ".5"}),
    ],
)
def test_a_gpus_memory_share_is_ours_unless_it_is_set(given, expected, llama, monkeypatch):
    others = {name: value for name, value in os.environ.items() if "MEM_FRACTION" not in name}
    monkeypatch.setattr(os, "environ", others | given)
    ps.load(llama)
    assert {name: value for name, value in os.environ.items() if name not in others} == expected
