"""The JAX engine as a study's back end."""

import platform
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from importlib import metadata
from typing import Any

import jax

from permsnr_jax import __version__
from permsnr_jax.backend import Generation, Outcome, Request, Steering, Workload
from permsnr_jax.config.fields import Config
from permsnr_jax.engine.hardware import check_attention
from permsnr_jax.engine.mesh import check_parts, resolve_dtype
from permsnr_jax.engine.platforms import platform_named
from permsnr_jax.engine.runner import Runner
from permsnr_jax.engine.shapes import Shapes
from permsnr_jax.engine.verify.compare import confirm
from permsnr_jax.models.checkpoint import Checkpoint
from permsnr_jax.models.decoder import Edit
from permsnr_jax.models.placement import parameter_count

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
        self._dtype = resolve_dtype(config.dtype, jax.default_backend())
        self.dtype = self._dtype.name
        self.chunk_prompts = platform_named(jax.default_backend()).chunk_prompts

    def load(self, checkpoint: Checkpoint, work: Workload) -> "JaxModel":
        config = self._config
        arch, read = checkpoint.open_weights(self._config.seed)
        runner = Runner.place(arch, read, self._dtype, work, config.mesh.model, config.batch)
        return JaxModel(runner)


@dataclass(frozen=True)
class JaxModel:
    runner: Runner
    _confirmed: set[Any] = field(default_factory=set)  # the (shapes, sampling) already checked

    @property
    def parameters(self) -> int:
        return parameter_count(self.runner.arch)

    def steered(self, steering: Steering) -> "JaxModel":
        return JaxModel(self.runner.with_edit(Edit(*steering)))

    def run(self, requests: Sequence[Request], generation: Generation | None) -> Iterator[Outcome]:
        if not (requests and self.runner.hardware.platform.self_check):
            return self.runner.run(requests, generation)
        shapes = self.runner.shapes_for(requests, generation)
        programs = shapes, generation and generation.sampling
        if programs in self._confirmed:
            return self.runner.run(requests, generation, shapes)
        return self._checked(list(requests), generation, programs)

    def _checked(
        self, requests: list[Request], generation: Generation | None, programs: tuple[Shapes, Any]
    ) -> Iterator[Outcome]:
        """Holds back all outcomes until a few of them have been compared with the plain model."""
        with_choices = next((i for i, request in enumerate(requests) if request.continuations), 0)
        chosen = sorted({with_choices, min(len(requests), _CHECKED_AMONG) - 1})
        for index in chosen:
            requests[index] = replace(requests[index], logit_steps=_CHECKED_STEPS)
        stream = self.runner.run(requests, generation, programs[0])
        withheld = {}
        for outcome in stream:
            withheld[outcome.index] = outcome
            if all(index in withheld for index in chosen):
                break
        chosen_requests = [requests[index] for index in chosen]
        chosen_outcomes = [withheld[index] for index in chosen]
        confirm(self.runner, chosen_requests, chosen_outcomes, generation)
        self._confirmed.add(programs)
        while withheld:
            yield withheld.pop(next(iter(withheld)))
        yield from stream
