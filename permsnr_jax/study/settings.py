"""A config's settings, once it is clear that they can give what it asks for."""

import logging

from permsnr_jax.config.fields import Config
from permsnr_jax.config.limits import check_counts
from permsnr_jax.errors import UsageError
from permsnr_jax.tasks.problem import Setting
from permsnr_jax.tasks.settings import make_settings
from permsnr_jax.workdir.size import Size

log = logging.getLogger(__name__)


def checked_settings(config: Config) -> list[Setting]:
    settings = make_settings(config.task, config.seed, config.prompt)
    if config.report.accuracy == "forced_choice_accuracy" and not config.controls.forced_choice:
        raise UsageError("report.accuracy is forced choice; set controls.forced_choice=True")
    for setting in settings:
        check_size(setting, Size.asked(config, setting))
    return settings


def warn_of_doubts(settings: list[Setting]) -> None:
    for doubt in filter(None, map(Setting.doubt, settings)):
        log.warning("%s", doubt)


def check_size(setting: Setting, size: Size) -> None:
    check_counts(setting.name, size.problems, size.orderings)
    if size.forced_choice and not all(problem.choices for problem in setting.problems):
        raise UsageError('controls.forced_choice needs "choices" in every problem; add them')
    if "question" in size.poolings and not all(p.question or p.after for p in setting.problems):
        raise UsageError('the question pooling needs an "after" in every problem; add it')
