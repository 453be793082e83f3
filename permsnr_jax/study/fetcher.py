"""Has helpers make each model ready while the one before it is on the devices."""

import contextlib
import functools
import logging
import operator
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from permsnr_jax.backend import Backend, Placement, Rounding, Workload
from permsnr_jax.errors import ModelError
from permsnr_jax.models.checkpoint import Checkpoint
from permsnr_jax.study.disk import Disk, Footprint, state_bytes
from permsnr_jax.study.helpers import Helpers
from permsnr_jax.study.prompts import Prompts, tokenise
from permsnr_jax.study.protocol import Assignment
from permsnr_jax.study.study import Study
from permsnr_jax.workdir.reading import Workdir

log = logging.getLogger(__name__)


class Ready(NamedTuple):
    model: str
    checkpoint: Checkpoint  # with its digests taken
    placement: Placement
    prompts: dict[str, Prompts]  # by setting
    assignment: Assignment
    rounding: Rounding | None = None  # where it would be loaded in bfloat16, and can be tested

    @property
    def work(self) -> Workload:
        return functools.reduce(operator.or_, (prompts.work for prompts in self.prompts.values()))

    @property
    def centres(self) -> np.ndarray | None:
        return self.rounding.centres if self.rounding and self.is_rounded else None

    @property
    def is_rounded(self) -> bool:
        return self.placement.dtype == "bfloat16"

    def in_dtype(self, dtype: str) -> "Ready":
        return self._replace(placement=self.placement._replace(dtype=dtype))


class Fetcher:
    def __init__(
        self,
        study: Study,
        workdir: Workdir,
        backend: Backend,
        helpers: Helpers,
        models: list[tuple[Assignment, Checkpoint]],
        digests_weights: bool,
    ) -> None:
        self._study = replace(study, settings=[])  # a helper reads those from the workdir
        self._workdir = workdir
        self._backend = backend
        self._helpers = helpers
        self._models = models
        self._digests_weights = digests_weights
        self._disk = Disk(str(workdir.path), study.keep_pooled)
        with ThreadPoolExecutor(16) as pool:
            self._footprints = list(pool.map(lambda model: _footprint(*model), models))
        for line in self._disk.shortages(self._footprints):
            log.warning("%s", line)
        self._ahead = self._begin(0)

    def take(self, index: int) -> Ready:
        """Models are taken in their order."""
        try:
            ready = self._ahead.result()
            # Again, in case it did not fit on the disk earlier.
            fetched = self._fetch(index, ready.checkpoint, on_devices=index)
            return self._probed(ready._replace(checkpoint=fetched.result()))
        finally:
            if index + 1 < len(self._models):
                self._ahead = self._begin(index + 1)

    def _begin(self, index: int) -> Future[Ready]:
        thread = ThreadPoolExecutor(1)
        begun = thread.submit(self._make_ready, index)
        thread.shutdown(wait=False)  # an error does not wait for a download
        return begun

    def _make_ready(self, index: int) -> Ready:
        assignment, checkpoint = self._models[index]
        if not assignment.has_work:  # what was read before the fingerprint may have changed since
            checkpoint = replace(checkpoint)
        with checkpoint.unchanged():
            asked = self._study, self._workdir, checkpoint, assignment
            prompts = self._helpers.tokens.submit(_tokenised, *asked)
            if self._footprints[index].weights:  # a model that is refused is not downloaded
                prompts.result()
            fetched = self._fetch(index, checkpoint, on_devices=max(index - 1, 0))
            prompts.result()
            checkpoint = fetched.result()
        placement = self._backend.placement(checkpoint)
        placement = placement._replace(dtype=assignment.dtype or placement.dtype)
        ready = Ready(assignment.model, checkpoint, placement, prompts.result(), assignment)
        is_here = not self._footprints[index].weights or not checkpoint.to_download()
        return self._probed(ready) if is_here else ready

    def _probed(self, ready: Ready) -> Ready:
        if ready.rounding or not (ready.is_rounded and ready.assignment.needs_weights):
            return ready
        prompts = max(ready.prompts.values(), key=lambda found: len(found.requests[0].tokens))
        text = prompts.ordinary_text if ready.assignment.centred else None
        # Beside the self-check, so that the two take turns.
        asked = self._helpers.checks, ready.checkpoint, prompts.requests[0].tokens, text
        return ready._replace(rounding=self._backend.probe(*asked))

    def _fetch(self, index: int, checkpoint: Checkpoint, on_devices: int) -> Future[Checkpoint]:
        disk = self._disk if self._models[index][0].needs_weights else None
        active, later = self._footprints[on_devices : index + 1], self._footprints[index + 1 :]
        asked = checkpoint, disk, active, later, self._digests_weights
        return self._helpers.files.submit(_fetched, *asked)


def _tokenised(
    study: Study, workdir: Workdir, checkpoint: Checkpoint, assignment: Assignment
) -> dict[str, Prompts]:
    sizes = assignment.sizes
    settings = [workdir.setting(name).first(s.problems, s.orderings) for name, s in sizes.items()]
    chat = study.chat(checkpoint, settings)
    return {s.name: tokenise(study, checkpoint, chat, s, sizes[s.name]) for s in settings}


def _fetched(
    checkpoint: Checkpoint,
    disk: Disk | None,
    active: Sequence[Footprint],
    later: Sequence[Footprint],
    digests_weights: bool,
) -> Checkpoint:
    """Both digests are taken at once, so the disk is read once, into the page cache."""
    with checkpoint.unchanged(), ThreadPoolExecutor(1) as beside:
        fingerprint = beside.submit(lambda: checkpoint.fingerprint)
        if disk and disk.fetch(checkpoint, active, later) and digests_weights:
            _ = checkpoint.weights
        fingerprint.result()
    return checkpoint


def _footprint(assignment: Assignment, checkpoint: Checkpoint) -> Footprint:
    weights = 0
    if assignment.needs_weights:
        with contextlib.suppress(ModelError):  # it is reported when the model's turn comes
            weights = sum(checkpoint.to_download().values())
    states = [state_bytes(checkpoint.outline, count) for count in assignment.vectors]
    return Footprint(weights, states, checkpoint.folder.resolve())
