"""What each host does for each command. Host 0 has one of these too."""

import functools
import gc
import logging
import math
import operator
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import replace

from permsnr_jax.backend import Backend, Loaded
from permsnr_jax.errors import UsageError
from permsnr_jax.models.checkpoint import Checkpoint
from permsnr_jax.models.sources import locate_all
from permsnr_jax.study import protocol
from permsnr_jax.study.fetcher import Fetcher, Ready
from permsnr_jax.study.hosts import Hosts
from permsnr_jax.study.intervention import steering
from permsnr_jax.study.measure import Part, measure
from permsnr_jax.study.progress import Bar
from permsnr_jax.study.protocol import Facts
from permsnr_jax.study.study import Study
from permsnr_jax.workdir.folder import ResultFolder
from permsnr_jax.workdir.reading import Workdir
from permsnr_jax.workdir.records import Record
from permsnr_jax.workdir.store import guest_writer
from permsnr_jax.workdir.writer import Writer

log = logging.getLogger(__name__)


class Worker:
    backend: Backend  # from Greet on
    ready: Ready  # from Prepare on

    def __init__(self, study: Study, path: str, hosts: Hosts, start: Callable[[], Backend]) -> None:
        self._study = study
        self._path = path
        self._hosts = hosts
        self._start = start
        self._located: dict[str, Future[Checkpoint]] = {}
        self._loaded: Loaded | None = None
        self.checkpoints: dict[str, Checkpoint] = {}  # those that Inspect has passed
        # Host 0 replaces these two: it holds the lock, and summarises.
        self.writer: Callable[[ResultFolder], Writer] = self._guest_writer
        self.on_filled: Callable[[ResultFolder], None] = lambda folder: None

    def obey(self, command: protocol.Command) -> Record:
        """Calls the method that is named after the command."""
        return getattr(self, f"_{type(command).__name__.lower()}")(command) or Facts()

    def locate(self, sources: Iterable[str]) -> dict[str, Future[Checkpoint]]:
        study = self._study
        sources = list(sources)
        new = [source for source in sources if source not in self._located]
        self._located |= locate_all(new, study.tokenizer, study.backend)
        return {source: self._located[source] for source in sources}

    def _greet(self, command: protocol.Greet) -> Facts:
        self.backend = self._start()
        if not self._hosts.is_leader:  # host 0 announces after the workdir accepts the run
            self.backend.announce()
        return Facts(values=self._study.determinants(self.backend.dtype))

    def _open(self, command: protocol.Open) -> None:
        self._workdir = Workdir(self._path)
        if self._workdir.manifest.run != command.run:
            raise UsageError(
                f"host 0's workdir is not visible at {self._path}; use gs:// or a shared disk"
            )
        self.locate(command.sources)

    def _inspect(self, command: protocol.Inspect) -> Facts:
        checkpoint = replace(self._located[command.source].result(), asked_backend=command.backend)
        fingerprint = checkpoint.fingerprint  # before anything is read from its files
        if not command.is_finished:
            self._study.check(checkpoint)
        self.checkpoints[command.model] = checkpoint
        return Facts(values={f"the weights, config or tokenizer of {command.model}": fingerprint})

    def _queue(self, command: protocol.Queue) -> None:
        models = [
            (assignment, self.checkpoints[assignment.model]) for assignment in command.assignments
        ]
        is_leader = self._hosts.is_leader
        self._fetcher = Fetcher(self._study, self._workdir, self.backend, models, is_leader)

    def _prepare(self, command: protocol.Prepare) -> Facts:
        self._loaded = None
        gc.collect()  # the last model's weights go before this one's come
        self.ready = ready = self._fetcher.take(command.index)
        values = {
            f"the token ids of {s} {ready.model}": p.digest() for s, p in ready.prompts.items()
        }
        return Facts(values=values | {f"the dtype of {ready.model}": ready.placement.dtype})

    def _load(self, command: protocol.Load) -> protocol.Weighed:
        model, checkpoint, (_, device, dtype), prompts = self.ready
        if self._loaded is None:
            work = functools.reduce(
                operator.or_, (tokenised.work for tokenised in prompts.values())
            )
            work = replace(work, prompts=math.ceil(work.prompts / self._hosts.count))
            log.info("loading %s in %s on %s", model, dtype, device)
            with checkpoint.unchanged() as self._confirm_files:
                self._loaded = self.backend.load(checkpoint, work, dtype)
                if self._hosts.is_leader:
                    _ = checkpoint.weights
        return protocol.Weighed(parameters=self._loaded.parameters)

    def _measure(self, command: protocol.Measure) -> None:
        model = self._loaded
        checkpoint = self.ready.checkpoint
        parts = []
        assert model is not None
        for share in command.shares:
            folder = ResultFolder(self._workdir.path / share.folder)
            prompts = self.ready.prompts[share.setting]
            filled = self.on_filled
            parts.append(Part(prompts, share.gaps, self.writer(folder), filled))
            if command.edit:
                model = model.steered(steering(checkpoint.architecture, folder, *command.edit))

        def may_go_on() -> bool:
            if checkpoint.backend != "jax":  # torch may compute from the files themselves
                self._confirm_files()
            return not self._hosts.peer_has_failed()

        most = self._study.chunk_prompts or self.backend.chunk_prompts
        count = sum(len(p.gaps) for p in parts)
        limit = max(p.prompts.size.new_tokens for p in parts)
        log.info("measuring %s", command.label)
        with Bar(count, command.progress, limit) as bar:
            measure(model, parts, most, bar, may_go_on)

    def _stop(self, command: protocol.Stop) -> None:
        self._loaded = None

    def _guest_writer(self, folder: ResultFolder) -> Writer:
        return guest_writer(self._workdir, folder)
