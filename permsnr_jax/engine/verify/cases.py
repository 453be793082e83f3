"""What --mode=check runs where no checkpoint is needed: random weights and random prompts."""

import itertools
import zlib
from typing import Any

import numpy as np

from permsnr_jax.config.paper import paper_models
from permsnr_jax.models.architecture import Architecture
from permsnr_jax.models.families import read_architecture
from permsnr_jax.models.placement import Reader

ORDERINGS = 3
AS_SETS = ("gemma3_text", "gpt2")  # with a window, and with learned positions

_LONG_PREFIX = (
    "llama",
    "gemma2",
    "phi3",
    "granite",
)  # of over a page, which is read in another way
_VOCABULARY = 16384
_FROM_THE_PAPER = (
    "Qwen/Qwen2.5-7B-Instruct",
    "meta-llama/Llama-3.2-1B-Instruct",
    "mistralai/Mistral-7B-Instruct-v0.3",
    "google/gemma-3-1b-it",
)
_OTHERS = {  # heads, key-value heads and their width
    "qwen3": (16, 8, 128),
    "gpt_neox": (4, 4, 64),
    "olmo3": (4, 4, 128),
    "phi3": (4, 4, 96),
    "gemma2": (8, 4, 256),
    "smollm3": (16, 4, 128),
    "ministral3": (8, 2, 128),
    "granite": (8, 2, 64),
    "granitemoe": (8, 2, 64),
    "qwen3_moe": (16, 2, 128),
    "gpt_oss": (16, 2, 64),
}
_BINDING: dict[str, dict[str, Any]] = {
    "gpt_neox": {"hidden_size": 256},
    "gemma2": {"attn_logit_softcapping": 5.0, "final_logit_softcapping": 5.0},
    "smollm3": {"no_rope_layer_interval": 2},
    "granite": {"attention_multiplier": 0.125, "residual_multiplier": 0.5, "logits_scaling": 2.0},
    "granitemoe": {"attention_multiplier": 0.125, "intermediate_size": 128},
    "qwen3_moe": {"num_experts": 32, "moe_intermediate_size": 64, "norm_topk_prob": True},
    "gpt_oss": {"num_local_experts": 16, "intermediate_size": 128, "swiglu_limit": 3.0},
}
_GPT2 = {"model_type": "gpt2", "n_layer": 2, "vocab_size": _VOCABULARY - 47}


def architectures() -> list[Architecture]:
    """Each family in two narrow layers, with its real head width. Windows and caps take effect."""

    def narrowed(config: dict[str, Any]) -> dict[str, Any]:
        heads = config["num_attention_heads"]
        head_width = config.get("head_dim") or config["hidden_size"] // heads
        small = {"head_dim": head_width, "hidden_size": 16 * heads, "intermediate_size": 512}
        small |= {"num_hidden_layers": 2, "vocab_size": _VOCABULARY}
        if "sliding_window_pattern" in config:
            small |= {"hidden_size": 256, "sliding_window_pattern": 2, "sliding_window": 140}
        return config | small | _BINDING.get(config["model_type"], {})

    configs = [paper_models()[name]["config"] for name in _FROM_THE_PAPER]
    keys = ("model_type", "num_attention_heads", "num_key_value_heads", "head_dim")
    configs += [
        dict(zip(keys, (name, *head_sizes), strict=True)) for name, head_sizes in _OTHERS.items()
    ]
    no_special_tokens = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    return [read_architecture(c | no_special_tokens) for c in [*map(narrowed, configs), _GPT2]]


def lively_reader(arch: Architecture) -> Reader:
    """Unlike a fresh model's, these weights attend sharply, so that one wrong key shows."""

    def read(name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)
        if name.endswith("norm.weight"):
            return (1.5 - arch.gain_offset + 0.2 * values).astype(dtype)
        return (values * (0.2 if name.endswith("bias") else shape[-1] ** -0.5)).astype(dtype)

    return read


def as_set(prompt: np.ndarray) -> tuple[int, ...]:
    """Cuts the end of one of `prompts` into unequal items, for set attention."""
    return tuple(len(prompt) - back for back in (190, 180, 110, 65, 8))


def prompts(problems: int, arch: Architecture) -> list[np.ndarray]:
    """A common prefix, and then rules in several orders that nearly fill a page."""
    rng = np.random.default_rng(0)

    def words(*shape: int) -> np.ndarray:
        return rng.integers(_VOCABULARY // 2, size=shape)

    prefix = words(150 if arch.family in _LONG_PREFIX else 90)
    orders = list(itertools.permutations(range(4)))[1::5][:ORDERINGS]
    return [
        np.concatenate([prefix, *rules[list(order)], question])
        for rules, question in ((words(4, 25), words(8 + p % 7)) for p in range(problems))
        for order in orders
    ]
