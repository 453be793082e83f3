"""The first stage: claims the workdir, finds the models, and says what is missing."""

import contextlib
import dataclasses
import functools
import logging
import uuid
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from permsnr_jax.backend import Backend
from permsnr_jax.config.fields import Config, PromptOptions
from permsnr_jax.errors import ModelError, UsageError
from permsnr_jax.models.chat import Chat, TooLongError
from permsnr_jax.models.checkpoint import Checkpoint
from permsnr_jax.models.sources import distinct_models, is_on_hub, locate_all
from permsnr_jax.study.failures import Failures
from permsnr_jax.study.hosts import Hosts
from permsnr_jax.study.intervention import Intervention
from permsnr_jax.study.prompts import check_length
from permsnr_jax.study.settings import check_size
from permsnr_jax.study.target import Target
from permsnr_jax.tasks.problem import Setting
from permsnr_jax.workdir.manifest import Workdir, identity
from permsnr_jax.workdir.recheck import Recheck
from permsnr_jax.workdir.refresh import refresh
from permsnr_jax.workdir.size import Size

log = logging.getLogger(__name__)

Wanted = Mapping[str, tuple[Setting, Size]]  # by the setting's name
Located = dict[str, Future[Checkpoint]]  # the models that have been looked for


@dataclass(frozen=True)
class Pending:
    """A model with work to do."""

    model: str  # its name in the workdir
    checkpoint: Checkpoint
    dtype: str | None  # where its results so far have one of their own
    targets: list[Target]
    has_gaps: bool  # otherwise only summaries are missing
    vectors: list[int]  # for each target, how many pooled states it lacks


def refuse_long_prompts(
    config: Config, settings: list[Setting], path: str, located: Located
) -> None:
    """Before anything is written: new prompts that no model can read are bad input."""
    stored = Workdir(path).manifest["settings"]
    new = [each for each in settings if stored.get(each.name) != identity(each)]
    if not new:
        return
    located |= locate_all(distinct_models(config.models), config.tokenizer, config.backend)
    refusals = []
    for model, found in located.items():
        try:
            chat = Chat(found.result())
            for setting in new:
                check_length(chat, setting)
            return
        except TooLongError as error:
            refusals.append(f"{model}: {error}")
        except Exception:  # the model is skipped for it in its turn
            log.debug("%s cannot be asked", model, exc_info=True)
    if refusals:
        raise UsageError(f"no model can read these prompts. For {refusals[0]}")


def claim(
    config: Config, settings: list[Setting], path: str, hosts: Hosts, backend: Backend
) -> Wanted:
    """What was asked for, or more where a finished result is larger."""

    def on_leader() -> str:
        workdir, sizes = Workdir(path), {}
        fixed: dict[str, Any] = {"seed": config.seed, "dtype": backend.dtype}
        fixed |= {f"sampling.{k}": v for k, v in config.sampling.values().items()}
        fixed |= _prompt_values(config.prompt)
        del fixed["sampling.max_new_tokens"]
        grown = workdir.admit(fixed, settings)
        recheck = Recheck(workdir, [setting.name for setting in grown])
        for model in map(workdir.recorded_name, distinct_models(config.models)):
            if config.backend not in (
                "auto",
                before := workdir.backend_of(model) or config.backend,
            ):
                raise UsageError(
                    f"backend is {config.backend}, but {workdir.path} holds results of {model} "
                    f"from {before}; use backend=auto, or another --workdir"
                )
            if config.dtype not in ("auto", before := workdir.dtype_of(model) or config.dtype):
                raise UsageError(
                    f"dtype is {config.dtype}, but {workdir.path} holds results of {model} in "
                    f"{before}; use dtype=auto, or another --workdir"
                )
        kept = []
        for asked, stored in zip(settings, grown, strict=True):
            least = Size.asked(config, asked)
            size = sizes[stored.name] = least | (workdir.finished_size(stored.name) or least)
            check_size(stored.first(size.problems, size.orderings), size)
            kept += [
                (stored.name, k, v) for k, v in size.fields().items() if v != least.fields()[k]
            ]
        about = {"config": dataclasses.asdict(config), "run": uuid.uuid4().hex}
        workdir.claim(fixed, grown, sizes, about | backend.describe())
        backend.announce()
        for each in kept:
            log.warning(
                "%s keeps %s = %s, which it has finished; for less, use another --workdir", *each
            )
        refresh(workdir, recheck, config.controls.snr, outdated_only=True)
        return str(about["run"])

    run, wanted = hosts.leader(on_leader), {}

    def on_every_host() -> None:
        workdir = Workdir(path)
        if workdir.manifest.get("run") != run:
            raise UsageError(
                f"host 0's workdir is not visible at {path}; use gs:// or a shared disk"
            )
        if not hosts.is_leader:
            backend.announce()
        for name, fields in workdir.manifest["sizes"].items():
            size = Size.from_fields(fields)
            wanted[name] = workdir.setting(name).first(size.problems, size.orderings), size

    hosts.everyone(on_every_host)
    return wanted


def _prompt_values(prompt: PromptOptions) -> dict[str, Any]:
    """Those that are set, so that the workdirs of earlier releases agree with the defaults."""
    values = dataclasses.asdict(prompt) | {"template_kwargs": dict(prompt.template_kwargs) or ()}
    return {f"prompt.{k}": v for k, v in values.items() if v != getattr(PromptOptions, k)}


def find_pending(
    config: Config,
    wanted: Wanted,
    path: str,
    hosts: Hosts,
    failures: Failures,
    intervention: Intervention | None,
    located: Located,
) -> list[Pending]:
    """Finished hub models need no network. Finished folders are checked for changes."""
    is_done = intervention.is_done if intervention else Target.is_final

    def target(workdir: Workdir, model: str, setting: str) -> Target:
        return Target(workdir.result(setting, model), *wanted[setting])

    def unfinished() -> dict[str, tuple[str, list[str], str]]:
        """For each model to look at: the name to load, the settings it lacks, and its back end."""
        workdir, found, finished = Workdir.open(path), {}, 0
        sources = {workdir.recorded_name(name): name for name in distinct_models(config.models)}
        for model, source in sources.items():
            lacking = []
            for setting in wanted:
                own = model in workdir.manifest["models"] and target(workdir, model, setting)
                if not own or not is_done(own):
                    lacking.append(setting)
                elif not config.keep_pooled and (summary := own.folder.summary()):
                    own.folder.drop_states(summary)
            finished += len(wanted) - len(lacking)
            if (lacking or not is_on_hub(source)) and model not in failures.reasons:
                found[model] = source, lacking, workdir.backend_of(model) or config.backend
        if finished:
            log.info("reusing %d of %d results whole", finished, len(sources) * len(wanted))
        return found

    todo, checkpoints = hosts.leader(unfinished), {}  # hosts may disagree on what is a folder
    located |= locate_all({own[0] for own in todo.values()} - located.keys(), config.tokenizer)

    def inspect(model: str) -> dict[str, str]:
        source, lacking, backend = todo[model]
        own = found[model] = dataclasses.replace(located[source].result(), asked_backend=backend)
        if lacking:
            own.announce()  # and refuses what is unsupported
            _ = own.lora
            if intervention:
                intervention.check(own)
        return {f"the weights, config or tokenizer of {model}": own.fingerprint}

    found: dict[str, Checkpoint] = {}
    for model, (_, lacking, _) in todo.items():
        # A finished model whose folder has gone has not failed.
        with failures.skipping(model) if lacking else contextlib.suppress(ModelError):
            hosts.agree(functools.partial(inspect, model))
            checkpoints[model] = found[model]

    def register() -> dict[str, list[tuple[int, int]]]:
        workdir = Workdir.open(path)
        for model, checkpoint in checkpoints.items():
            backend = checkpoint.backend if todo[model][1] else todo[model][2]
            workdir.register(model, checkpoint.commit, checkpoint.fingerprint, backend)
        workdir.save()
        return {
            model: [_take_stock(model, own, target(workdir, model, s)) for s in todo[model][1]]
            for model, own in checkpoints.items()
        }

    stock, workdir = hosts.leader(register), Workdir.open(path)
    return [
        Pending(
            model,
            own,
            workdir.dtype_of(model),
            [target(workdir, model, setting) for setting in todo[model][1]],
            has_gaps=any(prompts for prompts, _ in stock[model]),
            vectors=[vectors for _, vectors in stock[model]],
        )
        for model, own in checkpoints.items()
        if todo[model][1]
    ]


def _take_stock(model: str, checkpoint: Checkpoint, target: Target) -> tuple[int, int]:
    """Says what is reused. Counts the prompts that lack something, and the states lacking."""
    target.folder.recover_rows()
    gaps, problems = target.gaps(checkpoint), len(target.problems)
    if any(target.folder.chunks.records()):
        lacking = {
            "pooled states": sum(bool(gap.poolings) for gap in gaps),
            "forced choice": sum(gap.choices for gap in gaps),
            "a response": sum(gap.response == [] for gap in gaps),
            "the rest of a cut-off response": sum(bool(gap.response) for gap in gaps),
        }
        log.info(
            "resuming %s in %s: %d of %d problems are done; of %d prompts, %s; all else is reused",
            *(model, target.setting.name, problems - len({gap.key[0] for gap in gaps}), problems),
            problems * target.size.orderings,
            ", ".join(f"{n} lack {what}" for what, n in lacking.items() if n)
            or "none lacks anything",
        )
    return len(gaps), sum(len(gap.poolings) for gap in gaps)
