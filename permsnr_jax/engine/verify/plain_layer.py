"""One layer of the plain model, in NumPy and float32. It shares no code with the decoder."""

import operator
import threading
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from scipy import special

from permsnr_jax.models.architecture import Architecture
from permsnr_jax.models.decoder import Block
from permsnr_jax.models.experts import Expert, Experts
from permsnr_jax.models.parts import Linear, Norm

FLOAT32_BITS = 24
# Tokens at a time, so that long prompts need little memory.
_IN_ATTENTION = 128
_IN_MLP = 1024
_MULTIPLYING = threading.Lock()  # a product uses every core, and another would spin meanwhile

Array = np.ndarray


class Layout(NamedTuple):
    """One entry for each token. A token sees earlier ones of its own branch, and of branch 0.

    With set attention, a token inside an item does not see the other items.
    """

    position: Array
    branch: Array
    item: Array  # from 1, or 0
    oldest: Array  # the first position in its window
    cos: Array  # [tokens, half the rotated width]
    sin: Array


def rounded(x: Array, bits: int) -> Array:
    """To the nearest number with so many significant bits."""
    dropped = 1 << (FLOAT32_BITS - bits)
    return ((x.view(np.int32) + dropped // 2) & -dropped).view(np.float32)


def run_layer(block: Block, x: Array, layout: Layout, bits: int) -> Array:
    """On states [tokens, width]. The factors of products keep `bits` bits."""
    arch = block.arch

    every = np.arange(len(x))
    normed = norm(block.attention_norm, x)
    keys = rotated_keys(block, x, layout, bits)
    if block.key_centre is not None:
        keys -= block.key_centre.get_value().reshape(len(keys), 1, -1)
    keys = rounded(keys, bits)[:, None]
    values = rounded(_heads(arch, linear(block.value, normed, bits)), bits)[:, None]
    queries = norm(block.query_norm, linear(block.query, normed, bits))
    queries = _rotated(_heads(arch, queries), layout)
    if arch.query_growth:
        rate, stretch = arch.query_growth
        queries *= (1 + rate * np.log(1 + layout.position[:, None] // stretch)).astype(x.dtype)
    queries = rounded(queries * arch.attention_scale, bits).reshape(len(keys), -1, *keys.shape[2:])

    def attend(at: Array) -> Array:
        scores = queries[:, :, at] @ keys.swapaxes(2, 3)
        visible = (every <= at[:, None]) & (layout.position >= layout.oldest[at, None])
        visible &= (layout.branch == 0) | (layout.branch == layout.branch[at, None])
        visible &= (layout.item == layout.item[at, None]) | (
            layout.item * layout.item[at, None] == 0
        )
        scores = np.where(visible, capped(scores, arch.score_cap), -np.inf)
        if block.sinks is not None:
            sinks = block.sinks.get_value().reshape(len(keys), -1, 1, 1)
            scores = np.concatenate([scores, np.broadcast_to(sinks, (*scores.shape[:3], 1))], -1)
        attended = rounded(special.softmax(scores, axis=-1)[..., : len(x)], bits) @ values
        return attended.transpose(2, 0, 1, 3).reshape(len(at), -1)

    def finish(at: Array) -> Array:
        update = linear(block.output, _in_runs(attend, at, _IN_ATTENTION), bits)
        y = x[at] + arch.residual_scale * norm(block.attention_output_norm, update)
        fed = norm(block.mlp_norm, x[at] if arch.parallel else y)
        if block.experts is None:
            update = _mlp(block, arch, fed, bits)
        else:
            shares = routed(block.experts, arch, fed, bits)
            update = mixed(block.experts, arch, fed, shares, bits)
        y += arch.residual_scale * norm(block.mlp_output_norm, update)
        if (edit := block.edit) is not None:
            component = y @ edit.basis.get_value().T - edit.centre.get_value()
            y += component @ edit.push.get_value().T
        return y

    return _in_runs(finish, every, _IN_MLP)


def rotated_keys(block: Block, x: Array, layout: Layout, bits: int) -> Array:
    """[heads, tokens, head_width]"""
    keys = norm(block.key_norm, linear(block.key, norm(block.attention_norm, x), bits))
    return _rotated(_heads(block.arch, keys), layout)


def _heads(arch: Architecture, x: Array) -> Array:
    return x.reshape(len(x), -1, arch.head_width).swapaxes(0, 1)


def _rotated(x: Array, layout: Layout) -> Array:
    cos, sin = layout.cos, layout.sin
    half = cos.shape[1]
    first, second, rest = np.split(x, [half, 2 * half], -1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1)


def _in_runs(compute: Callable[[Array], Array], tokens: Array, size: int) -> Array:
    return np.vstack([compute(tokens[at : at + size]) for at in range(0, len(tokens), size)])


def linear(weights: Linear, x: Array, bits: int) -> Array:
    x = rounded(x, bits)
    with _MULTIPLYING:
        y = x @ weights.weight.get_value().T
    return y if weights.bias is None else y + weights.bias.get_value()


def _mlp(mlp: Block | Expert, arch: Architecture, x: Array, bits: int) -> Array:
    up = rounded(linear(mlp.up, x, bits), bits)
    if mlp.gate is None:
        return linear(mlp.down, _activated(arch.activation, up), bits)
    gate = rounded(linear(mlp.gate, x, bits), bits)
    if not arch.clamped_gate:
        return linear(mlp.down, up * _activated(arch.activation, gate), bits)
    slope, limit = arch.clamped_gate
    gate, up = gate.clip(None, limit), up.clip(-limit, limit)
    return linear(mlp.down, (up + 1) * gate * special.expit(slope * gate), bits)


def routed(experts: Experts, arch: Architecture, x: Array, bits: int) -> Array:
    """[tokens, experts]: each one's share.

    Rounding can decide a near tie either way. So with fewer bits, the experts in such a tie each
    count half, and the result errs wherever the engine's might.
    """
    logits = linear(experts.router, x, bits)
    ranked = np.sort(logits, axis=-1)
    last_in = ranked[:, -arch.active_experts, None]
    taken = (logits >= last_in).astype(x.dtype)
    if arch.active_experts < arch.experts:
        first_out = ranked[:, -arch.active_experts - 1, None]
        doubt = (bits < FLOAT32_BITS) * 2.0 ** (3 - bits) * logits.std(-1, keepdims=True)
        is_near = (logits - first_out < doubt) & (last_in - logits < doubt)
        taken = np.where(is_near, np.float32(0.5), taken)
    shares = special.softmax(logits, axis=-1) * taken
    return shares / shares.sum(-1, keepdims=True) if arch.shares_sum_to_one else shares


def mixed(experts: Experts, arch: Architecture, x: Array, shares: Array, bits: int) -> Array:
    total = np.zeros_like(x)
    for index in np.flatnonzero(shares.any(0)):
        expert = jax.tree.map(operator.itemgetter(index), experts.all)
        tokens = shares[:, index] > 0
        total[tokens] += shares[tokens, index, None] * _mlp(expert, arch, x[tokens], bits)
    return total


def norm(weights: Norm | None, x: Array) -> Array:
    """Normalises each gain-sized stretch of a row separately."""
    if weights is None:
        return x
    shape = x.shape
    gain = weights.gain.get_value()
    x = x.reshape(-1, len(gain))
    if weights.bias is not None:
        x = x - x.mean(-1, keepdims=True)
    square = (x * x).sum(-1, keepdims=True) / (weights.features or len(gain))
    x = x / (square + weights.epsilon) ** 0.5 * (weights.gain_offset + gain)
    return (x if weights.bias is None else x + weights.bias.get_value()).reshape(shape)


def capped(x: Array, cap: float) -> Array:
    return cap * np.tanh(x / cap) if cap else x


def _activated(name: str, x: Array) -> Array:
    gates = {
        "silu": lambda: special.expit(x),
        "relu": lambda: x > 0,
        "gelu": lambda: special.ndtr(x),
        "gelu_tanh": lambda: (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x))) / 2,
    }
    return x * gates[name]()
