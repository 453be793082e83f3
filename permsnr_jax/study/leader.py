"""A study, as host 0 runs it. The other hosts do only what it commands."""

import contextlib
import logging
from collections.abc import Callable

import numpy as np

from permsnr_jax.backend import Backend
from permsnr_jax.study import protocol, survey
from permsnr_jax.study.failures import Failures
from permsnr_jax.study.hosts import Hosts
from permsnr_jax.study.job import Job
from permsnr_jax.study.served import ServedRun
from permsnr_jax.study.study import Study
from permsnr_jax.study.summarise import Summariser
from permsnr_jax.study.target import Gap, Target
from permsnr_jax.study.worker import Worker
from permsnr_jax.workdir.reading import Workdir
from permsnr_jax.workdir.store import Store, locked

log = logging.getLogger(__name__)


def run_study(
    study: Study,
    path: str,
    hosts: Hosts,
    start_backend: Callable[[], Backend],
    check_first: Callable[[], object] = lambda: None,
) -> dict[str, str]:
    """Every host calls it. Returns the reason for each model that failed."""
    with contextlib.closing(Worker(study, path, hosts, start_backend)) as worker:
        if not hosts.is_leader:
            return hosts.serve(worker.obey)
        with hosts.leading(worker.obey) as skipped:
            check_first()
            hosts.agree(protocol.Greet())
            for refuse in (survey.refuse_long_prompts, survey.refuse_unread_keywords):
                refuse(study, Workdir(path), worker.locate, worker.helpers.tokens)
            with locked(path) as store:
                skipped |= _Leader(study, store, hosts, worker).run()
        return skipped


class _Leader:
    def __init__(self, study: Study, store: Store, hosts: Hosts, worker: Worker) -> None:
        self._study = study
        self._store = store
        self._hosts = hosts
        self._worker = worker
        self._failures = Failures()
        self._summariser = Summariser(study, store, worker.helpers.results)
        # The share of the study that is done, before and after the current work.
        self._span = 0.0, 1.0
        worker.writer = store.writer
        worker.on_filled = self._summariser.try_early

    def run(self) -> dict[str, str]:
        with self._store.listed_once():
            survey.claim(self._study, self._store, self._worker.backend)
            missing = self._survey()
        with self._worker.stopwatch.on("stream"):
            self._ask_server()
        # A summary can fail on damaged files or a full device. A second round repairs both.
        with contextlib.closing(self._summariser):
            if self._work_through(missing):
                self._summariser.forget_errors()
                for model, error in self._work_through(self._survey()).items():
                    with self._failures.skipping(model):
                        raise error
        self._store.update(
            failures=self._failures.reasons, seconds=self._worker.stopwatch.seconds()
        )
        return self._failures.reasons

    def _ask_server(self) -> None:
        """Probes every served model first, so that a bad one is reported before any long work."""
        study = self._study
        runs = {}
        for model in study.served:
            with self._failures.skipping(model):
                runs[model] = ServedRun(study, self._store, model)
        for model, run in runs.items():
            with self._failures.skipping(model):
                run.complete()

    def _survey(self) -> list[tuple[protocol.Assignment, list[Target]]]:
        """Finished hub models need no network. Finished folders are checked for changes."""
        study = self._study
        store = self._store
        hosts = self._hosts
        failures = self._failures
        found = survey.unfinished(study, store, failures.reasons)
        hosts.agree(protocol.Open(run=store.manifest.run, sources=[i.source for i, _ in found]))
        missing = {}
        for inspect, settings in found:
            with failures.skipping(inspect.model, is_finished=inspect.is_finished):
                hosts.agree(inspect)
                checkpoint = self._worker.checkpoints[inspect.model]
                backend = inspect.backend if inspect.is_finished else checkpoint.backend
                fingerprint = checkpoint.fingerprint if inspect.has_work else ""  # until Prepare
                store.register(inspect.model, checkpoint.commit, fingerprint, backend)
                if settings:
                    missing[inspect.model] = checkpoint, settings
        store.update()
        # JAX never gives back a GPU's memory, so torch has it first.
        in_turn = sorted(missing, key=lambda model: missing[model][0].backend == "jax")
        return [survey.take_stock(study, store, model, *missing[model]) for model in in_turn]

    def _work_through(
        self, missing: list[tuple[protocol.Assignment, list[Target]]]
    ) -> dict[str, Exception]:
        """Returns why summaries failed, by model."""
        if not missing:
            return {}
        self._hosts.agree(protocol.Queue(assignments=[assignment for assignment, _ in missing]))
        results = sum(len(targets) for _, targets in missing)
        finished = 0
        for index, (assignment, targets) in enumerate(missing):
            self._span = finished / results, (finished + len(targets)) / results
            finished += len(targets)
            with self._failures.skipping(assignment.model):
                self._hosts.agree(protocol.Prepare(index=index))
                model, ready = self._worker.ready[:2]
                self._store.register(model, ready.commit, ready.fingerprint, ready.backend)
                self._store.update()
                self._settle_dtype()
                self._complete(targets)
                self._follow_up(assignment.model, targets)
        return self._summariser.errors()

    def _settle_dtype(self) -> None:
        """Host 0 decides for all, and only for a model that has no work yet."""
        worker = self._worker
        ready = worker.ready
        if self._study.dtype not in ("auto", ready.placement.dtype):
            log.warning(
                "%s keeps the %s of its results; for %s, use another --workdir",
                *(ready.model, ready.placement.dtype, self._study.dtype),
            )
        if ready.rounding and not ready.assignment.dtype:
            dtype = worker.backend.dtype_for(ready.checkpoint, ready.work, ready.rounding)
            worker.ready = ready.in_dtype(dtype)

    def _follow_up(self, model: str, targets: list[Target]) -> None:
        helper = self._worker.helpers.results
        for follow_up in self._study.follow_ups:
            for plain in targets:
                if model in self._summariser.errors():
                    return
                for edited in follow_up.begin(self._store, plain, helper):
                    self._complete([edited])
                if model not in self._summariser.errors():
                    follow_up.conclude(self._store, plain, helper)

    def _complete(self, targets: list[Target]) -> None:
        """Measures what the targets lack in one stream. A thread then writes their summaries."""
        ready = self._worker.ready
        hosts = self._hosts
        jobs = [Job.of(self._study, ready, target) for target in targets if not target.is_final()]
        for job in jobs:
            job.withhold_unrendered(self._store)
        wanted = [(job, t) for job in jobs for t in (job.target, job.target.repeats(job.run))]
        lacking = [(job, t, gaps) for job, t in wanted if (gaps := t.gaps(ready.checkpoint))]
        if lacking:
            by_host = zip(*(self._shares(t, gaps) for _, t, gaps in lacking), strict=True)
            loads = [protocol.Load(dtype=ready.placement.dtype, shares=list(s)) for s in by_host]
            facts = {"parameters": hosts.ask(loads)[0].parameters, "device": ready.placement.device}
            facts["weights"] = ready.checkpoint.weights
            working = {job.target.folder for job, _, _ in lacking}
            jobs = [job.noting(**facts) if job.target.folder in working else job for job in jobs]
        for job in jobs:
            job.record_start(self._store)
            self._summariser.expect(job)
        if lacking:
            self._measure([job.target for job in jobs])
        for job in jobs:
            self._summariser.finish(job)

    def _measure(self, targets: list[Target]) -> None:
        label = f"{self._worker.ready.model} on {', '.join(target.label for target in targets)}"
        self._hosts.agree(protocol.Measure(label=label, edit=targets[0].edit, progress=self._span))
        self._span = self._span[1], self._span[1]

    def _shares(self, target: Target, gaps: list[Gap]) -> list[protocol.Share]:
        """Each host takes an equal share of the problems."""
        folder = str(target.folder.path.relative_to(self._store.path))
        shares = []
        for problems in np.array_split(sorted({gap.prompt[0] for gap in gaps}), self._hosts.count):
            taken = set(problems.tolist())
            host_gaps = [gap for gap in gaps if gap.prompt[0] in taken]
            shares.append(
                protocol.Share(setting=target.setting.name, folder=folder, gaps=host_gaps)
            )
        return shares
