"""What the SNR measures, the further poolings' controls, and the independent design."""

import csv

import numpy as np
import pytest

import permsnr_jax as ps
from permsnr_jax.analysis.explained import fitting
from permsnr_jax.config.fields import TaskOptions
from permsnr_jax.tasks.features import ordering_features
from permsnr_jax.tasks.settings import make_settings
from permsnr_jax.workdir.statistics import of_pooling
from tests.support import tiny
from tests.support.reports import all_said

WIDTH = 64


def planted(setting, parts, rng):
    """States in which each feature [orderings, count] has its share of an SNR of 0.2."""
    effects = np.zeros((len(setting.orderings), WIDTH))
    for share, feature in parts:
        shift = (feature - feature.mean(0)) @ rng.standard_normal((feature.shape[1], WIDTH))
        effects += shift * np.sqrt(0.2 * share / shift[1:].var(0).mean())
    states = effects[None] + rng.standard_normal((len(setting.problems), *effects.shape))
    return states[:, :, None].astype(np.float32)


def averages(setting, states):
    return {
        n: c.average
        for n, c in of_pooling(setting, 0, "mean", states, True).controls.values.items()
    }


@pytest.mark.parametrize(
    ("group", "share"),
    [("function_names", 0.6), ("needed_positions", 0.3), ("rule_distances", 0.8)],
)
def test_planted_states_give_back_their_share(group, share):
    (setting,), rng = make_settings(TaskOptions(((2, 4),), 20, 301), 0), np.random.default_rng(0)
    shown = [setting.problems[0].shown_lines(ordering) for ordering in setting.orderings]
    names = np.array([[line[0] == "G" for line in lines] for lines in shown])
    places = np.array([[o.index(0), o.index(1)] for o in setting.orderings])
    feature = {
        "function_names": np.c_[names[:, 0], names[:, -1], np.diff(names).sum(1) / 3],
        "needed_positions": places,
        "rule_distances": np.abs(np.diff(places)),
    }[group]
    parts = [(share, feature), (1 - share, rng.standard_normal((301, 40)))]
    found = averages(setting, planted(setting, parts, rng))
    assert found[f"explained_{group}"] == pytest.approx(share, abs=0.05)
    assert found["explained_all"] == pytest.approx(share, abs=0.05)
    assert found[f"explained_{group}_p"] == 0.005
    assert found["explained_snr"] == pytest.approx(0.2 * share, abs=0.015)
    assert found["explained_snr"] + found["remaining_snr"] == pytest.approx(0.2, abs=0.01)


@pytest.mark.parametrize("signal", [0, 1])
def test_noise_is_not_explained(signal):
    (setting,), rng = make_settings(TaskOptions(((2, 4),), 20, 97), 0), np.random.default_rng(0)
    found = averages(setting, planted(setting, [(signal, rng.standard_normal((97, 40)))], rng))
    for group in fitting(ordering_features(setting)):
        assert found[f"explained_{group}"] < 0.01
        assert found[f"explained_{group}_p"] > 0.01


def test_too_few_shuffles_are_said_to_be(stand_in, cli, llama, tmp_path):
    fields = {"task__settings": "d2m4", "controls__poolings": "last_token"}
    cli(*tiny.flags(llama, tmp_path, **fields))
    assert "too few orderings to say what the SNR measures" in all_said(tmp_path)
    found = ps.open_workdir(tmp_path).controls()
    assert not [name for name in found if "explained" in name]
    states = ps.open_workdir(tmp_path).pooled(pooling="last_token")
    snr = tiny.float64_snr(states).mean()
    low, high, null = (
        found[f"pooled_last_token_{n}"] for n in ("snr_low", "snr_high", "null_mean")
    )
    assert low["average"] < snr < high["average"]
    rng = np.random.default_rng(0)
    shuffled = [
        tiny.float64_snr([rng.permutation(of_problem) for of_problem in states]) for _ in range(300)
    ]
    assert null["average"] == pytest.approx(np.mean(shuffled), 0.05)


def test_each_pair_of_problems_has_its_own_shuffles(stand_in, cli, llama, tmp_path):
    fields = {"task__settings": "d2m4", "task__design": "independent"}
    for workdir, size in (("grown", (3, 3)), ("grown", (9, 5)), ("whole", (9, 5))):
        size_fields = dict(zip(("task__problems", "task__orderings"), size, strict=True))
        status, output, log = cli(*tiny.flags(llama, tmp_path / workdir, **fields | size_fields))
        assert status == 0, log
    tiny.assert_same_results(tmp_path / "grown", tmp_path / "whole")
    assert "corrected SNR" in output
    results = ps.open_workdir(tmp_path / "whole")
    shown = np.reshape([row["user"].splitlines()[2:12] for row in results.prompts()], (9, 5, 10))
    banks = [
        tuple(tuple(map(list(of_problem[0]).index, lines)) for lines in of_problem)
        for of_problem in shown
    ]
    assert banks[0:8:2] == banks[1::2]
    assert len({ordering for bank in banks for ordering in bank}) == 1 + 5 * 4
    assert [tuple(row["lines"]) for row in results.orderings() if row["pair"] == 4] == [*banks[8]]

    states = results.pooled()[:8].astype(np.float64)
    effects = states - states.mean(1, keepdims=True)
    signal = (effects[::2] * effects[1::2]).sum((1, 3)).mean(0) / 4
    within = np.square(states[::2] - states[1::2]).sum(-1).mean((0, 1)) / 2
    (row,) = csv.DictReader((tmp_path / "whole" / "results.csv").read_text().splitlines())
    assert float(row["snr"]) == pytest.approx((signal / within).mean(), 1e-4)
    assert row["snr_formula"] == "corrected"
    assert cli("--mode=report", f"--workdir={tmp_path / 'whole'}", figures=True)[0] == 0
    assert "hold for all orderings" in (tmp_path / "whole" / "report.html").read_text()
