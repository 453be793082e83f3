"""Reading Hugging Face safetensors into the decoder's parameters."""

import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches NumPy the bfloat16 that safetensors asks it for)
import numpy as np
from safetensors import SafetensorError, safe_open

from permsnr_jax.errors import ModelError, one_line
from permsnr_jax.models.architecture import Architecture
from permsnr_jax.models.families import FAMILIES
from permsnr_jax.models.placement import aligned_empty, parameter_shapes

_WRAPPERS = re.compile(r"^(?:(?:model|transformer|language_model)\.)+")
# Gemma 3's image encoder, and buffers that older versions of transformers saved.
_NOT_TEXT_WEIGHTS = re.compile(
    r"^(?:vision_tower|multi_modal_projector)\.|rotary_emb\.inv_freq$|\.attn\.(?:masked_)?bias$"
)
_FLOATS = ("BF16", "F16", "F32", "F64")
_ELEMENTS_PER_READ = 1 << 22
_READERS = 4


def is_text_weight(stored_name: str) -> bool:
    return not _NOT_TEXT_WEIGHTS.search(_WRAPPERS.sub("", stored_name))


@dataclass(frozen=True)
class _Stored:
    file: Path
    name: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Origin:
    """Where one layer of a parameter comes from."""

    name: str
    shape: tuple[int, ...]
    transposed: bool = False
    third: int | None = None  # of three fused modules


def origins(arch: Architecture, name: str, shape: tuple[int, ...]) -> Iterator[Origin]:
    family, in_block = FAMILIES[arch.family], name.startswith("blocks.")
    module, _, leaf = name.removeprefix("blocks.").partition(".")
    pattern = f"{family.names[module]}.{leaf or 'weight'}"
    if not in_block:
        yield Origin(pattern, shape)
        return
    stored = shape[:0:-1] if family.transposed else shape[1:]
    third = family.fused.index(module) if module in family.fused else None
    if third is not None:
        stored = (*stored[:-1], 3 * stored[-1])
    for layer in range(arch.layers):
        yield Origin(pattern.format(layer), stored, family.transposed, third)


class SafetensorsReader:
    """Checks every name, shape and dtype on opening, before a weight is read."""

    def __init__(self, files: Sequence[Path], arch: Architecture) -> None:
        self._stored = _read_headers(files)
        # A stored output head wins over a config that says tied.
        self.arch = replace(arch, tied=False) if "lm_head.weight" in self._stored else arch
        self._check()

    def __call__(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        parameter = aligned_empty(shape, dtype)
        layers = parameter if name.startswith("blocks.") else parameter[None]
        with ThreadPoolExecutor(_READERS) as pool:
            reads = []
            for origin, target in zip(origins(self.arch, name, shape), layers, strict=True):
                target = target.T if origin.transposed else target
                rows = max(1, _ELEMENTS_PER_READ // target[0].size) if target.ndim > 1 else 1 << 30
                reads += [
                    pool.submit(self._read_rows, origin, start, rows, target)
                    for start in range(0, len(target), rows)
                ]
        for read in reads:
            read.result()
        return parameter

    def _read_rows(self, origin: Origin, start: int, rows: int, target: np.ndarray) -> None:
        stored = self._stored[origin.name]
        # Reopened for each piece: the pages of an open file count as resident memory.
        with safe_open(stored.file, "numpy") as file:
            piece = file.get_slice(stored.name)[start : min(start + rows, stored.shape[0])]
        if origin.third is not None:
            piece = np.split(piece, 3, axis=-1)[origin.third]
        target[start : start + rows] = piece

    def _check(self) -> None:
        expected = {
            origin.name: origin.shape
            for name, shape in parameter_shapes(self.arch).items()
            for origin in origins(self.arch, name, shape)
        }
        fix = "check that config.json and the weights come from the same checkpoint"
        if missing := expected.keys() - self._stored.keys():
            raise ModelError(f"missing tensor {_some(missing)}; {fix}")
        if unknown := self._stored.keys() - expected.keys():
            raise ModelError(f"unknown tensor {_some(unknown)}; {fix}")
        for name, shape in expected.items():
            if self._stored[name].shape != shape:
                raise ModelError(
                    f"misshapen tensor {name}: it has shape {self._stored[name].shape} where "
                    f"config.json implies {shape}; {fix}"
                )


def _read_headers(files: Sequence[Path]) -> dict[str, _Stored]:
    found: dict[str, _Stored] = {}
    for path in files:
        try:
            with safe_open(path, "numpy") as file:
                slices = {
                    name: file.get_slice(name) for name in filter(is_text_weight, file.keys())
                }
                headers = {name: (s.get_dtype(), s.get_shape()) for name, s in slices.items()}
        except (SafetensorError, OSError) as error:
            raise ModelError(
                f"{path.name} is truncated or damaged ({one_line(error)}); "
                f"delete {path.resolve()} and download it again"
            ) from error
        for name, (dtype, shape) in headers.items():
            if dtype not in _FLOATS:
                raise ModelError(
                    f"the checkpoint is quantised ({name} is {dtype}); use the unquantised original"
                )
            plain = _WRAPPERS.sub("", name)
            if plain in found:
                raise ModelError(f"repeated tensor {name}; keep one copy of it in the checkpoint")
            found[plain] = _Stored(path, name, tuple(shape))
    return found


def _some(names: Iterable[str]) -> str:
    first, *others = sorted(names)
    return f"{first} and {len(others)} more" if others else first
