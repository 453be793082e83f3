"""The kernel's trial, with a stand-in for the kernel that has the fault named in the argument."""

import functools
import os
import resource
import sys
import time
import timeit

import jax
import jax.numpy as jnp

from permsnr_jax.engine import fused, hopper, kernel_trial, trial_work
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


def planted(queries, keys, values, table, starts, stops, *rest):
    if FAULT == "crash":
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.abort()
    if FAULT == "hang":
        time.sleep(600)
    if FAULT == "api":
        raise AttributeError("no wgmma")
    starts *= FAULT != "no window"
    stops -= FAULT == "last key"
    found = gathered(queries, keys, values, table, starts, stops, *rest)
    return jax.tree.map(lambda x: x * jnp.nan, found) if FAULT == "nan" else found


def planted_cudnn(attend, queries, keys, values, visible, lengths, implementation):
    if FAULT == "api":
        raise NotImplementedError("no such graph")
    visible |= FAULT == "no mask"
    found = attend(queries, keys, values, visible, lengths - (FAULT == "last key"), implementation)
    return found.at[-1, -1].set(jnp.nan) if FAULT == "nan in padding" else found


if __name__ == "__main__":
    FAULT = sys.argv[1]
    seconds = iter([2, 3 if FAULT == "slow" else 1])
    timeit.repeat = lambda *_, **__: [next(seconds)]
    hopper.attend, trial_work.POOL_BYTES = planted, 1 << 20
    fused.attend = functools.partial(planted_cudnn, fused.attend)
    if FAULT == "card full":
        kernel_trial.SamplingStep = None
    kernel_trial.serve()
