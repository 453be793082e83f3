"""Meshes, and real processes joined over loopback."""

import errno
import os
import signal
import socket
import subprocess
import sys
import time
from unittest import mock

import jax
import pytest

import permsnr_jax as ps
from permsnr_jax.config.fields import HostOptions
from permsnr_jax.engine.hardware import Hardware
from permsnr_jax.study.joining import join
from tests.support import tiny


@pytest.fixture
def port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def start_host(port):
    started = []

    def start(index, models, workdir, cwd=None, **fields):
        joining = {"hosts__coordinator": f"127.0.0.1:{port}", "hosts__count": 2, "hosts__id": index}
        started.append(
            tiny.start(
                tiny.flags(models, workdir, mesh__cpu_devices=1, **joining, **fields), cwd=cwd
            )
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def finish(processes):
    outputs = [process.communicate(timeout=400) for process in processes]
    return [process.returncode for process in processes], outputs


@pytest.mark.slow
@pytest.mark.newest
def test_every_family_agrees_on_one_device_a_2x2_mesh_and_two_hosts(
    cli, start_host, tmp_path, monkeypatch
):
    models = [tiny.write(tmp_path / family, family) for family in tiny.CONFIGS]
    fields = {
        "sampling__temperature": 0,
        "sampling__repetition_penalty": 1.5,
        "task__problems": 3,
        "controls__snr": False,
    }
    assert cli(*tiny.flags(models, tmp_path / "mesh", mesh__model=2, **fields))[0] == 0
    at_hand = Hardware.at_hand
    monkeypatch.setattr(Hardware, "at_hand", lambda: at_hand(1))
    assert cli(*tiny.flags(models, tmp_path / "one", **fields))[0] == 0
    tiny.assert_same_results(tmp_path / "mesh", tmp_path / "one")

    statuses, outputs = finish(
        [start_host(index, models, tmp_path / "hosts", **fields) for index in range(2)]
    )
    assert statuses == [0, 0], outputs
    assert "8/8" in outputs[0][1]
    assert "4/4" in outputs[1][1]
    assert outputs[1][0] == ""
    tiny.assert_same_results(tmp_path / "hosts", tmp_path / "one")


@pytest.mark.slow
def test_two_hosts_with_helpers_give_the_results_of_one_without(
    cli, start_host, llama, own_llama, tmp_path
):
    models = [llama, own_llama]
    statuses, outputs = finish([start_host(n, models, tmp_path / "two", helpers=2) for n in (0, 1)])
    assert statuses == [0, 0], outputs
    assert cli(*tiny.flags(models, tmp_path / "one"))[0] == 0
    tiny.assert_same_results(tmp_path / "two", tmp_path / "one")


@pytest.mark.slow
@pytest.mark.newest
def test_one_problem_and_a_model_that_fails_on_one_host(start_host, llama, tmp_path):
    tiny.write(tmp_path / "only-here", "llama")
    (tmp_path / "elsewhere").mkdir()
    hosts = [
        start_host(index, ["./only-here", llama], tmp_path / "run", cwd=cwd, task__problems=1)
        for index, cwd in enumerate([tmp_path, tmp_path / "elsewhere"])
    ]
    statuses, outputs = finish(hosts)
    assert statuses == [1, 1], outputs
    assert "WARNING:absl" not in outputs[0][1] + outputs[1][1]
    assert all("skipping ./only-here" in log and "on host 1" in log for _, log in outputs)
    assert len(ps.open_workdir(tmp_path / "run").responses()) == 4


@pytest.mark.slow
@pytest.mark.parametrize(("victim", "how"), [(0, "SIGKILL"), (0, "SIGSTOP"), (1, "SIGKILL")])
def test_a_dead_host_ends_the_other_and_the_run_resumes(
    cli, start_host, llama, tmp_path, victim, how
):
    fields = {"task__problems": 40, "hosts__silence_seconds": 5}
    hosts = [start_host(index, llama, tmp_path / "run", **fields) for index in range(2)]
    while not list(tmp_path.glob("run/*/*/chunks/*.json")):
        assert hosts[0].poll() is None, hosts[0].stderr.read()
        time.sleep(0.01)
    hosts[victim].send_signal(getattr(signal, how))
    _, log = hosts[1 - victim].communicate(timeout=60)
    hosts[victim].kill()
    hosts[victim].wait()
    if (victim, how) == (
        0,
        "SIGKILL",
    ):  # JAX's client aborts at once when the service in host 0 goes
        assert hosts[1].returncode != 0
        assert "another task died" in log or "error: host 0" in log, log
    else:
        assert hosts[1 - victim].returncode == 75
        assert f"error: host {victim} has been silent for 5 s" in log
    status, _, log = cli(*tiny.flags(llama, tmp_path / "run", **fields))
    assert status == 0, log
    assert "resuming" in log
    assert cli(*tiny.flags(llama, tmp_path / "unbroken", chunk_prompts=400, **fields))[0] == 0
    tiny.assert_same_results(tmp_path / "run", tmp_path / "unbroken")


_FAILING_READ = """
import errno, itertools, jax
from permsnr_jax import main
from permsnr_jax.io import files
read, reads = files.read_bytes, itertools.count()
def failing(path):
    with files.reading(path):
        if path.name == "manifest.json" and jax.distributed.is_initialized() and not next(reads):
            raise OSError(errno.EIO, "planted")
    return read(path)
files.read_bytes = failing
main.console()
"""


@pytest.mark.slow
def test_a_failed_read_on_host_1_ends_both(start_host, port, llama, tmp_path):
    joining = {"hosts__coordinator": f"127.0.0.1:{port}", "hosts__count": 2, "hosts__id": 1}
    command = [sys.executable, "-c", _FAILING_READ, *tiny.flags(llama, tmp_path, **joining)]
    leader = start_host(0, llama, tmp_path)
    worker = subprocess.run(command, capture_output=True, text=True, timeout=100)
    logs = leader.communicate(timeout=30)[1], worker.stderr
    assert leader.returncode == 75, logs
    assert worker.returncode == 75, logs
    assert all("planted" in log.splitlines()[-1] for log in logs)


@pytest.mark.slow
def test_a_missing_host_ends_the_wait(start_host, llama, tmp_path):
    statuses, [(_, log)] = finish([start_host(0, llama, tmp_path, hosts__join_seconds=2)])
    assert statuses == [75]
    assert "not all hosts joined within 2 s" in log


@pytest.mark.slow
@pytest.mark.newest
def test_hosts_find_each_other_under_slurm_and_need_one_workdir(llama, tmp_path, port):
    job = {
        "SLURM_JOB_ID": "1",
        "SLURM_STEP_NODELIST": "127.0.0.1",
        "SLURM_NTASKS": "2",
        "SLURM_LOCALID": "0",
    }
    job |= {"JAX_COORDINATOR_PORT": str(port)}
    statuses, outputs = finish(
        [
            tiny.start(
                tiny.flags(llama, tmp_path / task, hosts__cluster="slurm"),
                env=os.environ | job | {"SLURM_PROCID": task},
            )
            for task in "01"
        ]
    )
    assert statuses == [2, 2], outputs
    assert all("workdir is not visible" in log for _, log in outputs)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("difference", ["seed", "the problems", "the weights"])
def test_hosts_that_disagree_stop_before_any_work(difference, start_host, tmp_path):
    hosts = []
    for index in range(2):
        variant = {"seed": 0, "the problems": 0, "the weights": 0} | {difference: index}
        cwd = tiny.write(
            tmp_path / str(index) / "model", "llama", seed=variant["the weights"]
        ).parent
        (cwd / "own.jsonl").write_text(
            f'{{"lines": ["a", "b"], "after": "?", "answer": {variant["the problems"]}}}'
        )
        fields = {"seed": variant["seed"], "task__file": "own.jsonl"}
        hosts.append(start_host(index, "./model", tmp_path / "run", cwd=cwd, **fields))
    statuses, outputs = finish(hosts)
    assert statuses == [2, 2], outputs
    assert all(f"error: hosts differ in {difference}" in log for _, log in outputs)
    assert not list(tmp_path.glob("run/*/*/chunks"))


@pytest.mark.parametrize(
    ("options", "listens_on"),
    [
        ({"coordinator": "192.0.2.1:81", "count": 2}, "192.0.2.1:81"),
        ({"coordinator": "node1:81", "count": 2}, "192.0.2.1:81"),
        ({"coordinator": "[2001:db8::1]:81", "count": 2}, "[2001:db8::1]:81"),
        ({"coordinator": "localhost:81", "count": 2}, "127.0.0.1:81"),
        ({"cluster": "slurm"}, "192.0.2.1:82"),
        ({"coordinator": "192.0.2.9:81", "count": 2}, None),  # forwarded to this host
        ({"coordinator": "debian:81", "count": 2}, None),
    ],
    ids=str,
)
def test_the_coordinator_listens_where_it_was_told_to(options, listens_on, monkeypatch):
    """No socket is opened, and no name is looked up."""
    names = {"node1": "192.0.2.1", "debian": "127.0.1.1", "localhost": "127.0.0.1"}

    def resolve(name, port, **_):
        address = names.get(name, name)
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        return [(family, socket.SOCK_STREAM, 0, "", (address, int(port)))]

    def bind(address):
        if address[0] == "192.0.2.9":
            raise OSError(errno.EADDRNOTAVAIL, "not this host's")

    opened, initialize = mock.MagicMock(), mock.Mock(side_effect=RuntimeError("far enough"))
    opened.return_value.__enter__.return_value.bind = bind
    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(socket, "socket", opened)
    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    job = {
        "JOB_ID": "1",
        "STEP_NODELIST": "node[1-2]",
        "NTASKS": "2",
        "PROCID": "0",
        "LOCALID": "0",
    }
    for name, value in job.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setenv("JAX_COORDINATOR_PORT", "82")
    with pytest.raises(ps.UsageError, match="far enough"):
        join(HostOptions(**options))
    assert initialize.call_args.kwargs.get("coordinator_bind_address") == listens_on
