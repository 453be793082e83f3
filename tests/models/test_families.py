"""Shrunken random checkpoints, written by transformers, against transformers."""

import dataclasses
import json

import numpy as np
import pytest
import transformers

import permsnr_jax as ps
from permsnr_jax.backend import Generation, Request, workload
from permsnr_jax.config.fields import Sampling
from permsnr_jax.engine import platforms
from permsnr_jax.engine.hardware import Hardware
from permsnr_jax.engine.runner import Runner
from permsnr_jax.engine.verify.plain_layer import FLOAT32_BITS
from permsnr_jax.engine.verify.plain_model import PlainRun, Weights, compute
from permsnr_jax.models import checkpoint, decoder
from permsnr_jax.models.architecture import Rotary
from permsnr_jax.models.chat import Chat
from permsnr_jax.models.families import read_architecture
from permsnr_jax.models.sampling import resolve_sampling
from permsnr_jax.models.sources import locate
from tests.support import on_torch, tiny
from tests.support.families import CASES, ONE_A_FAMILY, PROMPTS
from tests.support.on_torch import torch, write


def pooling_error(folder):
    return tiny.relative_error(
        ps.load(folder, "float32", backend="jax").pool(PROMPTS),
        on_torch.pooled(on_torch.load(folder), PROMPTS),
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_pooling_alone_matches_transformers(name, tmp_path):
    assert pooling_error(write(tmp_path, CASES[name])) < 1e-4


@pytest.mark.parity
@pytest.mark.parametrize("name", [n if n in ONE_A_FAMILY else tiny.slow(n) for n in CASES])
def test_matches_transformers(name, tmp_path, monkeypatch):
    """The states come from the pass that sampling makes, so that it is compiled once."""
    folder = write(tmp_path, CASES[name], max_shard_size="60KB")
    assert (folder / "model.safetensors.index.json").exists()
    saved = json.loads((folder / "config.json").read_text())
    assert "rope_theta" not in saved
    assert read_architecture(saved) == read_architecture(CASES[name]), "the two spellings differ"
    if list(CASES).index(name) % 2:
        (folder / "config.json").write_text(json.dumps(CASES[name] | {"torch_dtype": "float32"}))

    expected, model = on_torch.load(folder), ps.load(folder, "float32", backend="jax")
    pooled, run = {}, Runner.run

    def recording(*arguments):
        for outcome in run(*arguments):
            pooled[outcome.index] = outcome.pooled[0]
            yield outcome

    monkeypatch.setattr(Runner, "run", recording)
    # The penalty keeps a random model from repeating one token, which any decoder would match.
    replies = model.generate(PROMPTS, max_new_tokens=24, temperature=0.0, repetition_penalty=1.5)
    states = [pooled[index] for index in range(len(PROMPTS))]
    assert tiny.relative_error(states, on_torch.pooled(expected, PROMPTS)) < 1e-4
    stops = Chat(locate(str(folder))).stop_tokens
    for reply, prompt in zip(replies, PROMPTS, strict=True):
        assert reply.tokens == on_torch.greedy(expected, prompt, 24, stops, repetition_penalty=1.5)
    assert len({token for reply in replies for token in reply.tokens}) > 8


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pythia", "olmo3", "gemma2"])
@pytest.mark.parametrize("platform", [platforms.TPU, platforms.GPU], ids=["tpu", "gpu"])
def test_a_split_model_gives_transformers_logits(name, platform, tmp_path, monkeypatch):
    """Four parts pad the query heads and copy the key heads. Greedy tokens would hide a cap."""
    monkeypatch.setattr("permsnr_jax.models.weights.ELEMENTS_PER_READ", 500)
    folder, requests = write(tmp_path, CASES[name]), [Request(np.array(PROMPTS[0]), logit_steps=4)]
    hardware = dataclasses.replace(
        Hardware.at_hand(), platform=dataclasses.replace(platform, tokens=512)
    )
    arch, read = locate(str(folder)).open_weights()
    runner = Runner.place(arch, read, np.dtype("float32"), workload(requests, 4), 4, None, hardware)
    generation = Generation(Sampling(max_new_tokens=4), (), np.zeros((1, 3), np.uint32))
    shapes = dataclasses.replace(runner.shapes_for(requests, generation), logit_group=1)
    (found,) = runner.run(requests, generation, shapes)
    plain = PlainRun(requests[0], found.tokens[:-1], FLOAT32_BITS)
    compute(Weights(arch, read, runner.dtype), [plain])
    expected = on_torch.logits(on_torch.load(folder), PROMPTS[0], found.tokens)
    for logits in (found.logits, plain.logits):
        np.testing.assert_allclose(logits, expected, atol=2e-4)


def test_phi3_may_name_the_code_that_is_built_in_and_stops_where_its_rotation_changes():
    named = {"auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}}
    assert read_architecture(CASES["phi4-mini"] | named).context == 256


def test_a_stored_head_wins_over_a_config_that_says_tied(tmp_path):
    folder = write(tmp_path, tiny.CONFIGS["qwen2"] | {"tie_word_embeddings": False})
    expected = on_torch.greedy(on_torch.load(folder), PROMPTS[0], 8, (tiny.EOS, tiny.END_OF_TURN))
    tiny.edit_json(folder / "config.json", tie_word_embeddings=True)
    assert (
        ps.load(folder).generate(PROMPTS[:1], max_new_tokens=8, temperature=0.0)[0].tokens
        == expected
    )


def test_gemma_scale_is_rounded_to_the_weights_dtype(tmp_path):
    folder = write(tmp_path, tiny.CONFIGS["gemma3_text"])
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    embedding = model.get_input_embeddings()
    expected = embedding.weight[7].float() * embedding.embed_scale.to(torch.bfloat16).float()
    found = ps.load(folder, dtype="bfloat16").pool([[7]])[0, 0]
    np.testing.assert_allclose(found, expected.detach().numpy(), rtol=1e-6)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("name", "omission"),
    [
        ("Llama-3.2-1B-Instruct", "rotary scaling"),
        ("Qwen2.5-1.5B-Instruct", "biases"),
        ("gemma-3-1b-it", "window"),
        ("Qwen2.5-1.5B-Instruct", "final norm"),
        ("pythia", "parallel"),
        ("pythia", "partial rotation"),
        ("olmo2", "norms of queries and keys"),
        ("olmo3", "rotary gain"),
        ("phi4-mini", "rotary scaling"),
        ("gemma2", "cap"),
        ("smollm3", "rotary scaling"),
        ("qwen2-yarn", "rotary speeds"),
        ("ministral-3", "growth"),
        ("gpt-oss", "clamp"),
        ("qwen3-moe", "softmax"),
    ],
)
def test_the_comparison_notices_an_omission(name, omission, tmp_path, monkeypatch):
    folder = write(tmp_path, CASES[name])
    open_weights = checkpoint.Checkpoint.open_weights

    def faulty(self, seed):
        arch, read = open_weights(self)
        changes = {
            "rotary scaling": {"rotaries": tuple(Rotary(r.base) for r in arch.rotaries)},
            "rotary gain": {"rotaries": tuple(Rotary(r.base, r.speeds) for r in arch.rotaries)},
            "rotary speeds": {
                "rotaries": tuple(Rotary(r.base, gain=r.gain) for r in arch.rotaries)
            },
            "parallel": {"parallel": False},
            "partial rotation": {"unrotated": 0},
            "norms of queries and keys": {"qk_norm": False, "qk_norm_spans_heads": False},
            "cap": {"score_cap": 0.0},
            "growth": {"query_growth": None},
            "clamp": {"clamped_gate": (1.702, 7.0)},
            "softmax": {"shares_sum_to_one": True},
            "biases": {"qkv_bias": False},
            "window": {"windows": (0,) * arch.layers},
            "final norm": {"context": arch.context - 1},  # only so that it compiles afresh
        }
        return dataclasses.replace(arch, **changes[omission]), read

    monkeypatch.setattr(checkpoint.Checkpoint, "open_weights", faulty)
    if omission == "final norm":
        monkeypatch.setattr(
            decoder.Decoder,
            "final_norm",
            property(lambda _: lambda x: x, lambda *_: None),
            raising=False,
        )
    assert pooling_error(folder) > 1e-3


@pytest.mark.parametrize(
    "shipped",
    [
        {
            "do_sample": True,
            "temperature": 0.7,
            "top_p": 0.8,
            "top_k": 20,
            "repetition_penalty": 1.1,
        },
        {"do_sample": True, "temperature": 0.6, "top_p": 0.9},
        {"do_sample": True, "top_k": 64, "top_p": 0.95},
        {"do_sample": False, "repetition_penalty": 1.05},
        {},
    ],
)
def test_checkpoint_preset_resolves_as_transformers_does(shipped, own_llama):
    tiny.edit_json(own_llama / "generation_config.json", eos_token_id=1, **shipped)
    expected, _ = on_torch.load(own_llama)._prepare_generation_config(None)
    found = resolve_sampling(
        Sampling(preset="checkpoint"), locate(str(own_llama)).generation_config
    )
    assert found.repetition_penalty == expected.repetition_penalty
    if expected.do_sample:
        assert (found.temperature, found.top_k, found.top_p) == (
            expected.temperature,
            expected.top_k,
            expected.top_p,
        )
    else:
        assert found.temperature == 0
