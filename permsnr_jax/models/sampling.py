"""The sampling values in force: the user's, or the ones that a checkpoint ships."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from permsnr_jax.config.fields import Sampling
from permsnr_jax.errors import ModelError

# Generation settings that we lack, with the value at which each does nothing.
_UNIMPLEMENTED: dict[str, object] = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "dola_layers": None,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "min_p": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "sequence_bias": [],
    "stop_strings": [],
    "suppress_tokens": [],
    "top_h": None,
    "typical_p": 1,
    "watermarking_config": None,
}


def resolve_sampling(asked: Sampling, generation_config: Mapping[str, Any]) -> Sampling:
    """The values in force for one model. Absent ones take transformers' defaults."""
    if asked.preset == "uniform" or not asked.max_new_tokens:
        return replace(asked, preset="uniform")
    shipped = {key: value for key, value in generation_config.items() if value is not None}
    for key, harmless in _UNIMPLEMENTED.items():
        if shipped.get(key, harmless) != harmless:
            raise ModelError(
                f"generation_config.json sets {key} = {shipped[key]!r}, which is not "
                "implemented; use sampling.preset=uniform"
            )
    samples = shipped.get("do_sample", False)
    try:
        return Sampling(
            temperature=float(shipped.get("temperature", 1.0)) if samples else 0.0,
            top_k=shipped.get("top_k", 50) if samples else 0,
            top_p=float(shipped.get("top_p", 1.0)) if samples else 1.0,
            repetition_penalty=float(shipped.get("repetition_penalty", 1.0)),
            max_new_tokens=asked.max_new_tokens,
            stop=asked.stop,
        )
    except (TypeError, ValueError) as error:
        raise ModelError(f"generation_config.json is invalid: {error}") from error
