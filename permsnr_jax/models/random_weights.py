"""Untrained weights, for twins and benchmarks."""

import zlib

import numpy as np

from permsnr_jax.models.architecture import Architecture
from permsnr_jax.models.placement import Reader, aligned_empty

_PIECE = 1 << 22


def random_reader(arch: Architecture, seed: int, spread: float = 0.02) -> Reader:
    """Normal matrices, zero biases and unit norm gains, as a fresh model has."""

    def read(name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        parameter = aligned_empty(shape, dtype)
        if name.endswith("bias"):
            parameter[...] = 0
        elif name.endswith("norm.weight"):
            parameter[...] = 1 - arch.gain_offset
        else:
            generator = np.random.default_rng([seed, zlib.crc32(name.encode())])
            flat = parameter.reshape(-1)
            for start in range(0, flat.size, _PIECE):
                piece = flat[start : start + _PIECE]
                piece[...] = generator.standard_normal(piece.size, np.float32) * np.float32(spread)
        return parameter

    return read
