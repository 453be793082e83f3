"""The configs for options, examples, documents and premises, and the mechanism that they share."""

import csv
import itertools
import json
import math
import re
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import permsnr_jax as ps
from permsnr_jax.backend import Request, workload
from permsnr_jax.config.fields import BatchOptions
from permsnr_jax.config.reading import load_config, validated
from permsnr_jax.engine import shapes
from permsnr_jax.engine.intake import tree_sizes
from permsnr_jax.engine.platforms import GPU
from permsnr_jax.io import layers
from permsnr_jax.models.families import read_architecture
from permsnr_jax.models.placement import Split
from permsnr_jax.study.study import Study
from permsnr_jax.tasks import orderings
from permsnr_jax.tasks.problem import Problem
from permsnr_jax.tasks.scoring import mark_contained
from tests.support import published, tiny
from tests.support.stand_in import StandIn

HEADING = "The following are multiple choice questions (with answers) about "


def settings(name, file=None, **fields):
    flags = {key.replace("__", "."): str(value) for key, value in fields.items()}
    config = validated(load_config(name), flags | ({"task.file": str(file)} if file else {}))
    return Study.of(config).settings


def texts(found):
    return [[row["user"] for row in setting.records()] for setting in found]


def test_mmlu_reads_alike_from_the_hub_and_from_the_original_files(tmp_path):
    moved, fixed = settings("mmlu", published.mmlu_parquet(tmp_path / "test.parquet"))
    assert (moved.name, fixed.name) == ("test", "test-fixed-4lines")
    original = settings("mmlu", published.mmlu_csv(tmp_path / "test"))
    assert (texts(original), original[0].name) == (texts([moved, fixed]), "test")
    expected = [
        f"{HEADING}{subject.replace('_', ' ')}.\n\n{question.strip()}\n"
        + "".join(f"{letter}. {text}\n" for letter, text in zip("ABCD", options, strict=True))
        + "Answer:"
        for subject, question, options, _ in published.QUESTIONS
    ]
    assert texts([fixed])[0] == [expected[index] for index in published.FIXED]
    assert texts([moved])[0][::4] == [t for i, t in enumerate(expected) if i not in published.FIXED]
    assert texts([moved])[0][1].endswith("A. Tibia\nB. Ulna\nC. Radius\nD. Femur\nAnswer:")
    assert [row["answer"] for row in moved.records()[:4]] == list("ADCB")
    assert {row["system"] for row in moved.records()} == {""}


def test_examples_come_from_a_questions_own_subject(tmp_path):
    file = published.mmlu_csv(tmp_path / "test")
    examples = [(subject, f"{subject}?", list("wxyz"), 2) for subject, *_ in published.QUESTIONS]
    dev = published.mmlu_csv(tmp_path / "dev", examples, "dev")
    last = texts(settings("mmlu", file, prompt__shots=2, task__shots_file=dev))[0][-1]
    example = "world_religions?\nA. w\nB. x\nC. y\nD. z\nAnswer: C\n\n"
    assert last.startswith(f"{HEADING}world religions.\n\n{example * 2}Which caf")
    with pytest.raises(ps.UsageError, match=r"3 examples under the heading .*world religions"):
        settings("mmlu", file, prompt__shots=4, task__shots_file=dev)
    assert sum(len(setting.problems) for setting in settings("mmlu", file, prompt__shots=1)) == 5


def test_arc_reads_alike_in_both_layouts(tmp_path):
    hub, ai2 = (settings("arc", published.arc(tmp_path / f"{n}.jsonl", n)) for n in (0, 1))
    assert texts(hub) == texts(ai2)
    assert [len(setting.orderings) for setting in hub] == [3, 4]
    assert [problem.answer for problem in hub[1].problems] == list("ABBA")
    with pytest.raises(ps.UsageError, match=r"exactly one of the config's 2 sets.*is missing"):
        settings("arc", published.labelled(tmp_path / "other.jsonl"))


def test_the_examples_move_and_are_one_sample_for_the_snr(tmp_path):
    (setting,) = settings("fewshot", published.labelled(tmp_path / "films.jsonl"))
    asked = [int(re.findall(r"\d", problem.after)[0]) for problem in setting.problems]
    examples = set(range(10)) - set(asked)
    shown = [f"Text: film number {n}\nLabel: {('pos', 'neg')[n % 2]}\n\n" for n in examples]
    question = f"Text: film number {asked[0]}\nLabel:"
    expected = {"".join(order) + question for order in itertools.permutations(shown)}
    assert set(texts([setting])[0][:24]) == expected
    assert setting.problems[0].choices == ("neg", "pos")
    assert (setting.story_count, setting.samples) == (1, tuple(range(6)))
    assert "share their examples" in setting.why_no_snr()


def test_a_label_takes_its_commonest_spelling(tmp_path):
    labels = ["POS", "neg", "pos", "Neg.", "pos", "neg"]
    file = published.json_lines(
        tmp_path / "a.jsonl", ({"text": n, "label": x} for n, x in enumerate(labels))
    )
    (setting,) = settings("fewshot", file)
    assert setting.problems[0].choices == ("neg", "pos")
    assert sorted(re.findall(r"Label: (.+)", texts([setting])[0][0])) == ["neg"] * 2 + ["pos"] * 2


def test_the_needed_document_goes_through_the_positions(tmp_path):
    (setting,) = settings("nq", published.documents(tmp_path / "nq.jsonl.gz"), task__orderings=3)
    titles = [
        re.findall(r"Document \[(\d)\]\(Title: T1(\d)\)", t) for t in texts([setting])[0][3:6]
    ]
    assert ["".join(title for _, title in of_prompt) for of_prompt in titles] == [
        "10234",
        "02134",
        "02341",
    ]
    assert {"".join(number for number, _ in of_prompt) for of_prompt in titles} == {"12345"}
    assert texts([setting])[0][3].endswith("Nothing.\n\nQuestion: where is 1\nAnswer:")
    assert [bank.index(0) for bank in orderings.positions_bank(20, 5, 1)] == [0, 4, 9, 14, 19]


@pytest.mark.parametrize(
    ("text", "correct"),
    [
        ("It was the  BEATLES, I think", True),
        ("1024", True),
        ("<think>Beatles?</think>The Who", False),
        ("The", False),
        ("The Who\n\nQuestion: And next?\nAnswer: The Beatles", False),
        ("\n Beatles-era pop\nor not", True),
        ("Beatlesque", False),
        ("Unknown since 2018, or 11024", False),
        ("No.", True),
        ("It is 1.024, 0.8 or 1/8", False),
        ("**Answer:**Beatles[1]", True),
        ("Liverpool,Beatles", True),
        ("The Beatles\u2019s song", True),
        ("I don't know", False),
        ("Vitamin C", False),
        ("Vitamin A is in it", True),
        ("O\u2019Neal", True),
        ("答えは東京です", True),
    ],
)
def test_a_response_is_right_if_it_contains_an_answer(text, correct):
    accepted = "1,024", "A", "no", "8", "東京", "Don", "vitamin A", "O'Neal"
    problem = Problem("", "", (), "", "The Beatles", accepted=accepted)
    assert mark_contained(problem, text, True)["correct"] == correct


@given(st.integers(2, 9), st.integers(0, 3), st.integers(1, 20))
def test_the_tau_bank_has_the_nearest_taus_and_no_repeats(needed, others, size):
    bank = orderings.tau_bank(needed + others, size, 0, needed)
    assert (len(set(bank)), bank[0]) == (len(bank), tuple(range(needed + others)))
    assert bank == orderings.tau_bank(needed + others, 25, 0, needed)[: len(bank)]
    assert len(bank) == size or needed + others < 5
    step = 2 / math.comb(needed, 2)
    taus = [stats.kendalltau([i for i in o if i < needed], range(needed))[0] for o in bank]
    assert all(abs(tau - round(2 * tau) / 2) <= step / 2 + 1e-9 for tau in taus)
    if needed == 8:
        assert taus[:5] == pytest.approx([1, 0.5, 0, -0.5, -1][:size])


@pytest.mark.parametrize("size", [20, 15, 8, 50])
def test_the_answers_last_rule_stands_alike_at_every_tau(size):
    for setting in settings("premises", task__problems=1, task__orderings=size):
        (problem,) = setting.problems
        depth, ranks = len(problem.needed), {}
        for ordering in setting.orderings:
            text = problem.lines_text(ordering)
            endings = sorted(problem.choices, key=lambda lamp: text.index(f"then {lamp} is"))
            tau = stats.kendalltau([line for line in ordering if line < depth], range(depth))[0]
            ranks.setdefault(round(tau, 6), []).append(endings.index(problem.answer))
        assert (len(ranks), len(set(map(tuple, ranks.values())))) == (5, 1)
        assert len(set(setting.orderings)) == size // 5 * 5
        if size == 20:
            assert set(np.bincount(ranks[1])) == {4 // len(problem.choices)}


@given(st.integers(2, 4), st.integers(2, 4), st.integers(1, 40))
def test_a_bank_of_chains_grows_and_never_repeats(depth, chains, size):
    bank = orderings.tau_bank(depth * chains, size, 0, depth, chains)
    assert bank == orderings.tau_bank(depth * chains, 60, 0, depth, chains)[: len(bank)]
    assert {tuple(sorted(ordering)) for ordering in bank} == {bank[0]}
    assert len(set(bank)) == len(bank)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompt__template": "{{ topic }} {{ items }}"}, "line 1.*'topic' is undefined"),
        ({"prompt__template": "{{ question }}"}, "drops the items"),
        ({"prompt__template": "{% if false %}{{ items }}{% endif %}"}, "must show"),
        ({"prompt__template": "{{ items | upper }}"}, "must show"),
        ({"prompt__template": "{{ items }} {{ items }}"}, "must show"),
        ({"prompt__template": "{{ items }"}, "not valid Jinja"),
        ({"prompt__template": "{{ items }}{{ question.__class__ }}"}, "unsafe"),
        ({"prompt__template": "{{ items }}", "prompt__shots": 1}, "drops the worked examples"),
        ({"prompt__template": "{{ items }} Answer: "}, "adds the space"),
        (
            {
                "prompt__template": "{{ items }}"
                + "{% for i in range(999) %}" * 4
                + "{% endfor %}" * 4
            },
            "loops for over",
        ),
        (
            {"prompt__template": "{{ items }}{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}"},
            "recursion",
        ),
        (
            {"prompt__template": "{{ items }}" + "{% for i in 'a' %}" * 30 + "{% endfor %}" * 30},
            "too deep",
        ),
        ({"prompt__template": "{{ items }}{{ " + "(" * 999 + "1" + ")" * 999 + " }}"}, "too deep"),
        ({"prompt__template": "{{ items }}{{ 9 ** (9 ** 9) }}"}, "past the limit"),
        ({"prompt__template": "{{ items }}{{ id * 10 ** 10 }}"}, "past the limit"),
        ({"prompt__item": "{{ letter }}{{ text | center(90000) }}"}, "over 200000 characters"),
        ({"prompt__item": "{{ letter }}."}, "drops the item"),
        ({"prompt__item": "{{ number }}. {{ text }}"}, "drops an option's letter"),
        ({"prompt__item": "{{ letter }}. {{ text }} {{ title }}"}, "'title' is undefined"),
        ({"report__by": "topic"}, "other columns are id"),
        ({"task__design": "positions"}, "role needed"),
        ({"task__file": "nowhere/*.csv"}, "matches no file"),
    ],
)
def test_a_config_that_does_not_suit_the_file_is_refused(fields, message, tmp_path):
    file = fields.get("task__file") or published.arc(tmp_path / "arc.jsonl")
    with pytest.raises(ps.UsageError, match=message):
        settings("arc", file, **fields)


@pytest.mark.parametrize(
    ("needed", "expected"),
    [([2], (2,)), (1, (1,)), ("[2, 0]", (2, 0)), ([False, True, True], (1, 2)), ([0, 1, 0], None)],
)
def test_needed_items_are_indices_or_flags(needed, expected, tmp_path):
    file = tmp_path / "a.jsonl"
    published.json_lines(file, [{"lines": list("abc"), "answer": 1, "needed": needed}])
    if expected:
        assert settings("d2m4", file)[0].problems[0].needed == expected
    else:
        with pytest.raises(ps.UsageError, match="distinct indices"):
            settings("d2m4", file)


FILES = {
    "mmlu": lambda path: published.mmlu_parquet(path / "test.parquet"),
    "arc": lambda path: published.arc(path / "arc.jsonl", count=9),
    "fewshot": lambda path: published.labelled(path / "films.jsonl", 12),
    "nq": lambda path: published.documents(path / "nq.jsonl.gz", 8),
    "premises": lambda path: "None",
}


@pytest.mark.parametrize("name", FILES)
def test_a_study_grows_into_the_one_that_was_run_at_once(name, stand_in, cli, llama, tmp_path):
    flags = [f"--config={name}", f"--config.models={llama}", "--config.controls.poolings=rules"]
    flags += [f"--config.task.file={FILES[name](tmp_path)}", "--config.task.settings=d4m1"]
    flags += ["--config.sampling.max_new_tokens=3"] if name in ("nq", "premises") else []
    for workdir, count in (("grown", 3), ("grown", 6), ("whole", 6)):
        sized = f"--workdir={tmp_path / workdir}", f"--config.task.problems={count}"
        status, _, log = cli(*flags, *sized)
        assert status == 0, log
    found = [(tmp_path / run / "results.csv").read_text() for run in ("grown", "whole")]
    assert found[0] == found[1]
    status, _, log = cli(
        *flags, *sized, "--config.prompt.chat=False", "--config.task.design=independent"
    )
    assert status == 2, log
    assert "holds results for" in log


def test_the_original_order_counts_every_question(stand_in, cli, llama, tmp_path):
    flags = "--config=mmlu", f"--config.task.file={FILES['mmlu'](tmp_path)}"
    status, output, log = cli(
        *flags, f"--config.models={llama}", f"--workdir={tmp_path}/w", figures=True
    )
    assert status == 0, log
    assert "refer to each other (2 in all)" in output
    results = ps.open_workdir(tmp_path / "w")
    rows = [row for name in results.settings for row in results.measurements(setting=name)]
    first = [row for row in rows if not row["ordering"]]
    assert {len(row["choice_scores"]) for row in rows} == {4}

    def table(name):
        return list(csv.DictReader((tmp_path / "w" / "tables" / name).read_text().splitlines()))

    (whole,) = table("options.csv")
    assert (whole["problems"], whole["fixed"]) == ("7", "2")
    assert float(whole["original_order"]) == np.mean(
        [row["forced_choice_correct"] for row in first]
    )
    assert float(whole["all_orderings"]) == np.mean([r["forced_choice_correct"] for r in rows[:20]])
    for group in table("accuracy_by_group.csv"):
        of_subject = [
            row["forced_choice_correct"] for row in first if row["subject"] == group["group"]
        ]
        assert float(group["original_order"]) == np.mean(of_subject)
    right = []
    keys = [
        question[3] for i, question in enumerate(published.QUESTIONS) if i not in published.FIXED
    ]
    for problem, key in enumerate(keys):
        scores = np.exp([row["choice_scores"] for row in rows[4 * problem :][:4]])
        mean = sum(np.roll(of_turn / of_turn.sum(), turn) for turn, of_turn in enumerate(scores))
        right.append(mean.argmax() == key)
    assert float(whole["averaged"]) == np.mean(right)


def test_a_groups_name_stays_one_harmless_cell(stand_in, cli, llama, tmp_path):
    topics = ["a\r=1+1", "half \ud83d", "\r@b"]
    records = [{"lines": ["a", f"{n}"], "answer": 1, "topic": t} for n, t in enumerate(topics)]
    fields = {"task__file": published.json_lines(tmp_path / "a.jsonl", records)}
    flags = tiny.flags(llama, tmp_path, report__by="topic", controls__snr=False, **fields)
    assert cli(*flags, figures=True)[0] == 0
    with (tmp_path / "tables" / "accuracy_by_group.csv").open(newline="") as file:
        assert [row["group"] for row in csv.DictReader(file)] == ["'@b", "a\n=1+1", "half \\ud83d"]
    assert f"permsnr_jax {ps.__version__}." in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("note", "message"),
    [("x" * 200_001, "past the limit"), ("\ud83d", "half of a Unicode")],
    ids=["long", "half"],
)
def test_a_column_that_only_a_template_shows_is_checked_too(note, message, tmp_path):
    file = published.json_lines(
        tmp_path / "a.jsonl", [{"lines": ["a", "b"], "answer": 1, "note": note}]
    )
    with pytest.raises(ps.UsageError, match=f"line 1: .*{message}"):
        settings("d2m4", file, prompt__template="{{ note }}{{ items }}")


@pytest.mark.slow
def test_large_states_are_never_all_in_memory(stand_in, cli, llama, tmp_path, monkeypatch):
    monkeypatch.setattr(StandIn, "shape", (60, 1024))
    fields = {"task__problems": 100, "sampling__max_new_tokens": 0, "keep_pooled": False}
    assert cli(*tiny.flags(llama, tmp_path / "memory", **fields))[0] == 0
    monkeypatch.setattr(layers, "MOST_IN_MEMORY", 1 << 20)
    monkeypatch.setattr("permsnr_jax.study.measure.MOST_WAITING_BYTES", 1 << 19)
    tracemalloc.start()
    try:
        assert cli(*tiny.flags(llama, tmp_path / "disk", **fields))[0] == 0
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 400 * 60 * 1024 * 4 / 4
    found = [next(tmp_path.glob(f"{n}/*/*/controls.json")).read_text() for n in ("memory", "disk")]
    assert json.loads(found[0]) == json.loads(found[1])


def _planned(prompts):
    requests, split = (
        list(map(Request, prompts)),
        Split(read_architecture(tiny.CONFIGS["llama"]), 1),
    )
    work, dtype = workload(requests, 0), np.dtype("float32")
    sizes = shapes.choose_shapes(work, split, dtype, GPU, 1, 1 << 34, BatchOptions())
    return sizes, [nodes for (nodes,) in tree_sizes(requests, 1, sizes)]


def test_an_orderings_examples_are_computed_once_for_many_problems():
    rng = np.random.default_rng(0)
    examples, questions = rng.integers(3, 380, (4, 100)), rng.integers(3, 380, (150, 20))
    orders = list(itertools.permutations(examples))
    _, nodes = _planned([np.concatenate([*o, question]) for question in questions for o in orders])
    assert sum(nodes) < 1.3 * 24 * 150 * 20


def test_a_few_long_prompts_do_not_size_every_pass():
    rng = np.random.default_rng(0)
    sizes, nodes = _planned(
        [rng.integers(3, 380, 5000 if n % 100 < 9 else 100) for n in range(400)]
    )
    assert max(nodes) <= sizes.nodes == 4 * 4096, "sixteen prompts of the mean length fit"
