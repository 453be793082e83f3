"""The Hopper kernel in the real engine, and the trial that decides whether it is used."""

import dataclasses
import logging
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu

from permsnr_jax.backend import Generation, Request, workload
from permsnr_jax.config.fields import BatchOptions, Sampling
from permsnr_jax.engine import decode, fused, hopper, kernel_trial, platforms
from permsnr_jax.engine.hardware import Hardware, is_hopper
from permsnr_jax.engine.runner import Runner
from permsnr_jax.engine.trial_work import Heads
from permsnr_jax.engine.verify import cases
from permsnr_jax.engine.verify.compare import compare
from permsnr_jax.models.chat import Chat
from permsnr_jax.models.sources import locate
from tests.support import kernel_cases, planted_kernel, tiny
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
    shapes = dataclasses.replace(runner.shapes_for(REQUESTS, generation), logit_group=1)
    outcomes = runner.run(REQUESTS, generation, shapes.with_pool(3, 1))
    outcomes = sorted(outcomes, key=lambda outcome: outcome.index)
    assert (shapes.platform.kernel, shapes.prefix_pages, bool(pauses)) == (True, 2, True)

    verdicts = compare(runner, REQUESTS, outcomes, generation)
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
    verdicts = compare(runner, requests, outcomes, generation)
    print(verdicts)
    assert runner.hardware.platform.kernel
    assert [verdict.passed for verdict in verdicts] == [True] * 3


def test_the_engine_asks_the_kernel_for_the_right_keys(tmp_path, monkeypatch, pauses, own_programs):
    """With a model axis, which the interpreter cannot have: its devices would share memory."""
    monkeypatch.setattr(hopper, "attend", planted_kernel.gathered)
    assert_matches_transformers(tmp_path, "gemma2", 2, monkeypatch, pauses)


def assert_reads_sets(folder, family):
    """Against the plain reference, which test_set_attention holds to transformers."""
    requests = [dataclasses.replace(r, items=(20, 150, 160, len(r.tokens) - 3)) for r in REQUESTS]
    arch, read = locate(str(kernel_cases.write(folder, family))).open_weights()
    work, batch = workload(requests, STEPS), BatchOptions(3, 3, "kernel")
    runner = Runner.place(arch, read, BFLOAT16, work, 1, batch, hopper_at_hand())
    generation = Generation(Sampling(max_new_tokens=STEPS), (), IDENTITIES)
    outcomes = sorted(runner.run(requests, generation), key=lambda outcome: outcome.index)
    assert runner.hardware.platform.kernel
    assert [v.passed for v in compare(runner, requests, outcomes, generation)] == [True] * 3
    assert not any(v.passed for v in compare(runner, REQUESTS, outcomes, generation)[:2])


@needs_interpreter
@pytest.mark.slow
@pytest.mark.newest
@pytest.mark.parity
@pytest.mark.parametrize("family", ["gemma2", "qwen2"])
def test_the_kernel_reads_sets(family, tmp_path):
    assert_reads_sets(tmp_path, family)


@pytest.mark.slow
def test_the_engine_asks_the_kernel_for_a_sets_window(tmp_path, monkeypatch, own_programs):
    monkeypatch.setattr(hopper, "attend", planted_kernel.gathered)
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
    keys, values = jnp.array(rng.normal(size=(2, 4, 2, 128, width)), BFLOAT16)
    rows = jnp.array([[3, 1], [2, 0], [0, 0]]), jnp.array([70, 0, 0]), jnp.array([200, 1, 0])
    found, expected = (
        attend(queries, keys, values, *rows, 0.0, INTERPRETED)
        for attend in (hopper.attend, planted_kernel.gathered)
    )
    np.testing.assert_allclose(found.mean[:2], expected.mean[:2], atol=0.02)
    np.testing.assert_allclose(found.log_mass[:2], expected.log_mass[:2], atol=1e-3)
    assert (found.log_mass[2] < -1e20).all(), "an idle row"


@pytest.fixture(scope="module")
def covered(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("covered"), "llama", head_dim=32, num_hidden_layers=1)


@pytest.fixture
def load_on_hopper(covered, tmp_path, monkeypatch, caplog):
    """Loads the model on a pretended Hopper, with a planted fault. Also gives its platform."""
    hardware, script = hopper_at_hand(), Path(planted_kernel.__file__)
    monkeypatch.setattr(Hardware, "at_hand", lambda: hardware)
    monkeypatch.setattr("permsnr_jax.engine.backend.check_attention", lambda *_: None)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(logging.getLogger("permsnr_jax"), "propagate", True)

    def call(fault, dtype="bfloat16", **options):
        caplog.clear()
        monkeypatch.setattr(kernel_trial, "COMMAND", [sys.executable, script, fault])
        model, in_engine = load_both(covered, dtype, **options)
        return model, in_engine.runner.hardware.platform

    return call


@pytest.fixture
def load(load_on_hopper, caplog):
    """Returns the model, whether it uses the kernel, and what the log says of the kernel."""

    def call(*arguments, **options):
        model, platform = load_on_hopper(*arguments, **options)
        lines = [record.getMessage() for record in caplog.records if "kernel" in record.msg]
        return model, platform.kernel, lines

    return call


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("crash", "crashed in its trial, with status -6"),
        ("hang", "did not finish its trial in 10 s"),
        ("api", "AttributeError: no wgmma"),
        ("last key", "values that are off"),
        ("no window", "values that are off"),
        ("nan", "values that are off by nan"),
        ("slow", "took 1.50 times as long"),
    ],
)
def test_a_kernel_that_fails_its_trial_is_not_used(fault, said, load, monkeypatch):
    if fault == "hang":
        monkeypatch.setattr(kernel_trial, "SECONDS", 10)
    monkeypatch.setattr(hopper, "attend", None)
    model, uses_kernel, (line,) = load(fault)
    assert uses_kernel is False
    assert said in line
    assert "XLA's attention" in line
    assert load("none")[1:] == (False, [line]), "the verdict is kept"
    # The self-check compares these with the plain reference, too.
    prompts, usual = [[5, 6, 7, 8], [5, 9, 10]], load("crash", batch_attention="xla")[0]
    assert model.generate(prompts, max_new_tokens=8) == usual.generate(prompts, max_new_tokens=8)


def test_a_sound_kernel_is_tried_once_for_each_card_version_and_shape(load, tmp_path, monkeypatch):
    assert load("none")[1:] == (True, [])
    assert load("crash")[1:] == (True, [])
    trials, heads = tmp_path / "trials", Heads(2, 3, 32, 0.0)
    counting = """echo >> "$0"; echo '{"tried": true, "objection": ""}'"""
    monkeypatch.setattr(kernel_trial, "COMMAND", ["sh", "-c", counting, trials])
    for card, shape in [("cpu", heads), ("other", heads), ("cpu", heads._replace(group=4))] * 2:
        kernel_trial.objection("kernel", card, shape, True)
    monkeypatch.setattr(jax, "__version__", "9.9")
    kernel_trial.objection("kernel", "cpu", heads, True)
    monkeypatch.setattr(kernel_trial.cuda, "driver_version", lambda: "another driver")
    kernel_trial.objection("kernel", "cpu", heads, True)
    kernel_trial.objection("cudnn", "cpu", heads, True)
    assert len(trials.read_text().splitlines()) == 5


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_a_trial_that_is_interrupted_from_outside_is_not_remembered(name, tmp_path, monkeypatch):
    code = f"import os, signal, time; os.kill(os.getpid(), signal.{name}); time.sleep(30)"
    monkeypatch.setattr(kernel_trial, "COMMAND", [sys.executable, "-c", code])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert "interrupted" in kernel_trial.objection("kernel", "H100", Heads(2, 3, 32, 0.0), False)
    assert not list(tmp_path.rglob("*.json"))


@pytest.mark.slow
def test_a_trial_that_could_not_start_is_held_again(load):
    _, uses_kernel, (line,) = load("card full")
    assert uses_kernel is False
    assert "could not be tried" in line
    assert load("none")[1]


def test_the_choice_can_be_forced_where_the_kernel_covers_the_shape(load):
    assert load("crash", batch_attention="kernel")[1:] == (True, [])
    assert load("crash", batch_attention="xla")[1:] == (False, [])
    _, uses_kernel, (line,) = load("crash", "float32", batch_attention="kernel")
    assert uses_kernel is False
    assert "does not cover heads of width 32 in float32" in line


@needs_interpreter
@pytest.mark.slow
@pytest.mark.newest
def test_the_real_kernel_is_right_in_its_trial(tmp_path, monkeypatch):
    small = "from permsnr_jax.engine import kernel_trial, trial_work\n"
    small += "trial_work.POOL_BYTES = 1 << 18; kernel_trial.serve()"
    monkeypatch.setattr(kernel_trial, "COMMAND", [sys.executable, "-c", small])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    objection = kernel_trial.objection("kernel", "cpu", Heads(1, 7, 128, 0.0), interpreted=True)
    assert "times as long" in objection, "an interpreter is only slow"


@pytest.fixture
def load_with_cudnn(load_on_hopper, monkeypatch, caplog):
    """On a pretended card whose cuDNN is XLA. The sampling kernel takes no trial."""
    monkeypatch.setattr(fused, "covers", lambda *_: True)
    monkeypatch.setattr(fused, "CUDNN", fused.XLA)

    def call(fault, attention="kernel"):
        model, platform = load_on_hopper(fault, batch_attention=attention)
        lines = [record.getMessage() for record in caplog.records if "cuDNN" in record.msg]
        return model, platform.fused, lines

    return call


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("api", "NotImplementedError: no such graph"),
        ("no mask", "values that are off"),
        ("last key", "values that are off"),
        ("nan in padding", "values that are off by nan"),
        ("slow", "took 1.50 times as long"),
    ],
)
def test_cudnn_is_not_used_if_it_fails_its_trial(fault, said, load_with_cudnn):
    _, implementation, (line,) = load_with_cudnn(fault)
    assert not implementation
    assert said in line


def test_cudnn_is_used_if_it_passes_and_is_not_turned_off(load_with_cudnn):
    model, implementation, lines = load_with_cudnn("none")
    assert (implementation, lines) == (fused.XLA, [])
    usual, implementation, _ = load_with_cudnn("none", "xla")
    assert not implementation
    prompts = [[5, 6, 7, 8], [5, 9, 10]]
    assert tiny.relative_error(model.pool(prompts), usual.pool(prompts)) < 0.01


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
