"""What a workdir gives from Python, and how results of earlier releases gain today's statistics."""

import csv
import json
import re
import shutil

import numpy as np
import pytest

import permsnr_jax as ps
from permsnr_jax.config.fields import TaskOptions
from permsnr_jax.io import arrays
from permsnr_jax.tasks.items import Items
from permsnr_jax.tasks.positions import position_baseline
from permsnr_jax.tasks.problem import Problem, Setting
from permsnr_jax.tasks.settings import make_settings
from tests.support import tiny
from tests.support.paths import FIXTURES


@pytest.mark.parametrize("kind", ["composition", "fixed_functions", "deduction"])
@pytest.mark.parametrize(("pair", "orderings"), [((2, 4), 50), ((2, 4), 8), ((3, 2), 5)])
def test_the_position_baseline_is_the_best_score_of_copying(kind, pair, orderings):
    (setting,) = make_settings(TaskOptions((pair,), 5, orderings, kind=kind), 0)
    scores = {}
    for problem in setting.problems:
        last = problem.lines[pair[0] - 1 :: pair[0]]
        for ordering in setting.orderings:
            lines = problem.lines_text(ordering).splitlines()
            lists = {"lines": lines, "last": [line for line in lines if line in last]}
            copied = {
                (n, i): x == last[0] for n, values in lists.items() for i, x in enumerate(values)
            }
            if kind == "deduction":
                listed = re.findall(r"\w+", problem.after.partition(":")[2])
                copied |= {i: name == problem.answer for i, name in enumerate(listed)}
            for rule, is_right in copied.items():
                scores.setdefault(rule, []).append(is_right)
    assert position_baseline(setting) == pytest.approx(max(map(np.mean, scores.values())))


def test_the_position_baseline_of_a_file_is_its_commonest_choice():
    def baseline(answers, **fields):
        problems = tuple(Problem("", "", ("x", "y"), "", answer, **fields) for answer in answers)
        return position_baseline(Setting("file", problems, ((0, 1), (1, 0))))

    assert baseline("AAAB", choices=("A", "B")) == 0.75
    assert baseline("AAAB", choices=("A", "B"), items=Items.OPTIONS) == 0.5
    assert baseline([1, 2]) is None


def test_results_give_every_table(stand_in, cli, llama, own_llama, tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "FILE_BYTES", 200)  # so that a layer is gathered from pieces
    fields = {"chunk_prompts": 12, "report__exclude": own_llama}
    assert cli(*tiny.flags([llama, own_llama], tmp_path / "run", **fields))[0] == 0
    assert cli("--mode=report", "--workdir", tmp_path / "run")[0] == 0
    results, model = ps.open_workdir(tmp_path / "run"), str(llama)
    states = results.pooled(model)
    (row,) = csv.DictReader((tmp_path / "run" / "results.csv").read_text().splitlines())
    assert float(row["snr_shuffled"]) == pytest.approx(tiny.float64_snr(states[:, 1:]).mean(), 1e-5)
    assert float(row["position_baseline"]) == results.table()[0]["position_baseline"] >= 0.5
    for layer in (1, -1):
        np.testing.assert_array_equal(results.pooled(model, layer=layer), states[:, :, layer])
    with pytest.raises(ps.UsageError, match="to 2"):
        results.pooled(model, layer=3)
    assert results.all_responses() == [
        row | {"model": name, "setting": "d2m1"}
        for name in results.models
        for row in results.responses(name)
    ]
    lines = [re.findall(r"^[FG]\(.*", row["user"], re.M) for row in results.prompts()[:4]]
    assert [[lines[0][i] for i in row["lines"]] for row in results.orderings()] == lines
    assert len(results.controls(model)["shuffled_corrected"]["by_layer"]) == 3
    assert len(results.measurements(model)) == 24


@pytest.mark.parametrize("mode", ["run", "report", "dropped"])
def test_earlier_results_gain_todays_statistics(mode, cli, tmp_path, monkeypatch):
    shutil.copytree(FIXTURES / "v1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    results = ps.open_workdir("workdir")
    before = json.loads(next(tmp_path.glob("workdir/*/*/controls.json")).read_text())["values"]
    assert before.keys() - results.controls().keys() == {
        *("corrected_low", "corrected_high", "length_regressed")
    }
    states = results.pooled()
    if mode == "dropped":
        shutil.rmtree(next(tmp_path.glob("workdir/*/*/pooled")))
    status, output, log = cli(f"--mode={mode.replace('dropped', 'report')}", "--workdir=workdir")
    after = results.controls()
    assert status == 0, log
    assert "length_regressed" not in after
    assert results.summary()["position_baseline"] >= 0.5
    assert ("are outdated" in output) == ("corrected_low" not in after) == (mode == "dropped")
    if mode != "dropped":
        assert results.summary()["snr_shuffled"] == pytest.approx(
            tiny.float64_snr(states[:, 1:]).mean(), 1e-4
        )
        for name in ("corrected", "null_mean"):
            assert after[name]["average"] == pytest.approx(before[name]["average"], 1e-4)
        assert after["corrected_high"]["average"] > before["corrected_high"]["average"]
