"""transformers on torch, one unpadded prompt at a time."""

import copy

import numpy as np
import pytest

from tests.support import tiny

torch = pytest.importorskip("torch")

import transformers  # noqa: E402


def _auto(config):
    is_wrapped = config.model_type in ("mistral3", "gemma4", "qwen3_5", "llama4")
    return (
        transformers.AutoModelForImageTextToText
        if is_wrapped
        else transformers.AutoModelForCausalLM
    )


def load(name):
    config = transformers.AutoConfig.from_pretrained(name)
    capped = getattr(config, "attn_logit_softcapping", None)  # only eager attention applies it
    options = {"attn_implementation": "eager" if capped else None}
    options["experts_implementation"] = "eager"  # the others take only some widths
    model = _auto(config).from_pretrained(name, dtype=torch.float32, **options).eval()
    for layer in model.model.layers if config.model_type == "gpt_oss" else ():
        layer.mlp.experts.limit = config.swiglu_limit  # transformers 5.17 always takes 7
    return model


def write(folder, config, **save_options):
    torch.manual_seed(0)
    parsed = transformers.AutoConfig.for_model(**copy.deepcopy(config))
    model = _auto(parsed).from_config(parsed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1:
                parameter.normal_(0 if name.endswith("bias") else 1, 0.3)
            else:
                parameter.normal_(0, 1.5 * model.config.get_text_config().hidden_size ** -0.5)
    model.save_pretrained(folder, **save_options)
    tiny.write_tokenizer(folder)
    return folder


@torch.no_grad()
def states(model, tokens):
    """[levels, tokens, width]"""
    output = model(torch.tensor([list(tokens)]), output_hidden_states=True)
    return torch.cat(output.hidden_states).float().numpy()


def pooled(model, prompts):
    return np.stack([states(model, tokens).mean(1, dtype=np.float64) for tokens in prompts])


def greedy(model, tokens, count, stops, **options):
    inputs = torch.tensor([list(tokens)])
    output = model.generate(
        inputs,
        attention_mask=torch.ones_like(inputs),
        max_new_tokens=count,
        do_sample=False,
        eos_token_id=list(stops),
        pad_token_id=stops[0],
        **options,
    )
    new = output[0, len(tokens) :].tolist()
    return new[:-1] if new[-1] in stops else new


@torch.no_grad()
def log_likelihood(model, prompt, continuation):
    logits = model(torch.tensor([[*prompt, *continuation]])).logits[0, len(prompt) - 1 : -1]
    return logits.float().log_softmax(-1)[range(len(continuation)), list(continuation)].sum().item()


@torch.no_grad()
def logits(model, prompt, tokens):
    """What each of the tokens was chosen from."""
    return model(torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 : -1].float().numpy()


@torch.no_grad()
def as_set(model, tokens, items):
    """States [levels, tokens, width] and logits, with a 4D mask and position ids."""
    groups = np.searchsorted(items, np.arange(len(tokens)), side="right")  # 0 is the text before
    longest, positions = np.diff(items).max(), []
    for index, group in enumerate(groups):
        start = 0 if not group else items[0] + longest * (group == len(items))
        positions.append(start + index - (items[group - 1] if group else 0))
    positions, groups = torch.tensor(positions), torch.tensor(groups)
    sees = (groups[None] == 0) | (groups[:, None] == groups) | (groups[:, None] == len(items))
    sees &= torch.ones_like(sees).tril()
    config = model.config.get_text_config()
    window = getattr(config, "sliding_window", None) or 1 << 30
    masks = {
        "full_attention": sees,
        "sliding_attention": sees & (positions[:, None] - positions < window),
    }
    masks = {name: torch.where(allowed, 0, -1e30)[None, None] for name, allowed in masks.items()}
    mask = masks if getattr(config, "layer_types", None) else masks["sliding_attention"]
    output = model(
        torch.tensor([list(tokens)]),
        attention_mask=mask,
        position_ids=positions[None],
        output_hidden_states=True,
        use_cache=False,
    )
    return torch.cat(output.hidden_states).float().numpy(), output.logits[0].float()
