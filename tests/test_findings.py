"""The report's first sentence, for results that are planted."""

import re
import zlib

import numpy as np
import published
import pytest
import scipy
import tiny
from made_up import write_workdir
from stand_in import StandIn

import permsnr_jax as ps
from permsnr_jax.analysis import behaviour
from permsnr_jax.analysis.intervals import Estimate
from permsnr_jax.backend import Outcome
from permsnr_jax.config.reading import validated
from permsnr_jax.models.chat import Chat
from permsnr_jax.models.sources import locate
from permsnr_jax.report import side_findings
from permsnr_jax.report.entries import Entry
from permsnr_jax.tasks.settings import make_settings

ORDER = "The order of the rules changes the"


@pytest.mark.parametrize("temperature", [0, 0.7])
@pytest.mark.parametrize(
    ("answers", "states", "expected"),
    [
        ("same", 0, "No effect of the order of the rules is found on the answers or the hidden"),
        ("by order", 0, f"{ORDER} answers, but no trace of it is found in the hidden states."),
        ("same", 1, f"{ORDER} hidden states, but no effect on the answers is found."),
        ("by order", 1, f"{ORDER} answers and the hidden states."),
        ("cut off", 1, "Most responses (100%) were cut off, so this study cannot say whether"),
        ("mute", 0, "Most responses (100%) gave no answer that could be read"),
    ],
)
def test_the_report_opens_with_what_was_planted(
    answers, states, expected, temperature, stand_in, cli, llama, tmp_path, monkeypatch
):
    chat, rng = Chat(locate(str(llama))), np.random.default_rng(0)

    def run(self, requests, generation):
        for index, request in enumerate(requests):
            text, ordering = chat.decode(request.tokens.tolist()), generation.identities[index, 2]
            rules = re.findall(r"^([FG])\((\S+)\) = (\S+)", text, re.M)
            value = re.search(r"Given x = (\S+),", text)[1]
            for function in "FG":
                value = next(y for name, x, y in rules if (name, x) == (function, value))
            if answers == "by order":  # it copies the first rule of G
                value = next(y for name, _, y in rules if name == "G")
            elif temperature and rng.random() < 0.3:
                value = 999
            centre = np.random.default_rng(zlib.crc32(bytes([ordering]))).normal(size=(1, 3, 30))
            pooled = np.float32(states * centre + rng.normal(size=centre.shape))
            tokens = chat.following_tokens("", "Hm" if answers == "mute" else f"Answer: {value}")
            tokens += chat.reply_ending
            if answers == "cut off":
                tokens = tokens[:1] * (generation.sampling.max_new_tokens + 1)
            yield Outcome(index, pooled, [], tokens[:-1], answers != "cut off")

    monkeypatch.setattr(StandIn, "run", run)
    fields = {"task__problems": 20, "task__orderings": 8, "sampling__max_new_tokens": 20}
    fields |= {"sampling__temperature": temperature, "chunk_prompts": 999}
    status, output, log = cli(*tiny.flags(llama, tmp_path, **fields))
    text = " ".join(output.split())
    assert status == 0, log
    assert text.startswith(expected)
    assert ("Position 1 among the final rules is favoured" in text) == (answers == "by order")


@pytest.mark.parametrize(("p", "claimed"), [(0.005, False), (0.001, True)])
def test_one_lucky_result_among_many_is_no_finding(p, claimed, cli, tmp_path, monkeypatch):
    models = [f"a/m-{size}B" for size in range(1, 13)]
    write_workdir(tmp_path, models, problems=3, orderings=3, forced=False)
    found = iter([p, *[0.5] * 99])
    monkeypatch.setattr(behaviour, "spread", lambda *_: behaviour.Spread(0.1, 0.1, next(found)))
    output = cli("--mode=report", "--workdir", tmp_path)[1]
    assert output.startswith(f"{ORDER} answers of 1 of the 12 models") == claimed
    assert ("answers vary so much that they could hide one" in " ".join(output.split())) != claimed


@pytest.mark.parametrize(("lucky", "claimed"), [(1, False), (6, True)])
def test_one_lucky_fit_among_many_explains_nothing(lucky, claimed, cli, tmp_path, monkeypatch):
    write_workdir(tmp_path, [f"a/m-{size}B" for size in range(1, 13)], problems=3, orderings=3)
    control = Entry.control

    def planted(entry, name):
        is_lucky = name == "explained_function_names_p" and entry.number <= lucky
        return 0.005 if is_lucky else control(entry, name)

    monkeypatch.setattr(Entry, "control", planted)
    monkeypatch.setattr(side_findings, "explained_shares", lambda _: {"function_names": 0.5})
    assert ("What best predicts" in cli("--mode=report", "--workdir", tmp_path)[1]) == claimed


def test_an_interval_among_many_has_bonferronis_level():
    own = Estimate(1, *scipy.stats.norm.interval(0.95, 1, 2))
    assert own.one_of(20)[1:] == pytest.approx(scipy.stats.norm.interval(1 - 0.05 / 20, 1, 2))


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

    def run(self, requests, generation):
        for outcome, request in zip(plain(self, requests, generation), requests, strict=True):
            options = re.findall(r"^[A-D]\. (\w+)", chat.decode(request.tokens.tolist()), re.M)
            liked = "yes" if len(options) == 4 else "x"
            yield Outcome(outcome.index, outcome.pooled, [-1.0 * (o != liked) for o in options], [])

    monkeypatch.setattr(StandIn, "run", run)
    file = published.json_lines(tmp_path / "arc.jsonl", records)
    flags = f"--config.task.file={file}", f"--config.models={llama}", f"--workdir={tmp_path}/run"
    text = " ".join(cli("--config=arc", *flags, figures=True)[1].split())
    assert "Over all orderings, the accuracy is 90%." in text
    assert "Always picking one letter would score 26%. The model clearly does better." in text
    assert "In arc-4lines, which has the most problems, it is" in text
    page = (tmp_path / "run" / "report.html").read_text()
    assert "Which is 2?" in page.partition('class="pair"')[2].partition("</pre>")[0]


def test_the_backward_order_is_compared_with_the_forward(
    stand_in, cli, llama, tmp_path, monkeypatch
):
    """The model is right in the first setting, unless the needed rules are backward."""
    config = ps.load_config("premises")
    config.models, config.task.settings = (str(llama),), ((3, 1), (4, 1))
    config.task.problems, config.task.orderings, config.sampling.max_new_tokens = 20, 5, 20
    chat, settings = Chat(locate(str(llama))), make_settings(validated(config).task, 0)
    right = {
        own.user_text(ordering): own.answer
        for own, ordering in settings[0].prompts()
        if [line for line in ordering if line in own.needed] != list(own.needed[::-1])
    }

    def run(self, requests, generation):
        for index, request in enumerate(requests):
            text = chat.decode(request.tokens.tolist())
            answer = next((own for asked, own in right.items() if asked in text), "none")
            tokens = chat.following_tokens("", f"Answer: {answer}")
            yield Outcome(index, np.ones((1, 3, 5), np.float32), [], tokens, True)

    monkeypatch.setattr(StandIn, "run", run)
    ps.run(config, tmp_path)
    text = " ".join(cli("--mode=report", "--workdir", tmp_path)[1].split())
    assert "is 0% with the needed rules backward, and 0% to 100% with them forward" in text
    assert "The former is clearly lower in 1 of the 2 results." in text
    assert "clearly does better." not in text


def test_a_change_in_forced_choice_counts_where_responses_are_sampled(cli, tmp_path, monkeypatch):
    write_workdir(tmp_path, ["a/m-1B"])
    monkeypatch.setattr(behaviour, "spread", lambda *_: behaviour.Spread(0.1, 0.1, 0.5))
    output = cli("--mode=report", "--workdir", tmp_path)[1]
    assert output.startswith(f"{ORDER} answers")
    assert "By forced choice, the answer changes with the order" in output


def test_options_that_do_not_move_have_no_favoured_position(stand_in, cli, llama, tmp_path):
    records = [
        {"lines": [f"A is {n}.", "B is 2."], "choices": ["up", "down"], "answer": "AB"[n % 2]}
        for n in range(6)
    ]
    file = published.json_lines(tmp_path / "own.jsonl", records)
    fields = {"task__file": file, "controls__forced_choice": True, "sampling__max_new_tokens": 0}
    status, output, _ = cli(*tiny.flags(llama, tmp_path / "run", **fields), figures=True)
    assert (status, "favoured" in output) == (0, False)
    assert not [*tmp_path.glob("run/figures/*by_position*")]
