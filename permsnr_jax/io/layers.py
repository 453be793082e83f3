"""States that are too large for memory, in a scratch file that is read a layer at a time."""

import math
import os
import tempfile
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from permsnr_jax.io import files

MOST_IN_MEMORY = 2 << 30  # bytes


class LayerFile:
    """Stands in for a float32 array [problems, orderings, layers, width]. The file has no name."""

    def __init__(self, shape: tuple[int, ...], folder: Path) -> None:
        self.shape = shape
        self._folder = files.as_path(folder)
        with files.writing(self._folder):
            folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def __setitem__(self, prompt: tuple[int, int], by_layer: np.ndarray) -> None:
        problems, orderings, _, width = self.shape
        with files.writing(self._folder):
            for layer, vector in enumerate(by_layer):
                row = (layer * problems + prompt[0]) * orderings + prompt[1]
                if os.pwrite(self._file.fileno(), vector.tobytes(), 4 * width * row) < 4 * width:
                    raise OSError("the disk is full")

    def __getitem__(self, index: tuple[Any, Any, int | slice]) -> np.ndarray:
        problems, orderings, layers, width = self.shape
        if isinstance(chosen := range(layers)[index[2]], range):
            return np.stack([self[*index[:2], layer] for layer in chosen], 2)
        size = math.prod(shape := (problems, orderings, width))
        with files.reading(self._folder):
            self._file.seek(4 * size * chosen)
            return np.fromfile(self._file, np.float32, size).reshape(shape)[index[:2]]


States = np.ndarray | LayerFile


def empty_states(shape: tuple[int, ...], folder: Path) -> States:
    is_small = 4 * math.prod(shape) <= MOST_IN_MEMORY
    return np.empty(shape, np.float32) if is_small else LayerFile(shape, folder)
