"""The weights that one workdir's runs have put in the hub's cache. Only those are ever removed.

Each has an empty file as its mark, in its repository's folder. The marks outlive a run, or a
restart would take the last run's downloads for the user's own.
"""

import contextlib
import hashlib
import logging
import os
from collections.abc import Collection
from pathlib import Path

from huggingface_hub import constants, scan_cache_dir

from permsnr_jax.io import files
from permsnr_jax.models.checkpoint import Checkpoint

log = logging.getLogger(__name__)


def cache() -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser().resolve()


class Downloads:
    def __init__(self, workdir: str) -> None:
        key = hashlib.sha256(os.fsencode(files.as_path(workdir))).hexdigest()[:16]
        self._marks = f".permsnr/{key}"

    def fetch(self, checkpoint: Checkpoint, lacking: Collection[str]) -> None:
        """Marks the files first, so that a kill leaves none unmarked."""
        for name in lacking:
            (marks := self._marks_of(checkpoint.folder)).mkdir(parents=True, exist_ok=True)
            (marks / name).touch()
        checkpoint.fetch()

    def by_snapshot(self) -> dict[Path, list[Path]]:
        found: dict[Path, list[Path]] = {}
        for mark in sorted(cache().glob(f"*/{self._marks}/*/*")):
            snapshot = mark.parents[3] / "snapshots" / mark.parent.name
            found.setdefault(snapshot, []).append(snapshot / mark.name)
        return found

    def sizes(self) -> dict[Path, int]:
        return {
            snapshot: sum(path.stat().st_size for path in paths if path.exists())
            for snapshot, paths in self.by_snapshot().items()
        }

    def remove(self, snapshot: Path) -> None:
        """The hub's client keeps what another revision or repository shares."""
        paths, repository = self.by_snapshot().get(snapshot, []), snapshot.parents[1]
        log.info("making room: removing the weights that this study downloaded to %s", repository)
        with contextlib.suppress(FileNotFoundError):  # hosts that share a cache all do this
            found = scan_cache_dir(cache())
            held = (f for repo in found.repos for rev in repo.revisions for f in rev.files)
            found.delete_files(*(file for file in held if file.file_path in paths)).execute()
        killed = repository.glob("blobs/*.incomplete")
        for path in (*killed, *(self._marks_of(snapshot) / path.name for path in paths)):
            path.unlink(missing_ok=True)

    def _marks_of(self, snapshot: Path) -> Path:
        return snapshot.parents[1] / self._marks / snapshot.name
