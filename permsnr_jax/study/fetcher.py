"""Makes each model ready while the one before it is on the devices."""

import contextlib
import functools
import logging
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from permsnr_jax.backend import Backend, Placement
from permsnr_jax.errors import ModelError
from permsnr_jax.models.checkpoint import Checkpoint
from permsnr_jax.study.disk import Disk, Footprint, state_bytes
from permsnr_jax.study.prompts import Prompts, tokenise
from permsnr_jax.study.protocol import Assignment
from permsnr_jax.study.study import Study
from permsnr_jax.workdir.reading import Workdir

log = logging.getLogger(__name__)


class Ready(NamedTuple):
    model: str
    checkpoint: Checkpoint
    placement: Placement
    prompts: dict[str, Prompts]  # by setting


class Fetcher:
    def __init__(
        self,
        study: Study,
        workdir: Workdir,
        backend: Backend,
        models: list[tuple[Assignment, Checkpoint]],
        digests_weights: bool,
    ) -> None:
        self._study = study
        self._backend = backend
        self._models = models
        self._setting = functools.cache(workdir.setting)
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
            self._fetch(index, on_devices=index)  # in case it did not fit on the disk earlier
            return ready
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
        study = self._study
        sizes = assignment.sizes
        placement = self._backend.placement(checkpoint)
        settings = [
            self._setting(name).first(size.problems, size.orderings) for name, size in sizes.items()
        ]
        with checkpoint.unchanged():
            chat = study.chat(checkpoint, settings)
        prompts = {s.name: tokenise(study, checkpoint, chat, s, sizes[s.name]) for s in settings}
        self._fetch(index, on_devices=max(index - 1, 0))
        placement = placement._replace(dtype=assignment.dtype or placement.dtype)
        return Ready(assignment.model, checkpoint, placement, prompts)

    def _fetch(self, index: int, on_devices: int) -> None:
        assignment, checkpoint = self._models[index]
        active, later = self._footprints[on_devices : index + 1], self._footprints[index + 1 :]
        is_here = assignment.needs_weights and self._disk.fetch(checkpoint, active, later)
        if is_here and self._digests_weights:
            with checkpoint.unchanged():
                _ = checkpoint.weights  # so that the devices do not wait for the digest


def _footprint(assignment: Assignment, checkpoint: Checkpoint) -> Footprint:
    weights = 0
    if assignment.needs_weights:
        with contextlib.suppress(ModelError):  # it is reported when the model's turn comes
            weights = sum(checkpoint.to_download().values())
    states = [state_bytes(checkpoint.outline, count) for count in assignment.vectors]
    return Footprint(weights, states, checkpoint.folder.resolve())
