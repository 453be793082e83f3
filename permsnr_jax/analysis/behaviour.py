"""How answers depend on the order of the lines."""

import itertools
from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np

from permsnr_jax.analysis.intervals import (
    Estimate,
    difference_interval,
    share_interval,
    slope_interval,
)
from permsnr_jax.analysis.stories import Stories, story_rows


def kendall_distances(orderings: Sequence[Sequence[int]]) -> np.ndarray:
    """The share of pairs of lines that each ordering swaps: 0 is the reference, 1 its reverse."""
    bank = np.array(orderings)
    earlier, later = np.triu_indices(bank.shape[1], 1)
    return (bank[:, earlier] > bank[:, later]).sum(1) / max(len(earlier), 1)


def in_order(ordering: Sequence[int], needed: Sequence[int]) -> bool:
    """Whether each needed line is shown before the one that uses it."""
    return all(ordering.index(a) < ordering.index(b) for a, b in itertools.pairwise(needed))


def order_effects(
    hits: np.ndarray, orderings: Sequence[Sequence[int]], needed: Sequence[int]
) -> dict[str, Estimate | None]:
    """From hits [stories, orderings]. The last two omit the reference, which would rule both."""
    shuffled = hits[:, 1:].astype(float)
    reference = np.broadcast_to(hits[:, :1], shuffled.shape)
    ordered = np.array([in_order(each, needed) for each in orderings[1:]])
    return {
        "reference_gain": difference_interval(reference, shuffled),
        "slope_on_distance": slope_interval(shuffled, kendall_distances(orderings)[1:]),
        "in_order_gain": slope_interval(shuffled, ordered),
    }


def agreement(answers: Sequence[Sequence[Hashable]], stories: Stories) -> Estimate:
    """How often two orderings of one problem get the same answer. No answer agrees with none."""

    def matches(row: Sequence[Hashable]) -> list[int]:
        counts = Counter(row)
        return [0 if answer is None else counts[answer] - 1 for answer in row]

    others = len(answers[0]) - 1
    shares = story_rows(np.array([matches(row) for row in answers]) / others, stories)
    if others < 2:
        return Estimate(float(shares.mean()))
    # The jackknife's pseudo-values: an ordering counts twice, as either member of a pair.
    by_story = shares.mean(1, keepdims=True)
    return share_interval(by_story + (shares - by_story) * 2 * others / (others - 1))
