"""How the answers depend on the order. docs/controls.md explains the measures."""

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from permsnr_jax.analysis.correlation import spearman
from permsnr_jax.report.entries import Collection, Entry, or_reason
from permsnr_jax.report.file_tables import file_tables
from permsnr_jax.report.measures import tau
from permsnr_jax.report.measures.presenting import (
    figure_names,
    measure_drawings,
    measure_tables,
    table_names,
)
from permsnr_jax.report.render.canvas import fitted, grid, legend, pages
from permsnr_jax.report.render.marks import look, with_bars
from permsnr_jax.report.render.table import Table
from permsnr_jax.report.sections.section import Drawing, Section
from permsnr_jax.tasks.items import Items

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def main_tables(collection: Collection) -> list[Table]:
    return [*measure_tables(collection, "order", main=True), file_tables(collection)[0]]


def tables(collection: Collection) -> list[Table]:
    note = "This is the rank correlation of two models' accuracies over the orders."
    good = Table(
        "good_orders", "Do the models agree on the good orders?", [*_good_orders(collection)], note
    )
    return [*measure_tables(collection, "order"), good, file_tables(collection)[1]]


def _good_orders(collection: Collection) -> Iterator[dict[str, Any]]:
    found = [
        (entry, answers.hits.mean(0))
        for entry in collection.counted()
        if entry.setting.items is Items.EXAMPLES and not entry.setting.banks
        if (answers := entry.main_answers(collection.measure))
    ]
    for (first, first_accuracies), (second, second_accuracies) in itertools.combinations(found, 2):
        if first.setting.name == second.setting.name:
            yield first.who | {
                "with": second.model,
                "spearman": or_reason(spearman, first_accuracies, second_accuracies),
            }


def drawings(collection: Collection) -> Iterator[Drawing]:
    by_model: dict[str, list[Entry]] = {}
    for entry in itertools.chain(*collection.drawn.values()):
        if entry.answers and entry.setting.design.varies_tau and entry.setting.has_keys:
            by_model.setdefault(entry.model, []).append(entry)
    figures = (_by_tau(page, collection.measure) for page in pages(list(by_model.values()), 16))
    caption = "Accuracy from the forward to the backward order, with 95% intervals."
    yield Drawing("accuracy_by_tau", caption, figures, opens=1)
    yield from measure_drawings(collection, "order")


def _by_tau(models: Sequence[Sequence[Entry]], measure: str) -> "Figure":
    """A panel for each model, and a line for each of its settings."""
    figure, axes = grid(len(models), 4, 1.7 if len(models) > 3 else 2.2, extra=0.8)
    for panel, entries in zip(axes, models, strict=True):
        for index, entry in enumerate(entries):
            answers = entry.main_answers(measure)
            found = answers.measured(tau.compute) if answers else None
            rows = found.rows if found else []
            taus = np.array([row["tau"] for row in rows]) + 0.015 * (index - len(entries) / 2)
            label = fitted(entry.setting.name, 30)
            with_bars(panel, taus, [row["accuracy"] for row in rows], label=label, **look(index))
        panel.set(xlim=(1.15, -1.15), ylim=(-0.05, 1.05), xticks=[1, 0, -1])
        panel.set_title(fitted(entries[0].numbered, 80 // min(len(models), 4)), fontsize=7)
    figure.supxlabel("Kendall's tau of the needed items: 1 is forward, and -1 backward")
    figure.supylabel("accuracy")
    legend(figure, axes)
    return figure


SECTION = Section(
    "order",
    "How do the answers depend on the order?",
    (*table_names("order"), "options", "good_orders", "accuracy_by_group"),
    (*figure_names("order"), "accuracy_by_tau"),
    main_tables,
    tables,
    drawings,
)
