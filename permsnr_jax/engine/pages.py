"""The pool of keys and values, and attention to it. Runs on one device of a `shard_map`.

Without a kernel, every page is a piece of work: it is multiplied, where it lies, by its owner's
query, and each row then adds up its pages' results. No key is gathered, and where a page lies
changes no result.
Writes index the leading axis of a flat view; for any other, XLA transposes the whole pool.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from permsnr_jax.engine import hopper
from permsnr_jax.engine.attention import Attended
from permsnr_jax.engine.packing import Packing
from permsnr_jax.engine.platforms import Platform
from permsnr_jax.engine.shapes import Shapes
from permsnr_jax.models.parts import product

NO_PAGE = -1  # a write to it is dropped
UNOWNED = 1 << 30  # as a page's start: no query reaches it

Carry = TypeVar("Carry")
Table = Any  # filled in NumPy on the host, and read as a JAX array on the device


class Pool(NamedTuple):
    """For one stack of layers. The first pages hold the prefix that all prompts share."""

    keys: Array  # [layers, pages, bundles, page, width], or with the last two swapped
    # [layers, pages, bundles, page, width]. For the kernel, they are further bundles of `keys`
    # instead, so that one write serves both.
    values: Array | None


class Ownership(NamedTuple):
    """The page table in both directions: each row's pages, and each page's owner."""

    pages: Int[Table, "rows pages_per_row"]  # padded with page 0, which no row owns
    owner: Int[Table, "pages"]  # a row
    start: Int[Table, "pages"]  # the place of its first key, or UNOWNED
    used: Int[Table, "1"]  # no later page has an owner
    prefix: Int[Table, "1"]  # positions in the shared pages


class Fills(NamedTuple):
    """The pages that a forward pass writes, each from a stretch of one prompt."""

    page: Int[Table, "fills"]
    request: Int[Table, "fills"]
    start: Int[Table, "fills"]
    used: Int[Table, "1"]


def empty(layers: int, kv_heads: int, head_width: int, dtype: np.dtype, shapes: Shapes) -> Pool:
    platform = shapes.platform
    held = jnp.uint16 if dtype == jnp.bfloat16 and not platform.writes_bfloat16 else dtype
    packing = Packing(kv_heads, head_width, platform.lanes)
    count = shapes.pool_for(
        shapes.prefix_pages + shapes.slots * shapes.usual_suffix / platform.page
    )
    zeros = jnp.zeros((layers, count, packing.bundles, platform.page, packing.width), held)
    return _as_stored(zeros, zeros, platform)


def resize(pool: Pool, count: int) -> Pool:
    """Drops the last pages, or adds empty ones."""
    added = [(0, 0), (0, max(count - pool.keys.shape[1], 0)), (0, 0), (0, 0), (0, 0)]
    return jax.tree.map(lambda whole: jnp.pad(whole[:, :count], added), pool)


def take(pool: Pool, pages: Int[Array, "count"]) -> Pool:
    """Copies of some pages, in every layer."""

    def one(whole: Array) -> Array:
        places = _places(whole, jnp.arange(len(whole))[:, None], jnp.maximum(pages, 0)[None])
        return _flat(whole, 2).at[places].get(mode="promise_in_bounds")

    return jax.tree.map(one, pool)


def put(pool: Pool, pages: Int[Array, "count"], taken: Pool) -> Pool:
    places = _places(pool.keys, jnp.arange(len(pool.keys))[:, None], pages[None])
    return jax.tree.map(lambda whole, new: _write(whole, places, new), pool, taken)


@jax.named_scope("fill")
def fill(
    pool: Pool,
    layer: Array,
    fills: Fills,
    read: Callable[[Array, Array], Float[Array, "2 count kv_heads page head_width"]],
    platform: Platform,
) -> Pool:
    """`read` gives the keys and values at places in requests."""

    def fill_run(start: Array, size: int, pool: Pool) -> Pool:
        pages, requests, starts = (lax.dynamic_slice_in_dim(x, start, size) for x in fills[:3])
        found = read(requests, starts[:, None] + jnp.arange(platform.page)[None]).swapaxes(2, 3)
        keys, values = (
            Packing(found.shape[3], found.shape[4], platform.lanes).pack(found).swapaxes(2, 3)
        )
        places = _places(pool.keys, layer, pages)
        new = _as_stored(keys, values, platform)
        return jax.tree.map(lambda whole, new: _write(whole, places, new), pool, new)

    return _in_runs(len(fills.page), fills.used[0], platform, fill_run, pool)


@jax.named_scope("store")
def store(
    pool: Pool,
    layer: Array,
    pages: Int[Array, "rows"],
    offsets: Int[Array, "rows"],
    new: Float[Array, "2 kv_heads head_width rows"],
    platform: Platform,
) -> Pool:
    """Writes one position a row."""
    keys, values = Packing(new.shape[1], new.shape[2], platform.lanes).pack(
        jnp.moveaxis(new, -1, 1)
    )
    if pool.values is None:
        keys = jnp.concatenate([keys, values], 1)
    _, kv_heads, head_width = keys.shape
    page = platform.page
    heads = _places(pool.keys, layer, pages)[:, None] * kv_heads + jnp.arange(kv_heads)[None]
    places = key_places = heads * page + offsets[:, None]
    if platform.keys_transposed:  # one number at a time
        features = heads[..., None] * head_width + jnp.arange(head_width)[None, None]
        key_places = features * page + offsets[:, None, None]
    values = None if pool.values is None else _write(pool.values, places, values)
    return Pool(_write(pool.keys, key_places, keys), values)


@jax.named_scope("attention")
def attend(
    queries: Float[Array, "kv_heads group head_width rows"],
    pool: Pool,
    layer: Array,
    ownership: Ownership,
    places: Int[Array, "rows"],
    window: Array,
    cap: float,
    shapes: Shapes,
    sinks: Float[Array, "kv_heads group"] | None = None,
) -> Float[Array, "kv_heads group head_width rows"]:
    """A row sees its last `window` keys: one number for all rows, or one for each."""
    platform = shapes.platform
    packing = Packing(len(queries), queries.shape[2], platform.lanes)
    queries = packing.spread(jnp.moveaxis(queries, -1, 0))
    if platform.serial:  # or a CPU would transpose each query again for each of its pages
        queries = lax.optimization_barrier(queries)
    attend_to_owned = _by_kernel if platform.kernel else _by_page
    attended = attend_to_owned(queries, pool, layer, ownership, places, window, cap, shapes)
    if not shapes.kernel_reads_prefix:
        shared = _to_prefix(queries, pool, layer, ownership, places, window, cap, shapes)
        attended = attended.join(shared)
    if sinks is not None:
        attended = attended.beside_sinks(packing.by_member(sinks)[None])
    return jnp.moveaxis(packing.pick(attended.mean), 0, -1)


def _to_prefix(
    queries: Float[Array, "rows kv_heads group head_width"],
    pool: Pool,
    layer: Array,
    ownership: Ownership,
    places: Int[Array, "rows"],
    window: Array,
    cap: float,
    shapes: Shapes,
) -> Attended:
    """All rows attend to the common prefix in one product."""
    platform = shapes.platform
    keys, values = jax.tree.map(
        lambda whole: _read(whole, layer, 0, shapes.prefix_pages, queries.dtype), pool
    )
    if values is None:
        keys, values = jnp.split(keys, 2, axis=1)
    keys = jnp.concatenate(list(keys), 2 if platform.keys_transposed else 1)[None]
    at = jnp.arange(shapes.prefix_pages * platform.page)[None]
    visible = (at < ownership.prefix[0]) & (places[:, None] - at < _column(window))
    shared = Attended.over(
        _scores(queries.transpose(1, 2, 0, 3)[None], keys, platform),
        jnp.concatenate(list(values), 1)[None],
        visible[None, None, None],
        cap,
    )
    return Attended(*(jnp.moveaxis(x[0], 2, 0) for x in shared))


def _by_kernel(
    queries: Float[Array, "rows kv_heads group head_width"],
    pool: Pool,
    layer: Array,
    ownership: Ownership,
    places: Int[Array, "rows"],
    window: Array,
    cap: float,
    shapes: Shapes,
) -> Attended:
    platform = shapes.platform
    prefix = ownership.prefix[0]
    table = ownership.pages
    # A row that is idle, or has reached its limit within the round, stays inside its table.
    room = platform.page * (table > 0).sum(1)
    stops = jnp.clip(places + 1 - prefix, 0, room)
    earliest: Array | int = 0
    if shapes.kernel_reads_prefix:
        table = jnp.pad(table, ((0, 0), (1, 0)))
        stops += platform.page * (room > 0)
        earliest = (platform.page - prefix) * (room > 0)
    starts = jnp.maximum(stops - window, earliest)
    table += layer * pool.keys.shape[1]
    whole = _flat(pool.keys, 2)
    return hopper.attend(queries, whole, table, starts, stops, cap, platform.interpreted)


def _by_page(
    queries: Float[Array, "rows kv_heads group head_width"],
    pool: Pool,
    layer: Array,
    ownership: Ownership,
    places: Int[Array, "rows"],
    window: Array,
    cap: float,
    shapes: Shapes,
) -> Attended:
    platform = shapes.platform
    all_values = pool.values
    assert all_values is not None
    distance = (places[ownership.owner] - ownership.start)[:, None]
    distance -= jnp.arange(platform.page)[None]
    window = _column(window[ownership.owner] if window.ndim else window)
    owners_queries = queries[ownership.owner]
    in_sight = (distance >= 0) & (distance < window)

    def attend_run(start: Array | int, size: int, so_far: list[Array]) -> list[Array]:
        asking, visible = (
            lax.dynamic_slice_in_dim(x, start, size) for x in (owners_queries, in_sight)
        )
        scores = _scores(asking, _read(pool.keys, layer, start, size, queries.dtype), platform)
        values = _read(all_values, layer, start, size, queries.dtype)
        found = Attended.over(scores, values, visible[:, None, None], cap)
        return [
            lax.dynamic_update_slice_in_dim(
                whole, part.reshape(size, -1).astype(whole.dtype), start, 0
            )
            for whole, part in zip(so_far, found, strict=True)
        ]

    extent = len(ownership.owner)
    heads = math.prod(queries.shape[1:3])
    by_page = [
        lax.empty((extent, heads * queries.shape[3]), platform.scratch_dtype(queries.dtype)),
        lax.empty((extent, heads), jnp.float32),
    ]
    # A pool is read whole and in place, unless it holds raw bits: converting those makes a copy.
    if platform.least_pool and pool.keys.dtype == queries.dtype:
        means, log_masses = attend_run(0, extent, by_page)
    else:
        means, log_masses = _in_runs(extent, ownership.used[0], platform, attend_run, by_page)
    mean, log_mass = _by_row(means, log_masses, ownership, platform)
    return Attended(mean.reshape(queries.shape), log_mass.reshape(queries.shape[:-1]))


def _column(window: Array) -> Array:
    return window[:, None] if window.ndim else window


def _scores(queries: Array, keys: Array, platform: Platform) -> Array:
    subscripts = "bk...h,bkhc->bk...c" if platform.keys_transposed else "bk...h,bkch->bk...c"
    return product(subscripts, queries, keys)


def _read(whole: Array, layer: Array, start: Array | int, count: int, dtype: np.dtype) -> Array:
    first = layer * whole.shape[1] + start
    size = math.prod(whole.shape[2:])
    if whole.dtype == dtype:
        return lax.dynamic_slice_in_dim(_flat(whole, 2), first, count)
    # Unless they lie in one long row, a CPU copies bfloat16 numbers one at a time.
    bits = lax.dynamic_slice_in_dim(whole.ravel(), first * size, count * size)
    numbers = lax.optimization_barrier(lax.bitcast_convert_type(bits, dtype))
    return numbers.reshape(count, *whole.shape[2:])


def _by_row(
    means: Float[Array, "pages features"],
    log_masses: Float[Array, "pages heads"],
    ownership: Ownership,
    platform: Platform,
) -> tuple[Float[Array, "rows features"], Float[Array, "rows heads"]]:
    """Joins each row's pages. Those past `ownership.used` hold arbitrary bits."""
    table = ownership.pages
    heads = log_masses.shape[1]
    log_mass = jax.nn.logsumexp(log_masses[table], 1)
    if not platform.sums_by_product:
        shares = jnp.exp(log_masses[table] - log_mass[:, None])
        gathered = means[table].reshape(*table.shape, heads, -1)
        if platform.fuses_gathers:
            return (gathered * shares[..., None]).sum(1).reshape(len(table), -1), log_mass
        return product("rphw,rph->rhw", gathered, shares).reshape(len(table), -1), log_mass
    shares = jnp.repeat(jnp.exp(log_masses - log_mass[ownership.owner]), means.shape[1] // heads, 1)
    parts = jnp.where(ownership.start[:, None] == UNOWNED, 0, means * shares).astype(means.dtype)
    owns = ownership.owner[None] == jnp.arange(len(table))[:, None]
    return product("rp,pf->rf", owns.astype(means.dtype), parts), log_mass


def _in_runs(
    count: int,
    used: Array,
    platform: Platform,
    body: Callable[[Array, int, Carry], Carry],
    carry: Carry,
) -> Carry:
    """Covers at least the first `used` of `count` pages. The last run may repeat some."""
    size = platform.page_run
    if not 0 < size < count:
        return body(jnp.int32(0), count, carry)

    def turn(run: Array, carry: Carry) -> Carry:
        return body(jnp.minimum(run * size, count - size), size, carry)

    with jax.named_scope("page_runs"):
        return lax.fori_loop(0, (used + size - 1) // size, turn, carry)


def _as_stored(keys: Array, values: Array, platform: Platform) -> Pool:
    """From [..., bundles, page, width]."""
    if platform.kernel:
        return Pool(jnp.concatenate([keys, values], -3), None)
    return Pool(keys.swapaxes(-1, -2) if platform.keys_transposed else keys, values)


def _flat(whole: Array, axes: int) -> Array:
    return whole.reshape(-1, *whole.shape[axes:])


def _places(whole: Array, layer: Array, pages: Array) -> Array:
    """Pages' indices among those of all layers. NO_PAGE lands just past the end."""
    layers, count = whole.shape[:2]
    return jnp.where(pages == NO_PAGE, layers * count, layer * count + pages)


def _write(whole: Array, places: Array, new: Array) -> Array:
    flat = _flat(whole, whole.ndim - (new.ndim - places.ndim))
    bits = lax.bitcast_convert_type(new, whole.dtype)
    return flat.at[places].set(bits, mode="drop").reshape(whole.shape)
