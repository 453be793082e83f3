"""The launch scripts, against stand-ins for gcloud, sbatch and srun."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

LAUNCH = Path(__file__).parents[1] / "launch"
TOKEN = "hf_madeUpForTests"
AWKWARD = "--config.models=it's $(touch injected) `a` b;c"
SLICE = ["--name", "demo", "--zone=z", "--type", "v5litepod-16", "--workdir", "gs://b/run"]

# Logs its call. As gcloud it runs remote commands in a folder that stands for a worker's home.
STAND_IN = """
import json, os, pathlib, shutil, subprocess, sys
root, name, words = pathlib.Path(os.environ["ROOT"]), os.path.basename(sys.argv[0]), sys.argv[1:]
with open(root / "calls", "a") as log:
    print(json.dumps([name, *words]), file=log)
home, state = root / "worker", root / "state"
verb = words[3] if name == "gcloud" else name
if verb == "create":
    home.mkdir()
    state.write_text("ACTIVE")
elif verb == "describe":
    print(state.read_text())
elif verb == "delete":
    shutil.rmtree(home)
elif verb == "scp":
    for file in words[4 : words.index("demo:")]:
        shutil.copy(file, home)
elif verb == "ssh":
    command = next(word for word in words if word.startswith("--command="))[10:]
    sys.exit(subprocess.call(["bash", "-c", command], cwd=home))
elif verb == "python3" and "venv" in words:
    os.makedirs(".venv/bin")
    shutil.copy(sys.argv[0], ".venv/bin/permsnr")
elif verb == "sbatch":
    sys.exit(subprocess.call(words[words.index("--inside-job") - 1 :]))
elif verb == "permsnr":
    assert (home / ".cache/huggingface/token").read_text() == os.environ["HF_TOKEN"]
    assert os.path.exists("configs/paper.py")
    attempt = (root / "calls").read_text().count('["permsnr"') - 1
    status, after = json.loads(os.environ["RUNS"])[attempt]
    state.write_text(after)
    sys.exit(status)
"""


@pytest.fixture
def launch(tmp_path):
    (tmp_path / "bin").mkdir()
    for name in ("gcloud", "python3", "sbatch", "srun", "permsnr"):
        (tmp_path / "bin" / name).write_text(f"#!{sys.executable} -S{STAND_IN}")
        (tmp_path / "bin" / name).chmod(0o755)

    def call(script, *arguments, runs=()):
        variables = {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}", "ROOT": str(tmp_path)}
        variables |= {"HF_TOKEN": TOKEN, "RUNS": json.dumps(runs), "PERMSNR_POLL_SECONDS": "0"}
        done = subprocess.run(
            ["bash", "-x", LAUNCH / script, *arguments],
            env=os.environ | variables,
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=60,
        )
        log = (tmp_path / "calls").read_text() if (tmp_path / "calls").exists() else ""
        assert TOKEN not in log + done.stdout + done.stderr
        assert not list(tmp_path.rglob("injected"))
        return done, [json.loads(line) for line in log.splitlines()]

    return call


def steps(calls):
    named = [call[4] if call[0] == "gcloud" else call[0] for call in calls]
    return [name for name in named if name in ("create", "scp", "permsnr", "delete")]


def test_a_slice_is_replaced_after_preemption_and_deleted_at_the_end(launch):
    runs = [[255, "SUSPENDED"], [255, "ACTIVE"], [0, "ACTIVE"]]
    done, calls = launch("tpu.sh", "all", *SLICE, "--spot", "--", AWKWARD, runs=runs)
    assert done.returncode == 0, done.stderr
    assert steps(calls) == [
        "create",
        "scp",
        "permsnr",
        "delete",
        "create",
        "scp",
        "permsnr",
        "permsnr",
        "delete",
    ]
    assert {"--spot", "--runtime-version=v2-alpha-tpuv5-lite"} <= set(calls[0])
    assert ["permsnr", AWKWARD, "--workdir=gs://b/run", "--config.hosts.cluster=tpu"] in calls


@pytest.mark.parametrize(("status", "attempts"), [(2, 1), (255, 2)])
def test_a_run_that_fails_still_deletes_the_slice(launch, status, attempts):
    done, calls = launch("tpu.sh", "all", *SLICE, "--restarts=1", runs=[[status, "ACTIVE"]] * 3)
    assert done.returncode == status
    assert steps(calls) == ["create", "scp", *["permsnr"] * attempts, "delete"]


def test_a_slice_that_was_there_before_is_not_deleted(launch, tmp_path):
    (tmp_path / "worker").mkdir()
    done, calls = launch("tpu.sh", "all", *SLICE)
    assert (done.returncode, steps(calls)) == (1, ["create"])


def test_slurm_gets_the_flags_intact(launch):
    done, (sbatch, srun) = launch("slurm.sh", "--nodes=2", "--", AWKWARD)
    assert done.returncode == 0
    assert {"--nodes=2", "--requeue"} <= set(sbatch)
    assert srun[-3:] == ["permsnr", AWKWARD, "--config.hosts.cluster=slurm"]


def test_dry_runs_and_bad_usage_call_nothing(launch):
    done, calls = launch("tpu.sh", "all", *SLICE, "--dry-run")
    assert [line.split()[4] for line in done.stdout.splitlines()] == [
        "create",
        "scp",
        "ssh",
        "ssh",
        "delete",
    ]
    done, calls = launch("slurm.sh", "--dry-run", "--", "--config=paper")
    assert [line.split()[0] for line in done.stdout.splitlines()] == ["sbatch", "srun"]
    done, calls = launch("tpu.sh", "all", *SLICE, "--workdir=local")
    assert (done.returncode, calls) == (2, [])


def test_shellcheck_passes():
    shellcheck = shutil.which(
        "shellcheck", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    )
    done = subprocess.run([shellcheck, *LAUNCH.glob("*.sh")], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
