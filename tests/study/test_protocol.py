"""Two hosts as threads. Host 1 reaches the workdir by a link, so its calls can be told apart."""

import errno
import itertools
import os
import shutil
import threading
from concurrent.futures import Future

import pytest

import permsnr_jax as ps
from permsnr_jax.commands.backends import EitherBackend
from permsnr_jax.config.reading import validated
from permsnr_jax.engine.backend import JaxBackend
from permsnr_jax.errors import StorageError
from permsnr_jax.study import protocol
from permsnr_jax.study.hosts import Hosts
from permsnr_jax.study.leader import run_study
from permsnr_jax.study.study import Study
from permsnr_jax.study.worker import Worker
from tests.support import tiny
from tests.support.offsets import with_key_biases
from tests.support.stand_in import StandIn
from tests.support.workdirs import CALLS, SMALL, committed, copied

PATIENCE = 60
LARGER = SMALL | {"task__problems": 4, "task__settings": "d2m1,d1m3", "controls__snr": False}


class Mailbox:
    def __init__(self):
        self.held, self._changed = {}, threading.Condition()

    def put(self, key, text):
        with self._changed:
            assert key not in self.held
            self.held[key] = text
            self._changed.notify_all()

    def take(self, key):
        with self._changed:
            self._changed.wait_for(lambda: key in self.held)
            return self.held.pop(key)

    def has(self, folder):
        return any(key.startswith(folder) for key in list(self.held))

    def close(self):
        pass


@pytest.fixture
def both(stand_in, tmp_path):
    """Runs both hosts in `run`. Returns for each the skipped models, or its error."""
    (tmp_path / "link").symlink_to(tmp_path / "run", target_is_directory=True)

    def call(models, intervene=False, **fields):
        _, *flags = tiny.flags(models, "unused", **fields)
        overrides = dict(flag.removeprefix("--config.").split("=", 1) for flag in flags)
        config, mailbox = validated(ps.default_config(), overrides), Mailbox()
        study, ends = Study.of(config, intervene=intervene), [Future(), Future()]

        def host(index):
            path, hosts = str(tmp_path / ("run", "link")[index]), Hosts(index, 2, mailbox)
            try:
                ends[index].set_result(run_study(study, path, hosts, lambda: EitherBackend(config)))
            except Exception as error:
                ends[index].set_result(error)

        for index in range(2):
            threading.Thread(target=host, args=[index], name=f"host {index}", daemon=True).start()
        found = [end.result(PATIENCE) for end in ends]
        assert all(key.startswith("failed/") for key in mailbox.held), "a message was not read"
        return found

    return call


@pytest.mark.parametrize("victim", ["run", "link"], ids=["host 0", "host 1"])
@pytest.mark.parametrize("stride", [37, tiny.slow(1, marks=[pytest.mark.newest])])
def test_a_fault_at_any_call_ends_both_hosts_with_its_cause(
    stride, victim, both, cli, llama, tmp_path, monkeypatch
):
    assert cli(*tiny.flags(llama, tmp_path / "start", **SMALL))[0] == 0
    assert cli(*tiny.flags(llama, tmp_path / "fresh", **LARGER))[0] == 0
    before, ended = committed(tmp_path / "start"), 0

    def faulty(call):
        def wrapper(path=".", *arguments, **options):
            if str(path).startswith(str(tmp_path / victim)) and next(calls) == fault:
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            return call(path, *arguments, **options)

        return wrapper

    # Orbax shrugs off many faults, so a small sample might hold none that ends a run.
    for fault in itertools.chain([0], itertools.count(1 + tiny.SEED % stride, stride)):
        workdir, calls = copied(tmp_path / "start", tmp_path / "run"), itertools.count()
        with monkeypatch.context() as patch:
            for module, name in CALLS:
                patch.setattr(module, name, faulty(getattr(module, name)))
            ends = both(llama, **LARGER)
        assert before.items() <= committed(workdir).items()
        if ends != [{}, {}]:
            assert all(isinstance(end, StorageError | ps.UsageError) for end in ends), ends
            assert str(ends[0]) == str(ends[1])
            # Orbax takes a failed look at its own folder for its absence, and says that.
            assert os.strerror(errno.EIO) in str(ends[0]) or "orbax-checkpoint-tmp" in str(ends[0])
            assert ("on host 1" in str(ends[0])) == (victim == "link")
            assert both(llama, **LARGER) == [{}, {}]
            ended += 1
        tiny.assert_same_results(workdir, tmp_path / "fresh")
        shutil.rmtree(workdir)
        if next(calls) <= fault:
            break
    print(f"{ended} of {fault // stride} faults ended the run")
    assert ended > 20 // stride


@pytest.mark.sampled(4)
@pytest.mark.parametrize("host", ["host 0", "host 1"])
@pytest.mark.parametrize(
    "step", ["Greet", "Open", "Inspect", "Queue", "Prepare", "Load", "Measure"]
)
def test_a_failed_command_leaves_the_hosts_in_step(
    step, host, both, llama, own_llama, tmp_path, monkeypatch
):
    obey, faults = Worker.obey, [TypeError("planted")]

    def failing_once(worker, command):
        answer = obey(worker, command)
        if (
            type(command) is getattr(protocol, step)
            and threading.current_thread().name == host
            and faults
        ):
            raise faults.pop()
        return answer

    monkeypatch.setattr(Worker, "obey", failing_once)
    ends = both([llama, own_llama], **SMALL)
    assert all("planted" in str(end) for end in ends)
    if step in ("Greet", "Open", "Queue"):
        assert all(isinstance(end, Exception) for end in ends)
    else:
        assert (ends[0], list(ends[0])) == (ends[1], [str(llama)])
        assert str(own_llama) in [row["model"] for row in ps.open_workdir(tmp_path / "run").table()]


def test_each_host_edits_its_share(both, cli, llama, tmp_path, monkeypatch):
    edits = []
    monkeypatch.setattr(StandIn, "steered", lambda model, edit: edits.append(edit) or model, False)
    monkeypatch.setattr(StandIn, "shape", (4, 48))
    fields = {"intervene__rank": 1, "intervene__scales": 0}
    assert both(llama, intervene=True, **fields) == [{}, {}]
    assert len(edits) == 2 * 3
    assert cli("--mode=intervene", *tiny.flags(llama, tmp_path / "alone", **fields))[0] == 0
    shared, alone = (next((tmp_path / n).rglob("effects.json")) for n in ("run", "alone"))
    assert shared.read_text() == alone.read_text()


def test_a_host_stops_writing_once_another_run_has_the_workdir(both, llama, tmp_path, monkeypatch):
    obey = Worker.obey

    def overtaken(worker, command):
        if isinstance(command, protocol.Measure) and threading.current_thread().name == "host 1":
            tiny.edit_json(tmp_path / "run" / "manifest.json", run="another")
        return obey(worker, command)

    monkeypatch.setattr(Worker, "obey", overtaken)
    assert all("another run has taken over" in str(end) for end in both(llama, **SMALL))
    assert not list(tmp_path.glob("run/*/*/*/000001*"))


@pytest.mark.slow
def test_every_host_takes_host_0s_dtype_and_the_same_centres(both, cli, tmp_path, monkeypatch):
    class OnAGpu(JaxBackend):
        def __init__(self, config):
            super().__init__(config)
            self.dtype = "bfloat16" if config.dtype == "auto" else self.dtype

        def fits(self, *arguments):
            return threading.current_thread().name == "host 0"

    monkeypatch.setattr("permsnr_jax.commands.backends.JaxBackend", OnAGpu)
    offsets = {"fast": [0, 1], "slow": [-3, -2, -1]}
    models = [with_key_biases(tmp_path / name, pairs) for name, pairs in offsets.items()]
    fields = {"sampling__max_new_tokens": 0}
    assert both(models, **fields) == [{}, {}]
    assert cli(*tiny.flags(models, tmp_path / "exact", dtype="float32", **fields))[0] == 0
    found, exact = (ps.open_workdir(tmp_path / name) for name in ("run", "exact"))
    for model, most in zip(found.models, (1e-4, 0.01), strict=True):
        assert tiny.relative_error(found.pooled(model), exact.pooled(model)) < most
    assert found.summary(found.models[1])["rounding_share"] > 0
