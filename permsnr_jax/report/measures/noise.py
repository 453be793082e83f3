"""How answers differ when they are measured again, and whether the order does more."""

import functools
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import scipy

from permsnr_jax.analysis.columns import SHUFFLES
from permsnr_jax.analysis.intervals import Ratio, pooled, ratio
from permsnr_jax.report.measures.measure import ORDER_EFFECTS, Measure
from permsnr_jax.report.phrases import Claims, Finding, Who, percent
from permsnr_jax.workdir.answers import Answers

_NOTABLE = 0.02


class Matches(NamedTuple):
    """How often a repeat matches its own ordering."""

    found: int
    chances: np.ndarray  # of each such count, if the order plays no part

    @property
    def p(self) -> float:
        return min(float(self.chances[self.found :].sum()), 1)


class Noise(NamedTuple):
    prompts: int  # that were answered twice
    changes: Ratio
    matches: Matches
    is_served: bool  # otherwise it is rounding's


Given = Sequence[Sequence[Hashable]]  # by problem and ordering
Repeated = Mapping[int, Mapping[int, Hashable]]


def compute(answers: Answers) -> Noise | None:
    compared, differing = np.zeros((2, len(answers.given)))
    for problem, repeats in answers.repeated.items():
        for ordering, again in repeats.items():
            if None not in (first := answers.given[problem][ordering], again):
                compared[problem] += 1
                differing[problem] += first != again
    if not compared.any():
        return None
    changes = ratio(differing, compared, answers.samples)
    found = matches(answers, answers.given, answers.repeated)
    return Noise(int(compared.sum()), changes, found, answers.is_served)


def joined(parts: list[Noise]) -> Noise:
    changes = pooled(part.changes for part in parts)
    assert changes
    found = joined_matches([part.matches for part in parts])
    return Noise(sum(part.prompts for part in parts), changes, found, parts[0].is_served)


def joined_matches(parts: list[Matches]) -> Matches:
    chances = functools.reduce(np.convolve, (part.chances for part in parts))
    return Matches(sum(part.found for part in parts), chances)


def matches(answers: Answers, given: Given, repeated: Repeated) -> Matches:
    if answers.is_served:
        return _by_pairs(given, repeated)
    return _by_shuffles(given, repeated, answers.seed)


def _by_pairs(given: Given, repeated: Repeated) -> Matches:
    """Two orderings that are each asked twice give four answers.

    If just two of those are equal, or two and two, and the order plays no part, then the equal
    ones come from one ordering a third of the time.
    """
    telling = by_ordering = 0
    for problem, repeats in repeated.items():
        twice = [(given[problem][ordering], again) for ordering, again in repeats.items()]
        for one, other in zip(twice[::2], twice[1::2], strict=True):
            counts = Counter([*one, *other])
            if None not in counts and max(counts.values()) == 2:
                telling += 1
                by_ordering += one[0] == one[1] or other[0] == other[1]
    tails = scipy.special.bdtrc(np.arange(-1, telling + 1), telling, 1 / 3)
    return Matches(by_ordering, -np.diff(tails))


def _by_shuffles(all_given: Given, repeated: Repeated, seed: int) -> Matches:
    """If the order plays no part, a repeat matches its own ordering as often as any other one.

    Each problem's answers are shuffled among its orderings, and the counts of matches add up.
    """
    rng = np.random.default_rng(seed)
    chances, found = np.ones(1), 0
    for problem, repeats in repeated.items():
        given = {o: answer for o, answer in enumerate(all_given[problem]) if answer is not None}
        codes = {answer: code for code, answer in enumerate(dict.fromkeys(given.values()))}
        if len(codes) > 1:
            first = np.array([codes[answer] for answer in given.values()])
            again = np.array([codes.get(repeats.get(ordering), -1) for ordering in given])
            shuffled = rng.permuted(np.tile(first, (SHUFFLES, 1)), axis=1)
            counts = (np.vstack([first, shuffled]) == again).sum(1)
            chances = np.convolve(chances, np.bincount(counts) / len(counts))
            found += counts[0]
    return Matches(found, chances)


def sentences(found: Mapping[Who, Noise], claims: Claims) -> Iterator[str]:
    openings = {
        True: "When the server is asked again",
        False: "When only the rounding changes",
    }
    for is_served, opening in openings.items():
        values = {
            who: (noise.changes.value, noise.prompts)
            for who, noise in found.items()
            if noise.is_served == is_served
        }
        if values:
            figures = claims.figures(
                values, lambda share, count: f"{percent(share)} of {count:,.0f} prompts", False
            )
            text = f"{opening}, the answer changes in {figures}."
            is_large = any(share > _NOTABLE for share, _ in values.values())
            yield Finding(text) if is_large else text


MEASURE = Measure(
    ORDER_EFFECTS,
    compute,
    lambda noise: [{"repeat_changes": noise.changes.estimate, "beyond_noise_p": noise.matches.p}],
    {
        "repeat_changes": "Repeat changes is the share of prompts that get another answer when a "
        "server is asked again, or when only their rounding changes. The p-value beside it tests "
        "whether the order changes more."
    },
    sentences=sentences,
    p=lambda noise: noise.matches.p,
    joined=joined,
    needs_keys=False,
)
