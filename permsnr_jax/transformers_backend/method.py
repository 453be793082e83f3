"""The paper's method as transformers runs it: a forward pass for the states, then `generate`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import transformers

Prompts = Sequence[Sequence[int]]

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def padded(rows: Prompts, side: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The tokens, and the mask."""

    def pad(lists: Prompts) -> torch.Tensor:
        tensors = [torch.tensor(row) for row in lists]
        whole = torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_side=side)
        return whole.to(DEVICE)

    return pad(rows), pad([[1] * len(row) for row in rows])


def sums(hidden_states: Sequence[torch.Tensor], mask: torch.Tensor) -> torch.Tensor:
    """[prompts, layers, width], over the tokens of the mask."""
    by_layer = [(layer.to(DEVICE).float() * mask[:, :, None]).sum(1) for layer in hidden_states]
    return torch.stack(by_layer, 1)


@torch.inference_mode()
def pool(
    model: Any,
    prompts: Prompts,
    spans: np.ndarray | None = None,
    lacks_embedding: bool = False,
    **options: Any,
) -> np.ndarray:
    """[prompts, poolings, layers, width]: the mean over all tokens, then over each span.

    A model that `lacks_embedding` lists its last layer twice instead, before and after the norm.
    """
    tokens, mask = padded(prompts, "right")
    output = model(
        tokens, attention_mask=mask, output_hidden_states=True, use_cache=False, **options
    )
    states = output.hidden_states
    if lacks_embedding:
        states = model.get_input_embeddings()(tokens), *states[:-2], states[-1]
    at = torch.arange(tokens.shape[1], device=DEVICE)
    masks = [mask]
    for span in () if spans is None else torch.tensor(spans, device=DEVICE).unbind(1):
        masks.append((span[:, :1] <= at) & (at < span[:, 1:]))
    means = [sums(states, m) / m.sum(1).clamp(min=1)[:, None, None] for m in masks]
    return torch.stack(means, 1).cpu().numpy()


def generation_config(sampling: Mapping[str, Any], stops: Sequence[int]) -> Any:
    names = ("temperature", "top_k", "top_p") if sampling["temperature"] else ()
    return transformers.GenerationConfig(
        do_sample=bool(names),
        eos_token_id=list(stops) or None,
        pad_token_id=stops[0] if stops else 0,
        **{name: sampling[name] for name in (*names, "repetition_penalty", "max_new_tokens")},
    )


def until_stop(tokens: Sequence[int], stops: Sequence[int]) -> list[int]:
    return list(tokens[: next((i for i, t in enumerate(tokens) if t in stops), len(tokens))])


@torch.inference_mode()
def generate(
    model: Any,
    inputs: tuple[torch.Tensor, torch.Tensor],
    sampling: Mapping[str, Any],
    stops: Sequence[int],
    **options: Any,
) -> list[list[int]]:
    """Each response, without its stop token. `inputs` is padded on the left."""
    tokens, mask = inputs
    config = generation_config(sampling, stops)
    output = model.generate(tokens, attention_mask=mask, generation_config=config, **options)
    return [until_stop(row, stops) for row in output[:, tokens.shape[1] :].tolist()]
