"""The tensors in safetensors files, by their names without any wrapper's prefix."""

import functools
import hashlib
import json
import math
import re
import zlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from permsnr_jax.errors import ModelError, one_line
from permsnr_jax.io.files import read_into
from permsnr_jax.io.machine import usable_cores

HEAD = "lm_head.weight"
TRAINING_WRAPPERS = r"^(?:(?:_orig_mod|module)\.)+"  # of torch.compile and DistributedDataParallel

_WRAPPERS = re.compile(
    r"^(?:(?:model|transformer|language_model|gpt_neox|base_model|module|_orig_mod)\.)+|_orig_mod\."
)
# Image encoders, and buffers that older versions of transformers saved.
_NOT_TEXT_WEIGHTS = re.compile(
    r"^(?:vision_tower|vision_model|multi_modal_projector)\.|rotary_emb\.inv_freq$"
    r"|\.(?:attn|attention)\.(?:masked_)?bias$"
)
_ELEMENTS_PER_CHECKSUM = 1 << 22  # stored digests depend on it
_FLOATS = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32, "F64": np.float64}
_BYTE_FLOATS = {"F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E8M0": ml_dtypes.float8_e8m0fnu}
ORIGINAL_OR_SERVED = "use the unquantised original, or serve it and name it as server:NAME"


def plain_name(stored_name: str) -> str:
    return re.sub(r"^embed_out\.", "lm_head.", _WRAPPERS.sub("", stored_name))


def is_text_weight(stored_name: str) -> bool:
    return not _NOT_TEXT_WEIGHTS.search(plain_name(stored_name))


@dataclass(frozen=True)
class Stored:
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        length, *others = self.shape or (1,)
        stop = length if stop is None else stop
        if not (dtype := (_FLOATS | _BYTE_FLOATS).get(self.dtype)):
            with safe_open(self.file, "numpy") as file:
                whole = (
                    file.get_slice(self.name) if self.shape else file.get_tensor(self.name)[None]
                )
                return whole[start:stop]
        rows = np.empty((min(stop, length) - start, *others), dtype)
        self.fill(rows, start)
        return rows

    def fits(self, rows: np.ndarray) -> bool:
        return rows.dtype == _FLOATS.get(self.dtype, object) and rows.flags.c_contiguous

    def fill(self, rows: np.ndarray, start: int) -> None:
        """safetensors' own reader holds the interpreter's lock, and copies twice."""
        place = _data_starts(self.file, self.file.stat().st_ctime_ns)[self.name]
        with self.file.open("rb", buffering=0) as file:
            read_into(rows, file.fileno(), place + start * rows[:1].nbytes)

    def checksums(self) -> list[int]:
        """Checksums of its values, equal for bfloat16 and for a copy widened from bfloat16."""
        length = math.prod(self.shape[:1])
        found = []
        rows = max(_ELEMENTS_PER_CHECKSUM // max(math.prod(self.shape[1:]), 1), 1)
        for start in range(0, length, rows):
            piece = self.read(start, min(start + rows, length))
            if piece.dtype != ml_dtypes.bfloat16:
                narrow = piece.astype(ml_dtypes.bfloat16)
                piece = piece.astype(np.float32)
                piece = narrow if np.array_equal(narrow, piece) else piece
            found.append(zlib.crc32(piece.view(np.uint8).data))
        return found


class Derived(NamedTuple):
    """A tensor that is worked out from stored ones, a few rows at a time."""

    shape: tuple[int, ...]
    read: Callable[[int, int], np.ndarray]


Tensor = Stored | Derived


@functools.lru_cache(64)
def _data_starts(path: Path, changed: int) -> dict[str, int]:
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        return {name: file.tell() + entry["data_offsets"][0] for name, entry in header.items()}


def weights_digest(files: Sequence[Path]) -> str:
    """The same for equal weights, however they were sharded, wrapped or tied when saved."""
    stored = [tensor for path in files for tensor in _tensors_in(path)]
    with ThreadPoolExecutor(min(usable_cores(), 4)) as pool:
        checksums = list(pool.map(Stored.checksums, stored))
    found: dict[str, list[int]] = {}
    for stored_tensor, tensor_checksums in zip(stored, checksums, strict=True):
        found.setdefault(plain_name(stored_tensor.name), []).extend(tensor_checksums)
    if list(found.values()).count(found.get(HEAD, [])) > 1:
        found.pop(HEAD, None)
    return hashlib.sha256(json.dumps(found, sort_keys=True).encode()).hexdigest()


def read_headers(files: Sequence[Path]) -> dict[str, Stored]:
    found: dict[str, Stored] = {}
    for stored in (tensor for path in files for tensor in _tensors_in(path)):
        if (plain := plain_name(stored.name)) in found:
            raise ModelError(
                f"repeated tensor {stored.name}; keep one copy of it in the checkpoint"
            )
        found[plain] = stored
    return found


def refuse_narrow(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if isinstance(tensor, Stored) and tensor.dtype not in _FLOATS:
            raise ModelError(
                f"the checkpoint is quantised ({tensor.name} is {tensor.dtype}) in a way that is "
                f"not read; {ORIGINAL_OR_SERVED}"
            )


def _tensors_in(path: Path) -> list[Stored]:
    try:
        with safe_open(path, "numpy") as file:
            slices = {name: file.get_slice(name) for name in filter(is_text_weight, file.keys())}
            return [Stored(path, n, tuple(s.get_shape()), s.get_dtype()) for n, s in slices.items()]
    except (SafetensorError, OSError) as error:
        raise ModelError(
            f"{path.name} is truncated or damaged ({one_line(error)}); "
            f"delete {path.resolve()} and download it again"
        ) from error
