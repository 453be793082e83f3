"""The choice between the back ends, for a study and for `load`."""

import logging
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from permsnr_jax import __version__
from permsnr_jax.backend import MOST_ROUNDING, Aids, Backend, Loaded, Placement, Rounding, Workload
from permsnr_jax.commands import devices
from permsnr_jax.config.fields import Config
from permsnr_jax.engine.backend import JaxBackend
from permsnr_jax.engine.verify.compare import Source
from permsnr_jax.engine.verify.rounding import probe
from permsnr_jax.errors import ModelError, UsageError
from permsnr_jax.models.catalog import SERVER
from permsnr_jax.models.checkpoint import Checkpoint
from permsnr_jax.transformers_backend.model import TransformersModel
from permsnr_jax.workdir.reading import Workdir

log = logging.getLogger(__name__)


def backend_for(config: Config, workdir: str) -> Backend:
    """A study of served models starts no device, which the server may well be using."""
    if all(model.startswith(SERVER) for model in config.models):
        return NoDevices()
    jax.devices()  # hosts wait for each other here, so nothing that can fail may come first
    return EitherBackend(config, Workdir(workdir).dtype())


class NoDevices:
    dtype = ""
    chunk_prompts = helpers = 0

    def describe(self) -> dict[str, Any]:
        return {"versions": {"permsnr_jax": __version__}}

    def announce(self) -> None:
        pass

    def placement(self, *arguments: Any) -> Any:
        raise AssertionError("the study has no local model")

    probe = dtype_for = load = placement


class EitherBackend:
    """Loads each model in the back end that its checkpoint has settled on."""

    def __init__(self, config: Config, begun_in: str | None = None) -> None:
        """With dtype=auto, work goes on in the dtype that it was begun in."""
        dtype = begun_in if begun_in and config.dtype == "auto" else config.dtype
        self._jax = JaxBackend(replace(config, dtype=dtype))
        self._config = config
        self.dtype = self._jax.dtype
        self.chunk_prompts = self._jax.chunk_prompts
        self.helpers = self._jax.helpers
        try:
            self._usual = self._placement(config.backend)
        except ModelError as error:  # no model could run
            raise UsageError(str(error)) from error

    def describe(self) -> dict[str, Any]:
        found = self._jax.describe()
        if self._config.backend == "transformers":
            kind = self._usual.device
            found["devices"] = {"platform": "cpu" if kind == "cpu" else "gpu", "kind": kind}
        return found

    def announce(self) -> None:
        log.info("running through %s", self._usual)
        self.warn_of_idle_gpu()

    def warn_of_idle_gpu(self) -> None:
        devices.warn_of_idle_gpu(self._usual)

    def placement(self, checkpoint: Checkpoint) -> Placement:
        return self._placement(checkpoint.backend)

    def probe(
        self, helper: Executor, checkpoint: Checkpoint, prompt: np.ndarray, text: np.ndarray | None
    ) -> Rounding | None:
        text = text if checkpoint.backend == "jax" else None
        return helper.submit(_probe, checkpoint, self._config.seed, prompt, text).result()

    def dtype_for(self, checkpoint: Checkpoint, work: Workload, rounding: Rounding) -> str:
        if rounding.error <= MOST_ROUNDING:
            return "bfloat16"
        what = f"bfloat16 moves the states of {checkpoint.name} by {rounding.error:.1%}"
        is_free = self._config.dtype == "auto" and checkpoint.backend == "jax"
        if is_free and self._jax.fits(checkpoint.architecture, work, "float32"):
            log.warning("%s, so it runs in float32, which is slower", what)
            return "float32"
        log.warning("%s, and so its results; use dtype=float32 where it fits", what)
        return "bfloat16"

    def load(self, checkpoint: Checkpoint, work: Workload, dtype: str, aids: Aids) -> Loaded:
        if (placement := self.placement(checkpoint)) != self._usual:
            devices.warn_of_idle_gpu(placement)
        if checkpoint.backend == "jax":
            return self._jax.load(checkpoint, work, dtype, aids)
        return TransformersModel(checkpoint, dtype, self._config.batch)

    def _placement(self, backend: str) -> Placement:
        if backend == "transformers":
            return devices.for_torch(self._config.dtype)
        return devices.for_jax(self.dtype)


def _probe(
    checkpoint: Checkpoint, seed: int, prompt: np.ndarray, text: np.ndarray | None
) -> Rounding | None:
    with checkpoint.unchanged():
        try:
            found = probe(Source(checkpoint, seed, jnp.dtype("bfloat16")).weights(), prompt, text)
        except ModelError:
            if checkpoint.backend == "jax":
                raise
            return None  # only transformers can read it
    return found if np.isfinite(found.error) else None  # the run will name the layer
