"""The Hopper kernel in the real engine, and what a run does if a kernel fails."""

import dataclasses
import logging
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu

from permsnr_jax.backend import Generation, Request, workload
from permsnr_jax.config.fields import BatchOptions, Sampling
from permsnr_jax.engine import decode, fused, hopper, platforms
from permsnr_jax.engine.hardware import Hardware, is_hopper
from permsnr_jax.engine.runner import Runner
from permsnr_jax.engine.verify import cases
from permsnr_jax.models.chat import Chat
from permsnr_jax.models.sources import locate
from tests.support import jax_model, kernel_cases, plain_kernel, tiny
from tests.support.jax_model import load_both
from tests.support.kernel_cases import HEADS, IDENTITIES, REQUESTS, STEPS

BFLOAT16 = jnp.dtype("bfloat16")
INTERPRETED = not is_hopper(jax.devices()[0])
AS_HOPPER = dataclasses.replace(platforms.GPU, tokens=512, interpreted=INTERPRETED)
needs_interpreter = pytest.mark.skipif(
    INTERPRETED and not hasattr(mosaic_gpu, "InterpretGPUParams"),
    reason="needs JAX 0.12.1 or a Hopper GPU",
)


def hopper_at_hand(count=1):
    return dataclasses.replace(Hardware.at_hand(count), platform=AS_HOPPER)


@pytest.fixture
def own_programs():
    """What is traced with a part replaced must serve no other test."""
    jax.clear_caches()
    yield
    jax.clear_caches()


def assert_matches_transformers(folder, family, parts, monkeypatch, pauses):
    monkeypatch.setattr(decode, "choose", lambda _, __, uniform, ___: kernel_cases.forced(uniform))
    arch, read = locate(str(kernel_cases.write(folder, family))).open_weights()
    work, batch = workload(REQUESTS, STEPS), BatchOptions(3, 3, "kernel")
    runner = Runner.place(arch, read, BFLOAT16, work, parts, batch, hopper_at_hand(parts))
    generation = Generation(Sampling(max_new_tokens=STEPS), (), IDENTITIES)
    shapes = dataclasses.replace(
        runner.shapes_for(REQUESTS, generation), logit_group=1, overbooks=True
    )
    outcomes = runner.run(REQUESTS, generation, shapes.with_pool(3, 1))
    outcomes = sorted(outcomes, key=lambda outcome: outcome.index)
    assert (shapes.platform.kernel, shapes.prefix_pages, bool(pauses)) == (True, 2, True)

    verdicts = jax_model.verdicts(runner, read, REQUESTS, outcomes, generation)
    verdict = next(candidate for candidate in verdicts if candidate.quantity == "logits")
    expected = np.load(kernel_cases.SAVED)[family]
    found = np.array([outcome.logits for outcome in outcomes])[..., : kernel_cases.KEPT_LOGITS]
    error = np.sqrt(np.square(found - expected).mean(-1) / expected.var()).max()
    print(f"{family}: {error / verdict.tolerance:.2f} of the tolerance")
    assert verdict.passed
    assert error < verdict.tolerance


@needs_interpreter
@pytest.mark.slow
@pytest.mark.newest
@pytest.mark.parity
@pytest.mark.parametrize("family", HEADS)
def test_the_kernel_matches_transformers(family, tmp_path, monkeypatch, pauses, own_programs):
    assert_matches_transformers(tmp_path, family, 1, monkeypatch, pauses)


@needs_interpreter
@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.newest
def test_real_weights_go_through_the_kernel():
    checkpoint = locate("HuggingFaceTB/SmolLM2-135M-Instruct")
    prompts = Chat(checkpoint).encode(tiny.conversations(3, 1, (2, 4)))
    requests, batch = [Request(p, logit_steps=8) for p in prompts], BatchOptions(3, 3, "kernel")
    arch, read = checkpoint.open_weights()
    runner = Runner.place(arch, read, BFLOAT16, workload(requests, 8), 1, batch, hopper_at_hand())
    generation = Generation(Sampling(0.0, max_new_tokens=8), (), IDENTITIES)
    outcomes = sorted(runner.run(requests, generation), key=lambda outcome: outcome.index)
    verdicts = jax_model.verdicts(runner, read, requests, outcomes, generation)
    print(verdicts)
    assert runner.hardware.platform.kernel
    assert [verdict.passed for verdict in verdicts] == [True] * 3


def test_the_engine_asks_the_kernel_for_the_right_keys(tmp_path, monkeypatch, pauses, own_programs):
    """With a model axis, which the interpreter cannot have: its devices would share memory."""
    monkeypatch.setattr(hopper, "attend", plain_kernel.gathered)
    assert_matches_transformers(tmp_path, "gemma2", 2, monkeypatch, pauses)


def assert_reads_a_short_prefix(folder, family, prefix):
    """The kernel reads that itself. The plain reference is held to transformers elsewhere."""
    requests = [dataclasses.replace(r, tokens=r.tokens[140 - prefix :]) for r in REQUESTS]
    arch, read = locate(str(kernel_cases.write(folder, family))).open_weights()
    work, batch = workload(requests, STEPS), BatchOptions(3, 4, "kernel")
    runner = Runner.place(arch, read, BFLOAT16, work, 1, batch, hopper_at_hand())
    generation = Generation(Sampling(max_new_tokens=STEPS), (), IDENTITIES)
    shapes = dataclasses.replace(runner.shapes_for(requests, generation), logit_group=1)
    outcomes = sorted(runner.run(requests, generation, shapes), key=lambda outcome: outcome.index)
    assert (work.prefix, shapes.kernel_reads_prefix) == (prefix, True)
    verdicts = jax_model.verdicts(runner, read, requests, outcomes, generation)
    assert [verdict for verdict in verdicts if not verdict.passed] == []


SHORT_PREFIXES = [("gemma2", 70), ("qwen2", 0), ("gpt_oss", 128), ("llama", 3)]


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("family", "prefix"), SHORT_PREFIXES)
def test_the_engine_asks_the_kernel_for_a_short_prefix(
    family, prefix, tmp_path, monkeypatch, own_programs
):
    monkeypatch.setattr(hopper, "attend", plain_kernel.gathered)
    assert_reads_a_short_prefix(tmp_path, family, prefix)


@needs_interpreter
@pytest.mark.slow
@pytest.mark.newest
@pytest.mark.parity
@pytest.mark.parametrize(("family", "prefix"), SHORT_PREFIXES[:2])
def test_the_kernel_reads_a_short_prefix(family, prefix, tmp_path):
    assert_reads_a_short_prefix(tmp_path, family, prefix)


def assert_reads_sets(folder, family):
    """Against the plain reference, which test_set_attention holds to transformers."""
    requests = [dataclasses.replace(r, items=(20, 150, 160, len(r.tokens) - 3)) for r in REQUESTS]
    arch, read = locate(str(kernel_cases.write(folder, family))).open_weights()
    work, batch = workload(requests, STEPS), BatchOptions(3, 3, "kernel")
    runner = Runner.place(arch, read, BFLOAT16, work, 1, batch, hopper_at_hand())
    generation = Generation(Sampling(max_new_tokens=STEPS), (), IDENTITIES)
    outcomes = sorted(runner.run(requests, generation), key=lambda outcome: outcome.index)
    assert runner.hardware.platform.kernel
    assert [v.passed for v in jax_model.verdicts(runner, read, requests, outcomes, generation)] == [
        True
    ] * 3
    assert not any(
        v.passed for v in jax_model.verdicts(runner, read, REQUESTS, outcomes, generation)[:2]
    )


@needs_interpreter
@pytest.mark.slow
@pytest.mark.newest
@pytest.mark.parity
@pytest.mark.parametrize("family", ["gemma2", "qwen2"])
def test_the_kernel_reads_sets(family, tmp_path):
    assert_reads_sets(tmp_path, family)


@pytest.mark.slow
def test_the_engine_asks_the_kernel_for_a_sets_window(tmp_path, monkeypatch, own_programs):
    monkeypatch.setattr(hopper, "attend", plain_kernel.gathered)
    assert_reads_sets(tmp_path, "gemma2")


@pytest.mark.sampled(1)
@pytest.mark.parametrize("family", HEADS)
def test_the_saved_outputs_are_transformers(family, tmp_path):
    found = kernel_cases.from_transformers(kernel_cases.write(tmp_path, family))
    np.testing.assert_allclose(np.load(kernel_cases.SAVED)[family], found, atol=2e-4)


def test_every_familys_head_shape_is_a_case():
    found = {a.family: (a.heads // a.kv_heads, a.head_width) for a in cases.architectures()}
    alike = {"granite": "llama", "granitemoe": "llama", "ministral3": "mistral"}
    assert found == {family: HEADS[alike.get(family, family)][:2] for family in [*HEADS, *alike]}


@needs_interpreter
@pytest.mark.slow
@pytest.mark.newest
@pytest.mark.parity
@pytest.mark.parametrize(("group", "width"), [(3, 32), (12, 128), (71, 64)])
def test_any_group_size(group, width):
    rng = np.random.default_rng(0)
    queries = jnp.array(rng.normal(0, width**-0.5, (3, 2, group, width)), BFLOAT16)
    pool = jnp.array(rng.normal(size=(4, 4, 128, width)), BFLOAT16)
    rows = jnp.array([[3, 1], [2, 0], [0, 0]]), jnp.array([70, 0, 0]), jnp.array([200, 1, 0])
    found, expected = (
        attend(queries, pool, *rows, 0.0, INTERPRETED)
        for attend in (hopper.attend, plain_kernel.gathered)
    )
    np.testing.assert_allclose(found.mean[:2], expected.mean[:2], atol=0.02)
    np.testing.assert_allclose(found.log_mass[:2], expected.log_mass[:2], atol=1e-3)
    assert (found.log_mass[2] < -1e20).all(), "an idle row"


@pytest.fixture(scope="module")
def covered(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("covered"), "llama", head_dim=32, num_hidden_layers=1)


PROMPTS = [[5, 6, 7, 8], [5, 9, 10]]


@pytest.fixture
def load(covered, monkeypatch, caplog, own_programs):
    """On a pretended Hopper, whose kernels are plain JAX. Also gives the engine's model."""
    hardware = hopper_at_hand()
    monkeypatch.setattr(Hardware, "at_hand", lambda: hardware)
    monkeypatch.setattr("permsnr_jax.engine.backend.check_attention", lambda *_: None)
    monkeypatch.setattr(logging.getLogger("permsnr_jax"), "propagate", True)
    monkeypatch.setattr(hopper, "attend", plain_kernel.gathered)
    monkeypatch.setattr(fused, "covers", lambda device, arch, dtype: dtype == BFLOAT16)
    monkeypatch.setattr(fused, "CUDNN", fused.XLA)
    return lambda dtype="bfloat16", **options: load_both(covered, dtype, **options)


def warnings(caplog):
    records = dict.fromkeys(caplog.records)  # pytest may catch one at two loggers
    return [record.getMessage() for record in records if record.levelno >= logging.WARNING]


def refuse(*_):
    raise NotImplementedError("no such graph")


def without_last_key(queries, pool, table, starts, stops, *rest):
    return plain_kernel.gathered(queries, pool, table, starts, stops - 1, *rest)


def not_finite(*arguments):
    return jax.tree.map(lambda x: x * jnp.nan, plain_kernel.gathered(*arguments))


def without_mask(queries, keys, values, visible, *rest, attend=fused.attend):
    return attend(queries, keys, values, visible | True, *rest)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("module", "planted", "said"),
    [
        (hopper, refuse, "NotImplementedError: no such graph"),
        (hopper, without_last_key, "its logits on this device differ"),
        (hopper, not_finite, "logits are not finite"),
        (fused, refuse, "NotImplementedError: no such graph"),
        (fused, without_mask, "its pooled states on this device differ"),
    ],
)
def test_a_kernel_that_fails_gives_way_to_xla(module, planted, said, load, monkeypatch, caplog):
    monkeypatch.setattr(module, "attend", planted)
    (model, in_engine), (usual, _) = load(), load(batch_attention="xla")
    assert in_engine.runner.hardware.platform.has_kernels
    for count in (8, 9):
        replies = model.generate(PROMPTS, max_new_tokens=count)
        assert replies == usual.generate(PROMPTS, max_new_tokens=count)
    (line,) = warnings(caplog)
    assert said in line
    assert "XLA's attention" in line
    assert not in_engine.runner.hardware.platform.has_kernels


@pytest.mark.parametrize("attention", ["auto", "kernel"])
def test_sound_kernels_stay_in_use(attention, load, caplog):
    (model, in_engine), (usual, plain) = (
        load(batch_attention=attention),
        load(batch_attention="xla"),
    )
    assert tiny.relative_error(model.pool(PROMPTS), usual.pool(PROMPTS)) < 0.01
    assert len(model.generate(PROMPTS, max_new_tokens=8)) == 2
    platform = in_engine.runner.hardware.platform
    assert (platform.kernel, platform.fused, warnings(caplog)) == (True, fused.XLA, [])
    assert not plain.runner.hardware.platform.has_kernels


def test_a_shape_that_the_kernel_does_not_cover_is_named(load, caplog):
    assert not load("float32")[1].runner.hardware.platform.kernel
    assert "does not cover heads of width 32 in float32" in warnings(caplog)[0]


@pytest.mark.parametrize(
    ("capability", "dtype", "changes", "expected"),
    [
        ("8.0", "bfloat16", {}, True),
        ("7.5", "bfloat16", {}, False),
        ("9.0", "float32", {}, False),
        ("9.0", "bfloat16", {"score_cap": 50.0}, False),
        ("8.9", "bfloat16", {"head_width": 256}, False),
        ("10.0", "bfloat16", {"head_width": 256}, True),
    ],
)
def test_what_cudnn_covers(capability, dtype, changes, expected, covered):
    arch = dataclasses.replace(locate(str(covered)).architecture, **changes)
    device = SimpleNamespace(compute_capability=capability)
    assert fused.covers(device, arch, jnp.dtype(dtype)) == expected


@pytest.mark.parametrize("mode", ["run", "check", "plan"])
def test_the_kernel_is_refused_without_a_hopper(mode, cli, llama, tmp_path):
    status, _, log = cli(f"--mode={mode}", *tiny.flags(llama, tmp_path, batch__attention="kernel"))
    assert status == 2, log
    assert log.count("\n") == 1, log
    assert "needs a Hopper GPU" in log
    assert not list(tmp_path.iterdir())
