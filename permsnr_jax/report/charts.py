"""Figures that compare results: along training, across models, and under an edit."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from permsnr_jax.analysis.intervals import Estimate
from permsnr_jax.report.entries import Entry
from permsnr_jax.report.measures import tau
from permsnr_jax.report.panels import KINDS, accuracy_axis
from permsnr_jax.report.paper_tables import column
from permsnr_jax.report.render.canvas import fitted, grid, legend
from permsnr_jax.report.render.marks import look, with_bars
from permsnr_jax.report.render.table import Table, heading
from permsnr_jax.workdir.records import Effects

Rows = Sequence[dict[str, Any]]


def by_tau(models: Sequence[Sequence[Entry]], measure: str) -> Figure:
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


def as_set(rows: Rows, names: dict[str, str]) -> Figure:
    """From rows of the table of set attention, and each model's short name."""
    measures = list(dict.fromkeys(row["measure"] for row in rows))
    models = list(dict.fromkeys(row["model"] for row in rows))
    figure, axes = grid(len(measures), 2, 0.8 + 0.36 * len(models), extra=0.4)
    for panel, measure in zip(axes, measures, strict=True):
        measure_rows = [row for row in rows if row["measure"] == measure]
        for index, name in enumerate(("reference", "shuffles", "as_set")):
            value, low, high = np.array([row[name] for row in measure_rows], float).T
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


def by_step(runs: Sequence[tuple[str, list[Entry]]], measure: str) -> Figure:
    everyone = [entry for _, entries in runs for entry in entries]
    names = [n for n in (measure, "snr", "snr_shuffled") if set(column(everyone, n)) != {None}]
    figure, axes = grid(len(names), 3, 2.2, extra=0.2 + 0.2 * math.ceil(len(runs) / 3))
    steps = [entry.step for entry in everyone if entry.step]
    for panel, name in zip(axes, names, strict=True):
        for index, (run, entries) in enumerate(runs):
            points = (np.array(column(entries, key), float) for key in ("step", name))
            panel.plot(*points, markersize=3, linewidth=1, label=fitted(run, 30), **look(index))
        panel.set(xlabel="step", ylabel=heading(name))
        panel.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        if name == measure:
            accuracy_axis(panel, everyone[0])
        if steps and max(steps) > 100 * min(steps):  # such as Pythia's, whose steps double
            panel.set_xscale("symlog", linthresh=min(steps))
            panel.xaxis.set_major_formatter("{x:g}")
            panel.tick_params("x", labelrotation=45)
    legend(figure, axes)
    return figure


def by_layer_and_step(runs: Sequence[tuple[str, list[Entry]]]) -> Figure:
    figure, axes = grid(len(runs), 2, 2, extra=0.2)
    for panel, (run, entries) in zip(axes, runs, strict=True):
        by_layer = itertools.zip_longest(*(e.summary.snr_by_layer for e in entries))
        image = panel.imshow(np.array([*by_layer], float), "cividis", aspect="auto", origin="lower")
        shown = range(0, len(entries), math.ceil(len(entries) / 6))
        panel.set_xticks(shown, [str(entries[index].step) for index in shown], rotation=45)
        panel.set(xlabel="step", ylabel="layer", title=fitted(run, 36))
        panel.yaxis.set_major_locator(MaxNLocator(6, integer=True))
        figure.colorbar(image, ax=panel, label="SNR")
    return figure


def by_depth(table: Table) -> Figure:
    figure, (axes,) = grid(1, 1, 2.6, extra=0.4)
    for index, (name, rows) in enumerate(itertools.groupby(table.rows, lambda row: row["setting"])):
        points = np.array([(row["relative_depth"], row["spearman"]) for row in rows])
        axes.plot(*points.T, markersize=4, label=fitted(name, 30), **look(index))
    axes.axhline(0, color="0.7", linewidth=0.8)
    axes.set(xlabel="relative depth", ylabel="Spearman's \u03c1", ylim=(-1.05, 1.05))
    legend(figure, [axes])
    return figure


def intervention(effects: Effects) -> Figure:
    kinds = {
        "ordering": "ordering subspace",
        "random": "random, same rank",
        "matched": "random, matched in variance",
    }
    measures = [name for name in effects.baseline if name != "snr"]
    figure, axes = grid(len(measures), 3, 2.3, extra=0.4)
    for panel, measure in zip(axes, measures, strict=True):
        panel.axhline(0, color="0.7", linewidth=0.8)
        for index, (kind, label) in enumerate(kinds.items()):
            points = {1.0: Estimate(0, 0, 0)}  # scale 1 is the plain run
            points |= {c.scale: c.change[measure] for c in effects.conditions if c.subspace == kind}
            scales = np.array(sorted(points))
            # So that bars do not hide each other.
            nudged = scales + (index - 1) * 0.025 * np.ptp(scales)
            with_bars(panel, nudged, [points[s] for s in scales], label=label, **look(index))
        panel.set(xlabel="scale (0 removes, 1 leaves)", ylabel="change")
        panel.set_title(f"{heading(measure)}\n(plain run: {effects.baseline[measure][0]:.3f})")
    legend(figure, axes)
    return figure
