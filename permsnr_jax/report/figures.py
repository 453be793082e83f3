"""Which figures a report has, and where."""

import functools
import io
from collections.abc import Iterator, Mapping

from matplotlib.figure import Figure

from permsnr_jax.models.catalog import labels
from permsnr_jax.report import charts, panels
from permsnr_jax.report.entries import Collection, Entry
from permsnr_jax.report.figure_one import figure_one
from permsnr_jax.report.measures import MEASURES
from permsnr_jax.report.paper_tables import column
from permsnr_jax.report.render.canvas import pages, style
from permsnr_jax.report.render.marks import COLOURS
from permsnr_jax.report.render.page import Picture
from permsnr_jax.report.render.table import Table
from permsnr_jax.report.snr_tables import explained_shares

Planned = Iterator[tuple[str, str, str, Iterator[Figure]]]  # section, name, caption and pages


def draw_all(collection: Collection, tables: Mapping[str, Table]) -> dict[str, list[Picture]]:
    """By the section of the report that shows them."""
    pictures: dict[str, list[Picture]] = {}
    names = [name for entry in collection.entries for name in (entry.label, entry.setting.name)]
    choices = [str(row["choice"]) for row in tables["picks"].rows] if "picks" in tables else []
    with style([*names, *choices]):
        for section, name, caption, figures in _figures(collection, tables):
            for page, figure in enumerate(figures, 1):
                png, pdf = io.BytesIO(), io.BytesIO()
                figure.savefig(png, format="png", dpi=200)
                figure.set_layout_engine("none")  # laid out once, for both formats
                figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
                page_name = name if page == 1 else f"{name}_page{page}"
                picture = Picture(page_name, caption, png.getvalue(), pdf.getvalue())
                pictures.setdefault(section, []).append(picture)
    return pictures


def _figures(collection: Collection, tables: Mapping[str, Table]) -> Planned:
    """A study of the paper's kind opens with Figure 1, and any other with its first setting."""
    measure = collection.measure
    groups = [g for g in collection.by_setting().values() if None not in column(g, measure)]
    if groups := [group for group in groups if len(group) > 2]:
        fitted = any(len(set(column(group, "snr"))) > 1 for group in groups)
        caption = "The paper's Figure 1: accuracy against SNR, with 95% intervals."
        if fitted:
            caption += " The dashed line is a linear fit, to guide the eye."
        yield (
            "opening",
            "figure1",
            caption,
            (figure_one(page, measure) for page in pages(groups, 6)),
        )
    settings: dict[str, list[Entry]] = {}
    for entry in collection.entries:
        if entry.extent[1] > 1 and (entry.setting.name, entry.model) not in collection.earlier:
            settings.setdefault(entry.setting.name, []).append(entry)
    by_tau: dict[str, list[Entry]] = {}
    for entry in (entry for entries in settings.values() for entry in entries):
        if entry.answers and entry.setting.design.varies_tau and entry.setting.has_keys:
            by_tau.setdefault(entry.model, []).append(entry)
    figures = (charts.by_tau(page, measure) for page in pages(list(by_tau.values()), 16))
    caption = "Accuracy from the forward to the backward order, with 95% intervals."
    yield "order" if groups else "opening", "accuracy_by_tau", caption, figures
    largest = max(settings, key=lambda name: settings[name][0].extent, default=None)
    with_snr = collection.by_setting(twins=True)
    for name, entries in settings.items():
        opens = name == largest and not groups
        yield from _of_answers(
            name, [e for e in entries if e.answers], measure, opens and not by_tau
        )
        drawn = [e for e in with_snr.get(name, []) if (name, e.model) not in collection.earlier]
        yield from _of_states(name, drawn, opens)
        if (
            rows := [r for r in tables["set_attention"].rows if r["setting"] == name]
            if "set_attention" in tables
            else []
        ):
            caption = f"{name}: each model with and without the order, with 95% intervals."
            names = {entry.model: entry.label for entry in collection.entries}
            yield "sets", f"{name}_set_attention", caption, map(charts.as_set, [rows], [names])
    yield from _of_training(collection)
    for entry in collection.entries:
        for index, (_, effects) in enumerate(entry.interventions, 1):
            name = entry.setting.name
            caption = f"{entry.model}, {name}: changes on held-out problems, with 95% intervals."
            label = f"{name}_model{entry.number}_intervention{index}"
            yield "interventions", label, caption, map(charts.intervention, [effects])
    if table := tables.get("correlation_by_depth"):
        caption = "The correlation when SNR is taken at one relative depth."
        yield "correlation", table.name, caption, map(charts.by_depth, [table])


def _of_answers(name: str, entries: list[Entry], main: str, opens: bool) -> Planned:
    """With `opens`, the first figure stands at the top of the page."""
    if not entries or not (answers := entries[0].main_answers(main)):
        return
    sections = iter(["opening"] if opens else [])
    for measure in MEASURES:
        value = measure.of(answers)
        if (panel := measure.panel) and value is not None and (axes := panel.labels(value)):
            draw = functools.partial(panels.of_measure, measure=measure, main=main)
            section = measure.table.section if panel.is_of_main else next(sections, "order")
            figures = panels.panels(entries, draw, *axes)
            yield section, f"{name}_{panel.name}", f"{name}: {panel.caption}", figures


def _of_states(name: str, entries: list[Entry], opens: bool) -> Planned:
    snr = "corrected SNR" if entries and entries[0].setting.banks else "SNR"
    caption = f"{name}: the {snr} in each layer."
    if any(entry.control("snr_low") is not None for entry in entries):
        caption += " The band is its 95% interval."
    if any(entry.controls for entry in entries):
        caption += " Without a shift that problems share, it would seldom pass the dotted line."
    figures = panels.panels(entries, panels.by_layer, "layer", snr)
    yield "opening" if opens else "snr", f"{name}_snr_by_layer", caption, figures
    caption = (
        f"{name}: pooled states at the layer of highest SNR, less each problem's mean, "
        "on their first two principal components."
    )
    drawn = [entry for entry in entries if entry.controls and entry.controls.projection]
    figures = panels.panels(drawn, panels.projection, "component 1", "component 2")
    yield "snr", f"{name}_projection", caption, figures
    caption = (
        f"{name}: the share of the variance between shuffles that each group of features "
        "explains. It is 0 in a layer with no clear signal."
    )
    drawn = [entry for entry in entries if explained_shares(entry)]
    figures = panels.panels(drawn, panels.explained, "layer", "share explained")
    yield "explained", f"{name}_snr_explained", caption, figures


def _of_training(collection: Collection) -> Planned:
    measure = collection.measure
    for name, by_run in collection.trajectories().items():
        runs = list(zip(labels(list(by_run)), by_run.values(), strict=True))
        first = runs[0][1][0]
        if first.has_snr or getattr(first.summary, measure) is not None:
            figures = (charts.by_step(page, measure) for page in pages(runs, len(COLOURS)))
            yield "training", f"{name}_trajectory", f"{name}: each run by step.", figures
        if first.has_snr:
            caption = f"{name}: SNR by layer and step. Each column is a checkpoint."
            figures = (charts.by_layer_and_step(page) for page in pages(runs, 8))
            yield "training", f"{name}_snr_by_layer_and_step", caption, figures
