"""One forward pass over a prefix tree, pooled as it goes. Runs on one device of a `shard_map`.

Loops run only over the tiles in use, so one program serves trees of any size up to its capacity.
Where loops are fixed, the tree comes cut to one of a few sizes instead.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from permsnr_jax.backend import NUDGED
from permsnr_jax.engine import pages
from permsnr_jax.engine.pages import Fills, Pool
from permsnr_jax.engine.platforms import Platform
from permsnr_jax.engine.shapes import Shapes
from permsnr_jax.engine.tree import Tree
from permsnr_jax.engine.tree_attention import attend, gather
from permsnr_jax.models.decoder import Decoder, Rotations
from permsnr_jax.models.parts import product

_NUDGE = 2**-11  # an eighth of bfloat16's largest rounding error


class Pass(NamedTuple):
    """How far a forward pass has come."""

    states: Array  # [tiles, width, tokens], or [tiles, tokens, width]
    sums: Float[Array, "layers pooled width"]  # each layer pools its input
    layer: Int[Array, "1"]
    # Made once here, as a CPU makes one call per layer. A device holds only its own heads' keys.
    rotations: Rotations
    keys_values: Float[Array, "2 kv_heads nodes head_width"]


class Measured(NamedTuple):
    pooled: Float[Array, "prompts poolings layers width"]
    scores: Float[Array, "prompts choices"] | None  # each continuation's log-likelihood


def start(decoder: Decoder, tree: Tree, shapes: Shapes) -> Pass:
    arch = decoder.arch
    platform = shapes.platform
    size = shapes.platform.tokens
    # Not in a loop over tiles: a CPU would convert the whole embedding table to float32 first.
    x = decoder.embed(tree.tokens % NUDGED, tree.positions)
    nudges = np.random.default_rng(0).uniform(1 - _NUDGE, 1 + _NUDGE, (arch.width, 1))
    x = x * jnp.where(tree.tokens[None] >= NUDGED, nudges.astype(np.float32), 1)
    x = x.reshape(arch.width, -1, size)
    sums = jnp.zeros((arch.layers + 1, shapes.prompts * shapes.poolings, arch.width), jnp.float32)
    per_node = (2, decoder.kv_heads, len(tree.tokens), arch.head_width)
    return Pass(
        _turned(x.swapaxes(0, 1), platform),
        sums,
        jnp.zeros(1, jnp.int32),
        decoder.rotations(tree.positions),
        jnp.zeros(per_node, platform.scratch_dtype(decoder.dtype)),
    )


def run_layers(
    decoder: Decoder,
    tree: Tree,
    so_far: Pass,
    pool: Pool | None,
    fills: Fills | None,
    shapes: Shapes,
) -> tuple[Pass, Pool | None]:
    """Goes through one stack of layers, and leaves in the pool what sampling starts from."""
    platform = shapes.platform
    size = shapes.platform.tokens
    is_exact = _pools_exactly(decoder, platform)

    def run_layer(index: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        states, all_sums, keys_values, pool = carry
        layer = so_far.layer[0] + index
        rotation = decoder.rotation(so_far.rotations, layer)

        def run_tile(tile: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            states, keys_values, sums = carry
            # Tied to the tile, or the compiler would hoist the slices out and so copy them. A GPU
            # reads them in place only while it can see the loop's own index.
            tied = index if platform.fixed_loops else lax.optimization_barrier((index, tile))[0]
            block = decoder.block(tied)
            x = _turned(states[tile], platform)
            queries, new = block.project(
                x, None if rotation is None else _cut(rotation, tile, size)
            )
            rows = new.swapaxes(2, 3).astype(keys_values.dtype)
            keys_values = lax.dynamic_update_slice_in_dim(keys_values, rows, tile * size, 2)
            window = decoder.window(layer)
            cap = decoder.arch.score_cap
            sinks = block.sink_scores(len(queries))
            attended = attend(queries, keys_values, tree, tile * size, window, cap, platform, sinks)
            states = _put(
                states, _turned(block.finish(x, attended, platform.in_pass), platform), tile
            )
            return states, keys_values, sums + _path_sums(x, tree, tile, is_exact)

        def along_paths(requests: Array, places: Array) -> Array:
            depths = jnp.clip(places, 0, shapes.length - 1)
            if tree.sets is not None:
                depths = tree.sets.by_position[requests[:, None], depths]
            nodes = tree.paths[tree.path_of[requests][:, None], depths]
            # Or a GPU would look each node up again for every number that it gathers.
            nodes = lax.optimization_barrier(nodes) if platform.fuses_gathers else nodes
            heads = jnp.arange(decoder.kv_heads)[None, :, None]
            return gather(keys_values, heads, nodes[:, None]).astype(decoder.dtype)

        empty = (states, keys_values, jnp.zeros_like(all_sums[0]))
        states, keys_values, sums = _over_tiles(tree, platform, run_tile, empty)
        if pool is not None and fills is not None:
            pool = pages.fill(pool, index, fills, along_paths, platform)
        return states, _put(all_sums, sums, layer), keys_values, pool

    carry = (so_far.states, so_far.sums, so_far.keys_values, pool)
    states, sums, keys_values, pool = lax.fori_loop(0, decoder.stack_size, run_layer, carry)
    layer = so_far.layer + decoder.stack_size
    return Pass(states, sums, layer, so_far.rotations, keys_values), pool


def finish(decoder: Decoder, tree: Tree, so_far: Pass, shapes: Shapes) -> Measured:
    """As in transformers, the last layer follows the final norm."""

    def add_tile(tile: Array, sums: Array) -> Array:
        x = _turned(so_far.states[tile], shapes.platform)
        is_exact = _pools_exactly(decoder, shapes.platform)
        return sums + _path_sums(decoder.final_norm(x), tree, tile, is_exact)

    last = _over_tiles(tree, shapes.platform, add_tile, jnp.zeros_like(so_far.sums[0]))
    sums = so_far.sums.at[-1].set(last).swapaxes(0, 1)
    sums = sums.reshape(shapes.prompts, shapes.poolings, -1, decoder.arch.width)
    counts = jnp.maximum(tree.spans[..., 1] - tree.spans[..., 0], 1).astype(jnp.float32)
    scores = jnp.zeros((shapes.prompts, shapes.choices), jnp.float32) if shapes.choices else None
    return Measured(sums / counts[..., None, None], scores)


@jax.named_scope("tiles")
def _over_tiles(tree: Tree, platform: Platform, body: Any, carry: Any) -> Any:
    size = platform.tokens
    if not platform.fixed_loops:
        return lax.fori_loop(0, (tree.used[0] + size - 1) // size, body, carry)
    for tile in range(len(tree.tokens) // size):
        carry = body(jnp.int32(tile), carry)
    return carry


def _cut(per_node: Array, tile: Array, size: int) -> Array:
    return lax.dynamic_slice_in_dim(per_node, tile * size, size, axis=per_node.ndim - 1)


def _pools_exactly(decoder: Decoder, platform: Platform) -> bool:
    """Beside bfloat16 weights, 16 bits of each state suffice, and a matrix unit is far faster."""
    return platform.serial or decoder.dtype == jnp.float32


@jax.named_scope("pool")
def _path_sums(x: Float[Array, "width tokens"], tree: Tree, tile: Array, is_exact: bool) -> Array:
    size = x.shape[1]
    first, last, at = (
        _cut(a, tile, size)[None, None] for a in (tree.first, tree.last, tree.depths)
    )
    path = tree.path_of[:, None, None]
    starts, stops = tree.spans[..., :1], tree.spans[..., 1:]
    counted = (first <= path) & (path < last) & (starts <= at) & (at < stops)
    if is_exact:
        return product("pt,wt->pw", counted.reshape(-1, size).astype(jnp.float32), x)
    counted = counted.reshape(-1, size).astype(jnp.bfloat16)
    high = lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)  # XLA would elide a cast
    high, low = (
        product("pt,wt->pw", counted, term.astype(counted.dtype)) for term in (high, x - high)
    )
    return high + low


def _turned(states: Array, platform: Platform) -> Array:
    """Converts between [width, tokens] and the stored layout, which the compiler then keeps."""
    return states.swapaxes(-1, -2) if platform.token_major else states


@jax.named_scope("score")
def score(
    decoder: Decoder, tree: Tree, so_far: Pass, scores: Array, tile: Int[Array, "1"], shapes: Shapes
) -> Array:
    """Adds the log-probabilities that one tile of the predicting nodes gives the continuations."""
    size = shapes.platform.queries
    nodes = lax.dynamic_slice_in_dim(tree.predicting, tile[0] * size, size)
    tiles, columns = jnp.divmod(nodes, shapes.platform.tokens)
    x = _turned(so_far.states, shapes.platform)[tiles, :, columns].T
    logits = decoder.logits(decoder.final_norm(x))
    row = tree.sources % size
    found = logits[tree.targets, row] - jax.nn.logsumexp(logits, 0)[row]
    return scores + jnp.where(tree.sources // size == tile[0], found, 0).sum(-1)


def _put(stack: Array, item: Array, index: Array) -> Array:
    return lax.dynamic_update_index_in_dim(stack, item, index, 0)
