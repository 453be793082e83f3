"""From the measures to a section's tables and figures."""

import functools
import operator
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from permsnr_jax.report.entries import Collection, Entry
from permsnr_jax.report.measures import MEASURES
from permsnr_jax.report.measures.measure import Measure, TableSpec
from permsnr_jax.report.panels import KINDS, accuracy_axis, panels
from permsnr_jax.report.render.marks import look
from permsnr_jax.report.render.table import Table, Term
from permsnr_jax.report.sections.section import Drawing

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def table_names(section: str) -> tuple[str, ...]:
    return tuple(measure.table.name for measure in MEASURES if measure.table.section == section)


def figure_names(section: str) -> tuple[str, ...]:
    panels = [measure.panel for measure in MEASURES if measure.table.section == section]
    return tuple(f"{{}}_{panel.name}" for panel in panels if panel)


def measure_tables(collection: Collection, section: str, main: bool = False) -> list[Table]:
    specs = dict.fromkeys(measure.table for measure in MEASURES)
    return [
        _of_measures(spec, collection)
        for spec in specs
        if (spec.section, spec.is_main) == (section, main)
    ]


def _of_measures(spec: TableSpec, collection: Collection) -> Table:
    measures = [measure for measure in MEASURES if measure.table == spec]
    rows = []
    # Joined columns keep their order, whichever measures apply to the first result.
    columns = {name: None for m in measures for name in m.meanings if len(measures) > 1}
    for entry in collection.entries:
        for kind, answers in entry.answers.items() if entry.extent[1] > 1 else ():
            values = ((measure, measure.of(answers)) for measure in measures)
            found = [measure.rows(value) for measure, value in values if value is not None]
            who = entry.who | {"measure": Term(kind)} | columns
            rows += [
                functools.reduce(operator.or_, parts, who) for parts in zip(*found, strict=True)
            ]
    table = Table(spec.name, spec.title, rows, is_long=spec.is_long)
    meanings = [
        text for m in measures for name, text in m.meanings.items() if name in table.columns
    ]
    note = " ".join([spec.note, *meanings, collection.scope if spec.states_scope else ""])
    return replace(table, note=note.strip())


def measure_drawings(collection: Collection, section: str) -> Iterator[Drawing]:
    for name, all_entries in collection.drawn.items():
        entries = [entry for entry in all_entries if entry.answers]
        if not entries or not (answers := entries[0].main_answers(collection.measure)):
            continue
        for measure in MEASURES:
            panel = measure.panel
            if not panel or measure.table.section != section:
                continue
            value = measure.of(answers)
            if value is None or not (axes := panel.labels(value)):
                continue
            draw = functools.partial(_draw, measure=measure, main=collection.measure)
            opens = 2 if name == collection.largest_drawn and not panel.is_of_main else None
            figures = panels(entries, draw, *axes)
            yield Drawing(f"{name}_{panel.name}", f"{name}: {panel.caption}", figures, opens)


def _draw(axes: "Axes", entry: Entry, measure: Measure[Any], main: str) -> None:
    assert measure.panel
    for index, (kind, answers) in enumerate(entry.answers.items()):
        is_wanted = not measure.panel.is_of_main or answers is entry.main_answers(main)
        if is_wanted and (value := measure.of(answers)) is not None:
            measure.panel.draw(axes, value, look(index) | {"label": KINDS[kind]})
    if measure.panel.has_baseline:
        accuracy_axis(axes, entry)
