"""How the answers depend on the order. docs/controls.md explains the measures."""

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from permsnr_jax.analysis.correlation import spearman
from permsnr_jax.analysis.intervals import known_share
from permsnr_jax.report.entries import Collection, Entry, or_reason
from permsnr_jax.report.file_tables import file_tables
from permsnr_jax.report.measures import tau, verdicts
from permsnr_jax.report.measures.presenting import (
    figure_names,
    measure_drawings,
    measure_tables,
    table_names,
)
from permsnr_jax.report.order_findings import Results, judge, mostly_missing, on_verdicts
from permsnr_jax.report.phrases import Claims, Finding, by_kind
from permsnr_jax.report.render.canvas import fitted, grid, legend, pages
from permsnr_jax.report.render.marks import look, with_bars
from permsnr_jax.report.render.table import Table
from permsnr_jax.report.sections.section import Drawing, Section
from permsnr_jax.report.sections.snr import states_of
from permsnr_jax.tasks.items import Items

if TYPE_CHECKING:
    from matplotlib.figure import Figure


_FORCED = "forced_choice_accuracy"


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
        (entry, list(map(known_share, answers.hits.T)))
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


def judged_answers(collection: Collection) -> tuple[Results, str]:
    """The answers that the claims rest on, and their name where it is not the usual one."""
    measure = collection.measure
    generated = {} if measure == _FORCED else collection.answers(measure, moved=True)
    forced = collection.answers(_FORCED, moved=True)
    if generated and not _says_more(forced, generated):
        return generated, "the strict marks" if measure == "strict_accuracy" else ""
    return forced, "forced choice" if collection.answers("accuracy") else ""


def _says_more(forced: Results, generated: Results) -> bool:
    """Forced choice shows a change for certain, where responses are sampled or cannot be read."""
    if not generated.keys() <= forced.keys():
        return False
    sampled = (who for who, answers in generated.items() if answers.is_sampled)
    return bool(mostly_missing(generated)) or any(np.nansum(forced[who].changed) for who in sampled)


def sentences(collection: Collection) -> Iterator[str]:
    if all(entry.extent[1] < 2 for entry in collection.judged):
        yield Finding(
            "Each problem was shown in one ordering, so this study says nothing about order."
        )
        return
    results, kind = judged_answers(collection)
    claims = Claims(results)
    blind = [who for who, states in states_of(collection).items() if states.are_blind]
    judged = judge(results, blind)
    opening = verdicts.consistency(verdicts.MEASURE.of_all(results), claims)
    for text in (*opening, *on_verdicts(judged, claims), *judged.sentences):
        yield by_kind(kind, text)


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
    sentences,
)
