"""The Hopper kernel for experts, against XLA's way and in the real engine."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from permsnr_jax.commands.check import check_random
from permsnr_jax.engine import hopper
from permsnr_jax.engine.verify import cases
from permsnr_jax.models import expert_kernel
from permsnr_jax.models.decoder import Decoder
from permsnr_jax.models.experts import Grouping
from permsnr_jax.models.placement import Split
from tests.engine.test_kernel import (
    BFLOAT16,
    INTERPRETED,
    hopper_at_hand,
    needs_interpreter,
    own_programs,  # noqa: F401
)
from tests.support import plain_kernel, tiny

ARCHITECTURES = {arch.family: arch for arch in cases.architectures() if arch.experts}


@needs_interpreter
@pytest.mark.slow
@pytest.mark.newest
@pytest.mark.parity
@pytest.mark.parametrize(
    ("family", "width", "hidden", "tokens"),
    [("qwen3_moe", 128, 64, 70), ("gpt_oss", 192, 320, 300)],
)
def test_the_kernel_matches_xla(family, width, hidden, tokens):
    """Expert 0 gets every token, and expert 1 none: its weights are not finite."""
    sizes = {"width": width, "hidden_width": hidden, "experts": 4, "active_experts": 2}
    arch = dataclasses.replace(ARCHITECTURES[family], **sizes)
    read = cases.lively_reader(arch)

    def fill(name, dimensions):
        values = read(name, Split(arch).shape(dimensions), BFLOAT16)
        if name == "blocks.router.weight":
            values[:, :2, 0] = 9, -9
        if name == "blocks.up.weight":
            values[:, 1] = np.inf
        return jnp.asarray(values)

    decoder = Decoder(fill, arch)
    x = np.random.default_rng(0).normal(size=(width, tokens))
    x[0] = 3

    def outputs(grouping):
        def run(_):
            return decoder.block(jnp.int32(1)).experts(jnp.asarray(x, BFLOAT16), arch, grouping)

        mesh = hopper_at_hand().mesh_for(arch, BFLOAT16, None, 1)
        whole = jax.shard_map(run, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
        return np.asarray(jax.jit(whole)(0)).T

    found = outputs(Grouping.INTERPRETED if INTERPRETED else Grouping.BY_KERNEL)
    assert tiny.relative_error(found, outputs(Grouping.IN_BLOCKS)) < 0.01


def other_layers(rows, weights, owners, *rest):
    return plain_kernel.grouped(rows, weights, (owners + len(weights) // 2) % len(weights), *rest)


@pytest.mark.sampled(1)
@pytest.mark.usefixtures("own_programs")
@pytest.mark.parametrize(
    ("family", "parts", "kernel"),
    [
        ("gpt_oss", 2, plain_kernel.grouped),
        ("qwen3_moe", 1, plain_kernel.grouped),
        ("qwen3_moe", 1, other_layers),
    ],
)
def test_the_check_covers_the_kernel(family, parts, kernel, monkeypatch):
    calls = []
    monkeypatch.setattr(hopper, "attend", plain_kernel.gathered)
    monkeypatch.setattr(expert_kernel, "multiply", lambda *a: calls.append(a) or kernel(*a))
    verdicts = check_random(ARCHITECTURES[family], BFLOAT16, parts, hopper_at_hand(parts))
    failed = [verdict.quantity for verdict in verdicts if not verdict.passed]
    assert calls
    assert "experts' outputs" in failed if kernel is other_layers else failed == []


def test_xla_and_the_fall_back_use_no_kernel_for_experts():
    hardware, split = hopper_at_hand(), Split(ARCHITECTURES["gpt_oss"])
    suited = hardware.with_attention("auto", split, BFLOAT16, sampling=False)
    assert suited.platform.in_pass is suited.platform.in_steps is not Grouping.IN_BLOCKS
    for plain in (suited.without_kernels(), hardware.with_attention("xla", split, BFLOAT16, False)):
        assert (plain.platform.in_pass, plain.platform.in_steps) == (
            Grouping.IN_BLOCKS,
            Grouping.NONE,
        )
