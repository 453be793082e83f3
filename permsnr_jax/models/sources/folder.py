"""A folder as transformers saves it, and the many that training leaves."""

import glob
import os
from pathlib import Path

from permsnr_jax.errors import ModelError
from permsnr_jax.io import files
from permsnr_jax.models.catalog import run_and_step
from permsnr_jax.models.checkpoint import (
    ADAPTER_CONFIG,
    SHARD,
    SINGLE,
    Checkpoint,
    training_step,
    weight_files,
)


def find(name: str) -> Checkpoint:
    folder = Path(files.as_path(name))
    if not folder.is_dir():
        raise ModelError(
            "not found: no such folder; give a hub id (org/name) or a checkpoint's folder"
        )
    names = os.listdir(folder)
    if SINGLE in names and any(map(SHARD.fullmatch, names)):
        raise ModelError(
            f"it has both {SINGLE} and shards, which two saves have left; remove the older ones"
        )
    if "config.json" not in names and (inside := _checkpoints_in(name)):
        raise ModelError(f"it holds a run's checkpoints; give one of them, such as {inside[-1]}")
    stored = weight_files(folder, names)
    for file in stored:
        if not (folder / file).exists():
            raise ModelError(f"{file} is missing, though the index names it; download it again")
    return Checkpoint(name, folder, stored, None)


def expanded(name: str) -> list[str]:
    """The checkpoints that a pattern or a Trainer's output folder stands for, in step order."""
    found = []
    path = os.path.expanduser(name)
    for match in [name] if os.path.exists(path) else _in_step_order(path):
        inside = _checkpoints_in(match)
        described = (Path(match, file).expanduser() for file in (ADAPTER_CONFIG, SINGLE))
        is_model = any(map(Path.exists, described)) or _has_shards(match)
        found += [*inside, match] if is_model or not inside else inside
    return found or [name]


def _has_shards(name: str) -> bool:
    return any(map(SHARD.fullmatch, (path.name for path in Path(name).expanduser().glob("*"))))


def _checkpoints_in(name: str) -> list[str]:
    found = _in_step_order(os.path.join(glob.escape(os.path.expanduser(name)), "checkpoint-[0-9]*"))
    return [os.path.join(name, os.path.basename(path)) for path in found]


def _in_step_order(pattern: str) -> list[str]:
    def place(path: str) -> tuple[str, int, str]:
        run, named = run_and_step(path)
        run = os.path.dirname(run) if named is None else run
        return run, training_step(path, Path(path)) or 0, path

    return sorted(filter(os.path.isdir, glob.glob(pattern)), key=place)
