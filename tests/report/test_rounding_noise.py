"""The tests of an order effect against rounding, on answers and states that are drawn."""

import dataclasses

import numpy as np
import pytest

from permsnr_jax.analysis.rounding import rounding_share
from permsnr_jax.report.measures import noise
from permsnr_jax.tasks.draws import repeated_prompts
from tests.support.null_studies import answers_of, setting_of


def p_value(rng, setting, affected):
    """A third of the problems are near a tie, which rounding decides."""
    shape = len(setting.problems), len(setting.orderings)
    tied = rng.random((shape[0], 1)) < 1 / 3
    chances = np.where(tied, rng.beta(0.5, 0.5, tied.shape), 1) * np.ones(shape)
    chances[:affected] = rng.random((affected, shape[1])) < 0.5
    first, again = (answers_of(setting, rng.random(shape) < chances, False) for _ in range(2))
    repeats = [
        again.rows[p * shape[1] + o] | {"problem": p, "ordering": o}
        for p, o in repeated_prompts(setting, 0)
    ]
    return noise.compute(dataclasses.replace(first, repeats=repeats)).matches.p


@pytest.mark.parametrize("orderings", [2, 12])
def test_rounding_alone_is_seldom_taken_for_an_effect(orderings):
    setting = setting_of("d2m4", 60, orderings=orderings)
    rng = np.random.default_rng(0)
    assert np.mean([p_value(rng, setting, 0) <= 0.05 for _ in range(100)]) <= 0.08
    assert np.median([p_value(rng, setting, 18) for _ in range(11)]) < 0.01


def test_the_share_is_that_of_the_noise_which_tells_orderings_apart():
    rng = np.random.default_rng(0)
    exact = rng.normal(size=(200, 1, 3, 16)) * np.ones((1, 2, 1, 1))
    first, again = exact + 0.1 * rng.normal(size=(2, *exact.shape))
    again += rng.normal(size=(200, 1, 3, 16))  # the same for both orderings
    places = np.argwhere(np.ones((200, 2)))
    assert rounding_share(first, places, again.reshape(-1, 3, 16)) == pytest.approx(0.01, rel=0.1)
