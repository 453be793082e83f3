"""A checkpoint in a folder of safetensors. The other sources differ from it in `sources/`."""

import contextlib
import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from permsnr_jax.errors import ModelError, one_line
from permsnr_jax.io import files
from permsnr_jax.models.architecture import Architecture
from permsnr_jax.models.families import read_architecture
from permsnr_jax.models.placement import Reader
from permsnr_jax.models.weights import SafetensorsReader, is_text_weight

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
NO_CONFIG = "it has no config.json; give a checkpoint in Hugging Face format"
DESCRIPTION_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)
# Read only where there is no tokenizer.json.
VOCABULARY_FILES = ("vocab.json", "merges.txt", "tokenizer.model")
NOT_ON_DISK = "its weights are not on this disk"

_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")


@dataclass(frozen=True)
class Checkpoint:
    """Everything but the weights is on the local disk already."""

    name: str
    folder: Path
    weight_files: tuple[str, ...]  # none, unless the weights are safetensors
    commit: str | None

    is_twin: ClassVar[bool] = False

    @property
    def made_from(self) -> str | None:
        """The model whose size and family this one has, where its own name does not say."""
        return None

    @cached_property
    def config(self) -> dict[str, Any]:
        return _read_object(self.folder / "config.json")

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        """As in transformers, config.json stands in for a missing generation_config.json."""
        path = self.folder / "generation_config.json"
        if path.exists():
            return _read_object(path)
        return (self.config.get("text_config") or {}) | self.config

    @cached_property
    def architecture(self) -> Architecture:
        return read_architecture(self.config)

    @cached_property
    def fingerprint(self) -> str:
        """Changes when the weights, the configs or the tokenizer do."""
        names = (*self.weight_files, *DESCRIPTION_FILES, *VOCABULARY_FILES)
        parts = [_file_digest(path) for name in names if (path := self.folder / name).exists()]
        return hashlib.sha256("\n".join(parts).encode()).hexdigest()

    def to_download(self) -> dict[str, int]:
        """The bytes of each file that `fetch` would download."""
        return {}

    def fetch(self) -> None:
        """Downloads the weights, where they are elsewhere."""

    def open_weights(self, seed: int = 0) -> tuple[Architecture, Reader]:
        """The weights have the last word on whether the head is tied."""
        self.fetch()
        paths = [self.folder / name for name in self.weight_files]
        reader = SafetensorsReader(paths, self.architecture)
        return reader.arch, reader


def weight_files(folder: Path, names: Sequence[str]) -> tuple[str, ...]:
    if "config.json" not in names:
        raise ModelError(NO_CONFIG)
    if SINGLE in names:  # the same precedence as transformers
        return (SINGLE,)
    if INDEX in names:
        mapping = _read_object(folder / INDEX).get("weight_map")
        pairs = mapping.items() if isinstance(mapping, dict) else ()
        stored = sorted({str(file) for tensor, file in pairs if is_text_weight(tensor)})
        if not stored or any(Path(file).name != file for file in stored):
            raise ModelError(f"{INDEX} must name files in its own folder; download it again")
        return tuple(stored)
    if any(name.endswith(_PICKLES) for name in names):
        raise ModelError(
            "it has only pickled weights, which are never opened; save it as safetensors first"
        )
    if any(name.endswith(".gguf") for name in names):
        raise ModelError("the checkpoint is quantised (GGUF); use the unquantised original")
    raise ModelError(f"it has neither {SINGLE} nor {INDEX}; download the weights")


def _read_object(path: Path) -> dict[str, Any]:
    try:
        value = files.read_json(path)
    except (OSError, ValueError) as error:
        raise ModelError(
            f"{path.name} cannot be read ({one_line(error)}); correct it or download it again"
        ) from error
    if not isinstance(value, dict):
        raise ModelError(f"{path.name} is not a JSON object; correct it or download it again")
    return value


def _file_digest(path: Path) -> str:
    """The file's SHA-256, remembered until the file changes: weights take seconds to hash."""
    status = path.stat()
    stamp = f"{path.resolve()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    memo = files.cache_folder() / "digests" / hashlib.sha256(os.fsencode(stamp)).hexdigest()
    with contextlib.suppress(OSError):
        return memo.read_text()
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    with contextlib.suppress(OSError):
        files.write_file(files.as_path(memo), digest)
    return digest
