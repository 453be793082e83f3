"""The keys of a Hugging Face config that families share, and those that the decoder lacks."""

from collections.abc import Mapping
from typing import Any

from permsnr_jax.errors import ModelError, one_line
from permsnr_jax.models.architecture import Architecture, Rotary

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


def refuse_unsupported(raw: Mapping[str, Any]) -> None:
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
                raise unimplemented(key, section[key])


def unimplemented(key: str, value: object) -> ModelError:
    return ModelError(
        f"config.json sets {key} = {one_line(repr(value), 80)}, which is not implemented; "
        "use a checkpoint without it"
    )


def activation(name: str) -> str:
    if name not in _ACTIVATIONS:
        raise unimplemented("the activation", name)
    return _ACTIVATIONS[name]


def rotary(parameters: Mapping[str, Any]) -> Rotary:
    scaling = parameters.get("rope_type", "default")
    if scaling not in _ROTARY_KEYS:
        raise ModelError(
            f"the rotary type {scaling!r} is not supported; "
            f"use a checkpoint whose rope_type is one of {', '.join(_ROTARY_KEYS)}"
        )
    for key, value in parameters.items():
        known = key in ("rope_type", "type", "rope_theta", *_ROTARY_KEYS[scaling])
        if not known and value is not None and (key, value) != ("partial_rotary_factor", 1):
            raise unimplemented(f"the rotary parameter {key}", value)
    options = {key: parameters[key] for key in _ROTARY_KEYS[scaling]}
    return Rotary(float(parameters["rope_theta"]), scaling, **options)


def windows(config: Any, by_layer: bool = True) -> tuple[int, ...]:
    """Without `by_layer`, transformers gives all layers one window whatever `layer_types` says."""
    window = getattr(config, "sliding_window", None) or 0
    kinds = getattr(config, "layer_types", None)
    uniform = ["sliding_attention" if window else "full_attention"] * config.num_hidden_layers
    by_kind = {"full_attention": 0} | ({"sliding_attention": window} if window else {})
    if kinds not in (None, uniform) and not (by_layer and set(kinds) <= set(by_kind)):
        raise unimplemented("layer_types", kinds)
    return tuple(by_kind[kind] for kind in kinds or uniform)


def rotary_decoder(config: Any, **own: Any) -> Architecture:
    """Llama's layout. `own` holds the fields in which a family differs."""
    heads, layers = config.num_attention_heads, config.num_hidden_layers
    head_width = getattr(config, "head_dim", None) or config.hidden_size // heads
    if heads % config.num_key_value_heads:
        raise unimplemented("num_key_value_heads", config.num_key_value_heads)
    usual = {
        "family": config.model_type,
        "layers": layers,
        "width": config.hidden_size,
        "heads": heads,
        "kv_heads": config.num_key_value_heads,
        "head_width": head_width,
        "hidden_width": config.intermediate_size,
        "vocabulary": config.vocab_size,
        "context": config.max_position_embeddings,
        "norm_epsilon": config.rms_norm_eps,
        "activation": own.get("activation") or activation(config.hidden_act),
        "attention_scale": head_width**-0.5,
        "tied": bool(config.tie_word_embeddings),
        "windows": windows(config),
        "rotaries": own.get("rotaries") or (rotary(config.rope_parameters),) * layers,
    }
    return Architecture(**usual | own)
