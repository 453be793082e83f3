"""The real TPU and GPU compilers, in a process that has no network."""

import dataclasses
import importlib.util
import json
import os
import subprocess
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

from permsnr_jax.backend import Workload
from permsnr_jax.config.fields import BatchOptions
from permsnr_jax.config.paper import paper_models
from permsnr_jax.engine import programs
from permsnr_jax.engine.hardware import Hardware
from permsnr_jax.engine.plan.hlo import Module
from permsnr_jax.engine.plan.kernel_times import kernel_seconds
from permsnr_jax.engine.plan.prediction import Gauge
from permsnr_jax.engine.plan.topologies import CARDS, CHIPS
from permsnr_jax.engine.platforms import GPU, TPU
from permsnr_jax.engine.shapes import make_shapes
from permsnr_jax.engine.tracing import FORWARD, SAMPLING
from permsnr_jax.models.families import read_architecture
from permsnr_jax.models.placement import Split, abstract_decoder
from permsnr_jax.models.sources import locate
from tests.support import jax_model, tiny
from tests.support.paths import ROOT

pytestmark = pytest.mark.newest

INSPECTOR = ROOT / "tests" / "support" / "plan_and_find_copies.py"


def plan(topology, model, workdir, *more, planted=""):
    """The plan's one row, and the copies."""
    needed = "libtpu" if topology.startswith("v") else "jax_cuda13_plugin"
    if not importlib.util.find_spec(needed):
        pytest.skip("needs the tpu and cuda-compiler extras")
    unshare = ["unshare", "-n"] if os.geteuid() == 0 else ["unshare", "-rn"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("needs a network namespace")
    variables = {"HF_HUB_OFFLINE": "1", "JAX_PLATFORMS": "cpu", "ALLOW_MULTIPLE_LIBTPU_LOAD": "1"}
    flags = ["--mode=plan", "--config=d2m7", f"--workdir={workdir}", f"--config.models={model}"]
    command = [*unshare, sys.executable, INSPECTOR, planted, *flags, *more]
    done = subprocess.run(
        [*command, f"--config.plan.topology={topology}"],
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    assert "exceeds the base limit" not in done.stderr
    (row,) = json.loads((workdir / "plan.json").read_text())
    copies, kernels = json.loads(done.stdout.splitlines()[-1])
    return row | {"kernels": kernels}, copies


@pytest.mark.slow
@pytest.mark.parametrize(
    ("topology", "model", "mesh", "memory"),
    [
        ("h100", "meta-llama/Llama-3.1-8B-Instruct", "1x1", 74.4),
        ("a100-40", "Qwen/Qwen2.5-7B-Instruct", "1x1", 35.4),
        ("v5e:4x4", "meta-llama/Llama-3.1-8B-Instruct", "2x2", 15.75),
        ("v6e:2x2", "meta-llama/Llama-3.2-1B-Instruct", "4x1", 31.25),
    ],
)
def test_a_model_fits_and_no_program_copies_pool_or_weights(
    topology, model, mesh, memory, tmp_path
):
    row, copies = plan(topology, model, tmp_path)
    assert copies == []
    assert row["data_x_model"] == mesh
    assert memory / 2 < row["peak_gib"] < memory
    assert row["peak_gib"] == pytest.approx(row["memory_gib"], abs=2)
    assert row["temporaries_gib"] < 1.5
    assert 0.2 < row["extraction_of_peak"] < 1
    # No step can take less time than reading the weights does.
    device = (CHIPS | CARDS)[topology.partition(":")[0]]
    limit = row["slots"] * device.bandwidth / (row["weights_disk_gb"] * 1e9)
    assert 0.05 * limit < row["new_tokens_per_second"] < limit
    assert row["kernels"] == (topology == "h100")
    assert 1 < 3600 * row["other_hours"] < 60


def test_cudnn_is_charged_every_key_of_the_longest_list():
    arch = read_architecture(paper_models()["meta-llama/Llama-3.1-8B-Instruct"]["config"])
    shapes = make_shapes(Workload(8, 3008, 20, 0), arch, dataclasses.replace(GPU, fused="x"), 8, 0)
    empty = Module(SimpleNamespace(as_text=lambda: "HloModule m\nENTRY %main () -> f32[] {\n}"))
    gauge = Gauge(CARDS["h100"], Split(arch), jnp.dtype("bfloat16"), shapes)
    flops = 32 * 3 * 4096 * (shapes.length + 512) * 32 * 128 * 4  # in 32 layers of three tiles
    assert shapes.pass_sizes() == [4096, 3 * 4096, 6 * 4096]
    seconds = gauge.forward(dict.fromkeys(FORWARD, empty), 5000)
    assert seconds == pytest.approx(flops / (0.4 * 989e12))


@pytest.mark.slow
@pytest.mark.previous
@pytest.mark.parametrize("topology", ["h100", "l4"])
def test_a_small_model_copies_no_weights(topology, tmp_path):
    row, copies = plan(topology, "Qwen/Qwen2.5-1.5B-Instruct", tmp_path)
    assert copies == []
    assert row["kernels"] == (topology == "h100")


@pytest.mark.slow
@pytest.mark.previous
@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "qwen3_moe", "num_hidden_layers": 48, "head_dim": 128},
        {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32},
    ],
    ids=["qwen3_moe", "gpt_oss"],
)
def test_experts_are_multiplied_where_they_lie(config, tmp_path):
    tiny.edit_json(tmp_path / "config.json", **config)
    tiny.write_tokenizer(tmp_path)
    (tmp_path / "model.safetensors").touch()
    row, copies = plan("h100", tmp_path, tmp_path, "--config.controls.forced_choice=True")
    assert (copies, row["kernels"]) == ([], 4)


@pytest.mark.slow
def test_the_kernel_compiles_for_a_split_model(tmp_path):
    row, copies = plan("h100:2", "google/gemma-3-1b-it", tmp_path, "--config.mesh.model=2")
    assert (row["data_x_model"], row["kernels"], copies) == ("1x2", 1, [])


# transformers' defaults are real models: Gemma 2 2B, OLMo 7B, Phi-3-mini and SmolLM3 3B.
PYTHIA = {"hidden_size": 4096, "intermediate_size": 16384}  # 6.9B
PYTHIA |= {"num_hidden_layers": 32, "num_attention_heads": 32}
OTHERS = ["gemma2", "gpt_neox", "olmo2", "olmo3", "phi3", "smollm3"]


@pytest.mark.slow
@pytest.mark.parametrize("topology", ["h100", "v6e:2x2"])
@pytest.mark.parametrize("family", OTHERS if os.environ.get("PERMSNR_FAMILIES") else OTHERS[:1])
def test_a_family_compiles_at_full_size(family, topology, tmp_path):
    """PERMSNR_FAMILIES=all takes each one that the paper lacks."""
    tiny.edit_json(
        tmp_path / "config.json", model_type=family, **PYTHIA if "neox" in family else {}
    )
    tiny.write_tokenizer(tmp_path)
    (tmp_path / "model.safetensors").touch()
    row, copies = plan(topology, tmp_path, tmp_path)
    assert (copies, row["temporaries_gib"] < 4) == ([], True)


@pytest.mark.slow
def test_planted_copies_are_found(tmp_path):
    row, copies = plan("l4:2", "meta-llama/Llama-3.2-1B-Instruct", tmp_path, planted="copies")
    assert {kind for kind, *_ in copies} == {"pool", "weights"}
    assert row["data_x_model"] == "2x1"


def test_loops_multiply_and_what_has_no_estimate_costs_its_bytes():
    text = """HloModule m
%more (i: s32[]) -> pred[] {
  %bound = s32[] constant(5)
}
%inner (x: f32[8]) -> f32[8] {
  %product = f32[8]{0} fusion(%x), backend_config={"estimated_cycles":"1750"}
}
%outer (x: f32[8]) -> f32[8] {
  %table = bf16[1000,128]{1,0:T(8,128)(2,1)} parameter(0)
  %rows = bf16[10,128]{1,0:T(8,128)(2,1)} gather(%table, %x), slice_sizes={1,128}
  %loop = f32[8]{0} while(%x), condition=%more, body=%inner, metadata={op_name="f/tiles/while"}
}
ENTRY %main (x: f32[8]) -> f32[8] {
  ROOT %layers = f32[8]{0} while(%x), condition=%more, body=%outer, metadata={op_name="f/while"}
}"""
    module, chip = Module(SimpleNamespace(as_text=lambda: text)), CHIPS["v6e"]
    seconds = sum(n * kernel_seconds(module, k, chip) for k, n in module.executed({"tiles": 3}))
    assert seconds == pytest.approx(5 * (3 * 1e-6 + 2 * 2560 / 1640e9), rel=1e-9)


def test_a_gpus_kernel_is_bound_by_its_bytes_or_its_products():
    text = """HloModule m
%product (a: bf16[4,4096,4096], b: bf16[4096,8], i: s32[]) -> f32[4096,8] {
  %a = bf16[4,4096,4096]{2,1,0} parameter(0)
  %b = bf16[4096,8]{1,0} parameter(1)
  %i = s32[] parameter(2)
  %one = bf16[1,4096,4096]{2,1,0} dynamic-slice(%a, %i, %i, %i), dynamic_slice_sizes={1,4096,4096}
  %flat = bf16[4096,4096]{1,0} bitcast(%one)
  ROOT %y = f32[4096,8]{1,0} dot(%flat, %b), lhs_contracting_dims={1}, rhs_contracting_dims={0}
}
ENTRY %main (w: bf16[4,4096,4096]) -> f32[8] {
  %w = bf16[4,4096,4096]{2,1,0} parameter(0)
  %x = bf16[4096,8]{1,0} parameter(1)
  %n = s32[] parameter(2)
  %f = f32[4096,4096]{1,0} parameter(3)
  %thin = f32[4096,8]{1,0} fusion(%w, %x, %n), kind=kCustom, calls=%product
  %wide = f32[4096,4096]{1,0} dot(%f, %f), lhs_contracting_dims={0}, operand_precision={highest}
  ROOT %put = bf16[4,4096,4096]{2,1,0} dynamic-update-slice(%w, %x, %n)
}"""
    module = Module(SimpleNamespace(as_text=lambda: text))
    seconds = [
        kernel_seconds(module, instruction, CARDS["h100"]) for instruction, _ in module.executed({})
    ]
    moved = 2 * 4096 * 4096 + 6 * 4096 * 8 + 4, 4 * 4096 * 8 + 4
    thin, put = (3e-6 + count / 2.85e12 for count in moved)
    wide = 3e-6 + 2 * 4096**3 / (0.657 * 67e12)
    assert seconds == pytest.approx([0, 0, 0, 0, thin, wide, put], rel=0.003)


def test_every_program_lowers_for_a_tpu(llama):
    arch, work = locate(str(llama)).architecture, Workload(64, 200, 70, 32, 2, 3, 4)
    hardware = dataclasses.replace(Hardware.at_hand(), platform=TPU)
    mesh, dtype = hardware.mesh_for(arch, jnp.dtype("bfloat16"), work, 2), jnp.dtype("bfloat16")
    shapes = hardware.shapes_for(arch, dtype, work, mesh, BatchOptions())
    decoder, exported = abstract_decoder(arch, mesh, dtype, False), {}

    def exporting(name, program):
        def trace(*arrays, **static):
            exported[name] = jax.export.export(program, platforms=["tpu"])(*arrays, **static)
            return program.trace(*arrays, **static)

        return SimpleNamespace(trace=trace)

    with pytest.MonkeyPatch.context() as patch:
        for name in (*FORWARD, *SAMPLING, "score_tile", "empty_pool", "take_pages", "put_pages"):
            patch.setattr(programs, name, exporting(name, getattr(programs, name)))
        assert jax_model.traced(decoder, mesh, shapes).keys() == exported.keys()
    assert {(lowered.platforms, lowered.nr_devices) for lowered in exported.values()} == {
        (("tpu",), 4)
    }


@pytest.mark.parametrize("topology", ["h100:0", "v6e", "b200", "l4:2x2"])
def test_an_unknown_topology_is_refused(cli, topology, tmp_path):
    status, _, log = cli(
        "--mode=plan", f"--config.plan.topology={topology}", f"--workdir={tmp_path}"
    )
    assert status == 2, log
    assert log.count("\n") == 1, log
    assert "h100:8" in log
