"""--mode=report: scores saved responses again, and rebuilds the report."""

import dataclasses
import functools
import logging
from collections.abc import Collection, Sequence

from permsnr_jax.config.fields import Config, ReportOptions
from permsnr_jax.config.reading import build
from permsnr_jax.errors import UsageError, one_line
from permsnr_jax.report.build import write_report
from permsnr_jax.report.gather import is_named, open_compatible
from permsnr_jax.workdir.manifest import Workdir
from permsnr_jax.workdir.refresh import refresh

log = logging.getLogger(__name__)

_READ = ("report.", "models", "controls.snr", "mesh.cpu_devices")


def run_report(
    config: Config, paths: Sequence[str], output: str | None, flags: Collection[str]
) -> None:
    """`flags` names the fields that were set on the command line."""
    workdirs = open_compatible(paths)
    options = _options(config, workdirs, flags)
    if unread := [name for name in flags if not name.startswith(_READ)]:
        log.warning("a report shows what was run, whatever %s may say", " or ".join(unread))
    for workdir in workdirs:
        refresh(workdir, config.controls.snr)
    write_report(paths, options, output, functools.partial(print, flush=True))


def _options(config: Config, workdirs: Sequence[Workdir], flags: Collection[str]) -> ReportOptions:
    """What the runs were configured with holds, unless it is set again."""
    options = config.report
    recorded = [build(ReportOptions, w.manifest["config"]["report"], "report.") for w in workdirs]
    known = [*{m: None for w in workdirs for m in w.manifest["models"] | w.manifest["failures"]}]
    only = config.models if "models" in flags else ()
    for field, names in {"models": only, "report.exclude": options.exclude}.items():
        for name in names:
            if not any(is_named(model, name) for model in known):
                choices = one_line(", ".join(known))
                raise UsageError(f"{field} names {name}, which has no results; use {choices}")
    exclude = options.exclude
    if not exclude and not only and "report.exclude" not in flags:
        exclude = tuple(name for each in recorded for name in each.exclude)
    others = [m for m in known if only and not any(is_named(m, name) for name in only)]
    return dataclasses.replace(
        options,
        accuracy=recorded[0].accuracy if options.accuracy == "auto" else options.accuracy,
        sizes=tuple(pair for each in (*recorded, options) for pair in each.sizes),
        families=tuple(pair for each in (*recorded, options) for pair in each.families),
        exclude=(*exclude, *others),
    )
