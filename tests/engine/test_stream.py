from types import SimpleNamespace

import numpy as np

from permsnr_jax.backend import Request, workload
from permsnr_jax.engine import stream
from permsnr_jax.engine.platforms import GPU
from permsnr_jax.engine.prefill import Measured
from permsnr_jax.engine.shapes import make_shapes
from permsnr_jax.models.families import read_architecture
from tests.support import tiny


def test_the_next_tree_is_built_before_the_last_pass_is_read():
    requests = [Request(np.array([1, 2, n])) for n in range(6)]
    arch = read_architecture(tiny.CONFIGS["llama"])
    shapes = make_shapes(workload(requests, 0), arch, GPU, 2, 0)
    events = []

    class Unread:
        def __array__(self, *_, **__):
            events.append("read")
            return np.zeros((2, 1, 1, 1))

    def forward(trees):
        events.append("start")
        return Measured(Unread(), None)

    outcomes = stream.extract(SimpleNamespace(copies=1, forward=forward), shapes, requests)
    assert [outcome.index for outcome in outcomes] == list(range(6))
    assert events == ["start", "start", "read", "start", "read", "read"]
