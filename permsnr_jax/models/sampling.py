"""Sampling values: the user's, or the ones that a checkpoint ships."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from permsnr_jax.errors import ModelError, UsageError

PRESETS = ("uniform", "checkpoint")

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


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.7  # 0 is greedy
    top_k: int = 50  # 0 keeps every token
    top_p: float = 0.95
    repetition_penalty: float = 1.0
    max_new_tokens: int = 1024  # 0 skips generation
    preset: str = "uniform"  # "checkpoint" takes the first four from generation_config.json

    def __post_init__(self) -> None:
        rules = {
            "temperature": (0 <= self.temperature < math.inf, "0 (greedy) or more"),
            "top_k": (_is_count(self.top_k), "a whole number, or 0 for no limit"),
            "top_p": (0 < self.top_p <= 1, "a value above 0 and at most 1"),
            "repetition_penalty": (0 < self.repetition_penalty < math.inf, "a value above 0"),
            "max_new_tokens": (_is_count(self.max_new_tokens), "a whole number, 0 or more"),
            "preset": (self.preset in PRESETS, " or ".join(PRESETS)),
        }
        for name, (holds, allowed) in rules.items():
            if not holds:
                raise UsageError(f"sampling.{name} is {getattr(self, name)!r}; use {allowed}")
        if self.preset == "checkpoint":
            for name in ("temperature", "top_k", "top_p", "repetition_penalty"):
                if getattr(self, name) != getattr(Sampling, name):
                    raise UsageError(
                        f"sampling.{name} is set, but sampling.preset=checkpoint would override "
                        "it; drop one of the two"
                    )

    def resolve(self, generation_config: Mapping[str, Any]) -> "Sampling":
        """The values in force for one model. Absent ones take transformers' defaults."""
        if self.preset == "uniform" or not self.max_new_tokens:
            return replace(self, preset="uniform")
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
                max_new_tokens=self.max_new_tokens,
            )
        except (TypeError, ValueError) as error:
            raise ModelError(f"generation_config.json is invalid: {error}") from error


def check_seed(seed: int) -> None:
    if not (_is_count(seed) and seed < 1 << 32):
        raise UsageError(f"seed is {seed!r}; use a whole number from 0 to {(1 << 32) - 1}")


def _is_count(value: object) -> bool:
    return isinstance(value, Integral) and int(value) >= 0
