"""The transformers back end, against transformers called directly, and against the JAX one."""

import json
from importlib import util

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from scipy import stats

pytest.importorskip("torch")  # which the imports below need

import permsnr_jax as ps
from permsnr_jax.backend import Generation, Request
from permsnr_jax.config.fields import Sampling
from permsnr_jax.models.chat import Chat
from permsnr_jax.models.sources import locate
from permsnr_jax.transformers_backend.worker import Draw, Worker
from tests.support import on_torch, tiny
from tests.support.on_torch import torch

MOE = tiny.CONFIGS["qwen3"] | {"model_type": "qwen3_moe", "moe_intermediate_size": 16}
MOE |= {"num_experts": 4, "num_experts_per_tok": 2, "mlp_only_layers": [0]}
HYBRID = tiny.CONFIGS["qwen2"] | {"model_type": "lfm2", "full_attn_idxs": [1], "pad_token_id": None}
STOPS = (tiny.EOS, tiny.END_OF_TURN)


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return on_torch.write(tmp_path_factory.mktemp("moe"), MOE, max_shard_size="90KB")


def load_into(worker, folder):
    checkpoint = locate(str(folder))
    files = [folder / name for name in checkpoint.weight_files]
    return worker.load(checkpoint.config, files, "float32", None)


def loaded(folder):
    """Without a process of its own, which takes seconds to start."""
    load_into(worker := Worker(), folder)
    return worker


@pytest.mark.slow
def test_a_mixture_of_experts_runs_a_whole_study(cli, moe, llama, tmp_path):
    fields = {"sampling__temperature": 0, "task__problems": 3}
    fields |= {"controls__forced_choice": True, "controls__poolings": "last_token"}
    status, output, log = cli(*tiny.flags([llama, moe], tmp_path, **fields), figures=True)
    assert status == 0, log
    assert log.count("runs through transformers") == 1, log
    assert "backend" in output
    results, expected, chat = (
        ps.open_workdir(tmp_path),
        on_torch.load(moe),
        Chat(locate(str(moe), backend="auto")),
    )
    prompts = chat.encode(tiny.conversations(3, 4))
    states = [on_torch.states(expected, prompt) for prompt in prompts]
    for pooling, pick in {"mean": lambda s: s.mean(1), "last_token": lambda s: s[:, -1]}.items():
        found = results.pooled(str(moe), pooling=pooling).reshape(12, 4, 48)
        assert tiny.relative_error(found, np.array(list(map(pick, states)))) < 1e-5
    texts = [chat.decode(on_torch.greedy(expected, prompt, 6, STOPS)) for prompt in prompts]
    assert [row["text"] for row in results.responses(str(moe))] == texts
    assert [row["backend"] for row in results.table()] == ["jax", "transformers"]
    assert results.summary(str(moe))["parameters"] == expected.num_parameters()
    assert "<td>transformers</td>" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_the_back_ends_agree_and_are_never_mixed(cli, llama, tmp_path):
    fields = {"sampling__temperature": 0, "sampling__repetition_penalty": 1.5}
    fields |= {"controls__forced_choice": True, "task__problems": 3}
    for backend in ("jax", "transformers"):
        assert cli(*tiny.flags(llama, tmp_path / backend, backend=backend, **fields))[0] == 0
    tiny.assert_same_results(tmp_path / "jax", tmp_path / "transformers")
    np.testing.assert_allclose(*map(tiny.choice_scores, tmp_path.iterdir()), atol=1e-3)
    for held, asked in (("jax", "transformers"), ("transformers", "jax")):
        status, _, log = cli(*tiny.flags(llama, tmp_path / held, backend=asked, **fields))
        assert status == 2, log
        assert log.startswith(f"error: backend is {asked}"), log
    longer = fields | {"sampling__max_new_tokens": 9}
    for backend in ("jax", "transformers"):  # auto goes on as the result began
        assert cli(*tiny.flags(llama, tmp_path / backend, **longer))[0] == 0
        assert ps.open_workdir(tmp_path / backend).summary()["backend"] == backend
    tiny.assert_same_results(tmp_path / "jax", tmp_path / "transformers")


def test_a_hybrid_loads_from_python_with_prompts_of_any_length(tmp_path):
    folder, prompts = on_torch.write(tmp_path, HYBRID), [[5, 6, 7], [8] * 9, [9, 6, 7], [4] * 510]
    model, expected = ps.load(folder), on_torch.load(folder)
    assert tiny.relative_error(model.pool(prompts), on_torch.pooled(expected, prompts)) < 1e-5
    for reply, prompt in zip(
        model.generate(prompts, max_new_tokens=5, temperature=0.0), prompts, strict=True
    ):
        assert reply.tokens == on_torch.greedy(expected, prompt, min(5, 512 - len(prompt)), STOPS)


_TEXT = tiny.CONFIGS["qwen3"] | {"num_hidden_layers": 4, "pad_token_id": 400}
_SIZES = {"hidden_size": 16, "intermediate_size": 16}
_VISION = _SIZES | {"num_hidden_layers": 1, "num_attention_heads": 1}
RECENT = {  # the text model's config, and that of an image encoder
    "gemma4": (
        {"model_type": "gemma4_text", "sliding_window": 6, "global_head_dim": 16}
        | {"vocab_size_per_layer_input": tiny.VOCABULARY, "hidden_size_per_layer_input": 8},
        _VISION | {"num_key_value_heads": 1, "head_dim": 16, "position_embedding_size": 4},
    ),
    "qwen3_5": (
        {"model_type": "qwen3_5_text", "linear_key_head_dim": 8, "linear_value_head_dim": 8}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 2},
        _SIZES | {"depth": 1, "num_heads": 1, "out_hidden_size": 48, "num_position_embeddings": 4},
    ),
    "llama4": (
        {"model_type": "llama4_text", "num_local_experts": 2, "intermediate_size_mlp": 32},
        _VISION
        | {"image_size": 28, "vision_output_dim": 16}
        | {"projector_input_dim": 16, "projector_output_dim": 16},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("multimodal", [False, True])
@pytest.mark.parametrize("family", RECENT)
def test_recent_families_run_through_transformers(family, multimodal, tmp_path):
    text, vision = RECENT[family]
    config = _TEXT | text
    if multimodal:
        config = {"model_type": family, "text_config": config, "vision_config": vision}
    folder, prompts = on_torch.write(tmp_path, config), [[*range(5, 16)], [9, 6, 7]]
    model, expected = ps.load(folder), on_torch.load(folder)
    assert tiny.relative_error(model.pool(prompts), on_torch.pooled(expected, prompts)) < 1e-5
    replies = model.generate(prompts, max_new_tokens=5, temperature=0.0)
    assert [r.tokens for r in replies] == [on_torch.greedy(expected, p, 5, STOPS) for p in prompts]


def test_a_sampled_response_depends_on_no_batch_and_no_interruption(moe):
    worker, prompts = loaded(moe), np.random.default_rng(0).integers(3, 380, (3, 9))
    identities = np.array([(0, index, 0) for index in range(3)], np.uint32)

    def sampled(rows, begun=()):
        generation = Generation(Sampling(1.5, max_new_tokens=8), (), identities[rows])
        requests = [Request(prompts[row], response=tuple(begun)) for row in rows]
        return [outcome.tokens for outcome in worker.run(requests, generation, 512)]

    together = sampled([0, 1, 2])
    assert sampled([2]) == sampled([2], together[2][:3]) == together[2:]
    identities[:, 0] = 1
    assert sampled([2]) != together[2:]


def test_draws_follow_the_truncated_distribution():
    count, logits = 4000, torch.tensor([0.1, 0.4, 0.05, 0.25, 0.2]).log() * 0.5
    identities = np.array([(0, index, 0) for index in range(count)])
    draw = Draw(Sampling(0.5, top_k=4, top_p=0.8), identities, 1)
    counts = draw(torch.zeros(count, 1, dtype=int), logits.expand(count, -1)).sum(0).numpy()
    assert counts[[0, 2]].tolist() == [0, 0]
    expected = np.array([0.4, 0.25, 0.2]) / 0.85 * count
    assert stats.chisquare(counts[[1, 3, 4]].astype(float), expected).pvalue > 0.01


def test_no_tensor_is_made_up_and_no_named_code_runs(own_llama):
    tensors, path = load_file(own_llama / "model.safetensors"), own_llama / "model.safetensors"
    (own_llama / "code.py").write_text("raise SystemExit")
    tiny.edit_json(own_llama / "config.json", auto_map={"AutoModelForCausalLM": "code.Model"})
    save_file({f"_orig_mod.{name}": tensor for name, tensor in tensors.items()}, path)
    loaded(own_llama)
    changes = {"missing": {"model.norm.weight": None}, "unknown": {"extra": np.ones(2, "f")}}
    for fault, change in (changes | {"misshapen": {"model.norm.weight": np.ones(2, "f")}}).items():
        save_file({k: v for k, v in (tensors | change).items() if v is not None}, path)
        with pytest.raises(ps.ModelError, match=f"{fault} tensor"):
            loaded(own_llama)


def test_a_config_that_holds_an_infinity_is_read(tmp_path):
    on_torch.transformers.Mamba2Config().save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").touch()
    assert locate(str(tmp_path), backend="auto").outline.family == "mamba2"


def test_a_model_that_looks_ahead_is_refused(tmp_path):
    config = tiny.CONFIGS["qwen2"] | {"model_type": "bert"}
    with pytest.raises(ps.ModelError, match="see later ones"):
        loaded(on_torch.write(tmp_path, config))


def test_what_it_cannot_do_is_refused_before_any_work(cli, moe, llama, tmp_path, monkeypatch):
    for mode in ("intervene", "convert", "check", "bench"):
        assert (
            cli(f"--mode={mode}", *tiny.flags(llama, tmp_path / "no", backend="transformers"))[0]
            == 2
        )
    assert not (tmp_path / "no").exists()
    flags = tiny.flags([moe, f"random:{moe}"], tmp_path / "run", intervene__rank=1)
    status, _, log = cli("--mode=intervene", *flags)
    assert status == 1, log
    assert "loading" not in log
    assert "interventions need the JAX" in log
    assert "random twins" in log
    assert cli("--mode=plan", *tiny.flags([llama, moe], tmp_path / "run"))[0] == 0
    assert json.loads((tmp_path / "run/plan.json").read_text())[1]["backend"] == "transformers"
    find = util.find_spec
    monkeypatch.setattr(
        util, "find_spec", lambda name, *a: None if name == "torch" else find(name, *a)
    )
    with pytest.raises(ps.ModelError, match=r"mlp_only_layers.*pip install \"\.\[transformers\]\""):
        ps.load(moe)


RECURRENT = {"hidden_size": 32, "num_hidden_layers": 3, "vocab_size": tiny.VOCABULARY}
RECURRENT |= {"bos_token_id": tiny.BOS, "eos_token_id": tiny.EOS}


@pytest.mark.parametrize("family", ["mamba", "rwkv"])
def test_a_recurrent_models_layer_0_is_its_embedding(family, tmp_path):
    folder = on_torch.write(tmp_path, RECURRENT | {"model_type": family})
    prompt, expected = np.arange(5, 14), on_torch.load(folder)
    (outcome,) = loaded(folder).run([Request(prompt)], None, 99)
    listed = on_torch.pooled(expected, [prompt])[0]
    embedded = expected.get_input_embeddings().weight[prompt].mean(0).detach().numpy()
    assert tiny.relative_error(outcome.pooled[0], [embedded, *listed[:2], listed[3]]) < 1e-5


@pytest.mark.slow
def test_a_reply_does_not_depend_on_the_batch_even_for_rwkv(tmp_path):
    folder = on_torch.write(tmp_path, RECURRENT | {"model_type": "rwkv"})
    prompts, expected = [list(range(n, n + 9)) for n in (5, 50, 99)], on_torch.load(folder)
    replies = ps.load(folder, batch_slots=3).generate(prompts, max_new_tokens=8, temperature=0.0)
    assert [r.tokens for r in replies] == [on_torch.greedy(expected, p, 8, STOPS) for p in prompts]


def test_a_sound_model_keeps_its_batches(moe):
    _, _, responses_mix = load_into(Worker(), moe)
    assert not responses_mix
