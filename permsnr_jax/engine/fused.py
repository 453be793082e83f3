"""cuDNN's attention, for the pass over the prompts. It writes no scores to memory."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from permsnr_jax.models.architecture import Architecture

# The values of `Platform.fused`: cuDNN, the same call through XLA, and a plan's stand-in.
CUDNN = "cudnn"
XLA = "xla"
PLANNED = "planned"


def covers(device: Any, arch: Architecture, dtype: np.dtype) -> bool:
    major = int(getattr(device, "compute_capability", "0").partition(".")[0])
    fits = arch.head_width % 8 == 0 and arch.head_width <= (256 if major >= 9 else 128)
    return major >= 8 and fits and dtype == jnp.bfloat16 and not (arch.score_cap or arch.sinks)


def attend(
    queries: Float[Array, "runs run heads width"],
    keys: Float[Array, "runs keys kv_heads width"],
    values: Float[Array, "runs keys kv_heads width"],
    visible: Bool[Array, "runs run keys"],
    lengths: Int[Array, "runs"],
    implementation: Any,
) -> Float[Array, "runs run heads width"]:
    """Every query must see a key. Keys from `lengths` on are skipped."""
    if implementation == PLANNED:
        return _stand_in(queries, keys, values, visible.astype(queries.dtype))
    with jax.default_matmul_precision("highest" if queries.dtype == jnp.float32 else None):
        return jax.nn.dot_product_attention(
            queries,
            keys,
            values,
            mask=visible[:, None],
            scale=1.0,
            key_value_seq_lengths=lengths,
            implementation=implementation,
        )


def _stand_in(queries: Array, *others: Array) -> Array:
    """Replaces cuDNN in a plan, because cuDNN compiles only where there is a GPU.

    It makes the compiler write the same operands in the same layout, and read the result. The
    values mean nothing, and `Gauge` adds the time of the real call.
    """
    flat, *rest = lax.optimization_barrier([x.ravel() for x in (queries, *others)])
    return lax.optimization_barrier(flat + sum(x[0] for x in rest)).reshape(queries.shape)
