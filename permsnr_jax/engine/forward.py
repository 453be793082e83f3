"""One forward pass over a prefix tree, pooled as it goes. Runs on one device of a `shard_map`.

Loops run only over the tiles in use, so one program serves trees of any size up to its capacity.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from permsnr_jax.engine.attention import Softmax, row_major
from permsnr_jax.engine.shapes import Shapes, Tiling
from permsnr_jax.engine.tree import Tree
from permsnr_jax.models.decoder import Decoder, product


class Prefill(NamedTuple):
    """What sampling starts from."""

    keys_values: Any  # [layers, nodes, 2 * kv_heads * head_width]: flat rows gather cheaply
    last_states: Any  # [requests, width], after the final norm


class Measured(NamedTuple):
    pooled: Any  # [requests, poolings, levels, width]
    scores: Any  # [requests, choices]: each continuation's log-likelihood


def forward(decoder: Decoder, tree: Tree, shapes: Shapes) -> tuple[Measured, Prefill | None]:
    arch, tiling = decoder.arch, shapes.tiling
    size = tiling.tokens
    tiles = (tree.used[0] + size - 1) // size
    rotations = decoder.rotations(tree.positions)
    no_sums = jnp.zeros((shapes.requests * shapes.poolings, arch.width), jnp.float32)
    path, starts, stops = tree.path_of[:, None, None], tree.spans[..., :1], tree.spans[..., 1:]
    kv_heads = decoder.blocks.key.weight[...].shape[1] // arch.head_width

    def cut(per_node: Array, tile: Array) -> Array:
        return lax.dynamic_slice_in_dim(per_node, tile * size, size, axis=per_node.ndim - 1)

    @jax.named_scope("pool")
    def path_sums(x: Array, tile: Array) -> Array:
        first, last, at = (
            cut(a, tile)[None, None] for a in (tree.first, tree.last, tree.positions)
        )
        counted = (first <= path) & (path < last) & (starts <= at) & (at < stops)
        return product("pt,wt->pw", counted.reshape(-1, size).astype(jnp.float32), x)

    def embed(tile: Array, states: Array) -> Array:
        x = decoder.embed(cut(tree.tokens, tile), cut(tree.positions, tile))
        return _put(states, x, tile)

    def run_layer(states: Array, layer: Array) -> tuple[Array, Any]:
        copied = decoder.block(layer) if tiling.serial else None
        rotation = rotations(layer)

        def run_tile(tile: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            states, keys_values, sums = carry
            # Tied to the tile, or the compiler would hoist the slices out and so copy them.
            block = copied or decoder.block(lax.optimization_barrier((layer, tile))[0])
            x = states[tile]
            queries, new = block.project(x, None if rotation is None else cut(rotation, tile))
            rows = row_major(new.reshape(-1, size).T).astype(keys_values.dtype)
            keys_values = lax.dynamic_update_slice_in_dim(keys_values, rows, tile * size, 0)
            window = decoder.window(layer)
            attended = _attend(queries, keys_values, tree, tile * size, window, tiling)
            states = _put(states, block.finish(x, attended), tile)
            return states, keys_values, sums + path_sums(x, tile)

        empty = jnp.zeros((shapes.nodes, 2 * kv_heads * arch.head_width), decoder.cache_dtype)
        states, keys_values, sums = lax.fori_loop(0, tiles, run_tile, (states, empty, no_sums))
        return states, (sums, keys_values if shapes.slots else None)

    def normalise(tile: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        states, sums = carry
        x = decoder.final_norm(states[tile])
        return _put(states, x, tile), sums + path_sums(x, tile)

    states = jnp.zeros((shapes.nodes // size, arch.width, size), jnp.float32)
    states = lax.fori_loop(0, tiles, embed, states)
    # Each layer pools its input. As in transformers, the last level follows the final norm.
    states, (sums, keys_values) = lax.scan(run_layer, states, jnp.arange(arch.layers))
    states, last_sums = lax.fori_loop(0, tiles, normalise, (states, no_sums))
    sums = jnp.concatenate([sums, last_sums[None]]).swapaxes(0, 1)
    sums = sums.reshape(shapes.requests, shapes.poolings, -1, arch.width)
    pooled = sums / jnp.maximum(stops - starts, 1).astype(jnp.float32)[..., None]
    measured = Measured(pooled, _score(decoder, states, tree, shapes) if shapes.choices else None)
    if keys_values is None:
        return measured, None
    ends = tree.paths[tree.path_of, stops[:, 0, 0] - 1]
    return measured, Prefill(keys_values, _states_at(states, ends))


def _states_at(states: Float[Array, "tiles width size"], nodes: Array) -> Array:
    return states[nodes // states.shape[-1], :, nodes % states.shape[-1]]


@jax.named_scope("score")
def _score(decoder: Decoder, states: Array, tree: Tree, shapes: Shapes) -> Array:
    """Sums log-probabilities along each continuation. A node shared by several is read once."""
    size = shapes.tiling.queries

    def add_tile(tile: Array, scores: Array) -> Array:
        nodes = lax.dynamic_slice_in_dim(tree.predicting, tile * size, size)
        logits = decoder.logits(_states_at(states, nodes).T)
        row = tree.sources % size
        found = logits[row, tree.targets] - jax.nn.logsumexp(logits, -1)[row]
        return scores + jnp.where(tree.sources // size == tile, found, 0).sum(-1)

    scores = jnp.zeros((shapes.requests, shapes.choices), jnp.float32)
    return lax.fori_loop(0, (tree.used[1] + size - 1) // size, add_tile, scores)


def _put(stack: Array, item: Array, index: Array) -> Array:
    return lax.dynamic_update_index_in_dim(stack, item, index, 0)


@jax.named_scope("attention")
def _attend(
    queries: Float[Array, "kv_heads group head_width tokens"],
    keys_values: Float[Array, "nodes features"],
    tree: Tree,
    start: Int[Array, ""],
    window: Int[Array, ""],
    tiling: Tiling,
) -> Float[Array, "kv_heads group head_width tokens"]:
    """Attention for the tile of nodes that begins at `start`.

    In depth-first order, whatever a run of nodes can see lies in the run or above its first node.
    So a run needs one short list of keys, and no query is ever computed twice.
    """
    kv_heads, group, head_width, tokens = queries.shape
    run = tiling.queries

    def attend_runs(inputs: tuple[Array, Array]) -> Array:
        queries, starts = inputs
        nodes = starts[:, None] + jnp.arange(run)[None]
        path, position = tree.first[nodes][:, :, None], tree.positions[nodes][:, :, None]
        depth = position[:, 0]

        def add_block(block: Array, softmax: Softmax) -> Softmax:
            index = (block * tiling.keys + jnp.arange(tiling.keys))[None]
            above = tree.paths[path[:, 0], jnp.minimum(index, tree.paths.shape[1] - 1)]
            inside = starts[:, None] + jnp.minimum(index - depth, run - 1)
            key = jnp.where(index < depth, above, inside)
            distance = position - tree.positions[key][:, None]
            visible = (
                (index < depth + run)[:, None]
                & (tree.first[key][:, None] <= path)
                & (path < tree.last[key][:, None])
                & (distance >= 0)
                & (distance < window)
            )
            found = keys_values[key].reshape(*key.shape, 2, kv_heads, head_width)
            keys, values = found.transpose(2, 0, 3, 1, 4)
            return softmax.add(queries, keys, values, jnp.tile(visible, (1, group, 1)))

        blocks = (depth.max() + run + tiling.keys - 1) // tiling.keys
        return lax.fori_loop(0, blocks, add_block, Softmax.start(queries)).result()

    # Kept apart from the rotation, which the CPU backend would run inside a scalar transpose.
    queries = lax.optimization_barrier(queries) if tiling.serial else queries
    runs = queries.reshape(kv_heads, group, head_width, -1, run).transpose(3, 0, 1, 4, 2)
    runs = runs.reshape(-1, kv_heads, group * run, head_width)
    starts = start + jnp.arange(0, tokens, run)
    if tiling.serial:
        attended = lax.map(attend_runs, (runs[:, None], starts[:, None]))
    else:
        attended = attend_runs((runs, starts))
    attended = attended.reshape(-1, kv_heads, group, run, head_width).transpose(1, 2, 4, 0, 3)
    return attended.reshape(queries.shape)
