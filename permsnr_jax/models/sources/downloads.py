"""The weights that one workdir's runs have put in the hub's cache. Only those are ever removed.

Each file gets a mark once it has arrived, in its repository's folder. The mark holds the file's
size and time, so it does not fit one that the user fetches later. The marks outlive a run, or a
restart would take the last run's downloads for the user's own.
"""

import contextlib
import hashlib
import logging
import os
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
from huggingface_hub import DeleteCacheStrategy, HFCacheInfo, constants, scan_cache_dir

from permsnr_jax.io import files
from permsnr_jax.models.checkpoint import Checkpoint
from permsnr_jax.models.sources.hub import PARALLEL_DOWNLOADS

log = logging.getLogger(__name__)


def cache() -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser().resolve()


class Downloads:
    def __init__(self, workdir: str) -> None:
        key = hashlib.sha256(os.fsencode(files.as_path(workdir))).hexdigest()[:16]
        self._marks = f".permsnr/{key}"

    def fetch(self, checkpoint: Checkpoint, lacking: Collection[str]) -> None:
        def fetch_and_mark(name: str) -> None:
            if not (path := checkpoint.folder / name).exists():
                checkpoint.fetch(name)
                mark = path.parents[2] / self._marks / path.parent.name / name
                files.write_file(files.as_path(mark), _stamp(path))

        with ThreadPoolExecutor(PARALLEL_DOWNLOADS) as pool:
            list(pool.map(fetch_and_mark, lacking))
        checkpoint.fetch()  # those that the cache holds under another revision

    def sizes(self) -> dict[Path, int]:
        """By snapshot: the bytes that removing it would free."""
        if not (downloaded := self._by_snapshot()):
            return {}
        held = scan_cache_dir(cache())
        return {
            snapshot: _removal(held, paths).expected_freed_size
            for snapshot, paths in downloaded.items()
        }

    def remove(self, snapshot: Path) -> None:
        paths = self._by_snapshot().get(snapshot, [])
        repository = snapshot.parents[1]
        log.info("making room: removing the weights that this study downloaded to %s", repository)
        with contextlib.suppress(FileNotFoundError):  # hosts that share a cache all do this
            _removal(scan_cache_dir(cache()), paths).execute()
        files.remove(files.as_path(repository / self._marks / snapshot.name))
        # A killed download leaves these files, and is never resumed. A running one holds the lock.
        for part in repository.glob("blobs/*.*.incomplete"):
            lock = cache() / ".locks" / repository.name / f"{part.name.partition('.')[0]}.lock"
            with contextlib.suppress(filelock.Timeout), filelock.FileLock(lock, timeout=0):
                part.unlink(missing_ok=True)

    def _by_snapshot(self) -> dict[Path, list[Path]]:
        found: dict[Path, list[Path]] = {}
        for mark in sorted(cache().glob(f"*/{self._marks}/*/*")):
            path = mark.parents[3] / "snapshots" / mark.parent.name / mark.name
            with contextlib.suppress(FileNotFoundError):
                if mark.read_text() == _stamp(path):
                    found.setdefault(path.parent, []).append(path)
        return found


def _stamp(path: Path) -> str:
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns}"


def _removal(held: HFCacheInfo, paths: Collection[Path]) -> DeleteCacheStrategy:
    """The hub's client keeps what another revision or repository shares."""
    every = (file for repo in held.repos for revision in repo.revisions for file in revision.files)
    return held.delete_files(*(file for file in every if file.file_path in paths))
