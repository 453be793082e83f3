"""How answers differ when they are measured again, and whether the order does more."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import scipy

from permsnr_jax.analysis.columns import SHUFFLES
from permsnr_jax.analysis.intervals import Estimate, ratio
from permsnr_jax.report.measures.measure import ORDER_EFFECTS, Measure
from permsnr_jax.report.phrases import Claims, Who, per_file, span
from permsnr_jax.workdir.answers import Answers


class Noise(NamedTuple):
    prompts: int  # that were asked twice
    changes: Estimate
    p: float
    is_served: bool  # otherwise it is rounding's


def compute(answers: Answers) -> Noise | None:
    compared, differing = np.zeros((2, len(answers.given)))
    for problem, repeats in answers.repeated.items():
        compared[problem] = len(repeats)
        differing[problem] = sum(answers.given[problem][o] != again for o, again in repeats.items())
    if not compared.any():
        return None
    changes = ratio(differing, compared, answers.samples).estimate
    p = _by_pairs(answers) if answers.is_served else _by_shuffles(answers)
    return Noise(int(compared.sum()), changes, p, answers.is_served)


def _by_pairs(answers: Answers) -> float:
    """Two orderings that are each asked twice give four answers.

    If just two of those are equal, or two and two, and the order plays no part, then the equal
    ones come from one ordering a third of the time.
    """
    telling = by_ordering = 0
    for problem, repeats in answers.repeated.items():
        twice = [(answers.given[problem][ordering], again) for ordering, again in repeats.items()]
        for one, other in zip(twice[::2], twice[1::2], strict=True):
            counts = Counter([*one, *other])
            if None not in counts and max(counts.values()) == 2:
                telling += 1
                by_ordering += one[0] == one[1] or other[0] == other[1]
    return float(scipy.special.bdtrc(by_ordering - 1, telling, 1 / 3)) if telling else 1


def _by_shuffles(answers: Answers) -> float:
    """If the order plays no part, a repeat matches its own ordering as often as any other one.

    Each problem's answers are shuffled among its orderings, and the counts of matches add up.
    """
    rng = np.random.default_rng(answers.seed)
    chances, matches = np.ones(1), 0
    for problem, repeats in answers.repeated.items():
        given = {o: answer for o, answer in enumerate(answers.given[problem]) if answer is not None}
        codes = {answer: code for code, answer in enumerate(dict.fromkeys(given.values()))}
        if len(codes) > 1:
            first = np.array([codes[answer] for answer in given.values()])
            again = np.array([codes.get(repeats.get(ordering), -1) for ordering in given])
            shuffled = rng.permuted(np.tile(first, (SHUFFLES, 1)), axis=1)
            counts = (np.vstack([first, shuffled]) == again).sum(1)
            chances = np.convolve(chances, np.bincount(counts) / len(counts))
            matches += counts[0]
    return min(float(chances[matches:].sum()), 1)


def sentences(found: Mapping[Who, Noise], claims: Claims) -> Iterator[str]:
    openings = {
        True: "The server was asked {} prompts twice",
        False: "To test rounding, {} prompts were measured twice",
    }
    for is_served, opening in openings.items():
        if alike := {who: noise for who, noise in found.items() if noise.is_served == is_served}:
            shares = {w._replace(problems=n.prompts): [n.changes.value] for w, n in alike.items()}
            totals = Counter[tuple[str, str]]()
            for who, noise in alike.items():
                totals[who.model, who.file] += noise.prompts
            yield (
                f"{opening.format(span([*totals.values()], '{:,}'.format))}"
                f"{claims.whom('for', alike)}. The share that got another answer, or lost or "
                f"gained one, is {per_file(shares, with_scope=False)}."
            )


MEASURE = Measure(
    ORDER_EFFECTS,
    compute,
    lambda noise: [{"repeat_changes": noise.changes, "beyond_noise_p": noise.p}],
    {
        "repeat_changes": "Repeat changes is the share of prompts that get another answer when a "
        "server is asked again, or when only their rounding changes. The p-value beside it tests "
        "whether the order changes more."
    },
    sentences=sentences,
    p=lambda noise: noise.p,
    needs_keys=False,
)
