"""The accuracy with the needed item at either end, against that in between (Liu et al. 2023)."""

from permsnr_jax.analysis.intervals import Estimate, difference_interval
from permsnr_jax.report.answers import Answers
from permsnr_jax.report.measures.measure import ORDER_EFFECTS, Measure


def compute(answers: Answers) -> Estimate | None:
    hits = answers.hits
    if answers.setting.design != "positions" or hits.shape[1] < 3:
        return None
    return difference_interval(hits[:, [0, -1]], hits[:, 1:-1], answers.samples)


MEASURE = Measure(
    ORDER_EFFECTS,
    compute,
    lambda lead: [{"ends_less_middle": lead}],
    {
        "ends_less_middle": "The ends are the first and last positions, and the middle is all "
        "between."
    },
)
