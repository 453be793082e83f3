"""Each set model beside the plain model that it was made from, problem by problem."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from permsnr_jax.analysis.intervals import (
    Estimate,
    difference,
    difference_interval,
    estimate_of,
    known_mean,
    share_interval,
)
from permsnr_jax.models.catalog import SET
from permsnr_jax.report.entries import Collection, Entry
from permsnr_jax.report.panels import KINDS
from permsnr_jax.report.phrases import ALPHA, Caveat, Claims, Finding, percents
from permsnr_jax.report.render.canvas import fitted, grid, legend
from permsnr_jax.report.render.marks import look
from permsnr_jax.report.render.table import Table, Term, heading
from permsnr_jax.report.sections.section import Drawing, Section

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def set_pairs(collection: Collection) -> Iterator[tuple[Entry, Entry]]:
    entries = {(e.setting.name, e.model): e for e in collection.comparable() if e.extent[1] > 1}
    for (setting, model), entry in entries.items():
        plain = entries.get((setting, model.replace(SET, "", 1)))
        if entry.summary.as_set and plain and entry.setting.has_keys:
            yield plain, entry


def set_table(collection: Collection) -> Table:
    rows: list[dict[str, Any]] = []
    for plain, as_set in set_pairs(collection):
        for measure in (name for name in plain.answers if name in as_set.answers):
            answers = plain.answers[measure]
            unordered = as_set.answers[measure]
            parts = {"reference": slice(1), "shuffles": slice(1, None)}
            row = {
                name: share_interval(answers.marks[:, part], answers.samples)
                for name, part in parts.items()
            }
            row["as_set"] = estimate_of(unordered.accuracy)
            for name in ("shuffles", "reference"):
                hits = answers.hits[:, parts[name]]
                row[f"set_less_{name}"] = difference_interval(unordered.hits, hits, answers.samples)
            rows.append(
                plain.who | {"measure": Term(measure)} | row | {"set_snr": as_set.summary.snr}
            )
    note = (
        "With set attention, no item sees another and all have the same position, so their order "
        "cannot reach the model. The model was not trained to read in this way, so a loss may come "
        "from that and not from the missing order. The differences leave out responses without an "
        "answer."
    )
    return Table("set_attention", "Accuracy with the items read as a set", rows, note)


def carries_order(entry: Entry) -> bool:
    """Whether an item's text depends on its place, as with a letter or a number."""
    problem = entry.setting.problems[0]
    return problem.shown(0, 0) != problem.shown(0, 1)


def sentences(collection: Collection) -> Iterator[str]:
    measure = collection.measure.removeprefix("strict_")
    values = {}
    leads = {}
    lacking = {}
    for plain, as_set in set_pairs(collection):
        if (usual := plain.answers.get(measure)) and (unordered := as_set.answers.get(measure)):
            parts = unordered.marks, usual.marks[:, 1:]
            values[plain.subject] = [known_mean(marks) for marks in parts]
            if lead := difference(unordered.hits, usual.hits[:, 1:], usual.samples):
                leads[plain.subject] = lead.value, lead.p
            if (share := float(np.mean(~unordered.is_answered))) > np.mean(~usual.is_answered):
                lacking[plain.subject] = [share]
    if values:
        claims = Claims(values, ALPHA / len(values))
        text = (
            "With set attention, which hides the order, and in the shuffles, the accuracy is "
            f"{claims.figures(values, percents('{} against {}'), with_scope=False)}. "
        )
        if lacking:
            shares = claims.figures(lacking, with_scope=False)
            text += f"As a set, the share without an answer is {shares}. "
        former = "Where both have one, the former" if lacking else "The former"
        yield Finding(f"{text}{former} is {claims.clearly(leads)}.")
    if any(carries_order(as_set) for _, as_set in set_pairs(collection)):
        yield Caveat(
            "The items have letters or numbers, which still tell a set model their order. So its "
            "SNR is not zero, and its answers can change."
        )


def drawings(collection: Collection) -> Iterator[Drawing]:
    names = {entry.model: entry.label for entry in collection.entries}
    by_setting: dict[str, list[dict[str, Any]]] = {}
    for row in set_table(collection).rows:
        by_setting.setdefault(row["setting"], []).append(row)
    for name, rows in by_setting.items():
        caption = f"{name}: each model with and without the order, with 95% intervals."
        yield Drawing(f"{name}_set_attention", caption, map(_draw, [rows], [names]))


def _draw(rows: Sequence[dict[str, Any]], names: dict[str, str]) -> "Figure":
    """From rows of the table of set attention, and each model's short name."""
    measures = list(dict.fromkeys(row["measure"] for row in rows))
    models = list(dict.fromkeys(row["model"] for row in rows))
    figure, axes = grid(len(measures), 2, 0.8 + 0.36 * len(models), extra=0.4)
    for panel, measure in zip(axes, measures, strict=True):
        measure_rows = [row for row in rows if row["measure"] == measure]
        for index, name in enumerate(("reference", "shuffles", "as_set")):
            value, low, high = np.array(
                [row[name] or Estimate(np.nan) for row in measure_rows], float
            ).T
            y = np.array([models.index(row["model"]) for row in measure_rows]) + 0.22 * (index - 1)
            style: dict[str, Any] = {"linestyle": "", "markersize": 4, "elinewidth": 0.7} | look(
                index
            )
            errors = np.nan_to_num([value - low, high - value])
            panel.errorbar(value, y, xerr=errors, label=heading(name), **style)
        labels = [fitted(names[model], 28) if panel is axes[0] else "" for model in models]
        panel.set_yticks(range(len(models)), labels)
        panel.set(xlim=(-0.05, 1.05), ylim=(len(models) - 0.5, -0.5))
        panel.set_xlabel(f"accuracy, {KINDS[measure]}")
    legend(figure, axes)
    return figure


SECTION = Section(
    "sets",
    "Does a model need the order?",
    ("set_attention",),
    ("{}_set_attention",),
    main_tables=lambda collection: [set_table(collection)],
    drawings=drawings,
    sentences=sentences,
)
