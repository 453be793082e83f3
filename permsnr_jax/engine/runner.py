"""Weights on their devices, with batch sizes fitted to the memory left beside them."""

import gc
import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, replace

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from permsnr_jax.backend import Aids, Generation, OnWork, Outcome, Request, Workload, workload
from permsnr_jax.config.fields import BatchOptions
from permsnr_jax.engine.driver import Driver
from permsnr_jax.engine.hardware import Hardware
from permsnr_jax.engine.shapes import Shapes
from permsnr_jax.engine.stream import Generating, extract
from permsnr_jax.engine.tracing import as_compiled, for_programs, side_by_side, trace_programs
from permsnr_jax.errors import ModelError
from permsnr_jax.models.architecture import Architecture
from permsnr_jax.models.decoder import Decoder, Edit
from permsnr_jax.models.parts import MODEL_AXIS
from permsnr_jax.models.placement import Reader, Split, abstract_decoder, centred, place_stacks

log = logging.getLogger(__name__)

_RETRIES = 4


@dataclass(frozen=True)
class Runner:
    stacks: tuple[Decoder, ...]
    mesh: Mesh
    hardware: Hardware
    batch: BatchOptions

    @classmethod
    def place(
        cls,
        arch: Architecture,
        read: Reader,
        dtype: np.dtype,
        work: Workload,
        parts: int = 0,
        batch: BatchOptions | None = None,
        hardware: Hardware | None = None,
        aids: Aids | None = None,
    ) -> "Runner":
        hardware = hardware or Hardware.at_hand()
        batch = batch or BatchOptions()
        mesh = hardware.mesh_for(arch, dtype, work, parts)
        stack_size = arch.layers if hardware.platform.stacked else 1
        in_rows = hardware.platform.in_rows
        split = Split(arch, mesh.shape[MODEL_AXIS])
        hardware = hardware.with_attention(batch.attention, split, dtype, work.new_tokens > 0)
        aids = aids or Aids()
        abstract = abstract_decoder(arch, mesh, dtype, in_rows)
        outline = cls(centred((abstract,), mesh, aids.centres), mesh, hardware, batch)
        with ThreadPoolExecutor(1) as beside:
            if aids.stream:  # a failure comes again, and is dealt with, when it runs
                compiled = beside.submit(outline._compile_for, *aids.stream)
            stacks = place_stacks(read, arch, mesh, dtype, stack_size, in_rows)
            if aids.stream:
                with aids.stopwatch.on("compiling"):
                    wait([compiled])
        return replace(outline, stacks=centred(stacks, mesh, aids.centres))

    @property
    def arch(self) -> Architecture:
        return self.stacks[0].arch

    @property
    def dtype(self) -> np.dtype:
        return self.stacks[0].dtype

    def with_edit(self, edit: Edit) -> "Runner":
        def edited(index: int, stack: Decoder) -> Decoder:
            stack_edit = jax.tree.map(lambda x: np.split(x, len(self.stacks))[index], edit)
            return stack.with_edit(
                jax.device_put(stack_edit, NamedSharding(self.mesh, PartitionSpec()))
            )

        return replace(
            self, stacks=tuple(edited(index, stack) for index, stack in enumerate(self.stacks))
        )

    def shapes_for(self, requests: Sequence[Request], generation: Generation | None) -> Shapes:
        work = workload(requests, generation.sampling.max_new_tokens if generation else 0)
        return self.hardware.shapes_for(self.arch, self.dtype, work, self.mesh, self.batch)

    def compile(self, shapes: Shapes, generation: Generation | None) -> None:
        """On an accelerator. A CPU's programs are many, and are compiled as they are needed."""
        if shapes.platform.stacked:
            decoder = for_programs(self.stacks[0], self.mesh)
            sampling = as_compiled(generation.sampling) if generation else None
            sizes = shapes.extents() if generation else [], shapes.pass_sizes()
            side_by_side(trace_programs(decoder, self.mesh, shapes, sampling, *sizes))

    def _compile_for(self, requests: Sequence[Request], generation: Generation | None) -> None:
        self.compile(self.shapes_for(requests, generation), generation)

    def warm_up(self, shapes: Shapes, generation: Generation | None) -> None:
        """Compiles what a run would, by calling it with no prompts."""
        self.compile(shapes, generation)
        self._driver(shapes, generation).idle()

    def run(
        self,
        requests: Sequence[Request],
        generation: Generation | None = None,
        shapes: Shapes | None = None,
        on_work: OnWork = None,
    ) -> Iterator[Outcome]:
        """One outcome a prompt. If memory runs out, what is left is tried with a smaller pool."""
        if not requests:
            return
        shapes = shapes or self.shapes_for(requests, generation)
        left = dict.fromkeys(range(len(requests)))
        for retries in reversed(range(_RETRIES + 1)):
            indices = list(left)
            try:
                for outcome in self._stream(requests, indices, generation, shapes, on_work):
                    outcome.index = indices[outcome.index]
                    del left[outcome.index]
                    yield outcome
                return
            except (jax.errors.JaxRuntimeError, ValueError) as error:  # allocation raises either
                if "RESOURCE_EXHAUSTED" not in str(error):
                    raise
                if not retries or shapes.smaller() == shapes:
                    raise ModelError(
                        "a device is out of memory; lower batch.prompts or batch.slots, "
                        "or raise mesh.model"
                    ) from error
            gc.collect()  # frees the old pool before the new one is allocated
            shapes = shapes.smaller()
            log.warning("a device is out of memory; trying again with a smaller pool and batch")

    def _driver(self, shapes: Shapes, generation: Generation | None) -> Driver:
        return Driver(self.stacks, self.mesh, shapes, generation.sampling if generation else None)

    def _stream(
        self,
        requests: Sequence[Request],
        indices: list[int],
        generation: Generation | None,
        shapes: Shapes,
        on_work: OnWork,
    ) -> Iterator[Outcome]:
        driver = self._driver(shapes, generation)
        chosen = [requests[index] for index in indices]
        if generation is None:
            return extract(driver, shapes, chosen, on_work)
        generation = replace(generation, identities=generation.identities[indices])
        return Generating(driver, shapes, chosen, generation, self.arch.context, on_work).run()
