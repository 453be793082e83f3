"""Reading Hugging Face safetensors into the decoder's parameters."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from permsnr_jax.errors import ModelError
from permsnr_jax.models.architecture import Architecture
from permsnr_jax.models.families import FAMILIES
from permsnr_jax.models.lora import Lora
from permsnr_jax.models.placement import aligned_empty, parameter_shapes
from permsnr_jax.models.quantised import widened
from permsnr_jax.models.stored_experts import by_expert, respelt
from permsnr_jax.models.tensors import HEAD, Stored, read_headers, refuse_narrow

ELEMENTS_PER_READ = 1 << 22  # a large tensor is read in pieces of about this size
_READERS = 8


@dataclass(frozen=True)
class Origin:
    """Where one layer of a parameter comes from."""

    name: str
    shape: tuple[int, ...]
    transposed: bool = False
    part: tuple[int, int, int] | None = None  # of fused outputs: start, stop, and how they repeat


def _is_of_experts(arch: Architecture, name: str) -> bool:
    return bool(arch.experts) and name.startswith(("blocks.gate.", "blocks.up.", "blocks.down."))


def origins(arch: Architecture, name: str, shape: tuple[int, ...]) -> Iterator[Origin]:
    family = FAMILIES[arch.family]
    in_block = name.startswith("blocks.")
    module, _, leaf = name.removeprefix("blocks.").partition(".")
    pattern = f"{family.names[module]}.{leaf or 'weight'}"
    if module == "sinks":
        pattern = family.names[module]
    if _is_of_experts(arch, name):
        yield from (Origin(pattern.format(*place), shape[2:]) for place in np.ndindex(shape[:2]))
        return
    if not in_block:
        yield Origin(pattern, shape)
        return
    stored = shape[1:]
    part = None
    for group in (group for group in family.fused if module in group):
        sizes = [parameter_shapes(arch)[f"blocks.{member}.weight"][1] for member in group]
        stored = (sum(sizes), *stored[1:])
        sizes = [arch.head_width] * len(group) if family.fused_by_head else sizes
        start = sum(sizes[: group.index(module)])
        part = start, start + sizes[group.index(module)], sum(sizes)
    stored = stored[::-1] if family.transposed else stored
    for layer in range(arch.layers):
        yield Origin(pattern.format(layer), stored, family.transposed, part)


class SafetensorsReader:
    """Checks every name, shape and dtype on opening, before a weight is read."""

    def __init__(
        self,
        files: Sequence[Path],
        arch: Architecture,
        lora: Lora | None = None,
        quantisation: Mapping[str, Any] | None = None,
    ) -> None:
        self._lora = lora or Lora({}, {})
        self._stored = widened(read_headers(files), quantisation or {})
        refuse_narrow(self._stored.values())
        if arch.experts:
            self._stored = by_expert(self._stored, FAMILIES[arch.family].interleaved_experts)
            self._lora = Lora(
                {respelt(name): update for name, update in self._lora.updates.items()},
                {respelt(name): tensor for name, tensor in self._lora.replacements.items()},
            )
        embedding = f"{FAMILIES[arch.family].names['embedding']}.weight"
        if arch.tied and embedding not in self._stored and HEAD in self._stored:
            self._stored[embedding] = self._stored.pop(HEAD)
        if arch.tied and embedding in self._stored and self._lora.changes(embedding, HEAD):
            self._stored.setdefault(HEAD, self._stored[embedding])  # the adapter unties the two
        self._stored |= self._lora.replacements
        # A stored output head wins over a config that says tied.
        self.arch = replace(arch, tied=False) if HEAD in self._stored else arch
        self._check()

    @property
    def is_exact_in_bfloat16(self) -> bool:
        kinds = {isinstance(stored, Stored) and stored.dtype for stored in self._stored.values()}
        return kinds == {"BF16"} and not self._lora.updates

    def __call__(
        self, name: str, shape: tuple[int, ...], dtype: np.dtype, layer: int | None = None
    ) -> np.ndarray:
        """With `layer`, only that one of a parameter's layers is read."""
        parameter = aligned_empty(shape if layer is None else (1, *shape[1:]), dtype)
        of_experts = _is_of_experts(self.arch, name)
        layers = parameter if name.startswith("blocks.") else parameter[None]
        layers = parameter.reshape(-1, *shape[2:]) if of_experts else layers
        sources = itertools.islice(
            origins(self.arch, name, shape), (layer or 0) * len(layers), None
        )
        with ThreadPoolExecutor(_READERS) as pool:
            reads = []
            for target, origin in zip(layers, sources, strict=layer is None):
                target = target.T if origin.transposed else target
                rows = max(1, ELEMENTS_PER_READ // target[0].size) if target.ndim > 1 else 1 << 30
                rows = len(target) if of_experts else rows  # an expert is read whole anyway
                reads += [
                    pool.submit(self._read_rows, origin, start, rows, target)
                    for start in range(0, len(target), rows)
                ]
        for read in reads:
            read.result()
        return parameter

    def _read_rows(self, origin: Origin, start: int, rows: int, target: np.ndarray) -> None:
        stop = min(start + rows, len(target))
        picked = None
        first, last = start, stop
        if origin.part:
            places = np.arange(origin.shape[-1 if origin.transposed else 0]) % origin.part[2]
            picked = np.flatnonzero((origin.part[0] <= places) & (places < origin.part[1]))
            if not origin.transposed or target.ndim == 1:
                first, last = int(picked[start]), int(picked[stop - 1]) + 1
                picked = picked[start:stop] - first
        stored = self._stored[origin.name]
        update = self._lora.updates.get(origin.name)
        if isinstance(stored, Stored) and stored.fits(target) and not (origin.part or update):
            return stored.fill(target[start:stop], start)
        piece = stored.read(first, last)
        if update:
            piece = piece.astype(np.float32) + update.rows(first, last, origin.transposed)
        if picked is not None:
            piece = piece.take(picked, -1 if origin.transposed else 0)
        target[start:stop] = piece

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
        transposed = FAMILIES[self.arch.family].transposed
        self._lora.check(expected, lambda name: transposed and name != HEAD)


def _some(names: Iterable[str]) -> str:
    first, *others = sorted(names)
    return f"{first} and {len(others)} more" if others else first
