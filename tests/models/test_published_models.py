"""The right tokens and weights, for checkpoints that transformers itself can get wrong."""

import math

import numpy as np
import pytest
import tokenizers

import permsnr_jax as ps
from permsnr_jax.config.fields import Config, ControlOptions, TaskOptions
from permsnr_jax.models.chat import Chat
from permsnr_jax.models.families import read_architecture, read_outline
from permsnr_jax.models.sources import locate
from permsnr_jax.study.prompts import tokenise
from permsnr_jax.study.study import Study
from tests.support import tiny

TEXTS = ["F(12345) = -678,\n\n  so I'LL say   x=1000.", "Cafe\u0301 \u4e09 \U0001f600\r\n\tend "]


def assert_ids_are_the_files(name):
    checkpoint = locate(name, backend="auto")
    chat = Chat(checkpoint)
    from_file = tokenizers.Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json"))
    conversations = tiny.conversations(3, 3, (3, 4))
    conversations += [[{"role": "user", "content": text}] for text in TEXTS]
    expected = [
        from_file.encode(chat.render(c), add_special_tokens=False).ids for c in conversations
    ]
    assert [tokens.tolist() for tokens in chat.encode(conversations)] == expected
    assert [t.tolist() for t in chat.encode(TEXTS)] == [
        from_file.encode(text).ids for text in TEXTS
    ]
    assert chat.decode(expected[-1]) == from_file.decode(expected[-1], skip_special_tokens=False)


@pytest.mark.lowest
@pytest.mark.parametrize("declared", ["GPT2Tokenizer", "LlamaTokenizerFast", "Qwen2Tokenizer"])
def test_a_tokenizers_class_does_not_override_its_file(declared, own_llama):
    from_file = tokenizers.Tokenizer.from_file(str(own_llama / "tokenizer.json"))
    digits = tokenizers.pre_tokenizers.Digits(individual_digits=True)
    from_file.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([digits, from_file.pre_tokenizer])
    from_file.save(str(own_llama / "tokenizer.json"))
    tiny.edit_json(own_llama / "tokenizer_config.json", tokenizer_class=declared)
    assert_ids_are_the_files(str(own_llama))


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.lowest
@pytest.mark.parametrize("name", ["allenai/OLMo-2-0425-1B-Instruct", "HuggingFaceTB/SmolLM3-3B"])
def test_a_real_model_gets_its_files_ids(name):
    assert_ids_are_the_files(name)


YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 8192}
BASE = {"rope_theta": 5e5}
PLAIN = BASE | {"rope_type": "default"}


@pytest.mark.lowest
@pytest.mark.parametrize(
    "keys",
    [
        BASE | {"rope_scaling": YARN},
        {"rope_parameters": BASE | YARN},
        {"rope_parameters": {"full_attention": BASE | YARN, "sliding_attention": PLAIN}},
    ],
)
def test_olmo_3_has_yarn_in_its_full_layers_only(keys):
    """Against the definition in Peng et al. 2023, for heads of width 128."""
    *sliding, full = read_architecture(
        {"model_type": "olmo3", "num_hidden_layers": 4} | keys
    ).rotaries
    usual, pairs = 5e5 ** -(np.arange(64) / 64), np.arange(64)
    low, high = (64 * math.log(8192 / (2 * math.pi * turns), 5e5) for turns in (32, 1))
    slowed = np.clip((pairs - math.floor(low)) / (math.ceil(high) - math.floor(low)), 0, 1)
    np.testing.assert_allclose(full.frequencies(128), usual * (1 - slowed + slowed / 8), 1e-6)
    assert full.gain == pytest.approx(1 + 0.1 * math.log(8))
    for rotary in sliding:
        np.testing.assert_allclose([*rotary.frequencies(128), rotary.gain], [*usual, 1], 1e-6)


def with_template(folder, template):
    tiny.write_tokenizer(folder, template)
    return Chat(locate(str(folder)))


def test_a_template_that_wants_parts_gets_them(own_llama, llama):
    parts = "{% for part in m.content %}{{ part.text }}{% endfor %}"
    chat = with_template(own_llama, tiny.TEMPLATE.replace("{{ m.content }}", parts))
    for messages in tiny.conversations(1, 2):
        assert chat.render(messages) == Chat(locate(str(llama))).render(messages)
    assert chat.end_of_turn == tiny.END_OF_TURN


def test_a_template_that_loses_an_item_is_refused(own_llama):
    chat = with_template(own_llama, tiny.TEMPLATE.replace("m.content", "m.content[:30]"))
    with pytest.raises(ps.ModelError, match="drops or rewrites"):
        chat.encode(tiny.conversations(1, 1))


def test_choices_are_scored_after_the_thinking_that_a_template_opens(own_llama):
    chat = with_template(own_llama, tiny.TEMPLATE.replace("assistant\n", "assistant\n<think>\n"))
    task = TaskOptions(((2, 1),), 1, 1)
    study = Study.of(Config(task=task, controls=ControlOptions(forced_choice=True)))
    (setting,) = study.settings
    (request,) = tokenise(study, locate(str(own_llama)), chat, setting).requests
    scored = chat.decode([*request.tokens, *request.continuations[0]])
    assert scored.endswith(f"<think>\n\n</think>\n\nAnswer: {setting.problems[0].choices[0]}<end>")


def test_an_upgrade_is_advised_only_for_an_architecture_that_transformers_lacks():
    for kind, advised in {"clip": False, "not_invented_yet": True}.items():
        with pytest.raises(ps.ModelError) as raised:
            read_outline({"model_type": kind})
        assert ("upgrade transformers" in str(raised.value)) == advised
