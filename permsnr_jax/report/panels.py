"""Figures with one panel for each model. Each function draws one panel."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from permsnr_jax.analysis.intervals import Estimate
from permsnr_jax.report.canvas import COLOURS, fitted, grid, legend, look, pages
from permsnr_jax.report.entries import Entry
from permsnr_jax.report.figure_one import BASELINE
from permsnr_jax.report.snr_tables import explained_shares
from permsnr_jax.report.table import heading

MEASURES = {"accuracy": "generated", "forced_choice_accuracy": "forced choice"}


def panels(
    entries: Sequence[Entry], draw: Callable[[Axes, Entry], None], x: str, y: str
) -> Iterator[Figure]:
    for page in pages(entries, 16):
        figure, axes = grid(len(page), 4, 1.7 if len(page) > 3 else 2, extra=0.6)
        for each, entry in zip(axes, page, strict=True):
            each.set_title(fitted(entry.numbered, 80 // min(len(page), 4)), fontsize=7)
            draw(each, entry)
        figure.supxlabel(x)
        figure.supylabel(y)
        legend(figure, axes, 5)
        yield figure


def with_bars(axes: Axes, x: Any, estimates: Sequence[Estimate | None], **style: Any) -> None:
    value, low, high = np.array([own or Estimate(np.nan) for own in estimates], float).T
    errors = np.nan_to_num([value - low, high - value])
    axes.errorbar(x, value, errors, markersize=3, linewidth=1, elinewidth=0.6, **style)


def accuracy_axis(axes: Axes, entry: Entry) -> None:
    axes.set_ylim(-0.05, 1.05)
    if (baseline := entry.summary.position_baseline) is not None:
        axes.axhline(baseline, **BASELINE)


def by_layer(axes: Axes, entry: Entry) -> None:
    values, further = entry.control_values, entry.summary.snr_by_pooling
    curves = {"": entry.summary.snr_by_layer} | {f"pooled_{n}_": own for n, own in further.items()}
    layers = np.arange(len(curves[""]))
    for index, (prefix, snr) in enumerate(curves.items()):
        colour, line = (
            COLOURS[index],
            ("-", "--", "-.", (0, (4, 1, 1, 1, 1, 1)), (0, (6, 2)))[index],
        )
        label = heading(prefix[len("pooled_") : -1]) or ("all tokens" if further else "SNR")
        axes.plot(layers, snr, color=colour, linestyle=line, linewidth=1.2, label=label)
        if f"{prefix}snr_low" in values:
            low, high = (values[f"{prefix}snr_{end}"].by_layer for end in ("low", "high"))
            axes.fill_between(layers, low, high, color=colour, alpha=0.15, linewidth=0)
        if null := values.get(f"{prefix}null_high"):
            own = {"label": "top of the null"} if not index else {}
            axes.plot(layers, null.by_layer, ":", color=colour, linewidth=1, **own)  # type: ignore[arg-type]
    if further:  # they can differ twentyfold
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
        axes.scatter(points[:, 0], points[:, 1], s=10, linewidths=0, label=label, **look(ordering))
    axes.set(xticks=[], yticks=[], xlabel=f"layer {drawn.layer}")


def by_distance(axes: Axes, entry: Entry) -> None:
    for index, (measure, own) in enumerate(entry.answers.items()):
        points = own.distances[0], own.hits.mean(0)
        axes.scatter(*points, 10, linewidths=0, label=MEASURES[measure], **look(index))
    axes.set_xlim(-0.05, 1.05)
    accuracy_axis(axes, entry)


def by_rank(axes: Axes, entry: Entry) -> None:
    for index, (measure, own) in enumerate(entry.answers.items()):
        accuracy, style = np.sort(own.hits.mean(0)), look(index)
        ranks = np.arange(1, len(accuracy) + 1)
        axes.scatter(ranks, accuracy, 10, linewidths=0, label=MEASURES[measure], **style)
        if own.spread:
            ends = accuracy.mean() + 2 * own.spread.spread_by_chance * np.array([-1, 1])
            axes.axhspan(
                *ends, color=style["color"], alpha=0.15, linewidth=0, label="sampling noise"
            )
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))


def by_position(axes: Axes, entry: Entry) -> None:
    for index, (measure, own) in enumerate(entry.answers.items()):
        x = np.array([*own.by_place]) + 0.06 * index
        with_bars(axes, x, [*own.by_place.values()], label=MEASURES[measure], **look(index))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    accuracy_axis(axes, entry)


def picks(axes: Axes, entry: Entry, measure: str) -> None:
    rows = own.by_choice if (own := entry.main_answers(measure)) else []
    x = np.arange(len(rows))
    axes.bar(x, [row["is_right"] for row in rows], 0.7, color="0.88", label="is right")
    for index, name in enumerate(("picked", "recall")):
        estimates = [row[name] for row in rows]
        with_bars(axes, x + 0.2 * index - 0.1, estimates, linestyle="", label=name, **look(index))
    axes.set_xticks(x, [fitted(str(row["choice"]), 10) for row in rows])
    axes.tick_params("x", labelrotation=0 if len(rows) < 7 else 90)
    axes.set_ylim(0, 1.05)
