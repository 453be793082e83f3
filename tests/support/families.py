"""A shrunken config for each family and each of its switches, and prompts for them."""

import dataclasses

import numpy as np

from permsnr_jax.config.paper import paper_models
from permsnr_jax.models.families import read_architecture
from tests.support import tiny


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
_USUAL = tiny.CONFIGS["qwen2"] | {"pad_token_id": None, "num_key_value_heads": 2}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
_LONGROPE = {"type": "longrope", "short_factor": [1.1, 1.5, 2.0], "long_factor": [4.0] * 3}
_GROWING = {"original_max_position_embeddings": 32, "llama_4_scaling_beta": 0.3}
_GROWING |= {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 0.5}
_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 3, "intermediate_size": 21}
_GRANITE = _USUAL | {"model_type": "granite", "attention_multiplier": 0.2, "logits_scaling": 0.5}
_GRANITE |= {"embedding_multiplier": 12.0, "residual_multiplier": 0.6}
CASES = distinct_paper_configs() | {
    "pythia": _USUAL | {"model_type": "gpt_neox", "rotary_pct": 0.25, "num_attention_heads": 3},
    "neox-serial": _USUAL
    | {"model_type": "gpt_neox", "use_parallel_residual": False, "rotary_pct": 1.0},
    "olmo2": _USUAL | {"model_type": "olmo2"},
    "olmo3": _USUAL
    | {"model_type": "olmo3", "num_hidden_layers": 4, "sliding_window": 20}
    | {"rope_scaling": _YARN | {"attention_factor": 1.2, "beta_fast": 16}},
    "phi3": _USUAL | {"model_type": "phi3", "sliding_window": 20},
    "phi4-mini": _USUAL
    | {"model_type": "phi3", "partial_rotary_factor": 0.75, "rope_scaling": _LONGROPE}
    | {"original_max_position_embeddings": 256, "tie_word_embeddings": True},
    "gemma2": _USUAL
    | {"model_type": "gemma2", "head_dim": 16, "query_pre_attn_scalar": 12, "sliding_window": 20}
    | {"attn_logit_softcapping": 5.0, "final_logit_softcapping": 4.0},
    "smollm3": _USUAL | {"model_type": "smollm3", "no_rope_layer_interval": 2},
    "qwen3-moe": tiny.CONFIGS["qwen3"]
    | {"model_type": "qwen3_moe", "moe_intermediate_size": 24, "num_experts": 6}
    | {"num_experts_per_tok": 2},
    "qwen3-moe-normalised": tiny.CONFIGS["qwen3"]
    | {"model_type": "qwen3_moe", "moe_intermediate_size": 24, "num_experts": 6}
    | {"num_experts_per_tok": 2, "norm_topk_prob": True},
    "granite": _GRANITE,
    "granite-moe": _GRANITE | _EXPERTS | {"model_type": "granitemoe"},
    "gpt-oss": _USUAL
    | _EXPERTS
    | {"model_type": "gpt_oss", "head_dim": 16, "sliding_window": 20, "swiglu_limit": 2.0}
    | {"rope_scaling": _YARN | {"truncate": False}},
    "ministral-3": {
        "model_type": "mistral3",
        "text_config": _USUAL
        | {"model_type": "ministral3", "head_dim": 8, "max_position_embeddings": 128}
        | {"rope_parameters": _YARN | _GROWING},
        "vision_config": VISION | {"model_type": "pixtral", "head_dim": 8, "patch_size": 4},
    },
    "qwen2-yarn": _USUAL | {"rope_scaling": _YARN},
    "qwen3": tiny.CONFIGS["qwen3"],
    "gpt2": tiny.CONFIGS["gpt2"],
    "mistral-window": tiny.CONFIGS["mistral"],
    "qwen2-window": tiny.CONFIGS["qwen2"]
    | {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    "llama-biases": tiny.CONFIGS["llama"] | {"attention_bias": True, "mlp_bias": True},
    "mistral-small-3": {
        "model_type": "mistral3",
        "text_config": tiny.CONFIGS["mistral"] | {"head_dim": 8, "sliding_window": None},
        "vision_config": VISION | {"model_type": "pixtral", "head_dim": 8, "patch_size": 4},
        "tie_word_embeddings": False,
    },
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
    _STEM[:shared] + _rng.integers(3, 380, rest).tolist()
    for shared, rest in [(30, 70), (90, 9), (55, 3), (12, 1)]
]


ONE_A_FAMILY = {
    read_architecture(config).family: name for name, config in reversed(CASES.items())
}.values()
