"""The plain model that the engine is compared with: a whole sequence at a time, layer by layer."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from permsnr_jax.backend import Request
from permsnr_jax.engine.shapes import round_up
from permsnr_jax.engine.verify import plain_layer as plain
from permsnr_jax.engine.verify.plain_layer import RUN, Layout
from permsnr_jax.models.architecture import Architecture
from permsnr_jax.models.decoder import Block, Decoder

_HEAD_ROWS = 1 << 14


class PlainRun:
    """A prompt with the response `fed` to it and each continuation, as branches of one sequence."""

    def __init__(self, request: Request, fed: Sequence[int], bits: int) -> None:
        self.bits = bits
        self._request = request
        prompt = request.tokens
        branches = [[*request.response, *fed], *(list(c[:-1]) for c in request.continuations)]
        self.tokens = np.concatenate([prompt, *branches]).astype(np.int32)
        self._branch = np.repeat(np.arange(1 + len(branches)), [len(prompt), *map(len, branches)])
        before, *items, rest = np.diff([0, *(request.items or [0]), len(prompt)])
        end = before + max(items, default=0) + rest
        prompt_positions = [
            np.arange(before),
            *(before + np.arange(n) for n in items),
            np.arange(end - rest, end),
        ]
        self._position = np.concatenate(
            [*prompt_positions, *(end + np.arange(len(branch)) for branch in branches)]
        )
        self._item = np.repeat(np.arange(1 + len(items)), [before, *items])
        # The places whose logits predict each branch's tokens.
        self.predicting = [
            np.array([len(prompt) - 1, *np.flatnonzero(self._branch == 1 + index)])
            for index in range(len(branches))
        ]
        self.predicting[0] = self.predicting[0][len(request.response) :]
        self._pooled: list[list[np.ndarray]] = []
        self.logits = np.empty(0)  # [steps, vocabulary], from the request's last token on
        self.choice_logits: list[np.ndarray] = []  # the same for each continuation

    @property
    def pooled(self) -> np.ndarray:
        """[poolings, layers + 1, width]"""
        return np.array(self._pooled).swapaxes(0, 1)

    def pool(self, x: np.ndarray) -> None:
        spans = [(0, len(self._request.tokens)), *self._request.spans]
        self._pooled.append([x[a:b].sum(0, dtype=np.float64) / max(b - a, 1) for a, b in spans])

    def layout(self, arch: Architecture, layer: int, length: int) -> Layout:
        """Padding comes last, where no token sees it."""
        unpadded = self._position, self._branch, self._item
        position, branch, item = (np.pad(x, (0, length - len(x))) for x in unpadded)
        oldest = position - arch.windows[layer] + 1 if arch.windows[layer] else 0 * position
        frequencies, gain = np.empty(0, np.float32), 1.0
        if arch.rotaries:
            rotary = arch.rotaries[layer]
            frequencies, gain = rotary.frequencies(arch.head_width - arch.unrotated), rotary.gain
        angles = np.outer(position.astype(np.float32), frequencies)
        return Layout(position, branch, item, oldest, gain * np.cos(angles), gain * np.sin(angles))


def compute(
    stacks: Sequence[Decoder], sequences: Sequence[PlainRun], on_device: bool = False
) -> None:
    """The weights are read from the devices a layer at a time, so the host needs little memory.

    `on_device` leaves the layers to the devices, once NumPy has confirmed a part of the first.
    """
    ends = stacks[0]
    arch = stacks[0].arch
    length = round_up(max(len(sequence.tokens) for sequence in sequences), RUN)
    states = [_embed(ends, sequence, length) for sequence in sequences]
    places = [(stack, index) for stack in stacks for index in range(stack.stack_size)]
    for layer, (stack, index) in enumerate(places):
        if on_device:
            run = functools.partial(_on_device, stack.for_programs(np.asarray).blocks, index)
        else:
            run = functools.partial(plain.run_layer, plain.NUMPY, _fetch(stack.blocks, index))
        for place, sequence in enumerate(sequences):
            x = states[place]
            layout = sequence.layout(arch, layer, length)
            sequence.pool(x)
            states[place] = run(x, layout, sequence.bits)
            if on_device and layer == place == 0:
                _confirm(states[0], _fetch(stack.blocks, 0), x, layout, sequences)
    _finish(ends, sequences, states)


def _embed(ends: Decoder, sequence: PlainRun, length: int) -> np.ndarray:
    scale = np.float32(ends.dtype.type(ends.arch.embedding_scale))
    tokens = np.pad(sequence.tokens, (0, length - len(sequence.tokens)))
    x = _on_host(ends.embedding.get_value()[tokens]) * scale
    if ends.positions is not None:
        x += _on_host(ends.positions.get_value()[sequence.layout(ends.arch, 0, length).position])
    return x


def _finish(ends: Decoder, sequences: Sequence[PlainRun], states: list[np.ndarray]) -> None:
    final_norm = jax.tree.map(_on_host, ends.final_norm)
    last = []
    for sequence, x in zip(sequences, states, strict=True):
        x = plain.norm(final_norm, x)
        sequence.pool(x)
        last += [plain.rounded(x[at], sequence.bits) for at in sequence.predicting]
    table = (ends.embedding if ends.head is None else ends.head).get_value()
    rows = np.vstack(last)
    starts = range(0, len(table), _HEAD_ROWS)
    logits = np.hstack([rows @ _on_host(table[at : at + _HEAD_ROWS]).T for at in starts])
    logits = logits[:, : ends.arch.vocabulary] * ends.arch.logit_scale
    logits = plain.capped(logits, ends.arch.logit_cap)
    by_branch = iter(np.split(logits, np.cumsum(list(map(len, last)))))
    for sequence in sequences:
        sequence.logits, *sequence.choice_logits = (next(by_branch) for _ in sequence.predicting)


def _on_host(array: Any) -> np.ndarray:
    return np.asarray(array).astype(np.float32, copy=False)


def _fetch(blocks: Block, index: int) -> Block:
    return jax.tree.map(lambda stacked: _on_host(stacked[index]), blocks)


# It runs a few times only, so timing its kernels would cost more than it saves.
@functools.partial(jax.jit, compiler_options={"xla_gpu_autotune_level": 0})
def plain_program(blocks: Block, index: Any, x: Any, layout: Layout, bits: Any) -> jax.Array:
    block = jax.tree.map(lambda stacked: stacked[index].astype(np.float32), blocks)
    with jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
        return plain.run_layer(plain.JAX, block, x, layout, bits)


def _on_device(*arguments: Any) -> np.ndarray:
    return np.asarray(plain_program(*arguments))


def _confirm(
    found: np.ndarray, block: Block, x: np.ndarray, layout: Layout, sequences: Sequence[PlainRun]
) -> None:
    """Checks the device's first layer against NumPy. One is enough: all layers share a program.

    The plain model's own error must be far smaller than the errors that it is used to judge.
    """
    start = Layout(*(per_token[:RUN] for per_token in layout))
    expected = plain.run_layer(plain.NUMPY, block, x[:RUN], start, sequences[0].bits)
    allowed = 2.0 ** -np.clip(min(sequence.bits for sequence in sequences), 12, 17)
    if not np.linalg.norm(found[:RUN] - expected) <= allowed * np.linalg.norm(expected):
        raise ArithmeticError("the device does not compute the plain layer as NumPy does")
