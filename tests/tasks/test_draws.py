"""The order of a file's records changes no finding."""

import json
import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import permsnr_jax as ps
from permsnr_jax.analysis.stories import halves
from permsnr_jax.config.reading import load_config, validated
from permsnr_jax.models.chat import Chat
from permsnr_jax.models.sources import locate
from permsnr_jax.tasks.draws import drawn_order, drawn_stories
from permsnr_jax.tasks.problem import Problem
from permsnr_jax.tasks.settings import make_settings
from tests.support import published, tiny
from tests.support.paths import FIXTURES
from tests.support.stand_in import StandIn

TOPICS = 4
RECORDS = [  # sorted by their topic, and by their label
    {"lines": [f"t{n * TOPICS // 40} {c}{n}" for c in "xyz"], "answer": "no" if n < 30 else "yes"}
    for n in range(40)
]
STUDIES = {
    "whole": {},
    "sample": {"task.problems": "12"},
    "independent": {"task.design": "independent"},
    "examples": {"prompt.shots": "3"},
    "examples that move": {"prompt.shots": "4", "task.reorder": "shots", "task.score": "loglik"},
}


def made(folder, records, fields, seed=0):
    file = published.json_lines(folder / "a.jsonl", records)
    config = validated(
        load_config("d2m4"), {"task.file": str(file), "task.orderings": "4"} | fields
    )
    (setting,) = make_settings(config.task, seed, config.prompt)
    return setting


@pytest.mark.parametrize("study", STUDIES)
@settings(max_examples=10)
@given(shuffled=st.permutations(RECORDS), seed=st.integers(0, 99))
def test_any_order_gives_the_same_prompts_pairs_and_halves(study, shuffled, seed, tmp_path_factory):
    def asked(records):
        setting = made(tmp_path_factory.getbasetemp(), records, STUDIES[study], seed)
        held_out = halves(drawn_stories(setting, seed))[1]
        return {
            (problem, setting.bank(index), index in held_out)
            for index, problem in enumerate(setting.problems)
        }

    assert asked(shuffled) == asked(RECORDS)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("study", STUDIES)
def test_a_sorted_and_a_shuffled_file_give_the_same_findings(
    study, stand_in, cli, llama, tmp_path, monkeypatch
):
    """Each topic has its own effect of order, which neighbours in a sorted file would share."""

    def by_topic(self, requests, generation, on_work=None):
        for outcome in run(self, requests, None):
            text = decode(requests[outcome.index].tokens.tolist())
            lines = re.findall(r"t(\d) ([xyz])", text)[-3:]
            effect = np.random.default_rng([int(lines[0][0]), ord(lines[0][1])])
            outcome.pooled += 2 * effect.normal(size=self.shape).astype(np.float32)
            yield outcome

    run, decode = StandIn.run, Chat(locate(str(llama))).decode
    monkeypatch.setattr(StandIn, "run", by_topic)
    fields = {"task__problems": None, "sampling__max_new_tokens": 0, "prompt__system": ""}
    fields |= {"task__score": "loglik"} | STUDIES[study]
    found = []
    for order in (range(40), np.random.default_rng(tiny.SEED).permutation(40)):
        (folder := tmp_path / str(len(found))).mkdir()
        file = published.json_lines(folder / "a.jsonl", [RECORDS[n] for n in order])
        status, output, log = cli(*tiny.flags(llama, folder, task__file=file, **fields))
        assert status == 0, log
        found.append(output)
    assert found[0] == found[1]


def test_problems_that_differ_only_in_their_key_are_drawn_alike_in_any_order():
    problems = [
        Problem("", "", ("x", "y"), f"{n % 9}?", n // 9, digest=str(n % 9)) for n in range(27)
    ]
    forward, backward = (
        [given[i] for i in drawn_order(given, 0)] for given in (problems, problems[::-1])
    )
    assert forward == backward


def test_a_sample_is_even_over_the_file_and_holds_every_smaller_one(tmp_path):
    counts = Counter()
    for seed in range(40):
        small, large = (made(tmp_path, RECORDS, {"task.problems": n}, seed) for n in ("5", "10"))
        assert large.problems[:5] == small.problems
        counts.update(problem.lines[0][:2] for problem in large.problems)
    assert len(counts) == TOPICS
    assert all(75 < count < 125 for count in counts.values())


def test_examples_are_balanced_and_never_the_problem_itself(tmp_path):
    shown = set()
    for seed, more in enumerate([{}, {"task.shots_file": str(tmp_path / "a.jsonl")}] * 2):
        setting = made(tmp_path, RECORDS, STUDIES["examples that move"] | more, seed)
        examples = setting.problems[0].lines
        assert Counter(example.split()[-1] for example in examples) == {"no": 2, "yes": 2}
        assert len(setting.problems) == 36
        assert not any(p.after in example for p in setting.problems for example in examples)
        shown.add(examples)
    assert len(shown) == 4


def test_a_sample_grows_into_the_whole_file_and_seeds_are_joined(stand_in, cli, llama, tmp_path):
    def run(name, problems, records=RECORDS[:8], seed=0):
        fields = {"task__file": published.json_lines(tmp_path / "a.jsonl", records), "seed": seed}
        fields |= {
            "task__problems": problems,
            "sampling__max_new_tokens": 0,
            "controls__snr": False,
        }
        status, _, log = cli(*tiny.flags(llama, tmp_path / name, **fields))
        assert status == 0, log
        return log, ps.open_workdir(tmp_path / name).summary()["snr"]

    run("grown", 3)
    run("other seed", 3, seed=1)
    both = [f"--workdir={tmp_path / name}" for name in ("grown", "other seed")]
    assert cli("--mode=report", *both)[0] == 0
    log, snr = run("grown", None)
    assert "3 of 8 problems are done" in log
    assert snr == pytest.approx(run("whole", None)[1], rel=1e-5)
    assert "reusing 1 of 1 results whole" in run("whole", None, RECORDS[7::-1])[0]
    assert "keeps task.problems = 8" in run("whole", 3)[0]


@pytest.fixture
def earlier(tmp_path, monkeypatch):
    """Workdirs that version 0.1.0 wrote, with their files."""
    shutil.copytree(FIXTURES / "v2" / "draws", tmp_path, dirs_exist_ok=True)
    shutil.copytree(FIXTURES / "v1" / "checkpoint", tmp_path / "checkpoint")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "note", "is_kept", "grows"),
    [
        ("whole", "", True, True),
        ("first", "the first of their file, not a sample", True, False),
        ("tau", "move the answer's last rule along with tau", True, False),
        ("chat", "scored as tokens that it would not write", False, False),
        ("labels", "scored as tokens that it would not write", False, False),
        ("swapped", "the letters of its options were misread", False, False),
    ],
)
def test_an_earlier_workdir_is_reported_unless_it_was_wrong(
    name, note, is_kept, grows, earlier, stand_in, cli
):
    (path,) = Path(name).glob("*/*/summary.json")
    before = json.loads(path.read_text())
    status, output, log = cli("--mode=report", f"--workdir={name}")
    assert status == 0, log
    assert note in output
    assert ("0.1.0 made" in output or "left out of" in output) == bool(note)
    assert ("may have misread its file" in output) == (name in ("whole", "first"))
    rows = [(row["snr"], row["forced_choice_accuracy"]) for row in ps.open_workdir(name).table()]
    assert rows == ([(before["snr"], before["forced_choice_accuracy"])] if is_kept else [])
    status, _, log = cli(f"--workdir={name}", "--config.controls.poolings=last_token")
    assert (status == 0) == grows, log
    assert grows or re.search("another --workdir|delete .* and run again", log)
    assert ("drawn by the rules of version 0.1.0" in log) == (name in ("first", "tau", "labels"))


def test_the_first_problems_of_an_earlier_workdir_grow_into_the_whole_file(earlier, stand_in, cli):
    status, output, log = cli("--workdir=first", "--config.task.problems=None")
    assert status == 0, log
    assert ps.open_workdir("first").summary()["problems"] == 6
    assert "0.1.0 made" not in output


def test_no_tokenizer_is_needed_to_withhold_wrong_scores(earlier, cli):
    Path("checkpoint").rename("elsewhere")
    for name, count in {"chat": 0, "labels": 0, "whole": 1}.items():
        assert cli("--mode=report", f"--workdir={name}")[0] == 0
        assert len(ps.open_workdir(name).table()) == count
