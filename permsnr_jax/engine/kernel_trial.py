"""Whether a kind of attention is right and faster on this card, found out in a child process.

A kernel that crashes or hangs takes its process with it, and the run must go on without it.
"""

import contextlib
import hashlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np

from permsnr_jax.engine import cuda, fused, hopper
from permsnr_jax.engine.trial_work import Heads, PromptTile, SamplingStep, measure
from permsnr_jax.errors import StorageError, one_line
from permsnr_jax.io import files

COMMAND = [sys.executable, "-P", "-m", "permsnr_jax.engine.kernel_trial"]
SECONDS = 180

_FROM_OUTSIDE = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL, signal.SIGQUIT)
_TOLERANCE = 0.03  # relative error of a head's output; rounding to bfloat16 gives a tenth of it


def objection(subject: str, card: str, heads: Heads, interpreted: bool) -> str:
    """Why "kernel" or "cudnn" should not be used, or "". The answer is cached for later runs."""
    code = Path(hopper.__file__ if subject == "kernel" else fused.__file__).read_bytes()
    source = hashlib.sha256(code).hexdigest()
    tried = card, cuda.driver_version(), jax.__version__, heads, source
    name = hashlib.sha256(repr(tried).encode()).hexdigest()
    path = files.as_path(files.cache_folder() / "kernel" / f"{name[:16]}.json")
    with contextlib.suppress(*files.MALFORMED, StorageError):
        return json.loads(files.read_bytes(path))["objection"]
    verdict = _in_child(subject, heads, interpreted)
    if verdict["tried"]:
        with contextlib.suppress(StorageError):  # a read-only home only costs time
            about = {"subject": subject, "card": card, "heads": heads._asdict()}
            files.write_json(path, verdict | about)
    return verdict["objection"]


def _in_child(subject: str, heads: Heads, interpreted: bool) -> dict[str, Any]:
    variables = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        child = subprocess.run(
            COMMAND,
            input=json.dumps([subject, heads, interpreted]),
            env=os.environ | variables,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=SECONDS,
        )
    except subprocess.TimeoutExpired:
        return {"tried": True, "objection": f"did not finish its trial in {SECONDS} s"}
    if -child.returncode in _FROM_OUTSIDE:
        return {"tried": False, "objection": "could not be tried (its trial was interrupted)"}
    with contextlib.suppress(ValueError, IndexError):
        if not child.returncode:
            return json.loads(child.stdout.splitlines()[-1])
    return {"tried": True, "objection": f"crashed in its trial, with status {child.returncode}"}


def serve() -> None:
    signal.alarm(SECONDS + 5)  # ends a hung trial even if the parent has been killed
    subject, heads, interpreted = json.load(sys.stdin)
    tried = False  # a card that is full or locked says nothing about the kernel
    try:
        work = (SamplingStep if subject == "kernel" else PromptTile)(Heads(*heads), interpreted)
        expected, usual = measure(work.attention(on_trial=False), interpreted)
        tried = True
        found, seconds = measure(work.attention(on_trial=True), interpreted)
        distance, length = (np.linalg.norm(x, axis=-2) for x in (found - expected, expected))
        if not (error := (distance / length).max()) <= _TOLERANCE:
            why = f"gave values that are off by {error:.1e} in its trial"
        else:
            why = (
                "" if seconds < usual else f"took {seconds / usual:.2f} times as long in its trial"
            )
    except Exception as error:
        cause = f"{type(error).__name__}: {one_line(error, 120)}"
        why = f"failed in its trial ({cause})" if tried else f"could not be tried ({cause})"
    print(json.dumps({"tried": tried, "objection": why}))


if __name__ == "__main__":
    serve()
