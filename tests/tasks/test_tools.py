import json
import random

import pytest

import permsnr_jax as ps
from permsnr_jax.config.reading import validated
from permsnr_jax.models.chat import Chat
from permsnr_jax.models.sources import locate
from permsnr_jax.tasks.arguments import are_accepted, change_alone
from permsnr_jax.tasks.calls import calls_in
from permsnr_jax.tasks.items import Items
from permsnr_jax.tasks.problem import Problem
from permsnr_jax.tasks.scoring import mark_calls
from permsnr_jax.tasks.settings import make_settings
from tests.support import mock_api, published, tiny

NAMES = ["sky.get", "add", "sky.get_all"]
SCHEMA = {"type": "dict", "properties": {"type": {"type": "float"}, "at": {"type": "tuple"}}}
FUNCTIONS = [{"name": name, "description": "Does.", "parameters": SCHEMA} for name in NAMES]


def bfcl(folder, count=30):
    requests = [
        {
            "id": f"m{n}",
            "question": [[{"role": "user", "content": f"Do {n}"}]],
            "function": FUNCTIONS,
        }
        for n in range(count)
    ]
    keys = [
        {"id": f"m{n}", "ground_truth": [{NAMES[n % 3]: {"name": ["x"]}}]} for n in range(count)
    ]
    return [
        "--config=tools",
        f"--config.task.file={published.json_lines(folder / 'multiple.json', requests)}",
        f"--workdir={folder}/run",
        f"--config.task.answers_file={published.json_lines(folder / 'keys.json', keys[::-1])}",
    ]


@pytest.mark.parametrize(
    ("response", "name"),
    {
        '<tool_call>\n{"name": "sky.get", "arguments": {"name": "add"}}\n</tool_call>': "sky.get",
        '{"name": "sky_get_all", "parameters": {}}': "sky.get_all",
        '<tool_call>{"arguments": {"name": "Al"}, "name": "add"}': "add",
        '<tool_call>{"name": "add", "argu': "add",
        "[TOOL_CALLS]add[ARGS]{}": "add",
        "<tool_call>\n<function=add>\n<parameter=x>": "add",
        "<|tool_call>call:sky.get{}": "sky.get",
        "[sky.get(at=1), add(x=len(y))]": "add + sky.get",
        '<think>{"name": "add", "arguments": {}}</think>```python\nsky.get()\n```': "sky.get",
        "<|channel|>analysis<|message|>add(1)?<|end|><|start|>assistant<|channel|>commentary "
        "to=functions.sky.get <|constrain|>json<|message|>{}": "sky.get",
        '{"name": "subtract", "arguments": {}}': "subtract",
        '<tool_call>{"name": "sky.g': None,
        '{"name": "add", "description": "Does."}': None,
        "I could use add(x) or sky.get(y), but will not.": None,
        'sky_get\n{"at": "add(x=1)"}': "sky.get",
        "['add(x=1)']": "add",
        "Here it is:\n[ add(x=1) ]": "add",
        'Action: add\nAction Input: {"x": 1}': "add",
        '<invoke name="add"><parameter name="x">1</parameter></invoke>': "add",
        '{"name": "add", "arguments": {"title": "Team call:10am", "note": "sky.get(at=1)"}}': "add",
        "<|channel|>analysis to=functions.add <|constrain|>json<|message|>{}": "add",
        "<|start|>assistant to=functions.add<|channel|>analysis<|message|>{}": "add",
        '{"name": "look up", "arguments": {}}': "look up",
        "[look up(x=1)]": "look up",
        "You can call add(x=1) for that.": None,
        "add(x=1) would need a second number.": None,
        "My tools:\n- add\n- sky.get: it gets the sky": None,
        "`add(x, y)`": None,
        "seen.add(1)": None,
        "[subtract(x=1), add(x=1)]": "add + subtract",
        "add(x=1); sky.get(at=1)": "add + sky.get",
        "<function=subtract>{}</function>": "subtract",
        'Function: add\nArguments: {"x": 1}': "add",
        '{"recipient_name": "functions.add", "parameters": {}}': "add",
        "Which number? For example: add(x=1)": None,
        '{"tool": "add", "error": "x is missing"}': None,
        "<tool_call>add is of no use here.": None,
        '{"name": "Alice", "input": "x"}': None,
    }.items(),
)
def test_a_call_is_read_in_each_spelling(response, name):
    problem = Problem("", "", (), "", "add", (*NAMES, "look up"), items=Items.TOOLS)
    assert mark_calls(problem, response, True, None)["extracted"] == name


@pytest.mark.parametrize(
    "response",
    [
        '{"name": "add", "arguments": "{\\"y\\": [2], \\"x\\": 1.0}"}',
        "{'name': 'add', 'parameters': {'x': 1, 'y': [2]}}",
        "add(x=1, y=(2,))",
        '[TOOL_CALLS]add[ARGS]{"x": 1, "y": [2]}',
        "<function=add>\n<parameter=x>\n1\n</parameter><parameter=y>[2]</parameter></function>",
        "<tool_call>add\n<arg_key>x</arg_key><arg_value>1</arg_value>"
        "<arg_key>y</arg_key><arg_value>[2]</arg_value></tool_call>",
        '<|start|>assistant to=functions.add<|channel|>commentary<|message|>{"x": 1, "y": [2]}',
    ],
)
def test_arguments_are_values_in_each_spelling(response):
    (call,) = calls_in(response, NAMES)
    assert json.dumps(call.arguments, sort_keys=True) == '{"x": 1, "y": [2]}'


@pytest.mark.parametrize(
    ("given", "is_accepted"),
    [
        ({"city": "new-york", "n": 1}, True),
        ({"city": "NYC", "n": 1.0, "more": {"size": "L"}}, True),
        ({"city": "NYC"}, False),
        ({"city": "NYC", "n": True}, False),
        ({"city": "NYC", "n": "1"}, False),
        ({"city": "NYC", "n": 1, "more": {"size": "M"}}, False),
        ({"city": "NYC", "n": 1, "other": 1}, False),
    ],
)
def test_a_key_lists_the_arguments_that_it_accepts(given, is_accepted):
    accepted = {"city": ["New York", "NYC"], "n": [1], "more": ["", {"size": ["L"]}]}
    assert are_accepted(given, accepted) == is_accepted


@pytest.mark.parametrize("finished", [True, False])
def test_arguments_that_break_are_a_change_unless_they_were_cut_off(finished):
    rows = [{"extracted": "add", "arguments": given, "finished": finished} for given in ({}, None)]
    assert change_alone(rows) == finished


@pytest.mark.parametrize("is_by_order", [True, False])
def test_arguments_that_change_with_the_order_get_no_all_clear(is_by_order, cli, tmp_path):
    """In every third request, the argument is wrong where the right tool is first, or at random."""
    rng = random.Random(0)

    def answer(body):
        number = int(mock_api.text_of(body).split()[1])
        name = NAMES[number % 3].replace(".", "_")
        slips = body["tools"][0]["function"]["name"] == name if is_by_order else rng.random() < 0.3
        return mock_api.calls(name, name="Team call:10am" if slips and number % 3 == 0 else "X")

    with mock_api.api(answer) as server:
        output = " ".join(
            cli(*bfcl(tmp_path, 90), "--config.models=server:m", server.flag)[1].split()
        )
    summary = ps.open_workdir(tmp_path / "run").summary()
    assert summary["accuracy"] == 1
    if not is_by_order:
        assert output.startswith("The order of the tools is not shown to change the answers beyond")
        return
    assert output.startswith("The order of the tools changes the arguments of the calls, but")
    assert "only its arguments change in 30 of 90 requests." in output
    assert (
        "is 100%, over 90 problems in 3 orderings. That is of the tool's name, "
        "and with its arguments it is 89%." in output
    )
    assert (summary["arguments_accuracy"], summary["argument_changes"]) == pytest.approx(
        (8 / 9, 1 / 3)
    )


@pytest.mark.parametrize("has_keys", [True, False])
def test_a_server_that_calls_the_first_tool_is_found_out(has_keys, cli, tmp_path):
    with mock_api.api(lambda body: mock_api.calls(body["tools"][0]["function"]["name"])) as server:
        flags = bfcl(tmp_path)[: 3 + has_keys]
        status, output, log = cli(*flags, "--config.models=server:m", server.flag, figures=True)
    assert status == 0, log
    assert output.startswith("The order of the tools changes the answers.")
    assert "The first tool is favoured: it gets 100% of the picks" in output
    assert ("The accuracy is 33%" in output) == has_keys
    sent = {tool["function"]["name"]: tool for tool in server.requests[0]["tools"]}
    assert sent.keys() == {"sky_get", "add", "sky_get_all"}
    properties = {"type": {"type": "number"}, "at": {"type": "array"}}
    assert sent["add"]["function"]["parameters"] == {"type": "object", "properties": properties}
    results = ps.open_workdir(tmp_path / "run")
    for prompt, response in zip(results.prompts(), results.responses(), strict=True):
        assert response["extracted"] == prompt["tools"][0]["function"]["name"]
        assert prompt["answer"] == (NAMES[prompt["problem"] % 3] if has_keys else None)


def test_calling_nothing_is_an_answer(cli, tmp_path):
    def answer(body):
        is_first = "tools" in body and body["tools"][0]["function"]["name"] == "add"
        return mock_api.says(None, function_call={"name": "add"} if is_first else None)

    with mock_api.api(answer) as server:
        output = cli(*bfcl(tmp_path), "--config.models=server:m", server.flag)[1]
    assert output.startswith("The order of the tools changes the answers.")
    assert "The first tool is favoured: it gets 100% of the picks" in output


def test_a_reply_in_openais_form_is_the_key_and_is_never_shown(own_llama, tmp_path):
    def turn(name):
        call = {"id": "c", "type": "function", "function": {"name": name, "arguments": '{"x": 1}'}}
        return {"role": "assistant", "content": None, "tool_calls": [call]}

    result = {"role": "tool", "tool_call_id": "c", "content": "4"}
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Sum."}]
    messages += [
        turn("add"),
        result,
        {"role": "user", "content": [{"type": "text", "text": "Sky"}]},
    ]
    messages += [turn("sky.get"), result, {"role": "assistant", "content": "It is blue."}]
    tools = [{"type": "function", "function": function} for function in FUNCTIONS]
    file = published.json_lines(tmp_path / "f.jsonl", [{"messages": messages, "tools": tools}])
    config = validated(ps.load_config("tools"), {"task.file": str(file)})
    (setting,) = make_settings(config.task, 0, config.prompt)
    assert setting.problems[0].answer == "sky.get"

    calls = "{% for c in m.tool_calls or [] %}{{ c.function.arguments.x }}{% endfor %}"
    tiny.write_tokenizer(own_llama, tiny.TOOL_TEMPLATE.replace("<end>", f"{calls}<end>"))
    assert Chat(locate(str(own_llama))).as_read(setting.conversations()[1]) == (
        "<s>add,sky.get_all,sky.get,system\nBe brief.<end>\nuser\nSum.<end>\nassistant\n1<end>\n"
        "tool\n4<end>\nuser\nSky<end>\nassistant\n"
    )


def test_a_template_that_ignores_tools_is_refused_before_any_work(cli, llama, tmp_path):
    status, _, log = cli(*bfcl(tmp_path), f"--config.models={llama}")
    assert status == 2, log
    assert "no chat template that shows tools" in log
    assert not (tmp_path / "run").exists()
    with mock_api.api(lambda body: mock_api.says("Hello.")) as server:
        server.count = lambda body: len(json.dumps(body["messages"])) // 4
        status, _, log = cli(*bfcl(tmp_path), "--config.models=server:m", server.flag)
    assert status == 1, log
    assert len(server.requests) == 2
    assert "ignores tools" in log


def test_keys_of_other_requests_are_refused(cli, tmp_path):
    flags = bfcl(tmp_path)
    published.json_lines(tmp_path / "keys.json", [{"id": "other", "ground_truth": ["add"]}])
    assert "has the id of no problem" in cli(*flags, "--dry-run")[2]
    published.json_lines(tmp_path / "keys.json", [{"id": "m0", "ground_truth": ["nothing"]}])
    assert "its key is 'nothing'" in cli(*flags, "--dry-run")[2]
