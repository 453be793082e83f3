import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import permsnr_jax as ps
from permsnr_jax.config.fields import TaskOptions
from permsnr_jax.tasks import problem_file
from permsnr_jax.tasks.problem_file import read_problems
from tests.support import tiny

RECORDS = [
    {
        "before": "Café:",
        "lines": ["A has 3.", "B has twice A.", "C has B + 4."],
        "after": "C?",
        "answer": 10,
    },
    {
        "lines": ["Ann is in.", "Bo is out."],
        "after": "Who is in?",
        "answer": "Ann",
        "choices": ["Ann", "Bo"],
    },
]


def lines(records, separator="\n"):
    return separator.join(json.dumps(record, ensure_ascii=False) for record in records) + separator


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("files") / "problems.jsonl"

    def call(content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_problems(str(path))

    return call


def test_the_user_message_is_its_parts_joined_by_blank_lines(read):
    first, second = read(lines(RECORDS))
    assert first.user_text((2, 0, 1)) == "Café:\n\nC has B + 4.\nA has 3.\nB has twice A.\n\nC?"
    assert second.user_text((1, 0)) == "Bo is out.\nAnn is in.\n\nWho is in?"
    assert "numeric" in first.system
    assert "numeric" not in second.system


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(RECORDS, indent=2),
        lines(RECORDS).encode("utf-8-sig"),
        lines(RECORDS).encode("utf-16"),
        lines(RECORDS).encode("utf-16-be"),
        lines(RECORDS, "\r\n"),
        lines(RECORDS, "\r"),
        "\n" + lines(RECORDS, "\n \n"),
        lines(record | {"id": 4, "system": None} for record in RECORDS),
        lines({key.title(): value for key, value in record.items()} for record in RECORDS),
        lines([RECORDS[0] | {"answer": " 10.0"}, RECORDS[1]]),
    ],
    ids=["array", "BOM", "UTF-16", "no BOM", "CRLF", "CR", "blank", "extra", "case", "string"],
)
def test_ordinary_variants_read_like_the_clean_file(read, content):
    assert read(content) == read(lines(RECORDS))


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (lines([RECORDS[0] | {"answer": "1,024"}]), "several ways"),
        (lines([RECORDS[0] | {"answer": "10%"}]), "several ways"),
        (lines([RECORDS[0] | {"answer": "#DIV/0!"}]), "spreadsheet"),
        (lines([RECORDS[0] | {"answer": {"a": 1}}]), "neither text nor a number"),
        (lines([RECORDS[0] | {"after": float("nan")}]), "is nan"),
        (lines([RECORDS[0] | {"lines": None}]), "missing"),
        (lines([RECORDS[0] | {"Answer": 11}]), "twice"),
        (lines([RECORDS[0] | {"lines": 3}]), "not a list"),
        (lines([RECORDS[0] | {"lines": "['A' 'B']"}]), "looks like a list"),
        (lines([RECORDS[0] | {"lines": ["A"] * 1001}]), "to 1000"),
        (lines([RECORDS[0] | {"choices": [1, 2], "answer": 100}]), "hold the answer"),
        (lines([RECORDS[0] | {"after": "x" * 200_001}]), "limit is 200000"),
        ('{"lines": ["A", ', "not valid JSON"),
        ('{"a":' * 100_000, "not valid JSON"),
        ("7", "not a JSON object"),
        ('{"lines": ["a", "b"], "Question": "?", "answer": 1}', "task.columns=after=Question"),
    ],
    ids=lambda value: value[:20],
)
def test_faults_are_refused_with_the_line(read, second, cause):
    with pytest.raises(ps.UsageError, match=f"line 3: .*{cause}"):
        read(lines(RECORDS[:1]) + "\n" + second)


def test_a_record_reads_the_same_with_and_without_columns(tmp_path):
    record = {"lines": ["a", "b"], "answer": "TRUE", "choices": ["True", "False"]}
    (path := tmp_path / "a.json").write_text(json.dumps(record))
    named = TaskOptions(file=str(path), columns=(("lines", "lines"),))
    (problem,) = read_problems(str(path))
    assert ([problem], problem.answer) == (read_problems(str(path), named), "True")


def test_doubtful_content_is_kept_with_a_warning(read, monkeypatch):
    warnings = []
    monkeypatch.setattr(problem_file.log, "warning", lambda _, *parts: warnings.append(parts))
    assert read(lines([RECORDS[0] | {"after": "C\xa0?"}, RECORDS[1]]))[0].after == "C\xa0?"
    assert [(place.rpartition(", ")[2], text.split()[0]) for place, text in warnings] == [
        ("line 1", "invisible"),
        ("line 2", "some"),
    ]


def test_faults_of_the_whole_file(read, monkeypatch):
    with pytest.raises(ps.UsageError, match=r"line 1: .*save it as UTF-8"):
        read(lines(RECORDS).encode("cp1252"))
    with pytest.raises(ps.UsageError, match='line 1: "answer" is missing'):
        read(lines([RECORDS[0] | {"answer": None}] * 2))
    with pytest.raises(ps.UsageError, match="never closed"):
        read(json.dumps(RECORDS)[:-1])
    with pytest.raises(ps.UsageError, match="no problems"):
        read("")
    monkeypatch.setattr("permsnr_jax.tasks.sources.MAX_FILE_BYTES", 10)
    with pytest.raises(ps.UsageError, match="over the limit"):
        read(lines(RECORDS))


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3),
)
CHANGED = st.dictionaries(st.sampled_from([*RECORDS[1], "system"]), JSON, max_size=2).map(
    lambda changes: json.dumps(RECORDS[0] | changes).encode()
)
SPLICED = st.tuples(st.integers(0, 200), st.binary(max_size=3)).map(
    lambda cut: lines(RECORDS).encode()[: cut[0]] + cut[1] + lines(RECORDS).encode()[cut[0] + 1 :]
)


@pytest.mark.parametrize(
    "strategy", [st.binary(), CHANGED, SPLICED], ids=["bytes", "values", "spliced"]
)
@given(data=st.data())
def test_any_file_gives_problems_or_one_line_of_error(read, strategy, data):
    try:
        assert all(len(problem.lines) > 1 for problem in read(data.draw(strategy)))
    except ps.UsageError as error:
        assert "\n" not in str(error)
        assert "problems.jsonl" in str(error)


def test_line_counts_become_settings_and_all_problems_are_used(stand_in, cli, llama, tmp_path):
    (tmp_path / "mine.jsonl").write_text(lines(RECORDS * 9), encoding="utf-8")
    status, _, log = cli(
        f"--config.models={llama}",
        f"--config.task.file={tmp_path / 'mine.jsonl'}",
        "--config.sampling.max_new_tokens=0",
        f"--workdir={tmp_path / 'run'}",
    )
    assert status == 0, log
    assert "separate settings" in log
    assert "3 lines have only 6 orderings" in log
    found = [
        (r["setting"], r["problems"], r["orderings"])
        for r in ps.open_workdir(tmp_path / "run").table()
    ]
    assert found == [("mine-2lines", 9, 2), ("mine-3lines", 9, 6)]


def test_the_papers_task_survives_export(cli, llama, tmp_path):
    assert cli(*tiny.flags(llama, tmp_path / "a"))[0] == 0
    exported = tmp_path / "a" / "d2m1" / "problems.jsonl"
    assert cli(*tiny.flags(llama, tmp_path / "b", task__file=exported))[0] == 0
    built_in, from_file = ps.open_workdir(tmp_path / "a"), ps.open_workdir(tmp_path / "b")
    assert from_file.settings == ["problems"]
    assert from_file.prompts() == built_in.prompts()
    assert from_file.summary()["snr_by_layer"] == built_in.summary()["snr_by_layer"]
