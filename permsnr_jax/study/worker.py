"""What each host does for each command. Host 0 has one of these too."""

import gc
import importlib
import logging
import math
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import replace

from permsnr_jax.backend import Aids, Backend, Loaded
from permsnr_jax.errors import UsageError
from permsnr_jax.io.stopwatch import Stopwatch
from permsnr_jax.models.checkpoint import Checkpoint
from permsnr_jax.models.sources import locate_all
from permsnr_jax.study import protocol
from permsnr_jax.study.fetcher import Fetcher, Ready
from permsnr_jax.study.helpers import Helpers
from permsnr_jax.study.hosts import Hosts
from permsnr_jax.study.intervention import steering
from permsnr_jax.study.measure import Part, measure, streams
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
        self.helpers = Helpers.start(0)
        self.stopwatch = Stopwatch()
        self.checkpoints: dict[str, Checkpoint] = {}  # those that Inspect has passed
        # Host 0 replaces these two: it holds the lock, and summarises.
        self.writer: Callable[[ResultFolder], Writer] = self._guest_writer
        self.on_filled: Callable[[ResultFolder], None] = lambda folder: None

    def obey(self, command: protocol.Command) -> Record:
        """Calls the method that is named after the command."""
        return getattr(self, f"_{type(command).__name__.lower()}")(command) or Facts()

    def close(self) -> None:
        self.helpers.close()

    def locate(self, sources: Iterable[str]) -> dict[str, Future[Checkpoint]]:
        study = self._study
        sources = list(sources)
        new = [source for source in sources if source not in self._located]
        self._located |= locate_all(new, study.tokenizer, study.backend)
        return {source: self._located[source] for source in sources}

    def _greet(self, command: protocol.Greet) -> Facts:
        self.backend = self._start()
        asked = self._study.helpers
        if count := self.backend.helpers if asked is None else asked:
            self.helpers = Helpers.start(count)
            importlib.import_module("orbax.checkpoint")  # now, and not beside the first stream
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
        # Before anything is read from its files. Hashing can wait where no result is at stake.
        identity = checkpoint.fingerprint if command.has_work else checkpoint.commit
        if not command.is_finished:
            self._study.check(checkpoint)
        self.checkpoints[command.model] = checkpoint
        return Facts(values={f"the weights, config or tokenizer of {command.model}": identity})

    def _queue(self, command: protocol.Queue) -> None:
        models = [
            (assignment, self.checkpoints[assignment.model]) for assignment in command.assignments
        ]
        self._fetcher = Fetcher(
            self._study, self._workdir, self.backend, self.helpers, models, self._hosts.is_leader
        )

    def _prepare(self, command: protocol.Prepare) -> Facts:
        self._loaded = None
        gc.collect()  # the last model's weights go before this one's come
        self.ready = ready = self._fetcher.take(command.index)
        model = ready.model
        values = {f"the weights, config or tokenizer of {model}": ready.checkpoint.fingerprint}
        values |= {f"the token ids of {s} {model}": p.digest() for s, p in ready.prompts.items()}
        return Facts(values=values | {f"the dtype of {model}": ready.placement.dtype})

    def _load(self, command: protocol.Load) -> protocol.Weighed:
        self.ready = self.ready.in_dtype(command.dtype)
        model, checkpoint, (_, device, dtype), *_ = self.ready
        self._parts = list(map(self._part, command.shares))
        self._streams = list(streams(self._parts))
        if self._loaded is None:
            work = self.ready.work
            work = replace(work, prompts=math.ceil(work.prompts / self._hosts.count))
            log.info("loading %s in %s on %s", model, dtype, device)
            first = self._streams[0][:2] if self._streams else None
            aids = Aids(self.helpers.checks, self.stopwatch, first, self.ready.centres)
            with self.stopwatch.on("loading"), checkpoint.unchanged() as self._confirm_files:
                self._loaded = self.backend.load(checkpoint, work, dtype, aids)
        return protocol.Weighed(parameters=self._loaded.parameters)

    def _measure(self, command: protocol.Measure) -> None:
        model = self._loaded
        checkpoint = self.ready.checkpoint
        parts = self._parts
        assert model is not None
        if command.edit:
            folder = parts[0].writer.folder
            model = model.steered(steering(checkpoint.architecture, folder, *command.edit))

        def may_go_on() -> bool:
            if checkpoint.backend != "jax":  # torch may compute from the files themselves
                self._confirm_files()
            return not self._hosts.peer_has_failed()

        count = sum(len(p.gaps) for p in parts)
        limit = max(p.prompts.size.new_tokens for p in parts)
        log.info("measuring %s", command.label)
        with Bar(count, command.progress, limit) as bar, self.stopwatch.noticing_compiles():
            measure(model, self._streams, bar, self.stopwatch, may_go_on)

    def _part(self, share: protocol.Share) -> Part:
        most = self._study.chunk_prompts or self.backend.chunk_prompts
        writer = self.writer(ResultFolder(self._workdir.path / share.folder))
        prompts = self.ready.prompts[share.setting]
        return Part(prompts, share.gaps, most, writer, self.helpers.tokens, self.on_filled)

    def _stop(self, command: protocol.Stop) -> None:
        self._loaded = None

    def _guest_writer(self, folder: ResultFolder) -> Writer:
        return guest_writer(self._workdir, folder)
