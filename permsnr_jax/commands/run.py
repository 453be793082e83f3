"""--mode=run and --mode=intervene: the study, then its report."""

import logging
import os
from collections.abc import Callable
from typing import Any

from ml_collections import ConfigDict

from permsnr_jax.backend import Backend, Loaded, Placement, Workload
from permsnr_jax.commands import devices
from permsnr_jax.config.fields import Config
from permsnr_jax.config.reading import load_config, validated
from permsnr_jax.engine.backend import JaxBackend
from permsnr_jax.engine.memory import request_gpu_memory
from permsnr_jax.engine.mesh import request_cpu_devices
from permsnr_jax.errors import ModelError, StorageError, UsageError
from permsnr_jax.models.checkpoint import Checkpoint
from permsnr_jax.reference.backend import TransformersModel
from permsnr_jax.report.build import destination, write_report
from permsnr_jax.report.destination import Destination
from permsnr_jax.study.hosts import join
from permsnr_jax.study.intervention import Intervention
from permsnr_jax.study.run import run_study
from permsnr_jax.study.settings import checked_settings
from permsnr_jax.workdir.manifest import Workdir
from permsnr_jax.workdir.results import Results

log = logging.getLogger(__name__)


class _EitherBackend:
    """Loads each model in the back end that its checkpoint has settled on."""

    def __init__(self, config: Config) -> None:
        self._jax, self._config = JaxBackend(config), config
        self.dtype, self.chunk_prompts = self._jax.dtype, self._jax.chunk_prompts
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
        devices.warn_of_idle_gpu(self._usual)

    def placement(self, checkpoint: Checkpoint) -> Placement:
        return self._placement(checkpoint.backend)

    def load(self, checkpoint: Checkpoint, work: Workload, dtype: str) -> Loaded:
        if (own := self.placement(checkpoint)) != self._usual:
            devices.warn_of_idle_gpu(own)
        if checkpoint.backend == "jax":
            return self._jax.load(checkpoint, work)
        return TransformersModel(checkpoint, dtype, self._config.batch)

    def _placement(self, backend: str) -> Placement:
        if backend == "transformers":
            return devices.for_torch(self._config.dtype)
        return devices.for_jax(self.dtype)


def _show(text: str) -> None:
    print(text, flush=True)


def run(
    config: ConfigDict | str, workdir: str | os.PathLike[str], intervene: bool = False
) -> Results:
    """Runs or resumes a study, writes its report, and opens its workdir.

    `config` is a ConfigDict, a config file or a bundled name. A model that fails is logged, and
    listed in the result's `failures`.
    """
    checked = validated(load_config(config) if isinstance(config, str) else config)
    request_cpu_devices(checked.mesh.cpu_devices)
    request_gpu_memory()
    run_and_report(checked, os.fspath(workdir), intervene, show=lambda text: None)
    return Results(workdir)


def run_and_report(
    config: Config,
    workdir: str,
    intervene: bool = False,
    show: Callable[[str], None] = _show,
) -> dict[str, str]:
    """Returns the reason for each model that failed."""
    settings = checked_settings(config, workdir)
    intervention = Intervention(config, settings) if intervene else None
    hosts = join(config.hosts)
    try:
        targets, backends, names = list[Destination](), list[Backend](), [s.name for s in settings]
        hosts.leader(lambda: targets.append(destination([Workdir(workdir)], settings=names)))
        hosts.everyone(lambda: backends.append(_EitherBackend(config)))
        failures = run_study(config, settings, workdir, hosts, backends[0], intervention)
    except (UsageError, ModelError, StorageError):  # every host has been told
        hosts.leave()
        raise
    hosts.leave()
    if hosts.is_leader:
        write_report([workdir], config.report, targets[0], show, list(failures))
    return failures
