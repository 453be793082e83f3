"""The accuracy with the needed item at either end, against that in between (Liu et al. 2023)."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from permsnr_jax.analysis.intervals import Ratio, difference, known_mean, paired_means
from permsnr_jax.report.measures.measure import ORDER_EFFECTS, Measure
from permsnr_jax.report.phrases import Claims, Finding, Who, percents
from permsnr_jax.workdir.answers import Answers


class Ends(NamedTuple):
    at_ends: float
    lead: Ratio  # over the middle


def compute(answers: Answers) -> Ends | None:
    hits = answers.hits
    if not answers.setting.design.places_needed or hits.shape[1] < 3:
        return None
    ends = hits[:, [0, -1]]
    middle = hits[:, 1:-1]
    lead = difference(ends, middle, answers.samples)
    return Ends(known_mean(paired_means(ends, middle)[0]), lead) if lead else None


def sentences(found: Mapping[Who, Ends], claims: Claims) -> Iterator[str]:
    values = {who: (ends.at_ends, ends.at_ends - ends.lead.value) for who, ends in found.items()}
    leads = {who: (ends.lead.value, ends.lead.p) for who, ends in found.items()}
    yield Finding(
        f"With the needed {next(iter(found)).noun} at an end and in between, the accuracy is "
        f"{claims.figures(values, percents('{} against {}'), with_scope=False)}. "
        f"The former is {claims.clearly(leads)}."
    )


MEASURE = Measure(
    ORDER_EFFECTS,
    compute,
    lambda ends: [{"ends_less_middle": ends.lead.estimate}],
    {
        "ends_less_middle": "The ends are the first and last positions, and the middle is all "
        "between."
    },
    sentences=sentences,
    p=lambda ends: ends.lead.p,
)
