"""Permutation SNR (paper 2.2)."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from permsnr_jax.analysis.by_layer import Statistic, compute
from permsnr_jax.analysis.stories import StoryStates
from permsnr_jax.errors import UsageError
from permsnr_jax.io.layers import States

EPSILON = 1e-8


class SnrTerms(NamedTuple):
    between: np.ndarray  # [layers]
    within: np.ndarray

    @property
    def ratio(self) -> np.ndarray:
        return self.between / (self.within + EPSILON)


def centred(states: Float[Array, "problems orderings width"]) -> Array:
    """Removes the states' shared offset, which dwarfs their spread and would swamp the squares."""
    states = states - states[:1, :1]  # exact for nearby values, which a mean is not
    return states - states.mean((0, 1), keepdims=True)


@jax.jit
def layer_terms(states: Float[Array, "problems orderings width"]) -> tuple[Array, Array]:
    """The between and within terms."""
    states = centred(states)
    centres = states.mean(0, keepdims=True)
    between = jnp.square(centres - centres.mean(1, keepdims=True)).sum(-1).mean()
    return between, jnp.square(states - centres).sum(-1).mean()


def left_out_snr(states: StoryStates) -> tuple[Any, Any]:
    """One layer's SNR: whole, and without each story."""
    means, scatter, weights = states
    means = means - means[:1, :1]
    centres = (weights[:, None, None] * means).sum(0, keepdims=True)
    spread = means - centres
    centres = centres - centres.mean(1, keepdims=True)
    distances = (spread**2).sum(-1)
    between = (centres[0] ** 2).sum(-1)
    within = weights[:, None] * (distances + scatter)

    odds = weights / (1 - weights)  # without a story, the centres move by so much of its spread
    moved = centres - odds[:, None, None] * (spread - spread.mean(1, keepdims=True))
    others = (within.sum(0).mean() - within.mean(1)) / (1 - weights) - odds**2 * distances.mean(1)
    return (
        between.mean() / (within.sum(0).mean() + EPSILON),
        (moved**2).sum(-1).mean(-1) / (others + EPSILON),
    )


class Terms(Statistic):
    """Of a function that gives one layer's between and within terms."""

    def add(self, found: Any) -> None:
        if not np.isfinite(found).all():
            layer = len(self.layers)
            raise UsageError(f"states are not finite at layer {layer}; remove NaN and infinities")
        super().add(found)

    def result(self) -> SnrTerms:
        return SnrTerms(*np.array(self.layers, np.float64).T)


def terms_from(first: int, layer: np.ndarray) -> tuple[Array, Array]:
    """For the orderings from `first` on."""
    layer = layer[:, first:]
    if layer.dtype == np.float64:  # centred first, or the cast would drop the spread's digits
        layer = layer - layer[0, 0]
    return layer_terms(np.asarray(layer, np.float32))


def snr_terms(states: States) -> SnrTerms:
    compute(states, terms := Terms(functools.partial(terms_from, 0)))
    return terms.result()


def permutation_snr(states: Any) -> np.ndarray:
    """SNR by layer, from NumPy, JAX or CPU torch states [problems, orderings, layers, width].

    The paper's single number is the mean of the result.
    """
    array = _as_numpy(states)
    if array.ndim != 4 or not array.size:
        hint = (
            "for model.pool's result use .reshape(problems, orderings, *pooled.shape[1:]), and "
            "for a single layer use [:, :, None]"
            if array.ndim == 3
            else "average over tokens first, and leave no axis empty"
        )
        raise UsageError(
            f"states have shape {array.shape}, not [problems, orderings, layers, width]; {hint}"
        )
    if min(array.shape[:2]) < 2:
        raise UsageError(
            f"states have shape {array.shape}, and an SNR compares problems and orderings; "
            "give two or more of each"
        )
    return snr_terms(array).ratio


def _as_numpy(states: Any) -> np.ndarray:
    if hasattr(states, "detach"):  # torch, which NumPy refuses with gradients or in bfloat16
        states = states.detach().cpu()
        states = states.float() if states.element_size() < 4 else states
    try:
        array = np.asarray(states)
    except ValueError as error:
        raise UsageError("states are ragged; give every problem the same orderings") from error
    if not (jnp.issubdtype(array.dtype, jnp.floating) or array.dtype.kind in "iu"):
        raise UsageError(f"states have dtype {array.dtype}; give real numbers")
    return array
