"""Stand-ins for the Hopper kernels."""

import jax.numpy as jnp

from permsnr_jax.engine.attention import Attended


def gathered(queries, pool, table, starts, stops, cap, interpret):
    """What the attention kernel promises, in plain JAX."""
    keys, values = (
        x.swapaxes(1, 2).reshape(*queries.shape[:2], -1, x.shape[-1])
        for x in jnp.split(pool[table], 2, axis=2)
    )
    at = jnp.arange(keys.shape[2])[None]
    visible = (starts[:, None] <= at) & (at < stops[:, None])
    scores = jnp.einsum("bkgh,bkch->bkgc", queries, keys, preferred_element_type=jnp.float32)
    return Attended.over(scores, values, visible[:, None, None], cap)


def grouped(rows, weights, owners, used, interpret):
    """What the experts' kernel promises."""
    found = jnp.einsum("bri,boi->bro", rows, weights[owners], preferred_element_type=jnp.float32)
    is_used = jnp.arange(len(rows)) < used[0]
    return jnp.where(is_used[:, None, None], found, jnp.nan).astype(rows.dtype)
