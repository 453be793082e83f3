"""What each remedy gains and costs, and which to use."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from permsnr_jax.analysis.intervals import Ratio, mean_where_known
from permsnr_jax.report.measures.measure import Measure, Panel, Row, TableSpec
from permsnr_jax.report.phrases import ALPHA, Claims, Who, listed, span
from permsnr_jax.report.render.marks import look, with_bars
from permsnr_jax.report.render.table import Term, heading
from permsnr_jax.tasks.positions import position_baseline
from permsnr_jax.workdir.answers import Answers
from permsnr_jax.workdir.remedies import Remedies

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_NAMES = {
    "vote": "a vote over the orderings",
    "average": "the average over the rotations",
    "prior": "the correction for the letters' prior",
    "batch": "batch calibration",
    "best_order": "the order of examples with the most even picks",
}
_STYLES = ("none", *_NAMES)


class Gains(NamedTuple):
    rows: list[Row]
    gains: dict[str, Ratio]  # by remedy; empty without keys
    copying: set[str]  # remedies that are not shown to beat the position baseline
    baseline: str
    is_noisy: bool
    best_ordering: int | None

    def passes(self, remedy: str) -> float:
        return next(row["passes"] for row in self.rows if row["remedy"] == remedy)


def compute(answers: Answers) -> Gains | None:
    setting = answers.setting
    remedies = Remedies(answers)
    if not (found := list(remedies.all())):
        return None
    rows = []
    gains = {}
    copying = set()
    by_position = position_baseline(setting) or 0
    repeats = ((p, *pair) for p, row in answers.repeated.items() for pair in row.items())
    wavers = any(answers.given[p][o] != again for p, o, again in repeats)
    is_noisy = answers.is_sampled or (answers.is_served and wavers)
    for remedied in found:
        accuracy = gain = None
        if setting.has_keys:
            accuracy = mean_where_known(remedied.usual_hits, answers.samples)
            lead = remedied.usual_hits - found[0].usual_hits
            gain = mean_where_known(lead, answers.samples, -1) if remedied is not found[0] else None
        changes = None if is_noisy else mean_where_known(remedied.changes, answers.samples)
        estimates = {"accuracy": accuracy, "gain": gain, "answer_changes": changes}
        if problems := int(np.isfinite(remedied.hits).sum()):
            row: Row = {"remedy": Term(remedied.name), "problems": problems}
            row |= {name: ratio and ratio.estimate for name, ratio in estimates.items()}
            rows.append(row | {"passes": remedied.passes, "rstd": _rstd(answers, remedied.hits)})
        if gain:
            gains[remedied.name] = gain
        if accuracy and accuracy.p_above(by_position) > ALPHA:
            copying.add(remedied.name)
    baseline = "the original order" if remedies.has_usual_order else "an average ordering"
    best = next((remedied.ordering for remedied in found if remedied.name == "best_order"), None)
    return Gains(rows, gains, copying, baseline, is_noisy, best)


def _rstd(answers: Answers, hits: np.ndarray) -> float | None:
    """The standard deviation of the letters' recalls in the original order."""
    problems = answers.setting.problems
    if not answers.setting.items.are_lettered:
        return None
    keys = np.array([str(problem.answer) for problem in problems])
    letters = problems[0].choices[: len(problems[0].lines)]
    by_letter = [hits[(keys == letter) & np.isfinite(hits)] for letter in letters]
    return float(np.std([part.mean() for part in by_letter])) if all(map(len, by_letter)) else None


def sentences(found: Mapping[Who, Gains], claims: Claims) -> Iterator[str]:
    """ALPHA is split over all remedies of all results, because the best one is picked from them."""
    if not (tests := sum(len(result.gains) for result in found.values())):
        return
    by_remedy: dict[str, dict[Who, float]] = {}
    for who, result in found.items():
        least = {name: gain.low(ALPHA / tests) for name, gain in result.gains.items()}
        if clear := [name for name in least if least[name] > 0 and name not in result.copying]:
            best = max(clear, key=lambda name: (round(least[name], 9), -result.passes(name)))
            by_remedy.setdefault(best, {})[who] = least[best]
    texts = []
    for name, least_gains in sorted(by_remedy.items(), key=lambda item: -len(item[1])):
        results = [found[who] for who in least_gains]
        gains = span([result.gains[name].value for result in results], _points)
        passes = span([result.passes(name) for result in results], "{:.3g}".format)
        least_gain = f"at least {_points(min(least_gains.values()))}".replace(
            "at least 0.0", "over 0"
        )
        allowing = f" when we allow for the choice among {tests}" if tests > 1 else ""
        texts.append(
            f"Use {_NAMES[name]}{claims.which(least_gains)}: it takes {passes} "
            f"{'pass' if passes == '1' else 'passes'} a question, and gains {gains} points of "
            f"accuracy over {results[0].baseline}, or {least_gain}{allowing}."
        )
        if name == "best_order":  # another order that is nearly as even may do harm
            chosen = [f"ordering {found[w].best_ordering}{claims.which([w])}" for w in least_gains]
            texts.append(f"That gain holds only for the order that was chosen: {listed(chosen)}.")
        if name in ("vote", "average") and any(result.is_noisy for result in results):
            texts.append(
                "These answers also differ by chance, so asking again gains even in one order."
            )
    helped = {who.model for least_gains in by_remedy.values() for who in least_gains}
    if rest := [who for who in found if who.model not in helped]:
        whom = claims.whom("for", rest) if helped else ""
        texts.append(f"No remedy is shown to help{whom}.")
    yield " ".join(texts)


def _points(gain: float) -> str:
    return f"{100 * gain:.1f}"


def draw(axes: "Axes", found: Gains, _: dict[str, Any]) -> None:
    for row in found.rows:
        index = _STYLES.index(row["remedy"])
        passes = row["passes"] * 1.025 ** (index - 2)  # so that no bar hides another
        label = heading(row["remedy"])
        with_bars(axes, [passes], [row["accuracy"]], linestyle="", label=label, **look(index))
    axes.set_xscale("log")
    axes.minorticks_off()
    ticks = sorted({round(row["passes"]) for row in found.rows})
    axes.set_xticks(ticks, list(map(str, ticks)))


MEASURE = Measure(
    TableSpec(
        "remedies",
        "What each remedy gains and costs",
        "The gain is over no remedy on the same problems, and passes are the prompts that a "
        "question costs. A remedy is measured only on problems that it was not fitted on. Where "
        "responses are sampled, a vote also gains as any vote over samples does.",
        section="remedies",
    ),
    compute,
    lambda found: found.rows,
    {"rstd": "RStd is the standard deviation of the letters' recalls in the original order."},
    Panel(
        "remedies",
        "the accuracy under each remedy against its cost, with 95% intervals.",
        lambda found: ("passes a question", "accuracy") if found.gains else None,
        draw,
        is_of_main=True,
        has_baseline=False,
    ),
    sentences,
    needs_keys=False,
)
