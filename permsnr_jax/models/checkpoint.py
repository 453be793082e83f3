"""A checkpoint, wherever it lives: on the hub, in a folder, or converted to Orbax."""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from permsnr_jax.errors import ModelError, one_line
from permsnr_jax.io import files
from permsnr_jax.models import converted, hub
from permsnr_jax.models.architecture import Architecture, read_architecture
from permsnr_jax.models.placement import Reader
from permsnr_jax.models.random_weights import random_reader
from permsnr_jax.models.weights import SafetensorsReader, is_text_weight

TWIN_PREFIX = "random:"

_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*(?:/[\w.-]+)?)(?:@(?P<revision>\S+))?")
_NOT_ON_DISK = "its weights are not on this disk"
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")


@dataclass(frozen=True)
class Checkpoint:
    """Everything but the weights is on the local disk already."""

    name: str
    folder: Path
    weight_files: tuple[str, ...] = ()
    repo: str | None = None
    commit: str | None = None
    conversion: dict[str, Any] | None = None
    is_twin: bool = False  # the same architecture and tokenizer, with random weights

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
        if self.conversion is not None:
            return self.conversion["fingerprint"]
        if self.commit is not None:
            return self.commit
        names = (*self.weight_files, *hub.DESCRIPTION_FILES, *hub.VOCABULARY_FILES)
        parts = [_file_digest(path) for name in names if (path := self.folder / name).exists()]
        return hashlib.sha256("\n".join(parts).encode()).hexdigest()

    def open_weights(self, seed: int = 0) -> tuple[Architecture, Reader]:
        """Downloads what is missing. The weights have the last word on whether the head is tied."""
        if self.is_twin:
            spread = (self.config.get("text_config") or self.config).get("initializer_range", 0.02)
            return self.architecture, random_reader(self.architecture, seed, spread)
        if self.conversion is not None:
            return converted.open_weights(self.name, self.conversion, self.architecture)
        paths = [self.folder / name for name in self.weight_files]
        if self.repo and self.commit and not all(path.exists() for path in paths):
            hub.fetch_weights(self.repo, self.commit, self.weight_files)
        reader = SafetensorsReader(paths, self.architecture)
        return reader.arch, reader


def hub_id(name: str) -> tuple[str, str | None] | None:
    """The repository and revision, unless the name is a path."""
    match = None if os.path.exists(name) else _HUB_ID.fullmatch(name)
    return (match["repo"], match["revision"]) if match else None


def locate(name: str, online: bool = True) -> Checkpoint:
    """Finds a model and fetches its small files. Takes seconds, and downloads no weights."""
    if name.startswith(TWIN_PREFIX):
        return replace(locate(name.removeprefix(TWIN_PREFIX), online), is_twin=True)
    if repo_and_revision := hub_id(name):
        repo, revision = repo_and_revision
        found = hub.fetch_description(repo, revision) if online else hub.in_cache(repo, revision)
        folder, names, answered = found
        absent = hub.unreachable("no answer") if online else ModelError(_NOT_ON_DISK)
        if not answered and not {hub.INDEX, hub.SINGLE} & set(names):
            raise absent
        stored = _weight_files(folder, names)
        if not answered and not set(stored) <= set(names):
            raise absent
        return Checkpoint(name, folder, stored, repo, commit=folder.name)
    if files.is_remote(name) and not online:
        raise ModelError(_NOT_ON_DISK)
    if files.is_remote(name) and not name.startswith("gs://"):
        raise ModelError("that is an address; give a hub id (org/name), a folder or a gs:// path")
    if conversion := converted.read_marker(name):
        folder = converted.local_description(name, conversion)
        return Checkpoint(name, folder, commit=conversion["revision"], conversion=conversion)
    folder = Path(files.as_path(name))
    if not folder.is_dir():
        raise ModelError(
            "not found: no such folder; give a hub id (org/name) or a checkpoint's folder"
        )
    stored = _weight_files(folder, os.listdir(folder))
    for file in stored:
        if not (folder / file).exists():
            raise ModelError(f"{file} is missing, though the index names it; download it again")
    return Checkpoint(name, folder, stored)


def locate_all(names: Iterable[str]) -> dict[str, Future[Checkpoint]]:
    """All at once, so that one slow answer from the hub holds up no other."""
    with ThreadPoolExecutor(16) as pool:
        return {name: pool.submit(locate, name) for name in names}


def _weight_files(folder: Path, names: Sequence[str]) -> tuple[str, ...]:
    if "config.json" not in names:
        raise ModelError(hub.NO_CONFIG)
    if hub.SINGLE in names:  # the same precedence as transformers
        return (hub.SINGLE,)
    if hub.INDEX in names:
        mapping = _read_object(folder / hub.INDEX).get("weight_map")
        pairs = mapping.items() if isinstance(mapping, dict) else ()
        stored = sorted({str(file) for tensor, file in pairs if is_text_weight(tensor)})
        if not stored or any(Path(file).name != file for file in stored):
            raise ModelError(f"{hub.INDEX} must name files in its own folder; download it again")
        return tuple(stored)
    if any(name.endswith(_PICKLES) for name in names):
        raise ModelError(
            "it has only pickled weights, which are never opened; save it as safetensors first"
        )
    if any(name.endswith(".gguf") for name in names):
        raise ModelError("the checkpoint is quantised (GGUF); use the unquantised original")
    raise ModelError(f"it has neither {hub.SINGLE} nor {hub.INDEX}; download the weights")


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
