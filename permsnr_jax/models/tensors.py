"""The tensors in safetensors files, by their names without any wrapper's prefix."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches NumPy the bfloat16 that safetensors asks it for)
import numpy as np
from safetensors import SafetensorError, safe_open

from permsnr_jax.errors import ModelError, one_line

TRAINING_WRAPPERS = r"^(?:(?:_orig_mod|module)\.)+"  # of torch.compile and DistributedDataParallel

_WRAPPERS = re.compile(
    r"^(?:(?:model|transformer|language_model|gpt_neox|base_model|module|_orig_mod)\.)+|_orig_mod\."
)
# Image encoders, and buffers that older versions of transformers saved.
_NOT_TEXT_WEIGHTS = re.compile(
    r"^(?:vision_tower|multi_modal_projector)\.|rotary_emb\.inv_freq$"
    r"|\.(?:attn|attention)\.(?:masked_)?bias$"
)
_FLOATS = ("BF16", "F16", "F32", "F64")


def plain_name(stored_name: str) -> str:
    return re.sub(r"^embed_out\.", "lm_head.", _WRAPPERS.sub("", stored_name))


def is_text_weight(stored_name: str) -> bool:
    return not _NOT_TEXT_WEIGHTS.search(plain_name(stored_name))


@dataclass(frozen=True)
class Stored:
    file: Path
    name: str
    shape: tuple[int, ...]

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        # Reopened for each piece: the pages of an open file count as resident memory.
        with safe_open(self.file, "numpy") as file:
            return file.get_slice(self.name)[start : self.shape[0] if stop is None else stop]


def read_headers(files: Sequence[Path]) -> dict[str, Stored]:
    found: dict[str, Stored] = {}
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
            if (plain := plain_name(name)) in found:
                raise ModelError(f"repeated tensor {name}; keep one copy of it in the checkpoint")
            found[plain] = Stored(path, name, tuple(shape))
    return found
