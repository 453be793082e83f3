"""Stands in for gcloud, Slurm and a worker's Python, by the name that it is started under.

As in gcloud's source: ssh runs on all workers at once, waits for every one, tries a lost connection
again, and returns the first status that is not 0; its own errors are status 1; scp to several
workers needs the agent; and a slice that is being provisioned cannot be deleted.
"""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

STATES = ["WAITING_FOR_RESOURCES", "PROVISIONING", "PROVISIONING", "ACTIVE"]
WORKERS = 2


def take(root, name, otherwise=None):
    """The next of a list of values that the test has laid out."""
    path = root / name
    first, *rest = (json.loads(path.read_text()) if path.exists() else []) or [otherwise]
    # A preemption may kill the worker at any point of this.
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    partial.write_text(json.dumps(rest))
    partial.replace(path)
    return first


def state(root):
    return (root / "state").read_text() if (root / "state").exists() else None


def end_workers(root, then=None):
    if then:
        (root / "state").write_text(then)
    for path in root.glob("worker*/group-*"):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(int(path.name[6:]), signal.SIGKILL)


def remotely(root, index, command, port):
    """The command is no child of ours: like a remote one, it outlives its connection."""
    home = root / f"worker{index}"
    variables = {k: v for k, v in os.environ.items() if not k.startswith("HF_") or "END" in k}
    variables |= {"HOME": str(home), "HF_HOME": str(home / ".cache/huggingface")}
    variables |= {"WORKER": str(index), "PORT": str(port)}
    for _ in range(3):
        if state(root) != "ACTIVE":
            break
        result = Path(tempfile.mkdtemp(dir=home)) / "status"
        detached = ': >group-$$; (bash -c "$0"; echo $? >"$1~"; mv "$1~" "$1") &'
        arguments = ["bash", "-c", detached, command, result]
        subprocess.run(arguments, cwd=home, env=variables, start_new_session=True)
        while not result.exists() and state(root) == "ACTIVE":
            time.sleep(0.02)
        if result.exists() and (status := int(result.read_text())) != 255:
            return status
    return 255


def gcloud(root, words):
    verb, now = words[1] if words[0] == "storage" else words[3], state(root)
    if take(root, f"{verb}-fails"):
        return f"ERROR: (gcloud) UNAVAILABLE: {verb} failed"
    if verb == "ls":
        return 0 if words[2] == "gs://bucket" else "ERROR: (gcloud.storage.ls) not found: 404."
    if verb == "create":
        if now:
            return "ERROR: (gcloud) ALREADY_EXISTS"
        for index in range(WORKERS):
            (root / f"worker{index}").mkdir()
        (root / "state").write_text("ACCEPTED")
        (root / "states").write_text(os.environ.get("STATES") or json.dumps(STATES))
        return "ERROR: (gcloud) the connection was reset" if take(root, "answer-is-lost") else 0
    if not now:
        return "ERROR: (gcloud) NOT_FOUND: Resource was not found"
    if verb == "describe":
        if coming := take(root, "states"):
            (root / "state").write_text(coming)
        print(state(root))
    elif verb == "delete":
        if now == "PROVISIONING":
            return "ERROR: (gcloud) FAILED_PRECONDITION: not supported when state is PROVISIONING"
        end_workers(root)
        for home in root.glob("worker*"):
            shutil.rmtree(home)
        (root / "state").unlink()
    elif now != "ACTIVE":
        return f"ERROR: (gcloud) This TPU has terminal state {now}"
    elif verb == "scp":
        if subprocess.run(["ssh-add", "-l"], capture_output=True).returncode:
            return "ERROR: (gcloud) SSH Key is not present in the SSH agent"
        for home in root.glob("worker*"):
            for file in words[4 : words.index("demo:")]:
                shutil.copy(file, home)
    else:
        command = next(word for word in words if word.startswith("--command="))[10:]
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        with ThreadPoolExecutor(WORKERS) as pool:
            statuses = list(pool.map(lambda i: remotely(root, i, command, port), range(WORKERS)))
        return next(filter(None, statuses), 0)
    return 0


def scripted_permsnr(root, words):
    if "--dry-run" in words:
        return take(root, "dry-runs", 0)
    assert Path("configs/paper.py").exists()
    assert Path(os.environ["HF_HOME"], "token").read_text().startswith("hf_")
    status = take(root, f"runs{os.environ['WORKER']}", 0)
    if status == "preempted":
        end_workers(root, then="SUSPENDED")
    if status == "stuck":
        time.sleep(600)
    return status


def real_permsnr(words):
    """The real command, on loopback and with a small disk. JAX would ask a metadata server."""
    from permsnr_jax import main
    from permsnr_jax.workdir import lock

    def disk_usage(_):
        held = Path(os.environ["HF_HOME"]).glob("hub/*/blobs/*")
        used = sum(path.stat().st_size for path in held)
        return usage("/")._replace(free=int(os.environ["DISK"]) - used)

    if "--dry-run" not in words:
        words.remove("--config.hosts.cluster=tpu")
        place = {"coordinator": f"127.0.0.1:{os.environ['PORT']}", "id": os.environ["WORKER"]}
        words += [f"--config.hosts.{k}={v}" for k, v in (place | {"count": WORKERS}).items()]
        usage, shutil.disk_usage = shutil.disk_usage, disk_usage
        lock.RENEW_SECONDS, lock.STALE_SECONDS = 1.0, 3.0
    sys.argv[1:] = words
    main.console()


def main():
    root, name, words = Path(os.environ["ROOT"]), Path(sys.argv[0]).name, sys.argv[1:]
    if os.environ.get("WORKER", "0") == "0":
        with open(root / "calls", "a") as log:
            print(json.dumps([name, *words]), file=log)
    if name == "gcloud":
        return gcloud(root, words)
    if name == "permsnr":
        return real_permsnr(words) if "DISK" in os.environ else scripted_permsnr(root, words)
    if name == "sbatch":
        return subprocess.call(words[words.index("--inside-job") - 1 :])
    if name == "srun":
        return take(root, "steps", 0)
    if "venv" in words:
        os.makedirs(".venv/bin", exist_ok=True)
        shutil.copy(root / "bin" / "permsnr", ".venv/bin")
    return 0


if __name__ == "__main__":
    sys.exit(main())
