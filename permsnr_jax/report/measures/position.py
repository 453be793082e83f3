"""The accuracy by where the answer stands."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from permsnr_jax.analysis.intervals import Estimate
from permsnr_jax.report.answers import Answers
from permsnr_jax.report.measures.measure import Measure, Panel, Row, TableSpec
from permsnr_jax.report.render.marks import with_bars
from permsnr_jax.tasks.positions import answer_positions

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Positions(NamedTuple):
    rows: list[Row]
    among: str  # the things that move
    by_place: dict[int, Estimate]  # among those things, where the answer's place is known
    is_drawn: bool


def compute(answers: Answers) -> Positions | None:
    setting, first = answers.setting, answers.setting.problems[0]
    rows: list[Row] = []
    for among, positions in answer_positions(setting).items():
        for position in np.unique(positions).tolist():
            there = positions == position
            row = {"among": among, "position": position, "prompts": int(there.sum())}
            rows.append(row | {"accuracy": answers.accuracy_among(there)})
    if not rows:
        return None
    moves = rows[0]["among"] != "choices" or first.lettered
    leading = [row for row in rows if moves and row["among"] == rows[0]["among"]]
    by_place = {row["position"]: row["accuracy"] for row in leading}
    among = "final rules" if first.is_generated else f"{first.noun}s"
    return Positions(rows, among, by_place, moves and setting.design != "tau")


def labels(found: Positions) -> tuple[str, str] | None:
    return (
        (f"position of the answer among the {found.among}", "accuracy") if found.is_drawn else None
    )


def draw(axes: "Axes", found: Positions, style: dict[str, Any]) -> None:
    x = np.array([*found.by_place]) + 0.06 * len(axes.containers)  # so that no bar hides another
    with_bars(axes, x, [*found.by_place.values()], **style)
    axes.locator_params("x", nbins=5, integer=True)


MEASURE = Measure(
    TableSpec("accuracy_by_position", "Accuracy by the position of the answer", is_long=True),
    compute,
    lambda found: found.rows,
    panel=Panel(
        "accuracy_by_position",
        "accuracy by where the answer stands, with 95% intervals.",
        labels,
        draw,
    ),
)
