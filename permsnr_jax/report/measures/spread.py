"""How far the accuracy differs between orderings that all problems share (Lu et al. 2022)."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from permsnr_jax.analysis import behaviour
from permsnr_jax.analysis.intervals import known_mean
from permsnr_jax.report.measures.measure import ORDER_EFFECTS, Measure, Panel
from permsnr_jax.report.phrases import Claims, Finding, Who, percents
from permsnr_jax.tasks.items import Items
from permsnr_jax.workdir.answers import Answers

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Ranked(NamedTuple):
    accuracies: np.ndarray  # from the worst ordering to the best
    spread: behaviour.Spread
    of_examples: bool
    is_sampled: bool


def compute(answers: Answers) -> Ranked | None:
    if answers.setting.banks or len(answers.hits) < 2 or not answers.agreement:
        return None
    spread = behaviour.spread(answers.hits, answers.samples)
    of_examples = answers.setting.items is Items.EXAMPLES
    accuracies = known_mean(answers.hits[:, answers.is_answered.any(0)], 0)
    return Ranked(np.sort(accuracies), spread, of_examples, answers.is_sampled)


def p_value(ranked: Ranked) -> float | None:
    """Only for examples or sampled answers. Elsewhere, a changed answer is stronger evidence."""
    return ranked.spread.spread_p if ranked.of_examples or ranked.is_sampled else None


def sentences(found: Mapping[Who, Ranked], claims: Claims) -> Iterator[str]:
    clear = [w for w in found if (p := p_value(found[w])) is not None and p <= claims.risk]
    if not (clear or any(ranked.of_examples for ranked in found.values())):
        return
    values = {who: ranked.accuracies[[0, -1]].tolist() for who, ranked in found.items()}
    figures = claims.figures(values, percents("{} against {}"), False)
    text = f"In the worst ordering and in the best, the accuracy is {figures}."
    if clear:
        yield Finding(f"{text} That is more than chance would give{claims.which(clear)}.")
    else:
        yield Finding(f"{text} That is not shown to be more than chance would give.")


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
    sentences,
    p_value,
)
