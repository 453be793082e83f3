"""A back end with no model, for tests that need hundreds of runs."""

import zlib

import numpy as np

from permsnr_jax.backend import Outcome
from permsnr_jax.models.placement import parameter_count


def _rng(*tokens):
    return np.random.default_rng(zlib.crc32(np.concatenate(tokens).astype(np.int32)))


class StandIn:
    dtype, chunk_prompts, helpers = "float32", 50, 0
    shape = (3, 5)  # layers and width

    def __init__(self, config):
        pass

    def describe(self):
        return {}

    def load(self, checkpoint, work, dtype, aids):
        self.parameters = parameter_count(checkpoint.architecture)
        return self

    def run(self, requests, generation, on_work=None):
        for index, request in enumerate(requests):
            prompt = request.tokens
            spans = [(0, len(prompt)), *request.spans]
            pooled = np.float32([_rng(prompt, span).normal(size=self.shape) for span in spans])
            scores = [-_rng(prompt, choice).random() for choice in request.continuations]
            outcome = Outcome(index, pooled, scores, list(request.response))
            while generation and len(outcome.tokens) < generation.sampling.max_new_tokens:
                token = _rng(prompt, outcome.tokens, generation.identities[index]).integers(380)
                if token in generation.stop_tokens:
                    outcome.finished = True
                    break
                outcome.tokens.append(int(token))
            yield outcome
