"""Weights that are published in FP8 or MXFP4. They are widened as they are read."""

import functools
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

from permsnr_jax.errors import ModelError
from permsnr_jax.models.tensors import ORIGINAL_OR_SERVED, Derived, Stored, Tensor, refuse_narrow

_METHODS = ("fp8", "mxfp4")
_SCALES = "_scale_inv"
_POWERS_OF_TWO = ("U8", "F8_E8M0")  # scales that hold only an exponent
_FP4_BLOCK = 32  # values that share a power of two


def quantisation(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The quantisation section of config.json, if any. Refuses a form that cannot be widened."""
    sections = config, config.get("text_config") or {}
    given = (s.get(key) for s in sections for key in ("quantization_config", "quantization"))
    found: Any = next(filter(None, given), {})
    method = found.get("quant_method") if isinstance(found, dict) else None
    if found and method not in _METHODS:
        raise ModelError(
            f"the checkpoint is quantised ({method or 'in an unknown way'}), and only the methods "
            f"fp8 and mxfp4 are read; {ORIGINAL_OR_SERVED}"
        )
    return found


def widened(stored: Mapping[str, Stored], form: Mapping[str, Any]) -> dict[str, Tensor]:
    """Each quantised tensor takes the place of its values and its scales."""
    tensors: dict[str, Tensor] = dict(stored)
    for name, values in stored.items() if form else ():
        stem = name.removesuffix("_blocks")
        if values.dtype == "U8" and (scales := stored.get(f"{stem}_scales")):
            if values.shape != (*scales.shape, _FP4_BLOCK // 2) or len(values.shape) != 4:
                raise _misshapen(scales)
            experts, outputs, blocks, _ = values.shape
            shape = experts, blocks * _FP4_BLOCK, outputs
            del tensors[name], tensors[f"{stem}_scales"]
            tensors[stem] = Derived(shape, functools.partial(_from_mxfp4, values, scales))
        elif values.dtype == "F8_E4M3":
            if not (scales := stored.get(name + _SCALES)):
                raise ModelError(
                    f"{values.name} is F8_E4M3, and has no {_SCALES} tensor beside it; "
                    f"{ORIGINAL_OR_SERVED}"
                )
            if scales.dtype not in _POWERS_OF_TWO:
                refuse_narrow([scales])
            block = _block(values, scales, form.get("weight_block_size"))
            del tensors[name + _SCALES]
            tensors[name] = Derived(
                values.shape, functools.partial(_from_fp8, values, scales, block)
            )
        elif name.endswith("activation_scale"):  # activations stay in the run's dtype
            del tensors[name]
    return tensors


def _from_mxfp4(blocks: Stored, scales: Stored, start: int, stop: int) -> np.ndarray:
    """A byte holds two values, the first in its low half. Unquantised, the inputs come first."""
    halves = np.arange(256, dtype=np.uint8)[:, None] >> np.array([0, 4], np.uint8) & 15
    packed = blocks.read(start, stop)
    values = halves.view(ml_dtypes.float4_e2m1fn).astype(np.float32).take(packed, axis=0)
    values *= (
        scales.read(start, stop).view(ml_dtypes.float8_e8m0fnu).astype(np.float32)[..., None, None]
    )
    return values.reshape(*packed.shape[:2], -1).swapaxes(1, 2)


def _block(values: Stored, scales: Stored, stated: Any) -> tuple[int, ...]:
    """How many values share a scale, along each axis. The last blocks may be cut short."""
    matrix = values.shape[-2:]
    experts = values.shape[:-2]
    if stated and (np.shape(stated) != (2,) or min(stated) < 1):
        raise ModelError(f"weight_block_size is {stated}; give rows and columns in config.json")
    for block in (matrix, *([stated] if stated else [])):
        counts = (
            *experts,
            *(-(-size // block_size) for size, block_size in zip(matrix, block, strict=True)),
        )
        if np.prod(scales.shape) == np.prod(counts) and (block is matrix or scales.shape == counts):
            return (*(1 for _ in experts), *block)
    raise _misshapen(scales)


def _from_fp8(
    values: Stored, scales: Stored, block: tuple[int, ...], start: int, stop: int
) -> np.ndarray:
    counts = [-(-size // block_size) for size, block_size in zip(values.shape, block, strict=True)]
    factors = scales.read()
    if scales.dtype in _POWERS_OF_TWO:
        factors = factors.view(ml_dtypes.float8_e8m0fnu)
    factors = factors.astype(np.float32).reshape(counts)
    places = [np.arange(start, stop), *map(np.arange, values.shape[1:])]
    for axis, size in enumerate(block):
        factors = factors.take(places[axis] // size, axis)
    return values.read(start, stop).astype(np.float32) * factors


def _misshapen(scales: Stored) -> ModelError:
    return ModelError(
        f"misshapen tensor {scales.name}: it does not fit its weights; download it again"
    )
