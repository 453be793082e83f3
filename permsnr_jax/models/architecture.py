"""What distinguishes one decoder from another, read from a Hugging Face config."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from permsnr_jax.errors import ModelError, one_line

FAMILIES = ("llama", "qwen2", "qwen3", "mistral", "gemma3_text", "gemma3", "gpt2")

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
# Settings that change the computation and that the decoder lacks, with their harmless values.
_UNIMPLEMENTED: dict[str, tuple[object, ...]] = {
    "add_cross_attention": (False,),
    "attention_chunk_size": (),
    "attention_multiplier": (),
    "attn_logit_softcapping": (),
    "clip_qkv": (),
    "dual_chunk_attention_config": (),
    "embedding_multiplier": (1,),
    "final_logit_softcapping": (),
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "logit_scale": (1,),
    "no_rope_layers": (),
    "num_experts": (),
    "num_local_experts": (),
    "partial_rotary_factor": (1,),
    "per_layer_config": ({},),
    "pruned_heads": ({},),
    "residual_multiplier": (1,),
    "rope_interleaved": (False,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "use_bidirectional_attention": (False,),
    "use_mrope": (False,),
}
_ROTARY_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


@dataclass(frozen=True)
class Rotary:
    base: float
    scaling: str = "default"
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 1.0
    original_max_position_embeddings: int = 0

    def frequencies(self, head_width: int) -> np.ndarray:
        plain = self.base ** -(np.arange(0, head_width, 2) / head_width)
        unscaled = np.zeros_like(plain)
        if self.scaling == "llama3":  # short waves keep their frequency, long ones are slowed
            turns = self.original_max_position_embeddings * plain / (2 * math.pi)
            unscaled = np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [0, 1])
        return (plain * (unscaled + (1 - unscaled) / self.factor)).astype(np.float32)


@dataclass(frozen=True)
class Architecture:
    family: str
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_width: int
    hidden_width: int
    vocabulary: int
    context: int
    norm_epsilon: float
    activation: str
    attention_scale: float
    tied: bool
    windows: tuple[int, ...]  # per layer: how many positions a token sees; 0 is all
    rotaries: tuple[Rotary, ...]  # per layer; empty where positions are learned
    gated: bool = True
    centred_norm: bool = False  # LayerNorm with a bias, not RMSNorm
    gain_offset: float = 0.0  # a norm multiplies by gain_offset + gain
    output_norms: bool = False  # norms after attention and the MLP as well as before
    qk_norm: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    embedding_scale: float = 1.0


def read_architecture(raw: Mapping[str, Any]) -> Architecture:
    """The architecture that a config.json describes. What we do not implement is refused."""
    _refuse_unsupported(raw)
    # Imported late: it takes seconds, and a finished run never needs it.
    from transformers import AutoConfig

    try:
        config = AutoConfig.for_model(**copy.deepcopy(dict(raw)))
    except Exception as error:  # its validators raise several unrelated types
        raise ModelError(f"config.json is invalid ({one_line(error)}); correct it") from error
    if config.model_type == "gpt2":
        return _gpt2(config)
    if config.model_type == "gemma3":
        return replace(_gemma3(config.text_config), tied=bool(config.tie_word_embeddings))
    if config.model_type == "gemma3_text":
        return _gemma3(config)
    return _llama_like(config)


def _refuse_unsupported(raw: Mapping[str, Any]) -> None:
    if raw.get("model_type") not in FAMILIES:
        raise ModelError(
            f"the architecture {raw.get('model_type')!r} is not supported; "
            f"use a model of type {', '.join(FAMILIES)}"
        )
    for section in (raw, raw.get("text_config") or {}):
        if section.get("quantization_config") or section.get("quantization"):
            raise ModelError("the checkpoint is quantised; use the unquantised original")
        if section.get("auto_map"):
            raise ModelError(
                "config.json names remote code (auto_map), which is never run; "
                "use a checkpoint that transformers loads without it"
            )
        for key, harmless in _UNIMPLEMENTED.items():
            if section.get(key) is not None and section[key] not in harmless:
                raise _unimplemented(key, section[key])


def _unimplemented(key: str, value: object) -> ModelError:
    return ModelError(
        f"config.json sets {key} = {one_line(repr(value), 80)}, which is not implemented; "
        "use a checkpoint without it"
    )


def _activation(name: str) -> str:
    if name not in _ACTIVATIONS:
        raise _unimplemented("the activation", name)
    return _ACTIVATIONS[name]


def _rotary(parameters: Mapping[str, Any]) -> Rotary:
    scaling = parameters.get("rope_type", "default")
    if scaling not in _ROTARY_KEYS:
        raise ModelError(
            f"the rotary type {scaling!r} is not supported; "
            f"use a checkpoint whose rope_type is one of {', '.join(_ROTARY_KEYS)}"
        )
    for key, value in parameters.items():
        known = key in ("rope_type", "type", "rope_theta", *_ROTARY_KEYS[scaling])
        if not known and value is not None and (key, value) != ("partial_rotary_factor", 1):
            raise _unimplemented(f"the rotary parameter {key}", value)
    options = {key: parameters[key] for key in _ROTARY_KEYS[scaling]}
    return Rotary(float(parameters["rope_theta"]), scaling, **options)


def _windows(config: Any) -> tuple[int, ...]:
    window = getattr(config, "sliding_window", None) or 0
    kinds = getattr(config, "layer_types", None)
    uniform = ["sliding_attention" if window else "full_attention"] * config.num_hidden_layers
    if config.model_type == "llama" and window:
        raise _unimplemented("sliding_window", window)
    if config.model_type in ("llama", "mistral") and kinds not in (None, uniform):
        raise _unimplemented("layer_types", kinds)
    by_kind = {"full_attention": 0} | ({"sliding_attention": window} if window else {})
    if any(kind not in by_kind for kind in kinds or ()):
        raise _unimplemented("layer_types", kinds)
    return tuple(by_kind[kind] for kind in kinds or uniform)


def _rotary_decoder(config: Any, activation: str, rotaries: tuple[Rotary, ...]) -> Architecture:
    heads = config.num_attention_heads
    head_width = getattr(config, "head_dim", None) or config.hidden_size // heads
    if heads % config.num_key_value_heads:
        raise _unimplemented("num_key_value_heads", config.num_key_value_heads)
    family = config.model_type
    biased = family not in ("qwen2", "mistral") and config.attention_bias
    return Architecture(
        family=family,
        layers=config.num_hidden_layers,
        width=config.hidden_size,
        heads=heads,
        kv_heads=config.num_key_value_heads,
        head_width=head_width,
        hidden_width=config.intermediate_size,
        vocabulary=config.vocab_size,
        context=config.max_position_embeddings,
        norm_epsilon=config.rms_norm_eps,
        activation=_activation(activation),
        attention_scale=head_width**-0.5,
        tied=bool(config.tie_word_embeddings),
        windows=_windows(config),
        rotaries=rotaries,
        qk_norm=family in ("qwen3", "gemma3_text"),
        qkv_bias=biased or family == "qwen2",  # no key of a Qwen2 config says so
        output_bias=biased,
        mlp_bias=family == "llama" and config.mlp_bias,
    )


def _llama_like(config: Any) -> Architecture:
    rotaries = (_rotary(config.rope_parameters),) * config.num_hidden_layers
    return _rotary_decoder(config, config.hidden_act, rotaries)


def _gemma3(config: Any) -> Architecture:
    rotaries = tuple(
        _rotary(config.rope_parameters["sliding_attention" if window else "full_attention"])
        for window in _windows(config)
    )
    return replace(
        _rotary_decoder(config, config.hidden_activation, rotaries),
        attention_scale=config.query_pre_attn_scalar**-0.5,
        gain_offset=1.0,
        output_norms=True,
        embedding_scale=config.hidden_size**0.5,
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
        activation=_activation(config.activation_function),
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
