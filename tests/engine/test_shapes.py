import dataclasses

import jax.numpy as jnp
import pytest

import permsnr_jax as ps
from permsnr_jax.backend import Workload
from permsnr_jax.config.fields import BatchOptions
from permsnr_jax.config.paper import paper_models
from permsnr_jax.engine import shapes
from permsnr_jax.engine.platforms import CPU, GPU, TPU
from permsnr_jax.models.families import read_architecture
from tests.support import tiny

FLOAT32, BFLOAT16 = jnp.dtype("float32"), jnp.dtype("bfloat16")
ARCH = read_architecture(tiny.CONFIGS["llama"])


@pytest.mark.parametrize(
    ("model", "parts"), [("Qwen/Qwen2.5-3B-Instruct", 1), ("meta-llama/Llama-3.1-8B-Instruct", 2)]
)
def test_the_smallest_split_that_fits_is_chosen(model, parts):
    arch, work = read_architecture(paper_models()[model]["config"]), Workload(5000, 270, 80, 1024)
    assert shapes.choose_parts(work, arch, BFLOAT16, TPU, 4, 16 << 30) == parts
    with pytest.raises(ps.ModelError, match="larger devices"):
        shapes.choose_parts(work, arch, BFLOAT16, TPU, 4, 1 << 30)


@pytest.mark.parametrize(
    ("model", "prompts", "slots"),
    [("1.5B", 15_000, 2048), ("1.5B", 5000, 1024), ("7B", 15_000, 1024)],
)
def test_a_long_stream_gets_more_slots_where_the_pool_can_keep_them_busy(model, prompts, slots):
    arch = read_architecture(paper_models()[f"Qwen/Qwen2.5-{model}-Instruct"]["config"])
    work, hopper = Workload(prompts, 270, 80, 1024), dataclasses.replace(GPU, kernel=True)
    found = shapes.choose_shapes(
        work, shapes.Split(arch), BFLOAT16, hopper, 1, 50 << 30, BatchOptions()
    )
    assert found.slots == slots


def test_batches_shrink_to_the_memory_at_hand():
    split, work = shapes.Split(ARCH), Workload(5000, 270, 80, 200)

    def chosen(budget, options=(0, 0)):
        return shapes.choose_shapes(work, split, FLOAT32, CPU, 1, budget, BatchOptions(*options))

    large, small = chosen(1 << 40), chosen(5 << 20)
    assert small.working_bytes(split, FLOAT32) <= 5 << 20 < large.working_bytes(split, FLOAT32)
    assert chosen(5 << 20, (64, 0)).prompts == 64
    with pytest.raises(ps.ModelError, match="one prompt needs"):
        chosen(1000)
