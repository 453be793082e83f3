"""One forward pass over a prefix tree, pooled as it goes. Runs on one device of a `shard_map`.

Loops run only over the tiles in use, so one program serves trees of any size up to its capacity.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from permsnr_jax.backend import NO_ITEM
from permsnr_jax.engine import pages
from permsnr_jax.engine.attention import HIDDEN, Attended
from permsnr_jax.engine.pages import Fills, Pool
from permsnr_jax.engine.platforms import Platform
from permsnr_jax.engine.shapes import Shapes, round_up
from permsnr_jax.engine.tree import Tree
from permsnr_jax.models.decoder import Decoder, product


class Pass(NamedTuple):
    """How far a forward pass has come."""

    states: Array  # [tiles, width, tokens], or [tiles, tokens, width]
    sums: Float[Array, "levels pooled width"]  # each layer pools its input
    layer: Int[Array, "1"]


class Measured(NamedTuple):
    pooled: Float[Array, "prompts poolings levels width"]
    scores: Float[Array, "prompts choices"] | None  # each continuation's log-likelihood


def start(decoder: Decoder, tree: Tree, shapes: Shapes) -> Pass:
    arch, platform, size = decoder.arch, shapes.platform, shapes.platform.tokens
    # Not in a loop over tiles: a CPU would widen the whole table ahead of it.
    x = decoder.embed(tree.tokens, tree.positions).reshape(arch.width, -1, size)
    sums = jnp.zeros((arch.layers + 1, shapes.prompts * shapes.poolings, arch.width), jnp.float32)
    return Pass(_turned(x.swapaxes(0, 1), platform), sums, jnp.zeros(1, jnp.int32))


def run_layers(
    decoder: Decoder,
    tree: Tree,
    so_far: Pass,
    pool: Pool | None,
    fills: Fills | None,
    shapes: Shapes,
) -> tuple[Pass, Pool | None]:
    """Goes through one stack of layers, and leaves in the pool what sampling starts from."""
    platform, size = shapes.platform, shapes.platform.tokens
    rotations = decoder.rotations(tree.positions)

    def run_layer(index: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        states, all_sums, keys_values, pool = carry
        layer = so_far.layer[0] + index
        rotation = rotations(layer)

        def run_tile(tile: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            states, keys_values, sums = carry
            # Tied to the tile, or the compiler would hoist the slices out and so copy them.
            block = decoder.block(lax.optimization_barrier((index, tile))[0])
            x = _turned(states[tile], platform)
            queries, new = block.project(
                x, None if rotation is None else _cut(rotation, tile, size)
            )
            rows = new.swapaxes(2, 3).astype(keys_values.dtype)
            keys_values = lax.dynamic_update_slice_in_dim(keys_values, rows, tile * size, 2)
            window, cap = decoder.window(layer), decoder.arch.score_cap
            attended = _attend(queries, keys_values, tree, tile * size, window, cap, platform)
            states = _put(states, _turned(block.finish(x, attended), platform), tile)
            return states, keys_values, sums + _path_sums(x, tree, tile)

        def along_paths(requests: Array, places: Array) -> Array:
            depths = jnp.minimum(places, shapes.length - 1)
            if tree.sets is not None:
                depths = tree.sets.by_position[requests[:, None], depths]
            nodes = tree.paths[tree.path_of[requests][:, None], depths]
            heads = jnp.arange(decoder.kv_heads)[None, :, None]
            return _gather(keys_values, heads, nodes[:, None]).astype(decoder.dtype)

        empty = (states, keys_values, jnp.zeros_like(all_sums[0]))
        states, keys_values, sums = _over_tiles(tree, size, run_tile, empty)
        if pool is not None and fills is not None:
            pool = pages.fill(pool, index, fills, along_paths, platform)
        return states, _put(all_sums, sums, layer), keys_values, pool

    per_node = (2, decoder.kv_heads, shapes.nodes, decoder.arch.head_width)
    held = platform.scratch_dtype(decoder.dtype)
    carry = (so_far.states, so_far.sums, jnp.zeros(per_node, held), pool)
    states, sums, _, pool = lax.fori_loop(0, decoder.stack_size, run_layer, carry)
    return Pass(states, sums, so_far.layer + decoder.stack_size), pool


def finish(decoder: Decoder, tree: Tree, so_far: Pass, shapes: Shapes) -> Measured:
    """As in transformers, the last layer follows the final norm."""

    def add_tile(tile: Array, sums: Array) -> Array:
        x = _turned(so_far.states[tile], shapes.platform)
        return sums + _path_sums(decoder.final_norm(x), tree, tile)

    last = _over_tiles(tree, shapes.platform.tokens, add_tile, jnp.zeros_like(so_far.sums[0]))
    sums = so_far.sums.at[-1].set(last).swapaxes(0, 1)
    sums = sums.reshape(shapes.prompts, shapes.poolings, -1, decoder.arch.width)
    counts = jnp.maximum(tree.spans[..., 1] - tree.spans[..., 0], 1).astype(jnp.float32)
    scores = _score(decoder, so_far.states, tree, shapes) if shapes.choices else None
    return Measured(sums / counts[..., None, None], scores)


@jax.named_scope("tiles")
def _over_tiles(tree: Tree, size: int, body: Any, carry: Any) -> Any:
    return lax.fori_loop(0, (tree.used[0] + size - 1) // size, body, carry)


def _cut(per_node: Array, tile: Array, size: int) -> Array:
    return lax.dynamic_slice_in_dim(per_node, tile * size, size, axis=per_node.ndim - 1)


@jax.named_scope("pool")
def _path_sums(x: Float[Array, "width tokens"], tree: Tree, tile: Array) -> Array:
    size = x.shape[1]
    first, last, at = (
        _cut(a, tile, size)[None, None] for a in (tree.first, tree.last, tree.depths)
    )
    path, starts, stops = tree.path_of[:, None, None], tree.spans[..., :1], tree.spans[..., 1:]
    counted = (first <= path) & (path < last) & (starts <= at) & (at < stops)
    return product("pt,wt->pw", counted.reshape(-1, size).astype(jnp.float32), x)


def _turned(states: Array, platform: Platform) -> Array:
    """Between columns and the stored layout, which the compiler then follows throughout."""
    return states.swapaxes(-1, -2) if platform.token_major else states


def _gather(
    keys_values: Float[Array, "2 kv_heads nodes head_width"], heads: Array, nodes: Array
) -> Float[Array, "2 ... head_width"]:
    """Flat rows gather cheaply, and straight into the order that the indices have."""
    _, kv_heads, room, head_width = keys_values.shape
    rows = heads * room + nodes
    rows = jnp.stack([rows, rows + kv_heads * room])
    return keys_values.reshape(-1, head_width).at[rows].get(mode="promise_in_bounds")


@jax.named_scope("score")
def _score(decoder: Decoder, states: Array, tree: Tree, shapes: Shapes) -> Array:
    """Sums log-probabilities along each continuation. A node shared by several is read once."""
    size = shapes.platform.queries

    def add_tile(tile: Array, scores: Array) -> Array:
        nodes = lax.dynamic_slice_in_dim(tree.predicting, tile * size, size)
        tiles, columns = jnp.divmod(nodes, shapes.platform.tokens)
        x = _turned(states, shapes.platform)[tiles, :, columns].T
        logits = decoder.logits(decoder.final_norm(x))
        row = tree.sources % size
        found = logits[tree.targets, row] - jax.nn.logsumexp(logits, 0)[row]
        return scores + jnp.where(tree.sources // size == tile, found, 0).sum(-1)

    scores = jnp.zeros((shapes.prompts, shapes.choices), jnp.float32)
    with jax.named_scope("choice_tiles"):
        return lax.fori_loop(0, (tree.used[1] + size - 1) // size, add_tile, scores)


def _put(stack: Array, item: Array, index: Array) -> Array:
    return lax.dynamic_update_index_in_dim(stack, item, index, 0)


@jax.named_scope("attention")
def _attend(
    queries: Float[Array, "kv_heads group head_width tokens"],
    keys_values: Float[Array, "2 kv_heads nodes head_width"],
    tree: Tree,
    start: Int[Array, ""],
    window: Int[Array, ""],
    cap: float,
    platform: Platform,
) -> Float[Array, "kv_heads group head_width tokens"]:
    """Attention for the tile of nodes that begins at `start`.

    In depth-first order, whatever a run of nodes can see lies in the run or above its first node.
    So a run needs one short list of keys, and no query is ever computed twice.
    """
    kv_heads, group, head_width, tokens = queries.shape
    run = platform.queries
    most_keys = tree.paths.shape[1] + run
    size = min(platform.keys, round_up(most_keys, run))

    def attend_runs(inputs: tuple[Array, Array]) -> Array:
        queries, starts = inputs
        nodes = starts[:, None] + jnp.arange(run)[None]
        path, depths = tree.first[nodes][:, :, None], tree.depths[nodes][:, :, None]
        depth = depths[:, 0]

        def attend_block(block: Array | int) -> Attended:
            index = (block * size + jnp.arange(size))[None]
            above = tree.paths[path[:, 0], jnp.minimum(index, tree.paths.shape[1] - 1)]
            inside = starts[:, None] + jnp.minimum(index - depth, run - 1)
            key = jnp.where(index < depth, above, inside)
            distance = depths - tree.depths[key][:, None]
            visible = (
                (index < depth + run)[:, None]
                & (tree.first[key][:, None] <= path)
                & (path < tree.last[key][:, None])
                & (distance >= 0)
            )
            if tree.sets is not None:
                item, theirs = tree.sets.item[nodes][:, :, None], tree.sets.item[key][:, None]
                visible &= (item == theirs) | (item == NO_ITEM) | (theirs == NO_ITEM)
                distance = tree.positions[nodes][:, :, None] - tree.positions[key][:, None]
            visible &= distance < window
            heads = jnp.arange(kv_heads)[:, None, None]
            keys, values = _gather(keys_values, heads, key[None]).astype(queries.dtype)
            scores = product("kbgqh,kbch->kbgqc", queries, keys)
            return Attended.over(
                scores, values, visible[None, :, None], cap, platform.sums_by_product
            )

        if most_keys <= size:
            return attend_block(0).mean
        nothing = Attended(jnp.zeros(queries.shape), jnp.full(queries.shape[:-1], HIDDEN))
        with jax.named_scope("key_blocks"):
            return lax.fori_loop(
                0,
                (depth.max() + run + size - 1) // size,
                lambda block, so_far: so_far.join(attend_block(block)),
                nothing,
            ).mean

    # Kept apart from the rotation, which the CPU backend would run inside a scalar transpose.
    queries = lax.optimization_barrier(queries) if platform.serial else queries
    runs = queries.reshape(kv_heads, group, head_width, -1, run)
    starts = start + jnp.arange(0, tokens, run)
    if platform.serial:
        runs = runs.transpose(3, 0, 1, 4, 2)[:, :, None]
        attended = lax.map(attend_runs, (runs, starts[:, None]))[:, :, 0].transpose(1, 2, 4, 0, 3)
    else:
        attended = attend_runs((runs.transpose(0, 3, 1, 4, 2), starts)).transpose(0, 2, 4, 1, 3)
    return attended.reshape(queries.shape)
