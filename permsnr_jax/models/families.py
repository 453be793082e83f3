"""One entry for each family: how its config is read, and what its tensors are called."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from permsnr_jax.errors import ModelError, one_line
from permsnr_jax.models.architecture import Architecture
from permsnr_jax.models.config_keys import (
    activation,
    refuse_unsupported,
    rotary,
    rotary_decoder,
    unimplemented,
    windows,
)

_LLAMA_NAMES = {
    "embedding": "embed_tokens",
    "head": "lm_head",
    "final_norm": "norm",
    "attention_norm": "layers.{}.input_layernorm",
    "query": "layers.{}.self_attn.q_proj",
    "key": "layers.{}.self_attn.k_proj",
    "value": "layers.{}.self_attn.v_proj",
    "query_norm": "layers.{}.self_attn.q_norm",
    "key_norm": "layers.{}.self_attn.k_norm",
    "output": "layers.{}.self_attn.o_proj",
    "mlp_norm": "layers.{}.post_attention_layernorm",
    "gate": "layers.{}.mlp.gate_proj",
    "up": "layers.{}.mlp.up_proj",
    "down": "layers.{}.mlp.down_proj",
}
_GEMMA_NAMES = _LLAMA_NAMES | {
    "attention_output_norm": "layers.{}.post_attention_layernorm",
    "mlp_norm": "layers.{}.pre_feedforward_layernorm",
    "mlp_output_norm": "layers.{}.post_feedforward_layernorm",
}
_GPT2_NAMES = {
    "embedding": "wte",
    "positions": "wpe",
    "head": "lm_head",
    "final_norm": "ln_f",
    "attention_norm": "h.{}.ln_1",
    "query": "h.{}.attn.c_attn",
    "key": "h.{}.attn.c_attn",
    "value": "h.{}.attn.c_attn",
    "output": "h.{}.attn.c_proj",
    "mlp_norm": "h.{}.ln_2",
    "up": "h.{}.mlp.c_fc",
    "down": "h.{}.mlp.c_proj",
}


@dataclass(frozen=True)
class Family:
    read: Callable[[Any], Architecture]  # from transformers' config object
    names: Mapping[str, str] = field(default_factory=_LLAMA_NAMES.copy)  # by the decoder's names
    transposed: bool = False  # the layers' matrices are stored as [inputs, outputs]
    fused: tuple[str, ...] = ()  # three modules that are stored side by side


def _attention_biases(config: Any) -> dict[str, bool]:
    return {"qkv_bias": config.attention_bias, "output_bias": config.attention_bias}


def _llama(config: Any) -> Architecture:
    if window := getattr(config, "sliding_window", None):
        raise unimplemented("sliding_window", window)
    return rotary_decoder(config, mlp_bias=config.mlp_bias, **_attention_biases(config))


def _gemma3_text(config: Any) -> Architecture:
    kinds = ["sliding_attention" if window else "full_attention" for window in windows(config)]
    return rotary_decoder(
        config,
        activation=activation(config.hidden_activation),
        rotaries=tuple(rotary(config.rope_parameters[kind]) for kind in kinds),
        attention_scale=config.query_pre_attn_scalar**-0.5,
        gain_offset=1.0,
        output_norms=True,
        qk_norm=True,
        embedding_scale=config.hidden_size**0.5,
        **_attention_biases(config),
    )


def _gpt2(config: Any) -> Architecture:
    head_width = config.n_embd // config.n_head
    return Architecture(
        family="gpt2",
        layers=config.n_layer,
        width=config.n_embd,
        heads=config.n_head,
        kv_heads=config.n_head,
        head_width=head_width,
        hidden_width=config.n_inner or 4 * config.n_embd,
        vocabulary=config.vocab_size,
        context=config.n_positions,
        norm_epsilon=config.layer_norm_epsilon,
        activation=activation(config.activation_function),
        attention_scale=head_width**-0.5 if config.scale_attn_weights else 1.0,
        tied=bool(config.tie_word_embeddings),
        windows=(0,) * config.n_layer,
        rotaries=(),
        gated=False,
        centred_norm=True,
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
    )


FAMILIES = {
    "llama": Family(_llama),
    "qwen2": Family(lambda c: rotary_decoder(c, qkv_bias=True)),  # no key of its config says so
    "qwen3": Family(lambda c: rotary_decoder(c, qk_norm=True, **_attention_biases(c))),
    "mistral": Family(lambda c: rotary_decoder(c, windows=windows(c, by_layer=False))),
    "gemma3_text": Family(_gemma3_text, _GEMMA_NAMES),
    "gemma3": Family(
        lambda c: replace(_gemma3_text(c.text_config), tied=bool(c.tie_word_embeddings))
    ),
    "gpt2": Family(_gpt2, _GPT2_NAMES, transposed=True, fused=("query", "key", "value")),
}


def read_architecture(raw: Mapping[str, Any]) -> Architecture:
    """The architecture that a config.json describes. What we do not implement is refused."""
    if raw.get("model_type") not in list(FAMILIES):
        raise ModelError(
            f"the architecture {raw.get('model_type')!r} is not supported; "
            f"use a model of type {', '.join(FAMILIES)}"
        )
    refuse_unsupported(raw)
    # Imported late: it takes seconds, and a finished run never needs it.
    from transformers import AutoConfig

    try:
        config = AutoConfig.for_model(**copy.deepcopy(dict(raw)))
    except Exception as error:  # its validators raise several unrelated types
        raise ModelError(f"config.json is invalid ({one_line(error)}); correct it") from error
    return FAMILIES[raw["model_type"]].read(config)
