"""A tiny Qwen2 whose keys share a large offset."""

import json

from safetensors.numpy import load_file, save_file

from permsnr_jax.models.families import read_architecture
from tests.support import tiny

QWEN = {"rope_theta": 1e12, "hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}


def with_key_biases(folder, pairs):
    """Biases of a few hundred in these rotating pairs of each key. The first turns fastest."""
    tiny.write(folder, "qwen2", **QWEN)
    arch = read_architecture(json.loads((folder / "config.json").read_text()))
    tensors = load_file(folder / "model.safetensors")
    for name in (name for name in tensors if name.endswith("k_proj.bias")):
        tensors[name].reshape(-1, 2, arch.head_width // 2)[..., pairs] += 300
    save_file(tensors, folder / "model.safetensors")
    return folder
