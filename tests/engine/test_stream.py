import threading
from types import SimpleNamespace

import numpy as np

from permsnr_jax.backend import Request, workload
from permsnr_jax.engine import stream
from permsnr_jax.engine.platforms import GPU
from permsnr_jax.engine.prefill import Measured
from permsnr_jax.engine.shapes import make_shapes
from permsnr_jax.models.families import read_architecture
from tests.support import tiny


def test_the_next_tree_is_built_while_a_pass_blocks_the_host(monkeypatch):
    requests = [Request(np.array([1, 2, n])) for n in range(6)]
    arch = read_architecture(tiny.CONFIGS["llama"])
    shapes = make_shapes(workload(requests, 0), arch, GPU, 2, 0)
    built, build_tree, overlapped = threading.Semaphore(0), stream.build_tree, []

    def forward(trees):
        if len(overlapped) < 2:  # the last pass has no next
            overlapped.append(
                built.acquire(timeout=30) and (overlapped or built.acquire(timeout=30))
            )
        return Measured(np.zeros((2, 1, 1, 1)), None)

    monkeypatch.setattr(stream, "build_tree", lambda *given: built.release() or build_tree(*given))
    outcomes = stream.extract(SimpleNamespace(copies=1, forward=forward), shapes, requests)
    assert [outcome.index for outcome in outcomes] == list(range(6))
    assert list(map(bool, overlapped)) == [True, True]
