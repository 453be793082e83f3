"""What is timed: a real checkpoint, or random weights in the shape of one."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from permsnr_jax.config import Study
from permsnr_jax.engine.stream import Generation
from permsnr_jax.engine.tree import Request, count_nodes
from permsnr_jax.job import prepare
from permsnr_jax.models.architecture import Architecture, read_architecture
from permsnr_jax.models.catalog import paper_models, rough_tokens
from permsnr_jax.models.chat import Chat
from permsnr_jax.models.checkpoint import locate
from permsnr_jax.models.placement import Reader, layer_flops, parameter_shapes
from permsnr_jax.models.random_weights import random_reader
from permsnr_jax.models.weights import origins
from permsnr_jax.tasks.problem import Setting


@dataclass(frozen=True)
class Subject:
    arch: Architecture
    read: Reader
    requests: list[Request]
    generation: Generation | None
    load_peer: Callable[[Any], Any] | None  # given the peers module
    paper_job: dict[str, Any] | None  # what the paper's method needs to run the whole study


def real_subject(model: str, setting: Setting, study: Study, dtype: np.dtype) -> Subject:
    checkpoint = locate(model)
    chat = Chat(checkpoint)
    job = prepare(model, checkpoint, chat, setting, study)
    arch, read = checkpoint.open_weights(study.seed)
    if checkpoint.conversion or checkpoint.is_twin:  # transformers cannot read these
        return Subject(arch, read, job.requests, job.generation, None, None)
    folder = str(checkpoint.folder)
    paper_job = {
        "folder": folder,
        "dtype": dtype.name,
        "texts": list(map(chat.render, setting.conversations())),
        "add_special_tokens": chat.style == "no template",
        "orderings": len(setting.orderings),
        "sampling": job.details["sampling"],
        "stops": chat.stop_tokens,
    }
    return Subject(
        arch, read, job.requests, job.generation, lambda p: p.load(folder, dtype.name), paper_job
    )


def shaped_subject(model: str, setting: Setting, study: Study, dtype: np.dtype) -> Subject:
    config = paper_models()[model]["config"]
    arch = read_architecture(config)
    read = random_reader(arch, study.seed)
    if jax.default_backend() == "cpu":  # the devices and torch then share one copy
        read = functools.cache(read)
    requests = [Request(rough_tokens(messages)) for messages in setting.conversations()]
    identities = np.array([(study.seed, index, 0) for index in range(len(requests))], np.uint32)
    generation = Generation(study.sampling.resolve({}), (0,), identities)

    def load_peer(peers: Any) -> Any:
        arrays: dict[str, np.ndarray] = {}
        for name, shape in parameter_shapes(arch).items():
            whole = read(name, shape, dtype)
            layers = whole if name.startswith("blocks.") else whole[None]
            arrays |= {
                o.name: layer for o, layer in zip(origins(arch, name, shape), layers, strict=True)
            }
        return peers.from_arrays(config, arrays, dtype.name)

    return Subject(
        arch, read, requests, generation if study.sampling.max_new_tokens else None, load_peer, None
    )


def useful_flops(subject: Subject) -> dict[str, int]:
    """Useful work: products with the weights, once for each distinct prefix. Attention is free."""
    arch = subject.arch
    return {
        "prompt_flops": layer_flops(arch) * count_nodes(subject.requests),
        "flops_per_new_token": layer_flops(arch) + 2 * arch.vocabulary * arch.width,
    }
