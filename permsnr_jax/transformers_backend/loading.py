"""A checkpoint as a transformers model, with no remote code, no pickle and no made-up tensor."""

import importlib.util
import json
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors import safe_open
from transformers.pytorch_utils import Conv1D

from permsnr_jax.errors import ModelError
from permsnr_jax.models.families import olmo3_rotaries
from permsnr_jax.models.lora import Lora
from permsnr_jax.models.tensors import TRAINING_WRAPPERS, is_text_weight, plain_name
from permsnr_jax.transformers_backend.method import DEVICE

_NAME_CODE = ("auto_map", "attn_implementation", "experts_implementation", "transformers_weights")


def load(config: Mapping[str, Any], files: Sequence[Path], dtype: str, lora: Lora | None) -> Any:
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()  # what it would warn of is refused below
    options: dict[str, Any] = {}
    if (config.get("text_config") or config).get("attn_logit_softcapping"):
        options["attn_implementation"] = "eager"  # the others may drop the cap in silence
    if torch.cuda.device_count() > 1 and importlib.util.find_spec("accelerate"):
        options["device_map"] = "auto"
    if config["model_type"] == "olmo3":
        config = _with_olmo3_rotaries(config)
    # transformers gets a folder of these files alone, or it would choose among the others.
    with tempfile.TemporaryDirectory() as scratch:
        places: dict[str, str] = {}
        for file in files:
            Path(scratch, file.name).symlink_to(file)
            with safe_open(file, "numpy") as opened:
                places |= dict.fromkeys(opened.keys(), file.name)
        if any(re.match(TRAINING_WRAPPERS, name) for name in places):
            options["key_mapping"] = {TRAINING_WRAPPERS: ""}
        index = {"metadata": {}, "weight_map": places}
        plain = {k: v for k, v in config.items() if not any(word in k for word in _NAME_CODE)}
        for name, value in {"config.json": plain, "model.safetensors.index.json": index}.items():
            Path(scratch, name).write_text(json.dumps(value))
        model, found = transformers.AutoModelForCausalLM.from_pretrained(
            scratch,
            dtype=getattr(torch, dtype),
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **options,
        )
    misshapen = [mismatch[0] for mismatch in found["mismatched_keys"]]
    faults = {"missing": found["missing_keys"], "unknown": found["unexpected_keys"]}
    for fault, names in (faults | {"misshapen": misshapen}).items():
        if first := min(filter(is_text_weight, names), default=None):
            raise ModelError(
                f"{fault} tensor {first}; check that config.json and the weights come from the "
                "same checkpoint"
            )
    model.generation_config = transformers.GenerationConfig()  # drops the checkpoint's defaults
    if lora:
        _merge(model, lora)
    return (model if "device_map" in options else model.to(DEVICE)).eval()


def _with_olmo3_rotaries(config: Mapping[str, Any]) -> dict[str, Any]:
    rotaries = olmo3_rotaries(config)
    without_rope = {key: value for key, value in config.items() if not key.startswith("rope_")}
    if "full_attention" in transformers.AutoConfig.for_model("olmo3").rope_parameters:
        return without_rope | {"rope_parameters": rotaries}
    if rotaries["full_attention"] != rotaries["sliding_attention"]:
        raise ModelError(
            "this transformers scales the wrong layers; upgrade it, or use backend=jax"
        )
    return without_rope | {"rope_parameters": rotaries["full_attention"]}


@torch.no_grad()
def _merge(model: Any, lora: Lora) -> None:
    owners = {
        plain_name(f"{path}.{leaf}"): (module, leaf)
        for path, module in model.named_modules()
        for leaf, _ in module.named_parameters(recurse=False)
    }

    def is_transposed(name: str) -> bool:
        return name in owners and isinstance(owners[name][0], Conv1D)

    lora.check(
        {name: tuple(getattr(module, leaf).shape) for name, (module, leaf) in owners.items()},
        is_transposed,
    )
    for name in {*lora.updates, *lora.replacements}:
        old = getattr(*owners[name])
        new = old.float().cpu().numpy()
        if stored := lora.replacements.get(name):
            new = stored.read().astype(np.float32)
        if update := lora.updates.get(name):
            new = new + update.rows(0, len(new), is_transposed(name))
        # A new parameter, so that one which was tied to it stays as it was.
        setattr(*owners[name], torch.nn.Parameter(torch.from_numpy(new).to(old)))
