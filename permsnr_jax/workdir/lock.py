"""One run at a time in a workdir. A killed run's lock never needs removing by hand."""

import contextlib
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock
from etils import epath

from permsnr_jax.errors import StorageError, UsageError
from permsnr_jax.io import bucket, files

LOCK = ".lock"
RENEW_SECONDS = 5.0
STALE_SECONDS = 30.0


class LockError(UsageError):
    """The folder is in use, or cannot be written."""


def lost(folder: epath.Path) -> StorageError:
    return StorageError(
        f"another run has taken over {folder}, because this one stalled; let that one finish"
    )


@contextlib.contextmanager
def locked(folder: epath.Path) -> Iterator[Callable[[], None]]:
    """Yields a function to call before each write. That raises if the lock has been lost."""
    with contextlib.ExitStack() as stack:
        try:
            if files.is_remote(folder):
                confirm = stack.enter_context(_Lease(folder)).confirm
            else:  # the system releases it when the process dies, and not before
                Path(folder).mkdir(parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(os.fspath(folder / LOCK), timeout=0))
                confirm = lambda: None  # noqa: E731
        except filelock.Timeout:
            raise _in_use(folder) from None
        except StorageError as error:
            if not isinstance(error.__cause__, PermissionError | FileNotFoundError):
                raise  # a fault that may pass
            raise LockError(
                f"cannot use {folder} as a workdir ({error.__cause__}); check that the bucket "
                "exists, and that this machine's account has the role Storage Object User on it"
            ) from error
        except OSError as error:
            raise LockError(
                f"cannot use {folder} as a workdir ({error}); choose a writable folder"
            ) from error
        files.remove_partial_files(folder)
        yield confirm


def _in_use(folder: epath.Path) -> LockError:
    return LockError(f"{folder} is in use by another run; wait for it, or use another --workdir")


class _Lease:
    """A bucket has no locks: the holder keeps rewriting a file, and a file at rest is stale.

    Each write names the generation that it replaces, and the bucket refuses it if there is another.
    """

    def __init__(self, folder: epath.Path) -> None:
        self._folder = folder
        self._path = folder / LOCK
        self._owner = uuid.uuid4().hex.encode()
        self._renewed = 0.0  # by the wall clock, which runs on while a machine sleeps
        self._released = threading.Event()
        self._turn = threading.Lock()
        self._renewer = threading.Thread(target=self._keep_renewing, daemon=True)

    def __enter__(self) -> "_Lease":
        found = self._read()[0]
        deadline = time.monotonic() + STALE_SECONDS
        while found and time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / 2)
            if (now := self._read()[0]) not in (found, 0):
                raise _in_use(self._folder)
            found = now
        if not self._replace(found):
            raise _in_use(self._folder)
        self._renewer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._renewer.join()
        with contextlib.suppress(OSError):  # it lapses by itself
            generation, is_ours = self._read()
            if is_ours:
                bucket.remove_generation(os.fspath(self._path), generation)

    def confirm(self) -> None:
        if time.time() - self._renewed > STALE_SECONDS / 2:
            self._renew()

    def _renew(self) -> None:
        with self._turn:
            generation, is_ours = self._read()
            if not (is_ours and self._replace(generation)):
                self._renewed = 0.0
                raise lost(self._folder)

    def _keep_renewing(self) -> None:
        while not self._released.wait(RENEW_SECONDS):
            with contextlib.suppress(StorageError):  # the next write finds out if it matters
                self._renew()

    def _read(self) -> tuple[int, bool]:
        """The file's generation, which is 0 where it is absent, and whether it is ours."""
        with contextlib.suppress(*files.ABSENT), files.reading(self._path):
            generation = bucket.generation(os.fspath(self._path))
            return generation, files.read_bytes(self._path).startswith(self._owner)
        return 0, False

    def _replace(self, generation: int) -> bool:
        now = time.time()
        with files.writing(self._path), contextlib.suppress(FileExistsError):
            text = b"%s %f" % (self._owner, now)
            bucket.replace_generation(os.fspath(self._path), text, generation)
        # A write that succeeded may be retried and then refused, so read back who owns the file.
        is_ours = self._read()[1]
        self._renewed = now if is_ours else 0.0
        return is_ours
