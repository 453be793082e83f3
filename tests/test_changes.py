"""Files that change under a run, or between two runs, never give a mixed or stale result."""

import json
import os
import re
import threading
from pathlib import Path

import pytest
import tiny
from stand_in import StandIn

import permsnr_jax as ps
from permsnr_jax.io import files
from permsnr_jax.models.chat import Chat
from permsnr_jax.models.sources import locate
from permsnr_jax.models.weights import SafetensorsReader
from permsnr_jax.workdir import lock


def contents(workdir):
    return {path: path.read_bytes() for path in workdir.glob("d2m1/**/*") if path.is_file()}


def test_a_report_beside_a_run_changes_no_result(stand_in, cli, llama, tmp_path):
    assert cli(*tiny.flags(llama, tmp_path))[0] == 0
    tiny.edit_json(next(tmp_path.glob("*/*/summary.json")), scoring_rules=1)
    before = contents(tmp_path)
    with lock.locked(files.as_path(tmp_path)):
        status, output, log = cli("--mode=report", "--workdir", tmp_path)
    assert (status, contents(tmp_path)) == (0, before)
    assert "in use by another run, so its results are reported as they are stored" in log
    assert "tiny-1B" in output
    assert "marked by earlier rules" in output
    assert "marked by earlier rules" not in cli("--mode=report", "--workdir", tmp_path)[1]


@pytest.mark.parametrize("successor", ["is running", "has finished"])
def test_a_stalled_holder_of_a_lease_writes_nothing_more(
    successor, stand_in, cli, llama, bucket, monkeypatch
):
    outcomes, left = StandIn.run, {}

    def stalling(*arguments):
        bucket.fault = lambda _, path: 400 if path.endswith(lock.LOCK) else None
        threading.Event().wait(lock.STALE_SECONDS)
        bucket.objects["run/.lock"] = b"the successor's", bucket.objects["run/.lock"][1]
        bucket.generations["run/.lock"] = next(bucket.counter)
        if successor == "has finished":
            del bucket.objects["run/.lock"]
        left.update(bucket.objects)
        bucket.fault = lambda *_: None
        return outcomes(*arguments)

    monkeypatch.setattr(StandIn, "run", stalling)
    status, _, log = cli(*tiny.flags(llama, "gs://bucket/run"))
    assert bucket.objects == left
    assert (status, "another run has taken over" in log) == (75, True)


@pytest.mark.parametrize("when", ["before it is read", "while it is read"])
def test_a_checkpoint_that_is_saved_over_joins_no_chunks(
    when, cli, llama, own_llama, tmp_path, monkeypatch
):
    fields, workdir = {"sampling__max_new_tokens": 0, "controls__snr": False}, tmp_path / "run"
    assert cli(*tiny.flags(own_llama, workdir, **fields))[0] == 0
    chunks, read = set(workdir.glob("*/own*/chunks/*")), SafetensorsReader.__call__
    saves = [tiny.write(tmp_path / "later", "llama", seed=5) / "model.safetensors"]

    def reading(*arguments):
        if saves:
            saves.pop().replace(own_llama / "model.safetensors")
        return read(*arguments)

    monkeypatch.setattr(SafetensorsReader, "__call__", reading)
    models = [llama, own_llama] if when == "before it is read" else own_llama
    status, _, log = cli(*tiny.flags(models, workdir, task__problems=8, **fields))
    assert set(workdir.glob("*/own*/chunks/*")) == chunks
    assert (status, "its files changed while it was in use" in log) == (1, True)


def test_a_checkpoint_that_is_saved_over_is_not_converted(cli, own_llama, tmp_path, monkeypatch):
    read = SafetensorsReader.__call__
    monkeypatch.setattr(
        SafetensorsReader, "__call__", lambda *a: tiny.write(own_llama, "llama", 5) and read(*a)
    )
    status, output, log = cli(
        "--mode=convert", f"--config.models={own_llama}", "--workdir", tmp_path
    )
    assert (status, output, "its files changed" in log) == (1, "", True)
    with pytest.raises(ps.ModelError, match="its files changed"):
        ps.load(own_llama)


def test_files_that_keep_their_content_have_not_changed(own_llama):
    checkpoint = locate(str(own_llama))
    fingerprint = checkpoint.fingerprint
    os.utime(own_llama / "model.safetensors")
    with checkpoint.unchanged():
        assert locate(str(own_llama)).fingerprint == fingerprint


@pytest.fixture
def ran(stand_in, cli, llama, tmp_path):
    """Runs a file with these problems. Returns the status, and how many Overall covers."""

    def call(*lines, ids="", name="own.jsonl", **fields):
        rows = [{"lines": list(each), "after": "So?", "answer": 1} for each in lines]
        rows = [row | ({"id": ids[index]} if ids else {}) for index, row in enumerate(rows)]
        (tmp_path / name).write_text("\n".join(map(json.dumps, rows)))
        fields = {"task__columns": "lines=lines"} | fields
        fields = {"task__problems": 100, "task__file": tmp_path / name} | fields
        status, output, _ = cli(*tiny.flags(llama, tmp_path / "run", **fields))
        if "Overall" not in output:
            return status, None
        header, *below = output[output.index("Overall") :].splitlines()[1:]
        row = next(line for line in below if "tiny" in line)
        return status, int(row.split()[header.split().index("problems")])

    return call


def test_overall_covers_what_the_file_holds(ran):
    three, four, five = ("abc", "def", "ghi"), ("abcd", "efgh", "ijkl"), ("abcde", "fghij", "klmno")
    assert ran(*three) == (0, None)
    assert ran(*three, *four) == (0, 6)
    assert ran(*three, *four, task__problems=2) == (0, 6), "asking for less discards nothing"
    assert ran(*three, *five) == (0, 6)
    assert ran(*three, *four) == (0, 6)


def test_a_file_whose_own_name_has_a_line_count_retires_no_other(ran):
    assert ran("abc", "def", name="x-3lines.jsonl") == (0, 2)
    assert ran("abcd", "efgh", name="x-4lines.jsonl") == (0, 4)


def test_problems_with_results_cannot_move_out_of_a_setting_that_stays(ran):
    assert ran("abc", "def", "ghi", "jkl", "mno", "pqr")[0] == 0
    assert ran("abc", "def", "ghi", "jklx", "mnox", "pqrx") == (2, None)


def test_corrected_ids_reach_the_responses(ran, tmp_path):
    for ids in ("123", "xyz", ""):
        assert ran("abc", "def", "ghi", ids=ids)[0] == 0
        stored = next(tmp_path.glob("run/*/*/responses.jsonl")).read_text().splitlines()
        for rows in (map(json.loads, stored), ps.open_workdir(tmp_path / "run").responses()):
            assert "".join([row.get("id", "") for row in rows][::4]) == ids


@pytest.mark.parametrize("change", ["repair", "growth", "growth after repair"])
def test_controls_outlive_a_change_to_the_responses(change, stand_in, cli, llama, tmp_path):
    assert cli(*tiny.flags(llama, tmp_path, keep_pooled=False))[0] == 0
    before = ps.open_workdir(tmp_path).controls()
    if "repair" in change:
        next(tmp_path.glob("*/*/responses.jsonl")).write_text("{")
    more = ["--config.sampling.max_new_tokens=9"] if "growth" in change else []
    assert cli(f"--workdir={tmp_path}", *more)[0] == 0
    assert ps.open_workdir(tmp_path).controls() == before


@pytest.mark.parametrize("keep_pooled", [True, False])
def test_corrected_needed_items_replace_what_rested_on_them(
    keep_pooled, stand_in, cli, llama, tmp_path, monkeypatch
):
    def found(name, needed):
        rows = [
            {"lines": [f"{c}{n}" for c in "wxyz"], "answer": 1, "needed": [needed(n)]}
            for n in range(6)
        ]
        (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
        fields = {
            "task__file": tmp_path / "a.jsonl",
            "task__orderings": 18,
            "keep_pooled": keep_pooled,
        }
        assert (
            cli(*tiny.flags(llama, tmp_path / name, sampling__max_new_tokens=0, **fields))[0] == 0
        )
        results = ps.open_workdir(tmp_path / name)
        return results.controls(), results.summary()["position_baseline"]

    def by_place_of_w(self, requests, generation):
        for outcome in run(self, requests, generation):
            text = decode(requests[outcome.index].tokens.tolist()).partition("user\n")[2]
            outcome.pooled += 3 * re.findall("[wxyz]", text).index("w")
            yield outcome

    run, decode = StandIn.run, Chat(locate(str(llama))).decode
    monkeypatch.setattr(StandIn, "run", by_place_of_w)
    before, baseline = found("run", lambda n: 0)
    corrected, fresh = found("run", lambda n: 3), found("fresh", lambda n: 3)
    name = "explained_needed_positions"
    assert before[name]["average"] > 0.9 > 0.5 > fresh[0][name]["average"]
    assert corrected[1] == fresh[1] != baseline
    kept = {
        k: v
        for k, v in fresh[0].items()
        if keep_pooled or not k.startswith(("explained", "remaining"))
    }
    assert corrected[0] == kept


def test_a_report_refuses_a_field_that_it_would_ignore(stand_in, cli, llama, tmp_path):
    flags = tiny.flags(llama, tmp_path, controls__snr=False)
    assert cli(*flags)[0] == cli("--mode=report", *flags, "--config.batch.slots=7")[0] == 0
    for flag in ("task.score=contains", "task.pattern=(a)", "task.problems=3", "seed=1"):
        status, _, log = cli("--mode=report", f"--workdir={tmp_path}", f"--config.{flag}")
        assert status == 2
        assert f"a report shows what was run, with {flag.partition('=')[0]} = " in log


def test_a_config_may_be_a_path(stand_in, llama, tmp_path):
    values = {"models": [str(llama)], "task": {"problems": 2, "orderings": 2}}
    values["sampling"] = {"max_new_tokens": 0}
    (tmp_path / "own.py").write_text(f"def get_config():\n    return {values!r}")
    assert len(ps.run(tmp_path / "own.py", tmp_path / "run").table()) == 1
    with pytest.raises(ps.UsageError, match="config is a dict"):
        ps.run(values, tmp_path / "run")


def test_only_what_the_lock_gives_can_write_to_a_workdir():
    package = Path(ps.__file__).parent
    writes = re.compile(r"\b(files\.(write_\w+|remove\w*|copy_folder)|save_arrays|Writer|Store)\(")
    sources = [*package.glob("study/*.py"), *package.glob("workdir/*.py")]
    found = {path.name for path in sources if writes.search(path.read_text())}
    assert found == {"lock.py", "store.py", "writer.py"}
