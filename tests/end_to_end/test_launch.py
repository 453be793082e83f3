"""The launch scripts, against stand-ins for gcloud, sbatch and srun."""

import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support import servers, tiny
from tests.support import stand_in_cloud as cloud
from tests.support.paths import ROOT

LAUNCH = ROOT / "launch"
AWKWARD = "--config.models=it's $(touch injected) `a` b;c"
SLICE = ["--name", "demo", "--zone=z", "--type", "v5litepod-16", "--workdir", "gs://bucket/run"]
# Stands in for the agent too: it holds the key while this file is there.
SSH_ADD = '#!/bin/sh\n[ -f "$ROOT/in-agent" ] && ssh-keygen -lf "$HOME/.ssh/google_compute_engine"'


class Launcher:
    def __init__(self, root):
        self.root, self.variables = root, {}
        source = Path(cloud.__file__).read_text()
        programs = dict.fromkeys(["gcloud", "python3", "sbatch", "srun"], f"-S\n{source}")
        programs = {name: f"#!{sys.executable} {rest}" for name, rest in programs.items()}
        programs |= {"permsnr": f"#!{sys.executable}\n{source}", "ssh-add": SSH_ADD}
        for folder in ("bin", ".ssh"):
            (root / folder).mkdir()
        for name, text in programs.items():
            (root / "bin" / name).write_text(text)
            (root / "bin" / name).chmod(0o755)
        key = root / ".ssh" / "google_compute_engine"
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        (root / "in-agent").touch()

    def start(self, script, *arguments, **coming):
        for name, values in coming.items():
            (self.root / name.replace("_", "-")).write_text(json.dumps(values))
        variables = {"PATH": f"{self.root / 'bin'}:{os.environ['PATH']}", "ROOT": str(self.root)}
        variables |= {"HOME": str(self.root), "HF_TOKEN": servers.TOKEN}
        variables |= {"PERMSNR_POLL_SECONDS": "0.02", **self.variables}
        with open(self.root / "output", "w") as output:
            return subprocess.Popen(
                ["bash", "-x", LAUNCH / script, *arguments],
                env=os.environ | variables,
                cwd=self.root,
                stdout=output,
                stderr=output,
            )

    def __call__(self, *arguments, **coming):
        return self.finish(self.start(*arguments, **coming))

    def finish(self, process):
        try:
            status = process.wait(400)
        finally:
            process.kill()
        assert servers.TOKEN not in self.output + json.dumps(self.calls)
        assert not list(self.root.rglob("injected"))
        return status

    @property
    def output(self):
        return (self.root / "output").read_text()

    @property
    def calls(self):
        log = self.root / "calls"
        return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []

    def named(self, verb):
        return [call for call in self.calls if verb in call[:1] + call[4:5]]

    @property
    def steps(self):
        runs = [call for call in self.calls if "--dry-run" not in call]
        named = [call[4] if call[1:2] == ["compute"] else call[0] for call in runs]
        return " ".join(name for name in named if name in ("create", "scp", "permsnr", "delete"))

    @property
    def slice(self):
        return cloud.state(self.root)


@pytest.fixture
def launch(tmp_path):
    yield Launcher(tmp_path)
    cloud.end_workers(tmp_path)


def test_a_slice_is_replaced_after_preemption_and_deleted_at_the_end(launch):
    more = ["--spot", "--reserved", "--network", "net", "--internal-ip", "--account=a"]
    status = launch("tpu.sh", "all", *SLICE, *more, "--", AWKWARD, runs0=["preempted", 75])
    assert status == 0, launch.output
    assert launch.steps == "create scp permsnr delete create scp permsnr permsnr delete"
    assert launch.slice is None
    expected = {"--spot", "--reserved", "--network=net", "--runtime-version=v2-alpha-tpuv5-lite"}
    assert expected <= set(launch.named("create")[0])
    assert all("--account=a" in call for call in launch.named("gcloud"))
    for call in launch.named("ssh") + launch.named("scp"):
        assert {"--internal-ip", f"--{call[4]}-flag=-oServerAliveInterval=15"} <= set(call)
    flags = [AWKWARD, "--workdir=gs://bucket/run", "--config.hosts.cluster=tpu"]
    assert launch.named("permsnr")[:2] == [["permsnr", AWKWARD, "--dry-run"], ["permsnr", *flags]]


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("coming", "status", "runs"),
    [
        ({"runs0": [1], "runs1": [1]}, 1, 1),  # a model was skipped
        ({"runs0": [2], "runs1": [2]}, 2, 1),
        ({"runs0": [1], "runs1": [137]}, 0, 2),  # gcloud's own status is 1
        ({"runs0": [75], "runs1": ["stuck"]}, 0, 2),
        ({"runs0": [75, 75, 75]}, 75, 2),
        ({"ssh_fails": [False, True]}, 0, 1),
        ({"scp_fails": [True]}, 0, 1),
        ({"answer_is_lost": [True]}, 1, 0),
        ({"delete_fails": [True, True]}, 0, 1),
    ],
    ids=str,
)
def test_only_a_verdict_ends_the_study_and_no_slice_is_left(launch, coming, status, runs):
    assert launch("tpu.sh", "all", *SLICE, "--restarts=1", **coming) == status, launch.output
    assert (launch.steps.count("permsnr"), launch.slice) == (runs, None)


def test_a_slice_can_be_checked(launch):
    assert launch("tpu.sh", "all", *SLICE, "--type=v5litepod-4", "--", "--mode=check") == 0
    assert launch.named("permsnr")[1] == ["permsnr", "--mode=check", "--workdir=gs://bucket/run"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_an_interrupted_script_waits_until_it_can_delete(launch, number):
    launch.variables["STATES"] = json.dumps(["PROVISIONING"] * 8 + ["ACTIVE"])
    process = launch.start("tpu.sh", "all", *SLICE)
    while launch.slice != "PROVISIONING":
        assert process.poll() is None, launch.output
        time.sleep(0.01)
    process.send_signal(number)
    assert launch.finish(process) == 130
    assert (launch.steps, launch.slice) == ("create delete", None)
    assert "waiting to delete" in launch.output


@pytest.mark.slow
def test_a_slice_that_cannot_be_deleted_is_the_last_line(launch):
    assert launch("tpu.sh", "all", *SLICE, "--project=p", delete_fails=[True] * 99) == 1
    assert launch.output.splitlines()[-1].endswith(
        "cost money; delete it with: "
        "gcloud compute tpus queued-resources delete demo --force --zone=z --project=p"
    )
    (launch.root / "delete-fails").unlink()
    assert (launch("tpu.sh", "delete", *SLICE), launch.slice) == (0, None)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("name", "exists already"),
        ("agent", "ssh-add"),
        ("bucket", "cannot list gs://other"),
        ("login", "check its login"),
        ("study", "nothing was rented"),
        ("file", "workers will not have"),
        ("command", "permsnr is not on PATH"),
    ],
)
def test_nothing_is_rented_until_all_is_checked(launch, fault, message):
    if fault == "name":
        (launch.root / "state").write_text("ACTIVE")
    if fault == "agent":
        (launch.root / "in-agent").unlink()
    if fault == "command":
        (launch.root / "bin" / "permsnr").unlink()
        others = [
            folder for folder in os.get_exec_path() if not shutil.which("permsnr", path=folder)
        ]
        launch.variables["PATH"] = os.pathsep.join([str(launch.root / "bin"), *others])
    more = {"bucket": ["--workdir=gs://other/run"], "file": ["--", f"--config={__file__}"]}
    coming = {"describe_fails": [fault == "login"], "dry_runs": [int(fault == "study")]}
    assert launch("tpu.sh", "all", *SLICE, *more.get(fault, ()), **coming) == 2
    assert launch.steps == ""
    assert message in launch.output.splitlines()[-1]


@pytest.mark.slow
@pytest.mark.newest
def test_a_rehearsal_of_a_bad_night(launch, cli, hub, bucket, tmp_path):
    """Two real workers, each with a disk that holds two of the six models."""
    names = ["gated", *(f"m{index}" for index in range(1, 6))]
    for seed, name in enumerate(names):
        hub.models[name] = servers.files_of(tiny.write(tmp_path / name, "llama", seed))
    weights = len(hub.models["m1"]["model.safetensors"])
    small = sum(map(len, hub.models["m1"].values())) - weights
    launch.variables |= {"DISK": str(int(2.2 * weights) + 6 * small), "PERMSNR_POLL_SECONDS": "0.2"}
    held, events = [], ["m1", "m3"]

    def caches():
        blobs = (list(home.glob(".cache/*/hub/*/blobs/*")) for home in tmp_path.glob("worker*"))
        return [sum(path.stat().st_size == weights for path in of_worker) for of_worker in blobs]

    def written(name):
        if name.endswith("/summary.json"):
            held.extend(caches())
        if events and f"org--{events[0]}/chunks/" in name:
            if events.pop(0) == "m1":
                cloud.end_workers(tmp_path, then="SUSPENDED")
            else:
                os.kill(int((tmp_path / "worker1/permsnr/pid").read_text()), signal.SIGSTOP)

    def every(nth, faults):
        count, faults = itertools.count(1), itertools.cycle(faults)
        return lambda *_: next(faults) if next(count) % nth == 0 else None

    bucket.written = written
    bucket.fault, hub.fault = every(150, [503, 429, servers.DROP]), every(30, [429, 503])
    fields = {"hosts__silence_seconds": 6, "mesh__cpu_devices": 1, "controls__snr": False}
    fields["task__problems"] = 4
    flags = tiny.flags([f"org/{name}" for name in names], "", **fields)[1:]
    status = launch("tpu.sh", "all", *SLICE, "--spot", "--", *flags, delete_fails=[False, True])

    assert status == 0, launch.output
    assert launch.slice is None
    assert launch.steps == "create scp permsnr delete create scp permsnr permsnr delete delete"
    assert "error: host 1 has been silent" in launch.output
    assert "Traceback" not in launch.output
    assert max(held) == 2
    assert min(len(hub.requests) // 30, len(bucket.requests) // 150) >= 3
    assert "run/report.html" in bucket.objects
    bucket.fault = lambda *_: None
    assert (
        cli(*tiny.flags([tmp_path / name for name in names], tmp_path / "plain", **fields))[0] == 0
    )
    tiny.assert_same_results("gs://bucket/run", tmp_path / "plain")


def test_slurm_gets_whole_nodes_and_the_flags_intact(launch):
    launch.variables["SLURM_GPUS_ON_NODE"] = "4"
    assert launch("slurm.sh", "--nodes=2", "--", AWKWARD, steps=[75, 1]) == 1
    sbatch, srun, again = launch.calls
    assert {"--nodes=2", "--requeue", "--exclusive", "--mem=0"} <= set(sbatch)
    assert srun[-4:] == ["--gpus-per-node=4", "permsnr", AWKWARD, "--config.hosts.cluster=slurm"]
    assert again == srun


def test_slurm_options_replace_the_defaults(launch):
    launch.variables["SLURM_GPUS_ON_NODE"] = "1"
    assert launch("slurm.sh", "-c", "8", "--mem-per-cpu=4G", "--gres=gpu:1", "--") == 0
    assert not {"--exclusive", "--mem=0", "--gpus-per-node=1"} & set(itertools.chain(*launch.calls))


@pytest.mark.parametrize("option", ["--gpus=1", "--gres=gpu:1", "-G1"])
def test_slurm_takes_no_whole_node_for_one_gpu(option, launch):
    assert launch("slurm.sh", option, "--") == 0
    assert not {"--exclusive", "--mem=0"} & set(launch.calls[0])
    assert {option, "--cpus-per-gpu=4", "--mem-per-gpu=32G"} <= set(launch.calls[0])


@pytest.mark.parametrize("mode", [["--mode=check"], ["--mode", "bench"]])
def test_slurm_runs_the_other_modes_on_one_host(mode, launch):
    assert launch("slurm.sh", "--nodes=2", "--", *mode, "--config=paper") == 0
    srun = launch.calls[1]
    assert srun[srun.index("--nodes=1") :][2:] == ["permsnr", *mode, "--config=paper"]


def test_dry_runs_and_bad_usage_call_nothing(launch):
    assert launch("tpu.sh", "all", *SLICE, "--dry-run") == 0
    verbs = re.findall(r"^gcloud \S+ \S+ \S+ (\S+)", launch.output, re.MULTILINE)
    assert verbs == ["create", "scp", "ssh", "ssh", "delete"]
    assert launch("slurm.sh", "--dry-run", "--", "--config=paper") == 0
    assert re.findall(r"^s\w+", launch.output, re.MULTILINE) == ["sbatch", "srun"]
    for wrong in ("--workdir=local", "--config=paper"):
        assert launch("tpu.sh", "all", *SLICE, wrong) == 2
    assert launch.calls == []


def test_shellcheck_passes():
    shellcheck = shutil.which(
        "shellcheck", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    )
    done = subprocess.run([shellcheck, *LAUNCH.glob("*.sh")], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
