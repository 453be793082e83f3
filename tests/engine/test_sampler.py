import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import permsnr_jax as ps
from permsnr_jax.config.fields import Sampling
from permsnr_jax.engine.sampler import NOT_FINITE, choose, draw
from tests.support import tiny


def filtered(logits, seen, sampling):
    """The distribution to sample from, by sorting, in float64."""
    penalty = sampling.repetition_penalty
    logits = np.where(seen, np.where(logits < 0, logits * penalty, logits / penalty), logits)
    order = np.argsort(-logits)[: sampling.top_k or None]
    weights = special.softmax(logits[order].astype(np.float64) / sampling.temperature)
    kept = np.searchsorted(np.cumsum(weights), sampling.top_p) + 1
    result = np.zeros(len(logits))
    result[order[:kept]] = weights[:kept] / weights[:kept].sum()
    return result


def assert_drawn_from(tokens, probabilities):
    counts = np.bincount(tokens, minlength=len(probabilities))
    assert not counts[probabilities == 0].any()
    common = probabilities * len(tokens) >= 5
    assert counts[probabilities * len(tokens) > 20].all()
    observed = np.append(counts[common], counts[~common].sum())
    expected = np.append(probabilities[common], probabilities[~common].sum()) * len(tokens)
    assert stats.chisquare(observed[expected > 0], expected[expected > 0]).pvalue > 1e-3


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(),
        Sampling(1.3, 5, 1.0, 1.4),
        Sampling(0.9, 0, 0.8),
        Sampling(1.0, 0, 1.0),
        Sampling(1.5, 7, 0.6, 1.3),
    ],
)
def test_choices_follow_the_filtered_distribution(sampling):
    rng, draws = np.random.default_rng(0), 6000
    logits, seen = rng.normal(0, 2, 2001).astype(np.float32), rng.random(2001) < 0.5
    identities = np.stack(
        np.broadcast_arrays(0, np.arange(draws) // 200, np.arange(draws) // 10 % 20), 1
    )
    uniform = draw(jnp.uint32(identities), jnp.arange(draws) % 10)
    tiled = (np.tile(row[:, None], draws) for row in (logits, seen))
    tokens = jax.jit(choose, static_argnums=3)(*tiled, uniform, sampling)
    assert_drawn_from(np.asarray(tokens), filtered(logits, seen, sampling))


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.0), Sampling(1.0, 0)])
def test_logits_that_are_not_finite_choose_no_token(sampling):
    logits = jnp.zeros((300, 3)).at[200].set(np.array([np.nan, np.inf, 99]))
    tokens = choose(logits, None, jnp.full(3, 0.5), sampling)
    assert tokens.tolist() == [NOT_FINITE, NOT_FINITE, 200]


@pytest.mark.slow
def test_a_models_samples_follow_its_logits(llama):
    from safetensors.numpy import load_file

    model = ps.load(llama)
    # Pooled over one token, the last level is the state that the head reads.
    logits = (
        load_file(llama / "model.safetensors")["model.embed_tokens.weight"]
        @ model.pool([[9]])[0, -1]
    )
    logits[[tiny.EOS, tiny.END_OF_TURN]] = -np.inf
    replies = model.generate([[9]] * 1500, max_new_tokens=1, temperature=1.5, top_k=12, top_p=0.9)
    tokens = [reply.tokens[0] for reply in replies]
    assert_drawn_from(tokens, filtered(logits, False, Sampling(1.5, 12, 0.9)))
    assert tokens != [
        r.tokens[0]
        for r in model.generate(
            [[9]] * 1500, max_new_tokens=1, temperature=1.5, top_k=12, top_p=0.9, seed=1
        )
    ]
