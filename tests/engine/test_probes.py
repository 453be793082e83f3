"""Forced choice, other poolings and interventions, against transformers."""

import json

import numpy as np
import pytest
import transformers

import permsnr_jax as ps
from tests.support import on_torch, tiny
from tests.support.on_torch import torch


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def prompt_tokens(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def test_forced_choice_and_poolings_match_transformers(cli, tmp_path):
    folder = tiny.write(tmp_path / "model", "mistral")
    fields = {
        "controls__forced_choice": True,
        "controls__poolings": "rules,question,last_token,without_first",
    }
    fields |= {"task__settings": "d2m4", "task__problems": 2, "batch__prompts": 4, "mesh__model": 2}
    assert cli(*tiny.flags(folder, tmp_path / "run", sampling__temperature=0, **fields))[0] == 0
    results, model = ps.open_workdir(tmp_path / "run"), on_torch.load(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    problems = rows(tmp_path / "run" / "d2m4" / "problems.jsonl")
    measured = rows(next((tmp_path / "run").glob("*/*/measurements.jsonl")))
    pooled = {name: results.pooled(pooling=name) for name in results.summary()["poolings"]}

    def count(text):
        return len(tokenizer(text, add_special_tokens=False)["input_ids"])

    hits = []
    for messages, row, response in zip(
        tiny.conversations(2, 4, (2, 4)), measured, results.responses(), strict=True
    ):
        prompt, problem = prompt_tokens(tokenizer, messages), problems[row["problem"]]
        replies = [
            tokenizer(f"Answer: {c}<end>", add_special_tokens=False)["input_ids"]
            for c in problem["choices"]
        ]
        scores = [on_torch.log_likelihood(model, prompt, reply) for reply in replies]
        np.testing.assert_allclose(row["choice_scores"], scores, rtol=1e-5)
        hits.append(problem["choices"][np.argmax(scores)] == problem["answer"])
        assert response["text"] == tokenizer.decode(on_torch.greedy(model, prompt, 6, [1, 2]))

        text, states = tokenizer.decode(prompt), on_torch.states(model, prompt)
        _, rules, question = messages[1]["content"].split("\n\n")
        spans = {
            "mean": slice(None),
            "without_first": slice(1, None),
            "last_token": slice(-1, None),
        }
        for name, part in {"rules": rules, "question": question}.items():
            start = count(text[: text.index(part)])
            spans[name] = slice(start, start + count(part))
        for name, span in spans.items():
            found = pooled[name][row["problem"], row["ordering"]]
            assert tiny.relative_error(found, states[:, span].mean(1)) < 1e-4, name
    assert results.summary()["forced_choice_accuracy"] == np.mean(hits)
    assert [row["forced_choice_correct"] for row in results.measurements()] == hits


@pytest.mark.slow
def test_an_intervention_matches_a_forward_hook(cli, llama, tmp_path):
    fields = {"intervene__layers": "1,2", "intervene__rank": 2, "intervene__scales": "0,1"}
    arguments = [
        "--mode=intervene",
        *tiny.flags(llama, tmp_path, task__problems=12, sampling__temperature=0, **fields),
    ]
    status, output, log = cli(*arguments, figures=True)
    assert status == 0, log
    assert "Interventions" in output
    assert list(tmp_path.glob("figures/*intervention*.png"))
    (root,) = tmp_path.glob("*/*/interventions/*")
    plain, model = ps.open_workdir(tmp_path), on_torch.load(llama)

    def states(condition):
        from permsnr_jax.io import files
        from permsnr_jax.workdir.chunks import Chunks

        return Chunks(files.as_path(root / condition)).states("mean", range(6, 12), 4)

    assert tiny.relative_error(states("ordering_x1.0"), plain.pooled()[6:]) < 1e-6
    assert rows(root / "ordering_x1.0" / "responses.jsonl") == plain.responses()[24:]

    for level in (1, 2):
        first_half = plain.pooled()[:6, :, level].astype(np.float64)
        mean = first_half.mean((0, 1))
        centres = first_half.mean(0) - mean
        directions = np.linalg.eigh(centres.T @ centres)[1][:, -2:]
        projector, centre = (torch.tensor(a).float() for a in (directions @ directions.T, mean))
        model.model.layers[level - 1].register_forward_hook(
            lambda _, __, x, projector=projector, centre=centre: x - (x - centre) @ projector
        )
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    prompts = [prompt_tokens(tokenizer, messages) for messages in tiny.conversations(12, 4)[24:]]
    expected = on_torch.pooled(model, prompts).reshape(6, 4, 4, 48)
    assert tiny.relative_error(states("ordering_x0.0"), expected) < 1e-4
    for row, prompt in zip(
        rows(root / "ordering_x0.0" / "responses.jsonl"), prompts[:6], strict=False
    ):
        assert row["text"] == tokenizer.decode(on_torch.greedy(model, prompt, 6, [1, 2]))

    conditions = json.loads((root / "effects.json").read_text())["conditions"]
    change = {c["subspace"]: c["change"]["snr"][0] for c in conditions if c["scale"] == 0}
    assert change["ordering"] == pytest.approx(
        (tiny.float64_snr(expected) - tiny.float64_snr(plain.pooled()[6:])).mean(), 1e-3
    )
    assert change["ordering"] < min(change["random"], change["matched"], 0)
    ordering, matched = (c for c in conditions if not c["scale"] and c["subspace"] != "random")
    assert matched["held_out_share"] == pytest.approx(ordering["held_out_share"], 1e-3)
    value, low, high = matched["ordering_minus"]["snr"]
    assert low < value == pytest.approx(change["ordering"] - change["matched"])
    assert value < high

    # As an earlier release stored them.
    older = [{k: v for k, v in c.items() if k != "held_out_share"} for c in conditions]
    effects = json.loads((root / "effects.json").read_text()) | {"conditions": older}
    del effects["stamp"]
    (root / "effects.json").write_text(json.dumps(effects))
    assert cli("--mode=report", "--workdir", tmp_path)[0] == 0
    assert json.loads((root / "effects.json").read_text())["conditions"] == conditions


@pytest.mark.parametrize(
    ("fields", "status", "message"),
    [
        ({"task__problems": 4}, 2, "too few"),
        ({"intervene__rank": 4}, 2, "lower it"),
        ({"intervene__rank": 1, "intervene__layers": 3}, 1, "from 1 to 2"),
    ],
)
def test_an_impossible_intervention_is_refused_before_loading(
    cli, llama, tmp_path, fields, status, message
):
    found, _, log = cli("--mode=intervene", *tiny.flags(llama, tmp_path, **fields))
    assert found == status
    assert message in log
    assert "loading" not in log
