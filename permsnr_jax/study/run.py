"""A study's stages in order. Fetching, tokenising and summarising run beside the devices."""

import contextlib
import functools
import gc
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from permsnr_jax.backend import Backend, Loaded
from permsnr_jax.config.fields import Config
from permsnr_jax.errors import StorageError
from permsnr_jax.io import files
from permsnr_jax.models.chat import Chat
from permsnr_jax.study.agreement import determinants
from permsnr_jax.study.failures import Failures
from permsnr_jax.study.hosts import Hosts
from permsnr_jax.study.intervention import Intervention
from permsnr_jax.study.job import Job, prepare
from permsnr_jax.study.measure import Measurer
from permsnr_jax.study.progress import Progress
from permsnr_jax.study.summarise import summarise
from permsnr_jax.study.survey import Pending, claim, find_pending
from permsnr_jax.study.target import Target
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
    failures, is_done = Failures(), intervention.is_done if intervention else Target.is_final
    hosts.agree(lambda: determinants(config, settings, backend.dtype, bool(intervention)))
    with contextlib.ExitStack() as stack:
        hosts.leader(lambda: stack.enter_context(locked(files.as_path(path))))
        wanted = claim(config, settings, path, hosts, backend)
        # A summary can meet damage, or a device that is full. A second round mends both.
        for is_last in (False, True):
            pending = find_pending(config, wanted, path, hosts, failures, is_done)
            summaries = _work_through(pending, config, hosts, backend, failures, intervention)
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
    intervention: Intervention | None,
) -> Summaries:
    progress = Progress(sum(len(each.targets) for each in pending))
    measurer = Measurer(hosts, config.chunk_prompts or backend.chunk_prompts, progress)
    summaries: Summaries = []

    def make_ready(each: Pending) -> list[Job]:
        chat = Chat(each.checkpoint)
        jobs = [
            prepare(each.model, each.checkpoint, chat, target, config, backend.dtype)
            for target in each.targets
        ]
        if intervention:
            intervention.check(each.checkpoint)
        if each.has_gaps or intervention:
            each.checkpoint.fetch()
        return jobs

    def run_model(model: str, jobs: Callable[[], list[Job]]) -> None:
        hosts.agree(
            lambda: {
                f"the token ids of {job.label}": job.provenance.tokens_digest for job in jobs()
            }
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

    with ThreadPoolExecutor(1) as summariser:
        for each, ready in _one_ahead(make_ready, pending):
            after = progress.finished + len(each.targets)
            with failures.skipping(each.model):
                run_model(each.model, ready.result)
            progress.finished = after
            del ready  # a failure's traceback would keep the weights
            gc.collect()  # this model's weights go before the next one's come
    return summaries


def _one_ahead(
    make_ready: Callable[[Pending], list[Job]], pending: list[Pending]
) -> Iterator[tuple[Pending, Future[list[Job]]]]:
    """The next model is made ready while this one is on the devices."""
    fetcher = ThreadPoolExecutor(1)
    try:
        queue = [fetcher.submit(make_ready, each) for each in pending[:1]]
        for index, each in enumerate(pending, 1):
            queue += [fetcher.submit(make_ready, then) for then in pending[index : index + 1]]
            yield each, queue.pop(0)
    finally:
        fetcher.shutdown(wait=False, cancel_futures=True)  # an error does not wait for a download


def _load(model: str, jobs: list[Job], hosts: Hosts, backend: Backend) -> Loaded:
    work, loaded = max((job.prompts.work for job in jobs), key=lambda work: work.longest), []
    log.info("loading %s in %s", model, backend.dtype)
    hosts.everyone(lambda: loaded.append(backend.load(jobs[0].checkpoint, work)))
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
