"""A study that grows gives what a fresh one does, and computes only what it lacks."""

import collections
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

import permsnr_jax as ps
from permsnr_jax.backend import Request, in_streams
from permsnr_jax.engine.backend import JaxModel
from permsnr_jax.engine.hardware import Hardware
from permsnr_jax.io import arrays, files
from permsnr_jax.study.prompts import Prompts
from permsnr_jax.workdir.writer import Writer
from tests.support import tiny
from tests.support.paths import FIXTURES
from tests.support.reports import all_said

V1 = FIXTURES / "v1"


class Killed(BaseException):
    pass


@pytest.fixture(scope="module")
def terse(tmp_path_factory):
    """One token in eight ends its response."""
    folder = tiny.write(tmp_path_factory.mktemp("growth") / "terse", "mistral")
    tiny.edit_json(folder / "generation_config.json", eos_token_id=list(range(1, 421, 8)))
    return folder


@pytest.fixture
def computed(monkeypatch):
    """Each prompt that is sent to a back end: its key, its request, and whether it samples."""
    sent, work_for = [], Prompts.work_for

    def recording(self, gaps):
        requests, generation = work_for(self, gaps)
        sent.extend((g.prompt, r, bool(generation)) for g, r in zip(gaps, requests, strict=True))
        return requests, generation

    monkeypatch.setattr(Prompts, "work_for", recording)
    return sent


def killed_at(count, monkeypatch, call):
    """From the given write on, nothing more reaches the disk."""
    writes = []

    def guarded(write):
        def wrapper(*arguments):
            writes.append(write)
            if len(writes) > count:
                raise Killed
            return write(*arguments)

        return wrapper

    with monkeypatch.context() as patch:
        for module, name in [(files, "write_file"), (files, "remove"), (arrays, "save_arrays")]:
            patch.setattr(module, name, guarded(getattr(module, name)))
        try:
            assert call()[0] == 0
        except Killed:
            return True
    return False


def assert_equals_fresh(grown, fresh):
    tiny.assert_same_results(grown, fresh)
    found, expected = (ps.open_workdir(workdir).summary() for workdir in (grown, fresh))
    for name, snr in expected["snr_by_pooling"].items():
        np.testing.assert_allclose(found["snr_by_pooling"][name], snr, rtol=1e-3, atol=1e-9)
    for name in ("poolings", "sampling", "cut_off", "forced_choice_accuracy", "tokens_digest"):
        assert found[name] == expected[name]
    null = [
        json.loads(next(workdir.glob("*/*/controls.json")).read_text())["values"]["null_mean"]
        for workdir in map(Path, (grown, fresh))
    ]
    assert null[0]["average"] == pytest.approx(null[1]["average"], 1e-3)


def grow_at_random(seed, steps, cli, model, tmp_path, monkeypatch, computed):
    rng, workdir = random.Random(seed), tmp_path / "grown"
    size = {"task__problems": 2, "task__orderings": 2, "sampling__max_new_tokens": 3 * (seed % 2)}
    size |= {"controls__poolings": "", "controls__forced_choice": False}
    facts, cut_at, commit = collections.defaultdict(set), collections.Counter(), Writer.commit

    def recording(self, rows, states):
        commit(self, rows, states)
        for row in rows:
            key = row["problem"], row["ordering"]
            new = {*states, *["choices"] * bool(row["choice_scores"])}
            assert not new & facts[key], "committed twice"
            facts[key] |= new | ({"finished"} if row.get("finished") else set())
            cut_at[key] = max(cut_at[key], row.get("tokens", 0))

    def attempt(writes):
        had, cut = collections.defaultdict(set, {k: set(v) for k, v in facts.items()}), +cut_at
        computed.clear()
        died = killed_at(writes, monkeypatch, lambda: cli(*tiny.flags(model, workdir, **size)))
        poolings = {"mean", *filter(None, size["controls__poolings"].split(","))}
        assert len({key for key, _, _ in computed}) == len(computed)
        for key, request, samples in computed:
            unfinished = "finished" not in had[key] and cut[key] < size["sampling__max_new_tokens"]
            unscored = size["controls__forced_choice"] and "choices" not in had[key]
            assert unfinished or unscored or poolings - had[key], "computed without need"
            assert (samples, bool(request.continuations)) == (unfinished, unscored)
            assert len(request.response) == samples * cut[key]
        return died

    with monkeypatch.context() as patch:
        patch.setattr(Writer, "commit", recording)
        for step in range(steps):
            # A higher limit at the end, so that some responses are continued.
            last = ["sampling__max_new_tokens"] if step == steps - 1 else []
            for field in rng.sample(list(size), rng.choice([1, 2])) + last:
                if field == "controls__poolings":
                    size[field] += "," + rng.choice(["rules", "last_token", "question"])
                elif field == "controls__forced_choice":
                    size[field] = True
                else:
                    size[field] += rng.randint(1, 4 if "tokens" in field else 2)
            while attempt(rng.randrange(24)) and rng.random() < 0.6:
                continue
        assert not attempt(10_000)
        assert not attempt(10_000)
        assert not computed
    assert cli(*tiny.flags(model, tmp_path / "fresh", **size))[0] == 0
    assert_equals_fresh(workdir, tmp_path / "fresh")


@pytest.mark.sampled(2)
@pytest.mark.parametrize("seed", range(8))
def test_random_growth_with_kills(seed, stand_in, cli, terse, tmp_path, monkeypatch, computed):
    grow_at_random(seed, 7, cli, terse, tmp_path, monkeypatch, computed)


@pytest.mark.slow
@pytest.mark.newest
def test_random_growth_with_kills_on_the_engine(cli, terse, tmp_path, monkeypatch, computed):
    one, continued, engine = Hardware.at_hand(1), [], JaxModel.run
    monkeypatch.setattr(Hardware, "at_hand", lambda: one)

    def recording(self, requests, generation, on_work=None):
        continued.extend(request for request in requests if request.response)
        return engine(self, requests, generation)

    monkeypatch.setattr(JaxModel, "run", recording)
    grow_at_random(1, 6, cli, terse, tmp_path, monkeypatch, computed)
    assert continued


def test_asking_for_less_discards_nothing(stand_in, cli, terse, tmp_path, computed, monkeypatch):
    more = {"controls__forced_choice": True, "controls__poolings": "rules"}
    assert cli(*tiny.flags(terse, tmp_path / "run", **more))[0] == 0
    before = shutil.copytree(tmp_path / "run", tmp_path / "before")
    computed.clear()
    less = {"task__problems": 2, "task__orderings": 3, "sampling__max_new_tokens": 0}
    status, _, log = cli(*tiny.flags(terse, tmp_path / "run", **less))
    assert status == 0, log
    assert computed == []
    assert "keeps task.problems = 6" in log
    assert "reusing 1 of 1 results" in log
    assert_equals_fresh(tmp_path / "run", before)

    # Growth that is given up binds nobody, and is still there when it is wanted.
    larger = tiny.flags(terse, tmp_path / "run", task__problems=20, sampling__max_new_tokens=9)
    assert killed_at(24, monkeypatch, lambda: cli(*larger))
    started = set(tmp_path.glob("run/*/*/chunks/*"))
    computed.clear()
    assert (cli(*tiny.flags(terse, tmp_path / "run"))[0], computed) == (0, [])
    assert_equals_fresh(tmp_path / "run", before)
    assert cli(*larger)[0] == 0
    assert started < set(tmp_path.glob("run/*/*/chunks/*"))
    assert min(key for key, _, _ in computed)[0] > 6


def test_dropped_states_are_recomputed_only_for_a_new_snr(stand_in, cli, terse, tmp_path, computed):
    def grown(**fields):
        computed.clear()
        assert cli(*tiny.flags(terse, tmp_path / "run", keep_pooled=False, **fields))[0] == 0
        assert not list(tmp_path.glob("run/*/*/pooled"))
        return len(computed), sum(samples for _, _, samples in computed)

    assert grown() == (24, 24)
    cut_off = sum(not row["finished"] for row in ps.open_workdir(tmp_path / "run").responses())
    assert 0 < cut_off < 24
    assert grown(sampling__max_new_tokens=9) == (cut_off, cut_off)
    assert grown(task__problems=7) == (28, 4)
    size = {"task__problems": 7, "sampling__max_new_tokens": 9}
    assert cli(*tiny.flags(terse, tmp_path / "new", **size))[0] == 0
    found, fresh = (ps.open_workdir(tmp_path / name) for name in ("run", "new"))
    assert (found.responses(), found.summary()["snr"]) == (
        fresh.responses(),
        fresh.summary()["snr"],
    )


def test_a_file_grows_at_its_end_only(stand_in, cli, terse, tmp_path, computed):
    def ran(*lines):
        rows = ({"lines": list(letters), "after": "So?", "answer": 1} for letters in lines)
        (tmp_path / "own.jsonl").write_text("\n".join(map(json.dumps, rows)))
        computed.clear()
        return cli(*tiny.flags(terse, tmp_path / "run", task__file=tmp_path / "own.jsonl"))

    assert ran("abc", "def")[0] == 0
    assert (ran("abc", "def", "ghij", "klm")[0], len(computed)) == (0, 8)
    assert [row["problems"] for row in ps.open_workdir(tmp_path / "run").table()] == [3, 1]
    status, _, log = ran("abc", "xyz", "ghij", "klm")
    assert status == 2, log
    assert computed == []
    assert "task has other problems" in log
    assert cli("--workdir", tmp_path / "run", "--config.task.settings=d1m3")[0] == 0
    assert ps.open_workdir(tmp_path / "run").settings[-1] == "d1m3"


def test_a_workdir_alone_continues_with_its_config(stand_in, cli, terse, tmp_path, computed):
    assert cli(*tiny.flags(terse, tmp_path, seed=3))[0] == 0
    tiny.edit_json(
        path := tmp_path / "manifest.json",
        config=json.loads(path.read_text())["config"] | {"hosts": {"cluster": "slurm"}},
    )
    computed.clear()
    assert (cli("--workdir", tmp_path)[0], computed) == (0, [])
    assert (cli("--workdir", tmp_path, "--config.task.orderings=5")[0], len(computed)) == (0, 6)
    assert ps.open_workdir(tmp_path).summary()["seed"] == 3


def test_a_model_that_has_not_grown_is_left_out_of_correlations(
    stand_in, cli, terse, llama, tmp_path
):
    assert cli(*tiny.flags([terse, llama], tmp_path))[0] == 0
    status, output, log = cli(*tiny.flags(terse, tmp_path, task__orderings=5), figures=True)
    assert status == 0, log
    assert f"{llama} has not grown with d2m1" in output
    assert "needs at least 3 models, has 1" in all_said(tmp_path)
    assert [row["orderings"] for row in ps.open_workdir(tmp_path).table()] == [5, 4]


def test_other_tokens_are_not_mixed_in(stand_in, cli, terse, tmp_path):
    assert cli(*tiny.flags(terse, tmp_path))[0] == 0
    tiny.edit_json(next(tmp_path.glob("*/*/run.json")), tokens_digest="of another tokenizer")
    status, _, log = cli(*tiny.flags(terse, tmp_path, task__problems=7))
    assert status == 1, log
    assert "its token ids differ" in log


@pytest.mark.slow
@pytest.mark.newest
@pytest.mark.parametrize("state", ["finished", "half finished", "dropped"])
def test_format_version_1_grows_through_kills(state, cli, tmp_path, monkeypatch, computed):
    shutil.copytree(V1, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    (folder,) = Path("workdir/d2m1").glob("checkpoint-*")
    if state == "half finished":
        (folder / "summary.json").unlink()
        (folder / "chunks" / "000002.json").unlink()
    elif state == "dropped":
        tiny.edit_json(folder / "summary.json", pooled_kept=False)
        shutil.rmtree(folder / "chunks")
        shutil.rmtree(folder / "pooled")
    size = {"task__problems": 5, "task__orderings": 5, "controls__poolings": "last_token"}
    for writes in range(9):  # up to the first commit
        assert killed_at(
            writes, monkeypatch, lambda: cli(*tiny.flags("./checkpoint", "workdir", **size))
        )
        assert len(ps.open_workdir("workdir").table()) == (state != "half finished")
        assert (
            cli("--mode=report", "--workdir", shutil.copytree("workdir", f"copy{writes}"))[0] == 0
        )
    assert cli("--workdir=workdir")[0] == 0
    old = 2 if state == "half finished" else 4
    assert not [key for key, _, samples in computed if samples and key[0] < old and key[1] < 4]
    assert cli("--workdir=workdir", "--config.sampling.max_new_tokens=9")[0] == 0
    assert cli(*tiny.flags("./checkpoint", "fresh", sampling__max_new_tokens=9, **size))[0] == 0
    assert_equals_fresh("workdir", "fresh")


@pytest.mark.newest
@pytest.mark.lowest
def test_format_version_2_opens_whole_and_grows(cli, tmp_path, monkeypatch, computed):
    shutil.copytree(V1 / "checkpoint", tmp_path / "checkpoint")
    shutil.copytree(V1.with_name("v2") / "workdir", tmp_path / "workdir")
    monkeypatch.chdir(tmp_path)
    stored = ps.open_workdir("workdir")
    assert stored.pooled(pooling="last_token").shape[:2] == (3, 3)
    assert tiny.float64_snr(stored.pooled()).mean() == pytest.approx(stored.summary()["snr"], 1e-4)
    assert (cli("--workdir=workdir")[0], computed) == (0, [])
    assert cli("--workdir=workdir", "--config.sampling.max_new_tokens=6")[0] == 0
    assert {len(request.response) for _, request, _ in computed} == {4}
    first = [row for row in ps.open_workdir(V1 / "workdir").responses() if row["problem"] < 3]
    assert ps.open_workdir("workdir").responses() == [row for row in first if row["ordering"] < 3]


@pytest.mark.slow
def test_interventions_of_two_sizes_are_kept_apart(cli, llama, tmp_path):
    def intervened(workdir, **size):
        fields = {"intervene__rank": 1, "intervene__scales": 0, "sampling__max_new_tokens": 0}
        status, output, log = cli("--mode=intervene", *tiny.flags(llama, workdir, **fields, **size))
        assert status == 0, log
        return output[output.index("Interventions") :]

    small = intervened(tmp_path / "run")
    larger = tiny.flags(llama, tmp_path / "run", task__problems=8, sampling__max_new_tokens=0)
    assert "Interventions" not in cli(*larger)[1]
    grown = intervened(tmp_path / "run", task__problems=8)
    assert grown == intervened(tmp_path / "fresh", task__problems=8) != small
    assert len(list(tmp_path.glob("run/*/*/interventions/*/effects.json"))) == 2


@pytest.mark.slow
def test_a_models_settings_are_one_stream_that_changes_no_result(cli, terse, tmp_path, monkeypatch):
    streams, run, commit, log = [], JaxModel.run, Writer.commit, []

    def recording(self, requests, generation, on_work=None):
        streams.append(len(requests))
        for outcome in run(self, requests, generation, on_work=None):
            log.append(outcome.index)
            yield outcome

    def killed_in_the_overlap(self, rows, states):
        if max(log) >= 24:
            raise Killed
        commit(self, rows, states)

    def ran(name, settings):
        size = {"sampling__max_new_tokens": 30, "batch__slots": 8, "controls__snr": False}
        return cli(*tiny.flags(terse, tmp_path / name, task__settings=settings, **size))[0]

    one = Hardware.at_hand(1)
    monkeypatch.setattr(Hardware, "at_hand", lambda: one)
    monkeypatch.setattr(JaxModel, "run", recording)
    assert ran("together", "d2m1,d1m3") == 0
    assert max(log[:24]) >= 24, "the second setting starts before the first has ended"
    assert (ran("apart", "d2m1"), ran("apart", "d1m3"), streams) == (0, 0, [48, 24, 24])
    tiny.assert_same_results(tmp_path / "together", tmp_path / "apart")

    log.clear()
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Writer, "commit", killed_in_the_overlap)
        ran("killed", "d2m1,d1m3")
    kept = len(list(tmp_path.glob("killed/*/*/chunks/*")))
    assert (0 < kept < 6, ran("killed", "d2m1,d1m3"), streams[-1]) == (True, 0, 48 - 4 * kept)
    tiny.assert_same_results(tmp_path / "killed", tmp_path / "apart")


@pytest.mark.parametrize(
    ("second", "sampling", "streams"),
    [
        ((100, 60, 7), None, [[0, 1]]),
        ((100, 60, 7), "another", [[0], [1]]),
        ((100, 400, 7), None, [[0], [1]]),  # far longer
        ((100, 60, 8), None, [[0], [1]]),  # with another prefix
    ],
)
def test_only_like_work_shares_a_stream(second, sampling, streams):
    def requests(prefix, rest, token):
        return [Request(np.array([token] * prefix + [last] * rest)) for last in (1, 2)]

    assert in_streams([(requests(100, 50, 7), None), (requests(*second), sampling)]) == streams
