"""States that are too large for memory, in a scratch file that is read a layer at a time."""

import math
import os
import tempfile
import weakref
from pathlib import Path

import numpy as np

from permsnr_jax.io import files

MOST_IN_MEMORY = 4 << 30  # bytes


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

    def __getitem__(self, index: tuple[slice, slice, int]) -> np.ndarray:
        """Threads may call it at once."""
        problems, orderings, _, width = self.shape
        layer = np.empty((problems, orderings, width), np.float32)
        with files.reading(self._folder):
            files.read_into(layer, self._file.fileno(), layer.nbytes * index[2])
        return layer[index[:2]]


States = np.ndarray | LayerFile


def empty_states(shape: tuple[int, ...], folder: Path) -> States:
    """Each layer lies in one piece."""
    if 4 * math.prod(shape) > MOST_IN_MEMORY:
        return LayerFile(shape, folder)
    problems, orderings, layers, width = shape
    return np.moveaxis(np.empty((layers, problems, orderings, width), np.float32), 0, 2)
