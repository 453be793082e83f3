import csv
import re

import numpy as np
import pytest

import permsnr_jax as ps
from permsnr_jax.config.reading import validated
from permsnr_jax.report import conditions
from permsnr_jax.study.study import Study
from tests.support import mock_api, planted, published, tiny


def compared(cli, *workdirs):
    status, output, log = cli("--mode=report", *(f"--workdir={w}" for w in workdirs), figures=True)
    assert status == 0, log
    text = (workdirs[0] / "combined" / "tables" / "comparison.csv").read_text()
    return list(csv.DictReader(text.splitlines())), " ".join(output.split())


def test_a_planted_difference_has_its_size_and_equal_conditions_have_none(cli, tmp_path):
    """Examples cure the model of picking A in one question of four. They come from the file."""

    def answer(body):
        *examples, asked = mock_api.text_of(body).split("Question ")[1:]
        right = re.search(r"([A-D])\. right", asked)[1]
        is_biased = not examples and int(asked.split("?")[0]) % 4 == 0
        return mock_api.likes({f" {'A' if is_biased else right}": -0.1, " The": -3})

    def run(name, *flags, first=0):
        records = [
            {"question": f"Question {n}?", "subject": "art", "answer": 1}
            | {"choices": ["wrong", "right", "bad", "worse"]}
            for n in range(first, first + 100)
        ]
        file = published.json_lines(tmp_path / "test.jsonl", records)
        flags += "--config=mmlu", f"--config.task.file={file}", "--config.models=server:m"
        assert cli(*flags, server.flag, f"--workdir={tmp_path / name}")[0] == 0
        return tmp_path / name

    with mock_api.api(answer) as server:
        plain, shots = run("plain"), run("shots", "--config.prompt.shots=2")
        same = run("same", "--config.prompt.system=Be <b>brief</b>.")
        other = run("other", "--config.prompt.system=Be brief.", first=1)
    (with_shots, with_system), output = compared(cli, plain, shots, same)
    asked = [row["user"].rpartition("Question ")[2] for row in ps.open_workdir(shots).prompts()]
    cured = np.mean([int(text.split("?")[0]) % 4 == 0 for text in asked])
    names = [with_shots[name] for name in ("setting", "less", "problems")]
    assert names == ["test@shots", "test@plain", "98"]
    assert float(with_shots["accuracy"]) == pytest.approx(0.75 * cured)
    assert float(with_shots["agreement"]) == pytest.approx(cured)
    assert (float(with_system["accuracy"]), float(with_system["agreement"])) == (0, 0)
    assert f"the accuracy is higher by {75 * cured:.1f} points, the agreement" in output
    assert output.count("For m,") == 1
    assert "end in @same have prompt.system = 'Be <b>brief</b>.'" in output
    assert not (plain / "combined" / "tables" / "seeds.csv").exists()
    assert "No difference between the conditions is shown." in compared(cli, plain, same)[1]

    status, _, log = cli("--mode=report", f"--workdir={plain}", f"--workdir={other}")
    assert status == 2, log
    assert "differ in their problems, of which they share 99" in log


def test_the_snrs_difference_is_paired_by_story(cli, tmp_path, monkeypatch):
    normal, snrs = planted.normal_states, []
    for name, strength in {"weak": 1, "strong": 2, "again": 1}.items():
        config = planted.small_config("d2m4", tmp_path)
        config.prompt.suffix = name

        def scaled(*seed, strength=strength):
            return normal(*seed) * (strength if len(seed) > 2 else 1)

        monkeypatch.setattr(planted, "normal_states", scaled)
        planted.run(config, ["copier-0"], tmp_path, monkeypatch)
        snrs.append(ps.open_workdir((tmp_path / "run").rename(tmp_path / name)).summary()["snr"])
    (strong, again), output = compared(cli, *(tmp_path / n for n in ("weak", "strong", "again")))
    assert float(strong["snr"]) == pytest.approx(snrs[1] - snrs[0]) == pytest.approx(3 * snrs[0])
    assert float(strong["snr_low"]) > 0 == float(again["snr"]) > float(again["snr_low"]) > -0.02
    assert "the SNR is higher by" in output
    assert output.count("the SNR is") == 1


@pytest.mark.parametrize("column", ["before", "passage"])
def test_problems_that_differ_only_in_their_passage_are_not_paired(
    column, stand_in, cli, llama, tmp_path
):
    for name in ("oak", "elm"):
        records = [
            {column: f"{name}{n}", "lines": ["x", "y"], "after": "So?", "answer": 1}
            for n in range(4)
        ]
        fields = {"task__file": published.json_lines(tmp_path / "f.jsonl", records)}
        fields["prompt__template"] = f"{name} {{{{ {column} }}}} {{{{ items }}}} {{{{ after }}}}"
        assert cli(*tiny.flags(llama, tmp_path / name, **fields))[0] == 0
    log = cli("--mode=report", f"--workdir={tmp_path}/oak", f"--workdir={tmp_path}/elm")[2]
    assert "differ in their problems" in log


@pytest.mark.parametrize("is_reversed", [False, True])
def test_requests_with_the_same_tools_are_paired_without_a_search(
    is_reversed, tmp_path, monkeypatch
):
    tools = [{"name": "a"}, {"name": "b"}]
    records = [{"question": f"Do {n}.", "function": tools, "answer": "a"} for n in range(200)]
    settings = []
    for system, listed in (("", records), ("Be brief.", records[:: -1 if is_reversed else 1])):
        flags = {
            "task.file": str(published.json_lines(tmp_path / "f.jsonl", listed)),
            "prompt.system": system,
        }
        settings += Study.of(validated(ps.load_config("tools"), flags)).settings
    compared, ask_alike = [], conditions._ask_alike
    monkeypatch.setattr(
        conditions, "_ask_alike", lambda *two: compared.append(1) or ask_alike(*two)
    )
    pairs = conditions.paired_problems(*settings)
    assert pairs == [(n, 199 - n if is_reversed else n) for n in range(200)]
    assert len(compared) == 200


def test_workdirs_with_one_name_are_told_apart_by_their_parents(stand_in, cli, llama, tmp_path):
    for shots in (0, 1):
        assert (
            cli(*tiny.flags(llama, tmp_path / f"{shots} shots" / "run", prompt__shots=shots))[0]
            == 0
        )
    (row,), _ = compared(cli, tmp_path / "0 shots" / "run", tmp_path / "1 shots" / "run")
    assert (row["setting"], row["less"]) == ("d2m1@1_shots-run", "d2m1@0_shots-run")


def test_a_seed_and_a_prompt_may_not_differ_at_once(stand_in, cli, llama, tmp_path):
    assert cli(*tiny.flags(llama, tmp_path / "a"))[0] == 0
    assert cli(*tiny.flags(llama, tmp_path / "b", seed=1, prompt__shots=1))[0] == 0
    log = cli("--mode=report", f"--workdir={tmp_path}/a", f"--workdir={tmp_path}/b")[2]
    assert "differ in their seed and also" in log
