"""Prices a whole study on a GPU that need not be here, or times it. See docs/performance.md.

The engine's own scheduler runs against a device that only counts, and the gauge prices each call.
With --measure it runs on the device at hand, with random weights. Either way, each response stops
at a length that was drawn beforehand.
"""

import argparse
import collections
import dataclasses
import functools
import gc
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from permsnr_jax.backend import Aids, Generation, Request, Workload, in_streams, workload
from permsnr_jax.config.fields import ATTENTIONS, Sampling
from permsnr_jax.config.paper import paper_models
from permsnr_jax.config.reading import load_config, validated
from permsnr_jax.engine.decode import Rows
from permsnr_jax.engine.driver import Driver
from permsnr_jax.engine.hardware import Hardware
from permsnr_jax.engine.memory import request_gpu_memory
from permsnr_jax.engine.plan.compiled import Compiled, compile_run
from permsnr_jax.engine.plan.prediction import Gauge
from permsnr_jax.engine.plan.topologies import CARDS, find_target
from permsnr_jax.engine.prefill import Measured
from permsnr_jax.engine.runner import Runner
from permsnr_jax.engine.shapes import PAGES_IN_TRANSIT, Shapes
from permsnr_jax.engine.stream import Generating
from permsnr_jax.engine.tree import Tree
from permsnr_jax.models.architecture import Architecture
from permsnr_jax.models.catalog import rough_tokens, short_name
from permsnr_jax.models.families import read_architecture
from permsnr_jax.models.placement import Split
from permsnr_jax.models.sources.twin import random_reader
from permsnr_jax.study.study import Study
from permsnr_jax.tasks.draws import repeated_prompts
from permsnr_jax.tasks.problem import Setting

MEDIAN_LENGTH = 350
SIGMA = 0.5
RUNAWAY_SHARE = 0.02
HOST_LINK = 25e9  # bytes a second, for the pages of paused responses
DTYPE = jnp.dtype("bfloat16")
STOP = 1
EXPERTS = {  # transformers' defaults give the rest
    "Qwen/Qwen3-30B-A3B": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "head_dim": 128,
        "norm_topk_prob": True,
    },
    "openai/gpt-oss-20b": {
        "model_type": "gpt_oss",
        "num_hidden_layers": 24,
        "num_local_experts": 32,
    },
}

Stream = list[list[Request]]  # each setting's


class Stopping:
    """Stands before a driver, and gives the scheduler tokens that stop at the drawn lengths."""

    def __init__(self, driver: Any, shapes: Shapes, lengths: np.ndarray) -> None:
        self._driver = driver
        self._shapes = shapes
        self._lengths = lengths

    def __getattr__(self, name: str) -> Any:
        return getattr(self._driver, name)

    def sample(self, per_copy: Sequence[Rows]) -> tuple[Any, None]:
        (rows,) = per_copy
        shapes = self._shapes
        sampled = self._driver.sample(per_copy)[0]
        steps = rows.step[:, None] + np.arange(shapes.platform.steps)
        tokens = np.zeros((shapes.slots, shapes.platform.steps), np.int32)
        tokens[: len(steps)] = STOP * (steps >= self._lengths[rows.identity[:, 1], None])

        class Awaited:
            def __array__(self, *_: Any, **__: Any) -> np.ndarray:
                np.asarray(sampled)  # the host waits for the device just where a run's does
                return tokens

        return Awaited(), None


class Counter:
    """In the driver's place."""

    copies = 1

    def __init__(self, gauge: Gauge, compiled: Callable[..., Compiled], prompts: int) -> None:
        self._gauge = gauge
        self._compiled = compiled
        self.paused_pages = 0
        self.live_shares: list[float] = []  # of the rows, in each round before the tail
        self._waiting = prompts
        self._part = "sampling"
        self.seconds: dict[str, float] = dict.fromkeys(("prompts", "sampling", "tail"), 0.0)

    def forward(self, trees: Sequence[Tree], fills: Any) -> Measured:
        nodes = int(trees[0].used[0])
        self.seconds["prompts"] += self._gauge.forward(self._compiled(nodes=nodes).modules, nodes)
        self._waiting -= int((trees[0].spans[:, 0, 1] > 0).sum())
        self._part = "sampling" if self._waiting else "tail"
        return Measured(np.zeros((self._gauge.shapes.prompts, 1, 1, 1)), None)

    def sample(self, per_copy: Sequence[Rows]) -> tuple[None, None]:
        (rows,) = per_copy
        modules = self._compiled((len(rows.token), len(rows.ownership.owner))).modules
        self.seconds[self._part] += self._gauge.round(modules, (rows.ownership.pages > 0).sum())
        if self._waiting:
            self.live_shares.append(np.mean(rows.steps > 0))
        return None, None

    def move(self, moves: Sequence[Sequence[Any]]) -> None:
        self._transfer(len(moves[0]), "take_pages", "put_pages")

    def save(self, copy: int, pages: Sequence[int]) -> None:
        self.paused_pages += len(pages)
        self._transfer(len(pages), "take_pages")

    def restore(self, copy: int, pages: Sequence[int], saved: Any) -> None:
        self._transfer(len(pages), "put_pages")

    def _transfer(self, pages: int, *programs: str) -> None:
        gauge = self._gauge
        modules = self._compiled().modules
        per_transit = sum(gauge.seconds(modules[name]) for name in programs)
        if len(programs) == 1:
            per_transit += (
                PAGES_IN_TRANSIT * gauge.shapes.page_bytes(gauge.split, DTYPE) / HOST_LINK
            )
        self.seconds[self._part] += -(-pages // PAGES_IN_TRANSIT) * per_transit


def random_weights(arch: Architecture, name: str, *form: Any) -> np.ndarray:
    """A large embedding keeps tokens' states apart, so that they spread over all the experts."""
    spread = 100 if arch.experts and name == "embedding" else 0.02
    return random_reader(arch, 0, spread, repeating=True)(name, *form)


def response_lengths(count: int, limit: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    lengths = np.minimum(rng.lognormal(np.log(MEDIAN_LENGTH), SIGMA, count).round(), limit)
    return np.where(rng.random(count) < RUNAWAY_SHARE, limit, lengths).astype(int)


def repeats(setting: Setting, requests: list[Request], sampling: Sampling) -> list[Request]:
    """The sample that a run measures again, to test its rounding."""
    most = None if sampling.temperature == 0 else 1
    places = (p * len(setting.orderings) + o for p, o in sorted(repeated_prompts(setting, 0)))
    return [dataclasses.replace(requests[at], nudged=True, most_tokens=most) for at in places]


def generate(driver: Any, shapes: Shapes, stream: Stream, sampling: Sampling) -> int:
    """Returns the count of new tokens."""
    requests = [request for of_setting in stream for request in of_setting]
    limit = sampling.max_new_tokens
    lengths = np.concatenate([response_lengths(len(of_setting), limit) for of_setting in stream])
    identities = np.array([(0, index, 0) for index in range(len(requests))], np.uint32)
    stopping: Any = Stopping(driver, shapes, lengths)
    generation = Generation(sampling, (STOP,), identities)
    outcomes = Generating(stopping, shapes, requests, generation, 1 << 20).run()
    return sum(len(outcome.tokens) for outcome in outcomes)


def main(arguments: Sequence[str] | None = None) -> float:
    """Returns the seconds in all."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--card", default="h100", choices=CARDS)
    parser.add_argument("--attention", default="auto", choices=ATTENTIONS)
    parser.add_argument("--config", default="paper")
    parser.add_argument(
        "--models",
        nargs="+",
        default=list(paper_models()),
        choices=[*paper_models(), *EXPERTS],
        metavar="MODEL",
    )
    parser.add_argument("--measure", action="store_true", help="on the first device at hand")
    parser.add_argument("--set", nargs="+", default=[], metavar="FIELD=VALUE")
    flags = parser.parse_args(arguments)
    overrides = dict(field.split("=", 1) for field in flags.set)
    config = validated(load_config(flags.config), overrides)
    programs = set()
    sampling = config.sampling
    settings = Study.of(config).settings
    batch = dataclasses.replace(config.batch, attention=flags.attention)
    prompts = [[Request(rough_tokens(c)) for c in setting.conversations()] for setting in settings]
    streams = {
        " ".join(settings[index].name for index in stream): [
            part
            for index in stream
            for part in (prompts[index], repeats(settings[index], prompts[index], sampling))
            if part
        ]
        for stream in in_streams([(requests, None) for requests in prompts])
    }
    if flags.measure:
        request_gpu_memory()
    hardware = Hardware.at_hand(1) if flags.measure else find_target(flags.card).hardware

    def work(name: str) -> Workload:
        return workload(
            [r for of_setting in streams[name] for r in of_setting], sampling.max_new_tokens
        )

    @functools.cache
    def price(arch: Architecture, name: str) -> tuple[dict[str, float], int]:
        suited = hardware.with_attention(flags.attention, Split(arch), DTYPE, True, planning=True)
        mesh = suited.mesh_for(arch, DTYPE, work(name), 1)
        shapes = suited.shapes_for(arch, DTYPE, work(name), mesh, batch)
        programs.update((arch, shapes, extent) for extent in ("prompts", *shapes.extents()))

        compiled = functools.cache(
            functools.partial(compile_run, arch, DTYPE, mesh, shapes, sampling)
        )
        gauge = Gauge(CARDS[flags.card], Split(arch), DTYPE, shapes)
        counter = Counter(gauge, compiled, work(name).prompts)
        tokens = generate(counter, shapes, streams[name], sampling)
        live = np.mean(counter.live_shares or 0)
        print(
            f"  {shapes.slots} slots, {live:.0%} of rows live, {counter.paused_pages} pages paused"
        )
        return counter.seconds, tokens

    def measure(arch: Architecture, name: str) -> tuple[dict[str, float], int]:
        gc.collect()  # the last model's weights go before this one's come
        read = functools.partial(random_weights, arch)
        start = time.perf_counter()
        generation = Generation(sampling, (), np.zeros(0))
        centres = np.zeros((arch.layers, arch.kv_heads * arch.head_width), np.float32)
        aids = Aids(stream=([*itertools.chain(*streams[name])], generation), centres=centres)
        runner = Runner.place(arch, read, DTYPE, work(name), 1, batch, hardware, aids)
        shapes = runner.hardware.shapes_for(arch, DTYPE, work(name), runner.mesh, batch)
        programs.update((arch.as_compiled(), shapes, e) for e in ("prompts", *shapes.extents()))
        (driver := Driver(runner.stacks, runner.mesh, shapes, sampling)).idle()
        kind = "the kernel" if shapes.platform.kernel else "XLA"
        begun = time.perf_counter()
        print(f"  {begun - start:.0f} s to load and compile, with {kind} and {shapes.slots} slots")
        tokens = generate(driver, shapes, streams[name], sampling)
        return {"with the host's work": time.perf_counter() - begun}, tokens

    total = collections.Counter[str]()
    device = hardware.devices[0].device_kind
    print(
        f"Measured on {device}," if flags.measure else f"Predicted for {flags.card},", "in seconds:"
    )
    for model, name in itertools.product(flags.models, streams):
        arch = read_architecture(EXPERTS.get(model) or paper_models()[model]["config"])
        seconds, tokens = measure(arch, name) if flags.measure else price(arch.as_compiled(), name)
        total.update(seconds)
        parts = ", ".join(f"{part} {value:.1f}" for part, value in seconds.items())
        whole = sum(seconds.values())
        rate = f"{tokens / whole:,.0f} of {tokens:,} new tokens a second"
        print(f"{short_name(model)} {name}: {whole:.1f} ({parts}); {rate}", flush=True)
    parts = ", ".join(f"{name} {value / 60:.1f}" for name, value in total.items())
    print(f"In all {total.total() / 60:.1f} minutes ({parts}), and {len(programs)} large programs.")
    return total.total()


if __name__ == "__main__":
    main()
