"""The sentences on whether the order changes the answers. Each model is judged alone."""

import enum
from collections.abc import Container, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from permsnr_jax.report.measures import MEASURES, missing
from permsnr_jax.report.phrases import ALPHA, Claims, Finding, Who, by_file
from permsnr_jax.workdir.answers import Answers

Results = Mapping[Who, Answers]


class Verdict(enum.Enum):
    """What the order does to a model's answers. Of its results, the first of these counts."""

    CHANGING = "{It} changes the answers{of}."
    SAMPLED = (
        "Sampling hides whether {it} changes the answers{of}; set sampling.temperature=0 to "
        "find out."
    )
    WITHIN_NOISE = "{It} is not shown to change the answers{of} beyond the server's noise."
    WITHIN_ROUNDING = "{It} is not shown to change the answers{of} beyond rounding."
    FALTERING = "{It} changes whether an answer comes{from_}, but is not found to change which one."
    STEADY = "{It} is not found to change the answers{of}."
    UNKNOWN = "Too few responses{of} have an answer to tell whether {it} changes it."


class Judged(NamedTuple):
    verdicts: dict[Verdict, list[Who]]
    sentences: list[str]


def judge(results: Results, blind: Container[Who] = ()) -> Judged:
    """Where the states are `blind` to the order, even float32's rounding may change answers."""
    measures = [measure for measure in MEASURES if measure.table.section == "order"]
    by_measure = [measure.of_all(results) for measure in measures]
    tests = []
    for measure, found in zip(measures, by_measure, strict=True):
        tests += [(measure, who, p) for who in found if (p := measure.p(found[who])) is not None]
    claims = Claims(results, ALPHA / max(len(tests), 1))
    sentences: list[str] = []
    for measure, found in zip(measures, by_measure, strict=True):
        sentences += measure.sentences(found, claims) if found else ()
    clear = [(measure, who.model) for measure, who, p in tests if p <= claims.risk]
    changing = {model for measure, model in clear if measure is not missing.MEASURE}
    faltering = {model for measure, model in clear if measure is missing.MEASURE}
    unread = mostly_missing(results)
    by_model: dict[str, set[Verdict]] = {}
    for who, answers in results.items():
        verdict = _verdict(answers, who in blind, who.model in faltering, who in unread)
        by_model.setdefault(who.model, set()).add(
            Verdict.CHANGING if who.model in changing else verdict
        )
    verdicts: dict[Verdict, list[Who]] = {verdict: [] for verdict in Verdict}
    for who in results:
        verdicts[next(verdict for verdict in Verdict if verdict in by_model[who.model])].append(who)
    return Judged(verdicts, sentences)


def _verdict(answers: Answers, is_blind: bool, falters: bool, is_unread: bool) -> Verdict:
    """From one result's answers, where no test shows that the order changes them."""
    agreement = answers.agreement
    if agreement and np.nansum(answers.changed):
        if answers.is_sampled:
            return Verdict.SAMPLED
        if answers.is_served:
            return Verdict.WITHIN_NOISE
        is_doubtful = answers.is_noisy or (is_blind and agreement.value > 0.99)
        return Verdict.WITHIN_ROUNDING if is_doubtful else Verdict.CHANGING
    if is_unread or not agreement:
        return Verdict.UNKNOWN
    is_certain = not (answers.is_noisy or is_blind) and missing.MEASURE.of(answers)
    return Verdict.FALTERING if falters or is_certain else Verdict.STEADY


def mostly_missing(results: Results) -> set[Who]:
    """The results of each file in which most of a model's responses have no answer."""
    found = set()
    for settings in by_file({who: who for who in results}).values():
        if np.concatenate([results[who].is_answered.ravel() for who in settings]).mean() < 0.5:
            found.update(settings)
    return found


def on_verdicts(judged: Judged, claims: Claims) -> Iterator[str]:
    """The first answers the report's question, and the others are its exceptions."""
    nouns = {who.noun for who in claims.results}
    order = f"the order of the {nouns.pop() if len(nouns) == 1 else 'item'}s"
    excepted = claims.exceptions(judged.verdicts[Verdict.CHANGING])
    for verdict, some in judged.verdicts.items():
        if some and not (verdict is Verdict.STEADY and excepted == {who.model for who in some}):
            whom = {"of": claims.whom("of", some), "from_": claims.whom("from", some)}
            yield Finding(verdict.value.format(It=order.capitalize(), it=order, **whom))
            order = "the order"
