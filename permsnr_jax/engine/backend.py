"""The JAX engine as a study's back end."""

import gc
import itertools
import logging
import platform
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from importlib import metadata
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from permsnr_jax import __version__
from permsnr_jax.backend import (
    MOST_WAITING_BYTES,
    Aids,
    Generation,
    OnWork,
    Outcome,
    Request,
    Steering,
    Workload,
)
from permsnr_jax.config.fields import Config
from permsnr_jax.engine.hardware import Hardware, check_attention
from permsnr_jax.engine.mesh import check_parts, resolve_dtype
from permsnr_jax.engine.platforms import platform_named
from permsnr_jax.engine.runner import Runner
from permsnr_jax.engine.verify.compare import Sample, Source, verify
from permsnr_jax.engine.verify.experts import expert_outputs
from permsnr_jax.errors import ModelError, one_line
from permsnr_jax.models.architecture import Architecture
from permsnr_jax.models.checkpoint import Checkpoint
from permsnr_jax.models.decoder import Edit
from permsnr_jax.models.placement import parameter_count

log = logging.getLogger(__name__)

_LIBRARIES = ("jax", "jaxlib", "flax", "numpy", "scipy", "transformers", "orbax-checkpoint")
_CHECKED_STEPS = 64
_CHECKED_AMONG = 500  # the self-check includes this prompt, or the last if there are fewer


def environment() -> dict[str, Any]:
    versions = {name: metadata.version(name) for name in _LIBRARIES}
    device = jax.local_devices()[0]
    return {
        "versions": {"permsnr_jax": __version__, "python": platform.python_version(), **versions},
        "devices": {
            "platform": device.platform,
            "kind": device.device_kind,
            "per_host": jax.local_device_count(),
            "hosts": jax.process_count(),
        },
    }


class JaxBackend:
    describe = staticmethod(environment)

    def __init__(self, config: Config) -> None:
        check_parts(jax.local_device_count(), config.mesh.model)
        check_attention(config.batch.attention, jax.local_devices()[0])
        if jax.process_count() > 1 and jax.default_backend() != "cpu":
            # Only host 0 writes the cache, and a program loaded onto other devices than those it
            # was compiled for can halt them (jax-ml/jax#38004, openxla/xla#18286).
            jax.config.update("jax_enable_compilation_cache", False)
        self._config = config
        self.dtype = resolve_dtype(config.dtype, jax.default_backend()).name
        self.chunk_prompts = platform_named(jax.default_backend()).chunk_prompts
        self.helpers = platform_named(jax.default_backend()).helpers

    def fits(self, arch: Architecture, work: Workload, dtype: str) -> bool:
        hardware = Hardware.at_hand()
        try:
            mesh = hardware.mesh_for(arch, jnp.dtype(dtype), work, self._config.mesh.model)
            hardware.shapes_for(arch, jnp.dtype(dtype), work, mesh, self._config.batch)
        except ModelError:
            return False
        return True

    def load(self, checkpoint: Checkpoint, work: Workload, dtype: str, aids: Aids) -> "JaxModel":
        config = self._config
        arch, read = checkpoint.open_weights(config.seed)
        parts = config.mesh.model
        runner = Runner.place(arch, read, jnp.dtype(dtype), work, parts, config.batch, None, aids)
        return JaxModel(runner, Source(checkpoint, config.seed, runner.dtype, aids.centres), aids)


class _Begun(NamedTuple):
    """A stream whose self-check has ended, or has nothing left to run beside."""

    outcomes: Iterator[Outcome]
    objection: Future[str] | None
    programs: object


@dataclass
class JaxModel:
    runner: Runner
    source: Source
    aids: Aids
    _confirmed: set[object] = field(default_factory=set)  # the (shapes, sampling) already checked

    @property
    def parameters(self) -> int:
        return parameter_count(self.runner.arch)

    def steered(self, steering: Steering) -> "JaxModel":
        runner = self.runner.with_edit(Edit(*steering))
        return JaxModel(runner, self.source._replace(steering=steering), self.aids)

    def run(
        self, requests: Sequence[Request], generation: Generation | None, on_work: OnWork = None
    ) -> Iterator[Outcome]:
        """Gives no outcome before the self-check has passed. Without kernels, it has a new try."""
        while requests:
            has_kernels = self.runner.hardware.platform.has_kernels
            try:
                outcomes, verdict, programs = self._begin(list(requests), generation, on_work)
            except Exception as error:
                if not has_kernels:
                    raise
                log.debug("a kernel may have failed", exc_info=True)
                objection = f"{type(error).__name__}: {one_line(error, 150)}"
            else:
                with self.aids.stopwatch.on("waiting"):
                    objection = verdict.result() if verdict else ""
                if not objection:
                    self._confirmed.add(programs)
                    yield from outcomes
                    return
                del outcomes
            if not has_kernels:
                raise ModelError(
                    f"{objection}; run --mode=check, and try another dtype or version of JAX"
                )
            log.warning("starting again with XLA's attention, as the kernels failed: %s", objection)
            self.runner = replace(self.runner, hardware=self.runner.hardware.without_kernels())
            gc.collect()  # frees the old pool before the new one is allocated

    def _begin(
        self, requests: list[Request], generation: Generation | None, on_work: OnWork
    ) -> _Begun:
        """Holds outcomes back while a helper compares a few of them with the plain model."""
        runner = self.runner
        shapes = runner.shapes_for(requests, generation)
        programs = shapes, generation and generation.sampling
        with self.aids.stopwatch.on("compiling"):
            runner.compile(shapes, generation)
        if programs in self._confirmed or not shapes.platform.self_check:
            return _Begun(runner.run(requests, generation, shapes, on_work), None, programs)

        plain = [index for index, request in enumerate(requests) if not request.nudged] or [0]
        with_choices = next((index for index in plain if requests[index].continuations), plain[0])
        chosen = sorted({with_choices, plain[:_CHECKED_AMONG][-1]})
        for index in chosen:
            requests[index] = replace(requests[index], logit_steps=_CHECKED_STEPS)
        experts = expert_outputs(runner)
        stream = runner.run(requests, generation, shapes, on_work)
        withheld: dict[int, Outcome] = {}
        verdict = None
        for outcome in stream:
            withheld[outcome.index] = outcome
            if verdict is None and all(index in withheld for index in chosen):
                pairs = [(requests[index], withheld[index]) for index in chosen]
                sample = Sample(
                    pairs, generation and replace(generation, has_stopped=None), experts
                )
                verdict = self.aids.checker.submit(verify, self.source, sample)
            is_full = len(withheld) * outcome.pooled.nbytes > MOST_WAITING_BYTES
            if verdict and (verdict.done() or is_full):
                break
        released = map(withheld.pop, list(withheld))
        return _Begun(itertools.chain(released, stream), verdict, programs)
