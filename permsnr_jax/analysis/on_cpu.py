"""Statistics on the host's CPU, and an accelerator's statistics confirmed against it."""

import functools
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from permsnr_jax.io.layers import States

log = logging.getLogger(__name__)

Result = TypeVar("Result")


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


def is_accelerated() -> bool:
    keep_cpu_backend()
    return any(device.platform != "cpu" for device in jnp.zeros(()).devices())


def confirmed(compute: Callable[..., Result]) -> Callable[..., Result]:
    """For a function of states [problems, orderings, layers, width].

    Every layer goes through the same programs, so one layer shows whether a device gets them right.
    """

    @functools.wraps(compute)
    def checked(states: States, *others: Any) -> Result:
        def last_layer() -> np.ndarray:
            return np.hstack(jax.tree.leaves(compute(states[:, :, -1:], *others)))

        if is_accelerated() and np.isfinite(states[:, :, -1]).all():
            found = last_layer()
            with on_cpu():
                if not np.allclose(found, last_layer(), rtol=1e-3, atol=1e-6):
                    log.warning("the device's statistics differ from the CPU's, which are used")
                    return compute(states, *others)
        return compute(states, *others)

    return checked
