"""The only way to write to a workdir: holding its lock gives you a Store."""

import contextlib
import hashlib
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from permsnr_jax.errors import UsageError, one_line
from permsnr_jax.io import files
from permsnr_jax.tasks.problem import Setting
from permsnr_jax.workdir import lock
from permsnr_jax.workdir.admission import Admitted
from permsnr_jax.workdir.folder import ResultFolder
from permsnr_jax.workdir.reading import (
    MANIFEST,
    ORDERINGS,
    PLACES,
    PROBLEMS,
    PROMPTS,
    Workdir,
    identity,
)
from permsnr_jax.workdir.records import SERVED, Registered
from permsnr_jax.workdir.size import Size
from permsnr_jax.workdir.writer import Writer

_PLAIN_HUB_ID = re.compile(r"\w[\w.]*(?:-[\w.]+)*/\w[\w.]*(?:-[\w.]+)*", re.ASCII)


@contextlib.contextmanager
def locked(path: str | os.PathLike[str]) -> Iterator["Store"]:
    with lock.locked(files.as_path(path)) as confirm:
        yield Store(path, confirm)


def guest_writer(workdir: Workdir, folder: ResultFolder) -> Writer:
    """For a host that writes under host 0's lock, as long as that run is the latest."""

    def confirm() -> None:
        if Workdir(workdir.path).manifest.run != workdir.manifest.run:
            raise lock.lost(workdir.path)

    return Writer(folder, confirm)


class Store(Workdir):
    def __init__(self, path: str | os.PathLike[str], confirm: Callable[[], None]) -> None:
        super().__init__(path)
        self._confirm = confirm

    def writer(self, folder: ResultFolder) -> Writer:
        return Writer(folder, self._confirm)

    def update(self, **changes: Any) -> None:
        """Changes fields of the manifest."""
        self.manifest = self.manifest.changed(**changes)
        self._confirm()
        files.write_json(self.path / MANIFEST, self.manifest.model_dump())

    def claim(self, admitted: Admitted, sizes: Mapping[str, Size], **about: Any) -> None:
        """Writes in an order that keeps the manifest true of the files if the run is killed."""
        self.update(settings=admitted.known, sizes=sizes, **about)
        for setting in admitted.settings:
            self._write_setting(setting, sizes[setting.name])
        whole = {setting.name: identity(setting) for setting in admitted.settings}
        unchecked = [name for name in self.manifest.unchecked if name not in whole]
        self.update(settings=admitted.known | whole, retired=admitted.retired, unchecked=unchecked)

    def register(self, model: str, revision: str | None, fingerprint: str, backend: str) -> None:
        """Records which weights a name stands for, at the next `update`."""
        entry = self.manifest.models.get(model)
        if entry and entry.fingerprint != fingerprint and self.holds_work(model):
            if entry.revision == entry.fingerprint:
                pinned = f"{model.partition('@')[0]}@{entry.revision}"
                raise UsageError(
                    f"models: the revision of {model} is now {revision}, but {self.path} holds "
                    f"results of another; name it {pinned} to continue, or use another --workdir"
                )
            raise UsageError(
                f"models: the weights, config or tokenizer of {model} differ from those behind "
                f"the results in {self.path}; restore them, or use another --workdir"
            )
        folder = entry.folder if entry else self._new_folder_name(model)
        entry = Registered(
            folder=folder, revision=revision, fingerprint=fingerprint, backend=backend
        )
        self.manifest = self.manifest.changed(models=self.manifest.models | {model: entry})

    def register_served(
        self, model: str, reported: str | None = None, dropped: Collection[str] = ()
    ) -> None:
        """`reported` is the name in the server's replies, which often has a date or a version."""
        entry = self.manifest.models.get(model)
        known = entry.revision if entry else None
        if reported and known not in (None, reported) and self.holds_work(model):
            raise self.other_model(model, reported)
        revision = reported or known
        folder = entry.folder if entry else self._new_folder_name(model)
        fingerprint = f"{model} {revision}"
        entry = Registered(
            folder=folder,
            revision=revision,
            fingerprint=fingerprint,
            backend=SERVED,
            dropped=sorted(dropped),
        )
        self.update(models=self.manifest.models | {model: entry})

    def other_model(self, model: str, reported: str) -> UsageError:
        return UsageError(
            f"models: {model} is now {one_line(reported, 100)}, but {self.path} holds results of "
            f"{self.manifest.models[model].revision}; serve that again, or use another --workdir"
        )

    def _write_setting(self, setting: Setting, size: Size) -> None:
        for name, rows in {
            ORDERINGS: setting.ordering_records(),  # first: it shows that the folder is ours
            PROBLEMS: (problem.stored() for problem in setting.problems),
            PROMPTS: setting.first(size.problems, size.orderings).records(),
        }.items():
            self._confirm()
            files.write_file(self.path / setting.name / name, files.json_lines(rows))
        if any(places := [problem.place for problem in setting.problems]):
            files.write_json(self.path / setting.name / PLACES, {"places": places})

    def _new_folder_name(self, model: str) -> str:
        name = folder_name(model)
        taken = {e.folder.lower() for e in self.manifest.models.values()}
        return f"{name}-{_short_digest(model)}" if name.lower() in taken else name


def folder_name(model: str) -> str:
    """One safe folder name, distinct for distinct models."""
    if _PLAIN_HUB_ID.fullmatch(model):
        return model.replace("/", "--")
    readable = re.sub(r"[^\w.@-]+", "_", model.rstrip("/").rpartition("/")[2], flags=re.ASCII)
    return f"{readable.lstrip('.-')[:60]}-{_short_digest(model)}"


def _short_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:8]
