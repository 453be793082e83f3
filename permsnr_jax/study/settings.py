"""A config's settings, once it is clear that they can give what it asks for."""

import logging

from permsnr_jax.config.fields import Config
from permsnr_jax.config.limits import check_counts
from permsnr_jax.errors import UsageError
from permsnr_jax.tasks.problem import Setting
from permsnr_jax.tasks.problem_file import Skipped
from permsnr_jax.tasks.records import MisnamedError
from permsnr_jax.tasks.settings import make_settings
from permsnr_jax.workdir.manifest import Workdir
from permsnr_jax.workdir.size import Size

log = logging.getLogger(__name__)


def checked_settings(
    config: Config, workdir: str | None = None, skipped: Skipped | None = None
) -> list[Setting]:
    try:
        settings = make_settings(config.task, config.seed, config.prompt, skipped)
    except MisnamedError:  # earlier releases read such a file, and their workdirs must resume
        if not (settings := Workdir(workdir).settings_made_by(config) if workdir else []):
            raise
        log.info("%s is not read again: the workdir's own problems are used", config.task.file)
    if config.report.accuracy == "forced_choice_accuracy" and not config.controls.forced_choice:
        raise UsageError("report.accuracy is forced choice; set controls.forced_choice=True")
    for setting in settings:
        check_size(setting, Size.asked(config, setting))
    return settings


def remark_on(settings: list[Setting]) -> None:
    for remark in filter(None, map(Setting.remark, settings)):
        log.info("%s", remark)


def check_size(setting: Setting, size: Size) -> None:
    check_counts(setting.name, size.problems, size.orderings)
    if size.forced_choice and not all(problem.choices for problem in setting.problems):
        raise UsageError('controls.forced_choice needs "choices" in every problem; add them')
    if "question" in size.poolings and not all(p.question or p.after for p in setting.problems):
        raise UsageError('the question pooling needs an "after" in every problem; add it')
