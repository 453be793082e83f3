"""How far the engine's results are from the plain model's, and how much rounding can explain."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy import special

from permsnr_jax.analysis.by_layer import on_cpu
from permsnr_jax.analysis.snr import EPSILON, snr_terms
from permsnr_jax.backend import Generation, Outcome, Request, Steering
from permsnr_jax.engine.sampler import draw
from permsnr_jax.engine.verify.experts import ExpertOutputs, beside_plain
from permsnr_jax.engine.verify.plain_layer import FLOAT32_BITS
from permsnr_jax.engine.verify.plain_model import PlainRun, Weights, compute
from permsnr_jax.models.checkpoint import Checkpoint
from permsnr_jax.models.decoder import LOGIT_GROUP

# The plain model runs a second time with its factors rounded to this many bits, to measure what
# rounding does to this model. float32's 17 bits allow for sums in any order, but not for TF32.
BITS = {"bfloat16": 8, "float32": 17}
_MARGIN = 5
_SEVERAL = 4  # prompts


@dataclass(frozen=True)
class Verdict:
    quantity: str
    error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return bool(self.error <= self.tolerance)  # NaN fails


class Source(NamedTuple):
    """How the engine came by its weights."""

    checkpoint: Checkpoint
    seed: int
    dtype: np.dtype
    centres: np.ndarray | None = None
    steering: Steering | None = None

    def weights(self) -> Weights:
        arch, read = self.checkpoint.open_weights(self.seed)
        return Weights(arch, read, self.dtype, self.steering, self.centres)


class Sample(NamedTuple):
    """Some of what the engine computed."""

    pairs: Sequence[tuple[Request, Outcome]]
    generation: Generation | None
    experts: ExpertOutputs | None


def verify(source: Source, sample: Sample) -> str:
    """The self-check, which needs no device. Returns what is wrong, if anything is."""
    with source.checkpoint.unchanged():
        verdicts = compare(source.weights(), sample)
    for verdict in verdicts:
        if not verdict.passed:
            return (
                f"its {verdict.quantity} on this device differ from the CPU's by "
                f"{verdict.error:.1e}, where rounding allows {verdict.tolerance:.1e}"
            )
    return ""


def compare(weights: Weights, sample: Sample, orderings: int = 0) -> list[Verdict]:
    """The plain model is fed the engine's tokens. With `orderings`, prompts come by problem."""
    pairs, generation, experts = sample
    outcomes = [outcome for _, outcome in pairs]
    bits = BITS[weights.dtype.name]
    exact, coarse = (
        [PlainRun(r, o.tokens[len(r.response) :][: max(len(o.logits) - 1, 0)], n) for r, o in pairs]
        for n in (FLOAT32_BITS, bits)
    )
    compute(weights, exact + coarse)

    pooled = [
        np.stack([result.pooled for result in results], 1) for results in (outcomes, exact, coarse)
    ]
    first, *further = zip(*pooled, strict=True)
    verdicts = [_verdict("pooled states", relative_error, *first)]
    verdicts += _worst(
        [_verdict("further poolings", relative_error, *states) for states in further]
    )
    if experts:
        outputs = beside_plain(experts, weights, bits)
        verdicts.append(_verdict("experts' outputs", relative_error, *outputs))
    if orderings:
        verdicts.append(_snr_verdict(*(x.reshape(-1, orderings, *x.shape[1:]) for x in first)))
    scores = [
        _score_verdict(score, tokens, exact_logits, coarse_logits)
        for (request, outcome), exact_run, coarse_run in zip(pairs, exact, coarse, strict=True)
        for score, tokens, exact_logits, coarse_logits in zip(
            outcome.scores,
            request.continuations,
            exact_run.choice_logits,
            coarse_run.choice_logits,
            strict=True,
        )
    ]
    verdicts += _worst(_allowing_ties(scores, exact, coarse) if weights.arch.experts else scores)
    if generation is not None:
        kept = np.array([step for outcome in outcomes for step in outcome.logits])
        logits = [np.vstack([run.logits for run in runs]) for runs in (exact, coarse)]
        starts = np.arange(
            0, logits[0].shape[1], 1 if kept.shape == logits[0].shape else LOGIT_GROUP
        )
        best = (np.maximum.reduceat(plain_logits, starts, 1) for plain_logits in logits)
        verdicts.append(_verdict("logits", _in_spreads, kept, *best))
        penalty = generation.sampling.repetition_penalty
        slack = _MARGIN * _largest(*logits) * max(penalty, 1 / penalty)
        misses = (
            _token_miss(*pair, exact_run.logits, generation, slack)
            for pair, exact_run in zip(pairs, exact, strict=True)
        )
        verdicts.append(Verdict("tokens", max(misses), slack))
    return verdicts


def _verdict(
    quantity: str, error: Callable[..., float], found: np.ndarray, *others: np.ndarray
) -> Verdict:
    expected, rounding = others
    return Verdict(quantity, error(found, expected), _MARGIN * error(rounding, expected))


def _worst(verdicts: list[Verdict]) -> list[Verdict]:
    return sorted(verdicts, key=lambda v: (v.passed, -v.error / (v.tolerance or 1)))[:1]


def relative_error(found: np.ndarray, expected: np.ndarray) -> float:
    """The largest relative error of any vector. A vector pooled over no tokens has length zero."""
    distance, length = (np.linalg.norm(x, axis=-1) for x in (found - expected, expected))
    return float((distance / np.maximum(length, 1e-30)).max())


def _in_spreads(found: np.ndarray, expected: np.ndarray) -> float:
    """The worst step's root mean square, in standard deviations of the expected values."""
    return float(np.sqrt(np.square(found - expected).mean(-1) / expected.var()).max())


def _largest(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.abs(found - expected).max())


def _allowing_ties(
    scores: list[Verdict], exact: list[PlainRun], coarse: list[PlainRun]
) -> list[Verdict]:
    """A near tie in a router can tip at any token, so any score may err as the worst token does.

    Only a few can, so among several prompts the middle score gets no such allowance.
    """
    exact_rows, coarse_rows = (
        np.vstack([rows for run in runs for rows in (run.logits, *run.choice_logits)])
        for runs in (exact, coarse)
    )
    allowance = _MARGIN * float((coarse_rows - exact_rows).std(1).max())
    allowed = [replace(score, tolerance=score.tolerance + allowance) for score in scores]
    ranked = sorted(scores, key=lambda score: score.error / (score.tolerance or 1))
    return allowed + (ranked[len(ranked) // 2 :][:1] if len(exact) >= _SEVERAL else [])


def _score_verdict(found: float, tokens: np.ndarray, *logits: np.ndarray) -> Verdict:
    """A token's rounding error can be small by luck, so it counts as at least the typical one."""
    exact, coarse = (
        special.log_softmax(run_logits.astype(np.float64), -1) for run_logits in logits
    )
    at_tokens = (np.arange(len(tokens)), tokens)
    errors = np.abs(coarse - exact)
    rounding = np.maximum(errors[at_tokens], np.sqrt(np.square(errors).mean(-1)))
    tolerance = _MARGIN * float(rounding.sum())
    return Verdict("choice scores", float(abs(found - exact[at_tokens].sum())), tolerance)


def _token_miss(
    request: Request, outcome: Outcome, logits: np.ndarray, generation: Generation, slack: float
) -> float:
    """How far any token's logit lies from those of the ranks that its draw can reach.

    `slack` is how much the difference between two logits may be off.
    """
    sampling = generation.sampling
    begun = len(request.response)
    steps = np.arange(begun, begun + len(logits), dtype=np.int32)
    miss = 0.0
    with on_cpu():
        identities = generation.identities[[outcome.index] * len(steps)]
        draws = np.asarray(draw(jnp.asarray(identities), jnp.asarray(steps)))
    for step, uniform, step_logits in zip(
        steps[steps < len(outcome.tokens)], draws, logits, strict=False
    ):
        penalised = step_logits.astype(np.float64)
        seen = [*request.tokens, *outcome.tokens[:step]]
        penalised[seen] *= sampling.repetition_penalty ** -np.sign(penalised[seen])
        ranked = np.sort(penalised)[::-1][: sampling.top_k or None]
        first, last = 0, 0
        if sampling.temperature:
            mass = np.minimum(special.softmax(ranked / sampling.temperature).cumsum(), 1)
            odds = special.logit(mass)
            shift = slack / sampling.temperature
            least, most = uniform * sampling.top_p, min(uniform, sampling.top_p)
            if len(ranked) == len(penalised):  # without top-k, a draw goes by token, not by rank
                least, most = 0, sampling.top_p
            first = int((special.expit(odds + shift) < least - 1e-5).sum())
            last = min(int((special.expit(odds - shift) < most + 1e-5).sum()), len(ranked) - 1)
        chosen = penalised[outcome.tokens[step]]
        miss = max(miss, float(ranked[last] - chosen), float(chosen - ranked[first]))
    return miss


def _snr_verdict(found: np.ndarray, exact: np.ndarray, coarse: np.ndarray) -> Verdict:
    """One rounding can leave the SNR right by luck, so its errors are tried with random signs."""
    signs = np.random.default_rng(0).choice([-1, 1], (16, 1, 1, *exact.shape[2:]))
    expected = _snr(exact)
    rounding = max(_largest(_snr(exact + sign * (coarse - exact)), expected) for sign in signs)
    return Verdict("SNR", _largest(snr_terms(found).ratio, expected), _MARGIN * rounding)


def _snr(states: np.ndarray) -> np.ndarray:
    """Section 2.2, in float64."""
    return states.mean(0).var(0).sum(-1) / (states.var(0).mean(0).sum(-1) + EPSILON)
