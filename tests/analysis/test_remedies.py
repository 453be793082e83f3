import collections
import csv
import dataclasses
import math

import numpy as np
import pytest
from scipy import special, stats

import permsnr_jax as ps
from permsnr_jax.report.measures import remedies as measure
from permsnr_jax.report.phrases import Claims, Who
from permsnr_jax.tasks.problem import Problem, Setting
from permsnr_jax.workdir.answers import Answers
from permsnr_jax.workdir.marking import with_marks
from permsnr_jax.workdir.remedies import Remedies
from tests.support import mock_api, null_studies, planted, published, tiny

PRIOR = np.array([0.55, 0.25, 0.12, 0.08])


@pytest.fixture(scope="module")
def questions():
    return null_studies.setting_of("mmlu", problems=500)


def by_name(answers):
    return {remedied.name: remedied for remedied in Remedies(answers).all()}


def rows_of(answers):
    return {row["remedy"]: row for row in measure.compute(answers).rows}


def said(answers):
    who = Who.of("m", answers.setting)
    return " ".join(measure.sentences({who: measure.compute(answers)}, Claims([who])))


def knowing(setting, prior, noise=0.0):
    """It prefers the right option twofold, and each letter by its prior."""
    keys = np.reshape([p.under(o).answer for p, o in setting.prompts()], (-1, 4, 1))
    scores = np.log(prior * np.where(keys == np.array([*"ABCD"]), 2, 1) / 9)
    return scores + noise * np.random.default_rng(0).normal(size=scores.shape)


def test_the_remedies_for_options_equal_their_definitions(questions):
    scores = knowing(questions, PRIOR, noise=1)
    answers = null_studies.scored(questions, scores)
    found, rows = by_name(answers), rows_of(answers)
    p = np.exp(scores) / np.exp(scores).sum(-1, keepdims=True)
    fitted = np.flatnonzero(np.isnan(found["prior"].hits))
    assert len(fitted) == 25
    prior = np.mean([special.softmax(np.log(p[q]).mean(0)) for q in fitted], 0)
    assert list(Remedies(answers).prior().values()) == pytest.approx(prior)

    expected, changes = collections.defaultdict(list), collections.defaultdict(list)
    for q, problem in enumerate(questions.problems):
        key = "ABCD".index(problem.answer)
        picks = {
            name: [(np.argmax(values[r]) + r) % 4 for r in range(4)]
            for name, values in {
                "none": p[q],
                "prior": p[q] / prior,
                "batch": p[q] - p.mean(0),
            }.items()
        }
        picks["average"] = [np.argmax(sum(np.roll(p[q, r], r) for r in range(4)))]
        for name, options in picks.items():
            assert found[name].answers[q] == problem.lines[options[0]]
            if name != "prior" or q not in fitted:
                expected[name].append((key, options[0] == key))
                changes[name].append(len(set(options)) > 1)
        counts = np.bincount(picks["none"], minlength=4)
        tied = np.flatnonzero(counts == counts.max())
        expected["vote"].append((key, np.mean(tied == key)))
        changes["vote"].append(len(tied) > 1)
    plain = np.array(expected["none"])[:, 1]
    for name, pairs in expected.items():
        keys, hits = np.transpose(pairs)
        before = np.delete(plain, fitted) if name == "prior" else plain
        assert rows[name]["accuracy"].value == pytest.approx(hits.mean())
        assert name == "none" or rows[name]["gain"].value == pytest.approx((hits - before).mean())
        assert rows[name]["answer_changes"].value == pytest.approx(np.mean(changes[name]))
        assert rows[name]["rstd"] == pytest.approx(
            np.std([hits[keys == k].mean() for k in range(4)])
        )
    passes = {"none": 1, "vote": 4, "average": 4, "prior": 1.15, "batch": 1}
    assert {name: row["passes"] for name, row in rows.items()} == pytest.approx(passes)


def test_the_remedies_for_examples_equal_their_definitions():
    setting, rng = null_studies.setting_of("fewshot", problems=60), np.random.default_rng(0)
    choices = setting.problems[0].choices
    keys = np.array([choices.index(problem.answer) for problem in setting.problems])
    scores = 2 * rng.normal(size=(24, len(choices))) + rng.normal(size=(60, 24, len(choices)))
    scores[np.arange(60), :, keys] += 1.5
    answers = null_studies.scored(setting, scores)
    found, rows = by_name(answers), rows_of(answers)
    assert list(rows) == ["none", "vote", "batch", "best_order"]
    p, hits = special.softmax(scores, -1), scores.argmax(-1) == keys[:, None]
    others = [p[q] - np.delete(p, q, 0).mean(0) for q in range(60)]
    assert rows["none"]["accuracy"].value == pytest.approx(hits.mean())
    assert rows["batch"]["accuracy"].value == pytest.approx(
        np.mean(keys == np.argmax(others, -1).T)
    )
    assert list(Remedies(answers).prior().values()) == pytest.approx(p[:, 0].mean(0))

    is_fitted = np.isnan(found["best_order"].hits)
    assert is_fitted.sum() == 30
    entropies = [stats.entropy(np.bincount(picks)) for picks in scores[is_fitted].argmax(-1).T]
    gain = hits[~is_fitted, np.argmax(np.round(entropies, 9))].mean() - hits[~is_fitted].mean()
    assert rows["best_order"]["gain"].value == pytest.approx(gain)


def test_advice_on_the_order_of_examples_names_it():
    setting = null_studies.setting_of("fewshot", 60)
    choices = setting.problems[0].choices
    keys = np.array([choices.index(problem.answer) for problem in setting.problems])
    scores = np.zeros((60, 24, len(choices)))
    scores[..., 0] = 1
    scores[np.arange(60), 7, keys] = 2
    assert "that was chosen: ordering 7." in said(null_studies.scored(setting, scores))


def test_a_planted_prior_is_found_and_removed(questions):
    answers = null_studies.scored(questions, knowing(questions, PRIOR, noise=0.1))
    np.testing.assert_allclose([*Remedies(answers).prior().values()], PRIOR, atol=0.02)
    rows = rows_of(answers)
    assert rows["none"]["rstd"] > 0.3
    assert (rows["prior"]["accuracy"].value, rows["prior"]["rstd"]) == (1, 0)
    assert said(answers).startswith("Use ")

    unbiased = null_studies.scored(questions, knowing(questions, 0.25, noise=0.1))
    assert [row["gain"].value for row in rows_of(unbiased).values() if row["gain"]] == [0] * 4
    assert said(unbiased) == "No remedy is shown to help."


def test_a_model_that_only_likes_a_letter_is_not_helped_by_a_file_with_the_key_first(questions):
    problems = tuple(dataclasses.replace(problem, answer="A") for problem in questions.problems)
    scores = np.broadcast_to(np.log([0.1, 0.7, 0.1, 0.1]), (500, 4, 4))
    answers = null_studies.scored(dataclasses.replace(questions, problems=problems), scores)
    accuracies = [row["accuracy"].value for row in rows_of(answers).values()]
    assert accuracies == pytest.approx([0, 0.25, 0.25, 0.25, 0.25])
    assert Remedies(answers).average().hits.mean() == 0.25
    assert said(answers) == "No remedy is shown to help."


@pytest.mark.parametrize("score", ["auto", "contains"])
def test_a_vote_knows_no_key(score):
    """The marks would join the wrong texts in one problem, and the right ones in the other."""
    said = [
        ["Paris", "Paris", "Rome", "Oslo", "Bern"],
        ["Paris", "Lutetia", "Rome", "Rome", "Oslo"],
    ]
    problems = [Problem("", "", (*"abcd", n), "", "Paris", accepted=("Lutetia",)) for n in "12"]
    bank = tuple(tuple(np.roll(range(5), turn)) for turn in range(5))
    setting = Setting("s", tuple(problems), bank, score=score)
    rows = [
        {"problem": p, "ordering": o, "text": f"Answer: {said[p][o]}", "finished": True}
        for p, o in np.ndindex(2, 5)
    ]
    answers = Answers(setting, with_marks(setting, rows), False, [])
    assert by_name(answers)["vote"].hits.tolist() == [1, 0]


def test_a_vote_over_samples_says_so():
    setting = null_studies.setting_of("d2m4", problems=100, orderings=9)
    hits = np.random.default_rng(0).random((100, 9)) < 0.7
    text = said(null_studies.answers_of(setting, hits, is_sampled=True))
    assert text.startswith("Use a vote over the orderings: it takes 9 passes")
    assert "so asking again gains even in one order." in text


@pytest.mark.parametrize("has_keys", [True, False])
def test_remedies_can_be_taken_away(has_keys, cli, tmp_path):
    """A judge behind a server leans to the first place, and never has a tie among its tokens."""

    def answer(body):
        is_first = "Response A:\ngood" in mock_api.text_of(body)
        return mock_api.likes(
            {"A": math.log(0.6 if is_first else 0.3), "B": math.log(0.15 if is_first else 0.25)}
        )

    records = [{"input": f"Q{n}", "output_1": "bad", "output_2": "good"} for n in range(60)]
    records = [record | ({"label": 2} if has_keys else {}) for record in records]
    flags = "--config=judge", "--config.models=server:m", f"--workdir={tmp_path}/run"
    flags += "--config.task.score=loglik", "--config.sampling.max_new_tokens=0"
    file = published.json_lines(tmp_path / "f.jsonl", records)
    with mock_api.api(answer) as server:
        output = cli(*flags, f"--config.task.file={file}", server.flag, figures=True)[1]
    results = ps.open_workdir(tmp_path / "run")
    assert results.prior()["A"] == pytest.approx(1 / (1 + math.sqrt(0.15 * 0.25 / 0.6 / 0.3)))
    counts = collections.Counter(
        (r["remedy"], r["answer"], r["correct"]) for r in results.remedies()
    )
    expected = {("none", "bad", 0): 60, ("tie", "tie", 0): 60, ("average", "good", 1): 60}
    expected |= {("prior", "good", 1): 40, ("prior", "good", None): 20}
    assert counts == (expected if has_keys else {(*key[:2], None): 60 for key in expected})
    table = list(csv.DictReader((tmp_path / "run/tables/remedies.csv").read_text().splitlines()))
    assert [float(row["answer_changes"]) for row in table] == [1, 0, 0, 0]
    assert ("Use the average" in output) == has_keys
    assert (tmp_path / "run/figures/f_remedies.png").exists() == has_keys


@pytest.mark.parametrize("backend", ["jax", tiny.slow("transformers")])
@pytest.mark.parametrize("chat", [True, False])
def test_a_models_scores_are_a_studys(backend, chat, llama, tmp_path):
    config = planted.small_config("fewshot", tmp_path)
    config.task.columns = "after=text,answer=label"
    records = [{"text": f"T{n}", "label": ["1", "12", "no"][n % 3]} for n in range(7)]
    published.json_lines(tmp_path / "test.jsonl", records)
    config.models, config.task.orderings, config.prompt.chat = (str(llama),), 2, chat
    results = ps.run(config, tmp_path / "run")
    texts, rows = [row["user"] for row in results.prompts()], results.measurements()
    prompts = [[{"role": "user", "content": text}] for text in texts] if chat else texts
    model, choices = ps.load(llama, backend=backend), rows[0]["choices"]
    expected = np.array([row["choice_scores"] for row in rows])
    np.testing.assert_allclose(model.score(prompts, choices), expected, atol=1e-4)

    ragged = model.score(prompts[:2], [choices, choices[1::-1]])
    np.testing.assert_allclose(ragged[1], [*expected[1, 1::-1], -np.inf], atol=1e-4)
    for bad in ("AB", [["A"]], ["A", "A"], [" A", " B"], ["A "], {"A", "B"}, ["A", None], [b"A"]):
        with pytest.raises(ps.UsageError, match="choices"):
            model.score(prompts, bad)
