"""What each --mode calls."""

import contextlib
import functools
import logging
import os
import sys
from collections.abc import Sequence

import jax
from ml_collections import ConfigDict

from permsnr_jax import storage
from permsnr_jax.bench.run import run_bench
from permsnr_jax.check.run import run_check
from permsnr_jax.config import Study
from permsnr_jax.config_dict import load_config, to_study
from permsnr_jax.convert import convert_models
from permsnr_jax.engine import hosts as distributed
from permsnr_jax.engine.mesh import request_cpu_devices, request_gpu_memory
from permsnr_jax.errors import ModelError, StorageError, UsageError
from permsnr_jax.intervene import Intervention
from permsnr_jax.plan.run import run_plan
from permsnr_jax.report.build import rescore, write_report
from permsnr_jax.study import checked_settings, run_study
from permsnr_jax.workdir.results import Results

MODES = ("run", "report", "plan", "check", "convert", "bench", "intervene")


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr)


def log_to_stderr(level: int) -> None:
    logger = logging.getLogger("permsnr_jax")
    logger.handlers, logger.propagate = [_Stderr()], False
    logger.setLevel(level)


def keep_compiled_programs() -> None:
    """Turns on JAX's persistent compilation cache, unless the user has placed it already."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        with contextlib.suppress(OSError):  # a read-only home only costs time
            (folder := storage.cache_folder() / "compiled").mkdir(parents=True, exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", os.fspath(folder))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def keep_torch_unloaded() -> None:
    """transformers spends seconds on importing torch wherever it is installed.

    It looks once and remembers the answer, so this is for a process of our own only.
    """
    if "torch" in sys.modules:
        return
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        from transformers.utils import is_torch_available

        is_torch_available()
    finally:
        del sys.modules["torch"]


def dispatch(
    mode: str, study: Study, workdirs: Sequence[str], output: str | None
) -> dict[str, str]:
    """Runs a mode and prints its results. Returns the reason for each model that failed."""
    show = functools.partial(print, flush=True)
    request_cpu_devices(study.mesh.cpu_devices)
    if mode != "bench":  # which may have to share the card with its peers
        request_gpu_memory()
    if mode == "report":
        rescore(workdirs, study.controls.snr)
        write_report(workdirs, study.report, output, show)
        return {}
    if mode in ("run", "intervene"):
        failures, leads = _measure(study, workdirs[0], intervene=mode == "intervene")
        if leads:
            write_report(workdirs, study.report, show=show)
        return failures
    if study.hosts != distributed.HostOptions():
        raise UsageError(f"--mode={mode} runs on one host; drop the hosts.* fields")
    if mode == "plan":
        return run_plan(study, workdirs[0])
    if mode == "check":
        return run_check(study, workdirs[0])
    if mode == "convert":
        return convert_models(study, workdirs[0])
    return run_bench(study, workdirs[0])


def run(
    config: ConfigDict | str, workdir: str | os.PathLike[str], intervene: bool = False
) -> Results:
    """Runs or resumes a study, writes its report, and opens its workdir.

    `config` is a ConfigDict, a config file or a bundled name. A model that fails is logged, and
    listed in the result's `failures`.
    """
    study = to_study(load_config(config) if isinstance(config, str) else config)
    request_cpu_devices(study.mesh.cpu_devices)
    request_gpu_memory()
    if _measure(study, os.fspath(workdir), intervene)[1]:
        write_report([os.fspath(workdir)], study.report)
    return Results(workdir)


def _measure(study: Study, workdir: str, intervene: bool) -> tuple[dict[str, str], bool]:
    """The failures, and whether this host is the one to write the report."""
    settings = checked_settings(study)
    measurement = Intervention(study, settings) if intervene else None
    hosts = distributed.join(study.hosts)
    try:
        failures = run_study(study, settings, workdir, hosts, measurement)
    except (UsageError, ModelError, StorageError):  # every host has been told
        hosts.leave()
        raise
    hosts.leave()
    return failures, hosts.is_leader
