import itertools
import tracemalloc

import calibration
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from scipy import stats

import permsnr_jax as ps
from permsnr_jax.analysis import behaviour, controls, correlation, intervals, pairs, subspaces
from permsnr_jax.config.paper import paper_models
from permsnr_jax.models.catalog import ancestry, nominal_size
from permsnr_jax.models.families import read_architecture
from permsnr_jax.models.placement import parameter_count


def simulate(rng, effects, problems):
    """States whose within-ordering variance is 1 a dimension: 0.64 by problem, 0.36 by prompt."""
    by_problem = 0.8 * rng.standard_normal((problems, 1, *effects.shape[1:]))
    return (effects + by_problem + 0.6 * rng.standard_normal((problems, *effects.shape))).astype(
        np.float32
    )


def test_snr_matches_the_formula_despite_a_large_offset():
    rng = np.random.default_rng(0)
    states = simulate(rng, 0.3 * rng.standard_normal((7, 3, 32)), 9) + np.float32(5000)
    np.testing.assert_allclose(ps.permutation_snr(states), tiny.float64_snr(states), rtol=1e-5)
    np.testing.assert_allclose(
        ps.permutation_snr(jnp.asarray(states)), tiny.float64_snr(states), rtol=1e-5
    )
    far = states.astype(np.float64) + 1e9
    np.testing.assert_allclose(ps.permutation_snr(far), tiny.float64_snr(states), rtol=1e-5)


def test_snr_takes_torch_tensors():
    torch = pytest.importorskip("torch")
    states = torch.randn(4, 3, 2, 8, generator=torch.manual_seed(0)).bfloat16().requires_grad_()
    np.testing.assert_allclose(
        ps.permutation_snr(states), tiny.float64_snr(states.detach().float().numpy()), rtol=1e-5
    )


@pytest.mark.parametrize(
    ("states", "message"),
    [
        (np.ones((6, 3, 8)), "reshape"),
        (np.ones((0, 2, 2, 2)), "shape"),
        (np.full((2, 2, 2, 2), np.nan), "not finite"),
        (np.ones((1, 3, 2, 2)), "two or more"),
        ("a", "dtype"),
    ],
)
def test_snr_explains_bad_states(states, message):
    with pytest.raises(ValueError, match=message):
        ps.permutation_snr(states)


def test_table_one_gives_its_p_values():
    # The table's correlations are rounded too, so the p-value is known only within a range.
    for rho, p, rounding in [(0.815, 2.13e-4, 5e-7), (0.647, 9.11e-3, 5e-6), (0.469, 0.078, 5e-4)]:
        low, high = (correlation.partial_p_value(rho + step, 16) for step in (5e-4, -5e-4))
        assert low - rounding <= p <= high + rounding


def tied_columns(seed, count=16):
    rng = np.random.default_rng(seed)
    size = rng.choice([1, 1.5, 3, 7, 8], count)
    accuracy = np.round(size / 20 + rng.random(count) / 2, 1)
    return accuracy, np.round(accuracy + rng.random(count), 1), size


@pytest.mark.parametrize("seed", range(4))
def test_spearman_and_its_permutation_p_match_scipy(seed):
    accuracy, snr, _ = tied_columns(seed)
    assert correlation.spearman(accuracy, snr) == pytest.approx(stats.spearmanr(accuracy, snr)[0])
    x, y = accuracy[:5], snr[:5]
    rhos = np.abs([stats.spearmanr(shuffled, y)[0] for shuffled in itertools.permutations(x)])
    assert correlation.permutation_p_value(x, y) == pytest.approx(np.mean(rhos >= rhos[0] - 1e-9))


def test_partial_spearman_matches_pingouin():
    pingouin = pytest.importorskip("pingouin")
    frame = pytest.importorskip("pandas").DataFrame
    for seed in range(5):
        columns = tied_columns(seed)
        expected = pingouin.partial_corr(
            frame(dict(zip("xyz", columns, strict=True))), "x", "y", "z", method="spearman"
        )
        assert ps.partial_spearman(*columns) == pytest.approx(
            (expected["r"].iloc[0], expected.iloc[0, -1])
        )


@pytest.mark.parametrize(
    ("columns", "reason"),
    [
        (([1, 2, 3], [1, 3, 2], [2, 1, 3]), "at least 4 models"),
        (([0, 0, 0, 0], [1, 3, 2, 4], [2, 1, 3, 4]), "accuracy is the same"),
        (([1, 2, 3, 4], [1, 3, 2, 4], [1, 2, 3, 4]), "size alone"),
        (([1, 2, 3, 4], [1, 3, 2], [1, 2, 3, 4]), "shapes"),
    ],
)
def test_an_undefined_correlation_says_why(columns, reason):
    with pytest.raises(ValueError, match=reason):
        ps.partial_spearman(*columns)


def test_sizes_and_families_of_the_papers_models():
    sizes = [
        nominal_size(name, parameter_count(read_architecture(model["config"]))) / 1e9
        for name, model in paper_models().items()
    ]
    assert sizes == [1.5, 3, 7, 1.5, 7, 1.5, 7, 1, 3, 8, 7, 1, 1.5, 7, 1.5, 7]
    assert [ancestry(model) for model in paper_models()].count("Qwen2.5") == 11
    assert nominal_size("HuggingFaceTB/SmolLM2-135M-Instruct@7b", 134_515_008) == 135e6
    assert nominal_size("runs/7B/gpt2", 7_100_000_000) == 7.1e9


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("strength", "problems"), [(0.0, 20), (0.1, 20), (0.3, 12), (1.0, 20)])
def test_the_corrected_snr_is_unbiased(strength, problems, monkeypatch):
    monkeypatch.setattr(controls, "SHUFFLES", 1)
    rng, trials = np.random.default_rng(0), 400
    # Each trial is a layer.
    effects = strength * rng.standard_normal((8, trials, 24))
    states = simulate(rng, effects, problems)
    found = controls.snr_controls(states, 0, range(problems))["values"]
    for name, own in {"corrected": effects, "shuffled_corrected": effects[1:]}.items():
        value = np.array(found[name]["by_layer"])
        assert abs(value.mean() - strength**2) < 3 * stats.sem(value)
        truth = own.var(0, ddof=1).mean()  # of these very orderings
        assert found[f"{name}_low"]["average"] < truth < found[f"{name}_high"]["average"]
    if strength < 0.2:
        assert ps.permutation_snr(states).mean() > strength**2 + 10 * stats.sem(value)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("design", calibration.DESIGNS)
def test_intervals_cover_and_tests_keep_their_level(design, monkeypatch):
    for module in (controls, pairs):  # the fewest with which a p-value can be 0.05
        monkeypatch.setattr(module, "SHUFFLES", 19)
    monkeypatch.setattr(behaviour, "_SHUFFLES", 19)
    rng, size = np.random.default_rng(0), calibration.DESIGNS[design]
    # Too few trials to judge each case alone, as the whole simulation does.
    trials = [*calibration.answer_trials(rng, *size, 50), *calibration.snr_trials(rng, *size, 100)]
    found = calibration.rates((name, "", outcome) for name, _, outcome in trials)
    assert (len(found), calibration.misses(found, luck=0.01)) == (11 if size[2] else 15, {})


@pytest.mark.slow
@pytest.mark.parametrize("design", ["20 x 8", "100 x 8, independent"])
def test_an_snrs_interval_covers_a_signal_that_few_stories_carry(design):
    trials = calibration.rare_trials(np.random.default_rng(0), *calibration.DESIGNS[design], 200)
    found = calibration.rates(trials)
    assert found
    assert calibration.misses(found) == {}


@pytest.mark.slow
def test_correlations_keep_their_level(monkeypatch):
    monkeypatch.setattr(correlation, "_PERMUTATIONS", 199)
    found = calibration.rates(calibration.correlation_trials(np.random.default_rng(0), 400))
    assert (len(found), calibration.misses(found, luck=0.01)) == (12, {})


@pytest.mark.parametrize(("right", "count"), [(0, 1000), (30, 2000), (7, 20), (20, 20)])
def test_an_interval_of_single_hits_is_clopper_pearsons(right, count):
    found = intervals.share_interval(np.arange(count) < right, intervals.Samples(range(count)))
    low, high = stats.binomtest(right, count).proportion_ci()
    assert found.low <= low + 1e-9 and found.high >= high - 1e-9
    assert found[1:] == pytest.approx((low, high), abs=0.05 * (high - low))


def test_an_interval_of_many_problems_is_students():
    rng, samples = np.random.default_rng(0), intervals.Samples(range(5000))
    hits, distances = rng.random((5000, 9)) < 0.4, rng.random(9)
    found = intervals.slope(hits, np.tile(distances, (5000, 1)), samples).estimate
    slopes = np.polyfit(distances, hits.T, 1)[0]
    expected = stats.ttest_1samp(slopes, 0).confidence_interval()
    assert found == pytest.approx((slopes.mean(), *expected), abs=5e-4)
    assert intervals.share_interval(np.zeros((5000, 8)), samples).high < 0.001
    assert intervals.share_interval(np.ones((30, 2)), intervals.Samples([0] * 30)) == (
        1,
        None,
        None,
    )


def test_the_null_p_value_is_uniform_without_an_effect():
    rng = np.random.default_rng(0)
    found = [
        controls.snr_controls(simulate(rng, np.zeros((5, 2, 8)), 10), seed, range(10))
        for seed in range(300)
    ]
    p_values = [each["values"]["null_p"]["average"] for each in found]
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
    found, flat = {name: each["average"] for name, each in values.items()}, states.reshape(60, 70)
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


def test_the_correlation_within_families_ignores_what_differs_between_them():
    accuracy, snr = np.array([1, 2, 3, 5, 4, 6, 7]), np.array([3, 1, 2, 4, 6, 5, 7])
    means = np.array([2, 2, 2, 5, 5, 5, 7])
    expected = stats.pearsonr(accuracy - means, snr - means)[0]
    assert correlation.within_families(accuracy, snr, list("aaabbbc")) == pytest.approx(expected)
    with pytest.raises(ValueError, match="too few relatives"):
        correlation.within_families(accuracy, snr, list("abcdefg"))


def test_a_partial_p_value_is_one_that_the_sample_can_support():
    assert ps.partial_spearman([1, 2, 3, 4], [1, 2, 3, 4], [2, 1, 4, 3]) == (1, 2 / 24)
    assert ps.partial_spearman([0, 0, 0, 1], [0, 0, 0, 1], [2, 1, 4, 3]) == (1, 2 / 4)


def test_measures_of_order_invariance():
    orderings = np.array([(0, 1, 2, 3), (3, 2, 1, 0), (2, 0, 3, 1)])
    distances, samples = behaviour.kendall_distances(orderings), intervals.Samples([0, 1])
    assert distances == pytest.approx(
        [(1 - stats.kendalltau(o, range(4))[0]) / 2 for o in orderings]
    )
    hits, in_order = np.array([[1, 0, 1], [1, 0, 0]], bool), np.array([[1, 0, 1]] * 2, bool)
    effects = behaviour.order_effects(hits, np.array([distances] * 2), in_order, samples)
    assert [each.value for each in effects.values()] == pytest.approx([0.75, -1, 0.5])
    assert behaviour.agreement([[1, 1, 2], [None, None, 3]], samples).value == pytest.approx(1 / 3)


def test_the_subspaces_are_what_they_claim():
    rng = np.random.default_rng(0)
    planted = np.linalg.qr(rng.standard_normal((60, 2)))[0].T
    states = simulate(rng, 3 * rng.standard_normal((8, 1, 2)) @ planted, 40)[:, :, 0] + 7
    states += 5 * rng.standard_normal((40, 1, 3)) @ np.linalg.qr(rng.standard_normal((60, 3)))[0].T
    found = subspaces.find_subspaces(states[:20], states[20:], 2, rng)
    for name, each in found.items():
        own = states[20:] if name == "matched" else states[:20]
        np.testing.assert_allclose(each.basis @ each.basis.T, np.eye(2), atol=1e-8)
        np.testing.assert_allclose(each.centre, (own @ each.basis.T).mean((0, 1)), atol=1e-6)
    assert np.square(found["ordering"].basis @ planted.T).sum() > 1.9
    held_out = states[20:].reshape(-1, 60).astype(float)
    share = (held_out @ found["ordering"].basis.T).var(0).sum() / held_out.var(0).sum()
    assert subspaces.variance_share(states[20:], found["matched"].basis) == pytest.approx(
        share, 1e-3
    )
    assert np.abs(found["matched"].basis @ found["ordering"].basis.T).max() < 1e-8


def test_the_jackknife_leaves_out_each_problem():
    rng = np.random.default_rng(0)
    states = simulate(rng, rng.standard_normal((4, 2, 5)), 6)
    expected = [
        tiny.float64_snr(states),
        *(tiny.float64_snr(np.delete(states, t, 0)) for t in range(6)),
    ]
    np.testing.assert_allclose(subspaces.jackknife_snr(states, range(6)), expected, rtol=1e-9)
    values = rng.random(9)
    means = np.array([values.mean(), *(np.delete(values, i).mean() for i in range(9))])
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    on_log_scale = means[0] * np.exp((high - means[0]) / means[0])
    assert intervals.jackknife_interval(means[0], means[1:])[1:] == pytest.approx(
        (low, on_log_scale)
    )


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
        return controls._measure(padded, 0, range(401), np.random.default_rng(0))["pairwise"]

    whole = noise(8)
    monkeypatch.setattr(controls, "_PAIRED", 150)
    assert 1e-4 < np.abs(noise(9) / whole - 1).max() < 0.03
