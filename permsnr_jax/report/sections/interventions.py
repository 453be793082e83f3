"""What editing the ordering subspace changed. docs/controls.md explains it."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from permsnr_jax.analysis.intervals import Estimate
from permsnr_jax.report.entries import ACCURACIES, Collection
from permsnr_jax.report.phrases import Finding, counted, listed
from permsnr_jax.report.render.canvas import grid, legend
from permsnr_jax.report.render.marks import look, with_bars
from permsnr_jax.report.render.table import Table, heading
from permsnr_jax.report.sections.section import Drawing, Section
from permsnr_jax.tasks.positions import position_baseline
from permsnr_jax.tasks.problem import Setting
from permsnr_jax.workdir.records import Effects

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def intervention_tables(collection: Collection) -> list[Table]:
    changes = []
    contrasts = []
    described = ("subspace", "rank", "held_out_share", "scale")
    for entry in collection.entries:
        for edits, effects in entry.interventions:
            who = entry.who | {"layers": " ".join(map(str, effects.layers))}
            plain = dict.fromkeys(described) | {"subspace": "none"} | effects.baseline
            if any(name in plain for name in ACCURACIES):
                held_out = tuple(entry.setting.problems[index] for index in edits.held_out)
                held_out_setting = Setting("", held_out, entry.setting.orderings)
                plain["position_baseline"] = position_baseline(held_out_setting)
            changes.append(who | plain)
            for condition in effects.conditions:
                changes.append(
                    who | {k: getattr(condition, k) for k in described} | condition.change
                )
                if condition.ordering_minus:
                    row = {"control": condition.subspace, "scale": condition.scale}
                    contrasts.append(who | row | condition.ordering_minus)
    note = (
        "On held-out problems, with each subspace's share of their variance. The row for no "
        "subspace is the plain run, and the others are changes from it. A change in accuracy "
        f"leaves out responses without an answer. {collection.scope}"
    )
    claim = "An effect is particular to the ordering subspace only where its interval excludes 0."
    return [
        Table("interventions", "Interventions", changes, note),
        Table(
            "intervention_contrasts", "The ordering subspace minus each control", contrasts, claim
        ),
    ]


def sentences(collection: Collection) -> Iterator[str]:
    contrasts = [
        condition.ordering_minus
        for entry in collection.entries
        for _, effects in entry.interventions
        for condition in effects.conditions
        if condition.subspace == "matched" and condition.ordering_minus
    ]
    names = {
        "snr_from_edit": "SNR",
        collection.measure: "accuracy",
        "no_answer": "the share without an answer",
    }
    counts = [
        f"{sum(estimate.excludes_zero for estimate in found)} for {name}"
        for measure, name in names.items()
        if (found := [contrast[measure] for contrast in contrasts if measure in contrast])
    ]
    if counts:
        yield Finding(
            f"Of {counted(len(contrasts), 'edit')} to the ordering subspace, the number whose "
            "effect differs from the matched control's (by the 95% interval) is "
            f"{listed(counts)}."
        )


def drawings(collection: Collection) -> Iterator[Drawing]:
    for entry in collection.entries:
        for index, (_, effects) in enumerate(entry.interventions, 1):
            name = entry.setting.name
            caption = f"{entry.model}, {name}: changes on held-out problems, with 95% intervals."
            yield Drawing(
                f"{name}_model{entry.number}_intervention{index}", caption, map(_draw, [effects])
            )


def _draw(effects: Effects) -> "Figure":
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
            points: dict[float, Estimate | None] = {1.0: Estimate(0, 0, 0)}  # the plain run
            points |= {
                c.scale: c.change.get(measure) for c in effects.conditions if c.subspace == kind
            }
            scales = np.array(sorted(points))
            # So that bars do not hide each other.
            nudged = scales + (index - 1) * 0.025 * np.ptp(scales)
            with_bars(panel, nudged, [points[s] for s in scales], label=label, **look(index))
        panel.set(xlabel="scale (0 removes, 1 leaves)", ylabel="change")
        panel.set_title(f"{heading(measure)}\n(plain run: {effects.baseline[measure][0]:.3f})")
    legend(figure, axes)
    return figure


SECTION = Section(
    "interventions",
    "What does editing the ordering signal change?",
    ("interventions", "intervention_contrasts"),
    (r"{}_model\d+_intervention\d+",),
    main_tables=intervention_tables,
    drawings=drawings,
    sentences=sentences,
)
