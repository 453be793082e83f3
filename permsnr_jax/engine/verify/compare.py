"""How far the engine's results are from the reference's, and how far rounding would put them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from permsnr_jax.analysis.snr import EPSILON, permutation_snr
from permsnr_jax.backend import Outcome, Request
from permsnr_jax.config.fields import Sampling
from permsnr_jax.engine.runner import Runner
from permsnr_jax.engine.verify.reference import FLOAT32_BITS, Reference, compute
from permsnr_jax.errors import ModelError
from permsnr_jax.models.decoder import LOGIT_GROUP

# The reference runs a second time with its factors rounded to so many bits, which measures what
# rounding does to this very model. float32's leave room for sums in any order, and none for TF32.
_BITS = {"bfloat16": 8, "float32": 17}
_MARGIN = 5


@dataclass(frozen=True)
class Verdict:
    quantity: str
    error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return bool(self.error <= self.tolerance)  # NaN fails


def compare(
    runner: Runner,
    requests: Sequence[Request],
    outcomes: Sequence[Outcome],
    sampling: Sampling | None,
    orderings: int = 0,
) -> list[Verdict]:
    """The reference is fed the engine's tokens. With `orderings`, prompts go problem by problem."""

    pairs = zip(requests, outcomes, strict=True)
    outcomes = [replace(o, tokens=o.tokens[len(request.response) :]) for request, o in pairs]

    def references(bits: int) -> list[Reference]:
        fed = (o.tokens[: max(len(o.logits) - 1, 0)] for o in outcomes)
        return [
            Reference([*request.tokens, *request.response, *more], len(request.tokens), bits)
            for request, more in zip(requests, fed, strict=True)
        ]

    exact, coarse = references(FLOAT32_BITS), references(_BITS[runner.dtype.name])
    compute(runner.stacks, exact + coarse)
    for request, sequence in zip([*requests] * 2, exact + coarse, strict=True):
        sequence.logits = sequence.logits[len(request.response) :]

    def verdict(
        quantity: str, error: Callable[..., float], found: np.ndarray, *others: np.ndarray
    ) -> Verdict:
        expected, rounding = others
        return Verdict(quantity, error(found, expected), _MARGIN * error(rounding, expected))

    pooled = [np.stack([outcome.pooled[0] for outcome in outcomes])]
    pooled += [np.array([sequence.pooled for sequence in each]) for each in (exact, coarse)]
    verdicts = [verdict("pooled states", _relative, *pooled)]
    if orderings:
        verdicts.append(_snr_verdict(*(x.reshape(-1, orderings, *x.shape[1:]) for x in pooled)))
    if sampling is not None:
        kept = np.array([step for outcome in outcomes for step in outcome.logits])
        logits = [np.vstack([sequence.logits for sequence in each]) for each in (exact, coarse)]
        starts = np.arange(
            0, logits[0].shape[1], 1 if kept.shape == logits[0].shape else LOGIT_GROUP
        )
        best = (np.maximum.reduceat(each, starts, 1) for each in logits)
        verdicts.append(verdict("logits", _in_spreads, kept, *best))
        if sampling.repetition_penalty == 1:
            shortfall = max(map(_shortfall, outcomes, exact, [sampling] * len(exact)))
            verdicts.append(Verdict("tokens", shortfall, _MARGIN * _largest(*logits)))
    return verdicts


def confirm(
    runner: Runner,
    requests: Sequence[Request],
    outcomes: Sequence[Outcome],
    sampling: Sampling | None,
) -> None:
    """The short check, on results of the run itself."""
    for verdict in compare(runner, requests, outcomes, sampling):
        if not verdict.passed:
            raise ModelError(
                f"its {verdict.quantity} on this device differ from the CPU's by "
                f"{verdict.error:.1e}, where rounding allows {verdict.tolerance:.1e}; run "
                "--mode=check, and try another version of JAX or another dtype"
            )


def _relative(found: np.ndarray, expected: np.ndarray) -> float:
    """The worst vector's."""
    distance, length = (np.linalg.norm(x, axis=-1) for x in (found - expected, expected))
    return float((distance / length).max())


def _in_spreads(found: np.ndarray, expected: np.ndarray) -> float:
    """The worst step's root mean square, in standard deviations of the expected values."""
    return float(np.sqrt(np.square(found - expected).mean(-1) / expected.var()).max())


def _largest(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.abs(found - expected).max())


def _shortfall(outcome: Outcome, exact: Reference, sampling: Sampling) -> float:
    """How far any chosen token's logit lies below the lowest that top-k admits."""
    tokens, vocabulary = outcome.tokens[: len(exact.logits)], len(exact.logits[0])
    rank = min(sampling.top_k or vocabulary, vocabulary) if sampling.temperature else 1
    logits = exact.logits[: len(tokens)]
    lowest = np.partition(logits, -rank)[:, -rank]
    return float((lowest - logits[np.arange(len(tokens)), tokens]).max(initial=0))


def _snr_verdict(found: np.ndarray, exact: np.ndarray, coarse: np.ndarray) -> Verdict:
    """One rounding can leave the SNR right by luck, so its errors are tried with random signs."""
    signs = np.random.default_rng(0).choice([-1, 1], (16, 1, 1, *exact.shape[2:]))
    expected = _snr(exact)
    rounding = max(_largest(_snr(exact + each * (coarse - exact)), expected) for each in signs)
    return Verdict("SNR", _largest(permutation_snr(found), expected), _MARGIN * rounding)


def _snr(states: np.ndarray) -> np.ndarray:
    """Section 2.2, in float64."""
    return states.mean(0).var(0).sum(-1) / (states.var(0).mean(0).sum(-1) + EPSILON)
