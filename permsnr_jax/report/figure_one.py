"""The paper's Figure 1: accuracy against SNR, with a numbered point for each model."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from permsnr_jax.analysis.correlation import spearman
from permsnr_jax.analysis.intervals import Estimate
from permsnr_jax.report.entries import Entry, column, or_reason
from permsnr_jax.report.panels import BASELINE
from permsnr_jax.report.render.canvas import fitted, grid
from permsnr_jax.report.render.marks import look
from permsnr_jax.report.render.table import heading

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
_MOST_NAMED = 36  # the legend of more would not fit on a page; the tables have their numbers


def figure_one(groups: Sequence[list[Entry]], measure: str) -> "Figure":
    from matplotlib.lines import Line2D

    models = [e for _, e in sorted({e.number: e for entries in groups for e in entries}.items())]
    families = list(dict.fromkeys(entry.family for entry in models))
    named = models if len(models) <= _MOST_NAMED else []
    names = [fitted(entry.numbered, 34) for entry in named]
    lines = math.ceil((sum(name.count("\n") + 1 for name in names) + 1) / 3)
    figure, axes = grid(len(groups), 3, 3 if len(groups) < 4 else 2.4, extra=0.15 * lines + 0.4)
    points = []
    for panel, entries in zip(axes, groups, strict=True):
        x, y = (np.array(column(entries, key), float) for key in ("snr", measure))
        for entry, snr, accuracy in zip(entries, x, y, strict=True):
            bars = _bar(entry.accuracy(measure)), _bar(entry.ranged("snr", snr))
            panel.errorbar(
                snr, accuracy, *bars, fmt="none", ecolor="0.75", elinewidth=0.7, zorder=1
            )
            panel.plot(snr, accuracy, markersize=4, **look(families.index(entry.family)))
        if len(x) > 2 and np.ptp(x) > 0:
            ends = np.array([x.min(), x.max()])
            panel.plot(ends, np.polyval(np.polyfit(x, y, 1), ends), "--", color="0.4", linewidth=1)
        if (baseline := entries[0].summary.position_baseline) is not None:
            panel.axhline(baseline, **BASELINE)
        rho = or_reason(spearman, y.tolist(), x.tolist())
        title = fitted(entries[0].setting.name, 54 // min(len(groups), 3))
        panel.set_title(title if isinstance(rho, str) else f"{title}: \u03c1 = {rho:.2f}")
        panel.set(
            xlabel="corrected SNR" if entries[0].setting.banks else "permutation SNR",
            ylim=(-0.06, 1.08),
        )
        if (place := panel.get_subplotspec()) and place.is_first_col():
            panel.set_ylabel(heading(measure))
        panel.locator_params("x", nbins=4)
        panel.margins(x=0.1)
        points.append(np.column_stack([x, y]))
    handles = [
        Line2D([], [], linestyle="", markersize=4, **look(families.index(e.family))) for e in named
    ]
    if any(entries[0].summary.position_baseline is not None for entries in groups):
        handles = [*handles, Line2D([], [], **BASELINE)]
        names = [*names, BASELINE["label"]]
    figure.legend(handles, names, loc="outside lower center", ncols=3, handlelength=1.4)
    lefts, rights = zip(*(panel.get_xlim() for panel in axes), strict=True)
    for panel in axes:
        panel.set_xlim(min(lefts), max(rights))
    figure.draw_without_rendering()  # labels are placed on the final layout
    figure.set_layout_engine("none")
    for panel, entries, panel_points in zip(axes, groups, points, strict=True):
        _number_points(panel, panel_points, [entry.number for entry in entries])
    return figure


def _bar(estimate: Estimate | None) -> np.ndarray | None:
    if estimate is None or estimate.low is None:
        return None
    return np.abs(np.array(estimate[1:], float) - estimate.value)[:, None]


def _number_points(axes: "Axes", points: np.ndarray, numbers: Sequence[int]) -> None:
    """Puts each number at the nearest spot that is clear of every marker and every other number."""
    per_point = axes.figure.dpi / 72
    places = axes.transData.transform(points) / per_point
    low, high = axes.bbox.get_points() / per_point
    taken = [(place, np.array([2.8, 2.8])) for place in places]
    angles = np.radians(np.arange(30, 390, 30))
    offsets = [
        r * np.array([np.cos(a), np.sin(a)]) for r in (8, 11, *range(15, 150, 5)) for a in angles
    ]
    for point, place, number in zip(points, places, numbers, strict=True):
        half = np.array([2.3 * len(str(number)) + 1, 4])
        clear = (
            offset
            for offset in offsets
            if (low < place + offset - half).all()
            and (place + offset + half < high).all()
            and all((abs(place + offset - other) >= half + size).any() for other, size in taken)
        )
        offset = next(clear, offsets[0])
        taken.append((place + offset, half))
        crowded = (
            np.linalg.norm(places - place - offset, axis=1) < np.linalg.norm(offset) + 3
        ).sum() > 1
        leader = {"arrowstyle": "-", "color": "0.5", "linewidth": 0.5, "shrinkA": 0, "shrinkB": 2}
        axes.annotate(
            str(number),
            tuple(point),
            tuple(offset),
            textcoords="offset points",
            ha="center",
            va="center",
            fontsize=7,
            bbox={"pad": 0, "facecolor": "white", "edgecolor": "none"},
            arrowprops=leader if crowded or np.linalg.norm(offset) > 12 else None,
        )
