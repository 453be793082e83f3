"""How often each letter or label is picked, and is right (Zheng et al. 2024)."""

from typing import TYPE_CHECKING, Any

import numpy as np

from permsnr_jax.analysis.intervals import share_interval
from permsnr_jax.report.answers import Answers
from permsnr_jax.report.measures.measure import Measure, Panel, Row, TableSpec
from permsnr_jax.report.render.marks import look, with_bars

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def compute(answers: Answers) -> list[Row] | None:
    if (picks := answers.picks) is None:
        return None
    setting, rows = answers.setting, []
    asked = (problem.under(ordering) for problem, ordering in setting.prompts())
    keys = answers.grid([answers.index_of(problem.answer) for problem in asked])
    for index, choice in enumerate(setting.problems[0].choices):
        is_key = keys == index
        row = {"choice": choice, "picked": share_interval(picks == index, answers.samples)}
        rows.append(
            row | {"is_right": float(is_key.mean()), "recall": answers.accuracy_among(is_key)}
        )
    return rows


def draw(axes: "Axes", rows: list[Row], _: dict[str, Any]) -> None:
    from permsnr_jax.report.render.canvas import fitted  # with matplotlib, which takes a second

    x = np.arange(len(rows))
    axes.bar(x, [row["is_right"] for row in rows], 0.7, color="0.88", label="is right")
    for index, name in enumerate(("picked", "recall")):
        estimates = [row[name] for row in rows]
        with_bars(axes, x + 0.2 * index - 0.1, estimates, linestyle="", label=name, **look(index))
    axes.set_xticks(x, [fitted(str(row["choice"]), 10) for row in rows])
    axes.tick_params("x", labelrotation=0 if len(rows) < 7 else 90)
    axes.set_ylim(0, 1.05)


MEASURE = Measure(
    TableSpec(
        "picks",
        "Picks and recall",
        "Over all orderings: how often each choice is picked, how often it is right, and its "
        "recall, which is the accuracy where it is right.",
    ),
    compute,
    list,
    panel=Panel(
        "picks",
        "how often each choice is picked, and the accuracy where it is right.",
        lambda rows: ("choice", "share") if len(rows) <= 26 else None,
        draw,
        is_of_main=True,
        has_baseline=False,
    ),
)
