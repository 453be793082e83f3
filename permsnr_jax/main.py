"""The command line: flags, then one call."""

import argparse
import dataclasses
import functools
import logging
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import PurePath
from typing import NoReturn

from ml_collections import ConfigDict

from permsnr_jax import __version__
from permsnr_jax.commands import bench, check, convert, dry_run, plan, process, report, run
from permsnr_jax.config import reading
from permsnr_jax.config.fields import Config, HostOptions, StoredServer
from permsnr_jax.engine.memory import request_gpu_memory
from permsnr_jax.engine.mesh import request_cpu_devices
from permsnr_jax.errors import UNFINISHED, ModelError, UsageError
from permsnr_jax.models.catalog import SET, split_prefix
from permsnr_jax.models.tokenizer import keep_torch_unloaded
from permsnr_jax.workdir.reading import Workdir

# A mode returns a reason for each failed model. `report` is separate: it takes several workdirs.
MODES: dict[str, Callable[[Config, str], dict[str, str]]] = {
    "run": run.run_and_report,
    "intervene": functools.partial(run.run_and_report, intervene=True),
    "plan": plan.run_plan,
    "check": check.run_check,
    "convert": convert.convert_models,
    "bench": bench.run_bench,
}
_CONTINUING = ("run", "intervene", "plan")  # the modes that go on from a workdir's results
_FIELD_FLAG = "--config."
_DEMO = "quick"
_DESCRIPTION = """\
Shows language models the same problems in many orderings, and measures whether their answers and
hidden states change. If a run is stopped, the same command continues it.

examples:
  permsnr --config quick
  permsnr --config mmlu --config.task.file=test.parquet --config.models=Qwen/Qwen3-1.7B
  permsnr --config.task.file=mine.jsonl --config.models=Qwen/Qwen3-1.7B --dry-run"""
_EPILOG = """\
modes:
  run        start, resume or grow a study, and write its report
  report     mark saved responses again, and rebuild the report of one --workdir or several
  plan       check access to the models, and predict memory, disk and time
  check      compare this machine's devices with float32 on a CPU
  intervene  run, then remove the ordering signal from the states and measure again
  convert    save each model as an Orbax checkpoint
  bench      measure speed

configs:
  quick, laptop                    small models on the paper's task, for a CPU
  paper, d2m4, d2m7, d3m4          the paper's study, or one of its settings, for a GPU or TPU
  premises, deduction              generated if-then problems
  mmlu, arc                        a benchmark's options move; give --config.task.file
  judge, tools                     a judge's candidates, or functions, move; give --config.task.file
  fewshot, nq                      examples, or documents, move; give --config.task.file
  gsm8k, folio, prontoqa           a benchmark's premises move; give --config.task.file"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; --help lists the flags")


def _parse(argv: Sequence[str]) -> tuple[argparse.Namespace, dict[str, str]]:
    parser = _Parser(
        prog="permsnr",
        usage="permsnr [--config NAME] [--config.FIELD=VALUE ...] [--workdir DIR] [--mode MODE]",
        description=_DESCRIPTION,
        epilog=_EPILOG,
        formatter_class=functools.partial(argparse.RawDescriptionHelpFormatter, width=100),
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--config", metavar="NAME", help="a config below, or a file (the workdir's own, or quick)")
    add("--fields", action="store_true", help="explain every field that --config.FIELD can set")
    add("--workdir", metavar="DIR", action="append", help="where results go (runs/NAME)")
    add("--mode", default="run", choices=[*MODES, "report"], metavar="MODE", help="see below (run)")
    add("--output", metavar="DIR", help="where --mode=report writes (the workdir)")
    add("--dry-run", action="store_true", help="show a prompt and check the models; run nothing")
    add("--verbose", action="store_true", help="log the traceback of a model that fails")
    add("--version", action="version", version=__version__, help="show the version")
    overrides = {}
    others = []
    words = list(argv)
    while words:
        word = words.pop(0)
        if not word.startswith(_FIELD_FLAG):
            others.append(word)
            continue
        name, equals, value = word.removeprefix(_FIELD_FLAG).partition("=")
        if not equals:
            value = words.pop(0) if words and not words[0].startswith("--") else "True"
        overrides[name] = value
    return parser.parse_args(others), overrides


def _chosen_config(flags: argparse.Namespace, overrides: dict[str, str]) -> ConfigDict:
    if flags.config is None and flags.workdir and flags.mode in _CONTINUING:
        workdir = Workdir(flags.workdir[0])
        if workdir.exists:
            values = workdir.stored_config()
            if overrides.keys() & {"task.settings", "task.kind"}:  # a file would override them
                for name in ("file", "columns", "split", "reorder", "shots_file", "answers_file"):
                    values["task"].pop(name, None)
            return ConfigDict(values, type_safe=False)
    if flags.config is not None:
        return reading.load_config(flags.config)
    demo = reading.load_config(_DEMO)
    if not overrides.keys() & {"models", "task.file"}:
        return demo
    config = reading.default_config()  # the demo's sizes and token limit suit only the demo
    config.models = demo.models
    return config


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0 all done, 1 a model failed, 2 bad input, 75 ended early."""
    try:
        flags, overrides = _parse(sys.argv[1:] if argv is None else argv)
        if flags.fields:
            for name, default, meaning in reading.field_table():
                print(f"--config.{name}={default}\n    {meaning.replace('`', '')}")
            return 0
        process.log_to_stderr(logging.DEBUG if flags.verbose else logging.INFO)
        workdirs = flags.workdir or [f"runs/{PurePath(flags.config or _DEMO).stem}"]
        if flags.mode != "report" and (len(workdirs) > 1 or flags.output):
            raise UsageError("--output and a second --workdir go with --mode=report; drop them")
        if not all(workdirs):
            raise UsageError("--workdir is empty; give a folder")
        held = Workdir(workdirs[0]).temperature() if flags.mode in _CONTINUING else None
        config = reading.validated(_chosen_config(flags, overrides), overrides, held)
        if flags.config is None and "server.url" not in overrides:
            config = dataclasses.replace(config, server=StoredServer(**vars(config.server)))
        if config.backend == "transformers" and flags.mode in ("check", "convert", "bench"):
            raise UsageError(f"--mode={flags.mode} is for the JAX back end; drop backend")
        if flags.mode in ("convert", "bench") and any(
            SET in split_prefix(m)[0] for m in config.models
        ):
            raise UsageError(f"--mode={flags.mode} takes plain models; drop {SET} from their names")
        if flags.dry_run:
            return 1 if dry_run.check_inputs(config, flags.mode == "intervene") else 0
        request_cpu_devices(config.mesh.cpu_devices)
        if flags.mode == "report":
            report.run_report(config, workdirs, flags.output, overrides)
            return 0
        if flags.mode not in ("run", "intervene") and config.hosts != HostOptions():
            raise UsageError(f"--mode={flags.mode} runs on one host; drop the hosts.* fields")
        # The benchmark may have to share the GPU with transformers, and a plan may be for others.
        if flags.mode != "bench" and not (flags.mode == "plan" and config.plan.topology):
            request_gpu_memory(of_free=config.hosts == HostOptions())
        return 1 if MODES[flags.mode](config, workdirs[0]) else 0
    except (UsageError, ModelError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else UNFINISHED


def console() -> NoReturn:
    """`main` as a process of its own."""
    process.exit_at_once_on_signals()
    process.outlive_readers()
    process.keep_compiled_programs()
    keep_torch_unloaded()
    if status := main():
        sys.stdout.flush()
        os._exit(status)  # Python would wait for the next model's download
    sys.exit(0)


if __name__ == "__main__":
    console()
