"""Set attention: against transformers with a 4D mask, and in a study."""

import csv
import dataclasses

import numpy as np
import pytest

import permsnr_jax as ps
from permsnr_jax.backend import Generation, Request, workload
from permsnr_jax.config.fields import BatchOptions, Sampling, TaskOptions
from permsnr_jax.engine import fused
from permsnr_jax.engine.hardware import Hardware
from permsnr_jax.engine.platforms import CPU, GPU, TPU
from permsnr_jax.engine.runner import Runner
from permsnr_jax.models.chat import Chat
from permsnr_jax.models.sources import locate
from permsnr_jax.study.prompts import encode
from permsnr_jax.tasks.settings import make_settings
from tests.support import jax_model, on_torch, published, tiny
from tests.support.families import CASES, ONE_A_FAMILY
from tests.support.reports import all_said
from tests.support.stand_in import StandIn

STEPS = 14
_rng = np.random.default_rng(0)
_TOKENS = _rng.integers(3, 380, 170)
_CHOICES = (np.array([5]), np.array([5, 9, 7]))
REQUESTS = [  # equal tokens that are cut in other ways, with windows that end inside the items
    Request(_TOKENS[:length], ((items[0], items[-1]),), _CHOICES, items=items, logit_steps=STEPS)
    for length, items in [
        (170, (30, 41, 90, 160, 165)),
        (150, (30, 41, 60, 147)),
        (60, (12, 20, 30)),
    ]
]


def assert_matches_transformers(name, platform, folder):
    expected = on_torch.load(on_torch.write(folder, CASES[name]))
    hardware = dataclasses.replace(Hardware.at_hand(1), platform=platform)
    arch, read = locate(str(folder)).open_weights()
    work, batch = workload(REQUESTS, STEPS), BatchOptions(attention="xla")
    runner = Runner.place(arch, read, np.dtype("float32"), work, 1, batch, hardware)
    generation = Generation(Sampling(0.0, max_new_tokens=STEPS), (), np.zeros((3, 3), np.uint32))
    shapes = dataclasses.replace(runner.shapes_for(REQUESTS, generation), logit_group=1)
    outcomes = sorted(runner.run(REQUESTS, generation, shapes), key=lambda outcome: outcome.index)
    for request, found in zip(REQUESTS, outcomes, strict=True):
        length, items = len(request.tokens), request.items
        states, logits = on_torch.as_set(expected, [*request.tokens, *found.tokens], items)
        pooled = [states[:, :length].mean(1), states[:, items[0] : items[-1]].mean(1)]
        assert tiny.relative_error(found.pooled, pooled) < 1e-4
        np.testing.assert_allclose(found.logits, logits[length - 1 : -1], atol=3e-4)
        assert found.tokens == logits[length - 1 : -1].argmax(-1).tolist()
        for choice, score in zip(_CHOICES, found.scores, strict=True):
            log_probabilities = on_torch.as_set(expected, [*request.tokens, *choice], items)[
                1
            ].log_softmax(-1)
            picked = log_probabilities[length - 1 : -1][range(len(choice)), choice.tolist()]
            assert score == pytest.approx(picked.sum().item(), abs=3e-4)
    assert all(
        verdict.passed
        for verdict in jax_model.verdicts(runner, read, REQUESTS, outcomes, generation)
    )


@pytest.mark.parity
@pytest.mark.sampled(2)
@pytest.mark.parametrize("platform", [CPU, GPU, TPU], ids=lambda platform: platform.name)
@pytest.mark.parametrize("name", sorted({*ONE_A_FAMILY, "mistral-window", "qwen2-window"}))
def test_matches_transformers(name, platform, tmp_path):
    small = dataclasses.replace(platform, tokens=min(platform.tokens, 512))
    assert_matches_transformers(name, small, tmp_path)


def test_the_call_to_cudnn_masks_items_and_windows(tmp_path):
    platform = dataclasses.replace(GPU, tokens=512, fused=fused.XLA)
    assert_matches_transformers("mistral-window", platform, tmp_path)


def test_the_text_before_each_item_and_the_rest_are_tokenised_apart(llama):
    chat, (setting,) = Chat(locate(str(llama))), make_settings(TaskOptions(((2, 1),), 1, 3), 0)
    first, *others = encode(chat, setting, ("rules", "question"), as_sets=True)
    pieces = [chat.decode(piece.tolist()) for piece in np.split(first.tokens, first.items)]
    problem, whole = setting.problems[0], chat.render(setting.conversations()[0])
    assert pieces[1:-1] == sorted(f"{line}\n" for line in problem.lines)
    assert whole == pieces[0] + "".join(f"{line}\n" for line in problem.lines) + pieces[-1]
    assert first.spans[0] == (first.items[0], first.items[-1])
    assert chat.decode(first.tokens[slice(*first.spans[1])].tolist()) == problem.after
    assert all(np.array_equal(other.tokens, first.tokens) for other in others)


def test_a_set_model_gives_one_answer_and_no_snr(cli, llama, tmp_path):
    flags = tiny.flags([llama, f"set:{llama}"], tmp_path, controls__forced_choice=True)
    status, output, log = cli(*flags, figures=True)
    assert status == 0, log
    results = ps.open_workdir(tmp_path)
    plain, as_set = results.table()
    assert as_set["snr"] < 1e-6 < plain["snr"]
    texts = np.reshape([row["text"] for row in results.responses(f"set:{llama}")], (6, 4))
    assert (texts == texts[:, :1]).all() and len(set(texts[:, 0])) > 1
    assert "needs at least 3 models, has 1" in all_said(tmp_path)
    assert "same weights" not in output
    row = list(csv.DictReader((tmp_path / "tables/set_attention.csv").read_text().splitlines()))[1]
    hits = np.reshape(
        [r["forced_choice_correct"] for r in results.measurements(str(llama))], (6, 4)
    )
    assert float(row["set_less_shuffles"]) == pytest.approx(
        as_set["forced_choice_accuracy"] - hits[:, 1:].mean()
    )


def test_equal_sets_are_computed_once_and_letters_keep_them_apart(
    stand_in, cli, llama, tmp_path, monkeypatch
):
    counts, run = [], StandIn.run
    monkeypatch.setattr(StandIn, "run", lambda *given: counts.append(len(given[1])) or run(*given))
    assert cli(*tiny.flags(f"set:{llama}", tmp_path / "rules", task__orderings=20))[0] == 0
    flags = "--config=arc", f"--config.task.file={published.arc(tmp_path / 'arc.jsonl', count=2)}"
    _, output, _ = cli(*flags, f"--config.models=set:{llama},{llama}", f"--workdir={tmp_path}/arc")
    assert counts == [6, 8, 8]
    assert "still tell a set model their order" in " ".join(output.split())


@pytest.mark.parametrize(
    ("family", "fields", "message"),
    [
        ("llama", {"backend": "transformers"}, "set attention needs JAX"),
        ("gpt2", {"task__kind": "question_first"}, "needs text after the items"),
    ],
)
def test_what_cannot_be_a_set_is_refused_by_name(family, fields, message, cli, tmp_path):
    model = tiny.write(tmp_path / "model", family)
    status, _, log = cli(*tiny.flags(f"set:{model}", tmp_path / "run", **fields))
    assert status == 1, log
    assert message in log
    assert f"set:{model}" in log


def test_spans_give_the_states_of_single_items(llama):
    model, prompts = ps.load(llama), [_TOKENS[:40].tolist(), _TOKENS[5:30].tolist()]
    spans, expected = [[(0, 40), (7, 9)], [(24, 25), (3, 20)]], on_torch.load(llama)
    for found, prompt, ranges in zip(model.pool(prompts, spans=spans), prompts, spans, strict=True):
        states = on_torch.states(expected, prompt)
        assert tiny.relative_error(found, [states[:, a:b].mean(1) for a, b in ranges]) < 1e-4
    assert "".join(model.tokens("F(1) = 2")) == "<s>F(1) = 2"
    for bad in ([[(0, 41)], [(0, 1)]], [[(3, 3)], [(0, 1)]], [[(0, 1)]], [(0, 1), (0, 1)]):
        with pytest.raises(ps.UsageError, match="span"):
            model.pool(prompts, spans=bad)
