"""Converted checkpoints: Flax parameters in Orbax, beside the tokenizer and the configs."""

import hashlib
import json
import os
import tempfile
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from etils import epath

from permsnr_jax.errors import ModelError, StorageError, one_line
from permsnr_jax.io import arrays, files
from permsnr_jax.io.ownership import content, in_the_way
from permsnr_jax.models.architecture import Architecture
from permsnr_jax.models.checkpoint import (
    DESCRIPTION_FILES,
    NOT_ON_DISK,
    VOCABULARY_FILES,
    Checkpoint,
)
from permsnr_jax.models.placement import Reader, aligned_empty, parameter_shapes

FORMAT_VERSION = 1
MARKER = "permsnr_checkpoint.json"


@dataclass(frozen=True)
class Converted(Checkpoint):
    marker: dict[str, Any]

    @property
    def made_from(self) -> str:
        return self.marker["source"]

    @property
    def step(self) -> int | None:
        return self.marker.get("step", super().step)

    @cached_property
    def weights(self) -> str:
        return self.marker.get("source_weights", self.marker["source_fingerprint"])

    def identifying(self) -> list[str | Path]:
        return [self.marker["fingerprint"]]

    def open_weights(self, seed: int = 0) -> tuple[Architecture, Reader]:
        arch = replace(self.architecture, tied=self.marker["tied"])
        fix = "convert the model again"
        if differing := parameter_shapes(arch).keys() ^ self.marker["checksums"].keys():
            raise ModelError(f"config.json and the weights disagree on {min(differing)}; {fix}")

        def read(parameter: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
            folder = files.as_path(self.name) / "params" / parameter
            try:
                stored = arrays.load_array(
                    folder, "value", self.marker["checksums"][parameter], fix
                )
            except StorageError as error:  # one model's files, not the workdir's
                raise ModelError(str(error)) from error
            if stored.shape != shape:
                raise ModelError(
                    f"misshapen tensor {parameter}: {stored.shape}, not {shape}; {fix}"
                )
            result = aligned_empty(shape, dtype)
            result[...] = stored
            return result

        return arch, read


def find(name: str, online: bool) -> Converted | None:
    if files.is_remote(name) and not online:
        raise ModelError(NOT_ON_DISK)
    if files.is_remote(name) and not name.startswith("gs://"):
        raise ModelError("that is an address; give a hub id (org/name), a folder or a gs:// path")
    if marker := read_marker(name):
        return Converted(name, local_description(name, marker), (), marker["revision"], marker)
    return None


def read_marker(name: str | epath.Path) -> dict[str, Any] | None:
    """What a conversion recorded, or None where the folder is not a converted checkpoint."""
    folder = files.as_path(name)
    try:
        if not files.exists(folder / MARKER):
            if files.exists(folder / "params"):
                raise ModelError("its conversion did not finish; run --mode=convert again")
            return None
        marker = files.read_json(folder / MARKER)
        version = marker["format_version"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ModelError(
            f"{MARKER} cannot be read ({one_line(error)}); check the path, or convert it again"
        ) from error
    if version != FORMAT_VERSION:
        raise ModelError(f"it has format version {version}; upgrade permsnr_jax to open it")
    return marker


def write(
    target: epath.Path,
    description: dict[str, Path],
    arch: Architecture,
    read: Reader,
    dtype: np.dtype,
    origin: dict[str, Any],
) -> None:
    """An earlier conversion stays until the whole source has been read."""
    if not files.exists(target / MARKER):
        _refuse_other_files(target, description, arch)
        return _write(target, description, arch, read, dtype, origin)
    with tempfile.TemporaryDirectory() as scratch:
        remote = files.is_remote(target)
        staged = files.as_path(scratch) if remote else target.with_name(target.name + files.PARTIAL)
        try:
            _write(staged, description, arch, read, dtype, origin)
            files.remove(target / MARKER)
            files.remove(target / "params")
            with files.writing(target):
                for name in sorted(files.listing(staged), key=lambda name: name == MARKER):
                    if not remote:
                        os.replace(staged / name, target / name)
                    elif name == "params":
                        files.copy_folder(staged / name, target / name)
                    else:
                        files.write_file(target / name, files.read_bytes(staged / name))
        finally:
            files.remove(staged)


def _refuse_other_files(
    target: epath.Path, description: dict[str, Path], arch: Architecture
) -> None:
    """Refuses to overwrite files, unless an unfinished conversion may have left them."""
    for name in files.listing(target / "params"):
        if not name.startswith(tuple(parameter_shapes(arch))):
            raise in_the_way(target / "params")
    for name, path in description.items():
        if content(target / name) not in (None, path.read_bytes()):
            raise in_the_way(target / name)


def _write(
    target: epath.Path,
    description: dict[str, Path],
    arch: Architecture,
    read: Reader,
    dtype: np.dtype,
    origin: dict[str, Any],
) -> None:
    """One parameter is in memory at a time. The marker goes last: it says that all is there."""
    files.remove(target / MARKER)
    files.remove(target / "params")
    checksums = {}
    for name, shape in parameter_shapes(arch).items():
        parameter = read(name, shape, dtype)
        checksums[name] = arrays.checksum(parameter)
        arrays.save_arrays(target / "params" / name, {"value": parameter})
    for name, path in description.items():
        files.write_file(target / name, path.read_bytes())
    content = json.dumps([origin["source_fingerprint"], checksums], sort_keys=True)
    files.write_json(
        target / MARKER,
        {
            "format_version": FORMAT_VERSION,
            **origin,
            "fingerprint": hashlib.sha256(content.encode()).hexdigest(),
            "dtype": dtype.name,
            "tied": arch.tied,
            "checksums": checksums,
        },
    )


def local_description(name: str, marker: dict[str, Any]) -> Path:
    """A local folder with the tokenizer and configs: transformers cannot read a bucket."""
    folder = files.as_path(name)
    if not files.is_remote(folder):
        return Path(folder)
    key = hashlib.sha256(f"{name} {marker['fingerprint']}".encode()).hexdigest()
    local = files.cache_folder() / "converted" / key
    for file in {*DESCRIPTION_FILES, *VOCABULARY_FILES}.intersection(files.listing(folder)):
        files.write_file(files.as_path(local / file), files.read_bytes(folder / file))
    return local
