"""Problems that share their premises are one sample."""

import csv
import json
import zlib

import numpy as np
import pytest
from scipy import stats

import permsnr_jax as ps
from permsnr_jax.analysis import controls, intervals, subspaces
from permsnr_jax.config.fields import TaskOptions
from permsnr_jax.tasks.settings import make_settings
from tests.support import tiny
from tests.support.stand_in import StandIn

UNEVEN = np.array([0, 1, 1, 2, 0, 3, 3, 3, 4, 1])


def write(path, count, questions):
    """The stories take turns, so none lies in one piece."""
    rows = [
        {"lines": [f"F({n}) = 1", "G(1) = 2", "H(2) = 3"], "after": f"? {q}", "answer": 1}
        for q in range(questions)
        for n in range(count)
    ]
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def table(workdir, name):
    return list(csv.DictReader((workdir / name).read_text().splitlines()))


@pytest.fixture
def deaf_to_questions(llama, monkeypatch):
    """Its states and marks are noise that depends on the premises and their order alone."""
    tokenizer = tiny.tokenizers.Tokenizer.from_file(str(llama / "tokenizer.json"))

    class Deaf(StandIn):
        def steered(self, steering):
            return self

        def run(self, requests, generation, on_work=None):
            for outcome in super().run(requests, None):
                text = tokenizer.decode(requests[outcome.index].tokens.tolist())
                rng = np.random.default_rng(zlib.crc32(text.partition("?")[0].encode()))
                outcome.pooled = np.float32(rng.normal(size=(len(outcome.pooled), 4, 48)))
                outcome.tokens = tokenizer.encode(f"Answer: {rng.integers(2)}").ids[1:]
                outcome.finished = True
                yield outcome

    monkeypatch.setattr("permsnr_jax.commands.backends.JaxBackend", Deaf)


def study(cli, llama, workdir, count, questions, *flags, figures=False):
    file = write(workdir.with_suffix(".jsonl"), count, questions)
    fields = {"task__file": file, "task__problems": count * questions, "task__orderings": 6}
    fields |= {"sampling__max_new_tokens": 20, "sampling__temperature": 0, "chunk_prompts": 999}
    return cli(*tiny.flags(llama, workdir, **fields), *flags, figures=figures)


@pytest.mark.slow
def test_more_questions_on_the_same_stories_add_no_evidence(
    deaf_to_questions, cli, llama, tmp_path
):
    found = []
    for questions in (1, 8):
        workdir = tmp_path / f"q{questions}"
        flags = "--mode=intervene", "--config.intervene.rank=1", "--config.intervene.scales=0"
        assert study(cli, llama, workdir, 6, questions, *flags, figures=True)[0] == 0
        values = {name: c["average"] for name, c in ps.open_workdir(workdir).controls().items()}
        for name in ("accuracy", "invariance", "interventions"):
            for index, row in enumerate(table(workdir, f"tables/{name}.csv")):
                ends = (key for key in row if key.endswith(("_low", "_high")) and row[key])
                values |= {(name, index, key): float(row[key]) for key in ends}
        found.append(values)
    assert found[1] == pytest.approx(found[0], rel=1e-3, abs=1e-6)
    assert found[1]["null_p"] > 0.05
    assert found[1]["corrected_low"] < 0 < found[1]["corrected_high"]
    assert ("invariance", 0, "agreement_low") in found[1]
    assert [table(workdir, "results.csv")[0][key] for key in ("problems", "stories")] == ["48", "6"]


def test_a_control_that_needs_four_problems_needs_four_stories(stand_in, cli, llama, tmp_path):
    assert study(cli, llama, tmp_path / "run", 3, 4)[0] == 0
    found = ps.open_workdir(tmp_path / "run").controls()
    assert "null_p" in found
    assert {"corrected", "snr_low"} & found.keys() == set()
    status, _, log = study(cli, llama, tmp_path / "run", 3, 4, "--mode=intervene")
    assert status == 2, log
    assert "too few" in log


def test_one_story_has_no_snr_anywhere(stand_in, cli, llama, tmp_path):
    workdir = tmp_path / "run"
    flag = "--config.controls.poolings=last_token"
    assert study(cli, llama, workdir, 1, 5, flag, figures=True)[0] == 0
    results = ps.open_workdir(workdir)
    (stored,) = (json.loads(path.read_text()) for path in workdir.glob("*/*/summary.json"))
    for summary in (stored, results.summary(), *results.table()):
        assert not any(value for key, value in summary.items() if "snr" in key)
    assert table(workdir, "results.csv")[0]["snr"] == ""
    assert "run has no SNR: all its problems share" in (workdir / "report.html").read_text()
    assert table(workdir, "tables/accuracy.csv")[0]["accuracy_low"] == ""
    with pytest.raises(ps.UsageError, match="one story"):
        results.controls()
    assert results.pooled(layer=1).shape[:2] == (5, 6)
    assert study(cli, llama, workdir, 1, 5, flag, "--config.keep_pooled=False")[0] == 0


@pytest.mark.parametrize(
    ("reorder", "changes", "expected"),
    [
        ("lines", [{}, {"after": "Who?"}, {"before": "Who?"}, {"lines": ["b", "a"]}], 1),
        ("lines", [{}, {"lines": ["a", "c"]}], 2),
        ("choices", [{}, {"after": "Who?"}, {"choices": ["yes", "maybe"]}], 1),
        ("choices", [{"lines": None, "before": question} for question in ("Who?", "Why?")], 2),
    ],
)
def test_what_makes_a_story(reorder, changes, expected, tmp_path):
    record = {"lines": ["a", "b"], "after": "So?", "choices": ["yes", "no"], "answer": "yes"}
    (path := tmp_path / "a.json").write_text(json.dumps([record | change for change in changes]))
    (setting,) = make_settings(TaskOptions(file=str(path), reorder=reorder), 0)
    assert setting.story_count == expected


def test_the_controls_of_uneven_stories_match_float64_transcriptions():
    rng = np.random.default_rng(0)
    states = rng.standard_normal((5, 4, 1, 6))[UNEVEN] + rng.standard_normal((10, 4, 1, 6)) + 50
    states += rng.standard_normal((4, 1, 6))
    expected = [
        tiny.float64_snr(states),
        *(tiny.float64_snr(states[story != UNEVEN]) for story in range(5)),
    ]
    np.testing.assert_allclose(subspaces.jackknife_snr(states, UNEVEN), expected, rtol=1e-9)

    found = controls.snr_controls(states.astype(np.float32), 7, UNEVEN)["values"]
    labels = np.broadcast_to(np.arange(4, dtype=np.int32), (controls.SHUFFLES, 5, 4))
    null = [
        tiny.float64_snr(
            [row[relabelling[story]] for row, story in zip(states, UNEVEN, strict=True)]
        )[0]
        for relabelling in np.random.default_rng(7).permuted(labels, axis=-1)
    ]
    assert found["null_mean"]["average"] == pytest.approx(np.mean(null), 1e-4)
    assert found["null_p"]["average"] == (1 + np.sum(null >= expected[0] - 1e-9)) / 200

    def corrected(kept):
        by_story = [states[story == UNEVEN][:, :, 0] for story in kept]
        means = np.array([of_story.mean(0) for of_story in by_story])
        effects, pairs = means - means.mean(1, keepdims=True), ~np.eye(len(by_story), dtype=bool)
        signal, cross = (np.einsum("spw,tpw->st", x, x)[pairs].mean() / 4 for x in (effects, means))
        return signal * 4 / 3 / (np.mean([np.square(x).sum(-1).mean() for x in by_story]) - cross)

    without = [corrected(np.delete(range(5), story)) for story in range(5)]
    assert found["corrected"]["average"] == pytest.approx(
        5 * corrected(range(5)) - 4 * np.mean(without), 1e-3
    )


def test_an_interval_over_uneven_stories_is_the_jackknifes():
    rng = np.random.default_rng(0)
    numbers = np.repeat(np.arange(3000), rng.integers(1, 9, 3000))
    values = rng.random(3000)[numbers]
    without = [values[story != numbers].mean() for story in range(3000)]
    margin = stats.t.ppf(0.975, 2999) * np.sqrt(2999 * np.var(without))
    found = intervals.share_interval(values, intervals.Samples(numbers))
    assert found == pytest.approx(values.mean() + np.array([0, -margin, margin]), abs=margin / 30)
