"""The accuracy and the SNR along a training run."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from permsnr_jax.models.catalog import labels, public_names
from permsnr_jax.report.entries import Collection, Entry, column
from permsnr_jax.report.panels import accuracy_axis
from permsnr_jax.report.render.canvas import fitted, grid, legend, pages
from permsnr_jax.report.render.marks import COLOURS, look
from permsnr_jax.report.render.table import Table, heading
from permsnr_jax.report.sections.section import Drawing, Section

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def trajectory(collection: Collection) -> Table:
    names = (collection.measure, "position_baseline", "snr", "snr_shuffled")
    public = public_names([run for runs in collection.trajectories().values() for run in runs])
    rows = [
        {"run": public[run], "setting": setting, "step": entry.step}
        | {name: getattr(entry.summary, name) for name in names}
        for setting, runs in collection.trajectories().items()
        for run, entries in runs.items()
        for entry in entries
    ]
    return Table("trajectory", "Accuracy and SNR at each checkpoint", rows)


def drawings(collection: Collection) -> Iterator[Drawing]:
    measure = collection.measure
    for name, by_run in collection.trajectories().items():
        runs = list(zip(labels(list(by_run)), by_run.values(), strict=True))
        first = runs[0][1][0]
        if first.has_snr or getattr(first.summary, measure) is not None:
            figures = (_by_step(page, measure) for page in pages(runs, len(COLOURS)))
            yield Drawing(f"{name}_trajectory", f"{name}: each run by step.", figures)
        if first.has_snr:
            caption = f"{name}: SNR by layer and step. Each column is a checkpoint."
            yield Drawing(
                f"{name}_snr_by_layer_and_step", caption, map(_by_layer_and_step, pages(runs, 8))
            )


def _by_step(runs: Sequence[tuple[str, list[Entry]]], measure: str) -> "Figure":
    everyone = [entry for _, entries in runs for entry in entries]
    names = [n for n in (measure, "snr", "snr_shuffled") if set(column(everyone, n)) != {None}]
    figure, axes = grid(len(names), 3, 2.2, extra=0.2 + 0.2 * math.ceil(len(runs) / 3))
    steps = [entry.step for entry in everyone if entry.step]
    for panel, name in zip(axes, names, strict=True):
        for index, (run, entries) in enumerate(runs):
            points = (np.array(column(entries, key), float) for key in ("step", name))
            panel.plot(*points, markersize=3, linewidth=1, label=fitted(run, 30), **look(index))
        panel.set(xlabel="step", ylabel=heading(name))
        panel.locator_params("x", nbins=4, integer=True)
        if name == measure:
            accuracy_axis(panel, everyone[0])
        if steps and max(steps) > 100 * min(steps):  # such as Pythia's, whose steps double
            panel.set_xscale("symlog", linthresh=min(steps))
            panel.xaxis.set_major_formatter("{x:g}")
            panel.tick_params("x", labelrotation=45)
    legend(figure, axes)
    return figure


def _by_layer_and_step(runs: Sequence[tuple[str, list[Entry]]]) -> "Figure":
    figure, axes = grid(len(runs), 2, 2, extra=0.2)
    snrs = [snr for _, entries in runs for entry in entries for snr in entry.summary.snr_by_layer]
    scale: dict[str, Any] = {"vmin": min(snrs, default=0), "vmax": max(snrs, default=1)}
    for panel, (run, entries) in zip(axes, runs, strict=True):
        by_layer = itertools.zip_longest(*(e.summary.snr_by_layer for e in entries))
        image = panel.imshow(
            np.array([*by_layer], float), "cividis", aspect="auto", origin="lower", **scale
        )
        shown = range(0, len(entries), math.ceil(len(entries) / 6))
        panel.set_xticks(shown, [str(entries[index].step) for index in shown], rotation=45)
        panel.set(xlabel="step", ylabel="layer", title=fitted(run, 36))
        panel.locator_params("y", nbins=6, integer=True)
        figure.colorbar(image, ax=panel, label="SNR")
    return figure


SECTION = Section(
    "training",
    "What changes during training?",
    ("trajectory",),
    ("{}_trajectory", "{}_snr_by_layer_and_step"),
    tables=lambda collection: [trajectory(collection)],
    drawings=drawings,
)
