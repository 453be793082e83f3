"""--mode=check: verdicts on stdout, and check.json in the workdir. It uses no network."""

import dataclasses
import functools
import gc
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from permsnr_jax.backend import Aids, Generation, Request, workload
from permsnr_jax.config.fields import BatchOptions, Config, Sampling
from permsnr_jax.engine.backend import environment
from permsnr_jax.engine.hardware import Hardware, check_attention
from permsnr_jax.engine.mesh import check_parts, resolve_dtype
from permsnr_jax.engine.runner import Runner
from permsnr_jax.engine.verify import cases
from permsnr_jax.engine.verify.compare import Sample, Verdict, compare
from permsnr_jax.engine.verify.experts import expert_outputs
from permsnr_jax.engine.verify.plain_model import Weights
from permsnr_jax.engine.verify.rounding import probe
from permsnr_jax.errors import ModelError, one_line
from permsnr_jax.io import files
from permsnr_jax.io.ownership import refuse_unless_ours
from permsnr_jax.models.architecture import Architecture
from permsnr_jax.models.chat import Chat
from permsnr_jax.models.checkpoint import Checkpoint
from permsnr_jax.models.placement import Reader
from permsnr_jax.models.sources import distinct_models, locate
from permsnr_jax.report.render.table import Table
from permsnr_jax.study.failures import reason
from permsnr_jax.study.prompts import encode
from permsnr_jax.study.study import Study
from permsnr_jax.tasks.problem import Setting

log = logging.getLogger(__name__)

_SLOTS = 4  # few enough that some prompts wait for a slot
_STEPS = 32  # long enough to need another page


def run_check(config: Config, workdir: str) -> dict[str, str]:
    """Returns the reason for each case that failed."""
    setting = Study.of(config).settings[0]
    hardware = Hardware.at_hand()
    check_parts(len(hardware.devices), config.mesh.model)
    check_attention(attention := config.batch.attention, hardware.devices[0])
    dtype = resolve_dtype(config.dtype, hardware.platform.name)
    path = files.as_path(workdir)
    report: dict[str, Any] = {"passed": False, "dtype": dtype.name, **environment()}
    refuse_unless_ours(path / "check.json", "passed", "permsnr_jax")
    files.write_json(path / "check.json", report)  # a workdir that cannot be written fails now

    checks: dict[str, Callable[[], list[Verdict]]] = {}
    for index, arch in enumerate(cases.architectures()):
        # Where the devices allow it, every other case splits its weights.
        parts = config.mesh.model or math.gcd(1 + index % 2, len(hardware.devices))
        name = f"random {arch.family} {arch.heads}/{arch.kv_heads} x {arch.head_width}"
        arguments = arch, dtype, parts, hardware, attention
        checks[name] = functools.partial(check_random, *arguments)
        if arch.family in cases.AS_SETS:
            checks[f"{name}, as a set"] = functools.partial(check_random, *arguments, as_set=True)
    skipped = {}
    for model in distinct_models(config.models):
        try:
            checkpoint = locate(model, False, config.tokenizer, config.backend)
            if checkpoint.backend != "jax":
                raise ModelError("it runs through transformers")
            checks[model] = functools.partial(_check_real, checkpoint, setting, config, dtype)
        except Exception as error:
            skipped[model] = reason(error)

    rows = []
    failures = {}
    for name, check in checks.items():
        log.info("checking %s", name)
        try:
            verdicts = check()
        except Exception as error:  # a compiler's or a device's failure is a verdict too
            log.debug("%s failed", name, exc_info=True)
            verdicts = []
            failures[name] = one_line(error)
        for verdict in verdicts:
            values = {"error": verdict.error, "tolerance": verdict.tolerance}
            values = {key: value for key, value in values.items() if math.isfinite(value)}
            word = "pass" if verdict.passed else "FAIL"
            rows.append({"case": name, "quantity": verdict.quantity, **values, "verdict": word})
        if wrong := [verdict.quantity for verdict in verdicts if not verdict.passed]:
            failures[name] = f"beyond rounding in {', '.join(wrong)}"
        gc.collect()  # this model's weights go before the next one's come

    report |= {"passed": not failures, "verdicts": rows, "failures": failures, "skipped": skipped}
    files.write_json(path / "check.json", report)
    devices = f"{len(hardware.devices)} x {hardware.devices[0].device_kind}"
    print(Table("check", f"{devices} in {dtype.name}, against float32 on CPU", rows).text())
    for model, why in skipped.items():
        print(f"skipped {model}: {why}")
    for name, why in failures.items():
        print(f"FAILED {name}: {why}")
    print(f"{len(checks) - len(failures)} of {len(checks)} cases pass.")
    return failures


def check_random(
    arch: Architecture,
    dtype: np.dtype,
    parts: int,
    hardware: Hardware,
    attention: str = "auto",
    as_set: bool = False,
) -> list[Verdict]:
    tokens = cases.prompts(2 * len(hardware.devices) // parts, arch)
    prompts = [Request(prompt, items=cases.as_set(prompt) if as_set else ()) for prompt in tokens]
    read = cases.lively_reader(arch)
    return _check(arch, read, dtype, parts, hardware, prompts, cases.ORDERINGS, attention)


def _check_real(
    checkpoint: Checkpoint, setting: Setting, config: Config, dtype: np.dtype
) -> list[Verdict]:
    few = setting.first(2, 2)
    hardware = Hardware.at_hand()
    chat = Chat(checkpoint).using(config.prompt.template_kwargs, config.prompt.chat)
    prompts = encode(chat, few, (), checkpoint.reads_sets)
    orderings = 2 if len(prompts) == 4 and not checkpoint.reads_sets else 0  # else there is no SNR
    arch, read = checkpoint.open_weights(config.seed)
    parts = config.mesh.model
    attention = config.batch.attention
    return _check(arch, read, dtype, parts, hardware, prompts, orderings, attention)


def _check(
    arch: Architecture,
    read: Reader,
    dtype: np.dtype,
    parts: int,
    hardware: Hardware,
    prompts: Sequence[Request],
    orderings: int,
    attention: str,
) -> list[Verdict]:
    """Every logit is kept, and the pool is so small that responses must pause."""
    choices = tuple(np.array(choice, np.int32) for choice in ([5, 6, 7], [5, 9]))
    requests = [
        Request(p.tokens, ((n // 2, n),), choices, logit_steps=_STEPS, items=p.items)
        for p in prompts
        for n in [len(p.tokens)]
    ]
    identities = np.array([(0, index, 0) for index in range(len(requests))], np.uint32)
    generation = Generation(Sampling(max_new_tokens=_STEPS), (), identities)
    work = workload(requests, _STEPS)
    batch = BatchOptions(_SLOTS, _SLOTS, attention)
    weights = Weights(arch, read, dtype)
    first = prompts[0].tokens
    aids = Aids(centres=probe(weights, first[:1], first).centres if dtype.itemsize < 4 else None)
    runner = Runner.place(arch, read, dtype, work, parts, batch, hardware, aids)
    shapes = runner.shapes_for(requests, generation)
    shapes = shapes.with_pool(shapes.slots, shapes.prompt_pages)
    shapes = dataclasses.replace(shapes, overbooks=True, logit_group=1)
    runner.compile(shapes, generation)
    outcomes = sorted(runner.run(requests, generation, shapes), key=lambda outcome: outcome.index)
    sample = Sample(list(zip(requests, outcomes, strict=True)), generation, expert_outputs(runner))
    return compare(weights, sample, orderings)
