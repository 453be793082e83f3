"""The keys of a Hugging Face config that families share, and those that the decoder lacks."""

import json
import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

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
QUERY_GROWTH = "llama_4_scaling_beta"
_ORIGINAL = "original_max_position_embeddings"
_ROTARY_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL),
    "yarn": (
        "factor",
        "attention_factor",
        "beta_fast",
        "beta_slow",
        "truncate",
        "mscale",
        "mscale_all_dim",
        _ORIGINAL,
    ),
    "longrope": ("factor", "attention_factor", "short_factor", "long_factor", _ORIGINAL),
}


class UnsupportedError(ModelError):
    """The JAX decoder lacks something that transformers may have."""


def refuse_unsupported(raw: Mapping[str, Any], understood: Collection[str]) -> None:
    for section in (raw, raw.get("text_config") or {}):
        if section.get("auto_map") and "auto_map" not in understood:
            raise ModelError(
                "config.json names remote code (auto_map), which is never run; "
                "use a checkpoint that transformers loads without it"
            )
        for key in sorted(_UNIMPLEMENTED.keys() - understood):
            if section.get(key) is not None and section[key] not in _UNIMPLEMENTED[key]:
                raise unimplemented(key, section[key])


def parsed(raw: Mapping[str, Any]) -> Any:
    """transformers' config object, which reconciles the spellings and knows the defaults."""
    # Imported late: it takes seconds, and a finished run never needs it.
    from transformers import AutoConfig

    def decoded(value: dict[str, Any]) -> Any:  # how transformers saves an infinity
        return float(value["__float__"]) if value.keys() == {"__float__"} else value

    try:
        return AutoConfig.for_model(**json.loads(json.dumps(dict(raw)), object_hook=decoded))
    except Exception as error:  # its validators raise several unrelated types
        raise ModelError(f"config.json is invalid ({one_line(error)}); correct it") from error


def unimplemented(key: str, value: object) -> UnsupportedError:
    return UnsupportedError(
        f"config.json sets {key} = {one_line(repr(value), 80)}, which the JAX decoder lacks"
    )


def activation(name: str) -> str:
    if name not in _ACTIVATIONS:
        raise unimplemented("the activation", name)
    return _ACTIVATIONS[name]


def rotary(parameters: Mapping[str, Any], width: int, context: int, grows: bool = False) -> Rotary:
    """`width` is that of the part of a head which is rotated. `grows` allows QUERY_GROWTH."""
    given = {key: value for key, value in parameters.items() if value is not None}
    scaling = given.get("rope_type", "default")
    base = float(given["rope_theta"])
    if scaling not in _ROTARY_KEYS:
        raise UnsupportedError(f"the JAX decoder lacks the rotary type {scaling!r}")
    usual: tuple[str, ...] = (
        "rope_type",
        "type",
        "rope_theta",
        "partial_rotary_factor",
        "max_position_embeddings",
    )
    usual += (QUERY_GROWTH,) if grows else ()
    for key in sorted(given.keys() - {*usual, *_ROTARY_KEYS[scaling]}):
        raise unimplemented(f"the rotary parameter {key}", given[key])
    if scaling == "default":
        return Rotary(base)
    factor = given.get("factor") or context / given[_ORIGINAL]
    pairs = np.arange(width // 2)
    if scaling == "longrope":  # prompts stay within the original context: no long factors
        gain = math.sqrt(1 + math.log(max(factor, 1), given[_ORIGINAL]))
        speeds = tuple(1 / short_factor for short_factor in given["short_factor"])
        return Rotary(base, speeds, given.get("attention_factor", gain))
    kept = np.zeros(len(pairs))  # short waves keep their frequency, long ones are slowed
    gain = 1.0
    if scaling == "llama3":
        turns = given[_ORIGINAL] * base ** -(2 * pairs / width) / (2 * math.pi)
        kept = np.interp(turns, [given["low_freq_factor"], given["high_freq_factor"]], [0, 1])
    elif scaling == "yarn":
        fast, slow = (
            width / 2 * math.log(given[_ORIGINAL] / (2 * math.pi * turns), base)
            for turns in (given.get("beta_fast") or 32, given.get("beta_slow") or 1)
        )
        if given.get("truncate", True):
            fast, slow = math.floor(fast), math.ceil(slow)
        first, last = max(fast, 0), min(slow, width - 1)
        kept = 1 - np.clip((pairs - first) / (last - first or 0.001), 0, 1)
        rates: Any = given.get("mscale"), given.get("mscale_all_dim")
        above, below = (
            1 + 0.1 * r * math.log(max(factor, 1)) for r in (rates if all(rates) else (1, 0))
        )
        gain = given.get("attention_factor", above / below)
    return Rotary(base, tuple((kept + (1 - kept) / factor).tolist()), gain)


def windows(config: Any, by_layer: bool = True) -> tuple[int, ...]:
    """Without `by_layer`, transformers gives all layers one window whatever `layer_types` says."""
    window = getattr(config, "sliding_window", None) or 0
    kinds = getattr(config, "layer_types", None)
    uniform = ["sliding_attention" if window else "full_attention"] * config.num_hidden_layers
    by_kind = {"full_attention": 0} | ({"sliding_attention": window} if window else {})
    if kinds not in (None, uniform) and not (by_layer and set(kinds) <= set(by_kind)):
        raise unimplemented("layer_types", kinds)
    return tuple(by_kind[kind] for kind in kinds or uniform)


def rotary_decoder(config: Any, partial: bool = False, **overrides: Any) -> Architecture:
    """Llama's layout. `overrides` holds the fields in which a family differs.

    Only where `partial` is set does transformers rotate less than a whole head.
    """
    heads = config.num_attention_heads
    context = config.max_position_embeddings
    head_width = getattr(config, "head_dim", None) or config.hidden_size // heads
    if heads % (kv_heads := overrides.get("kv_heads") or config.num_key_value_heads):
        raise unimplemented("num_key_value_heads", kv_heads)
    shipped = config.rope_parameters  # one set, or one for each kind of layer
    kinds = ["sliding_attention" if window else "full_attention" for window in windows(config)]
    by_layer = [shipped.get(kind, shipped) for kind in kinds]
    shares = {parameters.get("partial_rotary_factor") or 1 for parameters in by_layer}
    rotated = int(head_width * min(shares))
    if rotated % 2 or (shares != {1} and not partial):
        raise unimplemented("partial_rotary_factor", min(shares))
    exact = [
        parameters[_ORIGINAL]
        for parameters in by_layer
        if parameters.get("rope_type") == "longrope"
    ]
    usual = {
        "family": config.model_type,
        "layers": config.num_hidden_layers,
        "width": config.hidden_size,
        "heads": heads,
        "kv_heads": kv_heads,
        "head_width": head_width,
        "hidden_width": config.intermediate_size,
        "vocabulary": config.vocab_size,
        "context": min([context, *exact]),
        "norm_epsilon": overrides.get("norm_epsilon") or config.rms_norm_eps,
        "activation": overrides.get("activation") or activation(config.hidden_act),
        "attention_scale": head_width**-0.5,
        "tied": bool(config.tie_word_embeddings),
        "windows": windows(config),
        "rotaries": tuple(
            rotary(parameters, rotated, context, "query_growth" in overrides)
            for parameters in by_layer
        ),
        "unrotated": head_width - rotated,
    }
    return Architecture(**usual | overrides)
