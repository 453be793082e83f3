"""The sentences on whether the order changes the answers. Each model is judged alone."""

import enum
import math
from collections.abc import Container, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from permsnr_jax.report.measures import MEASURES, arguments, missing
from permsnr_jax.report.measures.measure import Measure
from permsnr_jax.report.phrases import ALPHA, Claims, Finding, Who, by_file
from permsnr_jax.workdir.answers import Answers

Results = Mapping[Who, Answers]

_ENOUGH = 30  # problems with two answers, to say that no change is found


class Verdict(enum.Enum):
    """What the order does to a model's answers. Of its results, the first of these counts."""

    CHANGING = "{It} changes the answers{of}."
    ARGUMENTS = "{It} changes the arguments of the calls{of}, but is not shown to change the tool."
    SAMPLED = (
        "Sampling hides whether {it} changes the answers{of}; set sampling.temperature=0 to "
        "find out."
    )
    WITHIN_NOISE = "{It} is not shown to change the answers{of} beyond the server's noise."
    WITHIN_ROUNDING = "{It} is not shown to change the answers{of} beyond rounding."
    FALTERING = "{It} changes whether an answer comes{from_}, but is not shown to change which one."
    STEADY = "{It} is not found to change the answers{of}."
    UNKNOWN = "Too few answers came{from_} to tell whether {it} changes them."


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
    unread = mostly_missing(results, unless=_ENOUGH)
    by_model: dict[tuple[str, str], set[Verdict]] = {}
    for who, answers in results.items():
        by_model.setdefault((who.model, who.condition), set()).add(
            _verdict(answers, who in blind, who in unread)
        )
    for measure, who, p in tests:
        if p <= claims.risk:
            by_model[who.model, who.condition].add(_shown_by(measure))
    verdicts: dict[Verdict, list[Who]] = {verdict: [] for verdict in Verdict}
    for who in results:
        verdicts[
            next(verdict for verdict in Verdict if verdict in by_model[who.model, who.condition])
        ].append(who)
    return Judged(verdicts, sentences)


def _shown_by(measure: Measure[Any]) -> Verdict:
    if measure is missing.MEASURE:
        return Verdict.FALTERING
    return Verdict.ARGUMENTS if measure is arguments.MEASURE else Verdict.CHANGING


def _verdict(answers: Answers, is_blind: bool, is_unread: bool) -> Verdict:
    """From one result's answers, without any test."""
    if not (agreement := answers.agreement):
        return Verdict.UNKNOWN
    calls = arguments.MEASURE.of(answers)
    differs = np.nansum(answers.changed)
    if differs or (calls and calls.changes and calls.changes.value):
        if answers.is_sampled:
            return Verdict.SAMPLED
        if answers.is_served:
            return Verdict.WITHIN_NOISE
        if answers.is_noisy or (is_blind and agreement.value > 0.99):
            return Verdict.WITHIN_ROUNDING
        return Verdict.CHANGING if differs else Verdict.ARGUMENTS
    if is_unread:
        return Verdict.UNKNOWN
    is_certain = not (answers.is_noisy or is_blind)
    return Verdict.FALTERING if is_certain and missing.MEASURE.of(answers) else Verdict.STEADY


def mostly_missing(results: Results, unless: float = math.inf) -> set[Who]:
    """The results of each file in which most of a model's responses have no answer.

    A file is passed over if `unless` of its problems have two answers.
    """
    found = set()
    for settings in by_file({who: who for who in results}).values():
        share = np.concatenate([results[who].is_answered.ravel() for who in settings]).mean()
        compared = sum(np.isfinite(results[who].changed).sum() for who in settings)
        if share < 0.5 and compared < unless:
            found.update(settings)
    return found


def on_verdicts(judged: Judged, claims: Claims) -> Iterator[str]:
    """The first answers the report's question, and the others are its exceptions."""
    nouns = {who.noun for who in claims.results}
    order = f"the order of the {nouns.pop() if len(nouns) == 1 else 'item'}s"
    has_conditions = any(who.condition for who in claims.results)
    excepted = set() if has_conditions else claims.exceptions(judged.verdicts[Verdict.CHANGING])
    for verdict, some in judged.verdicts.items():
        if some and not (verdict is Verdict.STEADY and excepted == {who.model for who in some}):
            whom = {"of": claims.whom("of", some), "from_": claims.whom("from", some)}
            if has_conditions:
                whom = dict.fromkeys(whom, claims.which(some))
            yield Finding(verdict.value.format(It=order.capitalize(), it=order, **whom))
            order = "the order"
