"""A folder as transformers saves it."""

import os
from pathlib import Path

from permsnr_jax.errors import ModelError
from permsnr_jax.io import files
from permsnr_jax.models.checkpoint import Checkpoint, weight_files


def find(name: str) -> Checkpoint:
    folder = Path(files.as_path(name))
    if not folder.is_dir():
        raise ModelError(
            "not found: no such folder; give a hub id (org/name) or a checkpoint's folder"
        )
    stored = weight_files(folder, os.listdir(folder))
    for file in stored:
        if not (folder / file).exists():
            raise ModelError(f"{file} is missing, though the index names it; download it again")
    return Checkpoint(name, folder, stored, None)
