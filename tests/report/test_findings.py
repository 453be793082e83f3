"""The report's opening sentences, for models whose behaviour is known."""

import csv
import itertools
import math
import re

import numpy as np
import pytest

import permsnr_jax as ps
from permsnr_jax.backend import Outcome
from permsnr_jax.models.chat import Chat
from permsnr_jax.models.sources import locate
from permsnr_jax.tasks.items import Items
from tests.support import planted, published, tiny
from tests.support.made_up import write_workdir
from tests.support.paths import ROOT
from tests.support.reports import all_said, report_on
from tests.support.stand_in import StandIn

CONFIGS = sorted(path.stem for path in (ROOT / "configs").glob("*.py"))
PLACES = {"mmlu": 4, "arc": 4, "fewshot": 4, "premises": 2, "d2m7": 8, "judge": 2}
PLACES |= dict.fromkeys(("gsm8k", "folio", "prontoqa", "tools"), 3)


class Truth:
    """What a planted model does in a setting, counted prompt by prompt."""

    def __init__(self, model, setting):
        self.model, self.setting, self.first = model, setting, setting.problems[0]
        self.hits, differing, self.changed = [], [], 0
        for number, problem in enumerate(setting.problems):
            said = [planted.answer(model, number, problem, order) for order in setting.orderings]
            if problem.items.are_lettered and model != "mute":
                said = [o["ABCD".index(x)] for x, o in zip(said, setting.orderings, strict=True)]
            key = "ABCD".index(problem.answer) if problem.items.are_lettered else problem.answer
            self.hits.append([answer == key for answer in said])
            meant = self.hits[-1] if setting.score == "contains" else said
            differing += [a != b for a, b in itertools.combinations(meant, 2)]
            self.changed += len(set(meant)) > 1
        self.hits, self.disagreement = np.array(self.hits), np.mean(differing)
        every = "all " if len(setting.orderings) == math.factorial(len(self.first.lines)) else ""
        self.scope = f"32 problems in {every}{len(setting.orderings)} orderings".replace(
            "all 2 ", "both "
        )
        copiers = [f"copier-{place}" for place in range(planted.places(self.first))]
        self.place = copiers.index(model) if model in copiers else None

    def favourite(self):
        """What a true sentence may call favoured."""
        place = {"half": 0, "lover": 1 if self.first.items.are_lettered else None}.get(
            self.model, self.place
        )
        if place is None:
            return None
        if self.first.items is Items.CANDIDATES:
            return ["The first candidate", "The second candidate"][place]
        if self.first.items is Items.TOOLS:
            return ["The first tool", "Tool 2 of 3", "The last tool"][place]
        if self.first.items is Items.EXAMPLES:
            return ["The first example", "Example 2 of 4", "Example 3 of 4", "The last example"][
                place
            ]
        return (
            f"The letter {'ABCD'[place]}"
            if self.first.items.are_lettered
            else f"Position {place + 1} "
        )


def percentages(text):
    return list(map(int, re.findall(r"(\d+)%", text)))


def assert_figures(text, truths, value, with_scope=True):
    """Each file's figure, with what it was counted over."""
    assert percentages(text) == pytest.approx([100 * value(truth) for truth in truths], abs=0.51)
    assert not with_scope or all(truth.scope in text for truth in truths), text
    assert len(truths) == 1 or all(f"% in {truth.setting.name}" in text for truth in truths)


def assert_true(text, truths):
    """Fails for a sentence that it does not know, too."""
    truth = truths[0]
    is_copier, hits = truth.place is not None, truth.hits
    if text.startswith("The order changes the hidden states"):
        assert is_copier
    elif text.startswith("Sampling hides"):
        assert truth.model in planted.SAMPLED
    elif text.startswith("The order of"):
        depends = truth.disagreement > 0 and truth.model != "noisy"
        assert ("changes the answers" in text) == depends, text
        assert ("not found to change" in text) != depends, text
    elif text.startswith(("Too few answers", "The share of responses without an answer is 100%")):
        assert truth.model == "mute"
    elif text.startswith("The verdict is the same"):
        assert_figures(text, truths, lambda truth: 1 - truth.disagreement, with_scope=False)
        assert text.endswith("% of 32 pairs.")
    elif text.startswith("The shares of the responses that name"):
        assert truth.model != "copier-0" or percentages(text) == [100, 0, 0]
    elif text.startswith("The share that is right in both"):
        assert_figures(text, truths, lambda truth: truth.hits.all(1).mean(), with_scope=False)
    elif text.startswith("If a pair whose two verdicts"):
        decided = 1 - truth.disagreement
        shares = [decided, hits.all(1).mean() / decided] if decided else [0]
        assert percentages(text) == pytest.approx(100 * np.array(shares), abs=0.51)
    elif text.startswith("The answer changes in"):
        assert re.findall(r"(\d+) of 32 ", text) == [str(truth.changed) for truth in truths]
        assert truth.model not in planted.SAMPLED
    elif text.startswith("The tool stays"):
        assert " 0 of " in text
    elif text.startswith("The chance that two orderings"):
        assert_figures(text, truths, lambda truth: truth.disagreement)
        assert ("were sampled" in text) == (truth.model in planted.SAMPLED)
    elif text.startswith(("Use ", "Avoid ", "That gain is")):
        assert truth.model != "blind", text
        is_sampled = truth.model in planted.SAMPLED
        assert ("asking again gains" in text) == (is_sampled and "Use " in text), text
    elif text.startswith("No remedy"):
        assert text == "No remedy is shown to help."
    elif " is favoured" in text:
        assert text.startswith(truth.favourite() or "nothing"), text
    elif text.startswith("None of the") and "favoured" in text:
        # The answer may never stand where a copier looks, or a sampled one may be too faint.
        assert not truth.favourite() or truth.model == "half" or not hits.any(), text
    elif text.startswith("In the worst ordering"):
        ends = np.sort(hits.mean(0))[[0, -1]]
        assert percentages(text)[:2] == pytest.approx(100 * ends, abs=0.51)
        assert "not shown" in text or truth.model == "half", text
    elif "at an end" in text or "backward and forward" in text:
        if "at an end" in text:
            sides = hits[:, [0, -1]].mean(), hits[:, 1:-1].mean()
            lead = {0: "higher", 4: "higher"}.get(truth.place, "lower" if is_copier else None)
        else:
            needed = [[line for line in order if line < 3] for order in truth.setting.orderings]
            sides = [hits[:, [n == way for n in needed]].mean() for way in ([2, 1, 0], [0, 1, 2])]
            lead = None
        assert percentages(text) == pytest.approx(100 * np.array(sides), abs=0.51)
        assert (f"clearly {lead}" if lead else "not shown") in text or truth.model == "half", text
    elif text.startswith("The accuracy is"):
        assert_figures(text, truths, lambda truth: truth.hits.mean())
    elif text.startswith("Always "):
        assert "clearly higher" not in text or truth.model in ("blind", *planted.SAMPLED), text
    elif text.startswith("In the original order"):
        assert_figures(text, truths, lambda truth: truth.hits[:, 0].mean(), with_scope=False)
    elif text.startswith("The order's share of the variance"):
        assert ("states is 0%" in text) != is_copier, text
    elif text.startswith("The SNR tests"):
        assert ("where the right option stands" in text) == truth.first.items.are_choices
    elif text.startswith("The SNR is"):
        assert ("It is beyond noise" in text) == is_copier, text
    elif text.startswith("Without the reference ordering"):
        assert not truth.first.items.are_choices
    elif "has no SNR" in text:
        assert truth.first.items is Items.EXAMPLES
    else:  # the states are drawn at random for each ordering
        assert text.startswith(("There are too few orderings", "None of our features")), text


@pytest.mark.parametrize("name", CONFIGS)
def test_every_sentence_is_true_of_planted_models(name, tmp_path, monkeypatch):
    config = planted.small_config(name, tmp_path)
    models = ["blind", "lover", "mute", *(f"copier-{n}" for n in range(PLACES.get(name, 5)))]
    is_scored = config.task.score == "loglik"
    models += [] if is_scored else planted.SAMPLED
    settings = planted.run(config, models, tmp_path, monkeypatch)
    for model in models:
        report = report_on(tmp_path / "run", model)
        found = list(itertools.chain(*report.by_section.values()))
        if model == "mute" and (is_scored or name == "tools"):  # it picks A, or calls nothing
            caveat = "The scored choices hold under 1%" if is_scored else "No tool is called"
            assert any(text.startswith(caveat) for text in report.findings)
            continue
        truths = [Truth(model, setting) for setting in settings]
        opening = "The verdict is" if name == "judge" else "The order of|Sampling hides"
        assert re.match("Too few answers" if model == "mute" else opening, report.findings[0])
        assert any(text.startswith("The accuracy is") for text in report.findings)
        assert len(" ".join(report.findings).split()) <= 150
        if truths[0].first.items.are_choices:
            assert not re.search("SNR|hidden states", " ".join(report.findings))
        for text in found:
            assert_true(text, truths)

    findings = report_on(tmp_path / "run").findings
    assert len(" ".join(findings).split()) <= 150
    asks_for_a_link = config.task.design == "random" and name != "fewshot"
    assert findings[0].startswith(f"Across {len(models)} models, the rank") == asks_for_a_link
    text = all_said(tmp_path / "run")
    assert re.search(r"(not found to change the answers of|all models but) blind[ ,.]", text)
    assert re.search(r"(different answers is|both orders in) 0% (of 32 pairs )?\(\w", text)
    assert is_scored or name == "tools" or re.search(r"answer is 100% for mute\b", text)


def test_two_files_get_a_figure_each_and_skipped_records_are_named(cli, tmp_path, monkeypatch):
    for name, wrong in (("easy", 0), ("hard", 1)):
        records = [
            {"lines": [f"A is {n}.", name], "after": "A?", "answer": n + wrong} for n in range(6)
        ]
        records += [{"lines": ["x", "y"], "after": "A?", "answer": None}] * 6 * wrong
        config = ps.default_config()
        config.task.file = str(published.json_lines(tmp_path / f"{name}.jsonl", records))
        monkeypatch.setattr(planted, "answer", lambda model, number, *_: number)
        planted.run(config, ["m"], tmp_path, monkeypatch)
    text = " ".join(cli("--mode=report", "--workdir", tmp_path / "run")[1].split())
    assert "is 100% in easy; 0% in hard, each over 6 problems in both orderings." in text
    assert "No figure counts the skipped part of hard: 6 records whose" in text
    assert "skipped part of easy" not in text


def test_rotated_options_take_no_intervention(cli, llama, tmp_path):
    file = planted.small_config("mmlu", tmp_path).task.file
    flags = "--config=mmlu", f"--config.task.file={file}", f"--config.models={llama}"
    status, _, log = cli("--mode=intervene", *flags, f"--workdir={tmp_path / 'run'}")
    assert status == 2, log
    assert "rotates options" in log


def test_strict_accuracy_is_judged_by_its_own_marks(cli, tmp_path, monkeypatch):
    def answer(model, number, problem, ordering):
        return problem.answer if ordering[0] == 0 else f"{problem.answer}, I think"

    monkeypatch.setattr(planted, "answer", answer)
    planted.run(planted.small_config("quick", tmp_path), ["m"], tmp_path, monkeypatch)
    command = "--mode=report", "--workdir", tmp_path / "run"
    assert "is not found to change the answers" in cli(*command)[1]
    output = cli(*command, "--config.report.accuracy=strict_accuracy")[1]
    assert output.startswith("By the strict marks, the order of the rules changes the answers.")


@pytest.mark.parametrize("kept", [True, False])
def test_states_that_were_labelled_by_rotation_are_labelled_again(kept, cli, tmp_path, monkeypatch):
    config = planted.small_config("mmlu", tmp_path)
    config.keep_pooled, config.controls.poolings = kept, ()
    with monkeypatch.context() as earlier:
        for module in ("workdir.derive", "workdir.statistics", "workdir.stamp"):
            earlier.setattr(f"permsnr_jax.{module}.key_places", lambda _: None)
        (setting,) = planted.run(config, ["copier-0"], tmp_path, earlier)
    assert ps.open_workdir(tmp_path / "run").summary()["snr"] < 0.01
    text = " ".join(cli("--mode=report", "--workdir", tmp_path / "run")[1].split())
    (row,) = csv.DictReader((tmp_path / "run" / "results.csv").read_text().splitlines())
    if not kept:
        assert row["snr"] == ""
        assert "labelled its states by rotation" in text
        return
    states = ps.open_workdir(tmp_path / "run").pooled().astype(np.float64)
    keys = [[p.under(order).answer for order in setting.orderings] for p in setting.problems]
    states = np.array(
        [by_ordering[np.argsort(key)] for by_ordering, key in zip(states, keys, strict=True)]
    )
    snr = states.mean(0).var(0).sum(-1) / states.var(0).mean(0).sum(-1)
    assert float(row["snr"]) == pytest.approx(snr.mean(), rel=1e-4)
    assert row["snr_formula"] == "by_place"
    assert "It is beyond noise" in all_said(tmp_path / "run")


def test_a_change_in_forced_choice_counts_where_responses_are_sampled(cli, tmp_path):
    output = cli("--mode=report", "--workdir", write_workdir(tmp_path, ["a/m-1B"]))[1]
    assert output.startswith("By forced choice, the order of the rules changes the answers")
    rows = ps.open_workdir(tmp_path).measurements()
    picks = np.reshape([row["forced_choice"] for row in rows], (6, 6))
    changing = np.count_nonzero(np.ptp(picks, axis=1))
    assert f"By forced choice, the answer changes in {changing} of 6 problems." in output


def test_a_file_is_summed_up_whole_and_not_by_its_tiny_settings(
    stand_in, cli, llama, tmp_path, monkeypatch
):
    """As in ARC, nearly all questions have four options. The model misses only the others."""
    records = [
        {"question": f"Which is {n}?", "answerKey": "A"}
        | {"choices": {"text": ["yes", *"xyz"[: len(labels) - 1]], "label": list(labels)}}
        for n, labels in enumerate(["ABC"] * 2 + ["ABCD"] * 18)
    ]
    chat, plain = Chat(locate(str(llama))), StandIn.run

    def run(self, requests, generation, on_work=None):
        for outcome, request in zip(plain(self, requests, generation), requests, strict=True):
            options = re.findall(r"^[A-D]\. (\w+)", chat.decode(request.tokens.tolist()), re.M)
            liked = "yes" if len(options) == 4 else "x"
            yield Outcome(outcome.index, outcome.pooled, [-1.0 * (o != liked) for o in options], [])

    monkeypatch.setattr(StandIn, "run", run)
    file = published.json_lines(tmp_path / "arc.jsonl", records)
    flags = f"--config.task.file={file}", f"--config.models={llama}", f"--workdir={tmp_path}/run"
    text = " ".join(cli("--config=arc", *flags, figures=True)[1].split())
    assert "The accuracy is 90%, over 20 problems in 3 to 4 orderings." in text
    text = all_said(tmp_path / "run")
    assert "Always picking one letter would score 26%, and the accuracy is clearly higher" in text
    assert "over 18 problems in 4 orderings. The SNR tests" in text
    page = (tmp_path / "run" / "report.html").read_text()
    assert "Which is 2?" in page.partition('class="pair"')[2].partition("</pre>")[0]


def test_options_that_do_not_move_have_no_favoured_position(stand_in, cli, llama, tmp_path):
    records = [
        {"lines": [f"A is {n}.", "B is 2."], "choices": ["up", "down"], "answer": "AB"[n % 2]}
        for n in range(6)
    ]
    file = published.json_lines(tmp_path / "own.jsonl", records)
    fields = {"task__file": file, "controls__forced_choice": True, "sampling__max_new_tokens": 0}
    status, output, log = cli(*tiny.flags(llama, tmp_path / "run", **fields), figures=True)
    assert status == 0, log
    assert "favoured" not in output
    assert not [*tmp_path.glob("run/figures/*by_position*")]
