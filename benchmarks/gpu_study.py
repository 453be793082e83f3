"""Prices a whole study on a GPU that need not be here. See docs/performance.md.

The engine's own scheduler runs against a device that only counts, and the gauge prices each call.
"""

import argparse
import collections
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from permsnr_jax.backend import Generation, Request, workload
from permsnr_jax.config.fields import ATTENTIONS, Sampling
from permsnr_jax.config.paper import paper_models
from permsnr_jax.config.reading import load_config, validated
from permsnr_jax.engine.decode import Rows
from permsnr_jax.engine.plan.compiled import compile_run
from permsnr_jax.engine.plan.hlo import Module
from permsnr_jax.engine.plan.prediction import Gauge
from permsnr_jax.engine.plan.topologies import CARDS, find_target
from permsnr_jax.engine.prefill import Measured
from permsnr_jax.engine.shapes import PAGES_IN_TRANSIT
from permsnr_jax.engine.stream import Generating
from permsnr_jax.engine.tree import Tree
from permsnr_jax.models.catalog import rough_tokens, short_name
from permsnr_jax.models.families import read_architecture
from permsnr_jax.models.placement import Split
from permsnr_jax.study.settings import checked_settings

MEDIAN_LENGTH, SIGMA, RUNAWAY_SHARE = 350, 0.5, 0.02
HOST_LINK = 25e9  # bytes a second, for the pages of paused responses
DTYPE, STOP = jnp.dtype("bfloat16"), 1

Modules = Callable[[tuple[int, int] | None], Mapping[str, Module]]  # by sampling's extent


class Counter:
    """In the driver's place. Each response stops at a length that was drawn beforehand."""

    copies = 1

    def __init__(self, gauge: Gauge, modules: Modules, lengths: np.ndarray) -> None:
        self._gauge, self._modules, self._lengths = gauge, modules, lengths
        self._waiting, self._part = len(lengths), "sampling"
        self.seconds: dict[str, float] = dict.fromkeys(("prompts", "sampling", "tail"), 0.0)

    def forward(self, trees: Sequence[Tree], fills: Any) -> Measured:
        self.seconds["prompts"] += self._gauge.forward(self._modules(None), int(trees[0].used[0]))
        self._waiting -= int((trees[0].spans[:, 0, 1] > 0).sum())
        self._part = "sampling" if self._waiting else "tail"
        return Measured(np.zeros((self._gauge.shapes.prompts, 1, 1, 1)), None)

    def sample(self, per_copy: Sequence[Rows]) -> tuple[np.ndarray, None]:
        (rows,), shapes = per_copy, self._gauge.shapes
        modules = self._modules((len(rows.token), len(rows.ownership.owner)))
        self.seconds[self._part] += self._gauge.round(modules, (rows.ownership.pages > 0).sum())
        steps = rows.step[:, None] + np.arange(shapes.platform.steps)
        tokens = np.zeros((shapes.slots, shapes.platform.steps), np.int32)
        tokens[: len(steps)] = STOP * (steps >= self._lengths[rows.identity[:, 1], None])
        return tokens, None

    def move(self, moves: Sequence[Sequence[Any]]) -> None:
        self._transfer(len(moves[0]), "take_pages", "put_pages")

    def save(self, pages: Sequence[Sequence[int]]) -> list[list[None]]:
        self._transfer(len(pages[0]), "take_pages")
        return [[None] * len(pages[0])]

    def restore(self, pages: Sequence[Sequence[int]], saved: Any) -> None:
        self._transfer(len(pages[0]), "put_pages")

    def _transfer(self, pages: int, *programs: str) -> None:
        gauge, modules = self._gauge, self._modules(None)
        each = sum(gauge.seconds(modules[name]) for name in programs)
        if len(programs) == 1:
            each += PAGES_IN_TRANSIT * gauge.shapes.page_bytes(gauge.split, DTYPE) / HOST_LINK
        self.seconds[self._part] += -(-pages // PAGES_IN_TRANSIT) * each


def response_lengths(count: int, limit: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    lengths = np.minimum(rng.lognormal(np.log(MEDIAN_LENGTH), SIGMA, count).round(), limit)
    return np.where(rng.random(count) < RUNAWAY_SHARE, limit, lengths).astype(int)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--card", default="h100", choices=CARDS)
    parser.add_argument("--attention", default="auto", choices=ATTENTIONS)
    parser.add_argument("--config", default="paper")
    parser.add_argument("--models", nargs="+", default=list(paper_models()), help="of the paper's")
    flags = parser.parse_args()
    config, target = validated(load_config(flags.config)), find_target(flags.card)
    limit, settings = config.sampling.max_new_tokens, checked_settings(config)
    prompts = {s.name: [Request(rough_tokens(c)) for c in s.conversations()] for s in settings}
    study = functools.reduce(operator.or_, (workload(own, limit) for own in prompts.values()))
    programs, total = set(), collections.Counter[str]()

    @functools.cache
    def price(arch: Any, setting: str) -> tuple[dict[str, float], int]:
        requests, split, sampling = prompts[setting], Split(arch), Sampling(max_new_tokens=limit)
        hardware = target.hardware.with_attention(flags.attention, split, DTYPE, on_trust=True)
        mesh, work = hardware.mesh_for(arch, DTYPE, study, 1), workload(requests, limit)
        shapes = hardware.shapes_for(arch, DTYPE, work, mesh, config.batch, study)
        programs.update((arch, shapes, each) for each in ("prompts", *shapes.extents()))

        @functools.cache
        def modules(extent: tuple[int, int] | None) -> Mapping[str, Module]:
            return compile_run(arch, DTYPE, mesh, shapes, sampling, (2, 2, 1), extent).modules

        gauge = Gauge(CARDS[flags.card], split, DTYPE, shapes)
        counter: Any = Counter(gauge, modules, response_lengths(len(requests), limit))
        identities = np.array([(0, index, 0) for index in range(len(requests))], np.uint32)
        generation = Generation(sampling, (STOP,), identities)
        outcomes = Generating(counter, shapes, requests, generation, 1 << 20).run()
        return counter.seconds, sum(len(outcome.tokens) for outcome in outcomes)

    print(f"Predicted for {flags.card}, in seconds of device work:")
    for model in flags.models:
        arch = read_architecture(paper_models()[model]["config"]).as_compiled()
        for setting in prompts:
            seconds, tokens = price(arch, setting)
            total.update(seconds)
            parts = ", ".join(f"{name} {value:.1f}" for name, value in seconds.items())
            whole = sum(seconds.values())
            rate = f"{tokens / whole:,.0f} of {tokens:,} new tokens a second"
            print(f"{short_name(model)} {setting}: {whole:.1f} ({parts}); {rate}", flush=True)
    parts = ", ".join(f"{name} {value / 60:.1f}" for name, value in total.items())
    print(f"In all {total.total() / 60:.1f} minutes ({parts}), and {len(programs)} large programs.")


if __name__ == "__main__":
    main()
