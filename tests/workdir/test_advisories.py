"""Results of version 0.1.0 are withheld or warned of, from their stored fields alone."""

import json

import pytest

import permsnr_jax as ps
from permsnr_jax.study.job import Job
from tests.support import tiny

pytestmark = pytest.mark.usefixtures("stand_in")


def as_earlier_release(cli, *flags, **stored):
    with pytest.MonkeyPatch.context() as patch:
        of = Job.of
        patch.setattr(Job, "of", lambda *given: of(*given).noting(**{"input_rules": 0} | stored))
        assert cli(*flags)[0] == 0


@pytest.mark.parametrize(
    ("stored", "fault"),
    [
        ({"opens_thinking": True}, "inside a thinking block"),
        ({"architecture": "mamba"}, "not the embedding"),
        ({"fault": "an audit found it wrong", "input_rules": 2}, "an audit found it wrong"),
    ],
)
def test_a_result_with_a_known_fault_is_neither_reported_nor_grown(
    stored, fault, cli, llama, tmp_path
):
    flags = tiny.flags(llama, tmp_path, controls__forced_choice=True)
    as_earlier_release(cli, *flags, **stored)
    assert fault in "".join(cli(*flags)[1:])
    assert ps.open_workdir(tmp_path).table() == []
    with pytest.raises(ps.UsageError, match=fault):
        ps.open_workdir(tmp_path).summary()
    status, _, log = cli(*flags, "--config.task.problems=7")
    assert status == 1, log
    assert fault in log


@pytest.mark.parametrize(
    ("stored", "fields", "doubt"),
    [
        ({}, {}, "wrong token ids"),
        ({"input_rules": 1}, {"prompt__chat": False}, "wrong token ids"),
        ({"input_rules": 1}, {"controls__forced_choice": True}, "as other tokens"),
        ({"architecture": "olmo3"}, {}, "the wrong layers"),
        ({"input_rules": 1}, {"task__file": "a.json"}, "misread its file"),
        ({"input_rules": 1}, {}, None),
        ({"input_rules": 2}, {"task__file": "a.json"}, None),
    ],
)
def test_a_result_in_doubt_is_kept_with_a_warning(
    stored, fields, doubt, cli, llama, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    rows = [{"lines": [f"a{n}", "b", "c"], "answer": 1} for n in range(6)]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    as_earlier_release(cli, *tiny.flags(llama, "run", **fields), **stored)
    output = cli("--mode=report", "--workdir=run")[1]
    assert len(ps.open_workdir("run").table()) == 1
    for text in (output, capsys.readouterr().err):
        assert ("--mode=report of version 0.3.0" in text) == bool(doubt)
        assert (doubt or "") in text
    grown = cli("--workdir=run", "--config.sampling.max_new_tokens=8")[1]
    assert ("Version 0.1.0 may have" in grown) == bool(doubt)
