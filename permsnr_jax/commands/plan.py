"""--mode=plan: a table on stdout, and plan.json in the workdir. No weights are fetched."""

import contextlib
import dataclasses
import functools
import logging
import math
import operator
from typing import Any

from permsnr_jax.backend import Request, in_streams, workload
from permsnr_jax.config.fields import Config
from permsnr_jax.config.paper import paper_models
from permsnr_jax.engine.hardware import Hardware, check_attention
from permsnr_jax.engine.intake import tree_sizes
from permsnr_jax.engine.mesh import DATA_AXIS, check_parts, resolve_dtype
from permsnr_jax.engine.plan.compiled import compile_run
from permsnr_jax.engine.plan.prediction import (
    RESPONSE_TOKENS,
    START_AND_END_SECONDS,
    Gauge,
    predict,
    seconds_before,
)
from permsnr_jax.engine.plan.topologies import Topology, find_target
from permsnr_jax.engine.shapes import GIB
from permsnr_jax.errors import ModelError, StorageError
from permsnr_jax.io import files
from permsnr_jax.io.ownership import refuse_unless_ours
from permsnr_jax.models.architecture import Architecture
from permsnr_jax.models.catalog import rough_tokens
from permsnr_jax.models.checkpoint import Checkpoint
from permsnr_jax.models.families import read_architecture
from permsnr_jax.models.parts import MODEL_AXIS
from permsnr_jax.models.placement import Split, parameter_count
from permsnr_jax.models.sampling import resolve_sampling
from permsnr_jax.models.sources import distinct_models, locate_all
from permsnr_jax.models.sources.hub import GatedError, HubUnreachableError
from permsnr_jax.report.render.table import Table
from permsnr_jax.study.disk import Disk, Footprint, state_bytes
from permsnr_jax.study.failures import reason
from permsnr_jax.study.prompts import tokenise
from permsnr_jax.study.study import Study

log = logging.getLogger(__name__)


def run_plan(config: Config, workdir: str) -> dict[str, str]:
    """Returns the reason for each model that could not run as planned."""
    study = Study.of(config)
    study.remark()
    settings = study.settings
    topology = config.plan.topology
    target = find_target(topology) if topology else Topology(Hardware.at_hand())
    hardware = target.hardware
    path = files.as_path(workdir) / "plan.json"
    check_parts(len(hardware.devices), config.mesh.model)
    check_attention(config.batch.attention, hardware.devices[0])
    with contextlib.suppress(StorageError):  # then it cannot be written either, which is said below
        refuse_unless_ours(path, "model", "access", "error")
    planner = _Planner(config, study, target)
    rows: list[dict[str, Any]] = []
    failures = {}
    notes = []
    models = distinct_models(study.models)
    for model, located in locate_all(models, config.tokenizer, config.backend).items():
        checkpoint = None
        access = "reachable"
        try:
            checkpoint = located.result()
        except Exception as error:
            no_hub = isinstance(error, HubUnreachableError)
            access = (
                "no hub" if no_hub else "gated" if isinstance(error, GatedError) else "unavailable"
            )
            if not (no_hub and model in paper_models()):
                failures[model] = reason(error)
            if model not in paper_models():
                rows += [{"model": model, "access": access, "setting": s.name} for s in settings]
                continue
            access += "*"
            notes = [
                "* Planned from built-in shapes and an approximate tokenizer, not from the hub."
            ]
        try:
            rows += [
                {"model": model, "access": access} | row for row in planner.rows(model, checkpoint)
            ]
        except Exception as error:
            log.debug("%s failed", model, exc_info=True)
            failures[model] = reason(error)
            rows += [{"model": model, "access": access, "setting": s.name} for s in settings]

    kind = topology or hardware.devices[0].device_kind
    title = (
        f"Plan for {kind}: {target.hosts} host(s) x {len(hardware.devices)} device(s), "
        f"{planner.dtype.name}. Memory is {'a host' if hardware.shares_memory else 'a device'}'s, "
        f"of {hardware.memory / GIB:.1f} GiB."
    )
    if hours := sum(row.get("hours", 0) for row in rows):
        other = sum(row.get("other_hours", 0) for row in rows) + START_AND_END_SECONDS / 3600
        notes.append(
            f"Predicted, not measured: {hours:.3g} hours of device work in all, for responses of "
            f"up to {RESPONSE_TOKENS} tokens, and {other:.2g} other hours to start, load and "
            "compile. Downloads are left out. New tokens per second are for each device."
        )
    notes += [f"{model} needs no device; --dry-run counts its requests." for model in study.served]
    notes += Disk(workdir, config.keep_pooled).shortages(planner.needs)
    notes += [f"{model}: {why}" for model, why in failures.items()]
    print("\n".join([Table("plan", title, list(map(_shown, rows))).text(), *notes]))
    try:
        files.write_json(path, [row | {"error": failures.get(row["model"])} for row in rows])
    except StorageError as error:  # the table is what was asked for
        log.warning("%s", error)
    return failures


def _is_large(value: Any) -> bool:
    return isinstance(value, float) and value >= 1


def _shown(row: dict[str, Any]) -> dict[str, Any]:
    return {
        name: f"{value:.{2 if value < 1000 else 0}f}" if _is_large(value) else value
        for name, value in row.items()
        if name != "speeds_are"
    }


class _Planner:
    def __init__(self, config: Config, study: Study, target: Topology) -> None:
        self._config = config
        self._study = study
        self._target = target
        self._settings = study.settings
        self.dtype = resolve_dtype(config.dtype, target.hardware.platform.name)
        self.needs: list[Footprint] = []
        self._rough = functools.cache(
            lambda s: [Request(rough_tokens(c)) for c in s.conversations()]
        )

    def rows(self, model: str, checkpoint: Checkpoint | None) -> list[dict[str, Any]]:
        config = self._config
        hardware = self._target.hardware
        device = self._target.device
        if checkpoint:
            self._study.check(checkpoint)
            chat = self._study.chat(checkpoint, self._settings)
            prompts = [tokenise(self._study, checkpoint, chat, s).requests for s in self._settings]
            if checkpoint.backend != "jax":
                return self._through_transformers(checkpoint, prompts)
        if checkpoint is None:
            arch = read_architecture(paper_models()[model]["config"])
            sampling = dataclasses.replace(config.sampling, preset="uniform")
            prompts = [self._rough(setting) for setting in self._settings]
        else:
            arch = checkpoint.architecture
            sampling = resolve_sampling(config.sampling, checkpoint.generation_config)
        hosts = self._target.hosts
        works = []  # for each setting, the workload of its whole stream
        for stream in in_streams([(requests, None) for requests in prompts]):
            work = workload(
                [r for index in stream for r in prompts[index]], sampling.max_new_tokens
            )
            works += [dataclasses.replace(work, prompts=math.ceil(work.prompts / hosts))] * len(
                stream
            )
        mesh = hardware.mesh_for(
            arch, self.dtype, functools.reduce(operator.or_, works), config.mesh.model
        )
        copies = mesh.shape[DATA_AXIS]
        split = Split(arch, mesh.shape[MODEL_AXIS])
        hardware = hardware.with_attention(
            config.batch.attention, split, self.dtype, sampling.max_new_tokens > 0, planning=True
        )
        poolings = 1 + len(set(config.controls.poolings))
        stored = self._stored(arch, checkpoint)
        pooled = [state_bytes(arch, len(requests) * poolings) for requests in prompts]
        missing = sum(checkpoint.to_download().values()) if checkpoint else stored
        self.needs.append(
            Footprint(missing, pooled, checkpoint.folder.resolve() if checkpoint else None)
        )
        rows: list[dict[str, Any]] = []
        for setting, requests, size, work in zip(
            self._settings, prompts, pooled, works, strict=True
        ):
            shapes = hardware.shapes_for(arch, self.dtype, work, mesh, config.batch)
            weights = split.parameters_per_part() * self.dtype.itemsize
            working = shapes.working_bytes(split, self.dtype)
            if hardware.shares_memory:
                weights, working = weights * split.parts, working * len(hardware.devices)
            row: dict[str, Any] = {
                "setting": setting.name,
                "tokens": sum(len(request.tokens) for request in requests),
                "after_sharing": sum(map(sum, tree_sizes(requests, copies, shapes))),
                "data_x_model": f"{copies}x{split.parts}",
                "batch": shapes.prompts,
                "slots": shapes.slots or None,
                "pages": shapes.pages or None,
                "memory_gib": (weights + working) / GIB,
                "weights_disk_gb": stored / 1e9,
                "pooled_disk_gb": size / 1e9,
            }
            if device:
                log.info("compiling %s for %s", model, setting.name)
                run = functools.partial(compile_run, arch, self.dtype, mesh, shapes, sampling)
                compiled = run()
                share = requests[: math.ceil(len(requests) / hosts)]
                pool = shapes.pages * shapes.page_bytes(split, self.dtype)
                if (peak := weights + pool + compiled.working) > hardware.memory:
                    raise ModelError(
                        f"it needs {peak / GIB:.1f} GiB a device; raise mesh.model or lower "
                        "batch.slots"
                    )
                row |= {"temporaries_gib": compiled.temporaries / GIB, "peak_gib": peak / GIB}
                gauge = Gauge(device, split, self.dtype, shapes)
                speeds = predict(run, gauge, copies, share)
                row |= dataclasses.asdict(speeds) | {"speeds_are": "predicted"}
                row["other_hours"] = 0.0 if rows else seconds_before(stored) / 3600
            rows.append(row)
        return rows

    def _through_transformers(
        self, checkpoint: Checkpoint, prompts: list[list[Request]]
    ) -> list[dict[str, Any]]:
        """The rows have no memory or speed, which cannot be predicted for transformers."""
        rows = []
        pooled = []
        for setting, requests in zip(self._settings, prompts, strict=True):
            pooled.append(
                state_bytes(checkpoint.outline, len(requests) * (1 + len(requests[0].spans)))
            )
            row = {
                "setting": setting.name,
                "tokens": sum(len(request.tokens) for request in requests),
            }
            rows.append(row | {"pooled_disk_gb": pooled[-1] / 1e9, "backend": "transformers"})
        missing = sum(checkpoint.to_download().values())
        self.needs.append(Footprint(missing, pooled, checkpoint.folder.resolve()))
        return rows

    def _stored(self, arch: Architecture, checkpoint: Checkpoint | None) -> int:
        shipped = checkpoint.config if checkpoint else {"dtype": "bfloat16"}
        stored = shipped.get("dtype") or shipped.get("torch_dtype") or "float32"
        return parameter_count(arch) * (4 if stored == "float32" else 2)
