"""One run at a time in a workdir. A killed run's lock never needs removing by hand."""

import contextlib
import os
import threading
import time
import uuid
from collections.abc import Iterator

import filelock
from etils import epath

from permsnr_jax.errors import StorageError, UsageError
from permsnr_jax.io import bucket, files

LOCK = ".lock"
RENEW_SECONDS = 5.0
STALE_SECONDS = 30.0


@contextlib.contextmanager
def locked(folder: epath.Path) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        try:
            if files.is_remote(folder):
                stack.enter_context(_leased(folder))
            else:  # the system releases it when the process dies
                folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(os.fspath(folder / LOCK), timeout=0))
        except filelock.Timeout:
            raise _in_use(folder) from None
        except StorageError as error:
            if not isinstance(error.__cause__, PermissionError | FileNotFoundError):
                raise  # a fault that may pass
            raise UsageError(
                f"cannot use {folder} as a workdir ({error.__cause__}); check that the bucket "
                "exists, and that this machine's account has the role Storage Object User on it"
            ) from error
        except OSError as error:
            raise UsageError(
                f"cannot use {folder} as a workdir ({error}); choose a writable folder"
            ) from error
        files.remove_partial_files(folder)
        yield


def _in_use(folder: epath.Path) -> UsageError:
    return UsageError(f"{folder} is in use by another run; wait for it, or use another --workdir")


@contextlib.contextmanager
def _leased(folder: epath.Path) -> Iterator[None]:
    """A bucket has no locks: the holder keeps rewriting a file, and a file at rest is stale."""
    path, owner = folder / LOCK, uuid.uuid4().hex

    def read() -> str:
        with contextlib.suppress(*files.ABSENT):
            return files.read_bytes(path).decode(errors="replace")
        return ""

    def renew() -> None:
        files.write_file(path, f"{owner} {time.time()}")

    if found := read():
        deadline = time.monotonic() + STALE_SECONDS
        while time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / 2)
            if read() not in (found, ""):
                raise _in_use(folder)
    renew()
    time.sleep(RENEW_SECONDS / 2)  # of two runs that start together, the later write wins
    if not read().startswith(owner):
        raise _in_use(folder)

    released = threading.Event()

    def keep_renewing() -> None:
        while not released.wait(RENEW_SECONDS):
            with contextlib.suppress(StorageError):  # the next renewal may get through
                renew()

    renewer = threading.Thread(target=keep_renewing, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        released.set()
        renewer.join()
        with contextlib.suppress(OSError):  # it lapses by itself
            bucket.remove_object(os.fspath(path))
