"""From a result's chunks to its SNR, its controls and its summary, beside the devices' work."""

import logging
from concurrent.futures import Executor, Future, ThreadPoolExecutor

from permsnr_jax.errors import DamagedError, ModelError, StorageError, UsageError
from permsnr_jax.models.checkpoint import Checkpoint
from permsnr_jax.study.job import Job
from permsnr_jax.study.study import Study
from permsnr_jax.study.target import Target
from permsnr_jax.workdir.derive import Derived, derive
from permsnr_jax.workdir.folder import ResultFolder
from permsnr_jax.workdir.marking import Final
from permsnr_jax.workdir.records import Run, Summary
from permsnr_jax.workdir.store import Store

log = logging.getLogger(__name__)

_TERMS = {
    *("snr", "snr_shuffled", "snr_by_pooling", "snr_formula", "rounding_share"),
    *("snr_by_layer", "between_by_layer", "within_by_layer"),
}


class Summariser:
    """Has one thread, which takes results in turn."""

    def __init__(self, study: Study, store: Store, helper: Executor) -> None:
        self._study = study
        self._helper = helper
        self._store = store
        self._thread = ThreadPoolExecutor(1)
        self._waiting: dict[ResultFolder, Job] = {}
        self._begun: list[tuple[str, Future[None]]] = []  # with their models

    def expect(self, job: Job) -> None:
        self._waiting[job.target.folder] = job

    def try_early(self, folder: ResultFolder) -> None:
        """Called when this host's share is done. It does nothing if others are still working."""
        for waiting, job in list(self._waiting.items()):
            if folder in (waiting, waiting.repeats):
                self.finish(job, is_early=True)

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
        writer = self._store.writer(folder)
        asked = job.target, job.checkpoint, job.run, self._study.with_controls
        try:
            derived = self._helper.submit(summarise, *asked).result()
        except DamagedError:  # the damage left the files' size and time unchanged
            del self._waiting[folder]
            for damaged in (folder, folder.repeats):
                self._store.writer(damaged).sweep(trust_stamps=False)
            raise
        except UsageError as error:  # states so large that their squares overflow
            raise ModelError(f"its SNR cannot be computed: {error}") from error
        if derived is None:
            if is_early:
                return
            raise DamagedError(f"{folder.path} has lost chunks; run the same command again")
        del self._waiting[folder]
        writer.finish(*derived)
        if not self._study.keep_pooled:
            writer.drop_states(derived.final.summary)


def summarise(target: Target, checkpoint: Checkpoint, run: Run, controls: bool) -> Derived | None:
    """None while the target has gaps."""
    if target.repeats(run).gaps(checkpoint) or target.gaps(checkpoint):
        return None
    earlier = target.same_prompts()
    summary = Summary(
        **vars(run) | (earlier.model_dump(include=_TERMS) if earlier else {}),
        problems=len(target.problems),
        pooled_kept=not earlier or target.folder.has_states(earlier),
    )
    final = Final.of(summary, target.final_rows(checkpoint, run))
    return derive(target.folder, target.setting, final, controls and not target.edit)
