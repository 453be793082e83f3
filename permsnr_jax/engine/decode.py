"""Sampling, a round of steps at a time. Runs on one device of a `shard_map`.

A step feeds each row one token and chooses the next; the first feeds the prompt's last token.
The host looks for stop tokens, so nothing here branches on what was chosen.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from permsnr_jax.config.fields import Sampling
from permsnr_jax.engine import pages
from permsnr_jax.engine.pages import NO_PAGE, Ownership, Pool, Table
from permsnr_jax.engine.sampler import choose, draw, in_groups
from permsnr_jax.engine.shapes import Shapes
from permsnr_jax.models.decoder import Decoder, Rotations

NO_ROW = -1


class Rows(NamedTuple):
    """The responses in a round. Rows past the last one are all zeros."""

    token: Int[Table, "rows"]  # to feed first
    source: Int[Table, "rows"]  # its row in the last round, whose tokens the host may not have yet
    position: Int[Table, "rows"]  # of that token, for the rotation and windows
    place: Int[Table, "rows"]  # how many tokens come before it: its key's place in the pages
    step: Int[Table, "rows"]  # tokens chosen before this round
    steps: Int[Table, "rows"]  # tokens to choose in it
    identity: UInt32[Table, "rows 3"]  # seed, problem, ordering
    history: Int[Table, "rows length"] | None  # the tokens that the host has, for the penalty
    positions: Int[Table, "rows prompt"] | None  # of a set's prompt, padded with NO_WINDOW
    ownership: Ownership


class Cursor(NamedTuple):
    """How far a round has come."""

    x: Float[Array, "width rows"]
    rotations: Rotations
    layer: Int[Array, "1"]
    step: Int[Array, "1"]
    seen: Bool[Array, "vocabulary rows"] | None
    tokens: Int[Array, "slots steps"]  # a fixed shape, so a next round of any size can read it
    logits: Float[Array, "steps kept rows"]  # for checks


def start(decoder: Decoder, rows: Rows, last: Int[Array, "slots steps"], shapes: Shapes) -> Cursor:
    count = len(rows.token)
    recent = jnp.where(rows.source[:, None] == NO_ROW, rows.token[:, None], last[rows.source])
    recent = jnp.maximum(recent, 0)
    seen = None
    if rows.history is not None:  # as in transformers, the penalty covers the prompt
        seen = jnp.zeros((decoder.arch.vocabulary, count), bool)
        seen = seen.at[jnp.hstack([rows.history, recent]), jnp.arange(count)[:, None]].set(True)
    kept = -(-decoder.arch.vocabulary // shapes.logit_group)
    logits = jnp.zeros((shapes.platform.steps, kept, count), jnp.float32)
    zero = jnp.zeros(1, jnp.int32)
    x = decoder.embed(recent[:, -1], rows.position)
    return Cursor(
        x, decoder.rotations(rows.position), zero, zero, seen, jnp.zeros_like(last), logits
    )


def run_layers(
    decoder: Decoder, rows: Rows, cursor: Cursor, pool: Pool, shapes: Shapes
) -> tuple[Cursor, Pool]:
    """Takes a step through one stack of layers."""
    platform = shapes.platform
    ownership = rows.ownership
    positions, places = rows.position + cursor.step[0], rows.place + cursor.step[0]
    page, offsets = jnp.divmod(jnp.maximum(places - ownership.prefix[0], 0), platform.page)
    targets = jnp.take_along_axis(ownership.pages, page[:, None], 1, mode="clip")[:, 0]
    targets = jnp.where(cursor.step[0] < rows.steps, targets, NO_PAGE)

    def run_layer(index: Array, carry: tuple[Array, Pool]) -> tuple[Array, Pool]:
        x, pool = carry
        block = decoder.block(index)
        layer = cursor.layer[0] + index
        queries, new = block.project(x, decoder.rotation(cursor.rotations, layer))
        pool = pages.store(pool, index, targets, offsets, new, platform)
        window = decoder.window(layer)
        cap = decoder.arch.score_cap
        if rows.positions is not None and any(decoder.arch.windows):
            window = places + 1 - _keys_up_to(positions - window, rows)
        sinks = block.sink_scores(len(queries))
        attended = pages.attend(queries, pool, index, ownership, places, window, cap, shapes, sinks)
        return block.finish(x, attended, platform.in_steps), pool

    x, pool = lax.fori_loop(0, decoder.stack_size, run_layer, (cursor.x, pool))
    return cursor._replace(x=x, layer=cursor.layer + decoder.stack_size), pool


def _keys_up_to(position: Int[Array, "rows"], rows: Rows) -> Int[Array, "rows"]:
    """How many of each row's keys have that position or an earlier one. Items share positions."""
    assert rows.positions is not None
    in_response = jnp.maximum(position - (rows.position - rows.step), 0)
    return (rows.positions <= position[:, None]).sum(1) + in_response


def end_step(
    decoder: Decoder, rows: Rows, cursor: Cursor, shapes: Shapes, sampling: Sampling
) -> Cursor:
    """Chooses each row's token, and embeds it for the next step."""
    step = cursor.step[0]
    seen = cursor.seen
    logits = decoder.logits(decoder.final_norm(cursor.x))
    tokens = choose(logits, seen, draw(rows.identity, rows.step + step), sampling)
    if seen is not None:
        seen = seen | (jnp.arange(len(seen))[:, None] == tokens[None])
    return Cursor(
        decoder.embed(tokens, rows.position + step + 1),
        decoder.rotations(rows.position + step + 1),
        jnp.zeros_like(cursor.layer),
        cursor.step + 1,
        seen,
        lax.dynamic_update_slice(cursor.tokens, tokens[:, None], (0, step)),
        cursor.logits.at[step].set(in_groups(logits, shapes.logit_group).max(1)),
    )


def run_steps(
    decoder: Decoder, rows: Rows, cursor: Cursor, pool: Pool, shapes: Shapes, sampling: Sampling
) -> tuple[Cursor, Pool]:
    """A whole round, where one stack holds all the layers."""

    def step(_: Array, carry: tuple[Cursor, Pool]) -> tuple[Cursor, Pool]:
        cursor, pool = run_layers(decoder, rows, *carry, shapes)
        return end_step(decoder, rows, cursor, shapes, sampling), pool

    return lax.fori_loop(0, shapes.platform.steps, step, (cursor, pool))
