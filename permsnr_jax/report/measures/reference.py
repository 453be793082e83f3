"""The reference ordering against the others, and the effect of the distance from it."""

from typing import NamedTuple

import numpy as np

from permsnr_jax.analysis import behaviour
from permsnr_jax.analysis.intervals import Estimate, Ratio, estimate_of, known_share
from permsnr_jax.report.measures.measure import ANSWERED_ONLY, Measure, Row, TableSpec
from permsnr_jax.tasks.items import Items
from permsnr_jax.workdir.answers import Answers


class Gains(NamedTuple):
    means: dict[str, float | None]
    effects: dict[str, Ratio | None]
    agreement: Estimate | None
    stands_in: bool  # these tests replace the spread's, which needs shared orderings


def compute(answers: Answers) -> Gains:
    agreement = None if answers.is_sampled else estimate_of(answers.agreement)
    if not answers.setting.has_keys:
        return Gains({}, {}, agreement, False)
    setting = answers.setting
    hits = answers.hits
    flat = np.zeros(answers.hits.shape)
    # A distance from the reference means nothing where the reference is arbitrary.
    is_graded = setting.design.is_drawn and setting.items is not Items.EXAMPLES
    in_order = flat if answers.needed_distances is None else answers.needed_distances == 0
    distances = answers.distances if is_graded else flat
    return Gains(
        {"reference": known_share(hits[:, 0]), "shuffled": known_share(hits[:, 1:])},
        behaviour.order_effects(hits, distances, in_order, answers.samples),
        agreement,
        answers.is_sampled and bool(setting.banks),
    )


def rows(gains: Gains) -> list[Row]:
    effects = {name: effect and effect.estimate for name, effect in gains.effects.items()}
    return [{**gains.means, **effects, "agreement": gains.agreement}]


def p_value(gains: Gains) -> float | None:
    tests = [effect.p for effect in gains.effects.values() if effect]
    return len(tests) * min(tests) if gains.stands_in and tests else None


MEASURE = Measure(
    TableSpec("invariance", "The reference against the other orderings", ANSWERED_ONLY),
    compute,
    rows,
    {
        "slope_on_distance": "The slope is the change in accuracy from an ordering like the "
        "reference to its reverse.",
        "in_order_gain": "The in-order gain compares the shuffles that keep the needed items in "
        "order with the rest.",
        "agreement": "Agreement is how often two orderings of a problem get the same answer.",
    },
    p=p_value,
    needs_keys=False,
)
