"""Figures. Colours are Okabe and Ito's, and shape or line style always repeats what colour says."""

import io
import itertools
import math
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from permsnr_jax.analysis import behaviour
from permsnr_jax.analysis.correlation import spearman
from permsnr_jax.models.catalog import labels
from permsnr_jax.report.entries import Collection, Entry
from permsnr_jax.report.labels import number_points
from permsnr_jax.report.paper_tables import column, or_reason
from permsnr_jax.report.table import Table

_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#56B4E9", "#000000")
_MARKERS = "os^DvPX<>*"
_STYLE = {
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "text.parse_math": False,  # a dollar sign in a model's name is text
    "pdf.fonttype": 42,
}


@dataclass(frozen=True)
class Picture:
    name: str
    caption: str
    png: bytes
    pdf: bytes


def draw_all(collection: Collection, by_depth: Table) -> dict[str, list[Picture]]:
    """By the section of the report that shows them."""
    pictures: dict[str, list[Picture]] = {}
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        for section, name, caption, figure in _figures(collection, by_depth):
            png, pdf = io.BytesIO(), io.BytesIO()
            figure.savefig(png, format="png", dpi=150)
            figure.set_layout_engine("none")  # laid out once, for both formats
            figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
            pictures.setdefault(section, []).append(
                Picture(name, caption, png.getvalue(), pdf.getvalue())
            )
    return pictures


def _figures(collection: Collection, by_depth: Table) -> Iterator[tuple[str, str, str, Figure]]:
    measure = collection.measure
    groups = {n: g for n, g in collection.by_setting().items() if None not in column(g, measure)}
    if groups:
        caption = "The paper's Figure 1. Dashed lines are linear fits, as visual guides."
        yield "paper", "figure1", caption, _figure_one(groups, measure)
    for name, runs in collection.trajectories().items():
        runs = dict(zip(labels(list(runs)), runs.values(), strict=True))
        yield (
            "training",
            f"{name}_trajectory",
            f"{name}: each run by step.",
            _by_step(runs, measure),
        )
        caption = f"{name}: SNR by layer and step. Each column is a checkpoint."
        yield "training", f"{name}_snr_by_layer_and_step", caption, _by_layer_and_step(runs)
    for name, entries in collection.by_setting(twins=True).items():
        caption = f"{name}: SNR by layer, over the range of 95% of label shuffles."
        yield (
            "snr",
            f"{name}_snr_by_layer",
            caption,
            _panels(entries, _snr_by_layer, "layer", "SNR"),
        )
        if drawn := [entry for entry in entries if "projection" in entry.controls]:
            caption = (
                f"{name}: pooled states at the layer of highest SNR, less each problem's mean, "
                "on their first two principal components."
            )
            figure = _panels(drawn, _projection, "component 1", "component 2")
            yield "snr", f"{name}_projection", caption, figure
        if drawn := [entry for entry in entries if entry.answers]:
            caption = f"{name}: each point is one ordering. The reference is at distance 0."
            figure = _panels(drawn, _by_ordering, "Kendall distance from the reference", "accuracy")
            yield "invariance", f"{name}_accuracy_by_ordering", caption, figure
        for entry in entries:
            for index, effects in enumerate(entry.interventions):
                caption = (
                    f"{entry.model}, {name}: changes on held-out problems, with 95% intervals."
                )
                label = f"{name}_model{entry.number}_intervention{index + 1}"
                yield "interventions", label, caption, _intervention(effects)
    if by_depth.rows:
        caption = "The correlation when SNR is taken at one relative depth."
        yield "correlation", "correlation_by_depth", caption, _depth(by_depth)


def _look(index: int) -> dict[str, Any]:
    return {"color": _COLOURS[index % len(_COLOURS)], "marker": _MARKERS[index % len(_MARKERS)]}


def _label(entry: Entry) -> str:
    twin = " (random)" if entry.summary["twin"] else ""
    return f"{entry.number}  {_shortened(entry.label)}{twin}"


def _shortened(name: str) -> str:
    """Runs differ at the start of a name, and checkpoints at its end."""
    return name if len(name) <= 32 else f"{name[:14]}...{name[-15:]}"


def _grid(
    count: int, most: int, width: float, height: float, extra: float
) -> tuple[Figure, list[Axes]]:
    columns = min(count, most)
    rows = math.ceil(count / columns)
    size = (max(columns * width, 6.4), rows * height + extra)
    figure = Figure(figsize=size, layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def _legend(figure: Figure, axes: Sequence[Axes], where: Any = "outside upper center") -> None:
    handles = {
        label: handle
        for each in axes
        for handle, label in zip(*each.get_legend_handles_labels(), strict=True)
    }
    columns = min(len(handles), 3 if figure.get_figwidth() < 9 else 6)
    figure.legend(handles.values(), handles.keys(), loc=where, ncols=columns)


def _panels(
    entries: Sequence[Entry], draw: Callable[[Axes, Entry], None], x: str, y: str
) -> Figure:
    figure, axes = _grid(len(entries), 4, 2.9, 2.2, extra=0.9)
    for each, entry in zip(axes, entries, strict=True):
        each.set_title(textwrap.fill(_label(entry), 36))
        draw(each, entry)
    figure.supxlabel(x, fontsize=9)
    figure.supylabel(y, fontsize=9)
    _legend(figure, axes)
    return figure


def _snr_by_layer(axes: Axes, entry: Entry) -> None:
    snr, values = entry.summary["snr_by_layer"], entry.controls["values"]
    layers = range(len(snr))
    axes.plot(layers, snr, color=_COLOURS[0], label="SNR")
    if "corrected" in values:
        axes.plot(
            layers, values["corrected"]["by_layer"], "--", color=_COLOURS[1], label="bias-corrected"
        )
    if "null_low" in values:
        band = (values[name]["by_layer"] for name in ("null_low", "null_high"))
        axes.fill_between(layers, *band, color="0.7", label="shuffled labels")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))


def _projection(axes: Axes, entry: Entry) -> None:
    projection = entry.controls["projection"]
    for ordering, points in enumerate(np.swapaxes(projection["points"], 0, 1)):
        label = f"ordering {ordering}" if ordering else "reference"
        axes.scatter(points[:, 0], points[:, 1], s=16, linewidths=0, label=label, **_look(ordering))
    axes.set(xticks=[], yticks=[], xlabel=f"layer {projection['layer']}")


def _by_ordering(axes: Axes, entry: Entry) -> None:
    distances = behaviour.kendall_distances(entry.setting.orderings)
    for measure, rows in entry.answers.items():
        label, index = ("generated", 0) if measure == "accuracy" else ("forced choice", 1)
        accuracy = entry.grid(rows, "correct").mean(0)
        axes.scatter(
            distances, accuracy, s=14, linewidths=0, alpha=0.85, label=label, **_look(index)
        )
    axes.set(xlim=(-0.05, 1), ylim=(-0.05, 1.05))


def _by_step(runs: dict[str, list[Entry]], measure: str) -> Figure:
    everyone = [entry for entries in runs.values() for entry in entries]
    names = ["snr"] if None in column(everyone, measure) else [measure, "snr"]
    figure, axes = _grid(len(names), 2, 3.2, 2.6, extra=0.5)
    steps = [entry.step for entry in everyone if entry.step]
    for each, name in zip(axes, names, strict=True):
        for index, (run, entries) in enumerate(runs.items()):
            points = (np.array(column(entries, key), float) for key in ("step", name))
            each.plot(*points, markersize=4, label=_shortened(run), **_look(index))
        each.set(xlabel="step", ylabel=name.replace("_", " ").replace("snr", "SNR"))
        each.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        if name == measure:
            each.set_ylim(-0.05, 1.05)
        if steps and max(steps) > 100 * min(steps):  # as Pythia's, which double
            each.set_xscale("symlog", linthresh=min(steps))
            each.xaxis.set_major_formatter("{x:g}")
            each.tick_params("x", labelrotation=45)
    _legend(figure, axes)
    return figure


def _by_layer_and_step(runs: dict[str, list[Entry]]) -> Figure:
    figure, axes = _grid(len(runs), 2, 3.2, 2.6, extra=0.2)
    for each, (run, entries) in zip(axes, runs.items(), strict=True):
        by_layer = itertools.zip_longest(*(e.summary["snr_by_layer"] for e in entries))
        image = each.imshow(np.array([*by_layer], float), "cividis", aspect="auto", origin="lower")
        shown = range(0, len(entries), math.ceil(len(entries) / 6))
        each.set_xticks(shown, [str(entries[index].step) for index in shown], rotation=45)
        each.set(xlabel="step", ylabel="layer", title=_shortened(run))
        each.yaxis.set_major_locator(MaxNLocator(6, integer=True))
        figure.colorbar(image, ax=each, label="SNR")
    return figure


def _depth(by_depth: Table) -> Figure:
    figure, (axes,) = _grid(1, 1, 6.4, 3, extra=0.4)
    for index, (name, rows) in enumerate(
        itertools.groupby(by_depth.rows, lambda row: row["setting"])
    ):
        points = np.array([(row["relative_depth"], row["spearman"]) for row in rows])
        axes.plot(*points.T, label=name, **_look(index))
    axes.axhline(0, color="0.7", linewidth=0.8)
    axes.set(xlabel="relative depth", ylabel="Spearman's \u03c1", ylim=(-1.05, 1.05))
    _legend(figure, [axes])
    return figure


def _intervention(effects: dict[str, Any]) -> Figure:
    names = {
        "snr_from_edit": "SNR from the edited layer on",
        "accuracy": "accuracy",
        "forced_choice_accuracy": "forced-choice accuracy",
    }
    labels = {
        "ordering": "ordering subspace",
        "random": "random, same rank",
        "matched": "random, same variance",
    }
    measures = [name for name in names if name in effects["baseline"]]
    figure, axes = _grid(len(measures), 3, 3.4, 2.8, extra=0.6)
    for each, measure in zip(axes, measures, strict=True):
        each.axhline(0, color="0.7", linewidth=0.8)
        for index, (kind, label) in enumerate(labels.items()):
            points = {1.0: [0, 0, 0]}  # scale 1 is the plain run
            points |= {
                c["scale"]: c["change"][measure]
                for c in effects["conditions"]
                if c["subspace"] == kind
            }
            scales = np.array(sorted(points))
            value, low, high = np.array([points[scale] for scale in scales], float).T
            # So that bars do not hide each other.
            nudged = scales + (index - 1) * 0.012 * np.ptp(scales)
            errors = np.nan_to_num([value - low, high - value])
            each.errorbar(
                nudged, value, errors, markersize=4, linewidth=1, label=label, **_look(index)
            )
        each.set(xlabel="scale (0 removes, 1 leaves)", ylabel="change")
        each.set_title(f"{names[measure]} (plain: {effects['baseline'][measure][0]:.3f})")
    _legend(figure, axes)
    return figure


def _figure_one(groups: dict[str, list[Entry]], measure: str) -> Figure:
    models = dict(sorted({e.number: e for entries in groups.values() for e in entries}.items()))
    families = list(dict.fromkeys(entry.family for entry in models.values()))
    columns = 4 if len(groups) > 2 else 2
    figure, axes = _grid(
        len(groups), 3, 4.2, 3.8, extra=0.2 * math.ceil(len(models) / columns) + 0.2
    )
    points = []
    for each, (name, entries) in zip(axes, groups.items(), strict=True):
        x, y = (np.array(column(entries, key), float) for key in ("snr", measure))
        for entry, *point in zip(entries, x, y, strict=True):
            each.plot(*point, markersize=5, **_look(families.index(entry.family)))
        if len(x) > 2 and np.ptp(x) > 0:
            ends = np.array([x.min(), x.max()])
            each.plot(ends, np.polyval(np.polyfit(x, y, 1), ends), "--", color="0.5", zorder=1)
        rho = or_reason(spearman, y.tolist(), x.tolist())
        each.set_title(f"{name}: \u03c1 " + (rho if isinstance(rho, str) else f"= {rho:.2f}"))
        each.set(xlabel="layer-averaged permutation SNR", ylabel=measure.replace("_", " "))
        each.xaxis.set_major_locator(MaxNLocator(5))
        each.margins(0.12)
        points.append(np.column_stack([x, y]))
    handles = [
        Line2D([], [], linestyle="", **_look(families.index(e.family))) for e in models.values()
    ]
    figure.legend(handles, map(_label, models.values()), loc="outside lower center", ncols=columns)
    figure.draw_without_rendering()  # labels are placed on the final layout
    figure.set_layout_engine("none")
    for each, entries, own in zip(axes, groups.values(), points, strict=True):
        number_points(each, own, [entry.number for entry in entries])
    return figure
