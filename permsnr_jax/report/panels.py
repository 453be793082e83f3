"""Figures with one panel for each model. Each function draws one panel."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from permsnr_jax.report.entries import Entry
from permsnr_jax.report.figure_one import BASELINE
from permsnr_jax.report.measures.measure import Measure
from permsnr_jax.report.render.canvas import fitted, grid, legend, pages
from permsnr_jax.report.render.marks import COLOURS, look
from permsnr_jax.report.render.table import heading
from permsnr_jax.report.snr_tables import explained_shares

KINDS = {"accuracy": "generated", "forced_choice_accuracy": "forced choice"}


def panels(
    entries: Sequence[Entry], draw: Callable[[Axes, Entry], None], x: str, y: str
) -> Iterator[Figure]:
    for page in pages(entries, 16):
        figure, axes = grid(len(page), 4, 1.7 if len(page) > 3 else 2, extra=0.6)
        for panel, entry in zip(axes, page, strict=True):
            panel.set_title(fitted(entry.numbered, 80 // min(len(page), 4)), fontsize=7)
            draw(panel, entry)
        figure.supxlabel(x)
        figure.supylabel(y)
        legend(figure, axes, 5)
        yield figure


def accuracy_axis(axes: Axes, entry: Entry) -> None:
    axes.set_ylim(-0.05, 1.05)
    if (baseline := entry.summary.position_baseline) is not None:
        axes.axhline(baseline, **BASELINE)


def by_layer(axes: Axes, entry: Entry) -> None:
    values = entry.control_values
    further = entry.summary.snr_by_pooling
    curves = {"": entry.summary.snr_by_layer} | {
        f"pooled_{n}_": curve for n, curve in further.items()
    }
    layers = np.arange(len(curves[""]))
    for index, (prefix, snr) in enumerate(curves.items()):
        colour = COLOURS[index]
        line = ("-", "--", "-.", (0, (4, 1, 1, 1, 1, 1)), (0, (6, 2)))[index]
        label = heading(prefix[len("pooled_") : -1]) or ("all tokens" if further else "SNR")
        axes.plot(layers, snr, color=colour, linestyle=line, linewidth=1.2, label=label)
        if f"{prefix}snr_low" in values:
            low, high = (values[f"{prefix}snr_{end}"].by_layer for end in ("low", "high"))
            axes.fill_between(layers, low, high, color=colour, alpha=0.15, linewidth=0)
        if null := values.get(f"{prefix}null_high"):
            legend_label = {"label": "top of the null"} if not index else {}
            axes.plot(layers, null.by_layer, ":", color=colour, linewidth=1, **legend_label)  # type: ignore[arg-type]
    tops = [*curves.values(), *(values[n].by_layer for n in values if n.endswith("null_high"))]
    if 0 < (top := 3 * np.max(tops)) < axes.get_ylim()[1]:  # or the band would flatten the curve
        axes.set_ylim(-0.05 * top, top)
    if further:  # the poolings' SNRs can differ twentyfold
        axes.set_yscale("symlog", linthresh=0.01, linscale=0.4)
        axes.yaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))


def explained(axes: Axes, entry: Entry) -> None:
    for index, name in enumerate(explained_shares(entry)):
        shares = entry.control_values[f"explained_{name}"].by_layer
        axes.plot(shares, markersize=2, linewidth=1, label=heading(name), **look(index))
    axes.set_ylim(-0.05, 1.05)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))


def projection(axes: Axes, entry: Entry) -> None:
    assert entry.controls and entry.controls.projection
    drawn = entry.controls.projection
    for ordering, points in enumerate(np.swapaxes(drawn.points, 0, 1)):
        label = f"ordering {ordering}" if ordering else "reference"
        if entry.summary.snr_formula == "by_place":
            label = f"{entry.setting.problems[0].choices[ordering]} is right"
        axes.scatter(points[:, 0], points[:, 1], s=10, linewidths=0, label=label, **look(ordering))
    axes.set(xticks=[], yticks=[], xlabel=f"layer {drawn.layer}")


def of_measure(axes: Axes, entry: Entry, measure: Measure[Any], main: str) -> None:
    assert measure.panel
    for index, (kind, answers) in enumerate(entry.answers.items()):
        is_wanted = not measure.panel.is_of_main or answers is entry.main_answers(main)
        if is_wanted and (value := measure.of(answers)) is not None:
            measure.panel.draw(axes, value, look(index) | {"label": KINDS[kind]})
    if measure.panel.has_baseline:
        accuracy_axis(axes, entry)
