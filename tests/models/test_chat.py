import datetime

import numpy as np
import pytest

import permsnr_jax as ps
from permsnr_jax.models.chat import Chat
from permsnr_jax.models.sources import locate
from tests.support import tiny

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is z?"}]


def chat(folder, template=tiny.TEMPLATE):
    tiny.write_tokenizer(folder, template)
    return Chat(locate(str(folder)))


def test_bos_is_never_doubled(own_llama):
    with_template = chat(own_llama)
    encoded = with_template.encode([MESSAGES, with_template.render(MESSAGES), "plain text"])
    without = chat(own_llama, None)
    assert without.render(MESSAGES) == "Be brief.\nWhat is z?"
    for tokens in (*encoded, *without.encode([MESSAGES])):
        assert np.flatnonzero(tokens == tiny.BOS).tolist() == [0]


@pytest.mark.parametrize("date", ["date_string", "strftime_now('%d %b %Y')"])
def test_a_templates_date_is_pinned(own_llama, date):
    text = chat(own_llama, "{{ " + date + " }}" + tiny.TEMPLATE).render(MESSAGES)
    assert text.startswith("26 Jul 2024")
    assert str(datetime.date.today().year) not in text


@pytest.mark.parametrize(
    "template",
    [
        "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
        + tiny.TEMPLATE,
        tiny.TEMPLATE.replace("in messages", "in messages if m.role != 'system'"),
    ],
    ids=["raises", "drops it"],
)
def test_a_template_without_a_system_role_still_gets_the_system_text(own_llama, template):
    assert "user\nBe brief.\nWhat is z?<end>" in chat(own_llama, template).render(MESSAGES)


def test_a_template_that_adds_words_is_rendered_as_shipped(own_llama):
    template = tiny.TEMPLATE.replace("<end>", "{% if m.role == 'user' %} Box it.{% endif %}<end>")
    assert "What is z? Box it.<end>" in chat(own_llama, template).render(MESSAGES)


def test_stop_tokens_are_the_union_of_three_sources(own_llama):
    tiny.edit_json(own_llama / "generation_config.json", eos_token_id=[40, 41])
    assert chat(own_llama).stop_tokens == (tiny.EOS, tiny.END_OF_TURN, 40, 41)
    assert chat(own_llama, tiny.TEMPLATE.replace("<end>", " over")).stop_tokens == (
        tiny.EOS,
        40,
        41,
    )


def test_a_tokenizers_own_limit_truncates_nothing(own_llama):
    whole = chat(own_llama).encode([MESSAGES])[0]
    tiny.edit_json(own_llama / "tokenizer_config.json", model_max_length=4)
    tiny.edit_json(
        own_llama / "tokenizer.json",
        truncation={"max_length": 4, "stride": 0, "strategy": "LongestFirst", "direction": "Right"},
    )
    assert Chat(locate(str(own_llama))).encode([MESSAGES])[0].tolist() == whole.tolist()


def test_ids_beyond_the_tokenizer_decode_to_nothing(own_llama):
    assert chat(own_llama).decode([tiny.VOCABULARY - 1]) == ""


@pytest.mark.parametrize("prompts", ["text", MESSAGES, [[]], [[1.5]], [[tiny.VOCABULARY]], [[-1]]])
def test_bad_prompts_are_refused(llama, prompts):
    with pytest.raises((ps.UsageError, ps.ModelError), match="prompt"):
        ps.load(llama).pool(prompts)
