"""Nothing is lost, repeated or mixed, however a run ends."""

import errno
import json
import os
import random
import shutil
import signal
import time

import pytest

import permsnr_jax as ps
from permsnr_jax.engine.runner import Runner
from permsnr_jax.workdir.writer import Writer
from tests.support import tiny
from tests.support.workdirs import SMALL, committed

KILLS = int(os.environ.get("PERMSNR_KILLS", "3"))


@pytest.fixture
def finished(cli, own_llama, tmp_path):
    """A finished workdir, an untouched copy of it, and the result's folder."""
    assert cli(*tiny.flags(own_llama, tmp_path / "run"))[0] == 0
    (folder,) = (tmp_path / "run" / "d2m1").glob("own-llama-*")
    return tmp_path / "run", shutil.copytree(tmp_path / "run", tmp_path / "copy"), folder


@pytest.fixture
def commits(monkeypatch):
    made, commit = [], Writer.commit

    def recording(self, rows, states):
        commit(self, rows, states)
        if states:
            problems = dict.fromkeys(row["problem"] for row in rows)
            made.append((self.folder.path.parent.name, self.folder.path.name[:3], *problems))

    monkeypatch.setattr(Writer, "commit", recording)
    return made


def test_a_finished_run_loads_no_model(cli, own_llama, finished, monkeypatch):
    monkeypatch.setattr(Runner, "place", None)
    assert cli(*tiny.flags(own_llama, finished[0]))[0] == 0
    own_llama.rename(own_llama.with_name("moved"))
    assert cli(*tiny.flags(own_llama, finished[1]))[0] == 0


def test_only_new_models_and_settings_are_computed(cli, llama, own_llama, finished, commits):
    assert cli(*tiny.flags([own_llama, llama], finished[0], task__settings="d2m1,d1m3"))[0] == 0
    assert {commit[:2] for commit in commits} == {("d1m3", "own"), ("d1m3", "tin"), ("d2m1", "tin")}
    assert len(ps.open_workdir(finished[0]).table()) == 4


def test_changes_that_would_mix_results_are_refused(cli, own_llama, finished):
    changes = {
        "seed": 1,
        "dtype": "bfloat16",
        "sampling__top_k": 3,
        "sampling__temperature": 0,
    }
    for field, value in changes.items():
        status, _, log = cli(*tiny.flags(own_llama, finished[0], **{field: value}))
        assert status == 2, log
        assert log.split()[1] == field.replace("__", "."), log
    tiny.write(own_llama, "llama", seed=5)
    status, _, log = cli(*tiny.flags(own_llama, finished[0]))
    assert status == 2, log
    assert "the weights" in log
    tiny.assert_same_results(*finished[:2])


def test_a_folder_of_other_results_is_left_alone(cli, llama, tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    assert cli(*tiny.flags(llama, tmp_path))[0] == 2
    assert (tmp_path / "results.csv").read_text() == "mine"


def test_damage_is_detected_and_recomputed(cli, own_llama, finished, commits):
    workdir, copy, folder = finished
    tiny.flip_a_bit(folder / "pooled" / "000001")
    with pytest.raises(ps.ModelError, match="damaged"):
        ps.open_workdir(workdir).pooled()
    record = folder / "chunks" / "000003.json"
    record.write_text(record.read_text().replace('"ordering": 1', '"ordering": 2'))
    (folder / "chunks" / "000004.json").write_text("")
    shutil.rmtree(folder / "pooled" / "000005")
    assert cli(*tiny.flags(own_llama, workdir))[0] == 0
    assert sorted(commit[2] for commit in commits) == [1, 3, 4, 5]

    (folder / "responses.jsonl").write_text("")
    assert cli(*tiny.flags(own_llama, workdir))[0] == 0
    assert len(commits) == 4
    tiny.assert_same_results(workdir, copy)


def test_pooled_states_can_be_dropped(cli, own_llama, finished, commits):
    workdir, copy, folder = finished
    for keep in (False, True):
        assert cli(*tiny.flags(own_llama, workdir, keep_pooled=keep))[0] == 0
    assert not commits
    assert not (folder / "pooled").exists()
    assert ps.open_workdir(workdir).summary()["snr"] == ps.open_workdir(copy).summary()["snr"]
    with pytest.raises(ps.UsageError, match="dropped"):
        ps.open_workdir(workdir).pooled()


def test_a_full_disk_ends_the_run_and_loses_nothing(
    cli, own_llama, finished, commits, tmp_path, monkeypatch
):
    def fsync(_):
        if len(commits) >= 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        status, _, log = cli(*tiny.flags(own_llama, tmp_path / "full"))
    assert status == 75, log
    assert "the disk is full" in log.splitlines()[-1]
    assert cli(*tiny.flags(own_llama, tmp_path / "full", chunk_prompts=12))[0] == 0
    assert sorted(problem for commit in commits for problem in commit[2:]) == list(range(6))
    tiny.assert_same_results(tmp_path / "full", finished[1])


@pytest.mark.slow
@pytest.mark.newest
def test_a_killed_run_resumes_to_the_results_of_an_unbroken_one(cli, llama, tmp_path):
    """PERMSNR_KILLS sets the number of SIGKILLs."""
    rng, workdir, size = random.Random(0), tmp_path / "killed", {"task__problems": 12 * (KILLS + 2)}

    def committed():
        return {path: path.stat().st_mtime_ns for path in workdir.glob("*/*/chunks/*.json")}

    for number in [signal.SIGTERM, signal.SIGINT] + [signal.SIGKILL] * KILLS:
        before, early = committed(), number == signal.SIGKILL and rng.random() < 0.25
        process = tiny.start(
            tiny.flags(llama, workdir, mesh__cpu_devices=rng.choice([1, 2, 4]), **size)
        )
        while not early and committed() == before:
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.01)
        time.sleep(rng.uniform(0, 8 if early else 0.25))
        process.send_signal(number)
        _, log = process.communicate(timeout=30)
        assert process.returncode == (-number if number == signal.SIGKILL else 128 + number)
        assert "Traceback" not in log
        assert before.items() <= committed().items(), "committed work was redone"
    assert cli(*tiny.flags(llama, workdir, **size))[0] == 0
    assert cli(*tiny.flags(llama, tmp_path / "unbroken", **size | {"chunk_prompts": 400}))[0] == 0
    tiny.assert_same_results(workdir, tmp_path / "unbroken")


@pytest.mark.parametrize("field", ["snr", "accuracy", "parameters", "forced_choice_accuracy"])
def test_an_edited_summary_is_made_again(field, stand_in, cli, llama, tmp_path):
    assert cli(*tiny.flags(llama, tmp_path, **SMALL))[0] == 0
    (path,) = tmp_path.glob("*/*/summary.json")
    right, chunks = json.loads(path.read_text()), committed(tmp_path)
    tiny.edit_json(path, **{field: 0.75})
    assert ps.open_workdir(tmp_path).table() == []
    assert cli(*tiny.flags(llama, tmp_path, **SMALL))[0] == 0
    assert (json.loads(path.read_text()), committed(tmp_path)) == (right, chunks)


def test_only_our_own_leftovers_are_removed(stand_in, cli, llama, tmp_path):
    assert cli(*tiny.flags(llama, tmp_path, **SMALL))[0] == 0
    (folder,) = (path.parent for path in tmp_path.glob("*/*/chunks"))
    ours = [
        place / f"a.json.{'0f' * 16}.partial" for place in (tmp_path, folder, folder / "chunks")
    ]
    theirs = [tmp_path / "notes.partial", folder / "chunks" / "notes.json", folder / "pooled" / "x"]
    for path in ours + theirs:
        path.write_text("")
    assert cli(*tiny.flags(llama, tmp_path, **SMALL))[0] == 0
    assert [path for path in ours + theirs if path.exists()] == theirs


def test_damage_that_keeps_its_time_is_recomputed_in_the_same_run(stand_in, cli, llama, tmp_path):
    assert cli(*tiny.flags(llama, tmp_path / "run", **SMALL))[0] == 0
    path = next(tmp_path.glob("run/*/*/pooled/000001/mean/0.*"))
    status = path.stat()
    path.write_bytes(bytes(status.st_size))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    for name in ("run", "fresh"):
        assert cli(*tiny.flags(llama, tmp_path / name, **SMALL | {"task__problems": 3}))[0] == 0
    tiny.assert_same_results(tmp_path / "run", tmp_path / "fresh")


@pytest.mark.parametrize("change", ["repair", "growth", "growth after repair"])
def test_controls_outlive_a_change_to_the_responses(change, stand_in, cli, llama, tmp_path):
    assert cli(*tiny.flags(llama, tmp_path, keep_pooled=False))[0] == 0
    before = ps.open_workdir(tmp_path).controls()
    if "repair" in change:
        next(tmp_path.glob("*/*/responses.jsonl")).write_text("{")
    more = ["--config.sampling.max_new_tokens=9"] if "growth" in change else []
    assert cli(f"--workdir={tmp_path}", *more)[0] == 0
    assert ps.open_workdir(tmp_path).controls() == before
