"""The accuracy, and whether a model does better than a rule of position."""

from collections.abc import Iterator, Mapping

import numpy as np

from permsnr_jax.report.entries import ACCURACIES, Collection
from permsnr_jax.report.file_tables import has_original_order, joined
from permsnr_jax.report.phrases import ALPHA, Claims, Who, listed, per_file, percent, span
from permsnr_jax.report.render.table import Table
from permsnr_jax.report.sections.section import Section
from permsnr_jax.tasks.items import Items
from permsnr_jax.tasks.positions import best_position_rule
from permsnr_jax.tasks.problem import Problem
from permsnr_jax.tasks.scoring import OUTCOMES
from permsnr_jax.workdir.answers import Answers

_LITTLE = 0.25  # of a model's probability


def outcome_words(problem: Problem) -> dict[str, str]:
    if problem.answer is None:
        return dict.fromkeys(OUTCOMES, "answered") | {"unparsed": "no answer"}
    rival = "another chain's answer" if problem.items is Items.RULES else "a wrong option"
    words = {"correct": "right", "other_chain": rival, "intermediate": "a value on the way"}
    return words | {
        "other": "wrong otherwise" if problem.choices else "wrong",
        "unparsed": "no answer",
    }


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
            outcomes = entry.grid(entry.responses, "outcome")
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


def on_accuracy(results: Mapping[Who, Answers], name: str = "accuracy") -> Iterator[str]:
    if keyless := sorted({who.file for who in results if not results[who].setting.has_keys}):
        yield f"No keys were read for {listed(keyless)}, so there is no accuracy."
    results = {who: answers for who, answers in results.items() if answers.setting.has_keys}
    moved = {
        who: results[who]
        for who in results
        if results[who].setting.items is not Items.FIXED_OPTIONS
    }
    original = {
        who._replace(orderings=1): [float(answers.hits[:, 0].mean())]
        for who, answers in results.items()
        if has_original_order(answers.setting)
    }
    texts = []
    if moved:
        texts.append(f"The {name} is {per_file({w: [moved[w].hits.mean()] for w in moved})}.")
    if paired := {w: original[key] for w in moved if (key := w._replace(orderings=1)) in original}:
        texts.append(f"In their original order, it is {per_file(paired, with_scope=False)}.")
    with_fixed = {who.file for who in results if who not in moved}
    if original := {who: value for who, value in original.items() if who.file in with_fixed}:
        has_others = any(who.file not in with_fixed for who in results)
        where = f" of {listed(sorted(with_fixed))}" if has_others else ""
        texts.append(
            f"With the fixed problems{where} too, in that order, it is {per_file(original)}."
        )
    if texts:
        yield " ".join([*texts, *_against_baseline(moved)])


def _against_baseline(results: Mapping[Who, Answers]) -> Iterator[str]:
    by_file: dict[tuple[str, str], list[Who]] = {}
    for who in results:
        by_file.setdefault((who.model, who.file), []).append(who)
    baselines = {}
    p_values = {}
    rules = set()
    for settings in by_file.values():
        parts = [(results[who], np.arange(who.problems)) for who in settings]
        accuracy = joined(parts, [answers.hits.mean(1) for answers, _ in parts])
        if accuracy and (best := best_position_rule(*(answers.setting for answers, _ in parts))):
            file = settings[0]._replace(setting=settings[0].file)
            baselines[file] = [best[0]]
            p_values[file] = accuracy.p_above(best[0])
            rules.add(_rule(best[1], parts[0][0].setting.problems[0]))
    if not baselines:
        return
    scores = per_file(baselines, with_scope=False)
    yield f"Always {' or '.join(sorted(rules))} would score {scores}."
    if better := [file for file, p in p_values.items() if p <= ALPHA / len(p_values)]:
        yield f"The accuracy is clearly higher than that{Claims(baselines).which(better)}."
    else:
        yield "The accuracy is not shown to be higher than that."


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
    masses = {who: np.exp(np.concatenate(results[who].scores)).sum() for who in results}
    shares = {who: float(masses[who]) / len(results[who].scores) for who in results}
    if little := {who: share for who, share in shares.items() if share < _LITTLE}:
        yield (
            f"The scored choices hold {span([*little.values()], percent)} of the probability"
            f"{Claims(results).which(little)}, so a pick may not be what the model would write."
        )


SECTION = Section(
    "accuracy", "Is the accuracy real?", ("accuracy", "errors"), tables=accuracy_tables
)
