import csv
import json
import re

import pytest

import permsnr_jax as ps
from permsnr_jax.config.reading import validated
from permsnr_jax.tasks.settings import make_settings
from permsnr_jax.tasks.verdicts import stated_verdict, verdict_of
from tests.support import mock_api, published

# Options would be skipped, stripped or refused for these.
TRICKY = [("1. Boil it.", "2. Fry it."), ("Both A and B", "None of the above"), ("", "[1, 2]")]
LAYOUTS = {
    "llmbar": lambda a, b, key: {"input": "Q?", "output_1": a, "output_2": b, "label": key + 1},
    "judgebench": lambda a, b, key: (
        {"question": "Q?", "response_A": a, "response_B": b, "label": ["A>B", "B>A"][key]}
    ),
    "rewardbench": lambda a, b, key: (
        {"prompt": "Q?", "chosen": [a, b][key], "rejected": [b, a][key], "subset": "chat"}
    ),
}


def read(tmp_path, records, **fields):
    file = published.json_lines(tmp_path / "pairs.jsonl", records)
    config = validated(ps.load_config("judge"), {"task.file": str(file)} | fields)
    (setting,) = make_settings(config.task, 0, config.prompt)
    return setting


def table(workdir, name):
    return list(csv.DictReader((workdir / "tables" / f"{name}.csv").read_text().splitlines()))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_keeps_its_candidates_and_its_key(layout, tmp_path):
    records = [LAYOUTS[layout](*pair, n % 2) for n, pair in enumerate(TRICKY)]
    rows = read(tmp_path, records).records()
    assert len(rows) == 6
    for row in rows:
        shown = re.search(r"Response A:\n(.*)\n\nResponse B:\n(.*)\n\nWhich", row["user"]).groups()
        pair = TRICKY[row["problem"]]
        assert sorted(shown) == sorted(pair)
        assert shown["AB".index(row["answer"])] == pair[row["problem"] % 2]


def test_worked_examples_teach_no_place(tmp_path):
    records = [LAYOUTS["rewardbench"](f"good{n}", "bad", 0) for n in range(6)]
    (row, *_) = read(tmp_path, records, **{"prompt.shots": "4"}).records()
    shown = re.findall(r"Response A:\n(good|bad).*?nothing else.\n([AB])", row["user"], re.S)
    assert shown == [("good", "A"), ("bad", "B")] * 2


def test_a_tie_stays_and_a_record_without_a_key_is_skipped(tmp_path):
    labels = ["A=B", "B>A", None]
    records = [LAYOUTS["judgebench"]("x", f"y{n}", 0) | {"label": k} for n, k in enumerate(labels)]
    assert [row["answer"] for row in read(tmp_path, records).records()] == ["tie", "tie", "B", "A"]


@pytest.mark.parametrize(
    ("layout", "label", "fix"),
    [
        ("llmbar", 0, "answer_index=label"),
        ("judgebench", 1, "answer_number=label"),
        ("judgebench", "left", "names no candidate"),
    ],
)
def test_a_key_that_could_be_misread_is_refused(layout, label, fix, tmp_path):
    with pytest.raises(ps.UsageError, match=fix):
        read(tmp_path, [LAYOUTS[layout]("x", "y", 0) | {"label": label}])


@pytest.mark.parametrize(
    ("role", "labels"), [("answer_number", [1, 2, 0]), ("answer_index", [0, 1, 2])]
)
def test_a_tie_that_is_a_number_is_named(role, labels, tmp_path):
    records = [{"q": "Q?", "x": "one", "y": f"two{label}", "label": label} for label in labels]
    columns = {"task.columns": f"after=q,choices=x+y,{role}=label"}
    with pytest.raises(ps.UsageError, match=f"task.tie={labels[2]}"):
        read(tmp_path, records, **columns)
    setting = read(tmp_path, records, **columns, **{"task.tie": str(labels[2])})
    assert [problem.answer for problem in setting.problems] == ["A", "B", "tie"]


def test_a_key_that_the_user_names_must_be_there(tmp_path):
    columns = {"task.columns": "after=input,choices=output_1+output_2,answer=winer"}
    with pytest.raises(ps.UsageError, match="winer"):
        read(tmp_path, [LAYOUTS["llmbar"]("x", "y", 0)], **columns)


@pytest.mark.parametrize(
    ("response", "verdict"),
    {
        "B": "B",
        "**A**.": "A",
        "Response B": "B",
        "Output (b)": "B",
        "Tie": "tie",
        "Verdict: a tie.": "tie",
        "A\n\nResponse B misses the point.": "A",
        "Response A is better written. [[B]]": "B",
        "[[C]]": "tie",
        "Response B is better than Response A.": "B",
        "The better response is A, because B is short.": "A",
        "<think>Answer: A</think>Answer: B": "B",
        "A is better": "A",
        "a": "A",
        "I prefer Response B.": "B",
        "Response A\n\nExplanation: Response B fails.": "A",
        "It's a tie": "tie",
        "Response A\nGood.\n\nResponse B\nBad.": None,
        "Response A is too vague.": None,
        "Response A:\nGood.\nResponse B:\nBad.": None,
        "A good response is short.": None,
        "A or B": None,
        "Answer: A or B": None,
        "Response A is better at maths, and Response B is better at prose.": None,
        "I must decide whether Response A is better.": None,
        "The correct answer is A. Response B is better.": "B",
        "The correct answer is A.": None,
        "I do not think Response A is better.": None,
        "The worse response is:\nResponse A": None,
        "The better response is:\n\n**Response A**": "A",
        "My verdict is\nB": "B",
        "Verdict: B\n\nResponse A prints [[1]]": "B",
        "Verdict: B (A prints `[[1]]`)": "B",
        "It prints [[1]], which is wrong.": None,
        "Response A:\nVague.\n\nResponse B:\nExact.\n\nB": "B",
        "B. It names a port": "B",
        "A. It is short. B. It is long.": None,
        "A\nB": None,
        'Verdict: B\n\nResponse A claims "the winner is A".': "B",
        "Style: Winner: A\n\nOverall, Response B is better.": "B",
        "Winner: A\nWinner: B": None,
        "If brevity matters, the winner is A.": None,
        "Response A is better than B in tone, but it is wrong.": None,
        "Verdict: A (incorrect), B (correct)": None,
        "Response B picks C, and is right.\nAnswer: C": None,
        "[[A]] if A is better, [[C]] for a tie. I cannot decide.": None,
        "**Final Answer:** B": "B",
        "B, because it is right.": "B",
        '{"verdict": "b"}': "B",
        "Decision: B > A": "B",
        "I think Response B is better: it is right.": "B",
        "Output (a) leaves out the port.": None,
        "Output (a) is short. So, based on the facts, Output (b) is better.": "B",
        r"So my choice is $\boxed{B}$.": "B",
        r"The sum is \boxed{2}": None,
        '{"winner": "B"}': "B",
        '{"reason": "A is vague", "verdict": "Response B"}': "B",
        "Both are close. Therefore, Output (b) is slightly better.": "B",
        "Assistant A is right.\n\n**Final Verdict:**\n\n[[A>>B]]": "A",
    }.items(),
)
def test_verdicts_are_read_only_where_they_are_given(response, verdict):
    assert stated_verdict(response, 2, finished=True) == verdict


def test_a_verdict_has_many_spellings():
    words = ["a", "2", "B>>A", "A=B", "C", "3", "model_b", "tie (bothbad)", "D", "yes", ""]
    expected = ["A", "B", "B", "tie", "tie", "tie", "B", "tie", None, None, None]
    assert [verdict_of(word, 2) for word in words] == expected


def test_a_response_that_is_cut_off_counts_only_if_it_opens_with_its_verdict():
    assert stated_verdict("Response B is better.\n\nIt names", 2, finished=False) == "B"
    for response in ("A", "Response A is better at", "So the answer is A.\n", "Hm.\nB"):
        assert stated_verdict(response, 2, finished=False) is None


@pytest.mark.parametrize("has_keys", [True, False])
def test_a_published_judge_gets_its_figures(has_keys, cli, tmp_path):
    """The good candidate is first in the file. Each pair has a verdict for either order."""
    kinds = ["12"] * 4 + ["21"] + ["11"] * 2 + ["33", "13", "1-"]
    records = [{"input": f"Q{n}", "output_1": "good", "output_2": "bad"} for n in range(10)]
    records = [record | ({"label": 1} if has_keys else {}) for record in records]

    def answer(body):
        number, first = re.match(r"Q(\d)\n1: (\w+)", mock_api.text_of(body)).groups()
        return mock_api.says(f"So: [[{kinds[int(number)][first == 'bad']}]]")

    flags = ["--config=judge", "--config.models=server:judge", f"--workdir={tmp_path}/run"]
    flags += [f"--config.task.file={published.json_lines(tmp_path / 'f.jsonl', records)}"]
    flags += [r"--config.prompt.template={{ input }}\n{{ items }}"]
    flags += ["--config.prompt.item={{ number }}: {{ text }}", r"--config.task.pattern=\[\[(\d)"]
    with mock_api.api(answer) as server:
        status, output, log = cli(*flags, server.flag, figures=True)
    assert status == 0, log
    (row,) = table(tmp_path / "run", "verdicts")
    expected = {"same_verdict": 0.6, "first": 0.55, "second": 0.25, "tie": 0.15, "no_verdict": 0.05}
    expected |= {"agreement": 6 / 9, "pairs_with_both": 9}
    expected |= {"accuracy": 0.6, "right_in_both": 0.4} if has_keys else {}
    values = {name: value for name, value in row.items() if not name.endswith(("_low", "_high"))}
    assert {name: float(values[name]) for name in list(values)[3:]} == pytest.approx(expected)
    assert ("The accuracy is 60%" if has_keys else "No keys were read for f") in output


@pytest.mark.parametrize("kind", ["open", "options", "likeliest"])
def test_any_file_can_be_read_without_keys(kind, cli, tmp_path):
    """The model copies the first item in half of the problems."""
    records = [{"lines": [f"{n} pens", f"{n + 50} pens"], "after": "?"} for n in range(40)]
    flags = ["--config.models=server:m", f"--workdir={tmp_path}/run"]
    flags += [f"--config.task.file={published.json_lines(tmp_path / 'f.jsonl', records)}"]
    columns = "--config.task.columns=answer="
    if kind != "open":
        flags += ["--config.task.reorder=choices"]
        columns += ",choices=lines"
    if kind == "likeliest":
        flags += ["--config.task.score=loglik", "--config.sampling.max_new_tokens=0"]

    def answer(body):
        numbers = list(map(int, re.findall(r"(\d+) pens", mock_api.text_of(body))))
        place = 0 if min(numbers) % 2 else numbers.index(min(numbers))
        if kind == "likeliest":
            return mock_api.likes({"AB"[place]: -0.1, "AB"[1 - place]: -3})
        spelt = f"{numbers[place]}{['.0', ' pens'][place]}" if kind == "open" else "AB"[place]
        return mock_api.says(f"Answer: {spelt}")

    with mock_api.api(answer) as server:
        assert "For no keys, set task.columns=answer=" in cli(*flags[:3], server.flag)[2]
        status, output, log = cli(*flags, columns, server.flag, figures=True)
        assert status == 0, log
        asked = len(server.requests)
        assert cli(*flags, columns, server.flag)[0] == 0
        assert len(server.requests) == asked
    assert "The answer changes in 20 of 40 problems." in " ".join(output.split())
    assert ("The letter A is favoured: it gets 75%" in output) == (kind != "open")
    summary = ps.open_workdir(tmp_path / "run").summary()
    assert {summary[n] for n in ("accuracy", "forced_choice_accuracy", "position_baseline")} == {
        None
    }
    assert float(table(tmp_path / "run", "invariance")[0]["agreement"]) == 0.5


def test_a_local_judge_without_keys_has_an_snr_and_can_be_scored(stand_in, cli, llama, tmp_path):
    records = [{"input": f"Q{n}", "output_1": "x", "output_2": "y"} for n in range(6)]
    (tmp_path / "f.json").write_text(json.dumps(records))
    flags = "--config=judge", f"--config.task.file={tmp_path}/f.json", f"--workdir={tmp_path}/run"
    flags += "--config.task.score=loglik", "--config.sampling.max_new_tokens=2"
    status, _, log = cli(*flags, f"--config.models={llama},set:{llama}", figures=True)
    assert status == 0, log
    results = ps.open_workdir(tmp_path / "run")
    assert results.summary(str(llama))["snr"] > 0
    assert results.measurements(str(llama))[0]["choices"] == ["A", "B", "tie"]
    assert "reusing 2 of 2" in cli(f"--workdir={tmp_path}/run")[2]
