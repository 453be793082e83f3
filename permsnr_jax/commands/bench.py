"""--mode=bench: a table on stdout, and bench.json in the workdir."""

import contextlib
import dataclasses
import importlib.util
import logging
import multiprocessing
import platform
import re
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata
from pathlib import Path
from statistics import median
from typing import Any

from permsnr_jax.bench.end_to_end import time_study
from permsnr_jax.bench.steady_state import Bench
from permsnr_jax.config.fields import Config
from permsnr_jax.config.paper import paper_models
from permsnr_jax.engine.memory import request_gpu_memory
from permsnr_jax.engine.mesh import request_cpu_devices
from permsnr_jax.engine.shapes import GIB
from permsnr_jax.errors import ModelError, UsageError
from permsnr_jax.io import files
from permsnr_jax.io.machine import usable_cores
from permsnr_jax.io.ownership import refuse_unless_ours
from permsnr_jax.models.sources import distinct_models
from permsnr_jax.report.render.table import Table
from permsnr_jax.study.study import Study
from permsnr_jax.tasks.problem import Setting

log = logging.getLogger(__name__)


def run_bench(config: Config, workdir: str) -> dict[str, str]:
    """Times each model on the first setting. Returns the reason for each model that failed."""
    # The peers do not stop at text, and all must do the same work.
    config = dataclasses.replace(config, sampling=dataclasses.replace(config.sampling, stop=()))
    settings = Study.of(config).settings
    models = distinct_models(config.models)
    if config.bench.shape and (unknown := [m for m in models if m not in paper_models()]):
        raise UsageError(
            f"bench.shape knows the paper's 16 only, not {unknown[0]}; name one of them"
        )
    whole = "study" in config.bench.parts and not config.bench.shape
    if whole and config.task.file and len(settings) > 1:
        raise UsageError("task.file makes several settings; time one line count at a time")
    root = files.as_path(workdir)
    report: dict[str, Any] = {"host": _host(), "config": dataclasses.asdict(config), "models": {}}
    refuse_unless_ours(root / "bench.json", "host", "chunk_prompts")
    files.write_json(root / "bench.json", report)  # a workdir that cannot be written fails now
    failures = {}
    for model in models:
        try:
            # In a process of its own, which frees the devices for the whole-study runs.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
                measured = child.submit(
                    _measure, model, settings[0], config, str(root / "trace")
                ).result()
            if whole:
                time_study(model, config, measured)
        except ModelError as error:
            failures[model] = str(error)
            log.error("skipping %s: %s", model, error)
            continue
        del measured["paper_job"]
        measured["limit_flops"] = max(measured["limit_readings"])
        measured["table"] = _rows(measured)
        report["models"][model] = measured
        files.write_json(root / "bench.json", report)
        devices = measured["devices"]
        title = (
            f"{model}{' (random weights)' if config.bench.shape else ''}, {settings[0].name}, "
            f"{measured['prompts']} prompts, {measured['dtype']}, "
            f"{devices['per_host']} x {devices['kind']}; "
            f"median of {config.bench.rounds}; limit {measured['limit_flops'] / 1e9:.0f} GFLOP/s"
        )
        print(
            Table("bench", title, measured["table"]).text(),
            *measured["notes"],
            sep="\n",
            flush=True,
        )
    return failures


def _measure(model: str, setting: Setting, config: Config, trace_folder: str) -> dict[str, Any]:
    logger = logging.getLogger("permsnr_jax")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    request_cpu_devices(config.mesh.cpu_devices)
    if config.bench.peer_ways and importlib.util.find_spec("torch"):
        request_gpu_memory(0.45)  # JAX never gives back what it has taken
    request_gpu_memory()
    return Bench(model, setting, config, trace_folder).measure()


def _rows(measured: dict[str, Any]) -> list[dict[str, Any]]:
    rows = []
    for part, contenders in measured["parts"].items():
        # Responses differ in length from one random generator to another, so tokens are the unit.
        unit = "tokens/s" if part == "generation" else "prompts/s"
        part_rows = [{"part": part} | _row(contender, part, measured) for contender in contenders]
        for row in part_rows[1:]:
            row["ours_over_this"] = part_rows[0][unit] / row[unit] if row[unit] else None
        rows += part_rows
    return rows


def _row(contender: dict[str, Any], part: str, measured: dict[str, Any]) -> dict[str, Any]:
    rounds = contender["rounds"]
    per_token = 0 if part == "extraction" else measured["flops_per_new_token"]
    flops = median(
        (measured["prompt_flops"] + per_token * r["tokens"]) / r["seconds"] for r in rounds
    )
    device_bytes = max(r.get("device_bytes") or 0 for r in rounds)
    return {
        "way": contender["name"],
        "batch": contender["batch"],
        "seconds": median(r["seconds"] for r in rounds),
        "prompts/s": median(measured["prompts"] / r["seconds"] for r in rounds),
        "tokens/s": median(r["tokens"] / r["seconds"] for r in rounds),
        "sharing": measured["prompt_tokens"] / measured["computed_tokens"]
        if contender["name"] == "ours"
        else None,
        "compile_s": contender["compile_seconds"],
        "host_GiB": max(r["host_bytes"] for r in rounds) / GIB,
        "device_GiB": device_bytes / GIB or None,
        "of_limit": flops / measured["limit_flops"],
    }


def _host() -> dict[str, Any]:
    found: dict[str, Any] = {
        "system": platform.platform(),
        "cores": usable_cores(),
        "cpu": platform.machine(),
    }
    with contextlib.suppress(OSError, IndexError):
        found["cpu"] = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    with contextlib.suppress(metadata.PackageNotFoundError):
        found["torch"] = metadata.version("torch")
    return found
