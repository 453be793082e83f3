"""The experts alone, token by token.

In a whole model, rounding sends some tokens to other experts, which could hide a fault in one.
Here both sides get the same inputs, so they choose the same experts except in a near-exact tie.
"""

from typing import NamedTuple

import numpy as np

from permsnr_jax.engine import programs
from permsnr_jax.engine.mesh import DATA_AXIS
from permsnr_jax.engine.runner import Runner
from permsnr_jax.engine.verify import plain_layer as plain
from permsnr_jax.engine.verify.plain_model import Weights

_TIE = 1e-4  # of the spread of a token's router logits
_TOKENS_EACH = 16  # tokens that an expert gets on average


class ExpertOutputs(NamedTuple):
    inputs: np.ndarray  # [tokens, width]
    outputs: np.ndarray  # [groupings, tokens, width]


def expert_outputs(runner: Runner) -> ExpertOutputs | None:
    """What the engine makes of random inputs in the last layer, as in a pass and as in a step."""
    arch = runner.arch
    if not arch.experts:
        return None
    platform = runner.hardware.platform
    count = -(-_TOKENS_EACH * arch.experts // arch.active_experts // 128) * 128
    rng = np.random.default_rng(0)
    x = rng.standard_normal((max(count, platform.tokens), arch.width)).astype(runner.dtype)
    found = []
    for grouping, inputs in {platform.in_pass: x, platform.in_steps: x[:count]}.items():
        placed = programs.distribute([inputs] * runner.mesh.shape[DATA_AXIS], runner.mesh)
        y = programs.last_experts(runner.stacks[-1], placed, mesh=runner.mesh, grouping=grouping)
        found.append(np.asarray(y)[:count])
    return ExpertOutputs(x[:count].astype(np.float32), np.array(found))


def beside_plain(found: ExpertOutputs, weights: Weights, bits: int) -> list[np.ndarray]:
    """For the tokens in no tie: the engine's outputs, the exact ones, and rounded ones."""
    arch = weights.arch
    experts = weights.block(arch.layers - 1).experts
    assert experts is not None
    x = found.inputs
    logits = np.sort(plain.linear(experts.router, x, plain.FLOAT32_BITS))[:, ::-1]
    gaps = -np.diff(logits[:, arch.active_experts - 1 : arch.active_experts + 1])
    is_clear = (gaps > _TIE * logits.std(1, keepdims=True)).all(1)
    shares = plain.routed(experts, arch, x, plain.FLOAT32_BITS)
    expected = (plain.mixed(experts, arch, x, shares, n) for n in (plain.FLOAT32_BITS, bits))
    return [outputs[..., is_clear, :] for outputs in (found.outputs, *expected)]
