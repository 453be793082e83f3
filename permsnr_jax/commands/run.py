"""--mode=run and --mode=intervene: the study, then its report."""

import functools
import logging
import os
import time
from collections.abc import Callable

from ml_collections import ConfigDict

from permsnr_jax.commands.backends import backend_for
from permsnr_jax.config.fields import Config, HostOptions
from permsnr_jax.config.reading import load_config, validated
from permsnr_jax.engine.memory import request_gpu_memory
from permsnr_jax.engine.mesh import request_cpu_devices
from permsnr_jax.errors import UsageError
from permsnr_jax.report.build import destination, write_report
from permsnr_jax.study.joining import join
from permsnr_jax.study.leader import run_study
from permsnr_jax.study.study import Study
from permsnr_jax.workdir.reading import Workdir
from permsnr_jax.workdir.results import Results

log = logging.getLogger(__name__)

_TIME_SPENT = (
    "this run took %(all).0f s: %(loading).0f to load weights, %(compiling).0f to compile, "
    "%(stream).0f to measure, and %(waiting).0f to wait for files, checks and statistics. Its "
    "report took %(report).0f s more"
)


def run(
    config: ConfigDict | str | os.PathLike[str],
    workdir: str | os.PathLike[str],
    intervene: bool = False,
) -> Results:
    """Runs or resumes a study, writes its report, and opens its workdir.

    `config` is a ConfigDict, a config file or a bundled name. A model that fails is logged, and
    listed in the result's `failures`.
    """
    if isinstance(config, str | os.PathLike):
        config = load_config(os.fspath(config))
    if not isinstance(config, ConfigDict):
        raise UsageError(
            f"config is a {type(config).__name__}; give a ConfigDict, a file or a name"
        )
    checked = validated(config, temperature=Workdir(workdir).temperature())
    request_cpu_devices(checked.mesh.cpu_devices)
    request_gpu_memory(of_free=checked.hosts == HostOptions())
    run_and_report(checked, os.fspath(workdir), intervene, show=lambda text: None)
    return Results(workdir)


def _show(text: str) -> None:
    print(text, flush=True)


def run_and_report(
    config: Config, workdir: str, intervene: bool = False, show: Callable[[str], None] = _show
) -> dict[str, str]:
    """Returns the reason for each model that failed."""
    study = Study.of(config, intervene)
    hosts = join(config.hosts)
    names = list(study.sizes)
    # Called before the work, so that a file in the report's way is noticed early.
    target = functools.cache(lambda: destination([Workdir(workdir)], settings=names))
    failures = run_study(study, workdir, hosts, lambda: backend_for(config, workdir), target)
    if hosts.is_leader:
        seconds = Workdir(workdir).manifest.seconds
        start = time.monotonic()
        write_report([workdir], config.report, target(), show, list(failures))
        if seconds:  # unless another run has taken the workdir since
            log.info(_TIME_SPENT, seconds | {"report": time.monotonic() - start})
    return failures
