"""Compares each model's results under a condition with those under the first, by problem."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy

from permsnr_jax.analysis.behaviour import agreements
from permsnr_jax.analysis.intervals import (
    Estimate,
    Ratio,
    Samples,
    difference,
    estimate_of,
    pooled,
)
from permsnr_jax.analysis.subspaces import snr_difference
from permsnr_jax.report.conditions import paired_problems
from permsnr_jax.report.entries import Collection, Entry, by_model_and_file
from permsnr_jax.report.measures.verdicts import same_verdict
from permsnr_jax.report.phrases import ALPHA, Finding, listed, points
from permsnr_jax.report.render.table import Table, display
from permsnr_jax.report.sections.section import Section
from permsnr_jax.workdir.answers import Answers

_WORDS = {
    "accuracy": "the accuracy",
    "agreement": "the agreement between orderings",
    "first_place": "the first place's share",
    "no_answer": "the share without an answer",
}


class Difference(NamedTuple):
    entry: Entry
    baseline: Entry
    problems: int
    changes: dict[str, Ratio | None]  # by measure
    snr: Estimate | None


def differences(collection: Collection) -> list[Difference]:
    found = []
    baselines: dict[tuple[str, str, int], Entry] = {}
    for entry in collection.comparable():
        key = entry.model, entry.summary.setting, entry.summary.seed
        baseline = baselines.setdefault(key, entry)
        if baseline is entry or not (pairs := paired_problems(entry.setting, baseline.setting)):
            continue
        answers, before = (e.marked_as(collection.measure) for e in (entry, baseline))
        changes = _of_answers(answers, before, pairs) if answers and before else {}
        found.append(
            Difference(entry, baseline, len(pairs), changes, _of_snrs(entry, baseline, pairs))
        )
    return found


def _of_answers(
    answers: Answers, before: Answers, pairs: Sequence[tuple[int, int]]
) -> dict[str, Ratio | None]:
    numbers, partners = np.transpose(pairs)
    samples = Samples(np.take(answers.samples.numbers, numbers), answers.samples.stories_each)
    is_counted = [answers.is_answered[numbers], before.is_answered[partners]]
    if is_counted[0].shape == is_counted[1].shape:  # more examples have more orderings
        is_counted = [is_counted[0] & is_counted[1]] * 2
    now, then = (
        _by_problem(answers, numbers, is_counted[0]),
        _by_problem(before, partners, is_counted[1]),
    )
    changes = {name: difference(now[name], then[name], samples) for name in now if name in then}
    if not (now["no_answer"].any() or then["no_answer"].any()):
        del changes["no_answer"]
    return changes


def _by_problem(
    answers: Answers, numbers: np.ndarray, is_counted: np.ndarray
) -> dict[str, np.ndarray]:
    """Each measure of those problems, from the prompts that count."""
    setting = answers.setting
    found = {}
    if setting.has_keys:
        found["accuracy"] = np.where(is_counted, answers.hits[numbers], np.nan)
    given = []
    for number, counted_row in zip(numbers, is_counted, strict=True):
        given.append(list(itertools.compress(answers.given[number], counted_row)))
    found["agreement"] = agreements(given)
    if setting.is_judged_pair:
        found["same_verdict"] = same_verdict(answers)[numbers]
    if setting.items.are_choices and answers.picks is not None:
        picks = answers.picks[numbers]
        names_place = is_counted & (picks >= 0) & (picks < len(setting.orderings[0]))
        found["first_place"] = np.where(names_place, picks == 0, np.nan)
    return found | {"no_answer": ~answers.is_answered[numbers]}


def _of_snrs(entry: Entry, baseline: Entry, pairs: Sequence[tuple[int, int]]) -> Estimate | None:
    """The difference of the SNRs, with an interval from leaving out one story at a time.

    A shared story is left out of both results at once. Any other changes only its own result.
    """
    snrs = entry.summary.snr, baseline.summary.snr
    if snrs[0] is None or snrs[1] is None:
        return None
    if not (entry.controls and baseline.controls) or any(
        e.summary.unrendered for e in (entry, baseline)
    ):
        return Estimate(snrs[0] - snrs[1])
    without = entry.controls.left_out
    without_before = dict(enumerate(baseline.controls.left_out))
    units = [s.samples if s.banks else s.stories for s in (entry.setting, baseline.setting)]
    partners = {units[0][number]: units[1][partner] for number, partner in pairs}
    rows = [
        (value, without_before.pop(partners.get(unit, -1), snrs[1]))
        for unit, value in enumerate(without)
    ]
    rows += [(snrs[0], value) for value in without_before.values()]
    return snr_difference(*np.transpose([snrs, *rows])) if rows else Estimate(snrs[0] - snrs[1])


def _p_value(estimate: Estimate) -> float:
    """A two-sided p-value, from the margin on the side of the interval that faces zero."""
    end = estimate.low if estimate.value > 0 else estimate.high
    if end is None or end == estimate.value:
        return 1
    return float(2 * scipy.special.ndtr(-1.96 * estimate.value / (estimate.value - end)))


def tables(collection: Collection) -> list[Table]:
    rows = []
    for entry, baseline, problems, changes, snr in collection.derived(differences):
        row = entry.who | {"less": baseline.setting.name, "problems": problems}
        rows.append(row | {name: estimate_of(changes[name]) for name in changes} | {"snr": snr})
    note = (
        "Each value is that of the setting less that of the one beside it. The accuracy, the "
        "agreement and the first place's share of the picks count the prompts that have an answer "
        "in both. A judge's same verdict counts all pairs, so it also falls where a verdict is "
        "cut off or unreadable."
    )
    return [Table("comparison", "Differences between the conditions", rows, note)]


def sentences(collection: Collection) -> Iterator[str]:
    groups = by_model_and_file((found.entry, found) for found in collection.derived(differences))
    by_size = sorted(groups.values(), key=lambda parts: -sum(part.problems for part in parts))
    tested = [list(_tested(parts)) for parts in by_size]
    tests = sum(map(len, tested))
    is_any_clear = False
    for (first, *_), changes in zip(by_size, tested, strict=True):
        if clear := [text for text, p in changes if p <= ALPHA / tests]:
            is_any_clear = True
            yield Finding(
                f"For {first.entry.short_name}, {listed(clear)} in {first.entry.file} than in "
                f"{first.baseline.file}."
            )
    if is_any_clear:
        yield "No other difference between the conditions is shown."
    elif tests:
        yield Finding("No difference between the conditions is shown.")


def _tested(parts: Sequence[Difference]) -> Iterator[tuple[str, float]]:
    """Each change over a whole file, in words and with its p-value."""
    for name, words in _WORDS.items():
        if change := pooled(part.changes.get(name) for part in parts):
            yield (
                f"{words} is {_direction(change.value)} by {points(change.value)} points",
                change.p,
            )
    if snr := max(parts, key=lambda part: part.problems).snr:
        yield f"the SNR is {_direction(snr.value)} by {display(abs(snr.value))}", _p_value(snr)


def _direction(change: float) -> str:
    return "higher" if change > 0 else "lower"


SECTION = Section(
    "comparison",
    "What differs between the conditions?",
    ("comparison",),
    main_tables=tables,
    sentences=sentences,
    joins_workdirs=True,
)
