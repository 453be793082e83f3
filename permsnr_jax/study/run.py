"""Models x settings: what runs, in what order, and what is already done."""

import contextlib
import dataclasses
import gc
import logging
import os
import platform
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from importlib import metadata
from typing import Any

import jax

from permsnr_jax import __version__
from permsnr_jax.config.fields import Config
from permsnr_jax.engine import mesh
from permsnr_jax.engine.runner import Runner
from permsnr_jax.errors import ModelError, StorageError, UsageError, one_line
from permsnr_jax.io import files
from permsnr_jax.models.chat import Chat
from permsnr_jax.models.checkpoint import Checkpoint
from permsnr_jax.models.placement import parameter_count
from permsnr_jax.models.sources import distinct_models, is_on_hub, locate_all
from permsnr_jax.study.hosts import Hosts
from permsnr_jax.study.job import Job, prepare
from permsnr_jax.study.measure import measure
from permsnr_jax.tasks.problem import Setting
from permsnr_jax.tasks.settings import make_settings
from permsnr_jax.workdir.folder import ResultFolder
from permsnr_jax.workdir.lock import locked
from permsnr_jax.workdir.manifest import Workdir

log = logging.getLogger(__name__)

_LIBRARIES = ("jax", "jaxlib", "flax", "numpy", "scipy", "transformers", "orbax-checkpoint")


class Measurement:
    """What a run does for each model and setting. Interventions extend it."""

    def is_done(self, folder: ResultFolder) -> bool:
        return folder.is_final()

    def check(self, job: Job, checkpoint: Checkpoint) -> None:
        """A last chance to refuse a model, before its weights are fetched."""

    def run(
        self, job: Job, runner: Runner, folder: ResultFolder, config: Config, hosts: Hosts
    ) -> None:
        measure(job, runner, folder, config, hosts)


def checked_settings(config: Config) -> list[Setting]:
    """The study's settings, once it is clear that they can give what the config asks for."""
    settings = make_settings(config.task, config.seed)
    problems = [problem for setting in settings for problem in setting.problems]
    if config.controls.forced_choice and not all(problem.choices for problem in problems):
        raise UsageError('controls.forced_choice needs "choices" in every problem; add them')
    if "question" in config.controls.poolings and not all(p.question or p.after for p in problems):
        raise UsageError('the question pooling needs an "after" in every problem; add it')
    if config.report.accuracy == "forced_choice_accuracy" and not config.controls.forced_choice:
        raise UsageError("report.accuracy is forced choice; set controls.forced_choice=True")
    for setting in settings:
        if min(len(setting.problems), len(setting.orderings)) < 2:
            log.warning("%s has one problem or one ordering: its SNR means nothing", setting.name)
    return settings


def environment() -> dict[str, Any]:
    versions = {name: metadata.version(name) for name in _LIBRARIES}
    device = jax.local_devices()[0]
    return {
        "versions": {"permsnr_jax": __version__, "python": platform.python_version(), **versions},
        "devices": {
            "platform": device.platform,
            "kind": device.device_kind,
            "per_host": jax.local_device_count(),
            "hosts": jax.process_count(),
        },
    }


def run_study(
    config: Config,
    settings: list[Setting],
    path: str | os.PathLike[str],
    hosts: Hosts,
    measurement: Measurement | None = None,
) -> dict[str, str]:
    """Brings the workdir up to date. Returns the reason for each model that failed."""
    run = _Run(config, settings, path, hosts, measurement or Measurement())
    with contextlib.ExitStack() as stack:
        hosts.everyone(lambda: mesh.check_parts(jax.local_device_count(), config.mesh.model))
        hosts.leader(lambda: stack.enter_context(locked(files.as_path(path))))
        run.execute()
    return run.failures


class _Run:
    def __init__(
        self,
        config: Config,
        settings: list[Setting],
        path: str | os.PathLike[str],
        hosts: Hosts,
        measurement: Measurement,
    ) -> None:
        self._config, self._path, self._hosts = config, path, hosts
        self._settings = {setting.name: setting for setting in settings}
        self._measurement = measurement
        self._dtype = mesh.resolve_dtype(config.dtype, jax.default_backend())
        self._sources: dict[str, str] = {}  # the name in the workdir -> the name to load
        self.failures: dict[str, str] = {}

    def execute(self) -> None:
        self._sources, pending, run_id = self._hosts.leader(self._claim)
        self._hosts.everyone(lambda: self._check_shared(run_id))
        checkpoints = self._locate(pending)
        self._hosts.leader(lambda: self._register(checkpoints))
        workdir = Workdir.open(self._path)
        models = [model for model in checkpoints if pending[model]]
        with ThreadPoolExecutor(1) as tokeniser:
            jobs: dict[str, Future[list[Job]]] = {}
            for index, model in enumerate(models):
                # The next model's prompts are tokenised while this one's are on the devices.
                for name in models[index : index + 2]:
                    if name not in jobs:
                        jobs[name] = tokeniser.submit(
                            self._jobs, name, checkpoints[name], pending[name]
                        )
                with self._skipping(model):
                    self._run_model(model, checkpoints[model], jobs.pop(model).result, workdir)
                gc.collect()  # this model's weights go before the next one's come
        self._hosts.leader(self._record_failures)

    def _claim(self) -> tuple[dict[str, str], dict[str, list[str]], str]:
        config, workdir = self._config, Workdir(self._path)
        fixed: dict[str, Any] = {"seed": config.seed, "dtype": self._dtype.name}
        fixed |= {f"sampling.{k}": v for k, v in dataclasses.asdict(config.sampling).items()}
        fixed["controls.forced_choice"] = config.controls.forced_choice
        fixed["controls.poolings"] = sorted(set(config.controls.poolings))
        stored = dataclasses.asdict(config) | {"dtype": self._dtype.name}
        about = {"config": stored, "run": uuid.uuid4().hex, **environment()}
        workdir.claim(fixed, list(self._settings.values()), about)

        sources = {workdir.recorded_name(name): name for name in distinct_models(config.models)}
        pending: dict[str, list[str]] = {model: [] for model in sources}
        for model in sources:
            for setting in self._settings:
                folder = (
                    workdir.result(setting, model) if model in workdir.manifest["models"] else None
                )
                if folder is None or not self._measurement.is_done(folder):
                    pending[model].append(setting)
                elif not config.keep_pooled and (summary := folder.summary()):
                    folder.drop_states(summary)
        return sources, pending, about["run"]

    def _check_shared(self, run_id: str) -> None:
        if Workdir(self._path).manifest.get("run") != run_id:
            raise UsageError(
                f"host 0's workdir is not visible at {self._path}; use gs:// or a shared disk"
            )

    def _locate(self, pending: dict[str, list[str]]) -> dict[str, Checkpoint]:
        """Finished hub models need no network. Finished folders are checked for changes."""
        wanted = self._hosts.leader(  # hosts may disagree on which names are folders
            lambda: {
                model: source
                for model, source in self._sources.items()
                if pending[model] or not is_on_hub(source)
            }
        )
        located, checkpoints = locate_all(wanted.values()), {}

        def inspect(model: str) -> str:
            checkpoint = located[wanted[model]].result()
            if pending[model]:
                _ = checkpoint.architecture  # refuses what is unsupported
            checkpoints[model] = checkpoint
            return checkpoint.fingerprint

        for model in wanted:
            # A finished model whose folder has gone has not failed.
            with self._skipping(model) if pending[model] else contextlib.suppress(ModelError):
                if len(set(self._hosts.everyone(lambda: inspect(model)))) > 1:  # noqa: B023
                    raise ModelError(
                        "hosts see different weights; pin a revision, or sync the folder"
                    )
                continue
            checkpoints.pop(model, None)
        return checkpoints

    def _register(self, checkpoints: dict[str, Checkpoint]) -> None:
        workdir = Workdir.open(self._path)
        for model, checkpoint in checkpoints.items():
            workdir.register(model, checkpoint.commit, checkpoint.fingerprint)
        workdir.save()

    def _jobs(self, model: str, checkpoint: Checkpoint, settings: list[str]) -> list[Job]:
        chat = Chat(checkpoint)
        jobs = [prepare(model, checkpoint, chat, self._settings[s], self._config) for s in settings]
        for job in jobs:
            self._measurement.check(job, checkpoint)
        return jobs

    def _run_model(
        self, model: str, checkpoint: Checkpoint, jobs: Callable[[], list[Job]], workdir: Workdir
    ) -> None:
        config, loaded = self._config, []

        def load() -> None:
            work = max((job.work for job in jobs()), key=lambda work: work.longest)
            log.info("loading %s in %s", model, self._dtype.name)
            arch, read = checkpoint.open_weights(config.seed)
            loaded.append(
                Runner.place(arch, read, self._dtype, work, config.mesh.model, config.batch)
            )

        self._hosts.everyone(load)
        runner = loaded.pop()
        arch = runner.arch
        for job in jobs():
            job = job.with_details(
                dtype=self._dtype.name, architecture=arch.family, parameters=parameter_count(arch)
            )
            folder = workdir.result(job.setting.name, model)
            self._measurement.run(job, runner, folder, config, self._hosts)

    @contextlib.contextmanager
    def _skipping(self, model: str) -> Iterator[None]:
        """Whatever goes wrong with one model, the others still run."""
        try:
            yield
        except (UsageError, StorageError):
            raise
        except Exception as error:
            log.debug("%s failed", model, exc_info=True)
            unforeseen = f"{type(error).__name__}: {one_line(error)}; --verbose shows where"
            self.failures[model] = str(error) if isinstance(error, ModelError) else unforeseen
            log.error("skipping %s: %s", model, self.failures[model])

    def _record_failures(self) -> None:
        workdir = Workdir.open(self._path)
        workdir.manifest["failures"] = self.failures
        workdir.save()
