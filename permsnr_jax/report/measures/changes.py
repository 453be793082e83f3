"""How often the answer changes with the order."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from permsnr_jax.analysis.intervals import Estimate, ratio
from permsnr_jax.report.measures.measure import ORDER_EFFECTS, Measure
from permsnr_jax.report.phrases import Claims, Who, per_file
from permsnr_jax.tasks.items import Items
from permsnr_jax.workdir.answers import WRONG, Answers


class Changes(NamedTuple):
    problems: int  # that got two answers or more
    disagreement: float  # between two of a problem's answers; it does not grow with the orderings
    changing: Estimate | None  # the share of those problems with different answers
    unanswered: float  # the share of the responses
    is_sampled: bool = False
    joins_wrong: bool = False
    compares_words: bool = False
    is_of_pair: bool = False  # a judge has a sentence of its own


def compute(answers: Answers) -> Changes:
    counts = ~np.isnan(answers.changed)
    given = [x for row in answers.given for x in row]
    first = answers.setting.problems[0]
    changing = None
    if counts.any() and not answers.is_sampled:
        changing = ratio(np.nan_to_num(answers.changed), counts, answers.samples).estimate
    return Changes(
        int(counts.sum()),
        1 - answers.agreement.value if answers.agreement else 0,
        changing,
        given.count(None) / len(given),
        answers.is_sampled,
        WRONG in given,
        not (first.right_answers or first.choices) and any(isinstance(x, str) for x in given),
        first.items is Items.CANDIDATES and len(first.lines) == 2,
    )


def sentences(found: Mapping[Who, Changes], claims: Claims) -> Iterator[str]:
    values = {
        w._replace(problems=c.problems): [c.disagreement] for w, c in found.items() if c.problems
    }
    if not values or all(changes.is_of_pair for changes in found.values()):
        return
    text = f"The share of pairs of orderings that get different answers is {per_file(values)}."
    if {who.model for who in values} != {who.model for who in claims.results}:
        text += f" That counts only the answers{claims.whom('of', values)}."
    if any(changes.compares_words for changes in found.values()):
        text += " Without keys or choices, an answer in other words counts as another answer."
    if any(changes.joins_wrong for changes in found.values()):
        text += " Wrong texts that are not among a problem's choices count as one answer."
    if any(changes.unanswered for changes in found.values()):
        shares = {who: [changes.unanswered] for who, changes in found.items()}
        text += (
            " Responses without an answer are left out of that. Their share is "
            f"{per_file(shares, with_scope=False)}."
        )
    if sampled := [who for who, c in found.items() if c.is_sampled and c.disagreement]:
        whose = claims.whom("of", sampled)
        text += f" The responses{whose} were sampled, so they also differ by chance."
    yield text


MEASURE = Measure(
    ORDER_EFFECTS,
    compute,
    lambda found: [{"answer_changes": found.changing, "no_answer": found.unanswered or None}],
    {
        "answer_changes": "Answer changes is the share of problems that get different answers, "
        "among those that get two or more. It grows with the number of orderings.",
        "no_answer": "No answer is the share of responses without one.",
    },
    sentences=sentences,
    needs_keys=False,
)
