"""Helper processes change no result, whatever happens to them."""

import collections
import json
import logging
import os
import random
import signal
import sys
import threading
import time

import psutil
import pytest

import permsnr_jax as ps
from permsnr_jax.study.helpers import Helper
from tests.support import tiny
from tests.support.errands import complain, die_in_a_helper, die_once, fail_oddly
from tests.support.stand_in import StandIn

FIELDS = {"controls__forced_choice": True, "controls__poolings": "rules"}
KILLS = int(os.environ.get("PERMSNR_KILLS", "3"))


def helpers_of(process):
    return [child for child in psutil.Process(process).children() if is_helper(child)]


def is_helper(process):
    try:
        return "permsnr_jax.io.child" in process.cmdline()
    except psutil.NoSuchProcess:  # a zombie too
        return False


def derived_files(workdir):
    names = "summary.json", "controls.json", "responses.jsonl", "measurements.jsonl", "prompt.txt"
    paths = (path for name in names for path in workdir.glob(f"*/*/{name}"))
    return {path.relative_to(workdir): path.read_text() for path in paths}


def test_results_are_equal_and_the_engines_process_does_no_helpers_work(
    stand_in, cli, llama, own_llama, tmp_path
):
    def files_called_in(workdir, helpers):
        called = collections.Counter()

        def note(frame, event, _):
            called[frame.f_code.co_filename.rpartition("permsnr_jax/")[2]] += 1

        flags = tiny.flags([llama, own_llama], workdir, helpers=helpers, **FIELDS)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("permsnr_jax.commands.run.write_report", lambda *_: None)
            threading.setprofile(note)
            sys.setprofile(note)
            try:
                status, _, log = cli(*flags)
            finally:
                sys.setprofile(None)
                threading.setprofile(None)
        assert status == 0, log
        return called.keys()

    theirs = {"models/tokenizer.py", "models/chat.py", "models/tensors.py", "tasks/scoring.py"}
    theirs |= {"analysis/snr.py", "analysis/controls.py"}
    assert theirs <= files_called_in(tmp_path / "alone", 0)
    # It only passes on the chat, which holds no tokenizer there.
    assert theirs & files_called_in(tmp_path / "helped", 2) == {"models/chat.py"}
    assert derived_files(tmp_path / "helped") == derived_files(tmp_path / "alone") != {}
    assert not helpers_of(os.getpid())


def test_a_helper_passes_on_its_log_and_errors_and_outlives_deaths(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("permsnr_jax"), "propagate", True)
    with Helper() as helper:
        with pytest.raises(ps.ModelError, match="no good"):
            helper.submit(complain, "no good").result()
        with pytest.raises(RuntimeError, match="OddError: 1 2"):
            helper.submit(fail_oddly).result()
        assert helper.submit(die_once, tmp_path / "died").result() != os.getpid()
        assert helper.submit(die_in_a_helper, os.getpid()).result() == "done here"
    warning = "a helper died with status -9, so its work is done again"
    assert [record.getMessage() for record in dict.fromkeys(caplog.records)] == [
        "no good",
        *[warning] * 3,
    ]


def test_a_run_records_where_its_time_went(stand_in, cli, llama, tmp_path, monkeypatch):
    load = StandIn.load
    monkeypatch.setattr(StandIn, "load", lambda *given: time.sleep(0.3) or load(*given))
    log = cli(*tiny.flags(llama, tmp_path))[2]
    seconds = json.loads((tmp_path / "manifest.json").read_text())["seconds"]
    assert list(seconds) == ["all", "loading", "compiling", "stream", "waiting"]
    assert seconds["loading"] >= 0.3
    assert seconds.pop("all") == pytest.approx(sum(seconds.values()), abs=0.3)
    assert log.splitlines()[-1].startswith("this run took")


@pytest.mark.slow
@pytest.mark.newest
def test_kills_of_the_run_and_of_its_helpers_lose_nothing(cli, llama, own_llama, tmp_path):
    """PERMSNR_KILLS sets how many of each."""
    rng, workdir = random.Random(tiny.SEED), tmp_path / "killed"
    size = FIELDS | {"task__problems": 30 * KILLS}
    flags = tiny.flags([llama, own_llama], workdir, helpers=2, **size)

    def committed():
        return {path: path.stat().st_mtime_ns for path in workdir.glob("*/*/chunks/*.json")}

    def some_helpers(process):
        while process.poll() is None and not (found := helpers_of(process.pid)):
            time.sleep(0.01)
        return found if process.poll() is None else []

    for number in [signal.SIGINT] + [signal.SIGKILL] * KILLS:
        before, process = committed(), tiny.start(flags)
        helpers = some_helpers(process)
        while rng.random() < 0.995 and committed() == before:
            time.sleep(0.02)
        helpers += helpers_of(process.pid)
        process.send_signal(number)
        assert "Traceback" not in process.communicate(timeout=30)[1]  # waits for the helpers too
        assert not any(map(is_helper, helpers))
        assert before.items() <= committed().items(), "committed work was redone"

    before, process = committed(), tiny.start(flags)
    for _ in range(KILLS):
        time.sleep(rng.uniform(0, 5))
        for helper in rng.sample(found := some_helpers(process), min(len(found), 1)):
            helper.kill()
    log = process.communicate(timeout=400)[1]
    assert (process.returncode, "a helper died" in log) == (0, True), log
    assert before.items() <= committed().items(), "committed work was redone"
    unbroken = tiny.flags([llama, own_llama], tmp_path / "unbroken", chunk_prompts=400, **size)
    assert cli(*unbroken)[0] == 0
    tiny.assert_same_results(workdir, tmp_path / "unbroken")


@pytest.mark.slow
def test_an_intervention_is_the_same_with_helpers(cli, llama, tmp_path):
    found = []
    for helpers in (0, 1):
        fields = {"helpers": helpers, "intervene__rank": 1, "intervene__scales": 0}
        assert (
            cli("--mode=intervene", *tiny.flags(llama, tmp_path / str(helpers), **fields))[0] == 0
        )
        found.append(next((tmp_path / str(helpers)).rglob("effects.json")).read_text())
    assert found[0] == found[1]
