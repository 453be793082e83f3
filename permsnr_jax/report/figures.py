"""The report's figures."""

import functools
import io
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from permsnr_jax.analysis import behaviour
from permsnr_jax.analysis.intervals import Estimate
from permsnr_jax.models.catalog import labels
from permsnr_jax.report.canvas import COLOURS, fitted, grid, legend, look, style
from permsnr_jax.report.entries import Collection, Entry
from permsnr_jax.report.figure_one import BASELINE, figure_one
from permsnr_jax.report.paper_tables import column
from permsnr_jax.report.table import Table, heading
from permsnr_jax.tasks.positions import answer_positions
from permsnr_jax.workdir.records import Effects

T = TypeVar("T")

_MEASURES = {"accuracy": "generated", "forced_choice_accuracy": "forced choice"}


@dataclass(frozen=True)
class Picture:
    name: str
    caption: str
    png: bytes
    pdf: bytes


def draw_all(collection: Collection, by_depth: Table) -> dict[str, list[Picture]]:
    """By the section of the report that shows them."""
    pictures: dict[str, list[Picture]] = {}
    with style(name for entry in collection.entries for name in (entry.label, entry.setting.name)):
        for section, name, caption, figures in _figures(collection, by_depth):
            for page, figure in enumerate(figures, 1):
                png, pdf = io.BytesIO(), io.BytesIO()
                figure.savefig(png, format="png", dpi=200)
                figure.set_layout_engine("none")  # laid out once, for both formats
                figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
                own = name if page == 1 else f"{name}_page{page}"
                picture = Picture(own, caption, png.getvalue(), pdf.getvalue())
                pictures.setdefault(section, []).append(picture)
    return pictures


def _pages(items: Sequence[T], most: int) -> list[Sequence[T]]:
    return [items[start : start + most] for start in range(0, len(items), most)]


def _figures(
    collection: Collection, by_depth: Table
) -> Iterator[tuple[str, str, str, Iterator[Figure]]]:
    measure = collection.measure
    figures: Iterator[Figure]
    groups = [g for g in collection.by_setting().values() if None not in column(g, measure)]
    caption = (
        "The paper's Figure 1. Bars are 95% intervals over problems and orderings. Dashed lines "
        "are linear fits, as visual guides."
    )
    yield "opening", "figure1", caption, (figure_one(each, measure) for each in _pages(groups, 6))
    for name, by_run in collection.trajectories().items():
        runs = list(zip(labels(list(by_run)), by_run.values(), strict=True))
        first = runs[0][1][0]
        if first.has_snr or getattr(first.summary, measure) is not None:
            figures = (_by_step(each, measure) for each in _pages(runs, len(COLOURS)))
            yield "training", f"{name}_trajectory", f"{name}: each run by step.", figures
        if first.has_snr:
            caption = f"{name}: SNR by layer and step. Each column is a checkpoint."
            figures = (_by_layer_and_step(each) for each in _pages(runs, 8))
            yield "training", f"{name}_snr_by_layer_and_step", caption, figures
    for name, everyone in collection.by_setting(twins=True).items():
        entries = [entry for entry in everyone if (name, entry.model) not in collection.earlier]
        caption = f"{name}: SNR by layer, over the range of 95% of its null."
        yield "snr", f"{name}_snr_by_layer", caption, _panels(entries, _by_layer, "layer", "SNR")
        caption = (
            f"{name}: pooled states at the layer of highest SNR, less each problem's mean, "
            "on their first two principal components."
        )
        drawn = [entry for entry in entries if entry.controls]
        figures = _panels(drawn, _projection, "component 1", "component 2")
        yield "snr", f"{name}_projection", caption, figures
        drawn = [entry for entry in entries if entry.answers]
        caption = f"{name}: each point is one ordering. The reference is at distance 0."
        figures = _panels(drawn, _by_ordering, "Kendall distance from the reference", "accuracy")
        yield "invariance", f"{name}_accuracy_by_ordering", caption, figures
        if drawn and (among := next(iter(answer_positions(drawn[0].setting)), None)):
            caption = f"{name}: a model that copies by position is right at one position only."
            draw = functools.partial(_by_position, among=among)
            figures = _panels(drawn, draw, f"position of the answer among the {among}", "accuracy")
            yield "accuracy", f"{name}_accuracy_by_position", caption, figures
        for entry in everyone:
            for index, effects in enumerate(entry.interventions, 1):
                caption = (
                    f"{entry.model}, {name}: changes on held-out problems, with 95% intervals."
                )
                label = f"{name}_model{entry.number}_intervention{index}"
                yield "interventions", label, caption, iter([_intervention(effects)])
    if by_depth.rows:
        caption = "The correlation when SNR is taken at one relative depth."
        yield "correlation", "correlation_by_depth", caption, iter([_depth(by_depth)])


def _panels(
    entries: Sequence[Entry], draw: Callable[[Axes, Entry], None], x: str, y: str
) -> Iterator[Figure]:
    for page in _pages(entries, 16):
        figure, axes = grid(len(page), 4, 1.7 if len(page) > 3 else 2, extra=0.6)
        for each, entry in zip(axes, page, strict=True):
            each.set_title(fitted(entry.numbered, 80 // min(len(page), 4)), fontsize=7)
            draw(each, entry)
        figure.supxlabel(x)
        figure.supylabel(y)
        legend(figure, axes, 6)
        yield figure


def _by_layer(axes: Axes, entry: Entry) -> None:
    snr, values = entry.summary.snr_by_layer, entry.control_values
    layers = range(len(snr))
    axes.plot(layers, snr, color=COLOURS[0], label="SNR")
    for name, line, colour in (("corrected", "--", 1), ("shuffled_corrected", ":", 2)):
        if name in values:
            axes.plot(values[name].by_layer, line, color=COLOURS[colour], label=heading(name))
    if "null_low" in values:
        low, high = (values[name].by_layer for name in ("null_low", "null_high"))
        axes.fill_between(layers, low, high, color="0.7", label="null")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))


def _projection(axes: Axes, entry: Entry) -> None:
    assert entry.controls
    projection = entry.controls.projection
    for ordering, points in enumerate(np.swapaxes(projection.points, 0, 1)):
        label = f"ordering {ordering}" if ordering else "reference"
        axes.scatter(points[:, 0], points[:, 1], s=10, linewidths=0, label=label, **look(ordering))
    axes.set(xticks=[], yticks=[], xlabel=f"layer {projection.layer}")


def _accuracy_axis(axes: Axes, entry: Entry) -> None:
    axes.set_ylim(-0.05, 1.05)
    if (baseline := entry.summary.position_baseline) is not None:
        axes.axhline(baseline, **BASELINE)


def _by_ordering(axes: Axes, entry: Entry) -> None:
    distances = behaviour.kendall_distances(entry.setting.orderings)
    for index, (measure, label) in enumerate(_MEASURES.items()):
        if measure in entry.hits:
            accuracy = entry.hits[measure].mean(0)
            axes.scatter(distances, accuracy, 10, linewidths=0, label=label, **look(index))
    axes.set_xlim(-0.05, 1)
    _accuracy_axis(axes, entry)


def _by_position(axes: Axes, entry: Entry, among: str) -> None:
    for index, (measure, label) in enumerate(_MEASURES.items()):
        if measure in entry.hits:
            own = [row for row in entry.by_position(measure) if row["among"] == among]
            points = ([row[key] for row in own] for key in ("position", "accuracy"))
            axes.plot(*points, markersize=3, linewidth=1, label=label, **look(index))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    _accuracy_axis(axes, entry)


def _by_step(runs: Sequence[tuple[str, list[Entry]]], measure: str) -> Figure:
    everyone = [entry for _, entries in runs for entry in entries]
    names = [n for n in (measure, "snr", "snr_shuffled") if set(column(everyone, n)) != {None}]
    figure, axes = grid(len(names), 3, 2.2, extra=0.2 + 0.2 * math.ceil(len(runs) / 3))
    steps = [entry.step for entry in everyone if entry.step]
    for each, name in zip(axes, names, strict=True):
        for index, (run, entries) in enumerate(runs):
            points = (np.array(column(entries, key), float) for key in ("step", name))
            each.plot(*points, markersize=3, linewidth=1, label=fitted(run, 30), **look(index))
        each.set(xlabel="step", ylabel=heading(name))
        each.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        if name == measure:
            _accuracy_axis(each, everyone[0])
        if steps and max(steps) > 100 * min(steps):  # as Pythia's, which double
            each.set_xscale("symlog", linthresh=min(steps))
            each.xaxis.set_major_formatter("{x:g}")
            each.tick_params("x", labelrotation=45)
    legend(figure, axes)
    return figure


def _by_layer_and_step(runs: Sequence[tuple[str, list[Entry]]]) -> Figure:
    figure, axes = grid(len(runs), 2, 2, extra=0.2)
    for each, (run, entries) in zip(axes, runs, strict=True):
        by_layer = itertools.zip_longest(*(e.summary.snr_by_layer for e in entries))
        image = each.imshow(np.array([*by_layer], float), "cividis", aspect="auto", origin="lower")
        shown = range(0, len(entries), math.ceil(len(entries) / 6))
        each.set_xticks(shown, [str(entries[index].step) for index in shown], rotation=45)
        each.set(xlabel="step", ylabel="layer", title=fitted(run, 36))
        each.yaxis.set_major_locator(MaxNLocator(6, integer=True))
        figure.colorbar(image, ax=each, label="SNR")
    return figure


def _depth(by_depth: Table) -> Figure:
    figure, (axes,) = grid(1, 1, 2.6, extra=0.4)
    for index, (name, rows) in enumerate(
        itertools.groupby(by_depth.rows, lambda row: row["setting"])
    ):
        points = np.array([(row["relative_depth"], row["spearman"]) for row in rows])
        axes.plot(*points.T, markersize=4, label=fitted(name, 30), **look(index))
    axes.axhline(0, color="0.7", linewidth=0.8)
    axes.set(xlabel="relative depth", ylabel="Spearman's \u03c1", ylim=(-1.05, 1.05))
    legend(figure, [axes])
    return figure


def _intervention(effects: Effects) -> Figure:
    kinds = {
        "ordering": "ordering subspace",
        "random": "random, same rank",
        "matched": "random, matched in variance",
    }
    measures = [name for name in effects.baseline if name != "snr"]
    figure, axes = grid(len(measures), 3, 2.3, extra=0.4)
    for each, measure in zip(axes, measures, strict=True):
        each.axhline(0, color="0.7", linewidth=0.8)
        for index, (kind, label) in enumerate(kinds.items()):
            points = {1.0: Estimate(0, 0, 0)}  # scale 1 is the plain run
            points |= {c.scale: c.change[measure] for c in effects.conditions if c.subspace == kind}
            scales = np.array(sorted(points))
            value, low, high = np.array([points[scale] for scale in scales], float).T
            # So that bars do not hide each other.
            nudged = scales + (index - 1) * 0.025 * np.ptp(scales)
            errors = np.nan_to_num([value - low, high - value])
            each.errorbar(
                nudged, value, errors, markersize=4, linewidth=1, label=label, **look(index)
            )
        each.set(xlabel="scale (0 removes, 1 leaves)", ylabel="change")
        each.set_title(f"{heading(measure)}\n(plain run: {effects.baseline[measure][0]:.3f})")
    legend(figure, axes)
    return figure
