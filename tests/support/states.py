"""Pooled states with a known signal."""

import numpy as np


def simulate(rng, effects, problems):
    """States whose within-ordering variance is 1 a dimension: 0.64 by problem, 0.36 by prompt."""
    by_problem = 0.8 * rng.standard_normal((problems, 1, *effects.shape[1:]))
    return (effects + by_problem + 0.6 * rng.standard_normal((problems, *effects.shape))).astype(
        np.float32
    )
