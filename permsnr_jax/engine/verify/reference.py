"""The decoder once more, in NumPy: a whole sequence at a time, with no tree, page or tile."""

import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from scipy import special

from permsnr_jax.models.architecture import Architecture
from permsnr_jax.models.decoder import Block, Decoder, Linear, Norm

FLOAT32_BITS = 24

_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "silu": lambda x: x * special.expit(x),
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * special.ndtr(x),
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x))) / 2,
}
_HEAD_ROWS = 1 << 14


def rounded(x: np.ndarray, bits: int) -> np.ndarray:
    """To the nearest number with so many significant bits."""
    dropped = 1 << (FLOAT32_BITS - bits)
    return ((x.view(np.int32) + dropped // 2) & -dropped).view(np.float32)


class Reference:
    """One sequence on its way through the layers. Factors of products keep `bits` bits."""

    def __init__(self, tokens: Sequence[int], prompt_length: int, bits: int) -> None:
        self._tokens, self._prompt_length = np.array(tokens), prompt_length
        self._rounded = functools.partial(rounded, bits=bits)
        self.pooled: list[np.ndarray] = []  # by layer
        self.logits = np.empty(0)  # [steps, vocabulary], from the prompt's last token on

    def start(self, ends: Decoder) -> None:
        scale = np.float32(ends.dtype.type(ends.arch.embedding_scale))
        self._x = ends.embedding.get_value()[self._tokens].astype(np.float32) * scale
        if ends.positions is not None:
            self._x += ends.positions.get_value()[: len(self._tokens)].astype(np.float32)

    def run_layer(self, block: Block, layer: int) -> None:
        x, arch = self._x, block.arch
        self._pool()
        normed = _norm(block.attention_norm, x)
        queries, keys, values = (
            _norm(norm, self._linear(linear, normed)).reshape(len(x), -1, arch.head_width)
            for linear, norm in zip(
                (block.query, block.key, block.value),
                (block.query_norm, block.key_norm, None),
                strict=True,
            )
        )
        queries = _rotated(queries.swapaxes(0, 1), arch, layer) * arch.attention_scale
        keys, values = _rotated(keys.swapaxes(0, 1), arch, layer), values.swapaxes(0, 1)
        distance = np.subtract.outer(np.arange(len(x)), np.arange(len(x)))
        visible = (distance >= 0) & (distance < (arch.windows[layer] or len(x)))
        attended = []
        for head, own in enumerate(queries):
            shared = head * len(keys) // len(queries)
            scores = _capped(self._rounded(own) @ self._rounded(keys[shared]).T, arch.score_cap)
            weights = special.softmax(np.where(visible, scores, -np.inf), -1)
            attended.append(self._rounded(weights) @ self._rounded(values[shared]))
        update = self._linear(block.output, np.hstack(attended))
        x = x + _norm(block.attention_output_norm, update)

        normed = _norm(block.mlp_norm, self._x if arch.parallel else x)
        activation = _ACTIVATIONS[arch.activation]
        hidden = self._rounded(self._linear(block.up, normed))
        if block.gate is None:
            hidden = activation(hidden)
        else:
            hidden = activation(self._rounded(self._linear(block.gate, normed))) * hidden
        x = x + _norm(block.mlp_output_norm, self._linear(block.down, hidden))
        if (edit := block.edit) is not None:
            component = x @ edit.basis.get_value().T - edit.centre.get_value()
            x = x + component @ edit.push.get_value().T
        self._x = x

    def finish(self, ends: Decoder) -> None:
        self._x = _norm(ends.final_norm, self._x)
        self._pool()
        table = (ends.embedding if ends.head is None else ends.head).get_value()
        last = self._rounded(self._x[self._prompt_length - 1 :])
        pieces = np.array_split(table[: ends.arch.vocabulary], 1 + len(table) // _HEAD_ROWS)
        logits = np.hstack([last @ piece.astype(np.float32).T for piece in pieces])
        self.logits = _capped(logits, ends.arch.logit_cap)

    def _pool(self) -> None:
        self.pooled.append(self._x[: self._prompt_length].mean(0, dtype=np.float64))

    def _linear(self, linear: Linear, x: np.ndarray) -> np.ndarray:
        y = self._rounded(x) @ linear.weight.get_value().T
        return y if linear.bias is None else y + linear.bias.get_value()


def compute(stacks: Sequence[Decoder], sequences: Sequence[Reference]) -> None:
    """The weights come back from the devices a layer at a time, so the host needs little memory."""
    ends = jax.tree.map(lambda x: x, stacks[0])
    del ends.blocks
    ends = jax.device_get(ends)
    for sequence in sequences:
        sequence.start(ends)
    places = [(stack, index) for stack in stacks for index in range(stack.stack_size)]
    for layer, (stack, index) in enumerate(places):
        block = _fetch(stack.blocks, index)
        for sequence in sequences:
            sequence.run_layer(block, layer)
    for sequence in sequences:
        sequence.finish(ends)


def _fetch(blocks: Block, index: int) -> Block:
    """Device by device: a program across them could cross with the run's own collectives."""
    stacks, structure = jax.tree.flatten(blocks)
    layers = [np.empty(stacked.shape[1:], np.float32) for stacked in stacks]
    # All are asked for before any is awaited, because each waits behind the device's other work.
    pieces = [
        (layer, shard.index[1:], jax.lax.dynamic_index_in_dim(shard.data, index, keepdims=False))
        for layer, stacked in zip(layers, stacks, strict=True)
        for shard in stacked.addressable_shards
        if shard.replica_id == 0
    ]
    for layer, place, piece in pieces:
        layer[place] = piece
    return jax.tree.unflatten(structure, layers)


def _norm(norm: Norm | None, x: np.ndarray) -> np.ndarray:
    """Over each stretch of a row that is as long as the gain."""
    if norm is None:
        return x
    shape, gain = x.shape, norm.gain.get_value().astype(np.float32)
    x = x.reshape(-1, len(gain))
    if norm.bias is not None:
        x = x - x.mean(-1, keepdims=True)
    square = np.square(x).sum(-1, keepdims=True) / (norm.features or len(gain))
    x = x / np.sqrt(square + norm.epsilon) * (norm.gain_offset + gain)
    return (x if norm.bias is None else x + norm.bias.get_value().astype(np.float32)).reshape(shape)


def _capped(x: np.ndarray, cap: float) -> np.ndarray:
    return cap * np.tanh(x / cap) if cap else x


def _rotated(x: np.ndarray, arch: Architecture, layer: int) -> np.ndarray:
    if not arch.rotaries:
        return x
    rotary, width = arch.rotaries[layer], arch.head_width - arch.unrotated
    angles = np.outer(np.arange(x.shape[1], dtype=np.float32), rotary.frequencies(width))
    first, second = np.split(x[..., :width], 2, -1)
    turned = (first + 1j * second) * np.exp(1j * angles) * rotary.gain
    return np.concatenate([turned.real, turned.imag, x[..., width:]], -1)
