"""Each platform's tiling and attention, run on CPU devices, against transformers."""

import dataclasses
import itertools

import jax.numpy as jnp
import numpy as np
import pytest

from permsnr_jax.backend import Generation, Request, Steering, workload
from permsnr_jax.config.fields import BatchOptions, Sampling
from permsnr_jax.engine import fused, platforms
from permsnr_jax.engine.hardware import Hardware
from permsnr_jax.engine.runner import Runner
from permsnr_jax.engine.verify import plain_model as plain
from permsnr_jax.engine.verify.plain_layer import FLOAT32_BITS
from permsnr_jax.models.decoder import Edit
from permsnr_jax.models.sources import locate
from tests.support import on_torch, tiny
from tests.support.on_torch import torch

STEPS, WINDOW = 30, 150
# Split in two, three heads of 64 leave one half of a TPU's last bundle empty.
MODELS = {
    64: ("qwen2", {"num_attention_heads": 12, "num_key_value_heads": 6}),
    128: ("mistral", {"num_attention_heads": 4, "num_key_value_heads": 2}),
    256: ("gemma3_text", {"num_attention_heads": 4, "query_pre_attn_scalar": 256}),
}
PLATFORMS = {name: getattr(platforms, name) for name in ("CPU", "GPU", "TPU")}
# The call that goes to cuDNN. On a card that has it, "GPU" uses cuDNN itself.
PLATFORMS["fused GPU"] = dataclasses.replace(platforms.GPU, fused=fused.XLA)

_rng = np.random.default_rng(0)
_PREFIX, _STEM = _rng.integers(3, 380, 140), _rng.integers(3, 380, 60)
_CHOICES = (np.array([5, 6, 7]), np.array([5, 9]))
REQUESTS = [
    Request(
        np.concatenate([_PREFIX, _STEM[:shared], _rng.integers(3, 380, length - shared)]),
        spans=((100, 170),),
        continuations=_CHOICES,
        logit_steps=STEPS,
    )
    for shared, length in zip(_rng.integers(0, 60, 10), _rng.integers(105, 120, 10), strict=True)
]


@pytest.fixture(scope="module")
def model(request, tmp_path_factory):
    """A checkpoint, an edit of its first layer, and transformers with that edit."""
    family, heads = MODELS[request.param]
    window = {"sliding_window": WINDOW, "num_hidden_layers": 2}
    if family == "qwen2":
        window |= {"use_sliding_window": True, "max_window_layers": 1}
    folder = tiny.write(
        tmp_path_factory.mktemp(family), family, head_dim=request.param, **heads, **window
    )
    basis, centre = np.zeros((2, 2, 48), np.float32), np.zeros((2, 2), np.float32)
    basis[0], centre[0] = np.linalg.qr(np.random.default_rng(1).normal(size=(48, 2)))[0].T, 0.5

    def expected(dtype):
        loaded = on_torch.load(folder)
        for parameter in loaded.parameters():
            parameter.data = parameter.data.to(getattr(torch, dtype)).float()
        directions = torch.tensor(basis[0])
        forward = loaded.model.layers[0].forward

        def edited(*arguments, **options):
            x = forward(*arguments, **options)
            return (x - (x.float() @ directions.T - 0.5) @ directions).to(x.dtype)

        # Not a hook: transformers 5.0 records a layer's output before its hooks run.
        loaded.model.layers[0].forward = edited
        return loaded

    return folder, Edit(basis, centre, -basis.swapaxes(1, 2)), expected


def place(model, platform, dtype, parts=2):
    hardware = dataclasses.replace(Hardware.at_hand(), platform=platform)
    arch, read = locate(str(model[0])).open_weights()
    work, batch = workload(REQUESTS, STEPS), BatchOptions(3, 3)
    parts = min(parts, len(hardware.devices))
    placed = Runner.place(arch, read, jnp.dtype(dtype), work, parts, batch, hardware)
    return placed.with_edit(model[1])


def case(*values):
    """The first tier has each head width and each platform once."""
    marks = [pytest.mark.lowest] if values == (64, "GPU", "bfloat16") else []
    marks += [pytest.mark.parity] if "GPU" in values[1] else []
    is_first = values in [
        (64, "TPU", "float32"),
        (128, "GPU", "bfloat16"),
        (256, "CPU", "bfloat16"),
        (64, "fused GPU", "float32"),
    ]
    return (pytest.param if is_first else tiny.slow)(*values, marks=marks)


@pytest.mark.parametrize(
    ("model", "name", "dtype"),
    [case(*values) for values in itertools.product(MODELS, PLATFORMS, ("float32", "bfloat16"))],
    indirect=["model"],
)
def test_a_platform_matches_transformers(model, name, dtype, pauses):
    platform = PLATFORMS[name]
    platform = dataclasses.replace(platform, tokens=min(platform.tokens, 384))  # two tiles
    if name == "TPU":  # so that this small a pool takes several turns, and the keys several blocks
        platform = dataclasses.replace(platform, page_run=3, keys=256)
    runner, expected = place(model, platform, dtype), model[2](dtype)
    identities = np.array([(0, index, 0) for index in range(len(REQUESTS))], np.uint32)
    generation = Generation(Sampling(1.0, max_new_tokens=STEPS), (), identities)
    shapes = dataclasses.replace(
        runner.shapes_for(REQUESTS, generation), logit_group=1, overbooks=True
    )
    outcomes = list(runner.run(REQUESTS, generation, shapes.with_pool(3, shapes.prompt_pages)))
    assert pauses
    assert sorted(outcome.index for outcome in outcomes) == list(range(len(REQUESTS)))

    def measured(model):
        for outcome in outcomes:
            prompt = REQUESTS[outcome.index].tokens
            states = on_torch.states(model, prompt)
            yield (
                [states.mean(1), states[:, 100:170].mean(1)],
                [on_torch.log_likelihood(model, prompt, choice) for choice in _CHOICES],
                on_torch.logits(model, prompt, outcome.tokens),
            )

    def errors(results):
        pooled, scores, logits = map(np.array, zip(*results, strict=True))
        assert logits.shape == (len(REQUESTS), STEPS, tiny.VOCABULARY)
        distances = (np.abs(found - exact[i]).max() for i, found in ((1, scores), (2, logits)))
        return np.array([tiny.relative_error(pooled, exact[0]), *distances])

    exact = [np.array(quantity) for quantity in zip(*measured(expected), strict=True)]
    # In bfloat16, the bound is what rounding does to transformers itself.
    allowed = (
        [1e-5, 2e-4, 2e-4] if dtype == "float32" else 1.5 * errors(measured(expected.bfloat16()))
    )
    np.testing.assert_array_less(errors((o.pooled, o.scores, o.logits) for o in outcomes), allowed)


@pytest.mark.parametrize("model", MODELS, indirect=True)
def test_the_checks_own_reference_matches_transformers(model):
    prompt, more, expected = REQUESTS[0].tokens, [7, 8, 9], model[2]("float32")
    sequence = plain.PlainRun(REQUESTS[0], more[:-1], FLOAT32_BITS)
    steering = Steering(*(x.get_value() for x in (model[1].basis, model[1].centre, model[1].push)))
    arch, read = locate(str(model[0])).open_weights()
    plain.compute(plain.Weights(arch, read, np.dtype("float32"), steering), [sequence])
    states = on_torch.states(expected, prompt)
    assert tiny.relative_error(sequence.pooled, [states.mean(1), states[:, 100:170].mean(1)]) < 1e-5
    for found, choice in zip(sequence.choice_logits, _CHOICES, strict=True):
        np.testing.assert_allclose(found, on_torch.logits(expected, prompt, choice), atol=2e-4)
    np.testing.assert_allclose(sequence.logits, on_torch.logits(expected, prompt, more), atol=2e-4)
