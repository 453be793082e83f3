"""Whether the order changes which responses have no answer."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from permsnr_jax.analysis import behaviour
from permsnr_jax.report.measures import noise
from permsnr_jax.report.measures.measure import ORDER_EFFECTS, Measure
from permsnr_jax.report.phrases import Claims, Finding, Who, percent
from permsnr_jax.tasks.positions import key_places
from permsnr_jax.tasks.problem import Setting
from permsnr_jax.workdir.answers import Answers


class Losses(NamedTuple):
    p: float
    evidence: str  # the ordering, or the place of the key, that loses most
    evidence_p: float


def compute(answers: Answers) -> Losses | None:
    is_missing = ~answers.is_answered
    if (is_missing == is_missing[:, :1]).all():
        return None
    setting = answers.setting
    tests = []
    if (places := key_places(setting)) is not None:
        by_place = np.take_along_axis(is_missing, np.argsort(places, 1), 1)
        where = [_standing("right", place, setting) for place in range(len(setting.orderings))]
        tests.append(_among(by_place, where, answers))
    tests.append(_among(is_missing, _named_orderings(setting), answers))
    evidence_p, evidence = min(tests, key=lambda test: test[0])
    p_values = [p for p, _ in tests]
    if answers.repeated:
        again = {
            problem: {ordering: answer is None for ordering, answer in repeats.items()}
            for problem, repeats in answers.repeated.items()
        }
        p_values.append(noise.matches(answers, is_missing.tolist(), again).p)
    return Losses(min(len(p_values) * min(p_values), 1), evidence, len(p_values) * evidence_p)


def _standing(kind: str, place: int, setting: Setting) -> str:
    ends = {len(setting.orderings[0]) - 1: "last", 0: "first"}
    return f"with the {kind} {setting.problems[0].noun} {ends.get(place, f'in place {place + 1}')}"


def _named_orderings(setting: Setting) -> list[str]:
    if setting.design.places_needed:
        return [_standing("needed", ordering.index(0), setting) for ordering in setting.orderings]
    if setting.is_judged_pair:
        return ["in the file's order", "in the swapped order"]
    return [
        "in the reference ordering",
        *(f"in ordering {n}" for n in range(1, len(setting.orderings))),
    ]


def _among(is_missing: np.ndarray, where: list[str], answers: Answers) -> tuple[float, str]:
    shares = is_missing.mean(0)
    worst = int(shares.argmax())
    evidence = (
        f"{percent(shares[worst])} of the responses have none {where[worst]}, and "
        f"{percent(np.delete(shares, worst).mean())} otherwise"
    )
    return behaviour.spread(is_missing, answers.samples).spread_p, evidence


def sentences(found: Mapping[Who, Losses], claims: Claims) -> Iterator[str]:
    if not (clear := [who for who in found if found[who].p <= claims.risk]):
        return
    shown = min(clear, key=lambda who: found[who].evidence_p)
    if found[shown].evidence_p > claims.risk:
        yield f"The order changes which responses have an answer{claims.which(clear)}."
        return
    which = claims.which([shown]) if len({(who.model, who.file) for who in clear}) > 1 else ""
    part = f" in {shown.setting}" if shown.setting != shown.file else ""
    whose = f" ({(which + part).strip()})" if which or part else ""
    yield Finding(
        f"One order loses more answers{claims.which(clear)}: {found[shown].evidence}{whose}."
    )


MEASURE = Measure(
    ORDER_EFFECTS,
    compute,
    lambda losses: [{"no_answer_p": losses.p}],
    {"no_answer_p": "Its p-value tests whether the order changes which responses have none."},
    sentences=sentences,
    p=lambda losses: losses.p,
    needs_keys=False,
)
