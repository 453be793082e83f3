"""The user's control over the prompt, and over where a response ends."""

import json

import pytest
import transformers

import permsnr_jax as ps
from permsnr_jax.models.chat import Chat
from permsnr_jax.models.sources import locate
from tests.support import tiny

SWITCH = tiny.TEMPLATE + "{% if enable_thinking is false %}NO THINKING{% endif %}"


def test_each_field_reaches_the_prompt_and_is_part_of_a_result(stand_in, cli, own_llama, tmp_path):
    tiny.write_tokenizer(own_llama, SWITCH)
    fields = {"prompt__system": "Be brief, please.", "prompt__suffix": "Think step by step."}
    fields |= {"prompt__shots": 1, "prompt__template_kwargs": "enable_thinking=false"}
    fields |= {"sampling__stop": r"\nQ:,END"}
    assert cli(*tiny.flags(own_llama, tmp_path / "run", **fields))[0] == 0
    text = next(tmp_path.glob("run/*/*/prompt.txt")).read_text()
    plain = tiny.conversations(1, 1)[0][1]["content"]
    assert text.startswith("<s>system\nBe brief, please.<end>\nuser\nQuestion")
    assert text.endswith(f"\n\n{plain}\n\nThink step by step.<end>\nassistant\nNO THINKING")
    first, second, answer = text.partition(f"\n\n{plain}")[0].splitlines()[-3:]
    assert second.startswith(f"G({first.split()[-1]})")
    assert answer == f"Answer: {second.split()[-1]}"
    assert ps.open_workdir(tmp_path / "run").summary()["sampling"]["stop"] == ["\nQ:", "END"]
    assert cli("--workdir", tmp_path / "run", "--config.task.problems=7")[0] == 0
    for name in fields:
        others = {key: value for key, value in fields.items() if key != name}
        status, _, log = cli("--config=d2m4", *tiny.flags(own_llama, tmp_path / "run", **others))
        assert status == 2, log
        assert log.split()[1] == name.replace("__", "."), log
    assert cli(*tiny.flags(own_llama, tmp_path / "plain"))[0] == 0
    assert (
        cli("--mode=report", "--workdir", tmp_path / "plain", "--workdir", tmp_path / "run")[0] == 2
    )


def test_a_file_gives_up_a_problem_as_its_worked_example(stand_in, cli, llama, tmp_path):
    records = [
        {"lines": ["a", f"b{n}"], "after": "?", "answer": f"So <<1+1=2>>two.\n#### {n}"}
        for n in range(3)
    ]
    (path := tmp_path / "own.json").write_text(json.dumps(records))
    fields = {"task__file": path, "prompt__shots": 1, "prompt__system": ""}
    assert cli(*tiny.flags(llama, tmp_path, **fields))[0] == 0
    prompts = ps.open_workdir(tmp_path).prompts()
    first, second = (row["answer"] for row in prompts[::2])
    (example,) = {0, 1, 2} - {first, second}
    assert {row["system"] for row in prompts} == {""}
    solved = f"a\nb{example}\n\n?\n\nSo two.\nAnswer: {example}"
    assert prompts[1]["user"] == f"{solved}\n\nb{first}\na\n\n?"


def test_a_keyword_that_no_template_reads_is_refused(stand_in, cli, llama, own_llama, tmp_path):
    def status(models, keywords, *more):
        flags = tiny.flags(models, tmp_path / "run", prompt__template_kwargs=keywords)
        return cli(*flags, *more)[0]

    tiny.write_tokenizer(own_llama, SWITCH)
    assert status(own_llama, "enable_thinkng=False") == 2
    assert status(own_llama, "enable_thinkng=False", "--dry-run") == 2
    assert not (tmp_path / "run").exists()
    assert status(llama, "enable_thinking=True", "--dry-run") == 2
    assert status([llama, own_llama], "enable_thinking=True", "--dry-run") == 0
    assert status(llama, "enable_thinking=False", "--dry-run") == 0, "it never thinks"
    tiny.write_tokenizer(own_llama, tiny.TEMPLATE + "<think>")
    assert status(own_llama, "enable_thinking=False", "--dry-run") == 2, "it always thinks"


def test_the_flag_none_is_never_sent_as_a_word(cli, llama, tmp_path):
    status, output, log = cli("--dry-run", *tiny.flags(llama, tmp_path, prompt__system="None"))
    assert status == 0, log
    assert "system\nYou are solving" in output
    assert "None" not in output
    for name in ("prompt__suffix", "task__separator", "sampling__stop"):
        assert "is None; use" in cli("--dry-run", *tiny.flags(llama, tmp_path, **{name: "None"}))[2]


def test_a_dry_run_finds_the_longest_prompt_in_tokens(cli, llama, tmp_path):
    records = [{"lines": ["a", text], "answer": 1} for text in (" rules" * 100, "\u2603" * 200)]
    (path := tmp_path / "own.json").write_text(json.dumps(records))
    status, _, log = cli("--dry-run", *tiny.flags(llama, tmp_path, task__file=path))
    assert status == 1, log
    assert "past the context length of 512" in log


def test_a_file_is_answered_greedily_unless_its_workdir_was_sampled(stand_in, cli, llama, tmp_path):
    def temperature(name, *more, **fields):
        assert cli("--config=d2m4", *tiny.flags(llama, tmp_path / name, **fields), *more)[0] == 0
        return ps.open_workdir(tmp_path / name).summary()["sampling"]["temperature"]

    (path := tmp_path / "own.json").write_text('{"lines": ["a", "b"], "answer": 1}')
    assert temperature("file", task__file=path) == 0
    assert temperature("sampled", task__file=path, sampling__temperature=0.7) == 0.7
    assert temperature("sampled", task__file=path) == 0.7
    assert temperature("generated", controls__snr=False) == 0.7
    assert temperature("quick", "--config=quick", controls__snr=False) == 0


def test_a_stop_string_ends_a_response_where_it_first_appears(cli, llama, tmp_path):
    def responses(name, limit, **fields):
        flags = tiny.flags(llama, tmp_path / name, sampling__max_new_tokens=limit, **fields)
        assert cli(*flags, "--config.controls.snr=False")[0] == 0
        return ps.open_workdir(tmp_path / name).responses()

    whole = responses("whole", 6)
    cut_short = responses("stopped", 2, sampling__stop="e")
    stopped = responses("stopped", 6, sampling__stop="e")
    assert cut_short != stopped
    assert [row["text"] for row in stopped] == [row["text"].partition("e")[0] for row in whole]
    assert [row["finished"] for row in stopped] == [
        r["finished"] or "e" in r["text"] for r in whole
    ]


def test_generate_takes_the_same_controls(own_llama):
    tiny.write_tokenizer(own_llama, SWITCH)
    model, (messages,) = ps.load(own_llama), tiny.conversations(1, 1)
    wording = {"system": "Hi.", "suffix": "Go.", "template_kwargs": {"enable_thinking": False}}
    text = (
        f"<s>system\nHi.<end>\nuser\n{messages[1]['content']}\n\nGo.<end>\nassistant\nNO THINKING"
    )
    (whole,) = model.generate([text], max_new_tokens=12)
    assert model.generate([messages], max_new_tokens=12, **wording) == [whole]
    assert (model.pool([messages], **wording) == model.pool([text])).all()
    stop = whole.text[6:9]
    (stopped,) = model.generate([text], max_new_tokens=12, stop=stop)
    assert (stopped.text, stopped.finished) == (whole.text.partition(stop)[0], True)
    with pytest.raises(ps.UsageError, match="messages"):
        model.generate([text], suffix="Go.")


@pytest.mark.lowest
@pytest.mark.parametrize("template", [tiny.TEMPLATE, None])
def test_a_special_tokens_spelling_stays_text(own_llama, template):
    tiny.write_tokenizer(own_llama, template)
    chat, content = Chat(locate(str(own_llama))), "<s>a </s> b <end>"
    messages = [{"role": "user", "content": content}]
    tokens = chat.encode([messages])[0].tolist()
    assert [t for t in tokens if t < 3] == [tiny.BOS, tiny.END_OF_TURN][: 1 + bool(template)]
    text = transformers.AutoTokenizer.from_pretrained(own_llama).decode(tokens[1:])
    assert text == (f"user\n{content}<end>\nassistant\n" if template else content)
    ((start, stop),) = chat.token_spans([messages], [["</s> b"]])[0]
    assert chat.decode(tokens[start:stop]).strip() == "</s> b"
    assert tiny.EOS in chat.encode([content])[0], "a string is used as it is"
