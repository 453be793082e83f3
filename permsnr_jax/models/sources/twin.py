"""Untrained weights, for twins and benchmarks."""

import functools
import zlib
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from permsnr_jax.models.architecture import Architecture
from permsnr_jax.models.checkpoint import Checkpoint
from permsnr_jax.models.placement import Reader, aligned_empty

PREFIX = "random:"

_PIECE = 4_194_301  # a prime, so that no two rows of a repeating matrix are equal


@dataclass(frozen=True)
class Twin(Checkpoint):
    """The same architecture and tokenizer, with random weights."""

    original: Checkpoint

    is_twin: ClassVar[bool] = True

    @classmethod
    def of(cls, original: Checkpoint) -> "Twin":
        shared: dict[str, Any] = {"borrowed": original.borrowed}
        shared |= {"asked_backend": original.asked_backend, "reads_sets": original.reads_sets}
        return cls(original.name, original.folder, (), original.commit, original, **shared)

    @property
    def made_from(self) -> str | None:
        return self.original.made_from

    @property
    def built_on(self) -> Checkpoint:
        return self.original

    @functools.cached_property
    def fingerprint(self) -> str:
        return self.original.fingerprint

    @functools.cached_property
    def weights(self) -> str:
        return PREFIX + self.fingerprint

    def open_weights(self, seed: int = 0) -> tuple[Architecture, Reader]:
        spread = (self.config.get("text_config") or self.config).get("initializer_range", 0.02)
        return self.architecture, random_reader(self.architecture, seed, spread)


def random_reader(
    arch: Architecture, seed: int, spread: float = 0.02, repeating: bool = False
) -> Reader:
    """Normal matrices, zero biases and unit norm gains, as a fresh model has.

    Numbers that are `repeating` serve for timing, and take seconds to make instead of minutes.
    """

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
                if repeating and start:
                    piece[...] = flat[: piece.size]
                else:
                    normal = generator.standard_normal(piece.size, np.float32)
                    piece[...] = normal * np.float32(spread)
        return parameter

    return read
