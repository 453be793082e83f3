"""transformers as a study's back end.

Each model has a process of its own: torch is then never loaded beside JAX, and all of a GPU's
memory comes back when the model is done.
"""

import itertools
import os
import pickle
import subprocess
import sys
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from permsnr_jax.backend import Generation, Loaded, Outcome, Request, Steering
from permsnr_jax.config.fields import BatchOptions
from permsnr_jax.errors import ModelError
from permsnr_jax.models.checkpoint import Checkpoint

_SORTED_TOGETHER = 500  # so that chunks are finished about in order


class TransformersModel:
    def __init__(self, checkpoint: Checkpoint, dtype: str, batch: BatchOptions) -> None:
        checkpoint.fetch()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "permsnr_jax.transformers_backend.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # Offline, transformers cannot fetch kernels, which are remote code.
            env=os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": os.pathsep.join(sys.path)},
        )
        weakref.finalize(self, _end, self._process)
        files = [checkpoint.folder / name for name in checkpoint.weight_files]
        self._context = checkpoint.outline.context
        self._batch = batch
        self._unanswered = 0
        try:
            loaded = self._call("load", checkpoint.config, files, dtype, checkpoint.lora)
        except MemoryError:
            raise ModelError("its weights do not fit the GPU; use dtype=bfloat16") from None
        self.parameters, self._usual_batch, self._responses_mix = loaded

    def steered(self, steering: Steering) -> Loaded:
        raise ModelError("interventions need the JAX back end")

    def run(self, requests: Sequence[Request], generation: Generation | None) -> Iterator[Outcome]:
        """A batch has one length, because padding on the left is not exact in every model."""
        size = (self._batch.slots if generation else self._batch.prompts) or self._usual_batch
        size = 1 if generation and self._responses_mix else size

        # Functions cannot be sent to the process.
        generation = generation and replace(generation, has_stopped=None, on_work=None)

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
        calls, answers = self._process.stdin, self._process.stdout
        assert calls and answers
        try:
            calls.write(pickle.dumps((name, arguments)))
            self._unanswered += 1
            calls.flush()
            while self._unanswered:  # more than one where the last call was interrupted
                answer = pickle.load(answers)
                self._unanswered -= 1
        except (EOFError, BrokenPipeError) as error:
            raise ModelError(
                f"its process ended with status {self._process.wait()}; check that torch works, "
                "and that the weights fit in memory"
            ) from error
        if isinstance(answer, Exception):
            raise answer
        return answer


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.communicate()
