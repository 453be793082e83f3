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
from permsnr_jax.workdir.records import Json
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
    worker = Worker(study, path, hosts, start_backend)
    if not hosts.is_leader:
        return hosts.serve(worker.obey)
    with hosts.leading(worker.obey) as skipped:
        check_first()
        hosts.agree(protocol.Greet())
        survey.refuse_long_prompts(study, workdir := Workdir(path), worker.locate)
        survey.refuse_unread_keywords(study, workdir, worker.locate)
        with locked(path) as store:
            skipped |= _Leader(study, store, hosts, worker).run()
    return skipped


class _Leader:
    def __init__(self, study: Study, store: Store, hosts: Hosts, worker: Worker) -> None:
        self._study, self._store, self._hosts, self._worker = study, store, hosts, worker
        self._failures, self._summariser = Failures(), Summariser(study, store)
        self._span = 0.0, 1.0  # how much of the study is done, before and after the work in hand
        worker.writer, worker.on_filled = store.writer, self._summariser.try_early

    def run(self) -> dict[str, str]:
        with self._store.listed_once():
            survey.claim(self._study, self._store, self._worker.backend)
            missing = self._survey()
        self._ask_server()
        # A summary can meet damage, or a device that is full. A second round mends both.
        with contextlib.closing(self._summariser):
            if self._work_through(missing):
                self._summariser.forget_errors()
                for model, error in self._work_through(self._survey()).items():
                    with self._failures.skipping(model):
                        raise error
        self._store.update(failures=self._failures.reasons)
        return self._failures.reasons

    def _ask_server(self) -> None:
        """Every model is tried before any long work."""
        study, runs = self._study, {}
        for model in study.served:
            with self._failures.skipping(model):
                runs[model] = ServedRun(study, self._store, model)
        for model, run in runs.items():
            with self._failures.skipping(model):
                run.complete()

    def _survey(self) -> list[tuple[protocol.Assignment, list[Target]]]:
        """Finished hub models need no network. Finished folders are checked for changes."""
        study, store, hosts, failures = self._study, self._store, self._hosts, self._failures
        found = survey.unfinished(study, store, failures.reasons)
        hosts.agree(protocol.Open(run=store.manifest.run, sources=[i.source for i, _ in found]))
        lacking = {}
        for inspect, settings in found:
            with failures.skipping(inspect.model, is_finished=inspect.is_finished):
                hosts.agree(inspect)
                own = self._worker.checkpoints[inspect.model]
                backend = inspect.backend if inspect.is_finished else own.backend
                store.register(inspect.model, own.commit, own.fingerprint, backend)
                if settings:
                    lacking[inspect.model] = own, settings
        store.update()
        # JAX never gives back a GPU's memory, so torch has it first.
        in_turn = sorted(lacking, key=lambda model: lacking[model][0].backend == "jax")
        return [survey.take_stock(study, store, model, *lacking[model]) for model in in_turn]

    def _work_through(
        self, missing: list[tuple[protocol.Assignment, list[Target]]]
    ) -> dict[str, Exception]:
        """Returns why summaries failed, by model."""
        if not missing:
            return {}
        self._hosts.agree(protocol.Queue(assignments=[order for order, _ in missing]))
        results, finished = sum(len(targets) for _, targets in missing), 0
        for index, (order, targets) in enumerate(missing):
            self._span = finished / results, (finished + len(targets)) / results
            finished += len(targets)
            with self._failures.skipping(order.model):
                self._hosts.agree(protocol.Prepare(index=index))
                self._complete(targets)
                self._follow_up(order.model, targets)
        return self._summariser.errors()

    def _follow_up(self, model: str, targets: list[Target]) -> None:
        for follow_up in self._study.follow_ups:
            for plain in targets:
                if model in self._summariser.errors():
                    return
                for edited in follow_up.begin(self._store, plain):
                    self._complete([edited])
                if model not in self._summariser.errors():
                    follow_up.conclude(self._store, plain)

    def _complete(self, targets: list[Target]) -> None:
        """Measures what they lack in one stream, and leaves their summaries to a thread."""
        ready, hosts = self._worker.ready, self._hosts
        jobs = [Job.of(self._study, ready, each) for each in targets if not each.is_final()]
        gaps = [job.target.gaps(ready.checkpoint) for job in jobs]
        if any(gaps):
            parameters = hosts.ask([protocol.Load()] * hosts.count)[0].parameters
            facts = {"parameters": parameters, "device": ready.placement.device}
            facts["weights"] = ready.checkpoint.weights
            jobs = [
                job.noting(**facts) if own else job for job, own in zip(jobs, gaps, strict=True)
            ]
        for job in jobs:
            job.record_start(self._store)
            self._summariser.expect(job)
        if any(gaps):
            self._measure([job.target for job in jobs], gaps)
        for job in jobs:
            self._summariser.finish(job)

    def _measure(self, targets: list[Target], gaps: list[list[Gap]]) -> None:
        label = f"{self._worker.ready.model} on {', '.join(target.label for target in targets)}"
        common: Json = {"label": label, "edit": targets[0].edit, "progress": self._span}
        by_host = zip(*map(self._shares, targets, gaps), strict=True)
        self._hosts.ask([protocol.Measure(shares=list(own), **common) for own in by_host])
        self._span = self._span[1], self._span[1]

    def _shares(self, target: Target, gaps: list[Gap]) -> list[protocol.Share]:
        """Each host takes an equal share of the problems."""
        folder, shares = str(target.folder.path.relative_to(self._store.path)), []
        for problems in np.array_split(sorted({gap.key[0] for gap in gaps}), self._hosts.count):
            taken = set(problems.tolist())
            own = [gap for gap in gaps if gap.key[0] in taken]
            shares.append(protocol.Share(setting=target.setting.name, folder=folder, gaps=own))
        return shares
