"""The real TPU compiler, in a process that has no network."""

import importlib.util
import os
import subprocess
import sys

import pytest

# Fails if a loop's body copies something as large as a layer's weights or its cache.
COPIES = r"""
import re, sys
import jax.numpy as jnp
from permsnr_jax.engine import ahead
from permsnr_jax.engine.shapes import BatchOptions, Workload
from permsnr_jax.models.architecture import read_architecture
from permsnr_jax.models.catalog import paper_models
from permsnr_jax.models.sampling import Sampling

hardware, _ = ahead.tpu_hardware("v5e:4x4")
arch = read_architecture(paper_models()[sys.argv[1]]["config"])
work, dtype = Workload(1250, 270, 80, 1024), jnp.dtype("bfloat16")
mesh = hardware.mesh_for(arch, dtype, work, 0)
shapes = hardware.shapes_for(arch, dtype, work, mesh, BatchOptions())
hidden = arch.hidden_width // mesh.shape["model"]
for name, traced in ahead.trace_programs(arch, dtype, mesh, shapes, Sampling()).items():
    compiled = traced.lower().compile()
    text = compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < 1 << 30, name
    for computation in re.split(r"\n(?=%|ENTRY)", text):
        if "fused_computation" in computation.partition("\n")[0]:
            continue
        pattern = r"= bf16\[([\d,]+)\]\S* (?:copy|dynamic-slice|fusion)\(.*"
        for match in re.finditer(pattern, computation):
            dims = list(map(int, match[1].split(",")))
            in_place = "scatter" in match[0] or "dynamic_update_slice" in match[0]
            if "S(1)" in match[0].split()[1]:  # a read into on-chip memory, not a copy in HBM
                continue
            assert not {hidden, arch.width} <= set(dims), (name, match[0])
            assert in_place or not {shapes.slots, shapes.capacity} <= set(dims), (name, match[0])
"""


def offline(*arguments):
    if not importlib.util.find_spec("libtpu"):
        pytest.skip("needs the tpu extra")
    unshare = ["unshare", "-n"] if os.geteuid() == 0 else ["unshare", "-rn"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("needs a network namespace")
    variables = {"HF_HUB_OFFLINE": "1", "JAX_PLATFORMS": "cpu", "ALLOW_MULTIPLE_LIBTPU_LOAD": "1"}
    command = [*unshare, sys.executable, *arguments]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    return done.stdout


def test_plan_fits_an_8b_model_on_v5e():
    output = offline(
        *(
            "-m",
            "permsnr_jax.main",
            "--mode=plan",
            "--config=d2m7",
            "--config.plan.topology=v5e:4x4",
        ),
        "--config.models=meta-llama/Llama-3.1-8B-Instruct",
    )
    row = output.splitlines()[2].split()
    assert "4 host(s) x 4 device(s)" in output
    assert "2x2" in row
    assert 7.5 < float(row[-1]) < 15.75


@pytest.mark.parametrize(
    "model", ["meta-llama/Llama-3.1-8B-Instruct", "meta-llama/Llama-3.2-1B-Instruct"]
)
def test_no_program_copies_weights_or_cache(model):
    assert offline("-c", COPIES + "print('checked')", model).strip() == "checked"
