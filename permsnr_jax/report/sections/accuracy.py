"""The accuracy, and whether a model does better than a rule of position."""

from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np

from permsnr_jax.analysis.intervals import Ratio, known_share, pooled
from permsnr_jax.report.entries import ACCURACIES, Collection
from permsnr_jax.report.file_tables import has_original_order
from permsnr_jax.report.measures.arguments import arguments_accuracy
from permsnr_jax.report.phrases import (
    ALPHA,
    Caveat,
    Claims,
    Finding,
    Who,
    by_file,
    listed,
    percent,
    span,
)
from permsnr_jax.report.render.table import Table, heading
from permsnr_jax.report.sections.order import judged_answers
from permsnr_jax.report.sections.section import Section
from permsnr_jax.report.sections.statuses import FEW_MISSING
from permsnr_jax.tasks.items import Items
from permsnr_jax.tasks.positions import best_position_rule
from permsnr_jax.tasks.problem import Problem
from permsnr_jax.tasks.scoring import OUTCOMES
from permsnr_jax.tasks.status import Status
from permsnr_jax.workdir.answers import Answers

_LITTLE = 0.25  # of a model's probability


def outcome_words(problem: Problem) -> dict[str, str]:
    nothing = {"unparsed": "no call" if problem.items is Items.TOOLS else "no answer"}
    if problem.answer is None:
        return dict.fromkeys(OUTCOMES, "answered") | nothing
    rival = "another chain's answer" if problem.items is Items.RULES else "a wrong option"
    words = {"correct": "right", "other_chain": rival, "intermediate": "a value on the way"}
    return words | {"other": "wrong otherwise" if problem.choices else "wrong"} | nothing


def accuracy_tables(collection: Collection) -> list[Table]:
    intervals = []
    errors = []
    words = {}
    for entry in (
        entry for entry in collection.entries if entry.answers and entry.setting.has_keys
    ):
        row = entry.who | {name: entry.accuracy(name) for name in ACCURACIES}
        if rule := best_position_rule(entry.setting):
            row |= {"position_baseline": rule[0], "which_copies": f"no. {rule[2]} of the {rule[1]}"}
        if "forced_choice_accuracy" in entry.answers:
            row["chance"] = float(np.mean([1 / len(p.choices) for p in entry.setting.problems]))
        intervals.append(row)
        if entry.responses:
            outcomes = np.array([response["outcome"] for response in entry.responses])
            words = outcome_words(entry.setting.problems[0])
            shares = {outcome: float((outcomes == outcome).mean()) for outcome in OUTCOMES}
            errors.append(entry.who | shares | {"cut_off": entry.summary.cut_off})
    unused = [name for name in ("other_chain", "intermediate") if not any(r[name] for r in errors)]
    return [
        Table(
            "accuracy",
            "Accuracy",
            intervals,
            f"{collection.scope} The position baseline is the best score of a rule that always "
            "takes its answer from one position. Chance is the score of a guess.",
        ),
        Table(
            "errors",
            "What the responses gave",
            errors,
            "These are shares of all responses. All but the last add up to 1.",
            headings=words | dict.fromkeys(unused),
        ),
    ]


def sentences(collection: Collection) -> Iterator[str]:
    judged, _ = judged_answers(collection)
    yield from on_probability({who: answers for who, answers in judged.items() if answers.scores})
    name = heading(collection.measure) if collection.answers("accuracy") else "accuracy"
    yield from on_accuracy(collection.answers(collection.measure), name)


def on_accuracy(results: Mapping[Who, Answers], name: str = "accuracy") -> Iterator[str]:
    claims = Claims(results)
    if keyless := sorted({who.file for who in results if not results[who].setting.has_keys}):
        yield Finding(f"No keys were read for {listed(keyless)}, so there is no accuracy.")
    moved = {}
    original = {}
    with_fixed = set()
    for who, answers in results.items():
        if not answers.accuracy:
            continue
        if answers.setting.items is Items.FIXED_OPTIONS:
            with_fixed.add(who.file)
        else:
            moved[who] = answers
        marks = answers.marks[:, 0]
        if has_original_order(answers.setting) and (share := known_share(marks)) is not None:
            original[who] = share, int(np.isfinite(marks).sum())

    def in_original_order(some: Iterable[Who], with_scope: bool) -> str:
        values = {w._replace(problems=original[w][1], orderings=1): original[w][:1] for w in some}
        return claims.figures(values, with_scope=with_scope)

    if moved:
        text = f"The {name} is {claims.figures(_pooled(moved, lambda part: part.accuracy))}."
        if with_arguments := _pooled(moved, arguments_accuracy):
            figures = claims.figures(with_arguments, with_scope=False)
            text += f" That is of the tool's name, and with its arguments it is {figures}."
        yield Finding(text)
        yield from _against_baseline(moved)
    if paired := [who for who in original if who in moved]:
        yield f"In the original order, the {name} is {in_original_order(paired, False)}."
    if whole_files := [who for who in original if who.file in with_fixed]:
        text = f"With the fixed problems too, it is {in_original_order(whole_files, True)}."
        yield text if moved else Finding(f"The {name} is {in_original_order(whole_files, True)}.")


def _pooled(
    results: Mapping[Who, Answers], measure: Callable[[Answers], Ratio | None]
) -> dict[Who, list[float]]:
    found = {}
    for who, parts in by_file(results).items():
        if whole := pooled(map(measure, parts)):
            problems = sum(int(np.isfinite(part.marks).any(1).sum()) for part in parts)
            found[who._replace(problems=problems)] = [whole.value]
    return found


def _against_baseline(results: Mapping[Who, Answers]) -> Iterator[str]:
    baselines = []
    p_values = {}
    rules = set()
    for who, parts in by_file(results).items():
        accuracy = pooled(part.accuracy for part in parts)
        if accuracy and (best := best_position_rule(*(part.setting for part in parts))):
            baselines.append(best[0])
            p_values[who] = accuracy.p_above(best[0])
            rules.add(_rule(best[1], parts[0].setting.problems[0]))
    if not baselines:
        return
    text = f"Always {' or '.join(sorted(rules))} would score {span(baselines, percent)}"
    if better := [who for who, p in p_values.items() if p <= ALPHA / len(p_values)]:
        text += f", and the accuracy is clearly higher{Claims(p_values).which(better)}."
        yield text if len(better) == len(p_values) else Finding(text)
    else:
        lacking = max(np.mean(np.isfinite(a.marks) & ~a.is_answered) for a in results.values())
        how = ", with its missing answers as wrong," if lacking > FEW_MISSING else ""
        yield Finding(f"{text}, and the accuracy{how} is not shown to be higher.")


def _rule(among: str, problem: Problem) -> str:
    if among != "choices":
        return "taking the answer from one position"
    if problem.items is Items.RULES:
        return "picking one place in the question's list"
    if problem.items in (Items.CANDIDATES, Items.TOOLS):
        return f"picking the {problem.noun} in one place"
    return "picking one letter" if problem.items.are_lettered else "giving one answer"


def on_probability(results: Mapping[Who, Answers]) -> Iterator[str]:
    """Warns where the choices of a forced choice hold little of the model's probability."""
    little = {}
    for who, answers in results.items():
        masses = answers.grid([np.exp(scores).sum() for scores in answers.scores])
        share = known_share(np.where(answers.statuses == Status.WITHHELD, np.nan, masses))
        if share is not None and share < _LITTLE:
            little[who] = share
    if little:
        yield Caveat(
            f"The scored choices hold {span([*little.values()], percent)} of the probability"
            f"{Claims(results).which(little)}, so a pick may not be what the model would write."
        )


SECTION = Section(
    "accuracy",
    "Is the accuracy real?",
    ("accuracy", "errors"),
    tables=accuracy_tables,
    sentences=sentences,
)
