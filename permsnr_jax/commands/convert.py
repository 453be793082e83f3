"""--mode=convert: each model as an Orbax checkpoint that `models` accepts as a path."""

import functools
import logging
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from permsnr_jax.config.fields import Config
from permsnr_jax.engine.mesh import resolve_dtype
from permsnr_jax.errors import ModelError
from permsnr_jax.io import files
from permsnr_jax.models.chat import Chat
from permsnr_jax.models.placement import Reader
from permsnr_jax.models.sources import converted, distinct_models, locate_all
from permsnr_jax.study.failures import Failures
from permsnr_jax.workdir.lock import locked
from permsnr_jax.workdir.store import folder_name

log = logging.getLogger(__name__)


def convert_models(config: Config, workdir: str) -> dict[str, str]:
    """Prints each converted folder. Returns the reason for each model that failed."""
    dtype = resolve_dtype(config.dtype, jax.default_backend())
    root = files.as_path(workdir) / "converted"
    failures = Failures()
    with locked(root) as confirm_lock:
        for model, located in locate_all(distinct_models(config.models), config.tokenizer).items():
            target = root / folder_name(model)
            with failures.skipping(model):
                checkpoint = located.result()
                if checkpoint.is_twin:
                    raise ModelError("a random twin is not converted; convert the model itself")
                fingerprint = checkpoint.fingerprint  # before anything is read from its files
                Chat(checkpoint)  # a checkpoint whose tokenizer does not load is of no use
                log.info("converting %s to %s", model, dtype.name)
                with checkpoint.unchanged() as confirm:
                    arch, read = checkpoint.open_weights()
                    weights = checkpoint.weights
                origin = {
                    "source": model,
                    "revision": checkpoint.commit,
                    "step": checkpoint.step,
                    "source_fingerprint": fingerprint,
                    "source_weights": weights,
                }
                read = functools.partial(_confirmed, read, [confirm, confirm_lock])
                converted.write(target, checkpoint.description(), arch, read, dtype, origin)
                print(os.fspath(target))
    return failures.reasons


def _confirmed(read: Reader, checks: list[Callable[[], None]], *arguments: Any) -> np.ndarray:
    parameter = read(*arguments)
    for check in checks:
        check()
    return parameter
