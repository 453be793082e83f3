"""Statistics of states, a layer at a time on the host's cores. They never use an accelerator."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np

from permsnr_jax.io.layers import States
from permsnr_jax.io.machine import usable_cores

_NUMBERS_AT_ONCE = 1 << 28  # in the layers being worked on; each takes about 25 bytes meanwhile


class Statistic:
    """`of_layer` takes states [problems, orderings, width], and runs in several threads."""

    def __init__(self, of_layer: Callable[[np.ndarray], Any]) -> None:
        self.of_layer = of_layer
        self.layers: list[Any] = []

    def add(self, found: Any) -> None:
        """Takes each layer's result, in the layers' order."""
        self.layers.append(found)


def compute(states: States, *statistics: Statistic) -> None:
    """Reads each layer of [problems, orderings, layers, width] once, for all the statistics."""

    def of_layer(index: int) -> list[Any]:
        layer = np.ascontiguousarray(states[:, :, index])
        with on_cpu():
            return [jax.device_get(statistic.of_layer(layer)) for statistic in statistics]

    layers = states.shape[2]
    fitting = _NUMBERS_AT_ONCE * layers // math.prod(states.shape)
    with ThreadPoolExecutor(max(min(usable_cores(), fitting), 1)) as pool:
        for results in pool.map(of_layer, range(layers)):
            for statistic, found in zip(statistics, results, strict=True):
                statistic.add(found)


def keep_cpu_backend() -> None:
    """JAX_PLATFORMS=cuda or tpu would leave it out. Has no effect once a backend is running."""
    if (asked := jax.config.values["jax_platforms"]) and "cpu" not in asked.split(","):
        jax.config.update("jax_platforms", f"{asked},cpu")


def on_cpu() -> AbstractContextManager[Any]:
    keep_cpu_backend()
    try:
        return jax.default_device(jax.local_devices(backend="cpu")[0])
    except RuntimeError:  # the user's program started JAX without one
        return jax.default_device(None)
