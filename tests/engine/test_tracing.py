import dataclasses
import threading
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from permsnr_jax.analysis.stories import story_states
from permsnr_jax.backend import Workload
from permsnr_jax.config.fields import Sampling
from permsnr_jax.engine import shapes, tracing
from permsnr_jax.engine.hardware import Hardware
from permsnr_jax.engine.platforms import GPU, TPU
from permsnr_jax.models.families import read_architecture
from permsnr_jax.models.placement import abstract_decoder
from tests.support import tiny


@pytest.mark.parametrize(("platform", "most"), [("gpu", 1), ("tpu", 2)])
def test_a_gpu_tunes_one_program_at_a_time(platform, most, monkeypatch):
    running, seen, both = [], set(), threading.Event()

    def compile_one():
        running.append(None)
        seen.add(len(running))
        if len(running) > 1:
            both.set()
        both.wait(0.2 if most == 1 else 30)
        running.pop()

    program = SimpleNamespace(lower=lambda: SimpleNamespace(compile=compile_one))
    monkeypatch.setattr(tracing, "trace_programs", lambda *_: dict.fromkeys("ab", program))
    monkeypatch.setattr(tracing, "usable_cores", lambda: 4)
    mesh = SimpleNamespace(devices=SimpleNamespace(flat=[SimpleNamespace(platform=platform)]))
    tracing.compile_programs(None, mesh, SimpleNamespace(extents=lambda: [None]), None)
    assert max(seen) == most


FLOAT32, BFLOAT16 = jnp.dtype("float32"), jnp.dtype("bfloat16")
ARCH = read_architecture(tiny.CONFIGS["llama"])


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_lowered_programs_keep_float32_where_it_matters(platform):
    from permsnr_jax.analysis import controls, snr

    def lowered(traced):
        return traced.lower(lowering_platforms=(platform,)).as_text().splitlines()

    work = dataclasses.replace(Workload(64, 100, 20, 8), poolings=3)
    sizes = shapes.make_shapes(work, ARCH, TPU if platform == "tpu" else GPU, 8, 8)
    mesh = Hardware.at_hand().mesh_for(ARCH, BFLOAT16, work, 0)
    traced = tracing.trace_programs(abstract_decoder(ARCH, mesh, BFLOAT16), mesh, sizes, Sampling())
    states = jax.ShapeDtypeStruct((5, 4, 48), FLOAT32)
    traced["snr"] = snr.layer_terms.trace(states)
    traced["variants"] = controls.variant_terms.trace(states)
    traced["controls"] = controls.null_terms.trace(
        story_states(np.zeros((5, 4, 48), np.float32), range(5)), np.zeros((2, 5, 4), np.int32)
    )
    lines = {name: lowered(program) for name, program in traced.items()}

    for name, program in lines.items():
        for line in program:
            if "dot_general" in line and "xf32>" in line.rpartition("->")[0]:
                assert "precision = [HIGHEST, HIGHEST]" in line, name
    pooling = f"-> tensor<{sizes.prompts * 3}x48xf32>"
    products = [line for line in lines["pass_layers"] if "dot_general" in line and pooling in line]
    assert products
    analysis = lines["snr"] + lines["controls"] + lines["variants"]
    assert not any("bf16" in line for line in products + analysis)
    for name in ("start_pass", "start_round", "run_steps"):
        (cosine,) = [index for index, line in enumerate(lines[name]) if "stablehlo.cosine" in line]
        assert "stablehlo.multiply" in lines[name][cosine - 1]
        assert not any("bf16" in line for line in lines[name][cosine - 5 : cosine + 1])
