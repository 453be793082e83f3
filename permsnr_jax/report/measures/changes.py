"""How often the answer changes with the order."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from permsnr_jax.analysis.intervals import (
    Ratio,
    estimate_of,
    mean_where_known,
    pooled,
)
from permsnr_jax.report.measures.measure import ORDER_EFFECTS, Measure, Row
from permsnr_jax.report.phrases import Claims, Finding, Who, some_of
from permsnr_jax.workdir.answers import WRONG, Answers


class Changes(NamedTuple):
    changing: Ratio | None  # of the problems that got two answers or more
    agreement: Ratio | None  # between two of a problem's answers
    unanswered: float  # the share of the responses
    is_sampled: bool
    joins_wrong: bool
    compares_words: bool
    is_of_pair: bool  # a judge has a sentence of its own


def compute(answers: Answers) -> Changes:
    given = [x for row in answers.given for x in row]
    first = answers.setting.problems[0]
    return Changes(
        mean_where_known(answers.changed, answers.samples),
        answers.agreement,
        given.count(None) / len(given),
        answers.is_sampled,
        WRONG in given,
        not (first.right_answers or first.choices) and any(isinstance(x, str) for x in given),
        answers.setting.is_judged_pair,
    )


def joined(parts: list[Changes]) -> Changes:
    return parts[0]._replace(
        changing=pooled(part.changing for part in parts),
        agreement=pooled(part.agreement for part in parts),
        joins_wrong=any(part.joins_wrong for part in parts),
        is_of_pair=all(part.is_of_pair for part in parts),
    )


def sentences(found: Mapping[Who, Changes], claims: Claims) -> Iterator[str]:
    counts = {}
    differing = {}
    for who, changes in found.items():
        if changes.changing and changes.agreement and not changes.is_of_pair:
            problems = changes.changing.totals.sum()
            differing[who._replace(problems=int(problems))] = [1 - changes.agreement.value]
            if not changes.is_sampled:
                counts[who] = changes.changing.value, changes.changing.counts.sum(), problems
    if counts:
        unit = "request" if next(iter(counts)).noun == "tool" else "problem"
        figures = claims.figures(counts, some_of(unit), with_scope=False)
        is_partial = any(round(counts[who][2]) < who.problems for who in counts)
        among = ", among those with two answers or more" if is_partial else ""
        text = f"The answer changes in {figures}{among}."
        yield Finding(text) if any(share for share, _, _ in counts.values()) else text
    if not differing:
        return
    text = (
        "The chance that two orderings of a problem get different answers is "
        f"{claims.figures(differing)}."
    )
    if any(changes.compares_words for changes in found.values()):
        text += " Without keys or choices, an answer in other words counts as another answer."
    if any(changes.joins_wrong for changes in found.values()):
        text += " Wrong texts that are not among a problem's choices count as one answer."
    if sampled := [who for who, changes in found.items() if changes.is_sampled]:
        whose = claims.whom("of", sampled)
        text += f" The responses{whose} were sampled, so they also differ by chance."
    yield text


def rows(changes: Changes) -> list[Row]:
    changing = None if changes.is_sampled else estimate_of(changes.changing)
    return [{"answer_changes": changing, "no_answer": changes.unanswered or None}]


MEASURE = Measure(
    ORDER_EFFECTS,
    compute,
    rows,
    {
        "answer_changes": "Answer changes is the share of problems that get different answers, "
        "among those that get two or more. It grows with the number of orderings.",
        "no_answer": "No answer is the share of responses without one.",
    },
    sentences=sentences,
    needs_keys=False,
    joined=joined,
)
