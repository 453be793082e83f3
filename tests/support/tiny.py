"""Tiny checkpoints and studies, made without torch."""

import functools
import itertools
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import tokenizers
from safetensors.numpy import save_file

import permsnr_jax as ps
from permsnr_jax.config.fields import TaskOptions
from permsnr_jax.models.families import read_architecture
from permsnr_jax.models.placement import parameter_shapes
from permsnr_jax.models.weights import origins
from permsnr_jax.tasks.settings import make_settings

SEED = int(os.environ.get("PERMSNR_SEED", "0"))  # of the cases that the first tier samples
VOCABULARY = 421  # larger than the tokenizer, and divisible by no mesh axis
BOS, EOS, END_OF_TURN = 0, 1, 2
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant\n{% endif %}"
)
TOOL_TEMPLATE = TEMPLATE.replace(
    "{% for m", "{% for t in tools or [] %}{{ t.function.name }},{% endfor %}{% for m"
)
_COMMON = {
    "hidden_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "intermediate_size": 71,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 512,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
CONFIGS = {
    "llama": _COMMON | {"model_type": "llama", "tie_word_embeddings": True},
    "qwen2": _COMMON | {"model_type": "qwen2", "num_key_value_heads": 3},
    "qwen3": _COMMON | {"model_type": "qwen3", "head_dim": 16},
    "mistral": _COMMON | {"model_type": "mistral", "sliding_window": 20},
    "gemma3_text": _COMMON
    | {
        "model_type": "gemma3_text",
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "head_dim": 8,
        "query_pre_attn_scalar": 12,
        "sliding_window": 20,
        "sliding_window_pattern": 2,
    },
    "gpt2": {"model_type": "gpt2", "n_embd": 48, "n_layer": 2, "n_head": 3, "n_positions": 512}
    | {"vocab_size": VOCABULARY, "bos_token_id": BOS, "eos_token_id": EOS},
}


@functools.cache
def _tokenizer_json():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=380,
        special_tokens=["<s>", "</s>", "<end>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    texts = [message["content"] for messages in conversations(8, 1) for message in messages]
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", BOS)]
    )
    return tokenizer.to_str()


def conversations(problems, orderings, setting=(2, 1)):
    return make_settings(TaskOptions((setting,), problems, orderings), 0)[0].conversations()


def write_tokenizer(folder, template=TEMPLATE):
    (folder / "tokenizer.json").write_text(_tokenizer_json(), encoding="utf-8")
    config = {"tokenizer_class": "TokenizersBackend", "bos_token": "<s>", "eos_token": "</s>"}
    config |= {"unk_token": None, "pad_token": None}
    config |= {"chat_template": template} if template else {}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def write(folder, family, seed=0, **changes):
    config = CONFIGS[family] | changes
    arch, rng, tensors = read_architecture(config), np.random.default_rng(seed), {}
    for name, shape in parameter_shapes(arch).items():
        for origin in origins(arch, name, shape):
            values = rng.normal(name.endswith("norm.weight"), 0.15, origin.shape)
            prefix = {"gpt2": "", "gpt_neox": "gpt_neox."}.get(arch.family, "model.")
            prefix = "" if name == "head" else prefix
            tensors[prefix + origin.name] = values.astype(np.float32)
    tensors = _as_gpt_oss(tensors, arch) if arch.family == "gpt_oss" else tensors
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder, None if family == "gpt2" else TEMPLATE)
    return folder


def _as_gpt_oss(tensors, arch):
    """One tensor for all experts, with its inputs first, and gate and up in turns."""
    found = {name.replace("mlp.gate.", "mlp.router."): x for name, x in tensors.items()}
    for layer, leaf in itertools.product(range(arch.layers), ("weight", "bias")):
        stem, ending = f"model.layers.{layer}.mlp.experts", {"weight": "", "bias": "_bias"}[leaf]
        gate, up, down = (
            np.stack([found.pop(f"{stem}.{e}.{part}_proj.{leaf}").T for e in range(arch.experts)])
            for part in ("gate", "up", "down")
        )
        both = np.stack([gate, up], -1).reshape(*gate.shape[:-1], -1)
        found[f"{stem}.gate_up_proj{ending}"] = np.ascontiguousarray(both)
        found[f"{stem}.down_proj{ending}"] = np.ascontiguousarray(down)
    return found


def slow(*values, marks=(), **options):
    """A case for the second tier."""
    return pytest.param(*values, marks=[pytest.mark.slow, *marks], **options)


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def flags(models, workdir, **fields):
    """A small study's flags. Two underscores in a keyword stand for a dot."""
    models = models if isinstance(models, list) else [models]
    values = {
        "models": ",".join(map(str, models)),
        "task__settings": "d2m1",
        "task__problems": 6,
        "task__orderings": 4,
        "sampling__max_new_tokens": 6,
        "chunk_prompts": 4,
        "batch__prompts": 2,
        "batch__slots": 2,
    }
    given = [f"--config.{k.replace('__', '.')}={v}" for k, v in (values | fields).items()]
    return [f"--workdir={workdir}", *given]


def start(arguments, **options):
    command = [sys.executable, "-m", "permsnr_jax.main", *map(str, arguments)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )


def choice_scores(workdir):
    (path,) = workdir.glob("*/*/measurements.jsonl")
    return [json.loads(line)["choice_scores"] for line in path.read_text().splitlines()]


def relative_error(found, expected):
    difference = np.linalg.norm(np.asarray(found) - expected, axis=-1)
    return (difference / np.linalg.norm(expected, axis=-1)).max()


def float64_snr(states):
    """Section 2.2 of the paper, term by term."""
    h = np.asarray(states, np.float64)
    problems, orderings = h.shape[:2]
    centres = [sum(h[t, p] for t in range(problems)) / problems for p in range(orderings)]
    overall = sum(centres) / orderings
    between = sum(((centre - overall) ** 2).sum(-1) for centre in centres) / orderings
    within = sum(
        ((h[t, p] - centres[p]) ** 2).sum(-1) for t in range(problems) for p in range(orderings)
    )
    return between / (within / (problems * orderings) + 1e-8)


def assert_same_results(found, expected):
    """Two workdirs: every prompt exactly once, with the same responses and SNR."""
    found, expected = ps.open_workdir(found), ps.open_workdir(expected)
    assert len(found.table()) == len(expected.table()) > 0
    for model, other in zip(found.models, expected.models, strict=True):
        for setting in expected.settings:
            responses = found.responses(model, setting)
            keys = [(row["problem"], row["ordering"]) for row in responses]
            assert keys == [(row["problem"], row["ordering"]) for row in found.prompts(setting)]
            assert responses == expected.responses(other, setting)
            assert (
                relative_error(found.pooled(model, setting), expected.pooled(other, setting)) < 1e-4
            )
            np.testing.assert_allclose(
                found.summary(model, setting)["snr_by_layer"],
                expected.summary(other, setting)["snr_by_layer"],
                rtol=1e-4,
                atol=1e-9,
            )


def flip_a_bit(folder):
    """In the middle of the folder's largest file, which holds its array."""
    files = (path for path in folder.rglob("*") if path.is_file())
    largest = max(files, key=lambda path: path.stat().st_size)
    data = bytearray(largest.read_bytes())
    data[len(data) // 2] ^= 1
    largest.write_bytes(data)
