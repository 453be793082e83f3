"""A LoRA adapter as peft saves it: what it adds to a base's tensors, and which it replaces."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from permsnr_jax.errors import ModelError, one_line
from permsnr_jax.models.tensors import Stored, read_headers, refuse_narrow

MERGE_IT = "merge it with peft's merge_and_unload, and save the whole model"

_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<embedding>embedding_)?(?P<side>[AB])(?:\.weight)?")
# Config keys that we apply, that the tensors reflect, or that only affect training.
# Any other key that is set is refused.
_UNDERSTOOD = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "inference_mode"),
    *("base_model_name_or_path", "revision", "r", "lora_alpha", "use_rslora", "alpha_pattern"),
    *("rank_pattern", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "bias", "fan_in_fan_out", "lora_dropout", "init_lora_weights"),
    *("eva_config", "megatron_core", "qalora_group_size", "runtime_config"),
}
_STARTS_THAT_LEAVE_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class Update:
    """scale * up @ down, which is [outputs, inputs]."""

    down: Stored
    up: Stored
    scale: float
    of_embedding: bool  # whose table is [inputs, outputs]

    def shape(self, transposed: bool) -> tuple[int, ...]:
        shape = self.up.shape[0], self.down.shape[1]
        return shape[::-1] if transposed or self.of_embedding else shape

    def rows(self, start: int, stop: int, transposed: bool) -> np.ndarray:
        left, right = (factor.read().astype(np.float32) for factor in (self.up, self.down))
        if transposed or self.of_embedding:
            left, right = right.T, left.T
        return left[start:stop] @ right * np.float32(self.scale)


@dataclass(frozen=True)
class Lora:
    """An adapter's changes, keyed by the plain name of the base model's tensor."""

    updates: Mapping[str, Update]
    replacements: Mapping[str, Stored]

    def changes(self, *names: str) -> bool:
        return any(name in self.updates or name in self.replacements for name in names)

    def check(
        self, shapes: Mapping[str, tuple[int, ...]], is_transposed: Callable[[str], bool]
    ) -> None:
        replaced = {name: stored.shape for name, stored in self.replacements.items()}
        updated = {name: update.shape(is_transposed(name)) for name, update in self.updates.items()}
        for name, shape in (*replaced.items(), *updated.items()):
            if shapes.get(name) != shape:
                raise ModelError(
                    f"the adapter changes {name} with shape {shape}, where its base has "
                    f"{shapes.get(name, 'no such tensor')}; check its base, or {MERGE_IT}"
                )


def read_lora(config: Mapping[str, Any], file: Path) -> Lora:
    refuse_other_kinds(config)
    factors: dict[str, dict[str, Stored]] = {}
    replacements = {}
    refuse_narrow((tensors := read_headers([file])).values())
    for name, stored in tensors.items():
        if found := _FACTOR.fullmatch(name):
            factors.setdefault(f"{found['module']}.weight", {})[found["side"]] = stored
        else:
            replacements[name.replace(".base_layer.", ".")] = stored
    if not factors:
        raise ModelError(f"{file.name} holds no LoRA tensors; save the adapter again")
    updates = {}
    for name, pair in factors.items():
        if len(pair) != 2 or pair["A"].shape[0] != pair["B"].shape[-1]:
            raise ModelError(f"the adapter's factors for {name} do not pair; save it again")
        module = pair["A"].name.rpartition(".lora_")[0]
        rank = pair["A"].shape[0]
        scale = _alpha(config, module) / (math.sqrt(rank) if config.get("use_rslora") else rank)
        updates[name] = Update(pair["A"], pair["B"], scale, "lora_embedding_" in pair["A"].name)
    return Lora(updates, replacements)


def refuse_other_kinds(config: Mapping[str, Any]) -> None:
    others = {key: value for key, value in config.items() if value and key not in _UNDERSTOOD}
    if config.get("init_lora_weights", True) not in _STARTS_THAT_LEAVE_THE_BASE:
        others["init_lora_weights"] = config["init_lora_weights"]
    if config.get("peft_type") != "LORA":
        others = {"peft_type": config.get("peft_type")}
    for key, value in others.items():
        raise ModelError(
            f"the adapter has {key} = {one_line(repr(value), 60)}, which cannot be applied "
            f"exactly; {MERGE_IT}"
        )


def _alpha(config: Mapping[str, Any], module: str) -> float:
    """As in peft, the first pattern that matches the end of the module's name."""
    module = module.removeprefix("base_model.model.")
    patterns = config.get("alpha_pattern") or {}
    matching = (
        alpha for key, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module)
    )
    return next(matching, config.get("lora_alpha", 8))
