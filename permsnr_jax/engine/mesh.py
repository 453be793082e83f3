"""The devices of this host, as a (data, model) mesh."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh

from permsnr_jax.analysis.by_layer import keep_cpu_backend
from permsnr_jax.config.fields import DTYPES
from permsnr_jax.engine.platforms import platform_named
from permsnr_jax.errors import UsageError
from permsnr_jax.io.machine import usable_cores
from permsnr_jax.models.parts import MODEL_AXIS

DATA_AXIS = "data"


def request_cpu_devices(count: int = 0) -> None:
    """Asks for `count` CPU devices; 0 means one per core, unless the user set a number in JAX."""
    keep_cpu_backend()
    told = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if not count and (told or jax.config.values["jax_num_cpu_devices"] > 0):
        return
    with contextlib.suppress(RuntimeError):  # a backend that is running keeps its devices
        jax.config.update("jax_num_cpu_devices", count or usable_cores())


def make_mesh(devices: Sequence[Any], parts: int) -> Mesh:
    """`parts` neighbouring devices hold one copy of the weights between them."""
    check_parts(len(devices), parts)
    grid = np.array(devices).reshape(-1, parts)
    return Mesh(grid, (DATA_AXIS, MODEL_AXIS), axis_types=(AxisType.Auto,) * 2)


def check_parts(devices: int, parts: int) -> None:
    if parts and devices % parts:
        raise UsageError(
            f"mesh.model is {parts}, which does not divide this host's {devices} devices; "
            "use a divisor, or 0 to choose automatically"
        )


def resolve_dtype(name: str, platform: str) -> np.dtype:
    if name not in DTYPES:
        raise UsageError(f"dtype is {name!r}; use one of {', '.join(DTYPES)}")
    return jnp.dtype(platform_named(platform).dtype if name == "auto" else name)
