"""The accuracy from the forward order of the needed items to the backward (Chen et al. 2024)."""

import numpy as np

from permsnr_jax.analysis.intervals import difference_interval, share_interval
from permsnr_jax.report.answers import Answers
from permsnr_jax.report.measures.measure import Measure, Row, TableSpec


def compute(answers: Answers) -> list[Row] | None:
    setting, hits, samples = answers.setting, answers.hits, answers.samples
    if setting.design != "tau":
        return None
    distances = answers.distances if answers.needed_distances is None else answers.needed_distances
    taus, first, size = (1 - 2 * distances[0]).round(9), setting.problems[0], {}
    if first.is_generated:
        depth = len(first.needed)
        size = {"depth": depth, "distractors": len(first.lines) // depth - 1}
    rows = []
    for tau in np.unique(taus)[::-1].tolist():
        there = hits[:, taus == tau]
        lead = difference_interval(there, hits[:, taus == 1], samples) if tau < 1 else None
        row = {"tau": tau, "orderings": there.shape[1], "accuracy": share_interval(there, samples)}
        rows.append(size | row | {"less_forward": lead})
    return rows


MEASURE = Measure(
    TableSpec(
        "accuracy_by_tau",
        "Accuracy by the order of the needed items",
        "Kendall's tau is 1 where they come in the order in which they apply, which is called "
        "forward, and -1 in the reverse.",
        is_long=True,
    ),
    compute,
    list,
    {"depth": "Chen et al. 2024 grade each proof. We grade only the final answer."},
)
