"""Simulates studies whose truth is known, and counts how often each interval and test is right.

    python tests/calibration.py [trials]

Problems and orderings are drawn afresh in each trial, and both differ in difficulty. The reference
ordering is easier than most, and its states lie apart. The problems of a story share most of their
difficulty, of their states, and of what an ordering does to them.
"""

import collections
import sys

import numpy as np
from scipy import special, stats

from permsnr_jax.analysis import behaviour, controls, correlation, subspaces
from permsnr_jax.analysis.intervals import difference_interval, share_interval
from permsnr_jax.analysis.snr import snr_terms
from permsnr_jax.analysis.stories import story_rows

# Each problem's story, and the number of orderings.
DESIGNS = {
    "12 x 8": (np.arange(12), 8),
    "100 x 50": (np.arange(100), 50),
    "6 stories of 8 problems x 8": (np.repeat(np.arange(6), 8), 8),
    "12 stories of 1 to 12 problems x 8": (np.repeat(np.arange(12), np.arange(1, 13)), 8),
}
SHARED = 0.9  # of a problem's variance is its story's
LEAST_COVERAGE, MOST_REJECTION = 0.92, 0.08
LINES, WIDTH = 10, 12
NODES, WEIGHTS = special.roots_hermitenorm(60)  # a standard normal distribution
WEIGHTS /= WEIGHTS.sum()
# In log-odds: the mean, the spread of problems, and the effects of orderings with their chances.
SKILLS = {
    "middling": (0, 1, NODES, WEIGHTS),
    "hard problems": (0.5, 2, 0.3 * NODES, WEIGHTS),
    "hard orderings": (0, 0.3, 2 * NODES, WEIGHTS),
    "a few easy orderings": (-2, 0.3, np.array([0, 5]), np.array([0.8, 0.2])),  # as in copying
    "near 0": (-3.5, 1, NODES, WEIGHTS),
    "near 1": (3.5, 1, NODES, WEIGHTS),
}
# The true SNR, and how fast the variance of the orderings falls from one direction to the next.
SIGNALS = {
    "none": (0, 1),
    "weak": (0.02, 1),
    "strong": (0.3, 1),
    "strong, few directions": (0.3, 2),
}
PAPER_FAMILIES = list("Q" * 11 + "LLLMG")


def covers(estimate, truth):
    """None where no interval is given, and so nothing is claimed."""
    if estimate is None or estimate[1] is None:
        return None
    return estimate[1] <= truth <= estimate[2]


def normal(rng, stories, *shape):
    """Standard normal [problems, *shape], and alike within a story."""
    own = rng.standard_normal((len(stories), *shape))
    if len(set(stories)) == len(stories):
        return own
    shared = rng.standard_normal((max(stories) + 1, *shape))[stories]
    return np.sqrt(SHARED) * shared + np.sqrt(1 - SHARED) * own


def chances(mean, spread, effects, weights):
    """Of a right answer over all orderings, for the problems at each of NODES."""
    return special.expit(mean + spread * NODES[:, None] + effects[None]) @ weights


def answer_trials(rng, stories, orderings, trials):
    for case, (mean, by_problem, *by_ordering) in SKILLS.items():
        right = chances(mean, by_problem, *by_ordering)
        accuracy, reference = (
            WEIGHTS @ right,
            WEIGHTS @ special.expit(mean + 1 + by_problem * NODES),
        )
        agreement = WEIGHTS @ (right**2 + (1 - right) ** 2 / 4)  # a wrong answer is one of four
        change = WEIGHTS @ chances(mean - 1, np.hypot(by_problem, 0.5), *by_ordering) - accuracy
        for _ in range(trials):
            bank = [tuple(range(LINES))]
            bank += [tuple(rng.permutation(LINES)) for _ in range(orderings - 1)]
            own = mean + by_problem * normal(rng, stories, 1)
            drawn = rng.choice(by_ordering[0], orderings - 1, p=by_ordering[1])
            odds = own + np.append(1, drawn)[None]
            draws = special.ndtr(normal(rng, stories, orderings))
            hits = draws < special.expit(odds)
            answers = np.where(hits, 0, rng.integers(1, 5, hits.shape)).tolist()
            hits = story_rows(hits, stories)
            effects = behaviour.order_effects(hits, bank, (0, 1))
            edit = 0.5 * rng.standard_normal((1, orderings)) - 1
            edited = story_rows(draws < special.expit(odds + edit), stories)
            for name, estimate, truth in (
                ("accuracy", share_interval(hits), accuracy),
                ("reference gain", effects["reference_gain"], reference - accuracy),
                ("slope on distance", effects["slope_on_distance"], 0),
                ("in-order gain", effects["in_order_gain"], 0),
                ("agreement", behaviour.agreement(answers, stories), agreement),
                ("an edit's change in accuracy", difference_interval(edited, hits), change),
            ):
                yield name, case, covers(estimate, truth)


def draw_states(rng, stories, orderings, trials, snr, decay):
    """Each trial is a layer. The within term is 1 a dimension, and the true SNR is `snr`."""
    scale = np.arange(1, WIDTH + 1.0) ** -decay
    scale = np.sqrt(snr * scale / scale.mean())[None, None]
    effects = rng.standard_normal((orderings, trials, WIDTH)) * scale
    effects[0] = 2 * scale[0]
    states = effects[None] + 0.8 * normal(rng, stories, 1, trials, WIDTH)
    return (states + 0.6 * normal(rng, stories, *states.shape[1:])).astype(np.float32)


def snr_trials(rng, stories, orderings, trials):
    for case, (snr, decay) in SIGNALS.items():
        count = trials if snr else max(trials, 500)  # so that 5% can be told from 8%
        states = draw_states(rng, stories, orderings, count, snr, decay)
        values = controls.snr_controls(states, 0, stories)["values"]
        found = {name: np.array(each["by_layer"]) for name, each in values.items()}
        truths = {"snr": snr_terms(states).ratio.mean()}
        for name, truth in (truths | {"corrected": snr, "shuffled_corrected": snr}).items():
            for ends in zip(found[f"{name}_low"], found[f"{name}_high"], strict=True):
                yield name, case, covers((None, *ends), truth)
        if not snr:
            for name in ("null_p", "shuffled_null_p"):
                yield from ((name, case, p <= 0.05) for p in found[name])
        edited = states * np.float32([0] * 2 + [1] * (WIDTH - 2))
        changes = subspaces.jackknife_snr(edited, stories)
        changes -= subspaces.jackknife_snr(states, stories)
        for column in changes.T:
            estimate = subspaces.snr_interval(column, len(set(stories)))
            yield "an edit's change in SNR", case, covers(estimate, changes[0].mean())


def correlation_trials(rng, trials):
    """Across models, whatever the size of the study."""

    def or_none(statistic, *columns):
        try:
            return statistic(*columns)
        except correlation.UndefinedCorrelationError:
            return None

    family = np.unique(PAPER_FAMILIES, return_inverse=True)[1]
    for _ in range(trials):
        related = rng.standard_normal((2, 16)) + 2 * rng.standard_normal((2, 4))[:, family]
        p = correlation.permutation_p_value(*related, PAPER_FAMILIES)
        yield "within_family_p", "the paper's families", p <= 0.05
        for models in (4, 5, 7, 16):
            case, (x, y, size) = f"{models} unrelated models", rng.standard_normal((3, models))
            yield "permutation_p", case, correlation.permutation_p_value(x, y) <= 0.05
            partial = or_none(correlation.partial_spearman, x + size, y + size, size)
            yield "partial_p", case, partial and partial[1] <= 0.05
            rho = stats.spearmanr(x, 0.6 * x + 0.8 * y)[0].round(12)
            ends = or_none(correlation.spearman_interval, rho, models)
            yield "spearman", case, covers(ends and (rho, *ends), 6 / np.pi * np.arcsin(0.3))


def rates(outcomes):
    """By statistic and case: the share covered, or for a p-value the share rejected."""
    found = collections.defaultdict(list)
    for name, case, outcome in outcomes:
        found[name, case] += [] if outcome is None else [outcome]
    return {key: float(np.mean(each)) for key, each in found.items()}


def misses(found):
    return {
        (name, case): rate
        for (name, case), rate in found.items()
        if not (rate <= MOST_REJECTION if name.endswith("_p") else rate >= LEAST_COVERAGE)
    }


def main(trials=2000):
    rng, missed = np.random.default_rng(0), {}
    groups = [
        (name, simulate(rng, *design, trials))
        for simulate in (answer_trials, snr_trials)
        for name, design in DESIGNS.items()
    ]
    for label, outcomes in [*groups, ("models", correlation_trials(rng, trials))]:
        found = rates(outcomes)
        missed |= {(label, *key): rate for key, rate in misses(found).items()}
        for name in dict.fromkeys(name for name, _ in found):
            cases = ", ".join(f"{c} {rate:.1%}" for (n, c), rate in found.items() if n == name)
            print(f"{label}, {name}: {cases}", flush=True)
    return f"missed: {missed}" if missed else 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
