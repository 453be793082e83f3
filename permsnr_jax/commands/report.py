"""--mode=report: scores saved responses again, and rebuilds the report."""

import dataclasses
import functools
import logging
from collections.abc import Collection, Sequence

from permsnr_jax.config.fields import UNMEASURED, Config, ReportOptions
from permsnr_jax.config.reading import build, by_field
from permsnr_jax.errors import UsageError, one_line
from permsnr_jax.report.build import destination, write_report
from permsnr_jax.report.gather import is_named, open_compatible
from permsnr_jax.workdir.lock import LockError
from permsnr_jax.workdir.reading import Workdir
from permsnr_jax.workdir.refresh import refresh
from permsnr_jax.workdir.store import locked

log = logging.getLogger(__name__)

_FREE = ("models", "controls.snr", *UNMEASURED)  # these may differ from the run's


def run_report(
    config: Config, paths: Sequence[str], output: str | None, flags: Collection[str]
) -> None:
    """`flags` names the fields that were set on the command line."""
    workdirs = open_compatible(paths)
    only = config.models if "models" in flags else ()
    known = [*{m: None for w in workdirs for m in (*w.manifest.models, *w.manifest.failures)}]
    for field, names in {"models": only, "report.exclude": config.report.exclude}.items():
        for name in names:
            if not any(is_named(model, name) for model in known):
                choices = one_line(", ".join(known))
                raise UsageError(f"{field} names {name}, which has no results; use {choices}")
    _refuse_changes(config, workdirs, flags)
    target = destination(workdirs, output)
    for workdir in workdirs:
        try:
            with locked(workdir.path) as store, store.listed_once():
                refresh(store, config.controls.snr)
        except LockError as error:
            cause = str(error).partition(";")[0]
            log.warning("%s, so its results are reported as they are stored", cause)
    options = _with_recorded(config.report, workdirs, flags)
    write_report(paths, options, target, functools.partial(print, flush=True), only=only)


def _refuse_changes(config: Config, workdirs: Sequence[Workdir], flags: Collection[str]) -> None:
    """Refuses flags that differ from the run's. Of a config file, only the marking is checked."""
    wanted, usual = by_field(config), by_field(Config())
    runs = [by_field(build(Config, workdir.manifest.config)) for workdir in workdirs]
    runs += [run | workdir.manifest.fixed for run, workdir in zip(runs, workdirs, strict=True)]
    marking = [name for name in ("task.score", "task.pattern") if wanted[name] != usual[name]]
    for name in (*flags, *marking):
        if not name.startswith(_FREE) and all(run[name] != wanted[name] for run in runs):
            raise UsageError(
                f"a report shows what was run, with {name} = {one_line(repr(runs[0][name]), 60)}; "
                "drop that field, or drop --mode=report to run the study with it"
            )


def _with_recorded(
    options: ReportOptions, workdirs: Sequence[Workdir], flags: Collection[str]
) -> ReportOptions:
    """Uses the report options that the runs recorded, unless they are set again."""
    recorded = [build(ReportOptions, w.manifest.config["report"], "report.") for w in workdirs]
    has_own_models = "models" in flags or "report.exclude" in flags
    excluded = (
        () if has_own_models else tuple(name for report in recorded for name in report.exclude)
    )
    return dataclasses.replace(
        options,
        accuracy=recorded[0].accuracy if options.accuracy == "auto" else options.accuracy,
        sizes=tuple(pair for report in (*recorded, options) for pair in report.sizes),
        families=tuple(pair for report in (*recorded, options) for pair in report.families),
        exclude=options.exclude or excluded,
        by=options.by if "report.by" in flags else options.by or recorded[0].by,
    )
