"""A whole file's answers, across the settings that it is split into, and by `report.by`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from permsnr_jax.analysis.intervals import (
    Estimate,
    estimate_of,
    mean_where_known,
    pooled,
)
from permsnr_jax.report.entries import Collection
from permsnr_jax.report.render.table import Table, Term
from permsnr_jax.tasks.groups import group_of
from permsnr_jax.tasks.items import Items
from permsnr_jax.tasks.problem import Setting
from permsnr_jax.workdir.answers import Answers
from permsnr_jax.workdir.remedies import Remedies

Part = tuple[Answers, np.ndarray]  # the answers, and the indices of the problems that count


def _by_file(collection: Collection) -> dict[tuple[str, str, str], list[Answers]]:
    """By model, file and measure."""
    found: dict[tuple[str, str, str], list[Answers]] = {}
    for entry in collection.entries:
        for measure, answers in () if entry.is_retired else entry.answers.items():
            key = entry.model, entry.file, measure
            found.setdefault(key, []).append(answers)
    return found


def has_original_order(setting: Setting) -> bool:
    """Whether the file's own order is one that benchmarks report on.

    A judge's is not, because its file may always have the better candidate first.
    """
    return setting.items.are_choices and setting.items is not Items.CANDIDATES


def file_tables(collection: Collection) -> list[Table]:
    whole, grouped = [], []
    for (model, file, measure), results in _by_file(collection).items():
        who: dict[str, Any] = {"model": model, "file": file, "measure": Term(measure)}
        if has_original_order(results[0].setting):
            whole.append(
                who | _row([(answers, np.arange(len(answers.given))) for answers in results])
            )
        if column := collection.by:
            names = [
                np.array([group_of(p, column) or "" for p in answers.setting.problems])
                for answers in results
            ]
            for name in np.unique(np.concatenate(names)).tolist():
                parts = [
                    (answers, np.flatnonzero(n == name))
                    for answers, n in zip(results, names, strict=True)
                ]
                grouped.append(who | {"group": name} | _row(parts))
    note = (
        "The original order counts every problem. The fixed ones have options that repeat or refer "
        "to each other, and count nowhere else. Averaged takes the option whose probability is "
        "highest on average over the orderings."
    )
    nouns = {entry.setting.problems[0].noun for entry in collection.entries}
    noun, note = ("tool", "") if nouns == {"tool"} else ("option", note)
    return [
        Table("options", f"The {noun}s in their original order, and moved", whole, note),
        Table("accuracy_by_group", f"Accuracy by {collection.by}", grouped, is_long=True),
    ]


def _row(parts: Sequence[Part]) -> dict[str, Any]:
    moved = [
        (answers, chosen)
        for answers, chosen in parts
        if answers.setting.items is not Items.FIXED_OPTIONS
    ]
    problems = sum(len(chosen) for _, chosen in parts)
    keyed = parts if all(answers.setting.has_keys for answers, _ in parts) else []
    return {
        "problems": problems,
        "fixed": problems - sum(len(chosen) for _, chosen in moved)
        if len(moved) < len(parts)
        else None,
        "original_order": joined_share(keyed, [answers.marks[:, 0] for answers, _ in keyed]),
        "all_orderings": joined_share(
            moved, [answers.marks if keyed else None for answers, _ in moved]
        ),
        "answer_changes": joined_share(
            moved, [None if answers.is_sampled else answers.changed for answers, _ in moved]
        ),
        "averaged": joined_share(moved, [_averaged_hits(answers) for answers, _ in moved]),
    }


def _averaged_hits(answers: Answers) -> np.ndarray | None:
    average = Remedies(answers).average() if answers.setting.has_keys else None
    if not average:
        return None
    return np.where(np.isfinite(answers.marks).any(1), np.nan_to_num(average.hits), np.nan)


def joined_share(parts: Sequence[Part], by_problem: Sequence[np.ndarray | None]) -> Estimate | None:
    """The mean over the chosen problems of several settings."""
    ratios = []
    for (answers, chosen), values in zip(parts, by_problem, strict=True):
        if values is None:
            return None
        if len(chosen):
            samples = answers.samples._replace(numbers=np.take(answers.samples.numbers, chosen))
            ratios.append(mean_where_known(values[chosen], samples))
    return estimate_of(pooled(ratios))
