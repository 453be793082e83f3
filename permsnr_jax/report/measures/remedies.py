"""What each remedy gains and costs, and which to use."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from permsnr_jax.analysis.intervals import (
    Ratio,
    difference,
    estimate_of,
    mean_where_known,
    pooled,
    ratio,
    share_interval,
)
from permsnr_jax.report.measures import noise
from permsnr_jax.report.measures.measure import ANSWERED_ONLY, Measure, Panel, Row, TableSpec
from permsnr_jax.report.phrases import ALPHA, Claims, Finding, Who, listed, percent, points, span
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
_STYLES = ("none", *_NAMES, "tie")


class Gains(NamedTuple):
    rows: list[Row]
    gains: dict[str, Ratio]  # by remedy; empty without keys
    accuracies: dict[str, Ratio]
    passes: dict[str, list[float]]  # in each setting
    by_position: Ratio | None  # the position baseline
    baseline: str
    is_noisy: bool
    best_ordering: int | None
    changes: bool  # some problem has different answers


def compute(answers: Answers) -> Gains | None:
    setting = answers.setting
    samples = answers.samples
    remedies = Remedies(answers)
    if not (found := list(remedies.all())):
        return None
    rows = []
    gains = {}
    accuracies = {}
    repeats = noise.MEASURE.of(answers)
    is_noisy = answers.is_sampled or bool(answers.is_served and repeats and repeats.changes.value)
    for remedied in found:
        name = remedied.name
        if not (problems := int(np.isfinite(remedied.usual_hits).sum())):
            continue
        if setting.has_keys and (accuracy := mean_where_known(remedied.usual_hits, samples)):
            accuracies[name] = accuracy
            gain = difference(remedied.usual_hits, found[0].usual_hits, samples)
            if gain and name in _NAMES:
                gains[name] = gain
        row: Row = {"remedy": Term(name), "problems": problems}
        row |= {"accuracy": estimate_of(accuracies.get(name)), "gain": estimate_of(gains.get(name))}
        row["answer_changes"] = None if is_noisy else share_interval(remedied.changes, samples)
        row |= {"passes": remedied.passes, "rstd": _rstd(answers, remedied.hits)}
        if remedied.decided is not None:
            row["decided"] = share_interval(remedied.decided, samples)
            decided_hits = np.where(remedied.decided == 1, remedied.hits, np.nan)
            row["decided_accuracy"] = (
                share_interval(decided_hits, samples) if setting.has_keys else None
            )
        rows.append(row)
    return Gains(
        rows,
        gains,
        accuracies,
        {remedied.name: [remedied.passes] for remedied in found},
        ratio(position_baseline(setting) or 0, 1, samples),
        "the original order" if remedies.has_usual_order else "an average ordering",
        is_noisy,
        next((remedied.ordering for remedied in found if remedied.name == "best_order"), None),
        bool(np.nansum(answers.changed)),
    )


def joined(parts: list[Gains]) -> Gains:
    whole = parts[0]._replace(rows=[], gains={}, accuracies={}, passes={})
    for name in _NAMES:
        gain = pooled(part.gains.get(name) for part in parts)
        if gain and (accuracy := pooled(part.accuracies.get(name) for part in parts)):
            whole.gains[name] = gain
            whole.accuracies[name] = accuracy
            whole.passes[name] = [count for part in parts for count in part.passes.get(name, ())]
    return whole._replace(
        by_position=pooled(part.by_position for part in parts),
        is_noisy=any(part.is_noisy for part in parts),
    )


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
    yield from _on_ties(found, claims)
    if not (tests := sum(len(result.gains) for result in found.values())):
        return
    risk = ALPHA / tests
    by_remedy: dict[str, dict[Who, Gains]] = {}
    for who, result in found.items():
        if best := _best(result, risk):
            by_remedy.setdefault(best, {})[who] = result
    for name, results in sorted(by_remedy.items(), key=lambda item: -len(item[1])):
        yield Finding(_advice(name, results, claims))
        least = min(result.gains[name].low(risk) for result in results.values())
        allowing = f", when we allow for the choice among {tests}" if tests > 1 else ""
        bound = "over 0" if least < 5e-4 else f"at least {points(least)}"
        yield f"That gain is {bound} points{allowing}."
    for name, wording in _NAMES.items():
        gains = {who: result.gains[name] for who, result in found.items() if name in result.gains}
        if losses := {
            who: -gain.value for who, gain in gains.items() if gain.negated.low(risk) > 0
        }:
            yield Finding(
                f"Avoid {wording}{claims.which(losses)}: it does harm, and loses "
                f"{span([*losses.values()], points)} points of accuracy."
            )
    helped = {who.model for results in by_remedy.values() for who in results}
    if rest := [who for who in found if who.model not in helped]:
        yield f"No remedy is shown to help{claims.whom('for', rest) if helped else ''}."


def _best(result: Gains, risk: float) -> str | None:
    """The remedy with the highest lower bound, of those that also beat the position baseline."""
    by_position = result.by_position.value if result.by_position else 0
    ranks = {}
    for name, gain in result.gains.items():
        if (least := gain.low(risk)) > 0 and result.accuracies[name].p_above(by_position) <= ALPHA:
            ranks[name] = round(least, 9), -max(result.passes[name])
    return max(ranks, key=ranks.__getitem__, default=None)


def _advice(name: str, results: Mapping[Who, Gains], claims: Claims) -> str:
    gains = span([result.gains[name].value for result in results.values()], points)
    passes = span([n for result in results.values() for n in result.passes[name]], "{:.3g}".format)
    text = (
        f"Use {_NAMES[name]}{claims.which(results)}: it takes {passes} "
        f"{'pass' if passes == '1' else 'passes'} a question, and gains {gains} points of "
        f"accuracy over {next(iter(results.values())).baseline}."
    )
    if name == "best_order":  # another order that is nearly as even may do harm
        chosen = [f"ordering {results[who].best_ordering}{claims.which([who])}" for who in results]
        text += f" That gain holds only for the order that was chosen: {listed(chosen)}."
    if name in ("vote", "average") and any(result.is_noisy for result in results.values()):
        text += " These answers also differ by chance, so asking again gains even in one order."
    return text


def _on_ties(found: Mapping[Who, Gains], claims: Claims) -> Iterator[str]:
    values = {}
    for who, result in found.items():
        for row in result.rows:
            if shares := [row[n].value for n in ("decided", "decided_accuracy") if row.get(n)]:
                values[who] = shares

    def worded(decided: float, accuracy: float | None = None) -> str:
        return percent(decided) + ("" if accuracy is None else f" at {percent(accuracy)} accuracy")

    if values:
        text = (
            "If a pair whose two verdicts differ is called a tie, the share that keeps a winner is "
            f"{claims.figures(values, worded, with_scope=False)}."
        )
        yield Finding(text) if any(result.changes for result in found.values()) else text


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
        "responses are sampled, a vote also gains as any vote over samples does. " + ANSWERED_ONLY,
        section="remedies",
    ),
    compute,
    lambda found: found.rows,
    {
        "rstd": "RStd is the standard deviation of the letters' recalls in the original order.",
        "decided": "The remedy tie calls a tie where a judge's two verdicts differ. Decided is "
        "the share of pairs that still have a winner.",
    },
    Panel(
        "remedies",
        "the accuracy under each remedy against its cost, with 95% intervals.",
        lambda found: ("passes a question", "accuracy") if found.accuracies else None,
        draw,
        is_of_main=True,
        has_baseline=False,
    ),
    sentences,
    needs_keys=False,
    joined=joined,
)
