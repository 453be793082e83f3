"""Compares each model's results under a condition with those under the first, by problem."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy

from permsnr_jax.analysis.behaviour import agreements
from permsnr_jax.analysis.intervals import Estimate, Ratio, Samples, mean_where_known
from permsnr_jax.analysis.subspaces import snr_difference
from permsnr_jax.report.conditions import paired_problems
from permsnr_jax.report.entries import Collection, Entry
from permsnr_jax.report.phrases import ALPHA, listed
from permsnr_jax.report.render.table import Table, display
from permsnr_jax.report.sections.section import Section

_MOST_SAID = 6


class Difference(NamedTuple):
    entry: Entry
    baseline: Entry
    problems: int
    changes: dict[str, tuple[Estimate, float]]  # by measure, with their p-values


def differences(collection: Collection) -> list[Difference]:
    found = []
    baselines: dict[tuple[str, str, int], Entry] = {}
    for entry in collection.comparable():
        key = entry.model, entry.summary.setting, entry.summary.seed
        baseline = baselines.setdefault(key, entry)
        if baseline is entry or not (pairs := paired_problems(entry.setting, baseline.setting)):
            continue
        changes = {
            name: (ratio.estimate, ratio.p)
            for name, ratio in _of_answers(entry, baseline, pairs, collection.measure)
            if ratio
        }
        if snr := _of_snrs(entry, baseline, pairs):
            changes["snr"] = snr, _p_value(snr)
        found.append(Difference(entry, baseline, len(pairs), changes))
    return found


def _of_answers(
    entry: Entry, baseline: Entry, pairs: Sequence[tuple[int, int]], measure: str
) -> Iterator[tuple[str, Ratio | None]]:
    answers, before = entry.marked_as(measure), baseline.marked_as(measure)
    if not (answers and before):
        return
    numbers, partners = np.transpose(pairs)
    samples = Samples(np.take(answers.samples.numbers, numbers), answers.samples.stories_each)
    if entry.setting.has_keys:
        gains = answers.hits.mean(1)[numbers] - before.hits.mean(1)[partners]
        yield "accuracy", mean_where_known(gains, samples, -1)
    gains = agreements(answers.given)[numbers] - agreements(before.given)[partners]
    yield "agreement", mean_where_known(gains, samples, -1)


def _of_snrs(entry: Entry, baseline: Entry, pairs: Sequence[tuple[int, int]]) -> Estimate | None:
    """The difference of the SNRs, with an interval from leaving out one story at a time.

    A shared story is left out of both results at once. Any other changes only its own result.
    """
    snrs = entry.summary.snr, baseline.summary.snr
    if snrs[0] is None or snrs[1] is None:
        return None
    if not (entry.controls and baseline.controls):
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
    found = collection.derived(differences)
    rows: list[dict[str, Any]] = [
        entry.who
        | {"less": baseline.setting.name, "problems": problems}
        | {name: estimate for name, (estimate, _) in changes.items()}
        for entry, baseline, problems, changes in found
    ]
    note = (
        "Each value is that of the setting less that of the one beside it. The accuracy, over all "
        "orderings, and the agreement are paired on the problems that both have."
    )
    return [Table("comparison", "Differences between the conditions", rows, note)]


def sentences(collection: Collection) -> Iterator[str]:
    found = collection.derived(differences)
    tests = sum(len(difference.changes) for difference in found)
    texts = []
    for entry, baseline, _, changes in sorted(found, key=lambda difference: -difference.problems):
        clear = [
            f"the {name.replace('snr', 'SNR')} is {'higher' if change.value > 0 else 'lower'} by "
            + (
                display(abs(change.value))
                if name == "snr"
                else f"{100 * abs(change.value):.1f} points"
            )
            for name, (change, p) in changes.items()
            if p <= ALPHA / tests
        ]
        if clear:
            texts.append(
                f"For {entry.short_name}, {listed(clear)} in {entry.setting.name} than in "
                f"{baseline.setting.name}."
            )
    if len(texts) > _MOST_SAID:
        yield " ".join([*texts[:_MOST_SAID], "The table of differences has the others."])
    elif tests:
        yield " ".join(
            [*texts, f"No {'other ' if texts else ''}difference between the conditions is shown."]
        )


SECTION = Section(
    "comparison",
    "What differs between the conditions?",
    ("comparison",),
    main_tables=tables,
    sentences=sentences,
    joins_workdirs=True,
)
