"""The same work done with transformers on torch. No JAX is imported, to keep start-up fair.

As a program it runs the paper's method for a whole study: python -m permsnr_jax.bench.peers JOB
"""

import copy
import inspect
import json
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.initialization import no_init_weights

from permsnr_jax.transformers_backend import method
from permsnr_jax.transformers_backend.method import DEVICE, Prompts


def load(folder: str, dtype: str) -> Any:
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=getattr(torch, dtype), use_safetensors=True, trust_remote_code=False
    )
    return model.to(DEVICE).eval()


def from_arrays(config: Mapping[str, Any], arrays: Mapping[str, np.ndarray], dtype: str) -> Any:
    """A model over the given host arrays, which it does not copy."""
    kind = getattr(torch, dtype)
    with no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**copy.deepcopy(dict(config))), dtype=kind
        )
    state = {
        name if name.startswith("lm_head") else f"model.{name}": torch.from_numpy(
            array.view(np.uint8)
        ).view(kind)
        for name, array in arrays.items()
    }
    state.setdefault("lm_head.weight", state["model.embed_tokens.weight"])
    model.load_state_dict(state, assign=True)
    return model.to(DEVICE).eval()


def expert_ways(model: Any) -> tuple[str, ...]:
    """The ways in which transformers can run the model's experts. A dense model has none."""
    has_experts = getattr(model.config.get_text_config(), "num_experts_per_tok", 0)
    return ("grouped_mm", "eager") if has_experts else ()


def multiplier(rows: int, inner: int, columns: int, dtype: str) -> Any:
    """Runs one matrix product a number of times."""
    left, right = (
        torch.ones(n, inner, dtype=getattr(torch, dtype), device=DEVICE) for n in (rows, columns)
    )
    result = left @ right.T

    def multiply(times: int) -> None:
        for _ in range(times):
            torch.matmul(left, right.T, out=result)
        result[0, 0].item()  # waits for a GPU

    return multiply


def _batches(prompts: Prompts, size: int) -> Iterator[list[int]]:
    """Prompts of like length go together, so that little is padded."""
    order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
    return (order[start : start + size] for start in range(0, len(order), size))


def _prefix(model: Any, prompts: Prompts) -> tuple[int, Any]:
    """The length of the common prefix, and the model's output for it if there is one."""
    lowest, highest = min(map(list, prompts)), max(map(list, prompts))
    shortest = min(map(len, prompts))
    length = next((i for i in range(shortest - 1) if lowest[i] != highest[i]), shortest - 1)
    if not length:
        return 0, None
    tokens = torch.tensor([lowest[:length]], device=DEVICE)
    return length, model.base_model(tokens, output_hidden_states=True, use_cache=True)


def _accepted(function: Any, *names: str) -> str:
    """transformers has renamed some arguments, and can ignore a wrong name in silence."""
    return next(name for name in names if name in inspect.signature(function).parameters)


def _repeated(model: Any, output: Any, rows: int) -> dict[str, Any]:
    """An output's cache, as the argument for a batch."""
    if output is None:
        return {}
    name = _accepted(model.base_model.forward, "cache", "past_key_values")
    cache = copy.deepcopy(getattr(output, name))
    cache.batch_repeat_interleave(rows)
    return {name: cache}


def paper_pool(model: Any, prompts: Prompts, size: int) -> np.ndarray:
    pooled: dict[int, np.ndarray] = {}
    for batch in _batches(prompts, size):
        means = method.pool(model, [prompts[index] for index in batch])[:, 0]
        pooled.update(zip(batch, means, strict=True))
    return np.stack([pooled[index] for index in range(len(prompts))])


@torch.inference_mode()
def tuned_pool(model: Any, prompts: Prompts, size: int) -> np.ndarray:
    """No output head, and the common prefix computed once."""
    length, shared = _prefix(model, prompts)
    ones = torch.ones(1, length, device=DEVICE)
    shared_sums = method.sums(shared.hidden_states, ones) if length else 0
    pooled: dict[int, np.ndarray] = {}
    for batch in _batches(prompts, size):
        # Padding follows every real token, so causal attention needs no mask for it.
        tokens, mask = method.padded([prompts[index][length:] for index in batch], "right")
        cache = _repeated(model, shared, len(batch))
        output = model.base_model(tokens, **cache, output_hidden_states=True)
        means = (shared_sums + method.sums(output.hidden_states, mask)) / (length + mask.sum(1))[
            :, None, None
        ]
        pooled.update(zip(batch, means.cpu().numpy(), strict=True))
    return np.stack([pooled[index] for index in range(len(prompts))])


@torch.inference_mode()
def generate(
    model: Any,
    prompts: Prompts,
    size: int,
    sampling: Mapping[str, Any],
    stops: Sequence[int],
    cache_prefix: bool = False,
) -> list[list[int]]:
    torch.manual_seed(0)
    length, shared = _prefix(model, prompts) if cache_prefix else (0, None)
    replies: dict[int, list[int]] = {}
    for batch in _batches(prompts, size):
        tokens, mask = method.padded([prompts[index][length:] for index in batch], "left")
        if length:  # the padding then lies between the prefix and the rest
            prefix = torch.tensor([list(prompts[0][:length])] * len(batch), device=DEVICE)
            tokens, mask = (
                torch.cat([prefix, tokens], 1),
                torch.cat([torch.ones_like(prefix), mask], 1),
            )
        cache = _repeated(model, shared, len(batch))
        responses = method.generate(model, (tokens, mask), sampling, stops, **cache)
        replies.update(zip(batch, responses, strict=True))
    return [replies[index] for index in range(len(prompts))]


def generate_continuously(
    model: Any, prompts: Prompts, size: int, sampling: Mapping[str, Any], stops: Sequence[int]
) -> list[list[int]]:
    """transformers' continuous batching, with pages small enough to share the common prefix."""
    page = 64
    pages = -(-(max(map(len, prompts)) + sampling["max_new_tokens"]) // page)
    batching = transformers.ContinuousBatchingConfig(
        **{_accepted(transformers.ContinuousBatchingConfig, "page_size", "block_size"): page},
        num_blocks=2 * size * pages,
        max_batch_tokens=512,
        max_requests_per_batch=size,
        seed=0,
    )
    outputs = model.generate_batch(
        list(map(list, prompts)), method.generation_config(sampling, stops), batching
    )
    by_prompt = {tuple(o.prompt_ids): o.generated_tokens for o in outputs.values() if not o.error}
    return [method.until_stop(by_prompt[tuple(prompt)], stops) for prompt in prompts]


def _paper_study(job: Mapping[str, Any]) -> dict[str, float]:
    model = load(job["folder"], job["dtype"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["folder"], trust_remote_code=False)
    prompts = tokenizer(job["texts"], add_special_tokens=job["add_special_tokens"])["input_ids"]
    pooled = paper_pool(model, prompts, job["extraction_batch"]).astype(np.float64)
    states = pooled.reshape(-1, job["orderings"], *pooled.shape[1:])
    snr = states.mean(0).var(0).sum(-1) / (states.var(0).mean(0).sum(-1) + 1e-8)
    replies = []
    start = time.perf_counter()
    if job["sampling"]["max_new_tokens"]:
        replies = generate(model, prompts, job["generation_batch"], job["sampling"], job["stops"])
    return {
        "snr": float(snr.mean()),
        "tokens": sum(map(len, replies)),
        "generate_seconds": time.perf_counter() - start,
    }


if __name__ == "__main__":
    print(json.dumps(_paper_study(json.loads(Path(sys.argv[1]).read_text()))))
