"""Hand-built models with a known bias go through the engine, and the report must find its size."""

import csv
import json

import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file, save_file

from tests.support import published, tiny
from tests.support.reports import all_said

WIDTH, FAINT, BIAS, CLEAR = 96, 200, 400, 600


def write(folder, words, slope=0):
    """One layer that attends to the token of highest salience, and says what that stands for.

    `words` gives each its salience and its meaning. Each position adds `slope` to the salience.
    """
    words = {"<s>": (0, "<s>"), "</s>": (0, "</s>"), ":": (0, ":")} | words
    ids, count = {word: index for index, word in enumerate(words)}, len(words)
    tiny.write(folder, "gpt2", n_embd=WIDTH, n_layer=1, n_head=1, vocab_size=count)
    tensors = {k: np.zeros_like(v) for k, v in load_file(folder / "model.safetensors").items()}
    meant, itself = 3 + np.arange(count), 3 + count + np.arange(count)
    # Two large features give every token the same norm, so that normalising changes nothing.
    tensors["wte.weight"][:, :2], tensors["h.0.ln_1.weight"][:] = (
        (100, -100),
        100 * (2 / WIDTH) ** 0.5,
    )
    for index, (salience, meaning) in enumerate(words.values()):
        tensors["wte.weight"][index, [2, meant[ids[meaning]], itself[index]]] = (
            salience / 1000,
            1,
            1,
        )
    tensors["wpe.weight"][:, 2] = slope / 1000 * np.arange(len(tensors["wpe.weight"]))
    tensors["h.0.attn.c_attn.bias"][0], tensors["h.0.attn.c_attn.weight"][2, WIDTH] = (
        WIDTH**0.5,
        1000,
    )
    tensors["h.0.attn.c_attn.weight"][meant, 2 * WIDTH + meant] = 1
    tensors["h.0.attn.c_proj.weight"][meant, itself], tensors["ln_f.weight"][itself] = 20, 10
    save_file(tensors, folder / "model.safetensors")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids))
    spelt = sorted((word.replace(".", r"\.") for word in list(words)[3:]), key=len, reverse=True)
    kept = tokenizers.Regex(rf":|\b(?:{'|'.join(spelt)})\b")
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split(kept, "removed", invert=True)
    (folder / "tokenizer.json").write_text(tokenizer.to_str())
    return folder


def study(cli, name, file, model, *more):
    """The report's sentences, and a function that reads one of its tables."""
    workdir = file.parent / "run"
    flags = f"--config={name}", f"--config.task.file={file}", f"--config.models={model}"
    status, output, log = cli(*flags, *more, f"--workdir={workdir}", figures=True)
    assert status == 0, log

    def column(table, name):
        rows = csv.DictReader((workdir / "tables" / f"{table}.csv").read_text().splitlines())
        return [float(row[name]) for row in rows]

    return " ".join(output.split()), column


CASES = pytest.mark.parametrize("biased", [True, tiny.slow(False)])


@CASES
def test_a_bias_for_the_letter_a(biased, cli, tmp_path):
    """It wins over the faint evidence that half the questions have."""
    words = {}
    for letter in "ABCD":
        words |= {
            letter: (0, letter),
            f"{letter}. wrong": (BIAS * (biased and letter == "A"), letter),
        }
        words |= {f"{letter}. faint": (FAINT, letter), f"{letter}. clear": (CLEAR, letter)}
    questions = []
    for n in range(40):
        options = [f"wrong {place}" for place in range(4)]
        options[n % 4] = "faint" if n < 20 else "clear"
        questions.append(("art", f"question {n}", options, n % 4))
    file = published.mmlu_parquet(tmp_path / "test.parquet", questions)
    text, column = study(cli, "mmlu", file, write(tmp_path / "model", words))
    assert column("picks", "picked") == ([0.625, *[0.125] * 3] if biased else [0.25] * 4)
    assert column("picks", "recall") == [1, *[0.5 if biased else 1] * 3]
    assert column("options", "answer_changes") == [0.5 * biased]
    assert column("options", "original_order") == [0.625 if biased else 1]
    assert ("The letter A is favoured: it gets 62% of the picks" in text) == biased
    assert ("None of the letters is shown to be favoured" in all_said(tmp_path / "run")) != biased


@CASES
def test_a_bias_for_the_last_example(biased, cli, tmp_path):
    words = {}
    for label in ("pos", "neg"):
        words |= {label: (BIAS * biased, label), f"faintly {label}": (FAINT, label)}
        words |= {f"clearly {label}": (CLEAR, label)}
    records = [
        {"text": f"{'faintly' if n < 20 else 'clearly'} {label} {n}", "label": label}
        for n, label in enumerate(["pos", "neg"] * 20)
    ]
    file = published.json_lines(tmp_path / "films.jsonl", records)
    examples = f"--config.task.shots_file={published.labelled(tmp_path / 'examples.jsonl')}"
    text, column = study(cli, "fewshot", file, write(tmp_path / "model", words, slope=4), examples)
    assert column("order_effects", "pull_of_last_example") == [0.25 * biased]
    assert column("accuracy_by_ordering", "its_share") == [0.75 if biased else 0.5] * 24
    assert column("accuracy_by_ordering", "accuracy") == [0.75 if biased else 1] * 24
    assert ("The last example is favoured: its label is picked 25 points" in text) == biased
    assert not (tmp_path / "run" / "tables" / "accuracy_by_position.csv").exists()


def test_a_copier_of_the_last_label_is_found_in_a_file_that_is_sorted(cli, tmp_path):
    records = [{"text": f"film {n}", "label": "pos" if n < 20 else "neg"} for n in range(40)]
    file = published.json_lines(tmp_path / "films.jsonl", records)
    words = {label: (BIAS, label) for label in ("pos", "neg")}
    text, column = study(cli, "fewshot", file, write(tmp_path / "model", words, slope=4))
    assert column("order_effects", "pull_of_last_example") == [0.5]
    assert "The last example is favoured" in text


@CASES
def test_a_bias_for_the_first_document(biased, cli, tmp_path):
    words = {"paris": (2000, "</s>"), "rome": (2000, "</s>"), "elsewhere": (FAINT * biased, "rome")}
    words |= {"faint": (FAINT, "paris"), "clear": (CLEAR, "paris")}
    gold = ["faint", "clear"] * 20
    file = published.documents(
        tmp_path / "nq.jsonl.gz", 40, gold.__getitem__, "elsewhere", ["Paris"]
    )
    text, column = study(cli, "nq", file, write(tmp_path / "model", words, slope=-4))
    assert column("accuracy_by_position", "accuracy") == [1, *[0.5 if biased else 1] * 4]
    assert column("order_effects", "ends_less_middle") == [0.25 * biased]
    assert (column("order_effects", "ends_less_middle_low")[0] > 0) == biased
    said = "at an end and in between, the accuracy is 75% against 50%. The former is clearly higher"
    assert (said in text) == biased
    assert ("Position 1 among the documents is favoured" in text) == biased
    assert json.loads(next(tmp_path.glob("run/*/*/summary.json")).read_text())["cut_off"] == 0
