"""Input that is far too large is refused in one line, within 3 GiB, before anything is written."""

import json
import resource
import tracemalloc

import numpy as np
import pyarrow.parquet
import pytest

from permsnr_jax.analysis.pairs import pair_controls
from permsnr_jax.config import limits
from permsnr_jax.config.fields import TaskOptions
from permsnr_jax.errors import UsageError
from permsnr_jax.tasks import problem_file
from permsnr_jax.tasks.settings import make_settings
from tests.support import tiny

LONG = json.dumps({"lines": [f"{n} " * 9000 for n in range(10)], "after": "?", "answer": 1}) + "\n"
SMALLEST = '{"lines":["a","b"],"after":"","answer":1}\n'


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("fields", "file", "message"),
    [
        ({"task__problems": 10**9}, None, "task.problems is 1,000,000,000"),
        ({"task__problems": 100, "task__orderings": 10**6}, None, "task.orderings is 1,000,000"),
        ({}, ("", "{}\r\n", 200, ""), '"lines" is missing'),
        ({}, ('{"data": [', "{},", 200, "{}]}"), "too many values"),
        ({"task__problems": 50, "task__orderings": 50}, ("", LONG, 10, ""), "context length"),
    ],
    ids=["problems", "orderings", "empty records", "one record", "long prompts"],
)
def test_a_process_refuses_it(llama, tmp_path, fields, file, message):
    if file:
        before, record, megabytes, after = file
        fields = fields | {"task__file": tmp_path / "own.jsonl"}
        fields["task__file"].write_text(
            before + record * (megabytes * 10**6 // len(record)) + after
        )
    process = tiny.start(tiny.flags(llama, tmp_path / "run", task__settings="d2m7", **fields))
    resource.prlimit(process.pid, resource.RLIMIT_DATA, (3 << 30, 3 << 30))
    output, log = process.communicate(timeout=120)
    (tmp_path / "own.jsonl").unlink(missing_ok=True)
    assert process.returncode == 2, log
    assert output == ""
    assert log.count("\n") == 1, log
    assert message in log
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (TaskOptions(((2, 7),), 10_000, 10_000), "task.problems x task.orderings"),
        (TaskOptions(((10**9, 0),)), "1,000,000,000 lines"),
        (TaskOptions(((5, 199),), 1000, 1000), "characters in all"),
    ],
)
def test_generated_tasks_have_limits(task, message):
    with pytest.raises(UsageError, match=message):
        make_settings(task, 0)


def test_ten_times_the_papers_study_in_both_directions_is_allowed():
    settings = make_settings(TaskOptions(((2, 4), (2, 7), (3, 4)), 1000, 500), 0)
    assert [(len(s.problems), len(s.orderings)) for s in settings] == [(1000, 500)] * 3


@pytest.mark.slow
def test_a_files_limits_count_what_is_used(tmp_path):
    path = tmp_path / "own.jsonl"
    path.write_text(SMALLEST * 3)
    (setting,) = make_settings(TaskOptions(problems=10**9, orderings=10**9, file=str(path)), 0)
    assert (len(setting.problems), len(setting.orderings)) == (3, 2)
    path.write_text(SMALLEST * (limits.MAX_PROBLEMS + 1))
    with pytest.raises(UsageError, match="limit of 100,000 problems"):
        make_settings(TaskOptions(file=str(path)), 0)
    assert len(make_settings(TaskOptions(problems=7, file=str(path)), 0)[0].problems) == 7
    path.write_text("[]\n" * (limits.MAX_RECORDS + 2))
    with pytest.raises(UsageError, match="too many values"):
        make_settings(TaskOptions(file=str(path)), 0)


@pytest.mark.parametrize("layout", ["text", "nested text", "list"])
def test_a_small_parquet_file_that_unpacks_to_gigabytes_is_refused(layout, tmp_path):
    rows = 3000
    texts = pyarrow.DictionaryArray.from_arrays(np.zeros(rows, np.int32), ["x" * 1_000_000])
    if layout == "nested text":
        texts = pyarrow.ListArray.from_arrays(
            [0, rows], pyarrow.StructArray.from_arrays([texts], "t")
        )
    if layout == "list":
        texts = pyarrow.ListArray.from_arrays([0, 21_000_000], pyarrow.nulls(21_000_000))
    path = tmp_path / "a.parquet"
    pyarrow.parquet.write_table(
        pyarrow.table({"note": texts}), path, compression="zstd", store_schema=False
    )
    assert path.stat().st_size < 10_000
    with pytest.raises(UsageError, match="unpacks to over"):
        problem_file.read_problems(str(path))


@pytest.mark.parametrize(
    ("name", "text"), [("a.jsonl", SMALLEST), ("a.csv", 'lines;answer\n"a\nb";1\n')]
)
def test_leading_blank_lines_are_passed_over_and_counted(name, text, tmp_path):
    (path := tmp_path / name).write_text("\n" * 1_000_000 + text)
    assert problem_file.read_problems(str(path))[0].lines == ("a", "b")
    path.write_text("\n" * 1_000_000 + text.replace("1", '"10%"'))
    with pytest.raises(UsageError, match=r"line 100000[13]: "):
        problem_file.read_problems(str(path))


def test_the_independent_design_needs_no_memory_in_the_square_of_its_orderings():
    states = np.random.default_rng(0).normal(size=(8, 2500, 2, 4)).astype(np.float32)
    tracemalloc.start()
    try:
        pair_controls(states, 0, range(8))
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()


def test_a_chat_template_that_loops_skips_its_model(cli, own_llama, tmp_path):
    loops = "{% for i in range(9999) %}" * 3 + "{% endfor %}" * 3
    tiny.write_tokenizer(own_llama, loops + tiny.TEMPLATE)
    assert (
        "the chat template fails (it loops" in cli("--dry-run", *tiny.flags(own_llama, tmp_path))[2]
    )


def test_a_fault_far_into_a_file_is_placed(tmp_path):
    (path := tmp_path / "own.jsonl").write_text(SMALLEST * 20 + '{"a" 1}\n' + SMALLEST * 20)
    with pytest.raises(UsageError, match=r"line 21: .* line 21, column 6"):
        problem_file.read_problems(str(path))


def test_prompts_that_only_some_models_can_read_skip_the_others(stand_in, cli, llama, tmp_path):
    short = tiny.write(tmp_path / "short", "llama", max_position_embeddings=16)
    status, _, log = cli(*tiny.flags([short, llama], tmp_path / "run"))
    assert status == 1, log
    assert f"skipping {short}: the longest prompt of d2m1 has" in log
    assert len(list(tmp_path.glob("run/*/*/summary.json"))) == 1
