import tracemalloc

import numpy as np
import pytest
from scipy import stats

import permsnr_jax as ps
from permsnr_jax.analysis import behaviour, controls, intervals, subspaces
from permsnr_jax.analysis.by_layer import compute
from tests.support import tiny
from tests.support.states import simulate


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("strength", "problems"), [(0.0, 20), (0.1, 20), (0.3, 12), (1.0, 20)])
def test_the_corrected_snr_is_unbiased(strength, problems, monkeypatch):
    monkeypatch.setattr(controls, "SHUFFLES", 1)
    rng, trials = np.random.default_rng(0), 400
    # Each trial is a layer.
    effects = strength * rng.standard_normal((8, trials, 24))
    states = simulate(rng, effects, problems)
    found = controls.snr_controls(states, 0, range(problems))["values"]
    for name, counted in {"corrected": effects, "shuffled_corrected": effects[1:]}.items():
        value = np.array(found[name]["by_layer"])
        assert abs(value.mean() - strength**2) < 3 * stats.sem(value)
        truth = counted.var(0, ddof=1).mean()  # of these very orderings
        assert found[f"{name}_low"]["average"] < truth < found[f"{name}_high"]["average"]
    if strength < 0.2:
        assert ps.permutation_snr(states).mean() > strength**2 + 10 * stats.sem(value)


def test_the_null_p_value_is_uniform_without_an_effect():
    rng = np.random.default_rng(0)
    found = [
        controls.snr_controls(simulate(rng, np.zeros((5, 2, 8)), 10), seed, range(10))
        for seed in range(300)
    ]
    p_values = [trial["values"]["null_p"]["average"] for trial in found]
    assert stats.kstest(p_values, "uniform").pvalue > 0.01
    effects = np.zeros((5, 2, 8))
    effects[0] = 2
    sorted_apart = controls.snr_controls(simulate(rng, effects, 10), 0, range(10))["values"]
    assert sorted_apart["null_p"]["average"] == 1 / 200
    assert sorted_apart["shuffled_null_p"]["average"] > 0.05


def test_the_other_controls_match_float64_transcriptions():
    rng = np.random.default_rng(0)
    states = simulate(rng, 0.5 * rng.standard_normal((5, 1, 70)), 12) * np.arange(1, 71) + 50
    values = controls.snr_controls(states.astype(np.float32), 0, range(12))["values"]
    found, flat = (
        {name: control["average"] for name, control in values.items()},
        states.reshape(60, 70),
    )
    assert found["standardised"] == pytest.approx(
        tiny.float64_snr(stats.zscore(flat).reshape(states.shape))[0], 1e-4
    )
    problem, ordering = (states.mean(axis).var(0).sum() / flat.var(0).sum() for axis in (1, 0))
    shares = [found[f"{part}_share"] for part in ("problem", "ordering", "interaction")]
    assert shares == pytest.approx([problem, ordering, 1 - problem - ordering], 1e-3)
    shuffled = [
        tiny.float64_snr([row[rng.permutation(5)] for row in states])[0] for _ in range(400)
    ]
    assert found["null_mean"] == pytest.approx(np.mean(shuffled), 0.05)


def test_measures_of_order_invariance():
    orderings = np.array([(0, 1, 2, 3), (3, 2, 1, 0), (2, 0, 3, 1)])
    distances, samples = behaviour.kendall_distances(orderings), intervals.Samples([0, 1])
    assert distances == pytest.approx(
        [(1 - stats.kendalltau(o, range(4))[0]) / 2 for o in orderings]
    )
    hits, in_order = np.array([[1, 0, 1], [1, 0, 0]], bool), np.array([[1, 0, 1]] * 2, bool)
    effects = behaviour.order_effects(hits, np.array([distances] * 2), in_order, samples)
    assert [effect.value for effect in effects.values()] == pytest.approx([0.75, -1, 0.5])
    assert behaviour.agreements([[1, 1, 2], [None, None, 3]]) == pytest.approx(
        [1 / 3, np.nan], nan_ok=True
    )


def test_the_subspaces_are_what_they_claim():
    rng = np.random.default_rng(0)
    planted = np.linalg.qr(rng.standard_normal((60, 2)))[0].T
    states = simulate(rng, 3 * rng.standard_normal((8, 1, 2)) @ planted, 40)[:, :, 0] + 7
    states += 5 * rng.standard_normal((40, 1, 3)) @ np.linalg.qr(rng.standard_normal((60, 3)))[0].T
    found = subspaces.find_subspaces(states[:20], states[20:], 2, rng)
    for name, subspace in found.items():
        fitted_on = states[20:] if name == "matched" else states[:20]
        np.testing.assert_allclose(subspace.basis @ subspace.basis.T, np.eye(2), atol=1e-8)
        np.testing.assert_allclose(
            subspace.centre, (fitted_on @ subspace.basis.T).mean((0, 1)), atol=1e-6
        )
    assert np.square(found["ordering"].basis @ planted.T).sum() > 1.9
    held_out = states[20:].reshape(-1, 60).astype(float)
    share = (held_out @ found["ordering"].basis.T).var(0).sum() / held_out.var(0).sum()
    assert subspaces.variance_share(states[20:], found["matched"].basis) == pytest.approx(
        share, 1e-3
    )
    assert np.abs(found["matched"].basis @ found["ordering"].basis.T).max() < 1e-8


def test_the_controls_take_memory_in_proportion_to_the_states():
    def peak(problems):
        states = np.random.default_rng(0).standard_normal((problems, 2, 12, 4), np.float32)
        tracemalloc.start()
        controls.snr_controls(states, 0, range(problems))
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    assert peak(1500) < 4 * peak(500)


def test_pairs_within_groups_give_the_noise_that_all_pairs_do(monkeypatch):
    def noise(width):  # a new width is compiled afresh
        states = np.random.default_rng(0).standard_normal((401, 4, 2, 8), np.float32)
        padded = np.pad(states, [(0, 0)] * 3 + [(0, width - 8)])
        compute(
            padded, terms := controls.NullTerms(padded, 0, range(401), np.random.default_rng(0))
        )
        return terms.result()["pairwise"]

    whole = noise(8)
    monkeypatch.setattr(controls, "PAIRED_STORIES", 150)
    assert 1e-4 < np.abs(noise(9) / whole - 1).max() < 0.03
