"""The sentences on the accuracy, and on whether a model does better than a rule of position."""

from collections.abc import Iterator, Mapping
from statistics import fmean

import numpy as np

from permsnr_jax.report.answers import Answers
from permsnr_jax.report.file_tables import joined
from permsnr_jax.report.phrases import ALPHA, Claims, Who, per_file, percent, span
from permsnr_jax.tasks.positions import position_baseline

_LITTLE = 0.25  # of a model's probability


def on_accuracy(results: Mapping[Who, Answers], name: str = "accuracy") -> Iterator[str]:
    moved = {who: results[who] for who in results if not results[who].setting.problems[0].pinned}
    original = {
        who._replace(orderings=1): [float(answers.hits[:, 0].mean())]
        for who, answers in results.items()
        if answers.setting.problems[0].lettered
    }
    texts = []
    if moved:
        texts.append(f"The {name} is {per_file({w: [moved[w].hits.mean()] for w in moved})}.")
    if paired := {w: original[key] for w in moved if (key := w._replace(orderings=1)) in original}:
        texts.append(f"In their original order, it is {per_file(paired, with_scope=False)}.")
    if len(original) > len(paired):
        texts.append(f"With the fixed problems too, in that order, it is {per_file(original)}.")
    if texts:
        yield " ".join([*texts, *_against_baseline(moved)])


def _against_baseline(results: Mapping[Who, Answers]) -> Iterator[str]:
    rules = {who: results[who].measured(_baseline) for who in results}
    baselines = {who: rule for who, rule in rules.items() if rule is not None}
    by_file: dict[tuple[str, str], list[Who]] = {}
    for who in baselines:
        by_file.setdefault((who.model, who.file), []).append(who)
    files, better = [], []
    for settings in by_file.values():
        parts = [(results[who], np.arange(who.problems)) for who in settings]
        accuracy = joined(parts, [answers.hits.mean(1) for answers, _ in parts])
        level = fmean([baselines[who] for who in settings], [who.problems for who in settings])
        files.append(settings[0]._replace(setting=settings[0].file))
        if accuracy and accuracy.p_above(level) <= ALPHA / len(by_file):
            better.append(files[-1])
    if not files:
        return
    first = results[next(iter(baselines))].setting.problems[0]
    rule = "taking the answer from one position" if first.needed else "giving one answer"
    rule = "picking one letter" if first.lettered else rule
    scores = per_file({who: [baseline] for who, baseline in baselines.items()}, with_scope=False)
    yield f"Always {rule} would score {scores}."
    if better:
        yield f"The accuracy is clearly higher than that{Claims(files).which(better)}."
    else:
        yield "The accuracy is not shown to be higher than that."


def _baseline(answers: Answers) -> float | None:
    return position_baseline(answers.setting)


def on_probability(results: Mapping[Who, Answers]) -> Iterator[str]:
    """For answers by forced choice."""
    masses = {who: np.exp(np.concatenate(results[who].scores)).sum() for who in results}
    shares = {who: float(masses[who]) / len(results[who].scores) for who in results}
    if little := {who: share for who, share in shares.items() if share < _LITTLE}:
        yield (
            f"The scored choices hold only {span([*little.values()], percent)} of the probability"
            f"{Claims(results).which(little)}, so a pick may not be what the model would write."
        )
