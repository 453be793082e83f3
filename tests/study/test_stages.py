import threading

from permsnr_jax.io import arrays
from permsnr_jax.models.sources import hub
from permsnr_jax.study import summarise as stages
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
