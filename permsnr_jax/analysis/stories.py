"""A story is the problems that share their premises. It is one sample, however many they are."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy  # loads scipy.sparse on first use

Stories = Sequence[int] | np.ndarray  # for each problem, a number that only its story has


class StoryStates(NamedTuple):
    """One layer's states, in NumPy or JAX. They hold all that the SNR depends on."""

    means: Any  # [stories, orderings, width]
    scatter: Any  # [stories, orderings]: its problems' mean squared distance from that mean
    weights: Any  # [stories]: its share of the problems


def story_states(states: np.ndarray, stories: Stories) -> StoryStates:
    """From one layer's states [problems, orderings, width]."""
    _, story, sizes = np.unique(stories, return_inverse=True, return_counts=True)
    weights = (sizes / len(story)).astype(states.dtype)
    if len(sizes) == len(story):
        return StoryStates(states, np.zeros(states.shape[:2], states.dtype), weights)
    states = states - states[0, 0]  # their common offset would swamp the scatter's digits
    means = _means(states, story, sizes)
    scatter = _means(np.square(states - means[story]).sum(-1), story, sizes)
    return StoryStates(means, scatter, weights)


def halves(stories: Stories) -> tuple[np.ndarray, np.ndarray]:
    """The problems of the first half of the stories, and those of the other stories."""
    distinct = np.unique(stories)
    is_first = np.less(stories, distinct[len(distinct) // 2])
    return np.flatnonzero(is_first), np.flatnonzero(~is_first)


def _means(values: np.ndarray, story: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    shares = (1 / sizes[story]).astype(values.dtype)
    averaging = scipy.sparse.csr_array((shares, (story, np.arange(len(story)))))
    return (averaging @ values.reshape(len(story), -1)).reshape(-1, *values.shape[1:])
