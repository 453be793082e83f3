"""Extraction and generation in steady state: the engine that a run uses, beside its peers."""

import dataclasses
import functools
import importlib.util
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from permsnr_jax.backend import Generation, workload
from permsnr_jax.bench.subject import real_subject, shaped_subject, useful_flops
from permsnr_jax.bench.timing import OURS, Contender, Limit, compile_seconds, take_turns
from permsnr_jax.config.fields import BatchOptions, Config
from permsnr_jax.engine.backend import environment
from permsnr_jax.engine.hardware import Hardware
from permsnr_jax.engine.intake import tree_sizes
from permsnr_jax.engine.mesh import DATA_AXIS, resolve_dtype
from permsnr_jax.engine.runner import Runner
from permsnr_jax.errors import ModelError, UsageError, one_line
from permsnr_jax.tasks.problem import Setting

PAPER = "paper's method"
TUNED = "tuned transformers"
CONTINUOUS = "continuous batching"

_WAYS = {"paper": PAPER, "tuned": TUNED, "continuous": CONTINUOUS}
_PEER_BATCHES: dict[str, dict[str, tuple[int, ...]]] = {
    "cpu": {"extraction": (1, 4, 16, 32), "generation": (8, 32, 128)},
    "cuda": {"extraction": (16, 64, 256), "generation": (64, 256)},
}
_AGREEMENT = {"float32": 1e-3, "bfloat16": 0.1}  # the largest relative difference that passes
_GREEDY_PROMPTS = 2
_GREEDY_TOKENS = 8


class Bench:
    def __init__(self, model: str, setting: Setting, config: Config, trace_folder: str) -> None:
        self._config = config
        self._options = config.bench
        self._trace_folder = trace_folder
        if max(config.bench.devices, default=0) > jax.local_device_count():
            raise UsageError(
                f"bench.devices asks for more than the {jax.local_device_count()} devices here"
            )
        self._dtype = resolve_dtype(config.dtype, jax.default_backend())
        make = shaped_subject if config.bench.shape else real_subject
        self._subject = make(model, setting, config, self._dtype)
        self._prompts = [request.tokens.tolist() for request in self._subject.requests]
        self._peers: Any = None
        self._ways = {_WAYS[way] for way in config.bench.peer_ways}
        self._notes: list[str] = []
        if self._ways and self._subject.load_peer and importlib.util.find_spec("torch"):
            from permsnr_jax.bench import peers

            self._peers = peers
        elif self._ways:
            self._notes.append(
                "No peers: they need the transformers extra and a Hugging Face checkpoint."
            )

    def measure(self) -> dict[str, Any]:
        subject = self._subject
        options = self._options
        generations: dict[str, Generation | None] = {}
        if "extraction" in options.parts:
            generations["extraction"] = None
        if "generation" in options.parts and subject.generation:
            generations["generation"] = subject.generation
        limit = Limit(self._dtype, self._peers)
        results, computed = self._on_all_devices(generations, limit)
        for count in options.devices:
            for part, generation in generations.items():
                results[part].append(self._on_devices(count, generation))
        return {
            "parts": results,
            "dtype": self._dtype.name,
            "prompts": len(self._prompts),
            "prompt_tokens": sum(map(len, self._prompts)),
            "computed_tokens": computed,
            **useful_flops(subject),
            "limit_readings": limit.readings,
            "paper_job": subject.paper_job if self._peers and PAPER in self._ways else None,
            "notes": self._notes,
            **environment(),
        }

    def _on_all_devices(
        self, generations: dict[str, Generation | None], limit: Limit
    ) -> tuple[dict[str, list[dict[str, Any]]], int]:
        """Each part's timings, and how many tokens a forward pass over the prompts computes."""
        subject = self._subject
        options = self._options
        runner = self._place(None)
        model = None
        if subject.load_peer and self._peers and generations:
            model = subject.load_peer(self._peers)
        results = {}
        for part, generation in generations.items():
            contenders = [self._ours(OURS, runner, generation)]
            for size in options.batches:
                swept = dataclasses.replace(runner, batch=BatchOptions(size, size))
                contenders.append(self._ours(f"{OURS}, batch {size}", swept, generation))
            if model is not None:
                contenders += (
                    self._generators(model, runner) if generation else self._extractors(model)
                )
            take_turns(contenders, options.rounds, limit.measure)
            if not generation:
                self._compare_pooled(contenders)
            if options.trace:
                with jax.profiler.trace(self._trace_folder):
                    contenders[0].run()
            results[part] = [contender.record() for contender in contenders]
        limit.measure()
        shapes = runner.shapes_for(subject.requests, None)
        trees = tree_sizes(subject.requests, runner.mesh.shape[DATA_AXIS], shapes)
        return results, sum(map(sum, trees))

    def _place(self, devices: int | None) -> Runner:
        subject = self._subject
        config = self._config
        work = workload(subject.requests, config.sampling.max_new_tokens)
        hardware = Hardware.at_hand(devices)
        return Runner.place(
            subject.arch, subject.read, self._dtype, work, config.mesh.model, config.batch, hardware
        )

    def _on_devices(self, count: int, generation: Generation | None) -> dict[str, Any]:
        contender = self._ours(f"{OURS}, {count} device(s)", self._place(count), generation)
        take_turns([contender], self._options.rounds, lambda: None)
        return contender.record()

    def _ours(self, name: str, runner: Runner, generation: Generation | None) -> Contender:
        requests = self._subject.requests

        def run() -> dict[str, Any]:
            outcomes = sorted(runner.run(requests, generation), key=lambda outcome: outcome.index)
            memory = runner.hardware.devices[0].memory_stats() or {}
            found = {"device_bytes": memory.get("peak_bytes_in_use")}
            if generation:
                return found | {"tokens": sum(len(outcome.tokens) for outcome in outcomes)}
            pooled = [outcome.pooled[0] for outcome in outcomes]
            return found | {"tokens": sum(map(len, self._prompts)), "pooled": pooled}

        shapes = runner.shapes_for(requests, generation)
        if generation and shapes.platform.least_pool:  # only a run tells which sizes it will need
            seconds = compile_seconds(run)
        else:
            seconds = compile_seconds(lambda: runner.warm_up(shapes, generation))
        return Contender(name, shapes.slots or shapes.prompts, run, seconds)

    def _fastest(
        self, name: str, part: str, model: Any, run: Callable[[Sequence[Any], int], dict[str, Any]]
    ) -> Contender:
        """A peer with the batch size, and the way of running experts, that do best in a trial."""

        def run_as(prompts: Sequence[Any], size: int, expert_way: str | None) -> dict[str, Any]:
            if expert_way:
                model.set_experts_implementation(expert_way)
            return run(prompts, size)

        asked = self._options.peer_batches or _PEER_BATCHES[self._peers.DEVICE][part]
        sizes = sorted({min(size, len(self._prompts)) for size in asked})
        expert_ways = self._peers.expert_ways(model) or (None,)
        rates = dict.fromkeys(itertools.product(sizes, expert_ways), 0.0)
        for size, expert_way in rates if len(rates) > 1 else ():
            trial = functools.partial(run_as, self._prompts[: max(size, 8)], size, expert_way)
            timed = Contender(f"trying {name}", size, trial).time_once()
            rates[size, expert_way] = timed["tokens"] / timed["seconds"]
        size, expert_way = max(rates, key=rates.__getitem__)
        return Contender(name, size, functools.partial(run_as, self._prompts, size, expert_way))

    def _extractors(self, model: Any) -> list[Contender]:
        def counted(pool: Any, prompts: Sequence[Any], size: int) -> dict[str, Any]:
            return {"tokens": sum(map(len, prompts)), "pooled": pool(model, prompts, size)}

        self._peers.paper_pool(model, self._prompts[:1], 1)  # a warm-up that reads the weights
        ways = {PAPER: self._peers.paper_pool, TUNED: self._peers.tuned_pool}
        return [
            self._fastest(name, "extraction", model, functools.partial(counted, pool))
            for name, pool in ways.items()
            if name in self._ways
        ]

    def _generators(self, model: Any, runner: Runner) -> list[Contender]:
        generation = self._subject.generation
        assert generation is not None
        ways = {
            PAPER: self._peers.generate,
            TUNED: functools.partial(self._peers.generate, cache_prefix=True),
            CONTINUOUS: self._peers.generate_continuously,
        }

        def replies(
            way: Any, prompts: Sequence[Any], size: int, how: Generation = generation
        ) -> list[list[int]]:
            return way(model, prompts, size, dataclasses.asdict(how.sampling), how.stop_tokens)

        def counted(way: Any, prompts: Sequence[Any], size: int) -> dict[str, Any]:
            return {"tokens": sum(map(len, replies(way, prompts, size)))}

        # Sampled tokens differ with the random generator, so agreement is checked on greedy ones.
        greedy = _resampled(generation, temperature=0.0, max_new_tokens=_GREEDY_TOKENS)
        outcomes = runner.run(self._subject.requests[:_GREEDY_PROMPTS], greedy)
        expected = [
            outcome.tokens for outcome in sorted(outcomes, key=lambda outcome: outcome.index)
        ]
        contenders = []
        for name, way in ways.items():
            if name not in self._ways:
                continue
            try:
                agrees = (
                    replies(way, self._prompts[:_GREEDY_PROMPTS], _GREEDY_PROMPTS, greedy)
                    == expected
                )
            except Exception as error:
                if name != CONTINUOUS:
                    raise
                self._notes.append(f"Continuous batching does not run here: {one_line(error, 100)}")
                continue
            if not agrees and self._dtype.name == "float32":
                raise ModelError(f"greedy tokens differ from those of {name}; please report this")
            self._notes.append(f"Greedy tokens {'match' if agrees else 'differ from'} {name}.")
            contenders.append(
                self._fastest(name, "generation", model, functools.partial(counted, way))
            )
        return contenders

    def _compare_pooled(self, contenders: Sequence[Contender]) -> None:
        for other in contenders[1:]:
            ours, theirs = (np.asarray(c.rounds[0]["pooled"]) for c in (contenders[0], other))
            error = (np.linalg.norm(ours - theirs, axis=-1) / np.linalg.norm(theirs, axis=-1)).max()
            self._notes.append(
                check_agreement("Pooled states", other.name, error, self._dtype.name)
            )


def check_agreement(what: str, other: str, error: float, dtype: str) -> str:
    if not error <= _AGREEMENT[dtype]:
        raise ModelError(f"{what} differ from those of {other} by {error:.1e}; please report this")
    return f"{what} are within {error:.1e} of {other} (relative)."


def _resampled(generation: Generation, **changes: Any) -> Generation:
    return dataclasses.replace(
        generation, sampling=dataclasses.replace(generation.sampling, **changes)
    )
