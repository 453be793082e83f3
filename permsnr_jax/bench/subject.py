"""What is timed: a real checkpoint, or random weights in the shape of one."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from permsnr_jax.backend import Generation, Request
from permsnr_jax.config.fields import Config
from permsnr_jax.config.paper import paper_models
from permsnr_jax.engine.tree import count_nodes
from permsnr_jax.models.architecture import Architecture
from permsnr_jax.models.catalog import rough_tokens
from permsnr_jax.models.families import read_architecture
from permsnr_jax.models.placement import Reader, layer_flops, parameter_shapes
from permsnr_jax.models.sampling import resolve_sampling
from permsnr_jax.models.sources import locate
from permsnr_jax.models.sources.twin import random_reader
from permsnr_jax.models.weights import origins
from permsnr_jax.study.prompts import tokenise
from permsnr_jax.study.study import Study
from permsnr_jax.tasks.problem import Setting


@dataclass(frozen=True)
class Subject:
    arch: Architecture
    read: Reader
    requests: list[Request]
    generation: Generation | None
    load_peer: Callable[[Any], Any] | None  # given the peers module
    paper_job: dict[str, Any] | None  # what the paper's method needs to run the whole study


def real_subject(model: str, setting: Setting, config: Config, dtype: np.dtype) -> Subject:
    checkpoint = locate(model, tokenizer=config.tokenizer)
    chat = (study := Study.of(config)).chat(checkpoint, [setting])
    prompts = tokenise(study, checkpoint, chat, setting)
    arch, read = checkpoint.open_weights(config.seed)
    is_special = checkpoint.lora or checkpoint.borrowed or checkpoint.widened_from
    if is_special or not checkpoint.weight_files:  # no peer reads these
        return Subject(arch, read, prompts.requests, prompts.generation, None, None)
    folder = str(checkpoint.folder)
    paper_job = {
        "folder": folder,
        "dtype": dtype.name,
        "texts": list(map(prompts.chat.render, setting.conversations())),
        "add_special_tokens": chat.style == "no template",
        "orderings": len(setting.orderings),
        "sampling": dataclasses.asdict(prompts.sampling),
        "stops": chat.stop_tokens,
    }
    return Subject(
        arch,
        read,
        prompts.requests,
        prompts.generation,
        lambda p: p.load(folder, dtype.name),
        paper_job,
    )


def shaped_subject(model: str, setting: Setting, config: Config, dtype: np.dtype) -> Subject:
    shipped = paper_models()[model]["config"]
    arch = read_architecture(shipped)
    read = random_reader(arch, config.seed, repeating=True)
    if jax.default_backend() == "cpu":  # the devices and torch then share one copy
        read = functools.cache(read)
    requests = [Request(rough_tokens(messages)) for messages in setting.conversations()]
    identities = np.array([(config.seed, index, 0) for index in range(len(requests))], np.uint32)
    generation = Generation(resolve_sampling(config.sampling, {}), (0,), identities)

    def load_peer(peers: Any) -> Any:
        arrays: dict[str, np.ndarray] = {}
        for name, shape in parameter_shapes(arch).items():
            whole = read(name, shape, dtype)
            layers = whole if name.startswith("blocks.") else whole[None]
            arrays |= {
                o.name: layer for o, layer in zip(origins(arch, name, shape), layers, strict=True)
            }
        return peers.from_arrays(shipped, arrays, dtype.name)

    return Subject(
        arch,
        read,
        requests,
        generation if config.sampling.max_new_tokens else None,
        load_peer,
        None,
    )


def useful_flops(subject: Subject) -> dict[str, int]:
    """Useful work: products with the weights, once for each distinct prefix. Ignores attention."""
    arch = subject.arch
    return {
        "prompt_flops": layer_flops(arch) * count_nodes(subject.requests),
        "flops_per_new_token": layer_flops(arch) + 2 * arch.vocabulary * arch.width,
    }
