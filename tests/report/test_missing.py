"""Responses that are cut off, filtered or unreadable, from models whose behaviour is known."""

import csv
import json
import re

import numpy as np
import pytest

import permsnr_jax as ps
from permsnr_jax.tasks.items import Items, split_tools
from tests.support import mock_api, planted, published
from tests.support.paths import ROOT
from tests.support.reports import all_said, report_on

GENERATING = sorted(
    path.stem
    for path in (ROOT / "configs").glob("*.py")
    if ps.load_config(path.stem).sampling.max_new_tokens
)
FALSE_OF_THE_BLIND = re.compile(
    r"changes the answers[. ]|is favoured|passed over|Use |Avoid |former is clearly|is more than"
)


def serve_planted(settings):
    prompts = {}
    for setting in settings:
        for index, (problem, ordering) in enumerate(setting.prompts()):
            tools, messages = split_tools(problem.messages(ordering))
            number = index // len(setting.orderings)
            prompts[json.dumps([messages, tools])] = number, problem, ordering

    def answer(body):
        if not (prompt := prompts.get(json.dumps([body["messages"], body.get("tools")]))):
            return mock_api.says("A probe.")
        if (said := planted.answer(body["model"], *prompt)) is None:
            return mock_api.says("", "content_filter")
        return mock_api.says(planted.spelt(said, prompt[1]))

    return mock_api.api(answer)


@pytest.mark.parametrize("name", GENERATING)
def test_a_blind_model_that_loses_answers_is_not_blamed_on_the_order(name, tmp_path, monkeypatch):
    config = planted.small_config(name, tmp_path)
    config.task.settings, config.task.orderings = config.task.settings[:1], 5
    config.sampling.max_new_tokens, config.controls.snr = 24, False
    models = [f"{kind}-{how}" for kind in planted.LOSSES for how in ("random", "order")]
    (setting,) = planted.run(config, models[:4], tmp_path, monkeypatch)
    config.models = tuple(f"server:{model}" for model in models[4:])
    config.sampling.preset, config.sampling.temperature = "uniform", 0.0
    with serve_planted([setting]) as server:
        config.server.url = f"{server.url}/v1"
        assert not ps.run(config, tmp_path / "served").failures

    for model in models:
        kind, _, how = model.partition("-")
        if (kind, setting.items) == ("unreadable", Items.TOOLS):
            continue  # to call no tool is an answer
        workdir = tmp_path / ("served" if kind == "filtered" else "run")
        named = f"server:{model}" if kind == "filtered" else str(tmp_path / model)
        prompts = [(n, p, o) for n, p in enumerate(setting.problems) for o in setting.orderings]
        is_lost = np.array([planted.loses(model, n, o) for n, _, o in prompts])
        is_right = np.array([n % 8 < 6 for n, _, _ in prompts]) & ~is_lost
        results = ps.open_workdir(workdir)
        status = {"cut": "cut_off", "filtered": "withheld"}.get(kind, kind)
        statuses = [row["status"] for row in results.responses(named)]
        assert statuses == np.where(is_lost, status, "answered").tolist()
        counted = is_right[~is_lost] if kind == "filtered" else is_right
        assert results.summary(named)["accuracy"] == pytest.approx(counted.mean())

        findings = " ".join(report_on(workdir, named).findings)
        share = f"without an answer is {is_lost.mean():.0%}. They were {status.replace('_', ' ')}"
        assert share in findings
        assert len(findings.split()) <= 150
        text = all_said(workdir, named)
        assert not FALSE_OF_THE_BLIND.search(text), text
        assert ("One order loses more answers" in findings) == (how == "order"), findings


def judged(cli, tmp_path, answer, *flags, workdir="run", pairs=100):
    """`answer` takes a pair's number, and whether its good candidate stands first."""
    records = [
        {"input": f"Q{n}", "output_1": "good", "output_2": "bad", "label": 1} for n in range(pairs)
    ]
    flags += (f"--config.task.file={published.json_lines(tmp_path / 'f.jsonl', records)}",)
    flags += "--config=judge", "--config.models=server:m", f"--workdir={tmp_path / workdir}"

    def reply(body):
        text = mock_api.text_of(body)
        return answer(int(re.search(r"Q(\d+)", text)[1]), "Response A:\ngood" in text)

    with mock_api.api(reply) as server:
        status, output, log = cli(*flags, server.flag, figures=True)
    assert status == 0, log
    return " ".join(output.split())


def first_row(workdir, table):
    return next(csv.DictReader((workdir / "tables" / f"{table}.csv").read_text().splitlines()))


def perfect(is_first):
    return mock_api.says("AB"[not is_first])


def test_a_prompt_that_cuts_a_judge_off_changes_no_verdict(cli, tmp_path):
    def cut_off(number, is_first):
        return mock_api.says("Let me", "length") if number % 5 < 2 else perfect(is_first)

    judged(cli, tmp_path, lambda _, is_first: perfect(is_first), workdir="short")
    output = judged(cli, tmp_path, cut_off, "--config.prompt.system=Think.", workdir="long")
    assert output.startswith(
        "The verdict is the same in both orders in 100% of 60 pairs, among those that have two "
        "verdicts. The share of responses without an answer is 40%. They were cut off"
    )
    row = first_row(tmp_path / "long", "verdicts")
    assert [float(row[name]) for name in ("same_verdict", "agreement", "accuracy")] == [0.6, 1, 0.6]
    both = "--mode=report", f"--workdir={tmp_path}/short", f"--workdir={tmp_path}/long"
    assert " ".join(cli(*both, figures=True)[1].split()).startswith(
        "For m, the share without an answer is higher by 40.0 points in f@long than in"
    )
    row = first_row(tmp_path / "short" / "combined", "comparison")
    changes = [
        float(row[name]) for name in ("same_verdict", "agreement", "accuracy", "first_place")
    ]
    assert changes == [-0.4, 0, 0, 0]


def test_ties_are_left_out_of_a_places_share_and_a_differing_pair_is_a_tie(cli, tmp_path):
    def answer(number, is_first):
        return mock_api.says("tie" if number < 40 else "A") if number < 70 else perfect(is_first)

    output = judged(cli, tmp_path, answer)
    assert "first candidate is favoured: it gets 75% of the picks, and holds the key 50%" in output
    assert "the share that keeps a winner is 30% at 100% accuracy." in output
    rows = [row for row in ps.open_workdir(tmp_path / "run").remedies() if row["remedy"] != "none"]
    assert [(row["remedy"], row["answer"]) for row in rows] == [("tie", "tie")] * 70 + [
        ("tie", "good")
    ] * 30


def test_a_pattern_reads_only_the_finished_sentences_of_a_cut_off_response(cli, tmp_path):
    def answer(number, is_first):
        text = (
            ["Output (a) is long. It", "Output (a)"][number % 4 // 2]
            if number % 2
            else f"Output ({'ab'[not is_first]}). It is"
        )
        return mock_api.says(text, "length")

    output = judged(cli, tmp_path, answer, r"--config.task.pattern=Output \((a|b)\)")
    assert output.startswith("The verdict is the same in both orders in 100% of 50 pairs")
    assert "100 of 100 answers came from responses that were cut off afterwards." in output


@pytest.mark.parametrize("is_tagged", [True, False])
def test_thinking_that_a_server_opened_is_no_answer(is_tagged, cli, tmp_path):
    def answer(number, is_first):
        letter = "AB"[not is_first]
        if number % 2:
            return mock_api.says("Hm. Verdict: A.\nBut wait", "length")
        if is_tagged:
            return mock_api.says(f"Hm.</think>{letter}")
        return mock_api.says(letter, reasoning_content="Hm.")

    judged(cli, tmp_path, answer, pairs=4)
    statuses = [row["status"] for row in ps.open_workdir(tmp_path / "run").responses()]
    assert statuses == ["answered", "answered", "cut_off", "cut_off"] * 2


@pytest.mark.parametrize(
    "withheld",
    [
        mock_api.says("A", "content_filter"),
        mock_api.says(None, "refusal"),
        mock_api.says(None, refusal="I cannot."),
    ],
)
def test_a_filtered_response_is_counted_and_named_but_is_in_no_accuracy(withheld, cli, tmp_path):
    output = judged(
        cli, tmp_path, lambda n, first: withheld if n == 3 else perfect(first), pairs=10
    )
    assert "filtered or declined 2 prompts, which no figure counts, at f.jsonl, line 4." in output
    summary = ps.open_workdir(tmp_path / "run").summary()
    assert (summary["accuracy"], summary["withheld"], summary["cut_off"]) == (1, 0.1, 0)
    assert float(first_row(tmp_path / "run", "verdicts")["same_verdict"]) == 1


def called(cli, tmp_path, place, counts):
    """`place` takes the key's place and the number of tools, and gives the one that is called."""
    records = [
        {
            "question": f"Do {n}",
            "function": [{"name": f"f{i}"} for i in range(count)],
            "answer": "f0",
        }
        for n, count in enumerate(counts)
    ]

    def answer(body):
        names = [tool["function"]["name"] for tool in body.get("tools", ())]
        at = place(names.index("f0"), len(names)) if "f0" in names else None
        return mock_api.says("I cannot.") if at is None else mock_api.calls(names[at])

    flags = "--config=tools", "--config.models=server:m", f"--workdir={tmp_path}/run"
    with mock_api.api(answer) as server:
        file = published.json_lines(tmp_path / "f.jsonl", records)
        assert cli(*flags, f"--config.task.file={file}", server.flag)[0] == 0
    return all_said(tmp_path / "run")


@pytest.mark.parametrize("instead", [0, None])
def test_a_file_gets_one_claim_that_names_the_place_that_differs(instead, cli, tmp_path):
    text = called(
        cli, tmp_path, lambda at, count: instead if at == count - 1 else at, [2, 3, 4] * 12
    )
    assert "The last tool is passed over: it gets 0% of the picks, and holds the key 36%" in text
    assert "favoured" not in text
    assert text.count("The answer changes in 36 of 36 requests.") == 1
    assert text.count("Use a vote") + text.count("No remedy") == 1


def test_the_missing_share_keeps_its_place_among_many_models_and_files(tmp_path, monkeypatch):
    config = planted.small_config("paper", tmp_path)
    config.task.settings, config.sampling.max_new_tokens = ((2, 1), (2, 2), (2, 3)), 24
    planted.run(config, ["cut-random", "cut-order", "unreadable-random"], tmp_path, monkeypatch)
    findings = " ".join(report_on(tmp_path / "run").findings)
    assert "They were most often cut off (raise sampling.max_new_tokens), and otherwise" in findings


def test_a_verdict_names_its_condition(cli, tmp_path):
    judged(cli, tmp_path, lambda _, is_first: perfect(is_first), workdir="fair", pairs=30)
    biased = "--config.prompt.system=Hurry."
    judged(cli, tmp_path, lambda *_: mock_api.says("A"), biased, workdir="biased", pairs=30)
    output = cli("--mode=report", f"--workdir={tmp_path}/fair", f"--workdir={tmp_path}/biased")[1]
    assert "changes the answers in f@biased." in " ".join(output.split())


def test_no_call_has_a_vote_and_a_remedy_that_does_harm_is_named(cli, tmp_path):
    text = called(cli, tmp_path, lambda at, count: None if at else 0, [4] * 30)
    assert "Avoid a vote over the orderings: it does harm, and loses 100.0 points" in text
    assert "Use " not in text
