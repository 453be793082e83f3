"""Shrunken random checkpoints, written by transformers, against transformers."""

import copy
import dataclasses
import json

import numpy as np
import pytest
import reference
import tiny
import transformers
from reference import torch

import permsnr_jax as ps
from permsnr_jax.config.paper import paper_models
from permsnr_jax.models import checkpoint, decoder
from permsnr_jax.models.architecture import Rotary
from permsnr_jax.models.chat import Chat
from permsnr_jax.models.families import read_architecture
from permsnr_jax.models.sampling import resolve_sampling
from permsnr_jax.models.sources import locate


def shrunken(config):
    """Keeps the head counts and every switch; the window becomes shorter than the prompts."""
    small = config | {"vocab_size": tiny.VOCABULARY, "intermediate_size": 40}
    small |= {"hidden_size": 16 * config["num_attention_heads"], "num_hidden_layers": 2}
    small |= {"bos_token_id": tiny.BOS, "eos_token_id": tiny.EOS}
    if "head_dim" in config:
        small["head_dim"] = 24 if config["model_type"] == "gemma3_text" else 16
    if config.get("sliding_window"):  # for Qwen2 it must stay dead
        small |= {"sliding_window": 20, "max_window_layers": 1}
    if config["model_type"] == "gemma3_text":
        small["num_hidden_layers"] = 7
    return small


def distinct_paper_configs():
    found = {}
    for name, model in paper_models().items():
        config = shrunken(model["config"])
        key = dataclasses.replace(read_architecture(config), context=0)
        found.setdefault(key, (name.partition("/")[2], config))
    return dict(found.values())


VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
CASES = distinct_paper_configs() | {
    "qwen3": tiny.CONFIGS["qwen3"],
    "gpt2": tiny.CONFIGS["gpt2"],
    "mistral-window": tiny.CONFIGS["mistral"],
    "qwen2-window": tiny.CONFIGS["qwen2"]
    | {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    "llama-biases": tiny.CONFIGS["llama"] | {"attention_bias": True, "mlp_bias": True},
    "gemma3-multimodal": {
        "model_type": "gemma3",
        "text_config": tiny.CONFIGS["gemma3_text"]
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        "vision_config": VISION | {"image_size": 8, "patch_size": 4},
        "mm_tokens_per_image": 4,
    },
}
_rng = np.random.default_rng(0)
_STEM = _rng.integers(3, 380, 90).tolist()
PROMPTS = [
    _STEM[:shared] + _rng.integers(3, 380, own).tolist()
    for shared, own in [(30, 70), (90, 9), (55, 3), (12, 1)]
]


def write(folder, config, **save_options):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**copy.deepcopy(config))
    )
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1:
                parameter.normal_(0 if name.endswith("bias") else 1, 0.3)
            else:
                parameter.normal_(0, 1.5 * model.config.get_text_config().hidden_size ** -0.5)
    model.save_pretrained(folder, **save_options)
    tiny.write_tokenizer(folder)
    return folder


def pooling_error(folder):
    return tiny.relative_error(
        ps.load(folder).pool(PROMPTS), reference.pooled(reference.load(folder), PROMPTS)
    )


@pytest.mark.parametrize("name", CASES)
def test_matches_transformers(name, tmp_path):
    folder = write(tmp_path, CASES[name], max_shard_size="60KB")
    assert (folder / "model.safetensors.index.json").exists()
    saved = json.loads((folder / "config.json").read_text())
    assert "rope_theta" not in saved
    assert read_architecture(saved) == read_architecture(CASES[name]), "the two spellings differ"
    if list(CASES).index(name) % 2:
        (folder / "config.json").write_text(json.dumps(CASES[name] | {"torch_dtype": "float32"}))

    expected, model = reference.load(folder), ps.load(folder)
    assert tiny.relative_error(model.pool(PROMPTS), reference.pooled(expected, PROMPTS)) < 1e-4
    # The penalty keeps a random model from repeating one token, which any decoder would match.
    replies = model.generate(PROMPTS, 24, temperature=0.0, repetition_penalty=1.5)
    stops = Chat(locate(str(folder))).stop_tokens
    for reply, prompt in zip(replies, PROMPTS, strict=True):
        assert reply.tokens == reference.greedy(expected, prompt, 24, stops, repetition_penalty=1.5)
    assert len({token for reply in replies for token in reply.tokens}) > 8


def test_a_stored_head_wins_over_a_config_that_says_tied(tmp_path):
    folder = write(tmp_path, tiny.CONFIGS["qwen2"] | {"tie_word_embeddings": False})
    expected = reference.greedy(reference.load(folder), PROMPTS[0], 8, (tiny.EOS, tiny.END_OF_TURN))
    tiny.edit_json(folder / "config.json", tie_word_embeddings=True)
    assert ps.load(folder).generate(PROMPTS[:1], 8, temperature=0.0)[0].tokens == expected


def test_gemma_scale_is_rounded_to_the_weights_dtype(tmp_path):
    folder = write(tmp_path, tiny.CONFIGS["gemma3_text"])
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    embedding = model.get_input_embeddings()
    expected = embedding.weight[7].float() * embedding.embed_scale.to(torch.bfloat16).float()
    found = ps.load(folder, dtype="bfloat16").pool([[7]])[0, 0]
    np.testing.assert_allclose(found, expected.detach().numpy(), rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "omission"),
    [
        ("Llama-3.2-1B-Instruct", "rotary scaling"),
        ("Qwen2.5-1.5B-Instruct", "biases"),
        ("gemma-3-1b-it", "window"),
        ("Qwen2.5-1.5B-Instruct", "final norm"),
    ],
)
def test_the_comparison_notices_an_omission(name, omission, tmp_path, monkeypatch):
    folder = write(tmp_path, CASES[name])
    open_weights = checkpoint.Checkpoint.open_weights

    def faulty(self):
        arch, read = open_weights(self)
        changes = {
            "rotary scaling": {"rotaries": tuple(Rotary(r.base) for r in arch.rotaries)},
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
    from permsnr_jax.config.fields import Sampling

    tiny.edit_json(own_llama / "generation_config.json", eos_token_id=1, **shipped)
    expected, _ = reference.load(own_llama)._prepare_generation_config(None)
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
