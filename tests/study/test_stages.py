import hashlib
import json
import threading

from permsnr_jax.io import arrays
from permsnr_jax.models.sources import hub, locate
from permsnr_jax.models.tokenizer import load_tokenizer
from permsnr_jax.study import summarise as stages
from permsnr_jax.workdir.writer import Writer
from tests.support import tiny
from tests.support.stand_in import StandIn


def test_fetching_and_summarising_run_beside_the_devices(
    stand_in, cli, llama, own_llama, tmp_path, monkeypatch
):
    """Each stage waits for an event that only another can set, so a lock-step run would fail."""
    fetched, second_runs, reads = threading.Event(), threading.Event(), []
    summarise, outcomes, load_array = stages.summarise, StandIn.run, arrays.load_array
    models = iter([lambda: fetched.wait(30), lambda: second_runs.set() is None])

    def fetch(checkpoint):
        if checkpoint.name == str(own_llama):
            fetched.set()

    def running(*arguments):
        assert next(models)()
        return outcomes(*arguments)

    def waiting(*arguments):
        assert second_runs.wait(30)
        return summarise(*arguments)

    monkeypatch.setattr(hub.Checkpoint, "fetch", fetch)
    monkeypatch.setattr(StandIn, "run", running)
    monkeypatch.setattr(stages, "summarise", waiting)
    monkeypatch.setattr(arrays, "load_array", lambda *a: reads.append(a[:2]) or load_array(*a))
    status, _, log = cli(
        *tiny.flags([llama, own_llama], tmp_path / "run", controls__poolings="rules")
    )
    assert status == 0, log
    assert len(reads) == len(set(reads)) == 2 * 6 * 2
    assert "study 50%" in log
    assert "study 100%" in log


def test_the_devices_do_not_wait_for_a_commit(stand_in, cli, llama, tmp_path, monkeypatch):
    streamed, run, commit = threading.Event(), StandIn.run, Writer.commit

    def running(*arguments):
        yield from run(*arguments)
        streamed.set()

    monkeypatch.setattr(StandIn, "run", running)
    monkeypatch.setattr(Writer, "commit", lambda *given: streamed.wait(30) and commit(*given))
    assert cli(*tiny.flags(llama, tmp_path))[0] == 0


def test_a_later_model_is_hashed_while_the_first_runs_and_each_tokenizer_loads_once(
    stand_in, cli, llama, own_llama, tmp_path, monkeypatch
):
    loaded, load, digest = threading.Event(), StandIn.load, hashlib.file_digest

    def hashing(file, name):
        assert str(own_llama) not in file.name or loaded.wait(30)
        return digest(file, name)

    monkeypatch.setattr(StandIn, "load", lambda *given: loaded.set() or load(*given))
    monkeypatch.setattr(hashlib, "file_digest", hashing)
    load_tokenizer.cache_clear()
    status, _, log = cli(*tiny.flags([llama, own_llama], tmp_path / "run"))
    assert (status, load_tokenizer.cache_info().misses) == (0, 2), log
    stored = json.loads((tmp_path / "run" / "manifest.json").read_text())["models"]
    assert stored[str(own_llama)]["fingerprint"] == locate(str(own_llama)).fingerprint
