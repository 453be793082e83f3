"""Whether the attention kernel is right and faster on this card, found out in a child process.

A kernel that crashes or hangs takes its process with it, and the run must go on without it.
"""

import contextlib
import functools
import hashlib
import json
import math
import os
import signal
import subprocess
import sys
import timeit
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from permsnr_jax.config.fields import Sampling
from permsnr_jax.engine import cuda, hopper, pages
from permsnr_jax.engine.platforms import GPU
from permsnr_jax.engine.shapes import Shapes
from permsnr_jax.engine.tables import make_rows
from permsnr_jax.errors import StorageError, one_line
from permsnr_jax.io import files
from permsnr_jax.models.decoder import NO_WINDOW

COMMAND = [sys.executable, "-P", "-m", "permsnr_jax.engine.kernel_trial"]
SECONDS = 180
POOL_BYTES = 512 << 20  # far more than the card's cache, and less than the run leaves free

_PREFIX, _LONGEST, _WINDOW = 70, 800, 150
_FROM_OUTSIDE = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL, signal.SIGQUIT)
_TOLERANCE = 0.03  # of a head's output; rounding to bfloat16 gives a tenth of it


class Heads(NamedTuple):
    """On one device."""

    kv_heads: int
    group: int
    width: int
    cap: float


def objection(card: str, heads: Heads, interpreted: bool) -> str:
    """What speaks against the kernel, or nothing. The answer is kept for later runs."""
    source = hashlib.sha256(Path(hopper.__file__).read_bytes()).hexdigest()
    tried = card, cuda.driver_version(), jax.__version__, heads, source
    name = hashlib.sha256(repr(tried).encode()).hexdigest()
    path = files.as_path(files.cache_folder() / "kernel" / f"{name[:16]}.json")
    with contextlib.suppress(*files.MALFORMED, StorageError):
        return json.loads(files.read_bytes(path))["objection"]
    verdict = _in_child(heads, interpreted)
    if verdict["tried"]:
        with contextlib.suppress(StorageError):  # a read-only home only costs time
            files.write_json(path, verdict | {"card": card, "heads": heads._asdict()})
    return verdict["objection"]


def _in_child(heads: Heads, interpreted: bool) -> dict[str, Any]:
    variables = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        child = subprocess.run(
            COMMAND,
            input=json.dumps([heads, interpreted]),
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
    signal.alarm(SECONDS + 5)  # the parent may be killed first
    heads, interpreted = json.load(sys.stdin)
    tried = False  # a card that is full or locked says nothing about the kernel
    try:
        step = _Step(Heads(*heads), interpreted)
        expected, usual = step.measure(kernel=False)
        tried = True
        found, seconds = step.measure(kernel=True)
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


class _Step:
    """One layer's attention for rows of many lengths, whose pages lie scattered in the pool."""

    def __init__(self, heads: Heads, interpreted: bool) -> None:
        self._cap, rng = heads.cap, np.random.default_rng(0)
        page = heads.kv_heads, GPU.page, heads.width
        room = POOL_BYTES // (4 * math.prod(page))
        lengths = rng.integers(1, _LONGEST, GPU.slots)
        lengths[:3] = _LONGEST // 2, 1, GPU.page
        ends = np.cumsum(-(-lengths // GPU.page))
        rows = max(int((ends < room).sum()), 3)
        owned = np.split(1 + rng.permutation(ends[rows - 1]), ends[: rows - 1])
        platform, count = replace(GPU, interpreted=interpreted), 1 + int(ends[rows - 1])
        self._shapes = Shapes(
            platform, 1, 0, _PREFIX, _LONGEST, 1, 0, 0, 0, rows, count, _LONGEST, False
        )
        tables = make_rows(list(map(list, owned)), _PREFIX, (rows, count), Sampling(), self._shapes)

        def normal(*shape: int) -> Any:
            return rng.standard_normal(shape, np.float32).astype(jnp.bfloat16)

        queries = (normal(*heads[:3], rows) * 2 / heads.width**0.5).astype(jnp.bfloat16)
        pool = pages.Pool(normal(1, count, *page), normal(1, count, *page))
        positions = np.int32(_PREFIX + lengths[:rows] - 1)
        self._arrays = jax.device_put((queries, pool, np.int32(0), tables.ownership, positions))

    def measure(self, kernel: bool) -> tuple[np.ndarray, float]:
        """The results without and with a window, and the seconds that a call takes."""
        shapes = replace(self._shapes, platform=replace(self._shapes.platform, kernel=kernel))
        attend = jax.jit(functools.partial(pages.attend, cap=self._cap, shapes=shapes))

        def run(*windows: int) -> list[jax.Array]:
            return jax.block_until_ready([attend(*self._arrays, np.int32(w)) for w in windows])

        found, calls = np.array(run(NO_WINDOW, _WINDOW)), 1 if shapes.platform.interpreted else 20
        return found, min(timeit.repeat(lambda: run(*[NO_WINDOW] * calls), number=1, repeat=2))


if __name__ == "__main__":
    serve()
