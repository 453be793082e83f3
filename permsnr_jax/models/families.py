"""One entry for each family: how its config is read, and what its tensors are called."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from permsnr_jax.errors import ModelError
from permsnr_jax.models.architecture import Architecture, Outline, Rotary
from permsnr_jax.models.config_keys import (
    QUERY_GROWTH,
    UnsupportedError,
    activation,
    parsed,
    refuse_unsupported,
    rotary_decoder,
    unimplemented,
    windows,
)
from permsnr_jax.models.quantised import quantisation

_ENDLESS = 1 << 20  # as the context length of a model that states none
_OLMO3_BASE = 500_000.0
_PARTIAL = ("partial_rotary_factor",)
_QKV = ("query", "key", "value")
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
_EXPERT_NAMES = _LLAMA_NAMES | {
    "router": "layers.{}.mlp.gate",
    "sinks": "layers.{}.self_attn.sinks",
    **{name: f"layers.{{}}.mlp.experts.{{}}.{name}_proj" for name in ("gate", "up", "down")},
}
_GRANITE_KEYS = "attention_multiplier", "embedding_multiplier", "residual_multiplier"
_EXPERT_KEYS = "num_experts", "num_local_experts"
_GEMMA_NAMES = _LLAMA_NAMES | {
    "attention_output_norm": "layers.{}.post_attention_layernorm",
    "mlp_norm": "layers.{}.pre_feedforward_layernorm",
    "mlp_output_norm": "layers.{}.post_feedforward_layernorm",
}
_PHI3_NAMES = (
    _LLAMA_NAMES
    | dict.fromkeys(_QKV, "layers.{}.self_attn.qkv_proj")
    | dict.fromkeys(("gate", "up"), "layers.{}.mlp.gate_up_proj")
)
_NEOX_NAMES = _LLAMA_NAMES | {
    "embedding": "embed_in",
    "final_norm": "final_layer_norm",
    **dict.fromkeys(_QKV, "layers.{}.attention.query_key_value"),
    "output": "layers.{}.attention.dense",
    "up": "layers.{}.mlp.dense_h_to_4h",
    "down": "layers.{}.mlp.dense_4h_to_h",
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
    fused: tuple[tuple[str, ...], ...] = ()  # modules whose outputs are stored side by side
    fused_by_head: bool = False  # they take turns, a head at a time
    # A tensor of all experts is [experts, inputs, outputs], and gate and up take turns in it.
    interleaved_experts: bool = False
    understood: tuple[str, ...] = ()  # config keys that are refused in the other families


def _attention_biases(config: Any) -> dict[str, bool]:
    return {"qkv_bias": config.attention_bias, "output_bias": config.attention_bias}


def _llama(config: Any) -> Architecture:
    if window := getattr(config, "sliding_window", None):
        raise unimplemented("sliding_window", window)
    return rotary_decoder(config, mlp_bias=config.mlp_bias, **_attention_biases(config))


def _mistral(config: Any) -> Architecture:
    return rotary_decoder(config, windows=windows(config, by_layer=False))


def _ministral3(config: Any) -> Architecture:
    given = config.rope_parameters
    growth = given.get(QUERY_GROWTH) and (
        given[QUERY_GROWTH],
        given["original_max_position_embeddings"],
    )
    return rotary_decoder(
        config, windows=windows(config, by_layer=False), query_growth=growth or None
    )


def _mistral3(config: Any) -> Architecture:
    if config.text_config.model_type == "ministral3":
        return replace(_ministral3(config.text_config), tied=bool(config.tie_word_embeddings))
    if config.text_config.model_type != "mistral":
        raise unimplemented("text_config.model_type", config.text_config.model_type)
    return _mistral(config.text_config)


def _gemma(config: Any, **overrides: Any) -> Architecture:
    return rotary_decoder(
        config,
        activation=activation(config.hidden_activation),
        attention_scale=config.query_pre_attn_scalar**-0.5,
        gain_offset=1.0,
        output_norms=True,
        embedding_scale=config.hidden_size**0.5,
        **_attention_biases(config) | overrides,
    )


def _gemma2(config: Any) -> Architecture:
    caps = config.attn_logit_softcapping, config.final_logit_softcapping
    return _gemma(config, score_cap=float(caps[0] or 0), logit_cap=float(caps[1] or 0))


def _gemma3_text(config: Any) -> Architecture:
    return _gemma(config, qk_norm=True)


def _gpt_neox(config: Any) -> Architecture:
    return rotary_decoder(
        config,
        partial=True,
        kv_heads=config.num_attention_heads,
        norm_epsilon=config.layer_norm_eps,
        windows=(0,) * config.num_hidden_layers,
        parallel=config.use_parallel_residual,
        gated=False,
        centred_norm=True,
        mlp_bias=True,
        **_attention_biases(config),
    )


def _olmo(config: Any) -> Architecture:
    if config.model_type == "olmo2" and (window := getattr(config, "sliding_window", None)):
        raise unimplemented("sliding_window", window)
    norms = {"input_norms": False, "output_norms": True, "qk_norm_spans_heads": True}
    return rotary_decoder(config, qk_norm=True, **norms, **_attention_biases(config))


def _smollm3(config: Any) -> Architecture:
    arch = rotary_decoder(config, mlp_bias=config.mlp_bias, **_attention_biases(config))
    # Despite its name, the list has 1 for each layer that does rotate.
    pairs = zip(arch.rotaries, config.no_rope_layers, strict=False)
    return replace(
        arch,
        rotaries=tuple(rotary if rotates else Rotary(1.0, (0.0,)) for rotary, rotates in pairs),
    )


def _granite(config: Any, **fields: Any) -> Architecture:
    return rotary_decoder(
        config,
        windows=(0,) * config.num_hidden_layers,
        attention_scale=config.attention_multiplier,
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
        **_attention_biases(config) | fields,
    )


def _experts(config: Any, key: str = "num_local_experts") -> dict[str, Any]:
    experts, active = getattr(config, key), config.num_experts_per_tok
    if experts and not 1 <= active <= experts:
        raise ModelError(
            f"num_experts_per_tok is {active}, of {experts} experts; correct config.json"
        )
    return {"experts": experts, "active_experts": active}


def _qwen3_moe(config: Any) -> Architecture:
    for key, usual in {"mlp_only_layers": [], "decoder_sparse_step": 1}.items():
        if getattr(config, key) not in (None, usual):  # all layers must be of one kind
            raise unimplemented(key, getattr(config, key))
    return rotary_decoder(
        config,
        windows=windows(config, by_layer=False),
        qk_norm=True,
        hidden_width=config.moe_intermediate_size,
        shares_sum_to_one=config.norm_topk_prob,
        **_experts(config, "num_experts"),
        **_attention_biases(config),
    )


def _gpt_oss(config: Any) -> Architecture:
    gate = getattr(config, "swiglu_alpha", 1.702), float(getattr(config, "swiglu_limit", 7))
    fields = _experts(config) | _attention_biases(config)
    return rotary_decoder(config, sinks=True, mlp_bias=True, clamped_gate=gate, **fields)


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
    "mistral": Family(_mistral),
    "gemma3_text": Family(_gemma3_text, _GEMMA_NAMES),
    "gemma3": Family(
        lambda c: replace(_gemma3_text(c.text_config), tied=bool(c.tie_word_embeddings))
    ),
    "mistral3": Family(_mistral3),
    "gpt2": Family(_gpt2, _GPT2_NAMES, transposed=True, fused=(_QKV,)),
    "gpt_neox": Family(
        _gpt_neox, _NEOX_NAMES, fused=(_QKV,), fused_by_head=True, understood=_PARTIAL
    ),
    "olmo2": Family(_olmo, _GEMMA_NAMES),
    "olmo3": Family(_olmo, _GEMMA_NAMES),
    # Microsoft's checkpoints still name the code that transformers has since built in.
    "phi3": Family(
        lambda c: rotary_decoder(c, partial=True, windows=windows(c, by_layer=False)),
        _PHI3_NAMES,
        fused=(_QKV, ("gate", "up")),
        understood=(*_PARTIAL, "auto_map"),
    ),
    "gemma2": Family(
        _gemma2, _GEMMA_NAMES, understood=("attn_logit_softcapping", "final_logit_softcapping")
    ),
    "smollm3": Family(_smollm3, understood=("no_rope_layers",)),
    "ministral3": Family(_ministral3),
    "granite": Family(lambda c: _granite(c, mlp_bias=c.mlp_bias), understood=_GRANITE_KEYS),
    "granitemoe": Family(
        lambda c: _granite(c, **_experts(c)), _EXPERT_NAMES, understood=_GRANITE_KEYS + _EXPERT_KEYS
    ),
    "qwen3_moe": Family(_qwen3_moe, _EXPERT_NAMES, understood=_EXPERT_KEYS),
    "gpt_oss": Family(_gpt_oss, _EXPERT_NAMES, understood=_EXPERT_KEYS, interleaved_experts=True),
}


def read_architecture(raw: Mapping[str, Any]) -> Architecture:
    """The architecture that a config.json describes. What we do not implement is refused."""
    quantisation(raw)
    if raw.get("model_type") not in list(FAMILIES):
        raise UnsupportedError(f"the JAX decoder lacks the architecture {raw.get('model_type')!r}")
    family = FAMILIES[raw["model_type"]]
    refuse_unsupported(raw, family.understood)
    if raw["model_type"] != "olmo3":
        return family.read(parsed(raw))
    config = parsed({key: value for key, value in raw.items() if not key.startswith("rope_")})
    vars(config)["rope_parameters"] = olmo3_rotaries(raw)
    return family.read(config)


def olmo3_rotaries(raw: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """OLMo 3 scales only its full-attention layers. Some versions of transformers miss that."""
    given = raw.get("rope_parameters") or raw.get("rope_scaling") or {}
    base = given.get("rope_theta") or raw.get("rope_theta") or _OLMO3_BASE
    by_kind = given if "full_attention" in given else {"full_attention": given}
    parameters_by_kind = {
        kind: by_kind.get(kind) or {} for kind in ("full_attention", "sliding_attention")
    }
    return {
        kind: {"rope_type": parameters.get("type", "default"), "rope_theta": base} | parameters
        for kind, parameters in parameters_by_kind.items()
    }


def read_outline(raw: Mapping[str, Any]) -> Outline:
    """The outline of any causal model that transformers has built in."""
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    if raw.get("model_type") not in list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        kind = raw.get("model_type")
        if kind in list(CONFIG_MAPPING_NAMES):
            raise ModelError(
                f"transformers has the architecture {kind!r}, but as no causal model of text; "
                "use another model, or save its language model alone"
            )
        raise ModelError(
            f"the architecture {kind!r} is no causal model that transformers has built in, and "
            "remote code is never run; upgrade transformers, or use another model"
        )
    config = parsed(raw)
    text = config.get_text_config()
    # Encoders have causal heads too, but only a flag keeps them from looking ahead.
    trained_as = "".join(raw.get("architectures") or ())
    if config.is_encoder_decoder or "MaskedLM" in trained_as:
        raise ModelError("it has an encoder, whose tokens see later ones; use a causal model")
    try:
        sizes = text.num_hidden_layers, text.hidden_size, text.vocab_size
    except AttributeError as error:
        raise ModelError(f"its config lacks a size ({error}); use another model") from error
    limits = (getattr(text, key, None) or 0 for key in ("max_position_embeddings", "max_seq_len"))
    return Outline(raw["model_type"], *sizes, next((n for n in limits if n > 0), _ENDLESS))
