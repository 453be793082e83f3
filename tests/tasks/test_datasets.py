"""Files of our own, in the layouts and formats in which data sets are published."""

import csv
import io
import itertools
import json
import re

import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

import permsnr_jax as ps
from permsnr_jax.config.fields import TaskOptions
from permsnr_jax.config.reading import load_config, validated
from permsnr_jax.tasks.problem_file import read_problems
from permsnr_jax.tasks.scoring import mark
from permsnr_jax.tasks.settings import make_settings
from tests.support import tiny
from tests.support.stand_in import StandIn

LAYOUTS = {
    "gsm8k": [
        {
            "question": f"Mr. Ode has 3.5 kg. He buys {n} more. {'It rains. ' * (n // 2)}How much?",
            "answer": f"He adds 3+{n}=<<3+{n}=9>>9 kg.\n#### 2,12{n}",
        }
        for n in range(3)
    ]
    + [{"question": "What is 1 and 1?", "answer": "#### 2"}],
    "folio": [
        {
            "premises": [f"Ann is {n}.", "", 'Owls, "all" fly.'],
            "conclusion": "Ann flies.",
            "label": label,
        }
        for n, label in enumerate(["True", "Unknown", "Uncertain"])
    ],
    "prontoqa": [
        {
            "source": "ours",
            "id": f"q{n}",
            "context": f"Each dax is red. Pim{n} is a dax.",
            "question": "Is Pim red?",
            "options": ["A) True", "B) False"],
            "answer": "AB"[n],
        }
        for n in range(2)
    ],
}


def write(path, records, encoding="utf-8"):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    elif path.suffix in (".csv", ".tsv"):
        with open(path, "w", newline="", encoding=encoding) as file:
            rows = csv.DictWriter(
                file, records[0], delimiter={".csv": ",", ".tsv": "\t"}[path.suffix]
            )
            rows.writeheader()
            rows.writerows(records)
    else:
        text = "\n".join(map(json.dumps, records))
        path.write_text(json.dumps(records) if path.suffix == ".json" else text)
    return path


def read(layout, path):
    return read_problems(str(path), validated(load_config(layout), {"task.file": str(path)}).task)


@pytest.mark.lowest
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_runs_to_a_report_in_each_format(layout, stand_in, cli, llama, tmp_path):
    prompts = []
    for suffix in ("jsonl", "json", "csv", "tsv", "parquet"):
        file = write(tmp_path / f"data.{suffix}", LAYOUTS[layout])
        flags = tiny.flags(llama, tmp_path / suffix, task__file=file, controls__snr=False)
        status, output, log = cli(f"--config={layout}", *flags, figures=suffix == "csv")
        assert status == 0, log
        results = ps.open_workdir(tmp_path / suffix)
        prompts.append([results.prompts(setting) for setting in results.settings])
    assert all(of_format == prompts[0] for of_format in prompts)
    assert (tmp_path / "csv" / "report.html").exists()
    first = prompts[0][0][0]
    if layout == "gsm8k":
        assert (first["user"], first["answer"]) == (
            "Mr. Ode has 3.5 kg. He buys 0 more.\n\nHow much?",
            2120,
        )
        assert "skipped 1 record(s)" in log
        (overall,) = csv.DictReader(io.StringIO((tmp_path / "csv/tables/overall.csv").read_text()))
        shown = [
            row["snr"]
            for row in csv.DictReader(io.StringIO((tmp_path / "csv/results.csv").read_text()))
        ]
        assert "\nOverall\n" in output
        assert overall["problems"] == "3"
        assert shown == [overall["snr"], ""]
    elif layout == "folio":
        assert first["user"].startswith('Ann is 0.\nOwls, "all" fly.\n\nAnn flies.\n\nGiven')
        assert [row["answer"] for row in prompts[0][0][::2]] == ["True", "Uncertain", "Uncertain"]
    else:
        assert (first["user"].split("\n")[-3:], first["answer"]) == (
            ["Is Pim red?", "A) True", "B) False"],
            "A",
        )
        assert list(results.responses()[-1].items())[:2] == [("id", "q1"), ("source", "ours")]


def test_a_file_on_the_hub_is_fetched(hub, tmp_path):
    local = write(tmp_path / "a.jsonl", LAYOUTS["folio"])
    hub.models["set"] = {"data/a.jsonl": local.read_bytes()}
    assert read("folio", "hf://datasets/org/set@v1/data/a.jsonl") == read("folio", local)
    for revision in ("refs/convert/parquet", "refs%2Fconvert%2Fparquet"):
        address = f"hf://datasets/org/set@{revision}/data/a.jsonl"
        assert read("folio", address) == read("folio", local)
    for address, message in (
        ("hf://org/a.jsonl", "write it as"),
        ("hf://datasets/org/no/a", "cannot be"),
    ):
        with pytest.raises(ps.UsageError, match=message):
            read("folio", address)


def test_files_on_the_hub_are_read_offline_if_all_are_cached(hub, tmp_path, monkeypatch):
    local = write(tmp_path / "a.jsonl", LAYOUTS["folio"])
    hub.models["set"] = {f"data/{name}.jsonl": local.read_bytes() for name in "ab"}
    pattern, single = (f"hf://datasets/org/set/data/{name}.jsonl" for name in "*a")
    assert read("folio", pattern) == 2 * read("folio", local)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    hub.requests.clear()
    assert read("folio", pattern) == 2 * read("folio", single) == 2 * read("folio", local)
    next(tmp_path.glob("home/hub/*/snapshots/*/data/b.jsonl")).unlink()
    with pytest.raises(ps.UsageError, match="cannot be fetched"):
        read("folio", pattern)
    assert hub.requests == []


def test_a_spreadsheets_file_reads_like_a_clean_one_or_says_why_not(tmp_path):
    clean, path = read("folio", write(tmp_path / "a.jsonl", LAYOUTS["folio"])), tmp_path / "a.csv"
    saved = [
        {
            " Premises": "\n".join(r["premises"]),
            "conclusion": r["conclusion"],
            "label": r["label"].upper(),
            "": "",
        }
        for r in LAYOUTS["folio"]
    ]
    for encoding in ("utf-8-sig", "utf-16"):
        assert read("folio", write(path, [*saved, {}], encoding)) == clean
    for text, message in {
        "premises,conclusion,label\na,b,True,c": "line 2: it has 4 cells",
        "a,b,True": "holds no problems",
        "a,b,True\nc,d,False": "with no header, NAME is a number",
        'premises,conclusion,label\n"a': "line 2: unexpected end of data",
        json.dumps(LAYOUTS["folio"], indent=1): "holds JSON.*rename it to a.jsonl",
    }.items():
        path.write_text(text)
        with pytest.raises(ps.UsageError, match=message):
            read("folio", path)


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("layout", LAYOUTS)
@given(
    at=st.floats(0, 1),
    more=st.binary(max_size=3) | st.text("[]'\",\n#A)∯", max_size=3).map(str.encode),
)
def test_any_damage_gives_problems_or_one_line(layout, suffix, tmp_path_factory, at, more):
    path = write(tmp_path_factory.getbasetemp() / f"damaged.{suffix}", LAYOUTS[layout])
    data = path.read_bytes()
    path.write_bytes(data[: int(at * len(data))] + more + data[int(at * len(data)) + 1 :])
    try:
        assert all(len(problem.lines) > 1 for problem in read(layout, path))
    except ps.UsageError as error:
        assert "\n" not in str(error)
        assert path.name in str(error)


CAPITALS = [
    {"before": "Capital of Peru?", "choices": ["Lima", "Quito", "Bern", "Oslo"], "answer": "Lima"},
    {
        "before": "Capital of Norway?",
        "choices": ["a. Lima", "b. Quito", "c. Oslo", "d. Bern"],
        "answer": "C",
    },
]


def test_the_key_follows_the_right_option_through_every_ordering(cli, llama, tmp_path, monkeypatch):
    """The check reads the prompts as a person would, as does a stand-in that is always right."""

    def right_letter(text):
        return re.search(rf"(\w)\) {'Lima' if 'Peru' in text else 'Oslo'}", text)[1]

    class Knowing(StandIn):
        def load(self, checkpoint, work, dtype, aids):
            self.tokenizer = tiny.tokenizers.Tokenizer.from_file(str(llama / "tokenizer.json"))
            return super().load(checkpoint, work, dtype, aids)

        def run(self, requests, generation, on_work=None):
            for outcome in super().run(requests, None):
                letter = right_letter(
                    self.tokenizer.decode(requests[outcome.index].tokens.tolist())
                )
                outcome.tokens, outcome.finished = self.tokenizer.encode(letter).ids[1:], True
                outcome.scores = [float(offered == letter) for offered in "ABCD"]
                yield outcome

    monkeypatch.setattr("permsnr_jax.commands.backends.JaxBackend", Knowing)
    fields = {"task__file": write(tmp_path / "a.jsonl", CAPITALS), "task__reorder": "choices"}
    fields |= {"task__orderings": 24, "controls__forced_choice": True, "controls__snr": False}
    assert (
        cli(*tiny.flags(llama, tmp_path, sampling__temperature=0, **fields), figures=True)[0] == 0
    )
    results = ps.open_workdir(tmp_path)
    assert len({row["user"] for row in results.prompts()}) == 48
    assert all(row["answer"] == right_letter(row["user"]) for row in results.prompts())
    assert (results.summary()["accuracy"], results.summary()["forced_choice_accuracy"]) == (1, 1)
    rows = csv.DictReader(io.StringIO((tmp_path / "tables" / "invariance.csv").read_text()))
    assert [row["agreement"] for row in rows] == ["1.0", "1.0"]


def test_an_option_may_be_named_by_its_text_or_a_synonym(tmp_path):
    task = TaskOptions(file=str(write(tmp_path / "a.jsonl", CAPITALS)), reorder="choices")
    (setting,) = make_settings(task, 0)
    for ordering, text in itertools.product(range(24), ("Answer: Lima", "It is Lima, not Bern.")):
        assert mark(setting.asked(0, ordering), text, True)["correct"]
    undecided = read("folio", write(tmp_path / "b.jsonl", LAYOUTS["folio"]))[1]
    assert mark(undecided, "Answer: Unknown", True)["correct"]


def test_one_story_is_remarked_on(stand_in, cli, llama, tmp_path):
    records = [{"lines": ["a\nb", "c"], "after": q, "answer": 1} for q in "xyz"]
    fields = {"task__file": write(tmp_path / "a.jsonl", records), "task__separator": r"\n--\n"}
    status, output, log = cli(*tiny.flags(llama, tmp_path, **fields))
    assert status == 0, log
    assert "snr" not in output.split("\n")[1]
    assert "a has no SNR: all its problems share their premises" in log
    assert ps.open_workdir(tmp_path).prompts()[1]["user"] == "c\n--\na\nb\n\nx"
