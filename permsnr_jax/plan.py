"""--mode=plan: what a study will need, before any hardware is paid for. No weights are fetched."""

import dataclasses
import functools
import logging
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from permsnr_jax.analysis.snr import layer_terms
from permsnr_jax.config import Study
from permsnr_jax.engine import ahead
from permsnr_jax.engine.mesh import DATA_AXIS, check_parts, make_mesh, resolve_dtype
from permsnr_jax.engine.runner import Hardware
from permsnr_jax.engine.shapes import GIB, Shapes
from permsnr_jax.engine.tree import Request, count_computed, workload
from permsnr_jax.errors import ModelError, one_line
from permsnr_jax.job import prepare
from permsnr_jax.models.architecture import Architecture, Rotary, read_architecture
from permsnr_jax.models.catalog import paper_models, rough_tokens
from permsnr_jax.models.chat import Chat
from permsnr_jax.models.checkpoint import Checkpoint, locate_all
from permsnr_jax.models.decoder import MODEL_AXIS
from permsnr_jax.models.hub import HubUnreachableError
from permsnr_jax.models.placement import Split, parameter_count
from permsnr_jax.models.sampling import Sampling
from permsnr_jax.report.table import Table
from permsnr_jax.study import checked_settings, distinct_models
from permsnr_jax.tasks.problem import Setting

log = logging.getLogger(__name__)


def print_plan(study: Study) -> dict[str, str]:
    """Returns the reason for each model that could not run as planned."""
    settings = checked_settings(study)
    topology = study.plan.topology
    hardware, hosts = ahead.tpu_hardware(topology) if topology else (Hardware.at_hand(), 1)
    check_parts(len(hardware.devices), study.mesh.model)
    planner = _Planner(study, settings, hardware, hosts)
    rows, failures, notes = [], {}, []
    for model, located in locate_all(distinct_models(study.models)).items():
        checkpoint, access = None, "reachable"
        try:
            checkpoint = located.result()
        except ModelError as error:
            no_hub = isinstance(error, HubUnreachableError)
            access = (
                "no hub" if no_hub else "gated" if str(error).startswith("gated") else "unavailable"
            )
            if not (no_hub and model in paper_models()):
                failures[model] = str(error)
            if model not in paper_models():
                rows.append({"model": model, "access": access})
                continue
            access += "*"
            notes = [
                "* Planned from built-in shapes and an approximate tokenizer, not from the hub."
            ]
        try:
            rows += [
                {"model": model, "access": access} | row for row in planner.rows(model, checkpoint)
            ]
        except ModelError as error:
            failures[model] = str(error)
            rows.append({"model": model, "access": access})

    on_cpu = hardware.platform == "cpu"
    kind = topology or hardware.devices[0].device_kind
    title = (
        f"Plan for {kind}: {hosts} host(s) x {len(hardware.devices)} device(s), "
        f"{planner.dtype.name}. Memory is in GiB {'a host' if on_cpu else 'a device'}, "
        f"of {hardware.memory / GIB:.1f}; disk is in GB."
    )
    notes += [f"{model}: {why}" for model, why in failures.items()]
    print("\n".join([Table("plan", title, rows).text(), *notes]))
    return failures


def _same_buffers(arch: Architecture) -> Architecture:
    """Without the constants that change no buffer, so that models of one shape compile once."""
    if not arch.rotaries:
        return arch
    kinds = list(dict.fromkeys(arch.rotaries))
    rotaries = tuple(Rotary(1e4 * (1 + kinds.index(rotary))) for rotary in arch.rotaries)
    return dataclasses.replace(arch, rotaries=rotaries, context=1 << 20)


class _Planner:
    def __init__(
        self, study: Study, settings: list[Setting], hardware: Hardware, hosts: int
    ) -> None:
        self._study, self._settings = study, settings
        self._hardware, self._hosts = hardware, hosts
        self.dtype = resolve_dtype(study.dtype, hardware.platform)
        self._compiled = functools.cache(self._compile)
        self._rough = functools.cache(
            lambda s: [Request(rough_tokens(c)) for c in s.conversations()]
        )

    def rows(self, model: str, checkpoint: Checkpoint | None) -> list[dict[str, Any]]:
        study, hardware = self._study, self._hardware
        if checkpoint is None:
            arch = read_architecture(paper_models()[model]["config"])
            sampling = dataclasses.replace(study.sampling, preset="uniform")
            prompts = [self._rough(setting) for setting in self._settings]
        else:
            arch, chat = checkpoint.architecture, Chat(checkpoint)
            sampling = study.sampling.resolve(checkpoint.generation_config)
            prompts = [prepare(model, checkpoint, chat, s, study).requests for s in self._settings]
        longest = max(
            (workload(p, sampling.max_new_tokens) for p in prompts), key=lambda w: w.longest
        )
        mesh = hardware.mesh_for(arch, self.dtype, longest, study.mesh.model)
        copies, split = mesh.shape[DATA_AXIS], Split(arch, mesh.shape[MODEL_AXIS])
        rows = []
        for setting, requests in zip(self._settings, prompts, strict=True):
            work = workload(requests, sampling.max_new_tokens)
            work = dataclasses.replace(work, prompts=-(-work.prompts // self._hosts))
            shapes = hardware.shapes_for(arch, self.dtype, work, mesh, study.batch)
            weights = split.parameters_per_part() * self.dtype.itemsize
            working = shapes.working_bytes(split, self.dtype)
            if hardware.platform == "cpu":
                weights, working = weights * split.parts, working * len(hardware.devices)
            pooled = (
                len(requests)
                * (1 + len(set(study.controls.poolings)))
                * (arch.layers + 1)
                * arch.width
                * 4
            )
            row = {
                "setting": setting.name,
                "tokens": sum(len(request.tokens) for request in requests),
                "after_sharing": count_computed(requests, copies, shapes),
                "data_x_model": f"{copies}x{split.parts}",
                "batch": shapes.prompts,
                "slots": shapes.slots or None,
                "memory": f"{(weights + working) / GIB:.1f}",
                "weights_disk": f"{self._stored_bytes(arch, checkpoint) / 1e9:.2f}",
                "pooled_disk": f"{pooled / 1e9:.2f}",
            }
            if study.plan.topology:
                log.info("compiling %s for %s", model, setting.name)
                states = (len(setting.problems), len(setting.orderings), arch.width)
                row |= self._compiled(_same_buffers(arch), mesh, shapes, sampling, states)
            rows.append(row)
        return rows

    def _stored_bytes(self, arch: Architecture, checkpoint: Checkpoint | None) -> int:
        config = checkpoint.config if checkpoint else {"dtype": "bfloat16"}
        stored = config.get("dtype") or config.get("torch_dtype") or "float32"
        return parameter_count(arch) * (4 if stored == "float32" else 2)

    def _compile(
        self,
        arch: Architecture,
        mesh: Mesh,
        shapes: Shapes,
        sampling: Sampling,
        states: tuple[int, ...],
    ) -> dict[str, str]:
        """Each program's figure; the peak adds what the others keep on the device meanwhile."""
        traced = ahead.trace_programs(arch, self.dtype, mesh, shapes, sampling)
        first = NamedSharding(make_mesh(self._hardware.devices[:1], 1), PartitionSpec())
        traced["snr"] = layer_terms.trace(jax.ShapeDtypeStruct(states, np.float32, sharding=first))
        try:
            compiled = {name: program.lower().compile() for name, program in traced.items()}
        except jax.errors.JaxRuntimeError as error:
            raise ModelError(
                f"it does not compile ({one_line(error, 150)}); "
                "raise mesh.model or lower batch.slots"
            ) from error
        sizes = {name: ahead.program_bytes(program) for name, program in compiled.items()}
        memory = {name: program.memory_analysis() for name, program in compiled.items()}
        weights = memory["extraction"].argument_size_in_bytes
        beside = {"snr": weights, "extraction": memory["extraction"].output_size_in_bytes}
        if shapes.slots:
            beside |= {"admission": weights, "sampling": beside["extraction"]}
            beside["extraction"] = memory["sampling"].alias_size_in_bytes  # the cache
        peak = max(sizes[name] + beside[name] for name in sizes)
        if peak > self._hardware.memory:
            raise ModelError(
                f"it needs {peak / GIB:.1f} GiB a device; raise mesh.model or lower batch.slots"
            )
        sizes.pop("admission", None)
        return {name: f"{size / GIB:.2f}" for name, size in (sizes | {"peak": peak}).items()}
