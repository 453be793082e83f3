"""From a result's chunks to its SNR, its controls and its summary, beside the devices' work."""

import contextlib
import logging
from concurrent.futures import Future, ThreadPoolExecutor

from permsnr_jax.analysis.on_cpu import on_cpu
from permsnr_jax.errors import DamagedError, ModelError, StorageError, UsageError
from permsnr_jax.study.job import Job
from permsnr_jax.study.study import Study
from permsnr_jax.tasks.positions import key_places
from permsnr_jax.workdir.folder import ResultFolder
from permsnr_jax.workdir.marking import Final
from permsnr_jax.workdir.records import Json, Summary
from permsnr_jax.workdir.size import MEAN
from permsnr_jax.workdir.statistics import lacking_controls, snr_fields, snr_formula, with_controls
from permsnr_jax.workdir.store import Store

log = logging.getLogger(__name__)

_TERMS = {
    *("snr", "snr_shuffled", "snr_by_pooling"),
    *("snr_by_layer", "between_by_layer", "within_by_layer"),
}


class Summariser:
    """Has one thread, which takes results in turn."""

    def __init__(self, study: Study, store: Store) -> None:
        self._study = study
        self._store = store
        self._thread = ThreadPoolExecutor(1)
        self._waiting: dict[ResultFolder, Job] = {}
        self._begun: list[tuple[str, Future[None]]] = []  # with their models

    def expect(self, job: Job) -> None:
        self._waiting[job.target.folder] = job

    def try_early(self, folder: ResultFolder) -> None:
        """Called when this host's share is done. It does nothing if others are still working."""
        self.finish(self._waiting[folder], is_early=True)

    def finish(self, job: Job, is_early: bool = False) -> None:
        self._begun.append((job.run.model, self._thread.submit(self._finish, job, is_early)))

    def errors(self) -> dict[str, Exception]:
        """Waits for all that were begun. Returns why any failed, by model."""
        found = {}
        for model, begun in self._begun:
            try:
                begun.result()
            except StorageError:
                raise
            except Exception as error:
                log.debug("a summary failed", exc_info=True)
                found[model] = error
        return found

    def forget_errors(self) -> None:
        self._begun.clear()

    def close(self) -> None:
        self._thread.shutdown()

    def _finish(self, job: Job, is_early: bool) -> None:
        folder = job.target.folder
        if folder not in self._waiting:
            return
        if job.target.gaps(job.checkpoint):
            if is_early:
                return
            raise DamagedError(f"{folder.path} has lost chunks; run the same command again")
        del self._waiting[folder]
        try:
            # On a GPU, JAX's first program would take the memory that torch needs.
            with contextlib.nullcontext() if job.run.backend == "jax" else on_cpu():
                summarise(job, self._study, self._store)
        except DamagedError:  # the damage left the files' size and time unchanged
            self._store.writer(folder).sweep(trust_stamps=False)
            raise
        except UsageError as error:  # states so large that their squares overflow
            raise ModelError(f"its SNR cannot be computed: {error}") from error


def summarise(job: Job, study: Study, store: Store) -> None:
    """Reads only the states whose SNR is not known already, and each of those once."""
    target = job.target
    folder = job.target.folder
    size = job.target.size
    earlier = target.same_prompts()
    has_snr = not target.setting.why_no_snr()
    kept = not earlier or folder.has_states(earlier)
    stored = folder.controls(target.setting) if earlier else None
    wants_controls = study.with_controls and not target.edit and has_snr
    missing = lacking_controls(stored, size.poolings) if wants_controls else []
    known = {MEAN, *earlier.snr_by_pooling} if earlier else set()
    measured = earlier.model_dump(include=_TERMS) if earlier else Json(snr_by_pooling={})
    controls = stored
    formula = snr_formula(target.setting)
    if formula == "by_place" and earlier and not earlier.snr_formula:  # until it is refreshed
        formula = None
        missing = []
    labels = key_places(target.setting) if formula else None
    for pooling in size.poolings if has_snr else [MEAN]:
        if pooling in known and not (kept and pooling in missing):
            continue
        states = folder.chunks.by_layer(pooling, target.problems, size.orderings, labels)
        fields = snr_fields(target.setting, pooling, states)
        (measured if pooling == MEAN else measured["snr_by_pooling"]).update(fields)
        if pooling in missing:
            controls = with_controls(controls, target.setting, study.seed, pooling, states)
        del states
    summary = Summary(
        **vars(job.run) | measured,
        problems=len(target.problems),
        pooled_kept=study.keep_pooled and kept,
        snr_formula=formula,
    )
    writer = store.writer(folder)
    final = Final.of(summary, target.rows(job.checkpoint)).marked(target.setting)
    writer.finish(final, None if controls is stored else controls)
    if not study.keep_pooled:
        writer.drop_states(final.summary)
