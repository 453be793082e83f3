"""Simulates studies whose truth is known, and counts how often each interval and test is right.

    python -m tests.support.calibration [trials]

Problems are drawn afresh in each trial. With a shared bank the truth is that of the orderings that
were drawn, and in the independent design that of all orderings. The problems of a story share most
of their difficulty, of their states, and of what an ordering does to them.
"""

import collections
import sys

import numpy as np
from scipy import special, stats

from permsnr_jax.analysis import behaviour, controls, correlation, intervals, pairs, subspaces
from permsnr_jax.analysis.intervals import Samples

# Each problem's story, the number of orderings, and whether each pair of stories has its own.
DESIGNS = {
    "20 x 8": (np.arange(20), 8, False),
    "20 x 8, independent": (np.arange(20), 8, True),
    "100 x 50": (np.arange(100), 50, False),
    "100 x 8, independent": (np.arange(100), 8, True),
    "6 stories of 8 problems x 8": (np.repeat(np.arange(6), 8), 8, False),
    "12 stories of 1 to 12 problems x 8": (np.repeat(np.arange(12), np.arange(1, 13)), 8, False),
}
SHARED = 0.9  # of a problem's variance is its story's
LEAST_COVERAGE, MOST_REJECTION = 0.93, 0.07
LINES, WIDTH = 10, 12
NODES, WEIGHTS = special.roots_hermitenorm(40)  # a standard normal distribution
WEIGHTS /= WEIGHTS.sum()

# All orderings, as far as this goes. The first is the reference. Lines 0 and 1 are needed.
_rng = np.random.default_rng(0)
PLACES = np.array([range(LINES), *(_rng.permutation(LINES) for _ in range(3000))])
DISTANCES, IN_ORDER = behaviour.kendall_distances(PLACES), PLACES[:, 0] < PLACES[:, 1]
_NORMAL, _UNIFORM = np.append(1, _rng.standard_normal(3000)), np.append(1, _rng.random(3000))
# In log-odds: the spread of problems, and the effect of each ordering.
SKILLS = {
    "middling": (1, _NORMAL),
    "hard problems": (2, 0.5 + 0.3 * _NORMAL),
    "hard orderings": (0.3, 2 * _NORMAL),
    "near 0": (1, _NORMAL - 3.5),
    "near 1": (1, _NORMAL + 3.5),
    "copies from a position": (0.3, np.where(PLACES[:, 1] == PLACES[:, 1::2].min(1), 6, -6)),
    "needed rules first": (0.3, np.where(PLACES[:, :2].max(1) <= 2, 6, -6)),
    "needed rules adjacent": (0.3, np.where(PLACES[:, 1] - PLACES[:, 0] == 1, 6, -6)),
}
# The true SNR, how fast the orderings' variance falls over directions, and their share that has it.
SIGNALS = {
    "none": (0, 1, 1),
    "weak": (0.02, 1, 1),
    "strong": (0.3, 1, 1),
    "strong, few directions": (0.3, 2, 1),
    "9% of the orderings": (0.3, 1, 0.09),
}


def outcome(estimate, truth):
    """Whether it covers, and its width. None where no interval is given, or claim made."""
    if estimate is None or estimate[1] is None or truth is None:
        return None
    return estimate[1] - 1e-9 <= truth <= estimate[2] + 1e-9, estimate[2] - estimate[1]


def normal(rng, stories, *shape):
    """Standard normal [problems, *shape], and alike within a story."""
    individual = rng.standard_normal((len(stories), *shape))
    if len(set(stories)) == len(stories):
        return individual
    shared = rng.standard_normal((max(stories) + 1, *shape))[stories]
    return np.sqrt(SHARED) * shared + np.sqrt(1 - SHARED) * individual


def _slope(chances, feature):
    return np.polyfit(feature.astype(float), chances, 1)[0] if np.ptp(feature * 1.0) else None


def _truths(right, shuffles, orderings):
    """From the chances [NODES, all orderings] of a right answer. `shuffles` None is all of them."""
    drawn = np.arange(1, len(PLACES)) if shuffles is None else shuffles
    first, rest, count = right[:, 0], right[:, drawn], orderings - 1
    mean, by_ordering = rest.mean(1), WEIGHTS @ rest

    def alike(first, rest):
        total = first + count * rest.mean(1)
        if shuffles is None:
            return 2 * count * first * rest.mean(1) + count * (count - 1) * rest.mean(1) ** 2
        return total**2 - first**2 - np.square(rest).sum(1)

    agreeing = alike(first, rest) + alike(1 - first, 1 - rest) / 4  # a wrong answer is one of four
    at_start = PLACES[drawn, 1] < LINES // 2
    weight = count * at_start.mean()
    there = (WEIGHTS @ first + count * (by_ordering * at_start).mean()) / (1 + weight)
    return {
        "accuracy": WEIGHTS @ (first + count * mean) / orderings,
        "accuracy by position": there,
        "reference gain": WEIGHTS @ (first - mean),
        "slope on distance": _slope(by_ordering, DISTANCES[drawn]),
        "in-order gain": _slope(by_ordering, IN_ORDER[drawn]),
        "agreement": WEIGHTS @ agreeing / (orderings * count),
    }


def answer_trials(rng, stories, orderings, independent, trials):
    owner = stories // 2 if independent else 0 * stories
    samples = Samples(owner, 2) if independent else Samples(stories)
    for case, (by_problem, effects) in SKILLS.items():
        right = special.expit(by_problem * NODES[:, None] + effects[None])
        overall = _truths(right, None, orderings)
        for _ in range(trials):
            banks = rng.integers(1, len(PLACES), (max(owner) + 1, orderings))
            banks[:, 0] = 0
            shown = banks[owner]
            truths = overall if independent else _truths(right, banks[0, 1:], orderings)
            odds = by_problem * normal(rng, stories, 1) + effects[shown]
            hits = special.ndtr(normal(rng, stories, orderings)) < special.expit(odds)
            answers = np.where(hits, 0, rng.integers(1, 5, hits.shape)).tolist()
            gains = behaviour.order_effects(hits, DISTANCES[shown], IN_ORDER[shown], samples)
            there = PLACES[shown, 1] < LINES // 2
            by_position = intervals.ratio((hits & there).sum(1), there.sum(1), samples)
            found = [intervals.share_interval(hits, samples), by_position.estimate]
            found += [gain and gain.estimate for gain in gains.values()]
            found.append(intervals.share_interval(behaviour.agreements(answers), samples))
            for (name, truth), estimate in zip(truths.items(), found, strict=True):
                yield name, case, outcome(estimate, truth)
            if case != "middling":
                continue
            # An edit makes some prompts wrong.
            accuracy, rare = WEIGHTS @ right, _UNIFORM < 1 / 15
            lost = accuracy * rare
            lost = lost[1:].mean() * (1 - 1 / orderings) if independent else lost[banks[0]].mean()
            for edit, (spoilt, change) in {
                "one ordering in 15": (rare[shown], -lost),
                "one problem in 20": (
                    (rng.random(max(stories) + 1) < 0.05)[stories, None],
                    -0.05 * truths["accuracy"],
                ),
            }.items():
                estimate = intervals.difference_interval(hits & ~spoilt, hits, samples)
                yield "an edit's change in accuracy", edit, outcome(estimate, change)
            if not independent:
                level = special.ndtr(normal(rng, stories, orderings)) < special.expit(odds[:, :1])
                yield (
                    "spread_p",
                    "no effect",
                    (behaviour.spread(level, samples).spread_p <= 0.05, 0),
                )


def draw_effects(rng, orderings, snr, decay, share):
    """[*orderings, WIDTH]. The within term is 1 a dimension, so their SNR is `snr`."""
    scale = np.arange(1, WIDTH + 1.0) ** -decay
    scale = np.sqrt(snr * scale / scale.mean() / share)
    effects = rng.standard_normal((*orderings, WIDTH)) * scale
    effects *= rng.random((*orderings, 1)) < share
    effects[..., 0, :] = 2 * scale * np.sqrt(share)
    return effects


def draw_states(rng, stories, effects, trials):
    """From effects [problems or 1, orderings, trials or 1, WIDTH]. Each trial is a layer."""
    states = effects + 0.8 * normal(rng, stories, 1, trials, WIDTH)
    return (states + 0.6 * normal(rng, stories, *states.shape[1:])).astype(np.float32)


def _by_layer(found):
    return {name: np.array(control["by_layer"]) for name, control in found["values"].items()}


def _ends(found, name, case, truth):
    for ends in zip(found[f"{name}_low"], found[f"{name}_high"], strict=True) if found else ():
        yield name, case, outcome((None, *ends), truth)


def snr_trials(rng, stories, orderings, independent, trials):
    for case, signal in SIGNALS.items():
        count = trials if signal[0] else max(trials, 1000)  # so that 5% can be told from 7%
        trial = _independent_snr if independent else _shared_snr
        for name, detail, found in trial(rng, stories, orderings, signal, count):
            if not name.endswith("_p") or not signal[0]:
                yield name, f"{case}, {detail}" if detail else case, found


def rare_trials(rng, stories, orderings, independent, trials, snr=6, share=0.05):
    """One story in 20 carries all the signal."""
    carries = (rng.random((max(stories) + 1, 1, trials, 1)) < share)[stories]
    if independent:
        effects = draw_effects(rng, (max(stories) // 2 + 1, trials, orderings), snr, 1, 1)
        effects = effects.swapaxes(1, 2)[stories // 2]
        between = squares = snr * (orderings + 3) / orderings
    else:
        effects = draw_effects(rng, (orderings,), snr, 1, 1)[None, :, None]
        between, squares = effects.var(1, ddof=1).mean(), np.square(effects).mean()
    states = draw_states(rng, stories, effects * carries, trials)
    found = _by_layer(
        (pairs.pair_controls if independent else controls.snr_controls)(states, 0, stories)
    )
    truth = share**2 * between / (1 + share * (1 - share) * squares)
    yield from _ends(found, "corrected", "one story in 20", truth)
    if not independent:
        truth = subspaces.jackknife_snr(states, stories)[0].mean()
        yield from _ends(found, "snr", "one story in 20", truth)


def _nulls(found):
    for name in ("null_p", "shuffled_null_p"):
        yield from ((name, "", (p <= 0.05, 0)) for p in found[name])


def _independent_snr(rng, stories, orderings, signal, trials):
    effects = draw_effects(rng, (max(stories) // 2 + 1, trials, orderings), *signal).swapaxes(1, 2)
    states = draw_states(rng, stories, effects[stories // 2], trials)
    found = _by_layer(pairs.pair_controls(states, 0, stories))
    yield from _ends(found, "shuffled_corrected", "", signal[0])
    # The reference lies at four times the SNR from the shuffles' centre.
    yield from _ends(found, "corrected", "", signal[0] * (orderings + 3) / orderings)
    yield from _nulls(found)


def _shared_snr(rng, stories, orderings, signal, trials, banks=4):
    for _ in range(banks):
        effects = draw_effects(rng, (orderings,), *signal)
        states = draw_states(rng, stories, effects[None, :, None], trials // banks)
        found = _by_layer(controls.snr_controls(states, 0, stories))
        plain = subspaces.jackknife_snr(states, stories)
        yield from _ends(found, "snr", "", plain[0].mean())
        for name, counted in {"corrected": effects, "shuffled_corrected": effects[1:]}.items():
            yield from _ends(found, name, "", counted.var(0, ddof=1).mean())
        yield from _nulls(found)
        is_rare = rng.random((max(stories) + 1, 1, plain.shape[1])) < 0.05
        for case, hit in {
            "": np.True_,
            "one ordering in 15": (np.arange(orderings) % 15 == 1)[:, None],
            "one problem in 20": is_rare[stories],
        }.items():
            kept = ~(hit[..., None] & (np.arange(WIDTH) < 2))
            edited = subspaces.jackknife_snr(states * kept, stories)
            for columns in zip(edited.T, plain.T, strict=True):
                estimate, truth = subspaces.snr_difference(*columns), (edited - plain)[0].mean()
                yield "an edit's change in SNR", case, outcome(estimate, truth)
        # Another model, which has most of this one's noise, and 1.5 times its signal.
        more = draw_states(rng, stories, 0 * effects[None, :, None], trials // banks)
        noise = 0.8 * (states - effects[None, :, None]) + 0.6 * more
        other = subspaces.jackknife_snr(noise + 1.5**0.5 * effects[None, :, None], stories)
        for both in np.stack([other, plain]).transpose(2, 0, 1):
            estimate = intervals.quotient_interval(both[:, 0], both[:, 1:])
            truth = other[0].mean() / plain[0].mean()
            yield "a ratio of SNRs", "", outcome(estimate, truth)


def correlation_trials(rng, trials):
    """Across unrelated models, whatever the size of the study."""

    def or_none(statistic, *columns):
        try:
            return statistic(*columns)
        except correlation.UndefinedCorrelationError:
            return None

    for _ in range(trials):
        for models in (4, 5, 7, 16):
            case, (x, y, size) = f"{models} models", rng.standard_normal((3, models))
            yield "permutation_p", case, (correlation.permutation_p_value(x, y) <= 0.05, 0)
            partial = or_none(correlation.partial_spearman, x + size, y + size, size)
            yield "partial_p", case, partial and (partial[1] <= 0.05, 0)
            rho = stats.spearmanr(x, 0.6 * x + 0.8 * y)[0].round(12)
            ends = or_none(correlation.spearman_interval, rho, models)
            yield "spearman", case, outcome(ends and (rho, *ends), 6 / np.pi * np.arcsin(0.3))


def rates(outcomes):
    """By statistic and case: the share covered or rejected, the median width, and the trials."""
    found = collections.defaultdict(list)
    for name, case, outcome in outcomes:
        found[name, case] += [outcome] if outcome else []
    return {
        key: (np.mean([a for a, _ in of_case]), np.median([b for _, b in of_case]), len(of_case))
        for key, of_case in found.items()
        if of_case
    }


def misses(found, luck=0.0):
    """`luck` is the chance at which a short run's shortfall counts as one."""

    def is_missed(name, rate, trials):
        bad, most = (
            (rate, MOST_REJECTION) if name.endswith("_p") else (1 - rate, 1 - LEAST_COVERAGE)
        )
        return bad > most and not 0 < luck < stats.binom.sf(round(bad * trials) - 1, trials, most)

    return {
        key: figures[0]
        for key, figures in found.items()
        if is_missed(key[0], figures[0], figures[2])
    }


def main(trials=1000):
    behaviour.SHUFFLES = 39  # a permutation test has the same level with fewer
    rng, missed = np.random.default_rng(0), {}
    groups = [
        (name, simulate(rng, *design, trials))
        for simulate in (answer_trials, snr_trials, rare_trials)
        for name, design in DESIGNS.items()
    ]
    for label, outcomes in [*groups, ("models", correlation_trials(rng, trials))]:
        found = rates(outcomes)
        missed |= {(label, *key): rate for key, rate in misses(found).items()}
        for name in dict.fromkeys(name for name, _ in found):
            cells = [f"{c} {r:.1%} ({w:.2f})" for (n, c), (r, w, _) in found.items() if n == name]
            print(f"{label}, {name}: {', '.join(cells)}", flush=True)
    return f"missed: {missed}" if missed else 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
