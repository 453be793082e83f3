"""The report's first sentence, for results that are planted."""

import re
import zlib

import numpy as np
import pytest
import tiny
from made_up import write_workdir
from stand_in import StandIn

from permsnr_jax.analysis import behaviour
from permsnr_jax.backend import Outcome
from permsnr_jax.models.chat import Chat
from permsnr_jax.models.sources import locate

ORDER = "The order of the rules changes the"


@pytest.mark.parametrize("temperature", [0, 0.7])
@pytest.mark.parametrize(
    ("answers", "states", "expected"),
    [
        ("same", 0, "No effect of the order of the rules is found on the answers or the hidden"),
        ("by order", 0, f"{ORDER} answers, but no trace of it is found in the hidden states."),
        ("same", 1, f"{ORDER} hidden states, but no effect on the answers is found."),
        ("by order", 1, f"{ORDER} answers and the hidden states."),
        ("cut off", 1, "Most responses (100%) were cut off, so this study cannot say whether"),
        ("mute", 0, "Most responses (100%) gave no answer that could be read"),
    ],
)
def test_the_report_opens_with_what_was_planted(
    answers, states, expected, temperature, stand_in, cli, llama, tmp_path, monkeypatch
):
    chat, rng = Chat(locate(str(llama))), np.random.default_rng(0)

    def run(self, requests, generation):
        for index, request in enumerate(requests):
            text, ordering = chat.decode(request.tokens.tolist()), generation.identities[index, 2]
            rules = re.findall(r"^([FG])\((\S+)\) = (\S+)", text, re.M)
            value = re.search(r"Given x = (\S+),", text)[1]
            for function in "FG":
                value = next(y for name, x, y in rules if (name, x) == (function, value))
            if answers == "by order":  # it copies the first rule of G
                value = next(y for name, _, y in rules if name == "G")
            elif temperature and rng.random() < 0.3:
                value = 999
            centre = np.random.default_rng(zlib.crc32(bytes([ordering]))).normal(size=(1, 3, 30))
            pooled = np.float32(states * centre + rng.normal(size=centre.shape))
            tokens = chat.reply_tokens("Hm" if answers == "mute" else f"Answer: {value}").tolist()
            if answers == "cut off":
                tokens = tokens[:1] * (generation.sampling.max_new_tokens + 1)
            yield Outcome(index, pooled, [], tokens[:-1], answers != "cut off")

    monkeypatch.setattr(StandIn, "run", run)
    fields = {"task__problems": 20, "task__orderings": 8, "sampling__max_new_tokens": 20}
    fields |= {"sampling__temperature": temperature, "chunk_prompts": 999}
    status, output, log = cli(*tiny.flags(llama, tmp_path, **fields))
    text = " ".join(output.split())
    assert status == 0, log
    assert text.startswith(expected)
    assert ("Position 1 among the final rules is favoured" in text) == (answers == "by order")


@pytest.mark.parametrize(("p", "claimed"), [(0.005, False), (0.001, True)])
def test_one_lucky_result_among_many_is_no_finding(p, claimed, cli, tmp_path, monkeypatch):
    write_workdir(tmp_path, [f"a/m-{size}B" for size in range(1, 13)], problems=3, orderings=3)
    found = iter([p, *[0.5] * 99])
    monkeypatch.setattr(behaviour, "spread", lambda *_: behaviour.Spread(0.1, 0.1, next(found)))
    output = cli("--mode=report", "--workdir", tmp_path)[1]
    assert output.startswith(f"{ORDER} answers of 1 of the 12 models") == claimed
