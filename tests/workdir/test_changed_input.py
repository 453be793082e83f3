"""A file of problems that changes between two runs never gives a mixed or stale result."""

import json
import re

import pytest

import permsnr_jax as ps
from permsnr_jax.models.chat import Chat
from permsnr_jax.models.sources import locate
from tests.support import tiny
from tests.support.stand_in import StandIn


@pytest.fixture
def ran(stand_in, cli, llama, tmp_path):
    """Runs a file with these problems. Returns the status, and how many Overall covers."""

    def call(*lines, ids="", name="own.jsonl", **fields):
        rows = [{"lines": list(letters), "after": "So?", "answer": 1} for letters in lines]
        rows = [row | ({"id": ids[index]} if ids else {}) for index, row in enumerate(rows)]
        (tmp_path / name).write_text("\n".join(map(json.dumps, rows)))
        fields = {"task__columns": "lines=lines"} | fields
        fields = {"task__problems": 100, "task__file": tmp_path / name} | fields
        status, output, _ = cli(*tiny.flags(llama, tmp_path / "run", **fields))
        if "Overall" not in output:
            return status, None
        header, *below = output[output.index("Overall") :].splitlines()[1:]
        row = next(line for line in below if "tiny" in line)
        return status, int(row.split()[header.split().index("problems")])

    return call


def test_overall_covers_what_the_file_holds(ran):
    three, four, five = ("abc", "def", "ghi"), ("abcd", "efgh", "ijkl"), ("abcde", "fghij", "klmno")
    assert ran(*three) == (0, None)
    assert ran(*three, *four) == (0, 6)
    assert ran(*three, *four, task__problems=2) == (0, 6), "asking for less discards nothing"
    assert ran(*three, *five) == (0, 6)
    assert ran(*three, *four) == (0, 6)


def test_a_file_whose_own_name_has_a_line_count_retires_no_other(ran):
    assert ran("abc", "def", name="x-3lines.jsonl") == (0, 2)
    assert ran("abcd", "efgh", name="x-4lines.jsonl") == (0, 4)


def test_problems_with_results_cannot_move_out_of_a_setting_that_stays(ran):
    assert ran("abc", "def", "ghi", "jkl", "mno", "pqr")[0] == 0
    assert ran("abc", "def", "ghi", "jklx", "mnox", "pqrx") == (2, None)


def test_corrected_ids_reach_the_responses(ran, tmp_path):
    for ids in ("123", "xyz", ""):
        assert ran("abc", "def", "ghi", ids=ids)[0] == 0
        stored = next(tmp_path.glob("run/*/*/responses.jsonl")).read_text().splitlines()
        for rows in (map(json.loads, stored), ps.open_workdir(tmp_path / "run").responses()):
            assert "".join([row.get("id", "") for row in rows][::4]) == ids


@pytest.mark.parametrize("keep_pooled", [True, False])
def test_corrected_needed_items_replace_what_rested_on_them(
    keep_pooled, stand_in, cli, llama, tmp_path, monkeypatch
):
    def found(name, needed):
        rows = [
            {"lines": [f"{c}{n}" for c in "wxyz"], "answer": 1, "needed": [needed(n)]}
            for n in range(6)
        ]
        (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
        fields = {
            "task__file": tmp_path / "a.jsonl",
            "task__orderings": 18,
            "keep_pooled": keep_pooled,
        }
        assert (
            cli(*tiny.flags(llama, tmp_path / name, sampling__max_new_tokens=0, **fields))[0] == 0
        )
        results = ps.open_workdir(tmp_path / name)
        return results.controls(), results.summary()["position_baseline"]

    def by_place_of_w(self, requests, generation, on_work=None):
        for outcome in run(self, requests, generation, on_work=None):
            text = decode(requests[outcome.index].tokens.tolist()).partition("user\n")[2]
            outcome.pooled += 3 * re.findall("[wxyz]", text).index("w")
            yield outcome

    run, decode = StandIn.run, Chat(locate(str(llama))).decode
    monkeypatch.setattr(StandIn, "run", by_place_of_w)
    before, baseline = found("run", lambda n: 0)
    corrected, fresh = found("run", lambda n: 3), found("fresh", lambda n: 3)
    name = "explained_needed_positions"
    assert before[name]["average"] > 0.9 > 0.5 > fresh[0][name]["average"]
    assert corrected[1] == fresh[1] != baseline
    kept = {
        k: v
        for k, v in fresh[0].items()
        if keep_pooled or not k.startswith(("explained", "remaining"))
    }
    assert corrected[0] == kept
