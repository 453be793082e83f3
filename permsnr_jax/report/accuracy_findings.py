"""The sentences on the accuracy, and on whether a model does better than a rule of position."""

from collections.abc import Iterator, Mapping

import numpy as np

from permsnr_jax.report.file_tables import has_original_order, joined
from permsnr_jax.report.phrases import ALPHA, Claims, Who, listed, per_file, percent, span
from permsnr_jax.tasks.positions import best_position_rule
from permsnr_jax.tasks.problem import Problem
from permsnr_jax.workdir.answers import Answers

_LITTLE = 0.25  # of a model's probability


def on_accuracy(results: Mapping[Who, Answers], name: str = "accuracy") -> Iterator[str]:
    if keyless := sorted({who.file for who in results if not results[who].setting.has_keys}):
        yield f"No keys were read for {listed(keyless)}, so there is no accuracy."
    results = {who: answers for who, answers in results.items() if answers.setting.has_keys}
    moved = {who: results[who] for who in results if not results[who].setting.items.are_fixed}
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
    if problem.items.are_generated:
        return "picking one place in the question's list"
    if problem.items.are_candidates or problem.items.are_tools:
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
