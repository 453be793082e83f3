"""The sampling loop. Runs on one device of a `shard_map`."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from permsnr_jax.engine.cache import Cache, View, attend, store
from permsnr_jax.engine.choice import choose, draw
from permsnr_jax.engine.mesh import DATA_AXIS
from permsnr_jax.engine.shapes import Shapes
from permsnr_jax.engine.slots import Slots
from permsnr_jax.models.decoder import MODEL_AXIS, Decoder
from permsnr_jax.models.sampling import Sampling

NO_TOKEN = -1  # the row was idle at this step
NOT_FINITE = -2  # the row's logits were not finite

Carry = TypeVar("Carry")


class Rows(NamedTuple):
    """The responses in progress. Unless tiling is serial, row i must use slot i."""

    slot: Any
    position: Any  # of the next token
    step: Any  # tokens chosen so far
    remaining: Any  # tokens still allowed; 0 for an idle row
    identity: Any  # [rows, 3]: seed, problem, ordering


def advance(
    decoder: Decoder,
    cache: Cache,
    rows: Rows,
    prefix: Int[Array, ""],
    stop_tokens: Int[Array, "stops"],
    shapes: Shapes,
    sampling: Sampling,
) -> tuple[Cache, Int[Array, "rows steps"]]:
    """Samples up to `tiling.steps` tokens for each row."""
    tiling = shapes.tiling

    def rows_in_use(remaining: Array) -> Array:
        count = jnp.max(jnp.where(remaining > 0, jnp.arange(shapes.slots) + 1, 0))
        # Loops that hold collectives must run equally often on every device.
        return lax.pmax(count, DATA_AXIS) if lax.axis_size(MODEL_AXIS) > 1 else count

    def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        index, count, own, states, seen, remaining, chosen = carry
        active, position = remaining > 0, rows.position + index
        uniform = draw(rows.identity, rows.step + index)

        def choose_tile(tile: _Tile, tokens: Array) -> Array:
            logits = decoder.logits(tile.of(states))
            penalised = None if seen is None else seen[tile.of(rows.slot)]
            picked = choose(logits, penalised, tile.of(uniform), sampling)
            picked = jnp.where(jnp.isfinite(logits.sum(-1)), picked, NOT_FINITE)
            return tile.put(tokens, picked)

        tokens = _over_tiles(shapes, count, choose_tile, jnp.zeros(shapes.slots, jnp.int32))
        chosen = chosen.at[:, index].set(jnp.where(active, tokens, NO_TOKEN))
        tokens = jnp.maximum(tokens, 0)
        if seen is not None:
            seen = seen.at[rows.slot, tokens].set(True)
        stops = (tokens[:, None] == stop_tokens[None]).any(-1)
        remaining = jnp.where(active & ~stops, remaining - 1, 0)
        count = rows_in_use(remaining)
        position = jnp.where(remaining > 0, position, prefix)
        rotations = decoder.rotations(position)

        def run_layer(layer: Array, carry: tuple[Array, Slots]) -> tuple[Array, Slots]:
            block, rotation, window = decoder.block(layer), rotations(layer), decoder.window(layer)

            def run_tile(tile: _Tile, carry: tuple[Array, Slots]) -> tuple[Array, Slots]:
                states, own = carry
                x, slots, positions = tile.of(states), tile.of(rows.slot), tile.of(position)
                queries, new = block.project(x, None if rotation is None else tile.of(rotation))
                busy = tile.of(remaining) > 0
                own = store(own, new, layer, slots, positions - prefix)
                view = View(cache.prefix[layer], own, layer, prefix, window)
                attended = attend(queries, view, slots, positions, busy, tiling)
                return tile.put(states, block.finish(x, attended)), own

            return _over_tiles(shapes, count, run_tile, carry)

        states = decoder.embed(tokens, position)
        states, own = lax.fori_loop(0, decoder.arch.layers, run_layer, (states, own))
        return index + 1, count, own, decoder.final_norm(states), seen, remaining, chosen

    states = cache.states[rows.slot].T
    chosen = jnp.full((shapes.slots, tiling.steps), NO_TOKEN, jnp.int32)
    _, _, own, states, seen, _, chosen = lax.while_loop(
        lambda carry: (carry[0] < tiling.steps) & (carry[1] > 0),
        step,
        (0, rows_in_use(rows.remaining), cache.own, states, cache.seen, rows.remaining, chosen),
    )
    states = cache.states.at[rows.slot].set(states.T)
    return Cache(cache.prefix, own, states, seen), chosen


class _Tile(NamedTuple):
    """Neighbouring rows, which lie along an array's last axis."""

    start: Array | int
    size: int

    def of(self, whole: Array) -> Array:
        return lax.dynamic_slice_in_dim(whole, self.start, self.size, whole.ndim - 1)

    def put(self, whole: Array, part: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(whole, part, self.start, whole.ndim - 1)


def _over_tiles(
    shapes: Shapes, count: Array, body: Callable[[_Tile, Carry], Carry], carry: Carry
) -> Carry:
    """Covers the first `count` rows. Wide tiles multiply faster, and narrow ones pad less."""
    narrowest = shapes.row_tiles[-1]
    if narrowest == shapes.slots:
        return body(_Tile(0, narrowest), carry)
    stop = (count + narrowest - 1) // narrowest * narrowest

    def cover(start: Array, size: int, carry: Carry) -> tuple[Array, Carry]:
        return lax.while_loop(
            lambda at: at[0] + size <= stop,
            lambda at: (at[0] + size, body(_Tile(at[0], size), at[1])),
            (start, carry),
        )

    start = jnp.int32(0)
    for size in shapes.row_tiles:
        start, carry = cover(start, size, carry)
    return carry
