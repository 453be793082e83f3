"""The accuracy with the needed item at either end, against that in between (Liu et al. 2023)."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from permsnr_jax.analysis.intervals import Ratio, difference
from permsnr_jax.report.measures.measure import ORDER_EFFECTS, Measure
from permsnr_jax.report.phrases import Claims, Who, per_file
from permsnr_jax.workdir.answers import Answers


class Ends(NamedTuple):
    at_ends: float
    lead: Ratio  # over the middle


def compute(answers: Answers) -> Ends | None:
    hits = answers.hits
    if not answers.setting.design.places_needed or hits.shape[1] < 3:
        return None
    ends = hits[:, [0, -1]]
    return Ends(float(ends.mean()), difference(ends, hits[:, 1:-1], answers.samples))


def sentences(found: Mapping[Who, Ends], claims: Claims) -> Iterator[str]:
    values = {who: (ends.at_ends, ends.at_ends - ends.lead.value) for who, ends in found.items()}
    form = (
        f"{{}} with the needed {next(iter(found)).noun} first or last, and {{}} with it in between"
    )
    leads = {who: (ends.lead.value, ends.lead.p) for who, ends in found.items()}
    yield f"The accuracy is {per_file(values, form)}. The former is {claims.clearly(leads)}."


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
