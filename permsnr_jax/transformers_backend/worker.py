"""One model, in a process of its own."""

import hashlib
import inspect
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
import transformers

from permsnr_jax.backend import NOT_FINITE_FIX, Generation, Outcome, Request
from permsnr_jax.config.fields import Sampling
from permsnr_jax.errors import ModelError, one_line
from permsnr_jax.transformers_backend import loading, method

_PROBE_TOKENS = 8


class Worker:
    def load(self, *checkpoint: Any) -> tuple[int, int, bool]:
        """Returns the parameter count, the usual batch size, and the result of `_responses_mix`."""
        self._model = loading.load(*checkpoint)
        self._trims = "logits_to_keep" in inspect.signature(self._model.forward).parameters
        self._probe()
        return (
            self._model.num_parameters(),
            64 if method.DEVICE == "cuda" else 16,
            self._responses_mix(),
        )

    def _responses_mix(self) -> bool:
        """Whether a step of sampling depends on the other rows of its batch, as RWKV's does."""

        def last_logits(*starts: int) -> torch.Tensor:
            tokens, mask = method.padded([range(n, n + _PROBE_TOKENS) for n in starts], "left")
            config = transformers.GenerationConfig(
                max_new_tokens=2, pad_token_id=0, output_logits=True, return_dict_in_generate=True
            )
            output = self._model.generate(tokens, attention_mask=mask, generation_config=config)
            return output.logits[-1][-1].float()

        alone = last_logits(3)
        try:
            return bool((last_logits(20, 3) - alone).norm() > self._rounding * alone.norm())
        except RuntimeError:
            return True

    @property
    def _rounding(self) -> float:
        return 30 * torch.finfo(self._model.dtype).eps + 1e-4

    def _probe(self) -> None:
        """Refuses a model whose states are not one vector per token, or depend on later tokens."""
        stem = list(range(3, 3 + _PROBE_TOKENS))
        prompts = [[*stem, 1], [*stem, 2]]
        spans = np.array([[(0, _PROBE_TOKENS)]] * 2)
        try:
            first, second = method.pool(self._model, prompts, spans)[:, 1]
        except (RuntimeError, TypeError) as error:
            raise ModelError(
                f"it gives no states to pool ({one_line(error, 150)}); use another model"
            ) from error
        if np.linalg.norm(first - second) > self._rounding * np.linalg.norm(first):
            raise ModelError("its tokens see later ones; use a causal model")
        # An embedding does not depend on the tokens before it.
        prompts = [[*stem, 1], [*stem[::-1], 1]]
        spans = np.array([[(len(stem), len(stem) + 1)]] * 2)
        first, second = method.pool(self._model, prompts, spans)[:, 1, 0]
        self._lacks_embedding = bool(np.linalg.norm(first - second) > 1e-6 * np.linalg.norm(first))

    def run(
        self, requests: Sequence[Request], generation: Generation | None, context: int
    ) -> list[Outcome]:
        """All prompts must have the same length, and so must any responses being continued."""
        prompts = [request.tokens.tolist() for request in requests]
        spans = np.array([request.spans for request in requests]) if requests[0].spans else None
        pooled = method.pool(
            self._model, prompts, spans, self._lacks_embedding, **self._last_logits(1)
        )
        if not (finite := np.isfinite(pooled).all((0, 1, 3))).all():
            raise ModelError(
                f"hidden states are not finite at layer {finite.argmin()}; {NOT_FINITE_FIX}"
            )
        outcomes = [
            Outcome(i, pooled[i], self._scores(request)) for i, request in enumerate(requests)
        ]
        if generation is None:
            return outcomes
        begun = len(requests[0].response)
        sampling = generation.sampling
        left = min(sampling.max_new_tokens, max(context - len(prompts[0]), 1)) - begun
        responses = method.generate(
            self._model,
            method.padded([request.sequences()[0].tolist() for request in requests], "left"),
            asdict(replace(sampling, temperature=0, max_new_tokens=left)),
            generation.stop_tokens,
            logits_processor=[Draw(sampling, generation.identities, len(prompts[0]))],
        )
        for outcome, request, more in zip(outcomes, requests, responses, strict=True):
            outcome.tokens = [*request.response, *more]
            outcome.finished = len(more) < left
        return outcomes

    def _last_logits(self, count: int) -> dict[str, int]:
        return {"logits_to_keep": count} if self._trims else {}

    @torch.inference_mode()
    def _scores(self, request: Request) -> list[float]:
        if not request.continuations:
            return []
        tokens, mask = method.padded(
            [sequence.tolist() for sequence in request.sequences()[1:]], "right"
        )
        targets, counted = method.padded([c.tolist() for c in request.continuations], "right")
        count = targets.shape[1]
        output = self._model(
            tokens, attention_mask=mask, use_cache=False, **self._last_logits(count)
        )
        logits = _finite(output.logits[:, -count:].to(method.DEVICE).float())
        return (
            (logits.log_softmax(-1).gather(2, targets[..., None])[..., 0] * counted).sum(1).tolist()
        )


class Draw(transformers.LogitsProcessor):
    """Samples a token and makes greedy decoding take it, as torch's draws depend on the batch."""

    def __init__(self, sampling: Sampling, identities: np.ndarray, prompt_length: int) -> None:
        self._sampling = sampling
        self._identities = identities
        self._start = prompt_length

    def __call__(self, tokens: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        sampling = self._sampling
        logits = _finite(logits)
        step = tokens.shape[1] - self._start
        if not sampling.temperature:
            return logits
        logits = (logits - logits.amax(-1, keepdim=True)) / sampling.temperature
        if sampling.top_k:
            logits = transformers.TopKLogitsWarper(sampling.top_k)(tokens, logits)
        if sampling.top_p < 1:
            logits = transformers.TopPLogitsWarper(sampling.top_p)(tokens, logits)
        cumulative = logits.double().softmax(-1).cumsum(-1)
        uniform = cumulative.new_tensor(
            [[_uniform(*identity, step)] for identity in self._identities]
        )
        reached = (cumulative >= uniform * cumulative[:, -1:]) & logits.isfinite()
        return torch.zeros_like(logits).scatter(1, reached.byte().argmax(-1, keepdim=True), 1.0)


def _uniform(*identity: int) -> float:
    digest = hashlib.sha256("/".join(map(str, identity)).encode()).digest()
    return int.from_bytes(digest[:6]) / 2**48


def _finite(logits: torch.Tensor) -> torch.Tensor:
    if not logits.amax(-1).isfinite().all():
        raise ModelError(f"logits are not finite; {NOT_FINITE_FIX}")
    return logits


_WORKER = Worker()


def answer(name: str, *arguments: Any) -> Any:
    """Its errors are of kinds that the parent can read without torch."""
    try:
        return getattr(_WORKER, name)(*arguments)
    except torch.OutOfMemoryError as error:
        raise MemoryError from error
    except Exception as error:
        cause = f"transformers fails ({type(error).__name__}: {one_line(error)})"
        raise ModelError(str(error) if isinstance(error, ModelError) else cause) from error
