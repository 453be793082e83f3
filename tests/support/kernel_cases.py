"""Tiny models with each family's head shape, and what transformers makes of them.

Pallas's interpreter needs a newer Python than our torch has, so transformers' outputs are saved.
`python -m tests.support.kernel_cases` saves them again.
"""

import tempfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from permsnr_jax.backend import Request
from permsnr_jax.engine.sampler import draw
from tests.support import tiny
from tests.support.paths import FIXTURES

SAVED = FIXTURES / "transformers_outputs.npz"
STEPS, KEPT_LOGITS = 16, 24

_WINDOW = {"sliding_window": 100}
_CAPS = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}
HEADS = {  # query heads for each key-value head, their width, and what else attention depends on
    "qwen2": (7, 128, {}),
    "llama": (4, 64, {}),
    "mistral": (4, 128, {"sliding_window": 200}),
    "gemma3_text": (4, 256, _WINDOW | {"sliding_window_pattern": 2}),
    "qwen3": (2, 128, {}),
    "gpt_neox": (1, 64, {"hidden_size": 128}),
    "olmo3": (1, 128, _WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}),
    "phi3": (1, 96, {}),
    "gemma2": (2, 256, _WINDOW | _CAPS),
    "smollm3": (4, 128, {"no_rope_layer_interval": 2}),
    "gpt2": (1, 64, {}),
    # Every token takes both experts, so that rounding changes no route.
    "qwen3_moe": (8, 128, {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 8}),
    "gpt_oss": (8, 64, _WINDOW | {"num_local_experts": 2, "num_experts_per_tok": 2}),
}

_rng = np.random.default_rng(0)
_PREFIX = _rng.integers(3, 380, 140)
REQUESTS = [  # the responses cross into a second page
    Request(np.concatenate([_PREFIX, _rng.integers(3, 380, rest)]), logit_steps=STEPS)
    for rest in (120, 117, 60)
]
IDENTITIES = np.array([(0, index, 0) for index in range(len(REQUESTS))], np.uint32)


def forced(uniform):
    """In the sampler's place, so that the tokens are known beforehand."""
    return 3 + (uniform * 256).astype(jnp.int32)


def write(folder, family):
    group, width, others = HEADS[family]
    if family == "gpt2":
        return tiny.write(folder, family, n_embd=2 * width, n_head=2)
    sizes = {"num_attention_heads": 2 * group, "num_key_value_heads": 2, "head_dim": width}
    sizes |= {"num_hidden_layers": 2, "pad_token_id": None, "tie_word_embeddings": True}
    return tiny.write(folder, "llama", model_type=family, **sizes | others)


def from_transformers(folder):
    """[requests, steps, logits], in float32 from weights that are rounded to bfloat16."""
    from tests.support import on_torch

    exact = on_torch.load(folder)
    for parameter in exact.parameters():
        parameter.data = parameter.data.bfloat16().float()
    steps = jnp.arange(STEPS)
    responses = (
        forced(draw(jnp.tile(identity, (STEPS, 1)), steps)).tolist() for identity in IDENTITIES
    )
    logits = map(on_torch.logits, [exact] * len(REQUESTS), (r.tokens for r in REQUESTS), responses)
    return np.array(list(logits))[..., :KEPT_LOGITS]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        np.savez(SAVED, **{f: from_transformers(write(Path(scratch, f), f)) for f in HEADS})
