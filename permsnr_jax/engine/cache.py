"""The keys and values that sampling reads. Runs on one device of a `shard_map`.

Each response in progress owns a slot. The prefix that all prompts share is held once.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from permsnr_jax.engine.attention import Softmax, row_major
from permsnr_jax.engine.forward import Prefill
from permsnr_jax.engine.shapes import Shapes, Tiling
from permsnr_jax.engine.slots import Slots
from permsnr_jax.engine.tree import Tree


class Cache(NamedTuple):
    prefix: Any  # [layers, 2, kv_heads, prefix, head_width]
    own: Any  # Slots
    states: Any  # [slots, width]: what the next token is chosen from
    seen: Any  # [slots, vocabulary], or None without a repetition penalty


class Admissions(NamedTuple):
    """Prompts of a tree, and the slots that they move into."""

    prompts: Any  # [requests]
    slots: Any  # [requests]
    count: Any  # [1]


@jax.named_scope("admit")
def admit(
    cache: Cache, prefill: Prefill, tree: Tree, moves: Admissions, prefix: Array, shapes: Shapes
) -> Cache:
    """Copies prompts' keys and values from the forward pass into free slots."""

    def along(path: Array, positions: Array) -> Array:
        nodes = path[jnp.minimum(positions, len(path) - 1)]
        layers, _, kv_heads, _, head_width = cache.prefix.shape
        rows = row_major(prefill.keys_values[jnp.arange(layers)[:, None], nodes[None]])
        return jnp.moveaxis(rows.reshape(layers, -1, 2, kv_heads, head_width), 1, 3)

    def move(index: Array, cache: Cache) -> Cache:
        prompt, slot = moves.prompts[index], moves.slots[index]
        path = tree.paths[tree.path_of[prompt]]
        suffix = along(path, prefix + jnp.arange(shapes.suffix))
        seen = cache.seen
        if seen is not None:  # as in transformers, the penalty covers the prompt
            path = jnp.where(jnp.arange(len(path)) < tree.spans[prompt, 0, 1], path, path[0])
            seen = seen.at[slot].set(jnp.zeros_like(seen[0]).at[tree.tokens[path]].set(True))
        own = cache.own.fill(slot, suffix)
        return Cache(
            cache.prefix, own, cache.states.at[slot].set(prefill.last_states[prompt]), seen
        )

    count = moves.count[0]
    shared = jnp.where(count > 0, along(tree.paths[0], jnp.arange(shapes.prefix)), cache.prefix)
    return lax.fori_loop(0, count, move, cache._replace(prefix=shared))


class View(NamedTuple):
    """One layer of the cache. `own` stays whole: slicing a layer out would copy it."""

    prefix: Float[Array, "2 kv_heads prefix head_width"]
    own: Slots
    layer: Array
    prefix_length: Array
    window: Array


@jax.named_scope("store")
def store(own: Slots, new: Array, layer: Array, slots: Array, offsets: Array) -> Slots:
    """Writes one position a row. Idle rows write to their own slot, which admission overwrites."""
    return own.store(new.transpose(3, 1, 0, 2), layer, slots, offsets)


@jax.named_scope("attention")
def attend(
    queries: Float[Array, "kv_heads group head_width rows"],
    view: View,
    slots: Int[Array, "rows"],
    positions: Int[Array, "rows"],
    busy: Bool[Array, "rows"],
    tiling: Tiling,
) -> Float[Array, "kv_heads group head_width rows"]:
    kv_heads, group, head_width, rows = queries.shape
    queries = jnp.moveaxis(queries, -1, 0)

    # All rows meet the common prefix in one product.
    together = queries.swapaxes(0, 1).reshape(1, kv_heads, rows * group, head_width)
    at = jnp.arange(view.prefix.shape[2])[None]
    visible = (at < view.prefix_length) & (positions[:, None] - at < view.window)
    softmax = Softmax.start(together).add(
        together, view.prefix[:1], view.prefix[1:], jnp.repeat(visible, group, axis=0)[None]
    )
    softmax = jax.tree.map(lambda x: x.reshape(kv_heads, rows, group, -1).swapaxes(0, 1), softmax)
    queries, softmax = view.own.widen(queries, softmax)

    def attend_slots(inputs: tuple[Array, Softmax, Array, Array]) -> Array:
        """Reads neighbouring slots, from the window's start to as far as they are filled."""
        queries, softmax, slots, filled = inputs

        def add_block(block: Array, softmax: Softmax) -> Softmax:
            distance = filled[:, None] - 1 - (block * tiling.keys + jnp.arange(tiling.keys))[None]
            visible = (distance >= 0) & (distance < view.window)
            return view.own.add_block(softmax, queries, (view.layer, slots[0], block), visible)

        first = jnp.maximum(filled.min() - view.window, 0) // tiling.keys
        blocks = (filled.max() + tiling.keys - 1) // tiling.keys
        return lax.fori_loop(first, blocks, add_block, softmax).result()[..., -head_width:]

    inputs = (queries, softmax, slots, jnp.where(busy, positions - view.prefix_length + 1, 0))
    if tiling.serial:
        attended = lax.map(attend_slots, jax.tree.map(lambda x: x[:, None], inputs))[:, 0]
    else:
        attended = attend_slots(inputs)
    return jnp.moveaxis(attended, 0, -1)
