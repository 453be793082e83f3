"""The plain model that the engine is compared with: a whole sequence at a time, layer by layer."""

import functools
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from flax import nnx

from permsnr_jax.backend import Request, Steering
from permsnr_jax.engine.verify import plain_layer as plain
from permsnr_jax.engine.verify.plain_layer import Layout
from permsnr_jax.models.architecture import Architecture
from permsnr_jax.models.decoder import Block, Edit
from permsnr_jax.models.parts import Norm
from permsnr_jax.models.placement import Reader, parameter_shapes
from permsnr_jax.models.weights import SafetensorsReader

_HEAD_ROWS = 1 << 14
_THREADS = 5
# Two computations at once took over ten times as long as one: each keeps every core spinning.
_ONE_AT_A_TIME = threading.Lock()


class Weights:
    """Rounded to the engine's dtype, and then in float32.

    Safetensors are read a layer at a time. Other sources give whole parameters, which are kept.
    """

    def __init__(
        self,
        arch: Architecture,
        read: Reader,
        dtype: np.dtype,
        steering: Steering | None = None,
        centres: np.ndarray | None = None,
    ) -> None:
        self.centres = centres
        self.arch = arch
        self.dtype = dtype
        self._read = read
        self._steering = steering
        self._shapes = shapes = parameter_shapes(arch)  # a cycle through `self` would hold them
        self.whole = functools.cache(lambda name: read(name, shapes[name], dtype))

    def as_stored(self) -> "Weights":
        """In float32, where safetensors hold more than bfloat16 does."""
        if isinstance(self._read, SafetensorsReader) and not self._read.is_exact_in_bfloat16:
            return Weights(self.arch, self._read, np.dtype("float32"))
        return self

    def block(self, layer: int) -> Block:
        def of_layer(name: str) -> np.ndarray:
            if isinstance(self._read, SafetensorsReader):
                return _widened(self._read(name, self._shapes[name], self.dtype, layer)[0])
            return _widened(self.whole(name)[layer])

        names = [name for name in self._shapes if name.startswith("blocks.")]
        with ThreadPoolExecutor(4) as pool:
            found = dict(zip(names, pool.map(of_layer, names), strict=True))
        block = Block(lambda name, _: found[f"blocks.{name}"], self.arch)
        if self._steering:
            block.edit = Edit(*(stacked[layer] for stacked in self._steering))
        return block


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

    def layout(self, arch: Architecture, layer: int) -> Layout:
        position, branch = self._position, self._branch
        item = np.pad(self._item, (0, len(position) - len(self._item)))
        oldest = position - arch.windows[layer] + 1 if arch.windows[layer] else 0 * position
        frequencies, gain = np.empty(0, np.float32), 1.0
        if arch.rotaries:
            rotary = arch.rotaries[layer]
            frequencies, gain = rotary.frequencies(arch.head_width - arch.unrotated), rotary.gain
        angles = np.outer(position.astype(np.float32), frequencies)
        return Layout(position, branch, item, oldest, gain * np.cos(angles), gain * np.sin(angles))


def compute(
    weights: Weights, sequences: Sequence[PlainRun], centring: PlainRun | None = None
) -> None:
    """With `centring`, that sequence's mean keys become the weights' centres along the way."""
    with _ONE_AT_A_TIME:
        _compute(weights, sequences, centring)


def _compute(weights: Weights, sequences: Sequence[PlainRun], centring: PlainRun | None) -> None:
    arch = weights.arch
    if centring:
        sequences = [*sequences, centring]
        weights.centres = np.zeros((arch.layers, arch.kv_heads * arch.head_width), np.float32)

    def advance(block: Block, layer: int, sequence: PlainRun, x: np.ndarray) -> np.ndarray:
        sequence.pool(x)
        return plain.run_layer(block, x, sequence.layout(arch, layer), sequence.bits)

    states = [_embed(weights, sequence) for sequence in sequences]
    with ThreadPoolExecutor(_THREADS) as pool:  # only the products use several cores by themselves
        coming = pool.submit(weights.block, 0)
        for layer in range(arch.layers):
            block = coming.result()
            if layer + 1 < arch.layers:
                coming = pool.submit(weights.block, layer + 1)
            if weights.centres is not None:
                if centring:
                    layout = centring.layout(arch, layer)
                    keys = plain.rotated_keys(block, states[-1], layout, centring.bits)
                    weights.centres[layer] = keys.mean(1).ravel()
                block.key_centre = nnx.Param(weights.centres[layer])
            states = list(pool.map(functools.partial(advance, block, layer), sequences, states))
    _finish(weights, sequences, states)


def _embed(weights: Weights, sequence: PlainRun) -> np.ndarray:
    arch = weights.arch
    scale = np.float32(weights.dtype.type(arch.embedding_scale))
    x = _widened(weights.whole("embedding")[sequence.tokens]) * scale
    if not arch.rotaries:
        x += _widened(weights.whole("positions")[sequence.layout(arch, 0).position])
    return x


def _finish(weights: Weights, sequences: Sequence[PlainRun], states: list[np.ndarray]) -> None:
    arch = weights.arch
    final_norm = Norm(lambda name, _: _widened(weights.whole(name)), "final_norm", arch)
    last = []
    for sequence, x in zip(sequences, states, strict=True):
        x = plain.norm(final_norm, x)
        sequence.pool(x)
        last += [plain.rounded(x[at], sequence.bits) for at in sequence.predicting]
    table = weights.whole("embedding" if arch.tied else "head")
    rows = np.vstack(last)
    starts = range(0, len(table), _HEAD_ROWS)
    logits = np.hstack([rows @ _widened(table[at : at + _HEAD_ROWS]).T for at in starts])
    logits = plain.capped(logits * arch.logit_scale, arch.logit_cap)
    by_branch = iter(np.split(logits, np.cumsum(list(map(len, last)))))
    for sequence in sequences:
        sequence.logits, *sequence.choice_logits = (next(by_branch) for _ in sequence.predicting)


def _widened(array: np.ndarray) -> np.ndarray:
    if array.dtype == np.float32:
        return array
    # bfloat16 is the upper half of float32. A cast would hold the interpreter's lock.
    return np.left_shift(array.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
