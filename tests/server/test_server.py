import collections
import csv
import itertools
import random
import re
import shutil
import threading
import zlib
from pathlib import Path

import numpy as np
import pytest

import permsnr_jax as ps
from permsnr_jax.config.fields import ReportOptions
from permsnr_jax.report.gather import collect, open_compatible
from permsnr_jax.report.measures import noise
from permsnr_jax.tasks.draws import repeated_prompts
from permsnr_jax.tasks.problem import Problem, Setting
from permsnr_jax.workdir.answers import Answers
from tests.support import mock_api, published, tiny
from tests.support.paths import FIXTURES
from tests.support.reports import all_said, report_on
from tests.support.servers import DROP

KEY = "sk-madeUpForTests"


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setattr("permsnr_jax.server.client._FIRST_PAUSE", 0.001)


@pytest.fixture
def no_confirmation(monkeypatch):
    """For counts of requests: a resumed run would also ask a few stored prompts again."""
    monkeypatch.setattr("permsnr_jax.study.served.difference_from", lambda *_: None)


def echo(body):
    """A response that only this prompt gets."""
    return mock_api.says(f"Answer: {zlib.crc32(mock_api.text_of(body).encode())}")


def study(tmp_path, server, **fields):
    fields = {"sampling__temperature": 0} | fields
    return [*tiny.flags(fields.pop("models", "server:m"), tmp_path / "run", **fields), server.flag]


def assert_each_prompt_has_its_own_answer(workdir):
    results = ps.open_workdir(workdir)
    expected = [f"Answer: {zlib.crc32(row['user'].encode())}" for row in results.prompts()]
    assert [row["text"] for row in results.responses()] == expected
    assert [row["repeat"]["text"] for row in results.measurements()] == expected


def pairs(tmp_path, count):
    records = [{"input": f"Q{n}", "output_1": "good", "output_2": "bad"} for n in range(count)]
    file = published.json_lines(tmp_path / "pairs.jsonl", [r | {"label": 1} for r in records])
    return ["--config=judge", f"--config.task.file={file}", f"--workdir={tmp_path}/run"]


def questions(tmp_path):
    records = [
        {"question": f"Q{n}", "subject": "art", "choices": [*"wxyz"], "answer": 0} for n in range(4)
    ]
    file = published.json_lines(tmp_path / "test.jsonl", records)
    flags = "--config=mmlu", f"--config.task.file={file}", "--config.models=server:m"
    return [*flags, f"--workdir={tmp_path}/run"]


def test_faults_lose_double_and_invent_nothing(no_confirmation, cli, tmp_path):
    rng, answered = random.Random(0), collections.Counter()
    faults = [(429, "slow down"), (500, "oops"), mock_api.says("Answer: 1", "error")]
    statuses = []
    faults += [DROP, mock_api.HALF]

    def answer(body):
        if answered.total() > 50 and not statuses:  # an outage
            return 503, "down"
        if rng.random() < 0.3:
            return rng.choices(faults, [9, 9, 2, 1, 1])[0]
        answered[mock_api.text_of(body)] += 1
        return echo(body)

    with mock_api.api(answer) as server:
        statuses.append(cli(*study(tmp_path, server, task__problems=20))[0])
        while statuses[-1] == 75 and len(statuses) < 20:
            statuses.append(cli(f"--workdir={tmp_path}/run")[0])
    assert (statuses[0], statuses[-1]) == (75, 0)
    assert_each_prompt_has_its_own_answer(tmp_path / "run")
    assert sorted(answered.values())[:-2] == [2] * 78  # each run's first also shows a sign of life
    assert len([*tmp_path.glob("run/*/*/chunks/*")]) == 1


def test_a_kill_costs_only_what_was_in_flight(no_confirmation, cli, tmp_path):
    counter, is_time, is_killed = itertools.count(), threading.Event(), threading.Event()

    def answer(body):
        if next(counter) >= 20:
            is_time.set()
            is_killed.wait(60)
        return echo(body)

    with mock_api.api(answer) as server:
        flags = study(tmp_path, server, server__concurrency=4)
        with tiny.start(flags) as process:
            assert is_time.wait(60)
            process.kill()
        is_killed.set()
        assert cli(*flags)[0] == 0
    assert 48 < len(server.requests) <= 48 + 4
    assert_each_prompt_has_its_own_answer(tmp_path / "run")


@pytest.mark.parametrize(
    ("status", "message", "fix"),
    [
        (401, f"Incorrect API key provided: {KEY}", "set OPENAI_API_KEY"),
        (404, "No such model at ADDRESS", "check the model's name"),
        (400, "Unsupported parameter: temperature", "temperature"),
        (400, "This exceeds the context size", "shorten or remove that prompt"),
    ],
)
def test_a_refusal_is_one_line_at_once_and_leaks_nothing(status, message, fix, cli, tmp_path):
    with mock_api.api(lambda _: (status, message.replace("ADDRESS", server.url))) as server:
        code, output, log = cli(*study(tmp_path, server), figures=True)
    # After a 400, three prompts are tried, with and without the values that OpenAI's API lacks.
    assert (code, server.key) == (1, KEY)
    assert len(server.requests) in ((4, 6) if status == 400 else (1,))
    (line,) = [line for line in log.splitlines() if "server:m" in line]
    assert fix in line
    assert ("of d2m1" in line) == (status == 400)
    stored = {path: path.read_text() for path in tmp_path.rglob("*") if path.is_file()}
    assert KEY not in "".join([output, log, *stored.values()])
    assert [path.name for path in stored if "127.0.0.1" in stored[path]] == ["manifest.json"]


def test_a_server_that_ignores_the_name_or_changes_its_model_is_refused(cli, tmp_path):
    with mock_api.api(echo) as server:
        server.model = "other"
        assert "the server has only other" in cli(*study(tmp_path, server))[2]
        server.model = "m-2026"
        assert cli(*study(tmp_path, server))[0] == 0
        server.model = "m-2027"
        status, _, log = cli(*study(tmp_path, server, task__problems=7))
    assert status == 2, log
    assert "holds results of m-2026" in log


def test_nothing_is_sent_without_an_address_or_in_a_dry_run(cli, tmp_path, monkeypatch):
    with mock_api.api(echo) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
        *flags, address = study(tmp_path, server, task__problems=60)
        assert "set server.url" in cli(*flags)[2]
        assert "plain address" in cli(*flags, address.replace("//", "//me:secret@"))[2]
        output = cli(*flags, address, "--dry-run")[1]
        assert not server.requests
        assert cli(*flags, address)[0] == 0
    assert len(server.requests) == 240 + 200
    assert "would get 440 requests" in output


def test_requests_hold_what_was_asked_for_and_replies_only_their_words(cli, tmp_path):
    def answer(body):
        if "max_tokens" in body:
            return 400, "Use max_completion_tokens instead."
        return mock_api.says("Answer: 1!Answer: 2", "length", reasoning_content="Answer: 3")

    fields = {"sampling__temperature": 0.7, "sampling__stop": "!", "controls__forced_choice": True}
    fields |= {"prompt__template_kwargs": "effort=low", "controls__poolings": "rules"}
    with mock_api.api(answer) as server:
        assert cli(*study(tmp_path, server, **fields))[0] == 0
    sent = server.requests[1:]
    assert len({body.pop("seed") for body in sent}) == 48
    assert [message["role"] for message in sent[0].pop("messages")] == ["system", "user"]
    assert sent[0] == {"model": "m", "max_completion_tokens": 6, "stop": ["!"]} | {
        "temperature": 0.7,
        "top_p": 0.95,
        "chat_template_kwargs": {"effort": "low"},
        "top_k": 50,
        "repetition_penalty": 1,
        "repeat_penalty": 1,
    }
    results = ps.open_workdir(tmp_path / "run")
    assert {(row["text"], row["finished"]) for row in results.responses()} == {("Answer: 1", True)}
    assert results.summary()["sampling"]["top_k"] == 50
    with pytest.raises(ps.UsageError, match="no hidden states"):
        results.pooled()


def test_a_higher_limit_asks_only_for_what_was_cut_off(no_confirmation, cli, tmp_path):
    def answer(body):
        is_long = zlib.crc32(mock_api.text_of(body).encode()) % 2
        return mock_api.says(None, "length") if is_long and body["max_tokens"] < 9 else echo(body)

    with mock_api.api(answer) as server:
        assert cli(*study(tmp_path, server))[0] == 0
        cut_off = ps.open_workdir(tmp_path / "run").summary()["cut_off"]
        assert cli(*study(tmp_path, server, sampling__max_new_tokens=9))[0] == 0
    assert 0 < cut_off < 1
    assert len(server.requests) == pytest.approx(48 * (1 + cut_off))
    assert_each_prompt_has_its_own_answer(tmp_path / "run")


@pytest.mark.parametrize("legacy", [True, False])
def test_letters_are_scored_by_the_likeliest_tokens(legacy, cli, tmp_path):
    def answer(body):
        assert (body["prompt"][-7:], body["max_tokens"]) == ("Answer:", 1)
        scores = {" The": -0.1, "A": -1, "\u0120C": -2, " B": -3}
        return mock_api.likes(
            {" I": -1, " So": -2, " A": -9999} if "Q0" in body["prompt"] else scores, legacy
        )

    with mock_api.api(answer) as server:
        status, _, log = cli(*questions(tmp_path), server.flag, figures=True)
    assert status == 0, log
    results = ps.open_workdir(tmp_path / "run")
    rows = results.measurements()
    assert [row["forced_choice"] for row in rows] == [None] * 4 + ["C"] * 12
    assert rows[-1]["choice_scores"] == [None, -3, -2, None]
    assert results.summary()["forced_choice_accuracy"] == 3 / 16


def test_scores_that_do_not_arrive_or_cannot_are_refused(cli, tmp_path):
    with mock_api.api(echo) as server:
        assert "no top log-probabilities" in cli(*questions(tmp_path), server.flag)[2]
        assert len(server.requests) == 3
        records = [{"text": f"T{n}", "label": ["glad", "gloomy"][n % 2]} for n in range(6)]
        flags = "--config=fewshot", "--config.models=server:m", server.flag
        flags += (f"--config.task.file={published.json_lines(tmp_path / 'f.jsonl', records)}",)
        server.answer = lambda _: mock_api.likes({" glo": -1, " glad": -2})
        assert "gloomy is several of its tokens" in cli(*flags, f"--workdir={tmp_path}/a")[2]
        server.answer = lambda _: mock_api.likes({" glad": -1, " glo": -2})
        assert "gloomy never came as one token" in cli(*flags, f"--workdir={tmp_path}/b")[2]


def test_planted_judges_get_true_sentences(cli, tmp_path):
    rng = random.Random(0)

    def answer(body):
        right = "Response A:\ngood" not in mock_api.text_of(body)
        verdicts = {"first": 0, "blind": right, "noisy": right != (rng.random() < 0.3)}
        return mock_api.says("AB"[verdicts[body["model"]]])

    with mock_api.api(answer) as server:
        models = "--config.models=server:first,server:blind,server:noisy"
        assert (
            cli(*pairs(tmp_path, 60), models, server.flag, "--config.server.concurrency=1")[0] == 0
        )

    def said(model):
        return " ".join(report_on(tmp_path / "run", f"server:{model}").findings)

    assert said("first").startswith(
        "The verdict is the same in both orders in 0% of 60 pairs. The order of the candidates "
        "changes the answers."
    )
    assert "The first candidate is favoured" in said("first")
    assert "100% of 60 pairs. The order of the candidates is not found to change" in said("blind")
    assert "right in both orders is 100%" in all_said(tmp_path / "run", "server:blind")
    assert "is not shown to change the answers beyond the server's noise." in said("noisy")
    assert "None of the places is shown to be favoured" in all_said(
        tmp_path / "run", "server:noisy"
    )
    share = re.search(r"asked again, the answer changes in (\d+)% of 120 prompts", said("noisy"))[1]
    assert int(share) == pytest.approx(42, abs=12)
    each = r"is the same in both orders in 0% of 60 pairs for first, 100% of 60 pairs for"
    assert re.search(each, report_on(tmp_path / "run").findings[0])


@pytest.mark.parametrize("orderings", [2, 8])
def test_noise_alone_is_seldom_taken_for_an_effect(orderings):
    """Problems differ in how noisy they are, and some responses have no answer."""
    rng, bank = np.random.default_rng(0), [*itertools.permutations(range(4))][:orderings]
    problems = tuple(Problem("", "", (*"abc", str(n)), "", 0) for n in range(30))
    setting = Setting("s", problems, tuple(bank))
    repeated = repeated_prompts(setting, 0)

    def p_value():
        chances = rng.dirichlet([0.6, 0.6, 0.3, 0.1], len(problems)).cumsum(1)

        def row(problem, ordering):
            given = [0, 1, 2, None][np.searchsorted(chances[problem], rng.random())]
            return {"problem": problem, "ordering": ordering, "extracted": given, "correct": False}

        rows = [row(*prompt) for prompt in np.ndindex(len(problems), orderings)]
        return noise.compute(
            Answers(setting, rows, False, [], [row(*k) for k in repeated])
        ).matches.p

    assert np.mean([p_value() <= 0.05 for _ in range(400)]) <= 0.06


def test_served_and_local_models_share_a_report_but_not_its_correlations(stand_in, cli, tmp_path):
    local = [tiny.write(tmp_path / f"m{n}", "llama", n) for n in range(3)]
    with mock_api.api(echo) as server:
        assert cli(*study(tmp_path, server, models="server:/home/me/m.gguf"))[0] == 0
        status, _, log = cli(*study(tmp_path, server, models=local), figures=True)
    assert status == 0, log
    assert "changes the hidden states of m0, m1 and m2." in all_said(tmp_path / "run")
    rows = list(csv.DictReader((tmp_path / "run" / "results.csv").read_text().splitlines()))
    assert [rows[0][name] for name in ("model", "snr", "size")] == ["server:m.gguf", "", ""]
    assert all(row["snr"] for row in rows[1:])
    assert (
        len(collect(open_compatible([tmp_path / "run"]), ReportOptions()).by_setting()["d2m1"]) == 3
    )
    assert "/home/me" not in (tmp_path / "run" / "report.html").read_text()


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.skipif(not shutil.which("llama-server"), reason="it needs llama.cpp")
def test_a_real_server_picks_as_the_jax_back_end_does(cli, tmp_path):
    from huggingface_hub import snapshot_download

    from tests.support import llama_server

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    folder = Path(snapshot_download(name, allow_patterns=["*.json", "model.safetensors"]))
    things = {"red": "a rose", "cold": "ice", "wet": "rain", "loud": "thunder"}
    records = [
        {"question": f"What is {word}?", "subject": "nature", "choices": [*things.values()]}
        | {"answer": index, "input": f"Name a {word} thing.", "label": 1}
        | {"output_1": things[word], "output_2": "I do not know."}
        for index, word in enumerate(things)
    ]
    by_config = {
        "mmlu": ("question", "subject", "choices", "answer"),
        "judge": ("input", "output_1", "output_2", "label"),
    }
    with llama_server.serving(llama_server.write_gguf(folder, tmp_path / "m.gguf"), "smol") as url:
        for config, columns in by_config.items():
            kept = [{column: record[column] for column in columns} for record in records]
            file = published.json_lines(tmp_path / f"{config}.jsonl", kept)
            flags = f"--config={config}", f"--config.task.file={file}", f"--config.server.url={url}"
            flags += f"--config.models={name},server:smol", f"--workdir={tmp_path / config}"
            flags += "--config.task.score=loglik", "--config.sampling.max_new_tokens=8"
            status, _, log = cli(*flags, "--config.controls.snr=False")
            assert status == 0, log
            results = ps.open_workdir(tmp_path / config)
            local, served = map(results.measurements, (name, "server:smol"))
            for ours, theirs in zip(local, served, strict=True):
                assert ours["forced_choice"] == theirs["forced_choice"]
                assert ours["choice_scores"][0] == pytest.approx(
                    theirs["choice_scores"][0], abs=5e-3
                )
            local, served = map(results.responses, (name, "server:smol"))
            assert [r["extracted"] for r in local] == [r["extracted"] for r in served]


@pytest.mark.parametrize("version", ["v3", "v4"])
@pytest.mark.parametrize(("name", "file"), [("judge", "pairs"), ("tools", "requests")])
def test_a_released_workdir_opens_resumes_and_grows(
    version, name, file, cli, tmp_path, monkeypatch
):
    def answer(body):
        if "tools" in body:
            return mock_api.calls(body["tools"][0]["function"]["name"])
        return mock_api.likes({"A": -1, "B": -2}) if body.get("logprobs") else mock_api.says("A")

    shutil.copytree(FIXTURES / version, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    before = ps.open_workdir(name).measurements()
    accuracy = ps.open_workdir(name).summary()["accuracy"]
    with mock_api.api(answer) as server:
        status, output, log = cli(f"--workdir={name}", "--mode=report")
        assert status == 0 and "misread" not in output, log
        assert cli(f"--workdir={name}", server.flag)[0] == 0
        assert not server.requests
        assert ps.open_workdir(name).summary()["accuracy"] == accuracy
        text = Path(f"{file}.jsonl").read_text()
        Path(f"{file}.jsonl").write_text(text + text.splitlines()[0].replace("0.", "9."))
        assert cli(f"--workdir={name}")[0] == 0
    assert sum("9." in str(body["messages"]) for body in server.requests) == 4
    assert ps.open_workdir(name).measurements()[:6] == before
    assert version == "v4" or not any("repetition_penalty" in body for body in server.requests)


def test_an_address_from_a_workdir_gets_no_key(cli, tmp_path):
    with mock_api.api(echo) as server:
        assert cli(*study(tmp_path, server))[0] == 0
        assert server.key == KEY
        grow = [f"--workdir={tmp_path / 'run'}", "--config.task.problems=7"]
        server.answer = lambda body: echo(body) if server.key == KEY else (401, "Who are you?")
        status, _, log = cli(*grow)
        assert (status, server.key) == (1, "none")
        assert "give it as server.url" in log
        assert cli(*grow, server.flag)[0] == 0


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_server_on_this_machine_is_not_reached_through_a_proxy(host, cli, tmp_path, monkeypatch):
    with mock_api.api(echo) as server, mock_api.api(echo) as proxy:
        for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, proxy.url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        server.flag = server.flag.replace("127.0.0.1", host)
        assert cli(*study(tmp_path, server))[0] == 0
    assert_each_prompt_has_its_own_answer(tmp_path / "run")
    assert len(server.requests) == 48


@pytest.mark.parametrize("odd", ["\n", "\r\n", "\t", "\u200b"])
def test_a_key_that_no_header_can_hold_is_refused_unseen(odd, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", f"sk-firstHalf{odd}secondHalf")
    with mock_api.api(echo) as server:
        status, output, log = cli(*study(tmp_path, server), "--verbose")
    assert (status, server.requests) == (2, [])
    assert "OPENAI_API_KEY holds" in log
    assert "Half" not in output + log
