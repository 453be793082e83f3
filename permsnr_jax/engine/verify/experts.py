"""The experts alone, token by token.

In a whole model, rounding sends some tokens to other experts, which could hide a fault in one.
Here both sides get the same inputs, so they choose the same experts except in a near-exact tie.
"""

import functools

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from permsnr_jax.engine.runner import Runner
from permsnr_jax.engine.verify import plain_layer as plain
from permsnr_jax.models.decoder import Decoder
from permsnr_jax.models.experts import Grouping
from permsnr_jax.models.placement import partition_specs

_TIE = 1e-4  # of the spread of a token's router logits
_TOKENS_EACH = 16  # tokens that an expert gets on average


def expert_outputs(runner: Runner, bits: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The last layer's expert outputs for random inputs: the engine's, exact, and rounded."""
    stack = runner.stacks[-1]
    arch = runner.arch
    platform = runner.hardware.platform
    count = -(-_TOKENS_EACH * arch.experts // arch.active_experts // plain.RUN) * plain.RUN
    rng = np.random.default_rng(0)
    x = rng.standard_normal((max(count, platform.tokens), arch.width)).astype(runner.dtype)
    found = [
        np.asarray(_program(stack, inputs.T, runner.mesh, grouping)).T[:count]
        for grouping, inputs in {platform.in_pass: x, platform.in_steps: x[:count]}.items()
    ]
    experts = jax.tree.map(lambda p: np.asarray(p[-1]).astype(np.float32), stack.blocks.experts)
    x = x[:count].astype(np.float32)
    logits = np.sort(plain.linear(experts.router, x, plain.FLOAT32_BITS))[:, ::-1]
    gaps = -np.diff(logits[:, arch.active_experts - 1 : arch.active_experts + 1])
    is_clear = (gaps > _TIE * logits.std(1, keepdims=True)).all(1)
    shares = plain.routed(plain.NUMPY, experts, arch, x, plain.FLOAT32_BITS)
    exact, coarse = (
        np.vstack(
            [
                plain.mixed(plain.NUMPY, experts, arch, x[at], shares[at], kept)
                for at in np.arange(count).reshape(-1, plain.RUN)
            ]
        )[is_clear]
        for kept in (plain.FLOAT32_BITS, bits)
    )
    return np.array(found)[:, is_clear], exact, coarse


@functools.partial(jax.jit, static_argnums=(2, 3))
def _program(stack: Decoder, x: jax.Array, mesh: Mesh, grouping: Grouping) -> jax.Array:
    def run(stack: Decoder, x: jax.Array) -> jax.Array:
        experts = jax.tree.map(lambda stacked: stacked[-1], stack.blocks.experts)
        return experts(x, stack.arch, grouping)

    specs = partition_specs(stack, mesh), PartitionSpec()
    return jax.shard_map(run, mesh=mesh, in_specs=specs, out_specs=specs[1], check_vma=False)(
        stack, x
    )
