"""--mode=report: scores saved responses again, and rebuilds the report."""

import functools
from collections.abc import Sequence

from permsnr_jax.config.fields import Config
from permsnr_jax.report.build import rescore, write_report


def run_report(config: Config, workdirs: Sequence[str], output: str | None) -> None:
    rescore(workdirs, config.controls.snr)
    write_report(workdirs, config.report, output, functools.partial(print, flush=True))
