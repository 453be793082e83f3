"""A folder with a LoRA adapter. It is merged into its base as the weights are read."""

import hashlib
import json
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from permsnr_jax.errors import ModelError
from permsnr_jax.io import files
from permsnr_jax.models.checkpoint import ADAPTER_CONFIG, INDEX, SINGLE, Checkpoint, read_object
from permsnr_jax.models.lora import MERGE_IT, Lora, read_lora, refuse_other_kinds
from permsnr_jax.models.sources import folder, hub
from permsnr_jax.models.tensors import weights_digest

_WEIGHTS = "adapter_model.safetensors"


@dataclass(frozen=True)
class Adapted(Checkpoint):
    """Its `folder` and `weight_files` are its base's."""

    base: Checkpoint
    adapter: Path

    @property
    def own_folder(self) -> Path:
        return self.adapter

    @property
    def built_on(self) -> Checkpoint:
        return self.base

    @cached_property
    def lora(self) -> Lora:
        return read_lora(read_object(self.adapter / ADAPTER_CONFIG), self.adapter / _WEIGHTS)

    def identifying(self) -> list[str | Path]:
        return [self.base.fingerprint, self.adapter / ADAPTER_CONFIG, self.adapter / _WEIGHTS]

    @cached_property
    def weights(self) -> str:
        scales = sorted((name, update.scale) for name, update in self.lora.updates.items())
        parts = self.base.weights, weights_digest([self.adapter / _WEIGHTS]), scales
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    def to_download(self) -> dict[str, int]:
        return self.base.to_download()

    def fetch(self, *only: str) -> None:
        self.base.fetch(*only)


def find(name: str, online: bool) -> Adapted | None:
    adapter_folder = Path(files.as_path(name))
    if not (adapter_folder / ADAPTER_CONFIG).exists():
        if (adapter_folder / _WEIGHTS).exists():
            raise ModelError(f"it has {_WEIGHTS} but no {ADAPTER_CONFIG}; restore or remove it")
        return None
    refuse_other_kinds(config := read_object(adapter_folder / ADAPTER_CONFIG))
    if not (adapter_folder / _WEIGHTS).exists():
        raise ModelError(
            f"it has no {_WEIGHTS}, and pickles are never opened; save the adapter as safetensors"
        )
    # As in transformers, weights beside the adapter are its base.
    if any((adapter_folder / file).exists() for file in (SINGLE, INDEX)):
        base = folder.find(name)
    else:
        base = _base(config.get("base_model_name_or_path"), config.get("revision"), online)
    return Adapted(name, base.folder, base.weight_files, base.commit, base, adapter_folder)


def _base(name: str | None, revision: str | None, online: bool) -> Checkpoint:
    if not name:
        raise ModelError(f"{ADAPTER_CONFIG} names no base; set its base_model_name_or_path")
    try:
        if os.path.exists(os.path.join(name, ADAPTER_CONFIG)):
            raise ModelError(f"it is an adapter too; {MERGE_IT}")
        at_revision = f"{name}@{revision}" if revision and hub.hub_id(name) else name
        return hub.find(at_revision, online) or folder.find(name)
    except ModelError as error:
        raise ModelError(f"its base, {name} in {ADAPTER_CONFIG}: {error}") from error
