"""A whole file's answers, across the settings that it is split into, and by `report.by`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from permsnr_jax.analysis.intervals import Estimate, Ratio, Samples, mean_where_known
from permsnr_jax.report.entries import Collection
from permsnr_jax.report.render.table import Table, Term
from permsnr_jax.tasks.groups import group_of
from permsnr_jax.tasks.problem import Setting
from permsnr_jax.workdir.answers import Answers

Part = tuple[Answers, np.ndarray]  # with the problems that count


def by_file(collection: Collection) -> dict[tuple[str, str, str], list[Answers]]:
    """By model, file and measure."""
    found: dict[tuple[str, str, str], list[Answers]] = {}
    for entry in collection.entries:
        for measure, answers in () if entry.is_retired else entry.answers.items():
            key = entry.model, entry.file, measure
            found.setdefault(key, []).append(answers)
    return found


def has_original_order(setting: Setting) -> bool:
    """One that benchmarks report on. A judge's file may always have the better candidate first."""
    return setting.items.are_choices and not setting.items.are_candidates


def file_tables(collection: Collection) -> list[Table]:
    whole, grouped = [], []
    for (model, file, measure), results in by_file(collection).items():
        who: dict[str, Any] = {"model": model, "file": file, "measure": Term(measure)}
        if has_original_order(results[0].setting):
            whole.append(who | _row([(own, np.arange(len(own.given))) for own in results]))
        if column := collection.by:
            names = [
                np.array([group_of(p, column) or "" for p in own.setting.problems])
                for own in results
            ]
            for name in np.unique(np.concatenate(names)).tolist():
                parts = [
                    (own, np.flatnonzero(n == name)) for own, n in zip(results, names, strict=True)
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
    moved = [(own, chosen) for own, chosen in parts if not own.setting.items.are_fixed]
    problems = sum(len(chosen) for _, chosen in parts)
    keyed = parts if all(answers.setting.has_keys for answers, _ in parts) else []
    return {
        "problems": problems,
        "fixed": problems - sum(len(chosen) for _, chosen in moved)
        if len(moved) < len(parts)
        else None,
        "original_order": joined_share(keyed, [answers.hits[:, 0] for answers, _ in keyed]),
        "all_orderings": joined_share(
            moved, [answers.hits.mean(1) if keyed else None for answers, _ in moved]
        ),
        "answer_changes": joined_share(
            moved, [None if own.is_sampled else own.changed for own, _ in moved]
        ),
        "averaged": joined_share(moved, [own.averaged_hits for own, _ in moved]),
    }


def joined_share(parts: Sequence[Part], by_problem: Sequence[np.ndarray | None]) -> Estimate | None:
    return found.estimate if (found := joined(parts, by_problem)) else None


def joined(parts: Sequence[Part], by_problem: Sequence[np.ndarray | None]) -> Ratio | None:
    """The mean over the problems of several settings, but for those whose value is NaN."""
    values, numbers, so_far = list[float](), list[int](), 0
    for (own, chosen), each in zip(parts, by_problem, strict=True):
        if each is None:
            return None
        values.extend(each[chosen])
        numbers.extend(np.take(own.samples.numbers, chosen) + so_far)
        so_far += len(each)
    stories_each = parts[0][0].samples.stories_each if parts else 1
    return mean_where_known(np.array(values, float), Samples(numbers, stories_each))
