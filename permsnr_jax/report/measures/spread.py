"""How far the accuracy differs between orderings that all problems share (Lu et al. 2022)."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from permsnr_jax.analysis import behaviour
from permsnr_jax.report.answers import Answers
from permsnr_jax.report.measures.measure import ORDER_EFFECTS, Measure, Panel

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Ranked(NamedTuple):
    accuracies: np.ndarray  # from the worst ordering to the best
    spread: behaviour.Spread
    of_examples: bool


def compute(answers: Answers) -> Ranked | None:
    if answers.setting.banks or len(answers.hits) < 2:
        return None
    spread = behaviour.spread(answers.hits, answers.samples)
    return Ranked(np.sort(answers.hits.mean(0)), spread, answers.setting.problems[0].of_shots)


def draw(axes: "Axes", ranked: Ranked, style: dict[str, Any]) -> None:
    accuracies = ranked.accuracies
    axes.scatter(np.arange(1, len(accuracies) + 1), accuracies, 10, linewidths=0, **style)
    ends = accuracies.mean() + 2 * ranked.spread.spread_by_chance * np.array([-1, 1])
    axes.axhspan(*ends, color=style["color"], alpha=0.15, linewidth=0, label="sampling noise")
    axes.locator_params("x", nbins=5, integer=True)


MEASURE = Measure(
    ORDER_EFFECTS,
    compute,
    lambda ranked: [ranked.spread._asdict()],
    {
        "spread": "The spread is the standard deviation of the orderings' accuracies. Beside it is "
        "what sampling noise alone would give."
    },
    Panel(
        "accuracy_by_ordering",
        "each point is one order of the examples. The band is two standard deviations of "
        "sampling noise on either side of the mean.",
        lambda ranked: ("orders, from worst to best", "accuracy") if ranked.of_examples else None,
        draw,
        has_baseline=False,
    ),
)
