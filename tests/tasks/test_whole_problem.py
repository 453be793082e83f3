"""The model sees all of a record, or the file is refused. Earlier workdirs get an advisory."""

import numpy as np
import pytest

import permsnr_jax as ps
from permsnr_jax.config.reading import validated
from permsnr_jax.tasks.items import Items
from permsnr_jax.tasks.settings import make_settings
from tests.support import mock_api, published, tiny

RECORD = {
    "instruction": "Shorten this.",
    "input": "A long text.",
    "x": "one",
    "y": "two",
    "key": "A",
}
COLUMNS = "before=instruction,after=input,choices=x+y,answer=key"


@pytest.fixture
def read(tmp_path):
    def settings(name, records, **fields):
        flags = {field.replace("__", "."): value for field, value in fields.items()}
        flags["task.file"] = str(published.json_lines(tmp_path / "f.jsonl", records))
        config = validated(ps.load_config(name), flags)
        return make_settings(config.task, 0, config.prompt)

    return settings


@pytest.mark.parametrize("name", ["judge", "arc", "mmlu", "fewshot"])
def test_the_role_before_is_shown_under_each_bundled_template(name, read):
    records = [
        RECORD | {"subject": "art", "input": f"Text {n}.", "key": "AB"[n % 2]} for n in range(6)
    ]
    columns = "before=instruction,after=input,answer=key" if name == "fewshot" else COLUMNS
    for row in read(name, records, task__columns=columns)[0].records():
        assert row["user"].count("Shorten this.\n\nText ") == (5 if name == "fewshot" else 1)


@pytest.mark.parametrize(
    ("fields", "fix"),
    [
        ({"task__columns": "after=instruction,choices=x+y,answer=key"}, 'never see "input"'),
        ({"task__columns": "before=instruction,choices=x+y,answer=key"}, 'never see "input"'),
        ({"prompt__template": "{{ input }} {{ items }}"}, 'never see "instruction"'),
        ({"prompt__template": "{{ before }} {{ items }}"}, 'never see "input"'),
        ({"prompt__template": "{question} {{ after }} {{ items }}"}, "would send {question} as"),
        ({"prompt__item": "{{ letter }} {answer_a} {{ text }}"}, "would send {answer_a} as"),
        (
            {"task__columns": COLUMNS.replace("x+y", "x+y+input+instruction")},
            "there are 4 candidates",
        ),
    ],
)
def test_what_the_model_would_not_see_is_refused(fields, fix, read):
    with pytest.raises(ps.UsageError, match=fix):
        read("judge", [RECORD], **{"task__columns": COLUMNS} | fields)


def test_braces_that_are_meant_are_sent(read):
    template = r"""{{ after }} {{ items }} \boxed{letter} {{ '{so}' }} {"winner": 1}"""
    (setting,) = read("judge", [RECORD], task__columns=COLUMNS, prompt__template=template)
    assert setting.records()[0]["user"].endswith(r'\boxed{letter} {so} {"winner": 1}')


def test_an_earlier_workdir_whose_braces_were_meant_goes_on(stand_in, cli, llama, tmp_path):
    template = "{{ items }} {{ after }} Say: BRACES"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("permsnr_jax.tasks.wording.single_braced", lambda _: None)
        flags = tiny.flags(llama, tmp_path, prompt__template=template.replace("BRACES", "{value}"))
        assert cli(*flags)[0] == 0
    quoted = template.replace("BRACES", "{{ '{value}' }}")
    assert "reusing 1 of 1" in cli(*tiny.flags(llama, tmp_path, prompt__template=quoted))[2]


@pytest.mark.parametrize(
    "given",
    [
        {"parameters": {"city": {"type": "str, optional", "description": "Where."}}},
        {"parameters": [{"name": "city", "type": "string", "description": "Where."}]},
        {
            "input_schema": {
                "type": "object",
                "properties": {"city": {"type": "string", "description": "Where."}},
            }
        },
    ],
)
def test_a_tools_parameters_keep_their_descriptions(given, read):
    (setting,) = read(
        "tools", [{"question": "Go.", "function": [{"name": "a"} | given, {"name": "b"}]}]
    )
    properties = {"city": {"type": "string", "description": "Where."}}
    function = {"name": "a", "parameters": {"type": "object", "properties": properties}}
    assert setting.records()[0]["tools"][0]["function"] == function


@pytest.mark.parametrize(
    ("other_keys", "key"), [(["red"], "A"), (["A"], "B"), (["red", "A"], None)]
)
def test_the_files_other_keys_say_whether_b_is_a_text_or_a_label(other_keys, key, read):
    rows = [
        (["B", "C", "D", "E"], "B"),
        *((["red", "blue", "pink", f"x{k}"], k) for k in other_keys),
    ]
    records = [
        {"question": "?", "choices": {"text": texts, "label": list("ABCD")}, "answerKey": given}
        for texts, given in rows
    ]
    if key:
        assert read("arc", records)[0].problems[0].answer == key
    else:
        with pytest.raises(ps.UsageError, match="one option's label and another's text"):
            read("arc", records)


@pytest.mark.parametrize("labels", ["ABCD", "1234"])
@pytest.mark.parametrize(
    "option", ["a. and c. above", "Both option 2 and 3", "Option 1 only", "1 and 3 above"]
)
def test_an_option_that_names_others_stays_whatever_the_labels_are(option, labels, read):
    choices = {"text": ["x", "y", "z", option], "label": list(labels)}
    (setting,) = read("arc", [{"question": "?", "choices": choices, "answerKey": labels[0]}])
    assert setting.items is Items.FIXED_OPTIONS


@pytest.mark.parametrize(
    ("earlier", "advisory"),
    [
        ("reader.Reader._unshown", "the role before"),
        ("columns.Columns._refuse_unseen", "the column input"),
        (None, None),
    ],
)
def test_an_earlier_workdir_that_misread_its_file_gets_an_advisory(
    earlier, advisory, cli, tmp_path
):
    columns = "after=instruction,choices=x+y,answer=key" if "input" in str(advisory) else COLUMNS
    record = RECORD if advisory else RECORD | {"instruction": ""}
    columns = columns if advisory else columns.removeprefix("before=instruction,")
    flags = "--config=judge", "--config.models=server:m", f"--workdir={tmp_path}/run"
    flags += (
        f"--config.task.columns={columns}",
        f"--config.task.file={published.json_lines(tmp_path / 'f.jsonl', [record])}",
    )
    with mock_api.api(lambda body: mock_api.says("A")) as server:
        with pytest.MonkeyPatch.context() as patch:
            if earlier:
                patch.setattr(f"permsnr_jax.tasks.{earlier}", lambda *_: [])
            assert cli(*flags, server.flag)[0] == 0
        tiny.edit_json(tmp_path / "run" / "manifest.json", format_version=3)
        status, output, log = cli("--mode=report", f"--workdir={tmp_path}/run")
        assert status == 0, log
        assert (
            f"the prompts lack {advisory}".replace("the role", "the column in the role") in output
        ) == bool(advisory)
        assert ("misread" in output) == bool(advisory)
        assert cli(*flags, server.flag)[0] == (2 if advisory else 0)
    assert len(server.requests) == 4


@pytest.mark.parametrize("dtype", ["float32", tiny.slow("bfloat16")])
def test_a_record_that_a_template_fails_on_is_withheld_for_that_model(
    dtype, cli, own_llama, tmp_path
):
    def record(number, count):
        tools = [
            {"name": f"f{place}", "rank": "x" if number in (2, 7) else 1} for place in range(count)
        ]
        return {"question": f"Do {number}.", "function": tools, "answer": "f0"}

    fails = "{% for t in tools or [] %}{% set _ = 1 + (t.function.rank or 1) %}{% endfor %}"
    tiny.write_tokenizer(own_llama, fails + tiny.TOOL_TEMPLATE)
    records = [record(number, 2 + (number == 7)) for number in range(8)]
    flags = "--config=tools", f"--config.models={own_llama}", "--config.sampling.max_new_tokens=2"
    for name, kept in {"all": records, "rest": records[:2] + records[3:7]}.items():
        file = published.json_lines(tmp_path / "f.jsonl", kept)
        command = (
            *flags,
            f"--config.dtype={dtype}",
            f"--config.task.file={file}",
            f"--workdir={tmp_path / name}",
        )
        status, output, log = cli(*command, figures=True)
        assert status == 0, log
        assert ("cannot show 2 prompts, which no figure counts, at f.jsonl, line 3." in output) == (
            name == "all"
        )
        assert "results whole" in cli(*command)[2]
    whole, rest = ps.open_workdir(tmp_path / "all"), ps.open_workdir(tmp_path / "rest")
    withheld = [
        row["problem"] for row in whole.responses(setting="f-2lines") if row["status"] == "withheld"
    ]
    assert withheld == [2, 2]
    assert whole.summary(setting="f-3lines")["withheld"] == 1
    states = whole.pooled(setting="f-2lines")
    assert np.isnan(states[2]).all()
    if dtype == "float32":
        assert tiny.relative_error(np.delete(states, 2, 0), rest.pooled()) < 1e-4
        assert whole.summary(setting="f-2lines")["snr"] == pytest.approx(
            rest.summary()["snr"], rel=1e-3
        )
        assert whole.controls(setting="f-2lines").keys() == rest.controls().keys()
