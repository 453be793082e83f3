"""The whole study, as a user starts it: a new process, nothing compiled, the report included."""

import dataclasses
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from permsnr_jax.bench.steady_state import PAPER, check_agreement
from permsnr_jax.bench.timing import OURS, Contender, take_turns
from permsnr_jax.config.fields import Config
from permsnr_jax.errors import ModelError, one_line
from permsnr_jax.workdir.results import Results

_COMPILED = re.compile(
    r"Finished (?:XLA compilation|jaxpr to MLIR module conversion) .* in ([\d.]+) sec"
)
_USUAL_BATCH = {"extraction": 16, "generation": 64}


def time_study(model: str, config: Config, measured: dict[str, Any]) -> None:
    """Adds the part "study" to what was measured in steady state."""
    contenders = [Contender(OURS, None, lambda: _ours(model, config))]
    if job := measured["paper_job"]:
        for part, usual in _USUAL_BATCH.items():
            tried = [c["batch"] for c in measured["parts"].get(part, []) if c["name"] == PAPER]
            given = config.bench.peer_batches if part == "generation" else ()
            job[f"{part}_batch"] = (*tried, *given, usual)[0]
        contenders.append(Contender(PAPER, job["generation_batch"], lambda: _paper(job)))
    take_turns(contenders, config.bench.rounds, lambda: None)
    ours = contenders[0].rounds[0]
    contenders[0].compile_seconds = ours["compile_seconds"]
    for other in contenders[1:]:
        if ours["snr"] is None:
            measured["notes"].append("SNRs are not compared: the paper's formula does not apply.")
            continue
        error = abs(ours["snr"] / other.rounds[0]["snr"] - 1)
        measured["notes"].append(check_agreement("SNRs", other.name, error, measured["dtype"]))
    measured["parts"]["study"] = [contender.record() for contender in contenders]


def _ours(model: str, config: Config) -> dict[str, Any]:
    values: dict[str, Any] = dataclasses.asdict(config) | {"models": [model]}
    values["task"]["settings"] = config.task.settings[:1]
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "config.py")
        workdir = Path(scratch, "run")
        file.write_text(f"def get_config():\n    return {values!a}\n")
        cold = {"JAX_COMPILATION_CACHE_DIR": f"{scratch}/compiled", "JAX_LOG_COMPILES": "1"}
        _, log, peak = _module(
            "permsnr_jax.main", [f"--config={file}", f"--workdir={workdir}"], cold
        )
        results = Results(workdir)
        summary = results.summary()
        return {
            "tokens": sum(row["tokens"] for row in results.responses()),
            "snr": None if summary.get("snr_formula") else summary["snr"],
            "compile_seconds": sum(map(float, _COMPILED.findall(log))),
            "host_bytes": peak,
        }


def _paper(job: dict[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, "job.json")).write_text(json.dumps(job))
        output, _, peak = _module("permsnr_jax.bench.peers", [str(path)], {})
    return json.loads(output.splitlines()[-1]) | {"host_bytes": peak}


def _module(name: str, arguments: list[str], variables: dict[str, str]) -> tuple[str, str, int]:
    """Runs a module in a new process. Returns its output, its log and its peak memory."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        command = [sys.executable, "-m", name, *arguments]
        process = subprocess.Popen(
            command, stdout=output, stderr=errors, env=os.environ | variables
        )
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        log = errors.read()
        if process.returncode:
            raise ModelError(
                f"{name} ended with status {process.returncode}: {one_line(log[-250:])}"
            )
        return output.read(), log, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
