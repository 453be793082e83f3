"""How often the answer changes with the order."""

from permsnr_jax.analysis.intervals import Estimate, share_interval
from permsnr_jax.report.answers import Answers
from permsnr_jax.report.measures.measure import ORDER_EFFECTS, Measure


def compute(answers: Answers) -> Estimate | None:
    return None if answers.is_sampled else share_interval(answers.changed, answers.samples)


MEASURE = Measure(
    ORDER_EFFECTS,
    compute,
    lambda changes: [{"answer_changes": changes}],
    {"answer_changes": "Answer changes is the share of problems that get more than one answer."},
)
