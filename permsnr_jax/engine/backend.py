"""The JAX engine as a study's back end."""

import platform
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from importlib import metadata
from typing import Any

import jax

from permsnr_jax import __version__
from permsnr_jax.backend import Generation, Outcome, Request, Steering, Workload
from permsnr_jax.config.fields import Config
from permsnr_jax.engine.mesh import check_parts, resolve_dtype
from permsnr_jax.engine.platforms import platform_named
from permsnr_jax.engine.runner import Runner
from permsnr_jax.engine.verify.compare import confirm
from permsnr_jax.models.checkpoint import Checkpoint
from permsnr_jax.models.decoder import Edit
from permsnr_jax.models.placement import parameter_count

_LIBRARIES = ("jax", "jaxlib", "flax", "numpy", "scipy", "transformers", "orbax-checkpoint")
_CHECKED_STEPS = 64
_CHECKED_AMONG = 500  # the first and the last of so many prompts are checked
_WITHHELD = 4000  # outcomes that may wait in memory for the verdict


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
        if jax.process_count() > 1 and jax.default_backend() != "cpu":
            # Only host 0 writes the cache, and a program loaded onto other devices than those it
            # was compiled for can halt them (jax-ml/jax#38004, openxla/xla#18286).
            jax.config.update("jax_enable_compilation_cache", False)
        self._config, self._dtype = config, resolve_dtype(config.dtype, jax.default_backend())
        self.dtype = self._dtype.name
        self.chunk_prompts = platform_named(jax.default_backend()).chunk_prompts

    def load(self, checkpoint: Checkpoint, work: Workload) -> "JaxModel":
        config, (arch, read) = self._config, checkpoint.open_weights(self._config.seed)
        return JaxModel(
            Runner.place(arch, read, self._dtype, work, config.mesh.model, config.batch)
        )


@dataclass(frozen=True)
class JaxModel:
    runner: Runner

    @property
    def parameters(self) -> int:
        return parameter_count(self.runner.arch)

    def steered(self, steering: Steering) -> "JaxModel":
        return JaxModel(self.runner.with_edit(Edit(*steering)))

    def run(self, requests: Sequence[Request], generation: Generation | None) -> Iterator[Outcome]:
        if self.runner.hardware.platform.self_check:
            return self._checked(list(requests), generation)
        return self.runner.run(requests, generation)

    def _checked(self, requests: list[Request], generation: Generation | None) -> Iterator[Outcome]:
        """Nothing leaves before two outcomes have been compared with the CPU's, in a thread."""
        ends = sorted({0, min(len(requests), _CHECKED_AMONG) - 1})
        for index in ends:
            requests[index] = replace(requests[index], logit_steps=_CHECKED_STEPS)
        stream = self.runner.run(requests, generation)
        sampling = generation.sampling if generation else None
        withheld: dict[int, Outcome] = {}
        verdict: Future[None] | None = None
        with ThreadPoolExecutor(1) as checker:
            for outcome in stream:
                withheld[outcome.index] = outcome
                if verdict is None and all(index in withheld for index in ends):
                    chosen = [requests[index] for index in ends], [withheld[i] for i in ends]
                    verdict = checker.submit(confirm, self.runner, *chosen, sampling)
                if verdict and (verdict.done() or len(withheld) > _WITHHELD):
                    break
        assert verdict is not None
        verdict.result()
        while withheld:
            yield withheld.pop(next(iter(withheld)))
        yield from stream
