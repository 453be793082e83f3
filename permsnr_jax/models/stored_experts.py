"""Splits a tensor that holds all experts, as some checkpoints have, into one for each expert."""

import functools
import re
from collections.abc import Mapping

import numpy as np

from permsnr_jax.errors import ModelError
from permsnr_jax.models.tensors import Derived, Tensor

_RESPELT = {
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.mlp\.router(?:\.layer)?\.": ".mlp.gate.",
    r"\.input_linear\.weight$": ".experts.gate_up_proj",
    r"\.output_linear\.weight$": ".experts.down_proj",
}
_OF_ALL = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(_bias)?")


def respelt(name: str) -> str:
    for spelling, usual in _RESPELT.items():
        name = re.sub(spelling, usual, name)
    return name


def by_expert(stored: Mapping[str, Tensor], interleaved: bool) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for stored_name, tensor in stored.items():
        name = respelt(stored_name)
        found = _OF_ALL.fullmatch(name)
        is_whole = found and len(tensor.shape) == (2 if found[3] else 3)
        parts = _parts(found, tensor, interleaved) if found and is_whole else {name: tensor}
        if repeated := parts.keys() & tensors.keys():
            raise ModelError(
                f"repeated tensor {min(repeated)}; keep one copy of it in the checkpoint"
            )
        tensors |= parts
    return tensors


def _parts(name: re.Match[str], whole: Tensor, interleaved: bool) -> dict[str, Tensor]:
    experts, *shape = whole.shape
    outputs, *inputs = shape[::-1] if interleaved else shape
    picks = {"down": slice(None)}
    if name[2] == "gate_up" and interleaved:
        picks = {"gate": slice(0, None, 2), "up": slice(1, None, 2)}
    elif name[2] == "gate_up":
        picks = {"gate": slice(outputs // 2), "up": slice(outputs // 2, None)}

    def read(expert: int, pick: slice, start: int, stop: int) -> np.ndarray:
        matrix = whole.read(expert, expert + 1)[0]
        return (matrix.T if interleaved else matrix)[pick][start:stop]

    return {
        f"{name[1]}.{expert}.{module}_proj.{'bias' if name[3] else 'weight'}": Derived(
            (len(range(outputs)[pick]), *inputs), functools.partial(read, expert, pick)
        )
        for expert in range(experts)
        for module, pick in picks.items()
    }
