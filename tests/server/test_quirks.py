"""Servers as they really behave: what they cut, refuse, ignore and fail on."""

import itertools
import random
import re
from collections import Counter

import pytest

import permsnr_jax as ps
from permsnr_jax.server import client
from tests.support import mock_api, published
from tests.support.servers import DROP


@pytest.fixture
def judge(cli, tmp_path, monkeypatch):
    """Runs a judge study of 30 pairs, of which the last is the longest."""
    monkeypatch.setattr(client, "_FIRST_PAUSE", 0.001)

    def run(server, *flags, pairs=30, words=1):
        records = [
            {
                "input": f"Q{n}" + " so" * (words + (n == 29)),
                "output_1": "good",
                "output_2": "bad",
                "label": 1,
            }
            for n in range(pairs)
        ]
        flags += (f"--config.task.file={published.json_lines(tmp_path / 'f.jsonl', records)}",)
        flags += "--config=judge", "--config.models=server:m", f"--workdir={tmp_path}/run"
        server.requests.clear()
        status, output, log = cli(*flags, server.flag)
        return status, " ".join((output + log).split())

    run.results = lambda: ps.open_workdir(tmp_path / "run")
    return run


def number(body):
    return int(found[1]) if (found := re.search(r"Q(\d+)", mock_api.text_of(body))) else None


def right(body):
    return mock_api.says("B" if "Response A:\nbad" in mock_api.text_of(body) else "A")


@pytest.mark.parametrize(("window", "kept"), [(4096, 2050), (2048, 2048), (9999, None)])
def test_a_server_that_cuts_long_prompts_is_refused(window, kept, judge):
    with mock_api.api(right) as server:
        whole = server.count
        server.count = lambda body: whole(body) if whole(body) < window else kept
        status, said = judge(server, words=7000 if window > 2048 else 2800)
    assert (status, "reads only" in said) == ((1, True) if kept else (0, False))
    assert len(server.requests) == (2 if kept else 121)


@pytest.mark.parametrize("hidden_by", ["a failure", "dense text"])
def test_a_cut_prompt_that_the_probe_missed_is_not_stored(hidden_by, judge):
    """Pair 7 is cut. It is not the longest in characters."""

    def answer(body):
        return (500, "Oops.") if hidden_by == "a failure" and number(body) == 29 else right(body)

    with mock_api.api(answer) as server:
        whole = server.count
        server.count = lambda body: 2050 if number(body) == 7 else whole(body)
        status, said = judge(server, words=1 if hidden_by == "a failure" else 3500)
        assert (status, "reads only about 2,050" in said) == (1, True)
        server.count = whole
        assert judge(server, words=1 if hidden_by == "a failure" else 3500)[0] == 0
    assert 2050 not in [row["prompt_tokens"] for row in judge.results().measurements()]


def test_a_model_that_is_cut_off_where_the_first_answered_is_another(judge):
    with mock_api.api(right) as server:
        assert judge(server, pairs=15)[0] == 0
        server.answer = lambda body: mock_api.says("Let me see", "length")
        assert "is not the model behind" in judge(server)[1]


def test_a_server_that_takes_no_temperature_works_as_its_error_advises(judge):
    def answer(body):
        return (400, "Unsupported: 'temperature'") if "temperature" in body else right(body)

    with mock_api.api(answer) as server:
        assert "set sampling.temperature=1" in judge(server)[1]
        assert judge(server, "--config.sampling.temperature=1")[0] == 0
    assert "temperature" in judge.results().summary()["sampling"]["dropped"]


def test_a_prompt_without_log_probabilities_is_withheld(judge):
    def answer(body):
        return right(body) if number(body) == 29 else mock_api.likes({"A": -1, "B": -2})

    with mock_api.api(answer) as server:
        flags = "--config.task.score=loglik", "--config.sampling.max_new_tokens=0"
        assert [judge(server, *flags)[0], judge(server, *flags)[0]] == [0, 0]
    assert judge.results().summary()["withheld"] == 1 / 30


def test_a_model_that_changes_in_mid_run_is_not_mixed_in(judge):
    def answer(body):
        server.model = "m-1" if len(server.requests) < 20 else "m-2"
        return mock_api.says("AB"[server.model == "m-2"])

    with mock_api.api(answer) as server:
        status, said = judge(server, "--config.server.concurrency=1")
        assert (status, "is now m-2" in said) == (2, True)
        server.model, server.answer = "m-1", lambda body: mock_api.says("A")
        assert judge(server)[0] == 0
    assert {row["text"] for row in judge.results().responses()} == {"A"}


@pytest.mark.parametrize("score", ["auto", "loglik"])
@pytest.mark.parametrize("pairs", [4, 20])
def test_another_model_under_the_same_name_is_refused(score, pairs, judge):
    def always(letter):
        return lambda body: mock_api.likes({letter: -1, "So": -2}) | {"finish_reason": "stop"}

    flags = [f"--config.task.score={score}"] + ["--config.sampling.max_new_tokens=0"] * (
        score == "loglik"
    )
    with mock_api.api(always("A")) as server, mock_api.api(always("B")) as other:
        assert judge(server, *flags, pairs=pairs)[0] == 0
        status, said = judge(other, *flags)
        assert (status, "is not the model behind the results" in said) == (2, True)
        other.answer = always("A")
        assert judge(other, *flags)[0] == 0
        assert len(other.requests) == 4 * (30 - pairs) + min(2 * pairs, 24)


def test_a_noisy_server_that_has_moved_resumes(judge):
    rng = random.Random(0)
    with mock_api.api(lambda body: mock_api.says(rng.choice("AB"))) as server:
        flags = "--config.sampling.temperature=1", "--config.server.concurrency=1"
        assert [judge(server, *flags, pairs=pairs)[0] for pairs in (3, 10, 20, 25, 30)] == [0] * 5


@pytest.mark.parametrize(
    ("refused", "message", "dropped"),
    [
        ({"seed"}, 'Invalid JSON payload received. Unknown name "seed"', ["seed"]),
        ({"top_p"}, "`temperature` and `top_p` cannot both be specified", ["top_p"]),
        (
            {"top_k", "repeat_penalty", "repetition_penalty"},
            "Unrecognized: NAMES",
            ["repetition_penalty", "top_k"],
        ),
        ({"top_k"}, "Request contains an invalid argument.", ["repetition_penalty", "top_k"]),
        ({"repeat_penalty"}, "Extra inputs are not permitted: NAMES", None),
    ],
)
def test_a_value_that_is_refused_is_dropped_and_not_recorded(refused, message, dropped, judge):
    def answer(body):
        names = ", ".join(refused & body.keys())
        return (400, message.replace("NAMES", names)) if names else right(body)

    with mock_api.api(answer) as server:
        status, said = judge(server, "--config.sampling.temperature=0.5")
    assert status == 0, said
    sampling = judge.results().summary()["sampling"]
    assert sampling.get("dropped") == dropped
    assert ("the server chose" in said) == bool(dropped)
    for name in ("temperature", "top_p", "top_k", "repetition_penalty"):
        assert sampling[name] == server.requests[-1].get(name)


@pytest.mark.parametrize("obeys_effort", [True, False])
def test_a_server_that_thinks_although_that_is_off_is_not_recorded_so(obeys_effort, judge):
    def answer(body):
        is_off = obeys_effort and body.get("reasoning_effort") == "none"
        return (
            mock_api.says("<think>\n</think>A") if is_off else mock_api.says("A", reasoning="Hm.")
        )

    with mock_api.api(answer) as server:
        server.more = {"system_fingerprint": "fp_ollama"}
        status, said = judge(server, "--config.prompt.template_kwargs=enable_thinking=False")
    assert (status, "ignores prompt.template_kwargs" in said) == (not obeys_effort,) * 2
    assert not obeys_effort or judge.results().summary()["sampling"]["repetition_penalty"] is None


@pytest.mark.parametrize("failing", [{3}, {29}, set(range(5, 25))])
@pytest.mark.parametrize(
    "fault", [(400, "No."), (500, "Oops."), (429, "Too large."), DROP, mock_api.TRICKLE], ids=str
)
def test_prompts_that_always_fail_are_withheld_and_the_run_ends(fault, failing, judge):
    with mock_api.api(lambda body: fault if number(body) in failing else right(body)) as server:
        status, said = judge(
            server, "--config.server.timeout=" + ("0.5" if fault == mock_api.TRICKLE else "60")
        )
        assert status == 0, said
        rows = judge.results().responses()
        assert {row["problem"] for row in rows if row["status"] == "withheld"} == failing
        assert judge.results().summary()["accuracy"] == 1
        assert f"f.jsonl, line {min(failing) + 1}" in said
        paid = Counter(
            mock_api.text_of(body) for body in server.requests if number(body) not in failing
        )
        # Each is asked and repeated, and the first also shows that the server is alive.
        assert sorted(paid.values())[:-1] == [2] * (2 * (30 - len(failing)) - 1)
        server.answer = right
        assert judge(server)[0] == 0
    is_tried_again = fault != (400, "No.")
    assert ("withheld" not in judge.results().summary()) == is_tried_again == bool(server.requests)


def test_a_later_run_that_fails_on_the_same_prompt_pays_for_next_to_nothing(judge):
    with mock_api.api(lambda body: (500, "Oops.") if number(body) == 3 else right(body)) as server:
        assert [judge(server)[0], judge(server)[0]] == [0, 0]
    assert sum(number(body) != 3 for body in server.requests) <= 3


@pytest.mark.parametrize(
    ("fault", "code"), [((400, "No credit."), 75), ((500, "Oops."), 75), ((429, "Slow."), 75)]
)
def test_a_server_that_fails_on_everything_withholds_nothing(fault, code, judge):
    with mock_api.api(lambda body: right(body) if len(server.requests) < 40 else fault) as server:
        assert judge(server)[0] == code
        server.answer = right
        assert judge(server)[0] == 0
    assert "withheld" not in judge.results().summary()


@pytest.mark.parametrize(
    ("reason", "finished"),
    {
        "end_turn": True,
        None: True,
        "STOP": True,
        "max_tokens": False,
        "model_length": False,
    }.items(),
)
def test_any_ending_but_a_failure_is_paid_for_once(reason, finished, judge):
    with mock_api.api(lambda body: mock_api.says("A\n", reason)) as server:
        assert judge(server)[0] == 0
    assert len(server.requests) == 120
    assert {row["finished"] for row in judge.results().responses()} == {finished}


def test_an_error_with_status_200_is_tried_again_after_a_pause(judge, monkeypatch):
    pauses, turns = [], itertools.count()
    monkeypatch.setattr(client.time, "sleep", pauses.append)
    with mock_api.api(lambda body: (200, "Busy.") if next(turns) < 2 else right(body)) as server:
        assert judge(server)[0] == 0
    assert 0 < pauses[0] < pauses[1]


@pytest.mark.parametrize(
    "thinking", [mock_api.says(None, "length"), mock_api.says("<think>Hm", "length")]
)
def test_a_run_stops_where_thinking_takes_every_token(thinking, judge):
    with mock_api.api(
        lambda body: thinking if body["max_tokens"] < 2000 else right(body)
    ) as server:
        for paid in (8, 0):
            status, said = judge(server)
            assert (status, len(server.requests)) == (1, paid)
            assert "raise sampling.max_new_tokens" in said
        assert judge(server, "--config.sampling.max_new_tokens=2000")[0] == 0


def test_one_response_with_words_does_not_let_all_others_be_paid_for(judge):
    thinking = mock_api.says(None, "length")
    with mock_api.api(lambda body: right(body) if number(body) == 29 else thinking) as server:
        assert judge(server)[0] == 1
    assert len(server.requests) == 1 + 17
