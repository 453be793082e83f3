"""A stand-in for the Hopper kernel."""

import jax.numpy as jnp

from permsnr_jax.engine.attention import Attended


def gathered(queries, keys, values, table, starts, stops, cap, interpret):
    """What the kernel promises, in plain JAX."""
    keys, values = (
        x[table].swapaxes(1, 2).reshape(*queries.shape[:2], -1, x.shape[-1]) for x in (keys, values)
    )
    at = jnp.arange(keys.shape[2])[None]
    visible = (starts[:, None] <= at) & (at < stops[:, None])
    scores = jnp.einsum("bkgh,bkch->bkgc", queries, keys, preferred_element_type=jnp.float32)
    return Attended.over(scores, values, visible[:, None, None], cap)
