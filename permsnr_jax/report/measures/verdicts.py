"""What is usually reported of a judge (Zheng et al. 2023, Zeng et al. 2024)."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from permsnr_jax.analysis.intervals import Estimate, share_interval
from permsnr_jax.report.measures.measure import Measure, TableSpec
from permsnr_jax.report.phrases import Claims, Who, per_file
from permsnr_jax.tasks.items import Items
from permsnr_jax.workdir.answers import Answers


class Verdicts(NamedTuple):
    same_verdict: Estimate
    first: float
    second: float
    tie: float
    no_verdict: float
    accuracy: Estimate | None
    right_in_both: Estimate | None


def compute(answers: Answers) -> Verdicts | None:
    setting = answers.setting
    picks = answers.picks
    if (
        setting.items is not Items.CANDIDATES
        or picks is None
        or (len(setting.orderings), len(setting.orderings[0])) != (2, 2)
    ):
        return None
    agrees = np.array([len(set(row)) == 1 and None not in row for row in answers.given])
    first, second, tie, none = (float(np.mean(picks == pick)) for pick in (0, 1, 2, -1))
    accuracy = right_in_both = None
    if setting.has_keys:
        accuracy = answers.accuracy
        right_in_both = share_interval(answers.hits[:, 0] & answers.hits[:, 1], answers.samples)
    same = share_interval(agrees, answers.samples)
    return Verdicts(same, first, second, tie, none, accuracy, right_in_both)


def sentences(found: Mapping[Who, Verdicts], claims: Claims) -> Iterator[str]:
    same = {who: [verdicts.same_verdict.value] for who, verdicts in found.items()}
    places = {who: [v.first, v.second, v.tie] for who, v in found.items()}
    form = "{} name the first candidate, {} the second and {} a tie"
    text = (
        f"The share of pairs that get the same verdict in both orders is {per_file(same)}. "
        f"Of all responses, {per_file(places, form, with_scope=False)}."
    )
    if {who.model for who in found} != {who.model for who in claims.results}:
        text += f" That counts only the answers{claims.whom('of', found)}."
    if both := {who: [v.right_in_both.value] for who, v in found.items() if v.right_in_both}:
        text += f" The share that is right in both orders is {per_file(both, with_scope=False)}."
    yield text


MEASURE = Measure(
    TableSpec(
        "verdicts",
        "The judge's verdicts",
        "Same verdict and right in both are shares of all pairs, and a pair that lacks a verdict "
        "counts against them. The other columns are shares of all responses.",
        is_main=True,
    ),
    compute,
    lambda verdicts: [verdicts._asdict()],
    sentences=sentences,
    needs_keys=False,
)
