"""Mixtures of experts, and weights that are published in FP8 or MXFP4."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

pytest.importorskip("torch")  # which the imports below need

from safetensors.torch import load_file, save_file

import permsnr_jax as ps
from permsnr_jax.backend import Generation, Request, workload
from permsnr_jax.commands.check import check_random
from permsnr_jax.config.fields import Sampling
from permsnr_jax.engine import platforms
from permsnr_jax.engine.hardware import Hardware
from permsnr_jax.engine.runner import Runner
from permsnr_jax.engine.tree import build_tree
from permsnr_jax.engine.verify import cases
from permsnr_jax.engine.verify.plain_layer import FLOAT32_BITS
from permsnr_jax.engine.verify.plain_model import PlainRun, Weights, compute
from permsnr_jax.models import experts
from permsnr_jax.models.families import read_architecture
from permsnr_jax.models.placement import layer_flops, parameter_count, parameter_shapes
from permsnr_jax.models.sources import locate
from tests.support import on_torch, tiny
from tests.support.families import CASES, PROMPTS
from tests.support.on_torch import torch

NEW = ["qwen3-moe", "granite-moe", "gpt-oss", "granite", "ministral-3"]
FP4 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def on(platform, count=None):
    small = dataclasses.replace(platform, tokens=min(platform.tokens, 384))
    return dataclasses.replace(Hardware.at_hand(count), platform=small)


def weights(folder):
    arch, read = locate(str(folder)).open_weights()
    return {n: read(n, shape, np.dtype("float32")) for n, shape in parameter_shapes(arch).items()}


@pytest.mark.parity
@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", NEW)
@pytest.mark.parametrize(("platform", "parts"), [("CPU", 2), ("GPU", 1), ("TPU", 4)])
def test_each_platform_matches_transformers(name, platform, parts, tmp_path):
    folder, hardware = on_torch.write(tmp_path, CASES[name]), on(getattr(platforms, platform))
    requests = [Request(np.array(prompt), logit_steps=10) for prompt in PROMPTS]
    arch, read = locate(str(folder)).open_weights()
    work, parts = workload(requests, 10), min(parts, len(hardware.devices))
    runner = Runner.place(arch, read, np.dtype("float32"), work, parts, None, hardware)
    sampling = Sampling(0.0, repetition_penalty=1.5, max_new_tokens=10)
    generation = Generation(sampling, (), np.zeros((4, 3), np.uint32))
    shapes = dataclasses.replace(runner.shapes_for(requests, generation), logit_group=1)
    expected = on_torch.load(folder)
    for found in runner.run(requests, generation, shapes):
        prompt = PROMPTS[found.index]
        assert tiny.relative_error(found.pooled, on_torch.pooled(expected, [prompt])) < 1e-4
        greedy = on_torch.greedy(expected, prompt, 10, [-1], repetition_penalty=1.5)
        assert found.tokens == greedy
        plain = PlainRun(requests[found.index], found.tokens[:-1], FLOAT32_BITS)
        compute(Weights(arch, read, runner.dtype), [plain])
        for logits in (found.logits, plain.logits):
            np.testing.assert_allclose(logits, on_torch.logits(expected, prompt, greedy), atol=3e-4)


@pytest.mark.parametrize("grouping", list(experts.Grouping)[:3])  # the kernel has its own tests
@pytest.mark.parametrize("crowded", [False, True])
def test_no_token_is_dropped_and_none_depends_on_another(grouping, crowded):
    """In a crowd, all tokens choose the same experts. The others' weights are then not finite."""
    arch, rng = read_architecture(CASES["granite-moe"]), np.random.default_rng(0)
    shapes = {n.removeprefix("blocks."): s[1:] for n, s in parameter_shapes(arch).items()}
    values = {name: 0.2 * rng.normal(size=shape) for name, shape in shapes.items()}
    x = rng.normal(size=(arch.width, 150))
    if crowded:
        x[0], values["router.weight"][[1, 3, 4], 0] = 9, 3
        values["up.weight"][0] = np.inf
    block = experts.Experts(lambda name, _: jnp.float32(values[name]), arch)
    run = jax.vmap(lambda _: block(jnp.float32(x), arch, grouping), axis_name="model")
    found = jax.jit(run)(jnp.zeros(1))[0]
    for token, column in zip(x.T, found.T, strict=True):
        logits, total = values["router.weight"] @ token, 0
        best = np.argsort(logits)[-arch.active_experts :]
        for index, share in zip(
            best, np.exp(logits[best]) / np.exp(logits[best]).sum(), strict=True
        ):
            gate, up = (values[f"{name}.weight"][index] @ token for name in ("gate", "up"))
            total += share * values["down.weight"][index] @ (up * gate / (1 + np.exp(-gate)))
        np.testing.assert_allclose(column, total, atol=2e-4)


@pytest.mark.parametrize("name", NEW[:2])
def test_both_ways_of_storing_experts_are_read(name, tmp_path):
    published = on_torch.write(tmp_path / "published", CASES[name])
    as_loaded = on_torch.write(tmp_path / "loaded", CASES[name], save_original_format=False)
    names = [load_file(folder / "model.safetensors").keys() for folder in (published, as_loaded)]
    assert names[0] != names[1]
    np.testing.assert_equal(weights(published), weights(as_loaded))
    model, arch = on_torch.load(published), locate(str(published)).architecture
    assert parameter_count(arch) == model.num_parameters()
    sizes = {n: p.numel() for n, p in model.model.layers.named_parameters() if p.ndim > 1}
    used = arch.active_experts / arch.experts
    active = sum(size * (used if ".experts." in n else 1) for n, size in sizes.items())
    assert layer_flops(arch) == pytest.approx(2 * active)


@pytest.mark.parametrize(
    ("fault", "dtype"),
    [
        (None, "bfloat16"),
        ("expert", "bfloat16"),
        tiny.slow("router", "bfloat16"),
        tiny.slow("expert", "float32"),
    ],
)
def test_the_self_check_allows_for_near_ties_and_finds_a_fault(fault, dtype, monkeypatch):
    arch = next(arch for arch in cases.architectures() if arch.family == "qwen3_moe")
    arch = dataclasses.replace(arch, norm_epsilon=1e-6 + 1e-9 * len(str(fault)))  # compiles afresh
    picked, top_k = experts.Expert.picked, jax.lax.top_k
    if fault == "expert":
        monkeypatch.setattr(experts.Expert, "picked", lambda self, at: picked(self, at - (at == 7)))
    if fault == "router":

        def skipping_the_last(logits, count):
            if logits.shape[-1] != arch.experts:
                return top_k(logits, count)
            return [jnp.delete(x, count - 1, -1) for x in top_k(logits, count + 1)]

        monkeypatch.setattr(jax.lax, "top_k", skipping_the_last)
    verdicts = check_random(arch, jnp.dtype(dtype), 1, on(platforms.GPU, 1))
    failed = [verdict.quantity for verdict in verdicts if not verdict.passed]
    assert "experts' outputs" in failed if fault else not failed


@pytest.mark.parametrize("fault", [False, True])
def test_a_tie_that_goes_the_other_way_fails_no_choice_score_but_a_fault_does(fault, monkeypatch):
    """A device's rounding can tip ties that the plain model's does not."""
    arch = next(arch for arch in cases.architectures() if arch.family == "granitemoe")
    arch = dataclasses.replace(arch, norm_epsilon=1.01e-6)  # compiles afresh
    top_k = jax.lax.top_k

    def tipping(logits, count):
        if logits.shape[-1] != arch.experts:
            return top_k(logits, count)
        best, chosen = top_k(logits, count + 1)
        is_near = best[..., -2:-1] - best[..., -1:] < 0.06 * logits.std(-1, keepdims=True)
        return [jnp.where(is_near, jnp.delete(x, -2, -1), x[..., :-1]) for x in (best, chosen)]

    def of_other_tokens(*arguments):
        tree = build_tree(*arguments)
        return tree._replace(targets=tree.targets + fault)

    monkeypatch.setattr(jax.lax, "top_k", tipping)
    monkeypatch.setattr("permsnr_jax.engine.stream.build_tree", of_other_tokens)
    verdicts = check_random(arch, jnp.dtype("bfloat16"), 1, on(platforms.GPU, 1))
    (scores,) = (verdict for verdict in verdicts if verdict.quantity == "choice scores")
    assert scores.passed != fault


def quantised(folder, tensors, **form):
    save_file(tensors, folder / "model.safetensors")
    tiny.edit_json(folder / "config.json", quantization_config=form)


def test_mxfp4_is_widened_as_its_format_says(stand_in, cli, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    config = CASES["gpt-oss"] | {"hidden_size": 64, "intermediate_size": 96}
    wide, narrow = (on_torch.write(tmp_path / name, config) for name in ("wide", "narrow"))
    tensors, rng = load_file(wide / "model.safetensors"), np.random.default_rng(0)
    packed = dict(tensors)
    for name in [name for name in tensors if name.endswith("_proj")]:
        count, inputs, outputs = packed.pop(name).shape
        blocks = rng.integers(256, size=(count, outputs, inputs // 32, 16), dtype=np.uint8)
        scales = rng.integers(118, 126, size=blocks.shape[:-1], dtype=np.uint8)
        codes = np.stack([blocks % 16, blocks // 16], -1).reshape(*scales.shape, 32)
        values = np.take(FP4, codes % 8) * (-1.0) ** (codes // 8) * 2 ** (scales[..., None] - 127.0)
        tensors[name] = torch.tensor(values.reshape(count, outputs, -1)).mT.float().contiguous()
        pair = torch.tensor(blocks), torch.tensor(scales)
        assert torch.equal(convert_moe_packed_tensors(*pair).float(), tensors[name])
        packed[f"{name}_blocks"], packed[f"{name}_scales"] = pair
    save_file(tensors, wide / "model.safetensors")
    quantised(narrow, packed, quant_method="mxfp4")
    np.testing.assert_equal(weights(narrow), weights(wide))
    assert cli(*tiny.flags([narrow, wide], tmp_path / "run"))[0] == 0
    rows = ps.open_workdir(tmp_path / "run").table()
    assert [row.get("widened_from") for row in rows] == ["mxfp4", None]


@pytest.mark.parametrize(
    ("name", "block", "options"),
    [
        ("ministral-3", None, {}),
        ("qwen3-moe", [8, 12], {}),
        ("qwen3-moe", [7, 10], {"save_original_format": False}),
    ],
)
def test_fp8_is_widened_as_its_format_says(name, block, options, tmp_path, monkeypatch):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    monkeypatch.setattr("permsnr_jax.models.weights.ELEMENTS_PER_READ", 500)
    wide, narrow = (
        on_torch.write(tmp_path / n, CASES[name], **options) for n in ("wide", "narrow")
    )
    tensors, rng = load_file(wide / "model.safetensors"), np.random.default_rng(0)
    packed = dict(tensors)
    for key in [key for key in tensors if "_proj" in key and "layers" in key]:
        shape = tensors[key].shape
        codes = rng.integers(127, size=shape) + 128 * rng.integers(2, size=shape)
        exponent, fraction = codes // 8 % 16, codes % 8 / 8
        values = np.where(exponent, (1 + fraction) * 2.0 ** (exponent - 7), fraction / 64)
        grid = (*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1])) if block else ()
        scales = torch.tensor(rng.uniform(1e-3, 2e-3, grid)).float()
        factors = scales.double().numpy()
        if block:
            factors = np.kron(factors, np.ones(block))[..., : shape[-2], : shape[-1]]
        tensors[key] = (
            torch.tensor(values * (-1.0) ** (codes // 128) * factors).float().contiguous()
        )
        packed[key] = torch.tensor(codes.astype(np.uint8)).view(torch.float8_e4m3fn)
        packed[f"{key}_scale_inv"] = scales
        packed[f"{key.removesuffix('weight')}activation_scale"] = torch.ones(())
        if block != [7, 10]:  # transformers takes only whole blocks
            given = {"weight": packed[key], "weight_scale_inv": scales}
            (theirs,) = Fp8Dequantize(None).convert(given).values()
            assert torch.equal(theirs, tensors[key])
    save_file(tensors, wide / "model.safetensors")
    quantised(narrow, packed, quant_method="fp8", weight_block_size=block)
    np.testing.assert_equal(weights(narrow), weights(wide))
    assert locate(str(narrow)).weights != locate(str(wide)).weights

    quantised(narrow, {k: v for k, v in packed.items() if "_inv" not in k}, quant_method="fp8")
    with pytest.raises(ps.ModelError, match=r"F8_E4M3.*server:NAME"):
        weights(narrow)


@pytest.mark.parametrize("kind", [torch.uint8, torch.float8_e8m0fnu])
def test_a_scale_that_is_a_byte_is_a_power_of_two(kind, own_llama):
    tensors, name = load_file(own_llama / "model.safetensors"), "model.layers.0.mlp.up_proj.weight"
    tensors[name] = torch.full_like(tensors[name], 1.5).to(torch.float8_e4m3fn)
    tensors[f"{name}_scale_inv"] = torch.tensor([124], dtype=torch.uint8).view(kind)
    quantised(own_llama, tensors, quant_method="fp8")
    assert (weights(own_llama)["blocks.up.weight"][0] == 1.5 * 2.0 ** (124 - 127)).all()
    assert locate(str(own_llama)).weights

    quantised(own_llama, tensors, quant_method="fp8", weight_block_size=[128])
    with pytest.raises(ps.ModelError, match="weight_block_size"):
        weights(own_llama)
    with pytest.raises(ps.ModelError, match=r"quantised.*drop backend=transformers"):
        ps.load(own_llama, backend="transformers")
    tensors[f"{name}_scale_inv"] = torch.tensor([3], dtype=torch.int8)
    quantised(own_llama, tensors, quant_method="fp8")
    with pytest.raises(ps.ModelError, match="I8"):
        weights(own_llama)


@pytest.mark.parametrize("active", [0, 5])
def test_a_token_needs_some_of_the_experts(active):
    config = {"model_type": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": active}
    with pytest.raises(ps.ModelError, match=f"num_experts_per_tok is {active}, of 4"):
        read_architecture(config)


def test_an_adapter_may_replace_the_router(tmp_path):
    import peft

    base = on_torch.write(tmp_path / "base", CASES["gpt-oss"])
    options = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["router"])
    adapted = peft.get_peft_model(on_torch.load(base), options)
    for name, parameter in adapted.named_parameters():
        if "modules_to_save" in name:
            parameter.data.fill_(0.25)
    adapted.save_pretrained(tmp_path / "adapter")
    assert (weights(tmp_path / "adapter")["blocks.router.weight"] == 0.25).all()


@pytest.mark.slow
def test_experts_can_do_all_that_a_dense_model_can(cli, tmp_path):
    model = on_torch.write(tmp_path / "model", CASES["gpt-oss"])
    fields = {"sampling__temperature": 0, "controls__forced_choice": True, "intervene__rank": 1}
    status, converted, log = cli("--mode=convert", *tiny.flags(model, tmp_path / "weights"))
    assert status == 0, log
    models = [model, converted.strip(), f"set:{model}", f"random:{model}"]
    assert cli(*tiny.flags(models, tmp_path / "run", **fields))[0] == 0
    plain, copy, as_set, twin = (row["snr"] for row in ps.open_workdir(tmp_path / "run").table())
    assert as_set < 1e-9 < plain == copy != twin
    for mode in ("intervene", "plan"):
        flags = tiny.flags(model, tmp_path / "run", intervene__scales=0, **fields)
        assert cli(f"--mode={mode}", *flags)[0] == 0
    (effects,) = (tmp_path / "run").rglob("effects.json")
    assert json.loads(effects.read_text())["conditions"][0]["change"]["snr_from_edit"][0] != 0


@pytest.mark.slow
def test_a_model_that_began_through_transformers_goes_on_there(cli, tmp_path):
    model = on_torch.write(tmp_path / "model", CASES["qwen3-moe"])
    assert cli(*tiny.flags(model, tmp_path / "run", backend="transformers"))[0] == 0
    status, _, log = cli(*tiny.flags(model, tmp_path / "run", task__problems=7))
    assert status == 0, log
    assert "6 of 7 problems are done" in log
    assert ps.open_workdir(tmp_path / "run").summary()["backend"] == "transformers"
