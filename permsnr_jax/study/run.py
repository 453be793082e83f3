"""A study's stages in order. Fetching, tokenising and summarising run beside the devices."""

import contextlib
import dataclasses
import functools
import gc
import logging
import math
import operator
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from permsnr_jax.backend import Backend, Loaded
from permsnr_jax.config.fields import Config
from permsnr_jax.errors import ModelError, StorageError
from permsnr_jax.io import files
from permsnr_jax.models.chat import Chat
from permsnr_jax.study.agreement import determinants
from permsnr_jax.study.disk import Disk, Need, state_bytes
from permsnr_jax.study.failures import Failures
from permsnr_jax.study.hosts import Hosts
from permsnr_jax.study.intervention import Intervention
from permsnr_jax.study.job import Job, prepare
from permsnr_jax.study.measure import Measurer
from permsnr_jax.study.progress import Progress
from permsnr_jax.study.settings import remark_on
from permsnr_jax.study.summarise import summarise
from permsnr_jax.study.survey import Located, Pending, claim, find_pending, refuse_long_prompts
from permsnr_jax.tasks.problem import Setting
from permsnr_jax.workdir.lock import locked
from permsnr_jax.workdir.manifest import Workdir

log = logging.getLogger(__name__)

Summaries = list[tuple[str, Future[None]]]  # with their models


def run_study(
    config: Config,
    settings: list[Setting],
    path: str,
    hosts: Hosts,
    backend: Backend,
    intervention: Intervention | None = None,
) -> dict[str, str]:
    """Brings the workdir up to date. Returns the reason for each model that failed."""
    failures = Failures()
    hosts.agree(lambda: determinants(config, settings, backend.dtype, bool(intervention)))
    located: Located = {}
    hosts.leader(lambda: refuse_long_prompts(config, settings, path, located))
    disk = Disk(path, config.keep_pooled)
    with contextlib.ExitStack() as stack:
        hosts.leader(lambda: stack.enter_context(locked(files.as_path(path))))
        listing = stack.enter_context(contextlib.ExitStack())
        hosts.leader(lambda: listing.enter_context(Workdir(path).listed_once()))
        wanted = claim(config, settings, path, hosts, backend)
        remark_on(settings)
        # A summary can meet damage, or a device that is full. A second round mends both.
        for is_last in (False, True):
            pending = find_pending(config, wanted, path, hosts, failures, intervention, located)
            listing.close()  # from here on, every host writes
            summaries = _work_through(pending, config, hosts, backend, failures, disk, intervention)
            if not hosts.leader(functools.partial(_any_failed, summaries)):
                break
            for each in pending if is_last else ():
                with failures.skipping(each.model):
                    hosts.leader(functools.partial(_raise_failure, summaries, each.model))
        hosts.leader(lambda: Workdir.open(path).record_failures(failures.reasons))
    return failures.reasons


def _work_through(
    pending: list[Pending],
    config: Config,
    hosts: Hosts,
    backend: Backend,
    failures: Failures,
    disk: Disk,
    intervention: Intervention | None,
) -> Summaries:
    # JAX never gives back a GPU's memory, so torch has it first.
    pending = sorted(pending, key=lambda each: each.checkpoint.backend == "jax")
    progress = Progress(sum(len(each.targets) for each in pending))
    measurer = Measurer(hosts, config.chunk_prompts or backend.chunk_prompts, progress)
    summaries: Summaries = []
    with ThreadPoolExecutor(16) as pool:
        needs = list(pool.map(_need, pending))
    for line in disk.shortages(needs):
        log.warning("%s", line)

    def fetch(index: int, on_devices: int) -> None:
        checkpoint, active = pending[index].checkpoint, needs[on_devices : index + 1]
        is_needed = pending[index].has_gaps or intervention
        if is_needed and disk.fetch(checkpoint, active, needs[index + 1 :]) and hosts.is_leader:
            _ = checkpoint.weights  # so that the devices do not wait for the digest

    def make_ready(index: int) -> list[Job]:
        each = pending[index]
        chat, placement = Chat(each.checkpoint), backend.placement(each.checkpoint)
        placement = placement._replace(dtype=each.dtype or placement.dtype)
        jobs = [
            prepare(each.model, each.checkpoint, chat, target, config, placement)
            for target in each.targets
        ]
        fetch(index, on_devices=max(index - 1, 0))
        return jobs

    def run_model(model: str, jobs: Callable[[], list[Job]]) -> None:
        hosts.agree(
            lambda: (
                {f"the token ids of {job.label}": job.provenance.tokens_digest for job in jobs()}
                | {f"the dtype of {model}": jobs()[0].provenance.dtype}
            )
        )
        load = functools.cache(lambda: _load(model, jobs(), hosts, backend))
        for job in jobs():
            if intervention:
                intervention.run(job, load, measurer)
            else:
                job = measurer.measure(job, load)
                if hosts.is_leader:
                    summaries.append((model, summariser.submit(summarise, job, config)))
            progress.finished += 1

    def take_turn(index: int, ready: Future[list[Job]]) -> list[Job]:
        """The next model is made ready while this one is on the devices."""
        try:
            jobs = ready.result()
            fetch(index, on_devices=index)  # where there was no room beside the one before
            return jobs
        finally:
            if index + 1 < len(pending):
                ahead.append(fetcher.submit(make_ready, index + 1))

    with ThreadPoolExecutor(1) as summariser, contextlib.ExitStack() as stack:
        fetcher = ThreadPoolExecutor(1)
        stack.callback(fetcher.shutdown, wait=False)  # an error does not wait for a download
        ahead = [fetcher.submit(make_ready, 0)] if pending else []
        for index, each in enumerate(pending):
            after = progress.finished + len(each.targets)
            with failures.skipping(each.model):
                run_model(
                    each.model, functools.cache(functools.partial(take_turn, index, ahead.pop()))
                )
            progress.finished = after
            gc.collect()  # this model's weights go before the next one's come
    return summaries


def _need(each: Pending) -> Need:
    checkpoint, weights = each.checkpoint, 0
    if each.has_gaps:
        with contextlib.suppress(ModelError):  # the model is skipped for it in its turn
            weights = sum(checkpoint.to_download().values())
    states = [state_bytes(checkpoint.outline, count) for count in each.vectors]
    return Need(weights, states, checkpoint.folder.resolve())


def _load(model: str, jobs: list[Job], hosts: Hosts, backend: Backend) -> Loaded:
    work = functools.reduce(operator.or_, (job.prompts.work for job in jobs))
    work = dataclasses.replace(work, prompts=math.ceil(work.prompts / hosts.count))
    checkpoint, (_, device, dtype), loaded = jobs[0].checkpoint, jobs[0].placement, []
    log.info("loading %s in %s on %s", model, dtype, device)
    hosts.everyone(lambda: loaded.append(backend.load(checkpoint, work, dtype)))
    return loaded.pop()


def _any_failed(summaries: Summaries) -> bool:
    errors = [error for _, summary in summaries if (error := summary.exception())]
    for error in errors:
        if isinstance(error, StorageError):
            raise error
        log.debug("a summary failed", exc_info=error)
    return bool(errors)


def _raise_failure(summaries: Summaries, model: str) -> None:
    for own, summary in summaries:
        if own == model:
            summary.result()
