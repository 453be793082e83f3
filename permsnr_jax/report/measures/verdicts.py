"""What is usually reported of a judge (Zheng et al. 2023, Zeng et al. 2024)."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from permsnr_jax.analysis.intervals import Estimate, estimate_of, share_interval
from permsnr_jax.report.measures.measure import Measure, TableSpec
from permsnr_jax.report.phrases import Claims, Finding, Who, counted, percent, percents
from permsnr_jax.workdir.answers import Answers


class Verdicts(NamedTuple):
    same_verdict: Estimate | None
    agreement: Estimate | None
    first: float
    second: float
    tie: float
    no_verdict: float
    accuracy: Estimate | None
    right_in_both: Estimate | None
    pairs_with_both: int
    withheld: float | None


def same_verdict(answers: Answers) -> np.ndarray:
    """For each pair, as judges' papers count it: a missing verdict is not the same."""
    is_counted = np.isfinite(answers.marks).all(1)
    return np.where(is_counted, answers.changed == 0, np.nan)


def compute(answers: Answers) -> Verdicts | None:
    is_counted = np.isfinite(answers.marks)
    if not answers.setting.is_judged_pair or answers.picks is None or not is_counted.any():
        return None
    picks = answers.picks[is_counted]
    first, second, tie, none = (float(np.mean(picks == pick)) for pick in (0, 1, 2, -1))
    right_in_both = None
    if answers.setting.has_keys:
        right_in_both = share_interval(answers.marks.prod(1), answers.samples)
    return Verdicts(
        share_interval(same_verdict(answers), answers.samples),
        estimate_of(answers.agreement),
        first,
        second,
        tie,
        none,
        estimate_of(answers.accuracy),
        right_in_both,
        int(answers.is_answered.all(1).sum()),
        float(np.mean(~is_counted)) or None,
    )


def consistency(found: Mapping[Who, Verdicts], claims: Claims) -> Iterator[str]:
    """It answers a judge's own question, so it opens the report."""
    same = {who: (v.agreement.value, v.pairs_with_both) for who, v in found.items() if v.agreement}
    if same:
        figures = claims.figures(
            same, lambda share, pairs: f"{percent(share)} of {counted(round(pairs), 'pair')}", False
        )
        is_partial = any(pairs < who.problems for who, (_, pairs) in same.items())
        among = ", among those that have two verdicts" if is_partial else ""
        yield Finding(f"The verdict is the same in both orders in {figures}{among}.")


def sentences(found: Mapping[Who, Verdicts], claims: Claims) -> Iterator[str]:
    places = {who: [v.first, v.second, v.tie] for who, v in found.items()}
    yield (
        "The shares of the responses that name the first candidate, the second and a tie are "
        f"{claims.figures(places, percents('{}/{}/{}'), with_scope=False)}."
    )
    if both := {who: [v.right_in_both.value] for who, v in found.items() if v.right_in_both}:
        yield f"The share that is right in both orders is {claims.figures(both, with_scope=False)}."


MEASURE = Measure(
    TableSpec(
        "verdicts",
        "The judge's verdicts",
        "Same verdict and right in both are shares of all pairs, as papers give them, and a pair "
        "that lacks a verdict counts against them. Agreement is the same verdict among the pairs "
        "with both. The other columns are shares of all responses. Withheld ones count nowhere "
        "else.",
        is_main=True,
    ),
    compute,
    lambda verdicts: [verdicts._asdict()],
    sentences=sentences,
    needs_keys=False,
)
