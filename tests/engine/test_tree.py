import dataclasses

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from permsnr_jax.backend import Request, workload
from permsnr_jax.engine import shapes
from permsnr_jax.engine.intake import Intake
from permsnr_jax.engine.platforms import CPU
from permsnr_jax.engine.tree import build_tree, count_nodes
from permsnr_jax.models.families import read_architecture
from tests.support import tiny

ARCH = read_architecture(tiny.CONFIGS["llama"])


@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=12), min_size=1, max_size=12),
    st.integers(1, 4),
    st.integers(1, 12),
)
def test_each_distinct_prefix_is_one_node(prompts, trees, most):
    requests = [Request(np.array(prompt)) for prompt in prompts]
    sizes = shapes.make_shapes(workload(requests, 0), ARCH, CPU, most, 0)
    assert count_nodes(requests) == len(
        {tuple(p[:n]) for p in prompts for n in range(1, len(p) + 1)}
    )
    sizes = dataclasses.replace(sizes, platform=dataclasses.replace(CPU, tokens=8))
    intake, runs = Intake(requests, trees, sizes), []
    while intake.waiting:
        runs += intake.next_batch()
    assert sorted(index for indices in runs for index in indices) == list(range(len(prompts)))
    for indices in runs:
        tree = build_tree([requests[index] for index in indices], sizes)
        assert tree.used[0] == count_nodes([requests[index] for index in indices])
        for path, index in zip(tree.path_of, indices, strict=False):
            nodes = np.flatnonzero((tree.first <= path) & (path < tree.last))
            assert tree.tokens[nodes].tolist() == prompts[index]
            assert tree.positions[nodes].tolist() == list(range(len(nodes)))
