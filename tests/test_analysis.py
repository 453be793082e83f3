import itertools

import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from scipy import stats

import permsnr_jax as ps
from permsnr_jax.analysis import behaviour, controls, correlation, subspaces
from permsnr_jax.config.paper import paper_models
from permsnr_jax.models.catalog import ancestry, nominal_size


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
    sizes = [nominal_size(model) / 1e9 for model in paper_models()]
    assert sizes == [1.5, 3, 7, 1.5, 7, 1.5, 7, 1, 3, 8, 7, 1, 1.5, 7, 1.5, 7]
    assert [ancestry(model) for model in paper_models()].count("Qwen2.5") == 11
    assert nominal_size("HuggingFaceTB/SmolLM2-135M-Instruct@7b") == 135e6
    assert nominal_size("runs/7B/gpt2") is None


@pytest.mark.parametrize(
    ("strength", "problems"), [(0.0, 20), (0.1, 20), (0.3, 12), (0.3, 40), (1.0, 20)]
)
def test_the_corrected_snr_is_unbiased_and_its_interval_covers(strength, problems, monkeypatch):
    monkeypatch.setattr(controls, "SHUFFLES", 1)
    rng, trials = np.random.default_rng(0), 400
    effects = strength * rng.standard_normal((8, 1, 24))
    truth = effects.var(0, ddof=1).mean()
    # Each trial is a layer.
    states = simulate(rng, np.repeat(effects, trials, axis=1), problems)
    found = controls.snr_controls(states, np.zeros((problems, 8)), 0)["values"]
    value, low, high = (
        np.array(found[f"corrected{end}"]["by_layer"]) for end in ("", "_low", "_high")
    )
    assert abs(value.mean() - truth) < 3 * stats.sem(value)
    assert 0.90 <= np.mean((low <= truth) & (truth <= high)) <= 0.98
    assert found["corrected_low"]["average"] < truth < found["corrected_high"]["average"]
    if strength < 0.2:
        assert ps.permutation_snr(states).mean() > truth + 10 * stats.sem(value)


def test_the_null_p_value_is_uniform_without_an_effect():
    rng, lengths = np.random.default_rng(0), np.zeros((10, 5))
    found = [
        controls.snr_controls(simulate(rng, np.zeros((5, 2, 8)), 10), lengths, seed)
        for seed in range(300)
    ]
    p_values = [each["values"]["null_p"]["average"] for each in found]
    assert stats.kstest(p_values, "uniform").pvalue > 0.01
    strong = controls.snr_controls(simulate(rng, rng.standard_normal((5, 2, 8)), 10), lengths, 0)
    assert strong["values"]["null_p"]["average"] == 1 / 200


def test_the_other_controls_match_float64_transcriptions():
    rng = np.random.default_rng(0)
    lengths = rng.integers(190, 210, (12, 1)) + rng.integers(0, 2, (12, 5))
    states = (
        simulate(rng, 0.5 * rng.standard_normal((5, 1, 6)), 12) * np.arange(1, 7)
        + lengths[:, :, None, None] / 4
    )
    found = {
        name: each["average"]
        for name, each in controls.snr_controls(states.astype(np.float32), lengths, 0)[
            "values"
        ].items()
    }
    flat, design = states.reshape(60, 6), np.column_stack([np.ones(60), lengths.ravel()])
    residuals = flat - design @ np.linalg.lstsq(design, flat)[0]
    assert found["length_regressed"] == pytest.approx(
        tiny.float64_snr(residuals.reshape(states.shape))[0], 1e-4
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
    assert found["null_mean"] == pytest.approx(np.mean(shuffled), 0.15)


@pytest.mark.parametrize("shape", [(2, 2), (0.4, 4), (40, 40)])
def test_the_accuracy_interval_allows_for_hard_and_easy_problems(shape):
    rng, truth = np.random.default_rng(0), shape[0] / sum(shape)
    intervals = [
        behaviour.share_interval(rng.random((30, 20)) < rng.beta(*shape, (30, 1)))
        for _ in range(500)
    ]
    assert 0.9 <= np.mean([low <= truth <= high for _, low, high in intervals]) <= 0.99
    assert behaviour.share_interval(np.zeros((30, 20), bool)).high > 0.05


def test_measures_of_order_invariance():
    orderings = [(0, 1, 2, 3), (3, 2, 1, 0), (2, 0, 3, 1)]
    distances = behaviour.kendall_distances(orderings)
    assert distances == pytest.approx(
        [(1 - stats.kendalltau(o, range(4))[0]) / 2 for o in orderings]
    )
    assert [behaviour.in_order(o, (0, 1)) for o in orderings] == [True, False, True]
    hits = np.array([[1.0, 0, 1], [1, 0, 0]])
    assert behaviour.slope(hits, distances).value == pytest.approx(
        stats.linregress(distances, hits.mean(0)).slope
    )
    assert behaviour.agreement([[1, 1, 2], [None, None, 3]]).value == pytest.approx(1 / 6)


def test_the_subspaces_are_what_they_claim():
    rng = np.random.default_rng(0)
    planted = np.linalg.qr(rng.standard_normal((60, 2)))[0].T
    states = simulate(rng, 3 * rng.standard_normal((8, 1, 2)) @ planted, 40)[:, :, 0] + 7
    states += 5 * rng.standard_normal((40, 1, 3)) @ np.linalg.qr(rng.standard_normal((60, 3)))[0].T
    found = subspaces.find_subspaces(states, 2, rng)
    for each in found.values():
        np.testing.assert_allclose(each.basis @ each.basis.T, np.eye(2), atol=1e-8)
        np.testing.assert_allclose(each.centre, (states @ each.basis.T).mean((0, 1)), atol=1e-6)
    assert np.square(found["ordering"].basis @ planted.T).sum() > 1.9
    assert found["matched"].variance_share == pytest.approx(found["ordering"].variance_share, 1e-3)
    assert np.abs(found["matched"].basis @ found["ordering"].basis.T).max() < 1e-8


def test_the_jackknife_leaves_out_each_problem():
    rng = np.random.default_rng(0)
    states = simulate(rng, rng.standard_normal((4, 2, 5)), 6)
    expected = [
        tiny.float64_snr(states),
        *(tiny.float64_snr(np.delete(states, t, 0)) for t in range(6)),
    ]
    np.testing.assert_allclose(subspaces.jackknife_snr(states), expected, rtol=1e-9)
    values = rng.random(9)
    means = np.array([values.mean(), *(np.delete(values, i).mean() for i in range(9))])
    assert subspaces.jackknife_interval(means)[1:] == pytest.approx(
        stats.ttest_1samp(values, 0).confidence_interval()
    )
