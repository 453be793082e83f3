import dataclasses
import threading
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest

from permsnr_jax.backend import Request, Workload, workload
from permsnr_jax.engine import fused, shapes, tracing
from permsnr_jax.engine.hardware import Hardware
from permsnr_jax.engine.platforms import GPU, TPU
from permsnr_jax.engine.runner import Runner
from permsnr_jax.models.families import read_architecture
from permsnr_jax.models.placement import abstract_decoder
from permsnr_jax.models.sources import locate
from tests.support import jax_model, tiny


def test_programs_compile_side_by_side(monkeypatch):
    both = threading.Barrier(2, timeout=30)
    program = SimpleNamespace(lower=lambda: SimpleNamespace(compile=both.wait))
    monkeypatch.setattr(tracing, "usable_cores", lambda: 4)
    assert sorted(tracing.side_by_side([("a", program), ("b", program)]).values()) == [0, 1]


FLOAT32, BFLOAT16 = jnp.dtype("float32"), jnp.dtype("bfloat16")
ARCH = read_architecture(tiny.CONFIGS["llama"])


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16])
def test_lowered_programs_keep_float32_where_it_matters(platform, dtype):
    work = dataclasses.replace(Workload(64, 100, 20, 8), poolings=3)
    kind = TPU if platform == "tpu" else dataclasses.replace(GPU, fused=fused.XLA)
    sizes = shapes.make_shapes(work, ARCH, kind, 8, 8)
    mesh = Hardware.at_hand().mesh_for(ARCH, dtype, work, 0)
    lines = {
        name: traced.lower(lowering_platforms=(platform,)).as_text().splitlines()
        for name, traced in jax_model.traced(
            abstract_decoder(ARCH, mesh, dtype, kind.in_rows), mesh, sizes
        ).items()
    }
    for name, program in lines.items():
        for line in program:
            if "dot_general" in line and "xf32>" in line.rpartition("->")[0]:
                assert "precision = [HIGHEST, HIGHEST]" in line, name
    pooling = f"-> tensor<{sizes.prompts * 3}x48xf32>"
    products = [line for line in lines["pass_layers"] if "dot_general" in line and pooling in line]
    assert ["bf16" in line for line in products] == ([True, True] if dtype == BFLOAT16 else [False])
    for name in ("start_pass", "start_round", "run_steps"):
        (cosine,) = [index for index, line in enumerate(lines[name]) if "stablehlo.cosine" in line]
        assert "stablehlo.multiply" in lines[name][cosine - 1]
        assert not any("bf16" in line for line in lines[name][cosine - 5 : cosine + 1])


def test_two_bfloat16_terms_pool_with_16_bits(llama):
    """Layer 0 is the embedding, so its mean is known exactly. Gemma's scale fills its mantissa."""
    folder = tiny.write(llama.parent / "scaled", "gemma3_text")
    arch, read = locate(str(folder)).open_weights()
    requests = [Request(np.arange(start, start + 90)) for start in (5, 50)]
    hardware = dataclasses.replace(
        Hardware.at_hand(1), platform=dataclasses.replace(GPU, tokens=256)
    )
    runner = Runner.place(arch, read, BFLOAT16, workload(requests, 0), hardware=hardware)
    table = read("embedding", (arch.vocabulary, arch.width), BFLOAT16).astype(np.float64)
    table *= float(BFLOAT16.type(arch.embedding_scale))
    for outcome in runner.run(requests):
        expected = table[requests[outcome.index].tokens].mean(0)
        assert tiny.relative_error(outcome.pooled[0, 0], expected) < 2**-16
