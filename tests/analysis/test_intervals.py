import numpy as np
import pytest
from scipy import stats

from permsnr_jax.analysis import behaviour, controls, intervals, pairs, subspaces
from tests.support import calibration, tiny
from tests.support.states import simulate


@pytest.mark.sampled(1)
@pytest.mark.parametrize("design", calibration.DESIGNS)
def test_intervals_cover_and_tests_keep_their_level(design, monkeypatch):
    for module in (controls, pairs):  # the fewest with which a p-value can be 0.05
        monkeypatch.setattr(module, "SHUFFLES", 19)
    monkeypatch.setattr(behaviour, "SHUFFLES", 19)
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
