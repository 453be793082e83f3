"""A workdir that an earlier release made from a file, with interventions and shared premises.

Its file holds JSON under a .csv name, and spells an answer TRUE where the choice is True.
"""

import json
import shutil
from pathlib import Path

import pytest
from scipy import stats

import permsnr_jax as ps
from permsnr_jax.io import files
from permsnr_jax.tasks.scoring import mark
from permsnr_jax.workdir.effects import Edits
from permsnr_jax.workdir.folder import ResultFolder
from permsnr_jax.workdir.reading import Workdir
from tests.support import tiny
from tests.support.paths import FIXTURES

ONE_STORY, SEPARATE, SHARED = "mine-2lines", "mine-3lines", "mine-4lines"


@pytest.fixture(autouse=True)
def earlier(tmp_path, monkeypatch):
    shutil.copytree(FIXTURES / "v2" / "file", tmp_path, dirs_exist_ok=True)
    shutil.copytree(FIXTURES / "v1" / "checkpoint", tmp_path / "checkpoint")
    monkeypatch.chdir(tmp_path)


def stored(setting, name):
    (path,) = Path("workdir", setting).glob(f"*/{name}")
    return json.loads(path.read_text())


def _values(estimates):
    return {name: estimate[0] for name, estimate in estimates.items()}


def test_python_withholds_what_the_report_does(cli):
    results = ps.open_workdir("workdir")
    assert [row["snr"] is None for row in results.table()] == [False, False, True]
    ends = [f"{name}_{end}" for name in ("corrected", "snr") for end in ("low", "high")]
    values = stored(SEPARATE, "controls.json")["values"]
    assert results.controls(setting=SEPARATE) == {
        n: v for n, v in values.items() if not n.endswith(tuple(ends))
    }
    assert [name for name in results.controls(setting=SHARED) if "_share" not in name] == [
        "standardised"
    ]
    before = stored(SHARED, "controls.json")["values"]["null_p"]["average"]
    shutil.copytree("workdir", "dropped", ignore=shutil.ignore_patterns("pooled"))
    assert (
        "controls of an earlier release are outdated"
        in cli("--mode=report", "--workdir=dropped")[1]
    )
    assert ps.open_workdir("dropped").controls(setting=SHARED) == results.controls(setting=SHARED)

    assert cli("--mode=report", "--workdir=workdir")[0] == 0
    assert results.controls(setting=SHARED)["null_p"]["average"] >= before
    assert stored(SHARED, "controls.json")["stories"] == 6
    assert stored(ONE_STORY, "summary.json")["snr"] is None
    assert not list(Path("workdir", ONE_STORY).glob("*/controls.json"))


def test_it_resumes_and_reports_in_its_own_folder(cli):
    before = stored(SEPARATE, "interventions/*/effects.json")
    assert "rename it to mine.jsonl" in cli("--workdir=workdir")[2]
    shutil.move("mine.csv", "mine.jsonl")
    status, output, log = cli("--workdir=workdir", "--config.task.file=mine.jsonl", figures=True)
    assert status == 0, log
    assert "reusing 3 of 3 results" in log
    assert f"in {SHARED}: an earlier release's intervention did not keep stories apart" in output
    assert SHARED not in Path("workdir/tables/interventions.csv").read_text()

    after = stored(SEPARATE, "interventions/*/effects.json")
    assert after["layers"] == before["levels"]
    assert "levels" not in after
    # No response has an answer, so an edit has no accuracy to change.
    pairs = zip(after["conditions"], before["conditions"], strict=True)
    for today, earlier in pairs:
        assert earlier["change"].pop("accuracy")[0] == 0
        assert _values(today["change"]) == pytest.approx(
            _values(earlier["change"]) | {"no_answer": 0}
        )
    assert _values(after["baseline"]) == pytest.approx(
        _values(before["baseline"]) | {"no_answer": 1}
    )
    # Three held-out problems with no hit, as SciPy has it.
    assert after["baseline"]["accuracy"][2] == pytest.approx(
        stats.binomtest(0, 3).proportion_ci().high
    )
    assert ["ordering_minus" in c for c in after["conditions"]] == [False, True, False]
    assert "the two are not compared" in output


@pytest.mark.slow
def test_it_grows_once_its_file_is_named_for_what_it_holds(cli):
    status, _, log = cli("--workdir=workdir", "--config.task.orderings=5")
    assert status == 2, log
    assert "rename it to mine.jsonl" in log
    lines = Path("mine.csv").read_text().splitlines()[:-2]  # an intervention refuses one story
    Path("mine.jsonl").write_text("\n".join(lines))
    flags = ["--workdir=workdir", "--config.task.file=mine.jsonl"]
    assert cli(*flags, "--mode=intervene")[0] == 0
    assert stored(SHARED, "interventions/*_by-story/effects.json")["held_out_problems"] == 6
    Path("mine.jsonl").write_text("\n".join([*lines, lines[0].replace("F(0)", "F(9)")]))
    status, _, log = cli(*flags)
    assert status == 0, log
    assert "6 of 7 problems are done" in log
    answers = [row["answer"] for row in ps.open_workdir("workdir").prompts(SEPARATE)[::4]]
    assert answers == ["TRUE"] * 6 + ["True"]


@pytest.mark.parametrize("states", ["kept", "dropped"])
@pytest.mark.parametrize("mode", ["run", "report"])
def test_edited_runs_are_marked_by_the_plain_runs_rules(cli, monkeypatch, mode, states):
    for folder in list(Path("workdir").rglob("pooled")) if states == "dropped" else ():
        shutil.rmtree(folder)
    right = {"extracted": "True", "correct": True}
    monkeypatch.setattr("permsnr_jax.workdir.marking.mark", lambda *a: mark(*a) | right)
    monkeypatch.setattr("permsnr_jax.workdir.stamp.RULES", 99)
    shutil.move("mine.csv", "mine.jsonl")
    renamed = ["--config.task.file=mine.jsonl"] if mode == "run" else []
    assert cli(f"--mode={mode}", "--workdir=workdir", *renamed)[0] == 0
    effects = stored(SEPARATE, "interventions/*/effects.json")
    assert effects["baseline"]["accuracy"][0] == 1
    assert [condition["change"]["accuracy"][0] for condition in effects["conditions"]] == [0, 0, 0]
    assert stored(SEPARATE, "interventions/*/ordering_x0.0/summary.json")["accuracy"] == 1


def test_an_edit_that_only_loses_answers_changes_no_accuracy(cli, monkeypatch):
    final = ResultFolder.final

    def planted(folder):
        found = final(folder)
        for index, row in enumerate(found.responses if found else ()):
            is_lost = folder.path.name.startswith("ordering_x") and index % 2 == 0
            row.update(extracted=None if is_lost else "True", correct=not is_lost)
        return found

    assert cli("--mode=report", "--workdir=workdir")[0] == 0
    monkeypatch.setattr(ResultFolder, "final", planted)
    (path,) = Path("workdir", SEPARATE).glob("*/summary.json")
    plain = ResultFolder(files.as_path(path.parent))
    setting = Workdir("workdir").setting(SEPARATE)
    (edits,) = Edits.of(plain, plain.final(), setting)
    ordering, random, _ = edits.with_accuracies(edits.stored()).conditions
    assert (ordering.change["accuracy"][0], ordering.change["no_answer"][0]) == (0, 0.5)
    assert random.ordering_minus["accuracy"][0] == 0


def test_results_marked_by_two_sets_of_rules_make_no_table():
    (path,) = Path("workdir", SHARED).glob("*/summary.json")
    tiny.edit_json(path, scoring_rules=1)
    with pytest.raises(ps.UsageError, match="--mode=report"):
        ps.open_workdir("workdir").table()


@pytest.mark.newest
@pytest.mark.lowest
def test_format_version_1_opens_whole_and_resumes(cli, tmp_path, monkeypatch):
    shutil.copytree(FIXTURES / "v1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    stored = ps.open_workdir("workdir")
    assert ps.permutation_snr(stored.pooled()).mean() == pytest.approx(
        stored.summary()["snr"], 1e-5
    )
    assert cli("--mode=report", "--workdir=workdir", figures=True)[0] == 0
    assert (tmp_path / "workdir" / "report.html").exists()

    (folder,) = Path("workdir/d2m1").glob("checkpoint-*")
    (folder / "summary.json").unlink()
    (folder / "chunks" / "000002.json").unlink()
    status, _, log = cli(*tiny.flags("./checkpoint", "workdir", task__problems=4, chunk_prompts=8))
    assert status == 0, log
    assert "2 of 4 problems are done" in log
    tiny.assert_same_results("workdir", FIXTURES / "v1" / "workdir")
