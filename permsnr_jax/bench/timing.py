"""Clocks and gauges. Contenders take turns, so that a machine's slow spells fall on all of them."""

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
import psutil
from jax import lax
from jax.sharding import NamedSharding

from permsnr_jax.engine.mesh import make_mesh
from permsnr_jax.engine.programs import PER_COPY
from permsnr_jax.models.parts import product

log = logging.getLogger(__name__)

OURS = "ours"

_COMPILE_EVENTS = ("jaxpr_to_mlir_module_duration", "backend_compile_duration")
# The sizes of the matrix products that measure a CPU's peak rate.
CPU_PRODUCTS = [(1536, 576, 288), (512, 1536, 4096), (2048,) * 3]
_PRODUCT_SECONDS = 0.4


@dataclass
class Contender:
    name: str
    batch: int | None
    run: Callable[[], dict[str, Any]]  # returns at least the "tokens" that it counts
    compile_seconds: float | None = None
    rounds: list[dict[str, Any]] = field(default_factory=list)

    def time_once(self) -> dict[str, Any]:
        with peak_memory() as memory:
            start = time.perf_counter()
            found = self.run()
            seconds = time.perf_counter() - start
        self.rounds.append({"seconds": seconds, **memory, **found})
        log.info(
            "%s (batch %s): %.1f s, %d tokens",
            self.name,
            self.batch or "-",
            seconds,
            found["tokens"],
        )
        return self.rounds[-1]

    def record(self) -> dict[str, Any]:
        """For the JSON file."""
        return {
            "name": self.name,
            "batch": self.batch,
            "compile_seconds": self.compile_seconds,
            "rounds": [
                {k: v for k, v in timing.items() if k != "pooled"} for timing in self.rounds
            ],
        }


def take_turns(contenders: Sequence[Contender], rounds: int, between: Callable[[], None]) -> None:
    for _ in range(rounds):
        between()
        for contender in contenders:
            contender.time_once()


@contextlib.contextmanager
def peak_memory() -> Iterator[dict[str, int]]:
    """Samples the resident memory of this process."""
    process = psutil.Process()
    done = threading.Event()
    found = {"host_bytes": process.memory_info().rss}

    def watch() -> None:
        while not done.wait(0.1):
            found["host_bytes"] = max(found["host_bytes"], process.memory_info().rss)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield found
    finally:
        done.set()
        watcher.join()


def compile_seconds(work: Callable[[], Any]) -> float:
    durations = []

    def listen(event: str, duration_secs: float, **_: Any) -> None:
        if event.endswith(_COMPILE_EVENTS):
            durations.append(duration_secs)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        work()
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    return sum(durations)


class Limit:
    """The fastest matrix product seen so far on all devices together, by JAX or by torch."""

    def __init__(self, dtype: np.dtype, peers: Any | None) -> None:
        devices = jax.local_devices()
        on_cpu = devices[0].platform == "cpu"
        sizes = CPU_PRODUCTS if on_cpu else [(4096,) * 3, (8192,) * 3]
        self._products = [(2 * np.prod(s) * len(devices), _multiplier(*s, dtype)) for s in sizes]
        if peers is not None and (peers.DEVICE == "cpu") == on_cpu:
            self._products += [(2 * np.prod(s), peers.multiplier(*s, dtype.name)) for s in sizes]
        self.readings: list[float] = []

    def measure(self) -> None:
        rates = []
        for flops, multiply in self._products:
            multiply(1)
            times = max(1, round(_PRODUCT_SECONDS / _seconds(multiply, 1)))
            rates.append(float(flops * times / _seconds(multiply, times)))
        self.readings.append(max(rates))


def _seconds(multiply: Callable[[int], Any], times: int) -> float:
    start = time.perf_counter()
    multiply(times)
    return time.perf_counter() - start


def _multiplier(rows: int, inner: int, columns: int, dtype: np.dtype) -> Callable[[int], Any]:
    mesh = make_mesh(jax.local_devices(), 1)
    sharding = NamedSharding(mesh, PER_COPY)
    left = jax.device_put(np.ones((mesh.size * rows, inner), dtype), sharding)
    right = jax.device_put(np.ones((mesh.size * inner, columns), dtype), sharding)

    @jax.jit
    @functools.partial(
        jax.shard_map,
        mesh=mesh,
        in_specs=(PER_COPY, PER_COPY, jax.P()),
        out_specs=PER_COPY,
        check_vma=False,
    )
    def repeat(left: jax.Array, right: jax.Array, times: jax.Array) -> jax.Array:
        def once(_: jax.Array, right: jax.Array) -> jax.Array:
            # Each product feeds one number to the next, so none can be hoisted or cut down.
            result = product("oi,it->ot", left, right)
            return right.at[0, 0].set((result.max() / result.size).astype(right.dtype))

        return lax.fori_loop(0, times, once, right)

    return lambda times: repeat(left, right, times).block_until_ready()
