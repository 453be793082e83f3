"""What bfloat16 does to a model, by the plain model, and the centres that remove most of it."""

import numpy as np

from permsnr_jax.backend import Request, Rounding
from permsnr_jax.engine.verify.compare import BITS, relative_error
from permsnr_jax.engine.verify.plain_layer import FLOAT32_BITS
from permsnr_jax.engine.verify.plain_model import PlainRun, Weights, compute

_MOST_TOKENS = 1024


def probe(weights: Weights, prompt: np.ndarray, text: np.ndarray | None) -> Rounding:
    """Keys are centred on their mean over `text`, unless that would change a softmax.

    The weights keep those centres.
    """
    arch = weights.arch
    request = Request(prompt[:_MOST_TOKENS])
    exact, coarse = (PlainRun(request, (), bits) for bits in (FLOAT32_BITS, BITS["bfloat16"]))
    centring = None
    if text is not None and not (arch.score_cap or arch.sinks):
        centring = PlainRun(Request(text), (), FLOAT32_BITS)
    if (stored := weights.as_stored()) is weights:
        compute(weights, [exact, coarse], centring)
    else:
        compute(stored, [exact])
        compute(weights, [coarse], centring)
    return Rounding(relative_error(coarse.pooled, exact.pooled), weights.centres)
