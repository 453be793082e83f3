"""The sentences on whether the order changes the answers. Each model is judged alone."""

from collections.abc import Container, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from permsnr_jax.report.measures import MEASURES
from permsnr_jax.report.phrases import ALPHA, Claims, Who, names_of, percent, span
from permsnr_jax.workdir.answers import Answers

Results = Mapping[Who, Answers]

_REASONS = {
    "cut off": ("were cut off before they gave an answer", "Raise sampling.max_new_tokens."),
    "unread": ("gave no answer that could be read", "Read a few of them, and check the prompt."),
    "either": ("were cut off or gave no answer that could be read", "Read a few of them."),
}


class Judged(NamedTuple):
    """Results by verdict. A model is in at most one of the first six lists."""

    changing: list[Who]
    hidden: list[Who]  # sampling hides whether the order matters
    within_noise: list[Who]  # the changes are within a server's noise
    within_rounding: list[Who]
    faltering: list[Who]  # the order only decides whether there is an answer
    steady: list[Who]
    sentences: list[str]


def judge(results: Results, everyone: Results, blind: Container[Who] = ()) -> Judged:
    """`everyone` also has the results with too few answers to be judged.

    Where the states are `blind` to the order, even float32's rounding may change a few answers.
    """
    by_measure = [
        {w: value for w in results if (value := measure.of(results[w])) is not None}
        for measure in MEASURES
    ]
    tests = [
        (who, p)
        for measure, found in zip(MEASURES, by_measure, strict=True)
        for who in found
        if (p := measure.p(found[who])) is not None
    ]
    claims = Claims(everyone, ALPHA / max(len(tests), 1))
    sentences = [
        sentence
        for measure, found in zip(MEASURES, by_measure, strict=True)
        for sentence in (measure.sentences(found, claims) if found else ())
    ]
    differing = [who for who, answers in results.items() if np.nansum(answers.changed)]
    doubtful = [who for who in differing if who in blind and _seldom_differ(results[who])]
    changing = [who for who in differing if not results[who].is_noisy and who not in doubtful]
    changing += [who for who, p in tests if p <= claims.risk]
    hidden = [who for who in differing if who.model not in {w.model for w in changing}]
    rest = [who for who in results if who.model not in {w.model for w in changing + hidden}]
    faltering = [who for who in rest if _falters(results[who])]
    steady = [who for who in rest if who.model not in {w.model for w in faltering}]
    changing = [who for who in results if who in changing]
    sampled = [who for who in hidden if results[who].is_sampled]
    served = [who for who in hidden if who not in sampled and results[who].is_served]
    rounded = [who for who in hidden if who not in sampled + served]
    return Judged(changing, sampled, served, rounded, faltering, steady, sentences)


def _seldom_differ(answers: Answers) -> bool:
    return answers.agreement is not None and answers.agreement.value > 0.99


def _falters(answers: Answers) -> bool:
    return not answers.is_noisy and any(0 < row.count(None) < len(row) for row in answers.given)


def unread(results: Results) -> dict[Who, tuple[str, float]]:
    """Where most of a model's responses to a file have no answer: why, and their share."""
    by_file: dict[tuple[str, str], list[str | None]] = {}
    for who, answers in results.items():
        given = (answer for row in answers.given for answer in row)
        by_file.setdefault((who.model, who.file), []).extend(
            None if answer is not None else "unread" if row.get("finished", True) else "cut off"
            for answer, row in zip(given, answers.rows, strict=True)
        )
    found = {}
    for who in results:
        reasons = by_file[who.model, who.file]
        shares = {name: reasons.count(name) / len(reasons) for name in ("cut off", "unread")}
        shares["either"] = sum(shares.values())
        if name := next((name for name in shares if shares[name] > 0.5), None):
            found[who] = name, shares[name]
    return found


def on_unread(results: Results, has_forced_choice: bool) -> Iterator[str]:
    found = unread(results)
    claims = Claims(results)
    for name, (what, fix) in _REASONS.items():
        if shares := {who: share for who, (reason, share) in found.items() if reason == name}:
            text = (
                f"Most responses ({span([*shares.values()], percent)}) {what}{claims.which(shares)}"
            )
            if not has_forced_choice:
                text += ", so this study cannot say whether the order changes those answers"
            yield f"{text}. {fix}"


def verdict(
    judged: Judged, moved_states: list[Who], claims: Claims, has_served: bool = False
) -> str:
    """The sentence that answers the report's question, and the exceptions to it."""
    nouns = {who.noun for who in claims.results}
    order = f"the order of the {nouns.pop() if len(nouns) == 1 else 'item'}s"
    answers, states = (claims.whom("of", some) for some in (judged.changing, moved_states))
    if has_served:  # "all models but" would say that it leaves their states alone
        states = f" of {names_of(moved_states)}"
    parts = []
    if judged.changing and moved_states and answers == states:
        parts.append(f"{{It}} changes the answers and the hidden states{states}.")
    else:
        parts += [f"{{It}} changes the answers{answers}."] if judged.changing else []
        parts += [f"{{It}} changes the hidden states{states}."] if moved_states else []
    if judged.faltering:
        whom = claims.whom("from", judged.faltering)
        parts.append(f"{{It}} changes whether an answer comes{whom}, but not which one.")
    if judged.steady and claims.exceptions(judged.changing) != {w.model for w in judged.steady}:
        parts.append(
            f"{{It}} is not found to change the answers{claims.whom('of', judged.steady)}."
        )
    noises = {"the server's noise": judged.within_noise, "rounding": judged.within_rounding}
    for noise, some in noises.items():
        if some:
            whom = claims.whom("of", some)
            parts.append(f"{{It}} is not shown to change the answers{whom} beyond {noise}.")
    if judged.hidden:
        parts.append(
            f"Sampling hides whether {{it}} changes the answers{claims.whom('of', judged.hidden)}; "
            "set sampling.temperature=0 to find out."
        )
    spelt = [part.replace("{It}", order.capitalize()).replace("{it}", order) for part in parts[:1]]
    return " ".join(
        spelt + [part.replace("{It}", "It").replace("{it}", "it") for part in parts[1:]]
    )
