"""A choice is scored as the very tokens that would follow its prompt."""

import itertools

import numpy as np
import pytest
import tokenizers

import permsnr_jax as ps
from permsnr_jax.models.chat import Chat
from permsnr_jax.models.choices import choice_tokens
from permsnr_jax.models.sources import locate
from permsnr_jax.tasks.problem import Problem, Setting
from tests.support import tiny

TURNS = (
    "{%% for m in messages %%}"
    "{%% if m.role == 'assistant' %%}%s{%% else %%}%s{%% endif %%}"
    "{%% endfor %%}"
)
SPACED = TURNS % (" {{ m.content }} </s>", "[INST] {{ m.content }} [/INST]")
THINKING = TURNS % ("<think></think>{{ m.content }}<end>", "{{ m.content }}\nbot\n")


def setting_of(choices, after="Label:", score="loglik"):
    problem = Problem("", "", ("a", "b"), after, choices[0], tuple(choices))
    return Setting("", (problem,), ((0, 1),), score=score)


def scored(chat, *arguments):
    (tokens,) = choice_tokens(chat, setting_of(*arguments))
    return [chat.decode(choice.tolist()) for choice in tokens]


@pytest.mark.parametrize(
    ("template", "arguments", "expected"),
    [
        (tiny.TEMPLATE, ["AB"], ["A", "B"]),
        (SPACED, ["AB"], [" A", " B"]),
        (THINKING, ["AB"], ["<think></think>A", "<think></think>B"]),
        (tiny.TEMPLATE + "<think>", ["AB"], ["\n</think>\n\nA", "\n</think>\n\nB"]),
        (SPACED, ["AB", "So?", "auto"], [" Answer: A</s>", " Answer: B</s>"]),
        (None, ["AB"], [" A", " B"]),
        (None, ["AB", "Label:\n"], ["A", "B"]),
        (None, ["AB", "Output ("], ["A", "B"]),
        (None, [("safe", "safe for adults")], [" safe\n", " safe for adults\n"]),
        (tiny.TEMPLATE, [("Z", "ZZ", "Y")], ["Z<end>", "ZZ<end>", "Y<end>"]),
    ],
)
def test_a_choice_goes_on_from_its_prompt(template, arguments, expected, own_llama):
    tiny.write_tokenizer(own_llama, template)
    assert scored(Chat(locate(str(own_llama))), *arguments) == expected


def test_no_end_token_stands_between_a_prompt_and_its_choices(own_llama):
    tiny.write_tokenizer(own_llama, None)
    prompts = [[{"role": "user", "content": text}] for text in ("Label:", "</s> Label:")]
    expected = [tokens.tolist() for tokens in Chat(locate(str(own_llama))).encode([*prompts, "a"])]
    tokenizer = tokenizers.Tokenizer.from_file(str(own_llama / "tokenizer.json"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", tiny.BOS), ("</s>", tiny.EOS)]
    )
    tokenizer.save(str(own_llama / "tokenizer.json"))
    chat = Chat(locate(str(own_llama)))
    assert [tokens.tolist() for tokens in chat.encode([*prompts, "a"])] == expected
    assert {tokens[0] for tokens in expected} == {tiny.BOS}


def test_choices_that_a_tokenizer_cannot_tell_apart_are_refused(own_llama):
    tokenizer = tokenizers.Tokenizer.from_file(str(own_llama / "tokenizer.json"))
    tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    tokenizer.save(str(own_llama / "tokenizer.json"))
    with pytest.raises(ps.ModelError, match="cannot tell the choices apart"):
        scored(Chat(locate(str(own_llama))), ("Aa", "aa"))


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("chat", [True, False])
def test_the_scores_are_those_of_the_whole_text_in_transformers(chat, tmp_path):
    import torch
    import transformers

    from tests.support import published

    name, labels = "HuggingFaceTB/SmolLM2-135M-Instruct", (1, 2, 12)
    records = [{"text": f"{n} eggs", "label": n} for n in labels]
    config = ps.load_config("fewshot")
    config.models, config.prompt.chat, config.prompt.shots = (name,), chat, 2
    config.task.file = str(published.json_lines(tmp_path / "a.jsonl", records))
    results = ps.run(config, tmp_path / "run")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    rows = zip(results.prompts(), results.measurements(), strict=True)
    for (prompt, row), label in itertools.product(rows, labels):
        start, whole = prompt["user"], f"{prompt['user']} {label}\n"
        if chat:
            turns = [
                {"role": "user", "content": start},
                {"role": "assistant", "content": str(label)},
            ]
            start = tokenizer.apply_chat_template(
                turns[:1], tokenize=False, add_generation_prompt=True
            )
            whole = tokenizer.apply_chat_template(turns, tokenize=False).rstrip()
        first, ids = len(tokenizer.encode(start)), torch.tensor(tokenizer.encode(whole))
        with torch.no_grad():
            logs = model(ids[None]).logits[0, first - 1 : -1].log_softmax(-1)
        expected = logs.gather(1, ids[first:, None]).sum().item()
        np.testing.assert_allclose(row["choice_scores"][labels.index(label)], expected, atol=1e-3)
