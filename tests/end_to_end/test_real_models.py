"""Real weights in float32, against the paper's method in transformers."""

import dataclasses
import os

import numpy as np
import pytest
import transformers

import permsnr_jax as ps
from permsnr_jax.engine import platforms
from permsnr_jax.engine.hardware import Hardware
from tests.support import on_torch, tiny
from tests.support.paths import ROOT

pytestmark = [pytest.mark.hub, pytest.mark.slow]

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def paper_tokens(tokenizer, messages):
    if tokenizer.chat_template:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    return tokenizer(messages[0]["content"] + "\n" + messages[1]["content"])["input_ids"]


@pytest.mark.parametrize(
    ("name", "problems", "orderings", "new_tokens"),
    [
        (SMALL, 3, 4, 24),
        ("HuggingFaceTB/SmolLM2-360M-Instruct", 2, 2, 10),
        ("openai-community/gpt2", 2, 2, 16),
        ("EleutherAI/pythia-160m", 2, 2, 16),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", 2, 2, 10),
    ],
)
def test_matches_transformers(name, problems, orderings, new_tokens):
    conversations = tiny.conversations(problems, orderings, (2, 4))
    tokenizer, expected = transformers.AutoTokenizer.from_pretrained(name), on_torch.load(name)
    prompts = [paper_tokens(tokenizer, messages) for messages in conversations]
    model = ps.load(name, dtype="float32")

    pooled, expected_pooled = model.pool(conversations), on_torch.pooled(expected, prompts)
    assert pooled.dtype == np.float32
    assert pooled.shape == expected_pooled.shape
    assert tiny.relative_error(pooled, expected_pooled) < 1e-4

    shape = (problems, orderings, *pooled.shape[1:])
    snr, expected_snr = (
        ps.permutation_snr(pooled.reshape(shape)),
        tiny.float64_snr(expected_pooled.reshape(shape)),
    )
    assert snr[0] < 1e-8, "every ordering has the same bag of tokens"
    np.testing.assert_allclose(snr[1:], expected_snr[1:], rtol=1e-3)

    for reply, prompt in zip(
        model.generate(conversations[1:3], max_new_tokens=new_tokens, temperature=0.0),
        prompts[1:3],
        strict=True,
    ):
        assert reply.tokens == on_torch.greedy(
            expected, prompt, new_tokens, [tokenizer.eos_token_id]
        )
        assert reply.text == tokenizer.decode(reply.tokens)
        assert reply.finished == (len(reply.tokens) < new_tokens)


def test_the_two_back_ends_agree(cli, tmp_path):
    fields = {"task__problems": 2, "task__orderings": 2, "sampling__temperature": 0}
    fields |= {"controls__forced_choice": True, "controls__snr": False}
    for backend in ("jax", "transformers"):
        assert cli(*tiny.flags(SMALL, tmp_path / backend, backend=backend, **fields))[0] == 0
    ours, theirs = (ps.open_workdir(tmp_path / backend) for backend in ("jax", "transformers"))
    assert ours.responses() == theirs.responses()
    assert ours.summary()["snr"] == pytest.approx(theirs.summary()["snr"], 1e-4)
    np.testing.assert_allclose(*map(tiny.choice_scores, tmp_path.iterdir()), atol=1e-3)


def test_the_papers_study_on_the_gpus_code_path(cli, tmp_path, monkeypatch):
    """On CPU devices, or on a real GPU where the tests run with JAX_PLATFORMS=cuda,cpu."""
    config = ROOT / "configs" / "paper.py"
    fields = {"models": SMALL, "task.problems": 6, "task.orderings": 4, "dtype": "float32"}
    fields |= {"sampling.temperature": 0, "sampling.max_new_tokens": 16}
    flags = [f"--config={config}", *(f"--config.{k}={v}" for k, v in fields.items())]
    variables = os.environ | {"JAX_PLATFORMS": "cpu"}
    on_cpu = tiny.start([*flags, f"--workdir={tmp_path / 'cpu'}"], env=variables)
    assert "error" not in on_cpu.communicate()[1]
    as_gpu = dataclasses.replace(Hardware.at_hand(1), platform=platforms.GPU)
    monkeypatch.setattr(Hardware, "at_hand", lambda: as_gpu)
    assert cli(*flags, f"--workdir={tmp_path / 'gpu'}")[0] == 0
    assert len(ps.open_workdir(tmp_path / "gpu").table()) == 3
    tiny.assert_same_results(tmp_path / "gpu", tmp_path / "cpu")


def test_the_main_job_with_helpers_matches_transformers(cli, tmp_path, monkeypatch):
    """On the GPU's code path, so that a helper also runs the self-check."""
    models = SMALL, "HuggingFaceTB/SmolLM2-360M-Instruct"
    fields = {"models": ",".join(models), "task.problems": 6, "task.orderings": 4, "helpers": 2}
    fields |= {"dtype": "float32", "sampling.temperature": 0, "sampling.max_new_tokens": 16}
    flags = [f"--config.{name}={value}" for name, value in fields.items()]
    as_gpu = dataclasses.replace(Hardware.at_hand(1), platform=platforms.GPU)
    monkeypatch.setattr(Hardware, "at_hand", lambda: as_gpu)
    status, _, log = cli(f"--config={ROOT / 'configs/d3m4.py'}", *flags, f"--workdir={tmp_path}")
    assert status == 0, log
    results = ps.open_workdir(tmp_path)
    for name in models:
        tokenizer, expected = transformers.AutoTokenizer.from_pretrained(name), on_torch.load(name)
        prompts = [paper_tokens(tokenizer, each) for each in tiny.conversations(6, 4, (3, 4))]
        pooled = np.concatenate(results.pooled(name))
        error = tiny.relative_error(pooled, on_torch.pooled(expected, prompts))
        print(f"{name}: {error:.1e}")
        assert error < 1e-4
        for row, prompt in zip(results.responses(name), prompts, strict=True):
            tokens = on_torch.greedy(expected, prompt, 16, [tokenizer.eos_token_id])
            assert (row["text"], row["tokens"]) == (tokenizer.decode(tokens), len(tokens))
