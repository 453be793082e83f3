"""What a checkpoint can get wrong, and what is then said."""

import json
import zlib

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import permsnr_jax as ps
from permsnr_jax.config.fields import Sampling
from permsnr_jax.config.paper import paper_models
from permsnr_jax.models.families import read_architecture
from permsnr_jax.models.placement import parameter_count
from permsnr_jax.models.sampling import resolve_sampling
from permsnr_jax.models.sources import converted
from permsnr_jax.models.sources.twin import random_reader
from tests.support import tiny
from tests.support.jax_model import load_both

NORM = "model.norm.weight"


def change_tensors(folder, **changes):
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({k: v for k, v in tensors.items() if v is not None}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({NORM: None}, "missing tensor norm.weight"),
        ({"model.extra": np.ones(2, np.float32)}, "unknown tensor extra"),
        ({"norm.weight": np.ones(48, np.float32)}, "repeated tensor"),
        ({NORM: np.ones(47, np.float32)}, r"misshapen tensor norm.weight.*\(47,\)"),
        ({NORM: np.ones(48, np.int8)}, "quantised"),
    ],
)
def test_bad_tensors_are_refused(own_llama, changes, message):
    change_tensors(own_llama, **changes)
    with pytest.raises(ps.ModelError, match=message):
        ps.load(own_llama)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"model_type": "mamba"},
            "lacks the architecture 'mamba'; run it with backend=transformers",
        ),
        ({"model_type": "unheard_of"}, "no causal model that transformers has built in"),
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "has an encoder"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "ramp": 0.7}}, "ramp"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4.0}}, "rotary type 'dynamic'"),
        (
            {
                "rope_parameters": {
                    "rope_type": "default",
                    "rope_theta": 1e4,
                    "partial_rotary_factor": 0.5,
                }
            },
            "partial_rotary",
        ),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantised"),
        ({"auto_map": {"AutoModel": "code.Model"}}, "remote code"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"hidden_act": "mish"}, "mish"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"hidden_size": "wide"}, "config.json is invalid"),
        ({"tie_word_embeddings": False}, "missing tensor lm_head"),
    ],
)
def test_what_is_not_implemented_is_refused(own_llama, changes, message):
    tiny.edit_json(own_llama / "config.json", **changes)
    with pytest.raises(ps.ModelError, match=message) as caught:
        ps.load(own_llama, backend="jax")
    assert "\n" not in str(caught.value)


def test_missing_and_damaged_files_are_named(own_llama):
    weights = own_llama / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(ps.ModelError, match=r"model\.safetensors is truncated"):
        ps.load(own_llama)
    (own_llama / "tokenizer.json").unlink()
    with pytest.raises(ps.ModelError, match=r"no tokenizer\.json"):
        ps.load(own_llama)
    weights.rename(own_llama / "pytorch_model.bin")
    with pytest.raises(ps.ModelError, match="only pickled weights"):
        ps.load(own_llama)
    tiny.edit_json(own_llama / "model.safetensors.index.json", weight_map={NORM: "../other"})
    with pytest.raises(ps.ModelError, match="its own folder"):
        ps.load(own_llama)
    with pytest.raises(ps.ModelError, match="no such folder"):
        ps.load(own_llama / "absent")


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_half_precision_files_are_read_exactly(own_llama, dtype, monkeypatch):
    monkeypatch.setattr("permsnr_jax.models.weights.ELEMENTS_PER_READ", 1000)
    tensors = {k: v.astype(dtype) for k, v in load_file(own_llama / "model.safetensors").items()}
    change_tensors(own_llama, **tensors)
    _, in_engine = load_both(own_llama, dtype="float32")
    found = in_engine.runner.stacks[0].embedding[...]
    np.testing.assert_array_equal(found, tensors["model.embed_tokens.weight"].astype(np.float32))


def test_defaults_that_configs_leave_unsaid():
    def arch(name, without=None):
        return read_architecture(
            {k: v for k, v in paper_models()[name]["config"].items() if k != without}
        )

    assert set(arch("mistralai/Mistral-7B-Instruct-v0.3").windows) == {0}
    assert set(arch("mistralai/Mistral-7B-Instruct-v0.3", "sliding_window").windows) == {4096}
    qwen, gemma = arch("Qwen/Qwen2.5-Math-1.5B-Instruct"), arch("google/gemma-3-1b-it")
    assert (qwen.qkv_bias, qwen.output_bias, set(qwen.windows), qwen.rotaries[0].base) == (
        True,
        False,
        {0},
        1e4,
    )
    assert (gemma.tied, gemma.head_width, gemma.windows[:6]) == (True, 256, (512,) * 5 + (0,))
    assert [rotary.base for rotary in gemma.rotaries[4:6]] == [1e4, 1e6]
    assert parameter_count(arch("meta-llama/Llama-3.1-8B-Instruct")) == 8_030_261_248


def test_generation_settings_that_are_not_implemented_are_refused():
    with pytest.raises(ps.ModelError, match="min_p"):
        resolve_sampling(Sampling(preset="checkpoint"), {"do_sample": True, "min_p": 0.1})


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_a_converted_checkpoint_gives_the_same_results_on_any_mesh(cli, tmp_path, family):
    source = tiny.write(tmp_path / "source", family)
    prompts = tiny.conversations(1, 2)
    expected = ps.load(source).pool(prompts)
    status, output, log = cli(
        "--mode=convert", f"--config.models={source}", f"--workdir={tmp_path / 'run'}"
    )
    assert status == 0, log
    source.rename(tmp_path / "gone")
    for parts in (1, 4):
        assert (
            tiny.relative_error(ps.load(output.strip(), mesh_model=parts).pool(prompts), expected)
            < 1e-5
        )

    folder = tmp_path / output.strip()
    tiny.flip_a_bit(folder / "params" / "embedding")
    with pytest.raises(ps.ModelError, match="embedding is damaged"):
        ps.load(folder)
    assert json.loads((folder / converted.MARKER).read_text())["format_version"] == 1
    tiny.edit_json(folder / converted.MARKER, format_version=2)
    with pytest.raises(ps.ModelError, match="upgrade"):
        ps.load(folder)


def test_a_twins_weights_are_one_run_of_normal_numbers():
    """Stored results of twins depend on it, however many numbers are drawn at a time."""
    found = random_reader(None, 3)("head", (2100, 2100), np.dtype("float32"))
    generator = np.random.default_rng([3, zlib.crc32(b"head")])
    assert (found == generator.standard_normal(found.shape, np.float32) * np.float32(0.02)).all()
