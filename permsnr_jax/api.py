"""A loaded model: the Python interface, and what a study runs."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jax.sharding import Mesh

from permsnr_jax.engine import mesh as devices
from permsnr_jax.engine.shapes import (
    GIB,
    BatchOptions,
    Shapes,
    Workload,
    choose_parts,
    choose_shapes,
    tiling_for,
)
from permsnr_jax.engine.stream import Generation, Outcome, stream
from permsnr_jax.errors import ModelError, UsageError
from permsnr_jax.models.architecture import Architecture
from permsnr_jax.models.chat import Chat, Prompt
from permsnr_jax.models.checkpoint import Checkpoint, locate
from permsnr_jax.models.decoder import MODEL_AXIS, Decoder
from permsnr_jax.models.placement import Reader, Split, place_decoder
from permsnr_jax.models.sampling import Sampling, check_seed

# What `load` leaves room for, before it has seen a prompt: about the paper's study.
_TYPICAL_WORK = Workload(prompts=5000, longest=320, prefix=64, new_tokens=1024)


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: list[int]  # without the stop token
    finished: bool  # False where the token limit or the context length cut it off


@dataclass(frozen=True)
class Runner:
    """Weights on their devices. It knows token ids, and no text."""

    decoder: Decoder
    mesh: Mesh
    batch: BatchOptions

    @classmethod
    def place(
        cls,
        arch: Architecture,
        read: Reader,
        dtype: np.dtype,
        parts: int,
        batch: BatchOptions,
        work: Workload,
    ) -> "Runner":
        local = jax.local_devices()
        memory = devices.free_memory(local[0])
        if local[0].platform == "cpu":  # CPU devices share one copy of the weights
            parts = parts or 1
            weights = Split(arch).parameters_per_part() * dtype.itemsize
            if weights > memory:
                raise ModelError(
                    f"its weights need {weights / GIB:.1f} GiB in {dtype.name}, and "
                    f"{memory / GIB:.1f} GiB is free; use dtype=bfloat16 or a larger machine"
                )
        tiling = tiling_for(local[0].platform)
        parts = parts or choose_parts(work, arch, dtype, tiling, len(local), memory)
        mesh = devices.make_mesh(local, parts)
        return cls(place_decoder(read, arch, mesh, dtype), mesh, batch)

    def shapes_for(self, work: Workload) -> Shapes:
        local = self.mesh.devices.flatten().tolist()
        tiling = tiling_for(local[0].platform)
        memory = min(map(devices.free_memory, local))
        if local[0].platform == "cpu":
            memory //= len(local)
        split = Split(self.decoder.arch, self.mesh.shape[MODEL_AXIS])
        copies, budget = self.mesh.shape[devices.DATA_AXIS], int(memory * tiling.usable)
        return choose_shapes(work, split, self.decoder.dtype, tiling, copies, budget, self.batch)

    def run(
        self, prompts: Sequence[np.ndarray], generation: Generation | None = None
    ) -> Iterator[Outcome]:
        if not prompts:
            return
        work = Workload.of(prompts, generation.sampling.max_new_tokens if generation else 0)
        try:
            yield from stream(self.decoder, self.mesh, self.shapes_for(work), prompts, generation)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise ModelError(
                "a device ran out of memory; lower batch.prompts or batch.slots, or raise mesh.model"
            ) from error


class Model:
    """Made by `load`. A prompt is a list of chat messages, a string, or a list of token ids."""

    def __init__(self, checkpoint: Checkpoint, chat: Chat, runner: Runner) -> None:
        self._checkpoint, self._chat, self._runner = checkpoint, chat, runner

    def pool(self, prompts: Sequence[Prompt]) -> np.ndarray:
        """Hidden states averaged over each prompt's tokens: [prompts, layers + 1, width], float32."""
        tokens, arch = self._chat.encode(prompts), self._runner.decoder.arch
        pooled = np.empty((len(tokens), arch.layers + 1, arch.width), np.float32)
        for outcome in self._runner.run(tokens):
            pooled[outcome.index] = outcome.pooled
        return pooled

    def generate(
        self,
        prompts: Sequence[Prompt],
        max_new_tokens: int = Sampling.max_new_tokens,
        temperature: float = Sampling.temperature,
        top_k: int = Sampling.top_k,
        top_p: float = Sampling.top_p,
        repetition_penalty: float = Sampling.repetition_penalty,
        seed: int = 0,
        preset: str = Sampling.preset,
    ) -> list[Reply]:
        """One reply a prompt. Its random draws depend on the seed and its place in the list."""
        sampling = Sampling(temperature, top_k, top_p, repetition_penalty, max_new_tokens, preset)
        check_seed(seed)
        tokens = self._chat.encode(prompts)
        if not max_new_tokens:
            return [Reply("", [], False) for _ in tokens]
        generation = Generation(
            sampling.resolve(self._checkpoint.generation_config),
            self._chat.stop_tokens,
            np.array([(seed, index, 0) for index in range(len(tokens))], np.uint32),
        )
        replies = {
            outcome.index: Reply(self._chat.decode(outcome.tokens), outcome.tokens, outcome.finished)
            for outcome in self._runner.run(tokens, generation)
        }
        return [replies[index] for index in range(len(tokens))]


def load(
    name: str | os.PathLike[str],
    dtype: str = "auto",
    *,
    mesh_model: int = 0,
    batch_prompts: int = 0,
    batch_slots: int = 0,
) -> Model:
    """Loads a hub id (`org/name`, `org/name@revision`), a folder or a converted checkpoint.

    The keywords mean what the config fields `mesh.model`, `batch.prompts` and `batch.slots` do.
    """
    if min(mesh_model, batch_prompts, batch_slots) < 0:
        raise UsageError("mesh_model, batch_prompts and batch_slots must be 0 (automatic) or more")
    devices.request_cpu_devices()
    resolved = devices.resolve_dtype(dtype, jax.default_backend())
    devices.check_parts(jax.local_device_count(), mesh_model)
    batch = BatchOptions(batch_prompts, batch_slots)
    try:
        checkpoint = locate(os.fspath(name))
        chat = Chat(checkpoint)
        arch, read = checkpoint.open_weights()
        runner = Runner.place(arch, read, resolved, mesh_model, batch, _TYPICAL_WORK)
    except ModelError as error:
        raise ModelError(f"{name}: {error}") from error
    return Model(checkpoint, chat, runner)
