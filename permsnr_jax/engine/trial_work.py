"""One layer's attention on random data, as `kernel_trial` compares and times it."""

import functools
import math
import timeit
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from permsnr_jax.backend import Request
from permsnr_jax.config.fields import Sampling
from permsnr_jax.engine import fused, pages, tree_attention
from permsnr_jax.engine.platforms import GPU
from permsnr_jax.engine.shapes import Shapes
from permsnr_jax.engine.tables import make_rows
from permsnr_jax.engine.tree import build_tree
from permsnr_jax.models.decoder import NO_WINDOW

POOL_BYTES = 512 << 20  # far more than the card's cache, and less than the run leaves free
_PREFIX = 70
_LONGEST = 800
_WINDOWS = NO_WINDOW, 150, 2  # in the last, one wrong key cannot hide among many

Attention = Callable[[Any], jax.Array]  # from a window to each head's output


class Heads(NamedTuple):
    """The attention heads on one device."""

    kv_heads: int
    group: int
    width: int
    cap: float


def measure(attend: Attention, interpreted: bool) -> tuple[np.ndarray, float]:
    """The results in each window, and the seconds that some calls take."""

    def run(*windows: int) -> list[jax.Array]:
        return jax.block_until_ready([attend(np.int32(window)) for window in windows])

    found = np.array(run(*_WINDOWS), np.float32)
    calls = 1 if interpreted else 20
    return found, min(timeit.repeat(lambda: run(*[NO_WINDOW] * calls), number=1, repeat=2))


def _normal(rng: np.random.Generator, *shape: int, scale: float = 1) -> Any:
    return (scale * rng.standard_normal(shape, np.float32)).astype(jnp.bfloat16)


class SamplingStep:
    """Rows of many lengths, whose pages lie scattered in the pool."""

    def __init__(self, heads: Heads, interpreted: bool) -> None:
        self._cap = heads.cap
        rng = np.random.default_rng(0)
        page = heads.kv_heads, GPU.page, heads.width
        room = POOL_BYTES // (4 * math.prod(page))
        lengths = rng.integers(1, _LONGEST, GPU.slots)
        lengths[:3] = _LONGEST // 2, 1, GPU.page
        ends = np.cumsum(-(-lengths // GPU.page))
        rows = max(int((ends < room).sum()), 3)
        owned = np.split(1 + rng.permutation(ends[rows - 1]), ends[: rows - 1])
        platform = replace(GPU, interpreted=interpreted)
        count = 1 + int(ends[rows - 1])
        self._shapes = Shapes(
            platform, 1, 0, _PREFIX, _LONGEST, 1, 0, 0, 0, rows, count, _LONGEST, False
        )
        tables = make_rows(list(map(list, owned)), _PREFIX, (rows, count), Sampling(), self._shapes)
        queries = _normal(rng, *heads[:3], rows, scale=2 / heads.width**0.5)
        pool = pages.Pool(_normal(rng, 1, count, *page), _normal(rng, 1, count, *page))
        positions = np.int32(_PREFIX + lengths[:rows] - 1)
        self._arrays = jax.device_put((queries, pool, np.int32(0), tables.ownership, positions))

    def attention(self, on_trial: bool) -> Attention:
        shapes = replace(self._shapes, platform=replace(self._shapes.platform, kernel=on_trial))
        attend = jax.jit(functools.partial(pages.attend, cap=self._cap, shapes=shapes))
        return functools.partial(attend, *self._arrays)


class PromptTile:
    """The last tile of a tree whose prompts branch at many depths. It ends in padding."""

    def __init__(self, heads: Heads, interpreted: bool) -> None:
        self._implementation = fused.XLA if interpreted else fused.CUDNN
        rng = np.random.default_rng(0)
        self._platform = replace(GPU, tokens=1024) if interpreted else GPU
        tokens = self._platform.tokens
        stem = rng.integers(0, 1000, _LONGEST)
        # Each prompt adds at most 200 nodes, and no run of the tile lies within one prompt.
        shared = rng.integers(_PREFIX, _LONGEST - 200, (2 * tokens - _LONGEST) // 200)
        requests = [Request(np.r_[stem[:count], rng.integers(0, 1000, 200)]) for count in shared]
        shapes = Shapes(
            self._platform, len(shared), 832, _PREFIX, _LONGEST, 1, 0, 1, 0, 0, 0, 0, False
        )
        tree = build_tree(requests, shapes)
        self._used = int(tree.used[0]) - tokens
        queries = _normal(rng, *heads[:3], tokens, scale=2 / heads.width**0.5)
        keys_values = _normal(rng, 2, heads.kv_heads, shapes.nodes, heads.width)
        self._arrays = jax.device_put((queries, keys_values, tree, np.int32(tokens)))

    def attention(self, on_trial: bool) -> Attention:
        platform = replace(self._platform, fused=self._implementation if on_trial else "")
        whole_tile = functools.partial(tree_attention.attend, cap=0, platform=platform)

        @jax.jit
        def attend(*arrays: Any) -> jax.Array:
            found = whole_tile(*arrays)
            # The values of padding nodes are arbitrary, but must be finite.
            return jnp.where(jnp.isfinite(found).all(), found[..., : self._used], jnp.nan)

        return functools.partial(attend, *self._arrays)
