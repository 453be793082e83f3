"""How much the pick follows a worked example's label, by where that example stands."""

import json
from typing import NamedTuple

import numpy as np

from permsnr_jax.analysis import behaviour
from permsnr_jax.analysis.intervals import Estimate
from permsnr_jax.report.measures.measure import ORDER_EFFECTS, Measure
from permsnr_jax.report.measures.places import Lead, Places, favoured, least_p, place_name
from permsnr_jax.tasks.items import Items
from permsnr_jax.tasks.positions import orders
from permsnr_jax.workdir.answers import Answers


class Pulls(NamedTuple):
    places: Places
    of_last: Estimate


def compute(answers: Answers) -> Pulls | None:
    setting = answers.setting
    leads = {}
    if answers.picks is None or setting.items is not Items.EXAMPLES or not answers.agreement:
        return None
    labels = [
        [answers.index_of(json.loads(k)["answer"]) for k in p.line_values] for p in setting.problems
    ]
    count = len(labels[0])
    for place in range(count):
        at_place = np.take_along_axis(np.array(labels), orders(setting)[..., place], 1)
        picks = answers.where_answered(answers.picks)
        pull, by_ordering = behaviour.pull(picks, at_place, answers.samples)
        p = pull.p_above(0) if pull.value > 0 else pull.negated.p_above(0)
        if not setting.banks:  # each order may have a bias of its own, whichever label is where
            p = max(p, behaviour.p_of_mean(np.sign(pull.value) * by_ordering))
        often = f"{100 * abs(pull.value):.0f} points {'more' if pull.value > 0 else 'less'} often"
        evidence = f"its label is picked {often} for standing there"
        leads[place_name(place, count, "example")] = Lead(pull.value, p, evidence, abs(pull.value))
    return Pulls(Places(leads, "examples' places"), pull.estimate)


MEASURE = Measure(
    ORDER_EFFECTS,
    compute,
    lambda pulls: [{"pull_of_last_example": pulls.of_last}],
    {
        "pull_of_last_example": "The pull of the last example is how much more often the pick is "
        "its label than the label that is last in another order."
    },
    sentences=lambda found, claims: favoured({w: found[w].places for w in found}, claims),
    p=lambda pulls: least_p(pulls.places),
)
