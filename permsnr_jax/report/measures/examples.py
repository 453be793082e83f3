"""How much the pick follows a worked example's label, by where that example stands."""

import json

import numpy as np

from permsnr_jax.analysis import behaviour
from permsnr_jax.analysis.intervals import Estimate
from permsnr_jax.report.answers import Answers
from permsnr_jax.report.measures.measure import ORDER_EFFECTS, Measure
from permsnr_jax.tasks.positions import orders


def compute(answers: Answers) -> Estimate | None:
    setting = answers.setting
    if answers.picks is None or not setting.problems[0].of_shots:
        return None
    labels = [[answers.index_of(json.loads(k)["answer"]) for k in p.keys] for p in setting.problems]
    last = np.take_along_axis(np.array(labels), orders(setting)[..., -1], 1)
    return behaviour.pull_of_last(answers.picks, last, answers.samples)


MEASURE = Measure(
    ORDER_EFFECTS,
    compute,
    lambda pull: [{"pull_of_last_example": pull}],
    {
        "pull_of_last_example": "The pull of the last example is how much more often the pick is "
        "its label than the label that is last in another order."
    },
)
