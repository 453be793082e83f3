"""The accuracy in each ordering that all problems share."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from permsnr_jax.analysis.intervals import difference_interval, known_share
from permsnr_jax.report.measures.measure import ANSWERED_ONLY, Measure, Panel, Row, TableSpec
from permsnr_jax.tasks.items import Items
from permsnr_jax.workdir.answers import Answers

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Orderings(NamedTuple):
    rows: list[Row]
    are_shuffles: bool  # of a reference from which their distance means something


def compute(answers: Answers) -> Orderings | None:
    setting = answers.setting
    first = answers.setting.problems[0]
    rows = []
    if setting.banks:
        return None
    for index, hits in enumerate(answers.hits.T):
        row: Row = {"ordering": index, "accuracy": known_share(hits)}
        row["less_mean"] = difference_interval(hits, answers.hits, answers.samples)
        row["kendall_distance"] = float(answers.distances[0, index])
        if first.items is Items.RULES:
            distances = answers.needed_distances
            row["needed_in_order"] = distances is None or not distances[0, index]
        if first.items is Items.EXAMPLES and answers.picks is not None:
            row["examples"] = " ".join(str(line + 1) for line in setting.orderings[index])
            if len(picks := answers.picks[answers.is_answered[:, index], index]):
                shares = [float(np.mean(picks == choice)) for choice in range(len(first.choices))]
                row |= {"most_picked": first.choices[np.argmax(shares)], "its_share": max(shares)}
        rows.append(row)
    return Orderings(rows, setting.design.shuffles_freely and first.items is not Items.EXAMPLES)


def labels(found: Orderings) -> tuple[str, str] | None:
    x = "share of pairs that are swapped (Kendall distance)"
    return (x, "accuracy") if found.are_shuffles else None


def draw(axes: "Axes", found: Orderings, style: dict[str, Any]) -> None:
    x, y = np.array([(row["kendall_distance"], row["accuracy"]) for row in found.rows], float).T
    axes.scatter(x, y, 10, linewidths=0, **style)
    axes.set_xlim(-0.05, 1.05)


MEASURE = Measure(
    TableSpec(
        "accuracy_by_ordering",
        "Accuracy for every ordering",
        f"Less mean compares an ordering with the mean of all, problem by problem. {ANSWERED_ONLY}",
        is_long=True,
    ),
    compute,
    lambda found: found.rows,
    panel=Panel(
        "accuracy_by_ordering", "each point is one ordering. The reference is at 0.", labels, draw
    ),
)
