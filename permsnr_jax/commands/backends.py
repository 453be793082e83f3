"""The choice between the back ends, for a study and for `load`."""

import logging
from typing import Any

from permsnr_jax import __version__
from permsnr_jax.backend import Aids, Backend, Loaded, Placement, Workload
from permsnr_jax.commands import devices
from permsnr_jax.config.fields import Config
from permsnr_jax.engine.backend import JaxBackend
from permsnr_jax.errors import ModelError, UsageError
from permsnr_jax.models.catalog import SERVER
from permsnr_jax.models.checkpoint import Checkpoint
from permsnr_jax.transformers_backend.model import TransformersModel

log = logging.getLogger(__name__)


def backend_for(config: Config) -> Backend:
    """A study of served models starts no device, which the server may well be using."""
    are_served = all(model.startswith(SERVER) for model in config.models)
    return NoDevices() if are_served else EitherBackend(config)


class NoDevices:
    dtype = ""
    chunk_prompts = helpers = 0

    def describe(self) -> dict[str, Any]:
        return {"versions": {"permsnr_jax": __version__}}

    def announce(self) -> None:
        pass

    def placement(self, checkpoint: Checkpoint) -> Placement:
        raise AssertionError("the study has no local model")

    def load(self, checkpoint: Checkpoint, work: Workload, dtype: str, aids: Aids) -> Loaded:
        raise AssertionError("the study has no local model")


class EitherBackend:
    """Loads each model in the back end that its checkpoint has settled on."""

    def __init__(self, config: Config) -> None:
        self._jax = JaxBackend(config)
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

    def load(self, checkpoint: Checkpoint, work: Workload, dtype: str, aids: Aids) -> Loaded:
        if (placement := self.placement(checkpoint)) != self._usual:
            devices.warn_of_idle_gpu(placement)
        if checkpoint.backend == "jax":
            return self._jax.load(checkpoint, work, aids)
        return TransformersModel(checkpoint, dtype, self._config.batch)

    def _placement(self, backend: str) -> Placement:
        if backend == "transformers":
            return devices.for_torch(self._config.dtype)
        return devices.for_jax(self.dtype)
