"""Attention within a prefix tree, for one tile of its nodes.

In depth-first order, whatever a run of nodes can see lies in the run or above its first node.
So a run needs one short list of keys, and no query is ever computed twice.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from permsnr_jax.backend import NO_ITEM
from permsnr_jax.engine import fused
from permsnr_jax.engine.attention import HIDDEN, Attended
from permsnr_jax.engine.platforms import Platform
from permsnr_jax.engine.shapes import round_up
from permsnr_jax.engine.tree import Tree
from permsnr_jax.models.parts import product

Queries = Float[Array, "kv_heads group head_width tokens"]
KeysValues = Float[Array, "2 kv_heads nodes head_width"]


def gather(keys_values: KeysValues, heads: Array, nodes: Array) -> Float[Array, "2 ... head_width"]:
    """Gathers from a flat view, which is cheap and needs no transpose afterwards."""
    _, kv_heads, room, head_width = keys_values.shape
    rows = heads * room + nodes
    rows = jnp.stack([rows, rows + kv_heads * room])
    return keys_values.reshape(-1, head_width).at[rows].get(mode="promise_in_bounds")


@jax.named_scope("attention")
def attend(
    queries: Queries,
    keys_values: KeysValues,
    tree: Tree,
    start: Int[Array, ""],
    window: Int[Array, ""],
    cap: float,
    platform: Platform,
    sinks: Float[Array, "kv_heads group"] | None = None,
) -> Queries:
    """For the tile of nodes that begins at `start`."""
    if platform.fused:
        assert not cap and sinks is None, "cuDNN has neither"
        return _by_library(queries, keys_values, tree, start, window, platform)
    return _by_blocks(queries, keys_values, tree, start, window, cap, platform, sinks)


def _keys_of_runs(
    tree: Tree, starts: Int[Array, "runs"], run: int, places: Int[Array, "keys"], window: Array
) -> tuple[Int[Array, "runs keys"], Bool[Array, "runs run keys"]]:
    """The nodes at these places in each run's list, and which of the run's nodes see them."""
    nodes = starts[:, None] + jnp.arange(run)[None]
    index = places[None]
    path = tree.first[nodes][:, :, None]
    depths = tree.depths[nodes][:, :, None]
    depth = depths[:, 0]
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
        item = tree.sets.item[nodes][:, :, None]
        theirs = tree.sets.item[key][:, None]
        visible &= (item == theirs) | (item == NO_ITEM) | (theirs == NO_ITEM)
        distance = tree.positions[nodes][:, :, None] - tree.positions[key][:, None]
    return key, visible & (distance < window)


def _by_library(
    queries: Queries,
    keys_values: KeysValues,
    tree: Tree,
    start: Array,
    window: Array,
    platform: Platform,
) -> Queries:
    kv_heads, group, head_width, tokens = queries.shape
    run = platform.run
    starts = start + jnp.arange(0, tokens, run)
    places = jnp.arange(tree.paths.shape[1] + run)
    key, visible = _keys_of_runs(tree, starts, run, places, window)
    depth = tree.depths[starts]
    # A padding node lies on no path. It sees itself, so that its state stays finite.
    visible |= places[None, None] == depth[:, None, None] + jnp.arange(run)[None, :, None]
    heads = jnp.arange(kv_heads)[None, None]
    keys, values = gather(keys_values, heads, key[..., None]).astype(queries.dtype)
    runs = queries.reshape(kv_heads * group, head_width, -1, run).transpose(2, 3, 0, 1)
    attended = fused.attend(runs, keys, values, visible, depth + run, platform.fused)
    return attended.transpose(2, 3, 0, 1).reshape(queries.shape)


def _by_blocks(
    queries: Queries,
    keys_values: KeysValues,
    tree: Tree,
    start: Array,
    window: Array,
    cap: float,
    platform: Platform,
    sinks: Array | None,
) -> Queries:
    kv_heads, group, head_width, tokens = queries.shape
    run = platform.run
    most_keys = tree.paths.shape[1] + run
    size = min(platform.keys, round_up(most_keys, run))

    def attend_runs(inputs: tuple[Array, Array]) -> Array:
        queries, starts = inputs

        def attend_block(block: Array | int) -> Attended:
            places = block * size + jnp.arange(size)
            key, visible = _keys_of_runs(tree, starts, run, places, window)
            heads = jnp.arange(kv_heads)[:, None, None]
            keys, values = gather(keys_values, heads, key[None]).astype(queries.dtype)
            scores = product("kbgqh,kbch->kbgqc", queries, keys)
            return Attended.over(
                scores, values, visible[None, :, None], cap, platform.sums_by_product
            )

        def finished(attended: Attended) -> Array:
            return (
                attended if sinks is None else attended.beside_sinks(sinks[:, None, :, None])
            ).mean

        if most_keys <= size:
            return finished(attend_block(0))
        nothing = Attended(jnp.zeros(queries.shape), jnp.full(queries.shape[:-1], HIDDEN))
        deepest = tree.paths.shape[1] if platform.fixed_loops else tree.depths[starts].max()
        with jax.named_scope("key_blocks"):
            attended = lax.fori_loop(
                0,
                (deepest + run + size - 1) // size,
                lambda block, so_far: so_far.join(attend_block(block)),
                nothing,
            )
        return finished(attended)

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
