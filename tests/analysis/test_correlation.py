import itertools

import numpy as np
import pytest
from scipy import stats

import permsnr_jax as ps
from permsnr_jax.analysis import correlation
from permsnr_jax.config.paper import paper_models
from permsnr_jax.models.catalog import ancestry, nominal_size
from permsnr_jax.models.families import read_architecture
from permsnr_jax.models.placement import parameter_count
from tests.support import calibration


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


@pytest.mark.slow
def test_correlations_keep_their_level(monkeypatch):
    monkeypatch.setattr(correlation, "PERMUTATIONS", 199)
    found = calibration.rates(calibration.correlation_trials(np.random.default_rng(0), 400))
    assert (len(found), calibration.misses(found, luck=0.01)) == (12, {})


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
