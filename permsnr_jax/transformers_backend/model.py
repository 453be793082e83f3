"""transformers as a study's back end.

Each model has a process of its own: torch is then never loaded beside JAX, and all of a GPU's
memory comes back when the model is done.
"""

import importlib
import itertools
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from permsnr_jax.backend import Generation, Loaded, OnWork, Outcome, Request, Steering
from permsnr_jax.config.fields import BatchOptions
from permsnr_jax.errors import ModelError
from permsnr_jax.io.child import Child, EndedError
from permsnr_jax.models.checkpoint import Checkpoint

_SORTED_TOGETHER = 500  # so that chunks are finished about in order


class TransformersModel:
    def __init__(self, checkpoint: Checkpoint, dtype: str, batch: BatchOptions) -> None:
        checkpoint.fetch()
        # Offline, transformers cannot fetch kernels, which are remote code.
        self._child = Child(_worker, {"HF_HUB_OFFLINE": "1"}, threads=1)
        weakref.finalize(self, self._child.close)
        files = [checkpoint.folder / name for name in checkpoint.weight_files]
        self._context = checkpoint.outline.context
        self._batch = batch
        try:
            loaded = self._call("load", checkpoint.config, files, dtype, checkpoint.lora)
        except MemoryError:
            raise ModelError("its weights do not fit the GPU; use dtype=bfloat16") from None
        self.parameters, self._usual_batch, self._responses_mix = loaded

    def steered(self, steering: Steering) -> Loaded:
        raise ModelError("interventions need the JAX back end")

    def run(
        self, requests: Sequence[Request], generation: Generation | None, on_work: OnWork = None
    ) -> Iterator[Outcome]:
        """A batch has one length, because padding on the left is not exact in every model."""
        size = (self._batch.slots if generation else self._batch.prompts) or self._usual_batch
        size = 1 if generation and self._responses_mix else size

        # Functions cannot be sent to the process.
        generation = generation and replace(generation, has_stopped=None)

        def kind(index: int) -> tuple[int, ...]:
            request = requests[index]
            return index // _SORTED_TOGETHER, len(request.tokens), len(request.response)

        for _, group in itertools.groupby(sorted(range(len(requests)), key=kind), kind):
            left = list(group)
            while batch := left[:size]:
                batch_generation = generation and replace(
                    generation, identities=generation.identities[batch]
                )
                try:
                    outcomes = self._call(
                        "run", [requests[i] for i in batch], batch_generation, self._context
                    )
                except MemoryError:
                    if not (size := len(batch) // 2):
                        raise ModelError("the GPU is out of memory; use dtype=bfloat16") from None
                    continue
                del left[: len(batch)]
                yield from (replace(outcome, index=batch[outcome.index]) for outcome in outcomes)

    def _call(self, name: str, *arguments: Any) -> Any:
        try:
            return self._child.call(_answer, name, *arguments)
        except EndedError as status:
            raise ModelError(
                f"its process ended with status {status}; check that torch works, "
                "and that the weights fit in memory"
            ) from None


def _worker() -> Any:
    """Only in the child, because it imports torch."""
    return importlib.import_module("permsnr_jax.transformers_backend.worker")


def _answer(name: str, *arguments: Any) -> Any:
    return _worker().answer(name, *arguments)
