"""Folders that the real Trainer and the real peft write, against transformers and peft."""

import csv
import io
import json
import re
import runpy
import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file, save_file

pytest.importorskip("torch")  # which the imports below need

import permsnr_jax as ps
from permsnr_jax.engine.runner import Runner
from permsnr_jax.models import catalog
from permsnr_jax.models.chat import Chat
from permsnr_jax.models.sources import distinct_models, locate
from permsnr_jax.tasks.composition import make_problem
from permsnr_jax.transformers_backend import loading
from tests.support import on_torch, servers, tiny
from tests.support.on_torch import torch
from tests.support.paths import ROOT
from tests.support.reports import all_said

peft = pytest.importorskip("peft")

PROMPTS = np.random.default_rng(0).integers(3, 380, (2, 20)).tolist()


def train(model, folder, steps, seed=0):
    rows = [{"input_ids": p, "labels": p} for p in PROMPTS]
    options = {"learning_rate": 0.02, "use_cpu": True, "disable_tqdm": True, "seed": seed}
    arguments = transformers.TrainingArguments(folder, max_steps=steps, save_steps=4, **options)
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    trainer.train()
    return trainer


def assert_matches(name, expected, **options):
    model, expected = ps.load(name, backend="jax", **options), expected.eval()
    assert tiny.relative_error(model.pool(PROMPTS), on_torch.pooled(expected, PROMPTS)) < 1e-4
    (reply,) = model.generate(PROMPTS[:1], max_new_tokens=6, temperature=0.0)
    logits = on_torch.logits(expected, PROMPTS[0], reply.tokens)
    assert reply.tokens == logits.argmax(-1).tolist()


def test_a_trainers_runs_give_a_trajectory(cli, llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train(on_torch.load(llama), "runs/a", 12).save_model()
    tiny.write_tokenizer(tmp_path / "runs/a")
    train(on_torch.load(llama), "runs/b", 8, seed=1)
    flags = tiny.flags(
        ["runs/a", "runs/b/checkpoint-*"], "study", tokenizer=llama, task__problems=2
    )
    status, output, log = cli(*flags, figures=True)
    assert status == 0, log

    results = ps.open_workdir("study")
    steps = [
        f"runs/{run}/checkpoint-{n}" for run, ns in (("a", (4, 8, 12)), ("b", (4, 8))) for n in ns
    ]
    assert results.models == [*steps[:3], "runs/a", *steps[3:]]
    assert [row["tokenizer"] for row in results.table()] == ["runs/a"] * 4 + [str(llama)] * 2
    prompts = Chat(locate(str(llama))).encode(tiny.conversations(2, 4))
    for name in results.models:
        found = results.pooled(name).reshape(8, 4, 48)
        assert tiny.relative_error(found, on_torch.pooled(on_torch.load(name), prompts)) < 1e-4

    def table(name):
        return list(csv.DictReader(io.StringIO((tmp_path / "study" / name).read_text("utf-8-sig"))))

    assert [row["step"] for row in table("results.csv")] == ["4", "8", "12", "", "4", "8"]
    assert "needs at least 3 models, has 2" in all_said(tmp_path / "study")
    assert [row["run"] for row in table("tables/trajectory.csv")] == ["runs/a"] * 3 + ["runs/b"] * 2
    assert "Of each training run, only the last checkpoint counts" in output
    assert "has the same weights as" not in output, "a run's final save is its last checkpoint"
    for figure in ("trajectory", "snr_by_layer_and_step"):
        assert (tmp_path / "study" / "figures" / f"d2m1_{figure}.pdf").exists()
    with pytest.raises(ps.ModelError, match=r"such as runs/b/checkpoint-8"):
        ps.load("runs/b")


def test_checkpoints_of_one_shape_compile_once(cli, tmp_path, monkeypatch, caplog):
    for step in (1, 2, 3):
        tiny.write(tmp_path / f"checkpoint-{step}", "llama", step, intermediate_size=33)
    loads, place = [], Runner.place
    monkeypatch.setattr(Runner, "place", lambda *a: loads.append(len(caplog.messages)) or place(*a))
    with jax.log_compiles():
        assert cli(*tiny.flags(tmp_path, tmp_path / "study"))[0] == 0
    ours = re.compile(r"Compiling \S*(prefill|decode|programs)_")  # a summary's are not the model's
    compiled = [index for index, text in enumerate(caplog.messages) if ours.match(text)]
    assert len(loads) == 3
    assert loads[0] <= min(compiled) < max(compiled) < loads[1]


def test_revisions_on_the_hub_are_steps_of_one_run(stand_in, cli, hub, tmp_path):
    hub.models["open"] = servers.files_of(tiny.write(tmp_path / "main", "llama"))
    for step, commit in ((2000, "c" * 40), (512, "d" * 40)):
        hub.revisions |= {f"step{step}": commit, commit: commit}
        hub.models[f"open@{commit}"] = servers.files_of(
            tiny.write(tmp_path / commit, "llama", step)
        )
    models = ["org/open@step2000", "org/open@step512", "org/open"]
    status, output, _ = cli(*tiny.flags(models, tmp_path / "run"))
    rows = ps.open_workdir(tmp_path / "run").table()
    assert status == 0, output
    assert "needs at least 3 models, has 1)" in all_said(tmp_path / "run")
    assert [(row["step"], row["revision"][0]) for row in rows] == [
        (2000, "c"),
        (512, "d"),
        (None, "a"),
    ]
    expected = ps.load(tmp_path / ("d" * 40)).pool(PROMPTS)
    np.testing.assert_array_equal(ps.load("org/open@step512").pool(PROMPTS), expected)
    (tmp_path / "main" / "tokenizer.json").unlink()
    assert locate(str(tmp_path / "main"), tokenizer="org/open").tokenizer.name == "org/open"


@pytest.mark.parametrize(
    ("name", "run", "step"),
    [
        ("./a/checkpoint-20/", "a", 20),
        (
            "allenai/OLMo-2-0425-1B@stage1-step140000-tokens294B",
            "allenai/OLMo-2-0425-1B@stage1",
            140000,
        ),
        ("out/model_step_30", "out/model", 30),
        (
            "org/TinyLlama-intermediate-step-1431k-3T",
            "org/TinyLlama-intermediate-step-1431k-3T",
            None,
        ),
        ("step5/final", "step5/final", None),
    ],
)
def test_a_name_gives_the_run_and_the_step(name, run, step):
    assert catalog.run_and_step(name) == (run, step)


def test_labels_are_distinct():
    names = ["x/a/checkpoint-2", "y/a/checkpoint-2", "x/b/checkpoint-2", "org/m@step1", "org/m"]
    assert catalog.labels(names) == [*names[:2], "b/checkpoint-2", "m@step1", "m"]


def test_the_trainers_state_has_the_last_word_on_the_step(tmp_path):
    for name, step in (("a", 10), ("b", 9)):
        (tmp_path / f"checkpoint-1{name}").mkdir()
        tiny.edit_json(tmp_path / f"checkpoint-1{name}" / "trainer_state.json", global_step=step)
    assert [name[-1] for name in distinct_models((f"{tmp_path}/check*",))] == ["b", "a"]


ADAPTERS = {
    "all": ("llama", {"target_modules": "all-linear", "use_rslora": True}),
    "patterns": (
        "llama",
        {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"1\.self_attn\.v_proj": 40}},
    ),
    "tied embedding": ("llama", {"target_modules": ["embed_tokens", "q_proj"]}),
    "tied head": ("llama", {"target_modules": ["lm_head"]}),
    "whole modules": ("llama", {"modules_to_save": ["embed_tokens", "norm"]}),
    "transposed and fused": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "bias": "all"}),
}


@pytest.mark.sampled(2)
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_is_merged_as_peft_applies_it(kind, tmp_path, monkeypatch):
    monkeypatch.setattr("permsnr_jax.models.weights.ELEMENTS_PER_READ", 1000)
    family, options = ADAPTERS[kind]
    base = tiny.write(tmp_path / "models" / "base", family)
    torch.manual_seed(0)
    adapted = peft.get_peft_model(on_torch.load(base), peft.LoraConfig(r=4, **options))
    with torch.no_grad():
        for parameter in (weight for weight in adapted.parameters() if weight.requires_grad):
            parameter += 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained(tmp_path / "adapter")
    assert_matches(tmp_path / "adapter", adapted)
    checkpoint = locate(str(tmp_path / "adapter"))
    assert checkpoint.tokenizer.name == str(base)
    merged = loading.load(
        checkpoint.config, [base / "model.safetensors"], "float32", checkpoint.lora
    )
    found, expected = (
        on_torch.logits(version, PROMPTS[0], PROMPTS[1]) for version in (merged, adapted)
    )
    np.testing.assert_allclose(found, expected, atol=2e-4)


def test_a_trained_adapter_counts_beside_full_weights_and_in_a_conversion(cli, own_llama, tmp_path):
    adapted = peft.get_peft_model(on_torch.load(own_llama), peft.LoraConfig(task_type="CAUSAL_LM"))
    train(adapted, tmp_path / "run", 4)
    saved, plain = tmp_path / "run" / "checkpoint-4", locate(str(own_llama)).fingerprint
    _, output, _ = cli("--mode=convert", f"--config.models={saved}", f"--workdir={tmp_path}")
    assert locate(output.strip()).step == 4
    for file in saved.glob("adapter_*"):
        shutil.copy(file, own_llama)
    tiny.edit_json(own_llama / "adapter_config.json", base_model_name_or_path="/moved/since")
    for name in (output.strip(), own_llama):
        assert_matches(name, adapted)
    assert locate(str(own_llama)).fingerprint != plain


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (peft.LoraConfig(use_dora=True), "use_dora"),
        (peft.LoraConfig(init_lora_weights="pissa"), "pissa"),
        (peft.LoraConfig(trainable_token_indices=[1]), "trainable_token_indices"),
        (peft.IA3Config(), "IA3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_kinds_of_adapter_are_refused_by_name(own_llama, tmp_path, config, message):
    peft.get_peft_model(on_torch.load(own_llama), config).save_pretrained(tmp_path / "adapter")
    with pytest.raises(ps.ModelError, match=f"{message}.*merge_and_unload"):
        ps.load(tmp_path / "adapter")


def test_an_adapter_of_another_base_is_refused(llama, tmp_path):
    peft.get_peft_model(on_torch.load(llama), peft.LoraConfig()).save_pretrained(tmp_path / "a")
    other = tiny.write(tmp_path / "other", "llama", num_hidden_layers=2)
    for base, message in (
        (other, "no such tensor"),
        (tmp_path / "gone", "its base.*no such folder"),
    ):
        tiny.edit_json(tmp_path / "a" / "adapter_config.json", base_model_name_or_path=str(base))
        with pytest.raises(ps.ModelError, match=message):
            ps.load(tmp_path / "a")


@pytest.mark.parametrize("prefix", ["", "_orig_mod.", "module.", "module._orig_mod."])
def test_wrappers_prefixes_and_a_lone_head_load(llama, own_llama, prefix):
    tensors = load_file(own_llama / "model.safetensors")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file({prefix + k: v for k, v in tensors.items()}, own_llama / "model.safetensors")
    assert_matches(own_llama, on_torch.load(llama))


def test_leftovers_of_several_saves_say_what_is_wrong(llama, own_llama):
    on_torch.load(llama).save_pretrained(own_llama, max_shard_size="90KB")
    shutil.copy(llama / "model.safetensors", own_llama)
    with pytest.raises(ps.ModelError, match=r"both model\.safetensors and shards"):
        ps.load(own_llama)
    for name in ("model.safetensors", "model.safetensors.index.json"):
        (own_llama / name).unlink()
    (own_llama / "training_args.bin").touch()
    with pytest.raises(ps.ModelError, match="shards but no"):
        ps.load(own_llama)
    for shard in own_llama.glob("*.safetensors"):
        shard.unlink()
    with pytest.raises(ps.ModelError, match="it has neither"):
        ps.load(own_llama)


@pytest.mark.parametrize(
    "config", [None, {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}]
)
def test_a_sentencepiece_model_alone_is_a_tokenizer(own_llama, config):
    import sentencepiece

    texts = [message["content"] for messages in tiny.conversations(8, 1) for message in messages]
    for file in own_llama.glob("tokenizer*"):
        file.unlink()
    with open(own_llama / "tokenizer.model", "wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts),
            model_writer=file,
            model_type="bpe",
            vocab_size=400,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
    if config:
        (own_llama / "tokenizer_config.json").write_text(json.dumps(config))
    expected = sentencepiece.SentencePieceProcessor(str(own_llama / "tokenizer.model"))
    found = Chat(locate(str(own_llama))).encode(texts[1:2])[0].tolist()
    assert found == expected.encode(texts[1], add_bos=bool(config))


def test_the_positive_control_trains_on_what_a_study_asks():
    example = runpy.run_path(str(ROOT / "examples" / "positive_control.py"))
    tokenizer, row = example["make_tokenizer"](), next(iter(example["Problems"]("reference", 0)))
    words = tokenizer.convert_ids_to_tokens(row["input_ids"].tolist())
    problem = make_problem(2, 4, "")
    lines = tuple("{}({}) = {}".format(*words[at : at + 3]) for at in range(1, 31, 3))
    after = re.sub(r"-?\d+", words[2], problem.after)
    messages = replace(problem, lines=lines, after=after).messages(tuple(range(10)))
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert prompt == row["input_ids"][:33].tolist()
    assert set(row["labels"][:33]) == {-100}
    assert tokenizer.decode(row["labels"][33:36]).split() == [words[3], words[6], "</s>"]
    assert ps.extract_answer(tokenizer.decode(tokenizer.convert_tokens_to_ids(["8", "100"]))) == 100
