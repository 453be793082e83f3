"""Files, on a local disk or in a bucket."""

import contextlib
import errno
import json
import os
import stat
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from etils import epath

from permsnr_jax.errors import StorageError, UsageError, one_line
from permsnr_jax.io import bucket

PARTIAL = ".partial"
# What reading a file raises when it is absent or is not what we wrote. Nothing else is damage.
ABSENT = (FileNotFoundError, NotADirectoryError)
MALFORMED = (*ABSENT, ValueError, LookupError, TypeError, AttributeError)


def is_remote(path: str | epath.Path) -> bool:
    return "://" in os.fspath(path)


def as_path(path: str | os.PathLike[str]) -> epath.Path:
    text = os.fspath(path)
    if not is_remote(text):
        return epath.Path(os.path.abspath(os.path.expanduser(text)))
    if not text.startswith(bucket.SCHEME):
        raise UsageError(f"cannot use {text}; give a local path or a gs:// one")
    return epath.Path(text)


def cache_folder() -> Path:
    """The folder for files that only save time, and are safe to delete."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "permsnr_jax"


@contextlib.contextmanager
def writing(path: epath.Path) -> Iterator[None]:
    try:
        yield
    except (StorageError, UsageError):
        raise
    except (OSError, ValueError) as error:  # Orbax reports a full disk as a ValueError
        full = os.strerror(errno.ENOSPC) in str(error)
        cause = "the disk is full" if full else one_line(error)
        fix = "free some space" if full else "check the location and its permissions"
        raise StorageError(
            f"cannot write {path}: {cause}; {fix}, then run the same command to continue"
        ) from error


@contextlib.contextmanager
def reading(path: epath.Path) -> Iterator[None]:
    try:
        yield
    except (StorageError, *ABSENT):
        raise
    except OSError as error:
        raise StorageError(
            f"cannot read {path}: {one_line(error)}; nothing was deleted, so mend that and run "
            "the same command to continue"
        ) from error


def exists(path: epath.Path) -> bool:
    """Raises on a failed read, which the libraries' `exists` and `glob` report as absence."""
    with contextlib.suppress(*ABSENT), reading(path):
        return bucket.exists(os.fspath(path)) if is_remote(path) else bool(os.stat(path))
    return False


def listing(folder: epath.Path) -> list[str]:
    with contextlib.suppress(*ABSENT), reading(folder):
        if is_remote(folder):
            return sorted({name.partition("/")[0] for name in stamps(folder)})
        return sorted(os.listdir(folder))
    return []


def stamps(folder: epath.Path) -> bucket.Stamps:
    """The size and time of every file below the folder."""
    with reading(folder):
        if is_remote(folder):
            return bucket.stamps(os.fspath(folder))
        found: bucket.Stamps = {}
        for name in sorted(os.listdir(folder)):
            status = os.stat(folder / name)
            if stat.S_ISDIR(status.st_mode):
                found |= {
                    f"{name}/{below}": stamp for below, stamp in stamps(folder / name).items()
                }
            else:
                found[name] = [status.st_size, status.st_mtime_ns]
        return found


@contextlib.contextmanager
def listed_once(folders: Sequence[epath.Path]) -> Iterator[None]:
    """Lists each bucket folder once, to save requests. Nothing else may write to them."""
    with contextlib.ExitStack() as stack:
        for folder in filter(is_remote, folders):
            with reading(folder):
                stack.enter_context(bucket.listed_once(os.fspath(folder)))
        yield


def read_bytes(path: epath.Path) -> bytes:
    with reading(path):
        return bucket.read(os.fspath(path)) if is_remote(path) else path.read_bytes()


def read_into(array: np.ndarray, descriptor: int, start: int) -> None:
    """Fills a contiguous array, without a second copy and without the interpreter's lock."""
    unread = array.reshape(-1).view(np.uint8).data
    while len(unread):
        if not (count := os.preadv(descriptor, [unread], start)):
            raise OSError("the file ends early")
        unread, start = unread[count:], start + count


def write_file(path: epath.Path, content: str | bytes) -> None:
    """Readers see the old file or the whole new one."""
    data = content.encode() if isinstance(content, str) else content
    with writing(path):
        if is_remote(path):
            return bucket.write(os.fspath(path), data)
        Path(path).parent.mkdir(parents=True, exist_ok=True)  # epath's hides why it fails
        partial = Path(path.with_name(f"{path.name}.{uuid.uuid4().hex}{PARTIAL}"))
        try:
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_json(path: epath.Path, value: Any) -> None:
    write_file(path, json.dumps(value, indent=1, allow_nan=False) + "\n")


def json_lines(rows: Iterable[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(row, allow_nan=False) + "\n" for row in rows)


def read_json(path: epath.Path) -> Any:
    """Accepts any Unicode encoding, because an editor may have saved the file."""
    return json.loads(read_bytes(path))


def read_json_lines(path: epath.Path) -> list[Any]:
    return [json.loads(line) for line in read_bytes(path).splitlines() if line.strip()]


def remove(path: epath.Path) -> None:
    with writing(path):
        if is_remote(path):
            bucket.remove(os.fspath(path))
        elif path.is_dir():
            path.rmtree()
        else:
            path.unlink(missing_ok=True)


def remove_partial_files(folder: epath.Path) -> None:
    """Removes the temporary files that a process left when it was killed in `write_file`."""
    pattern = f"*.{'[0-9a-f]' * 32}{PARTIAL}"
    with reading(folder):
        for path in [] if is_remote(folder) else Path(folder).rglob(pattern):
            remove(as_path(path))


def copy_folder(source: epath.Path, target: epath.Path) -> None:
    def copy(name: str) -> None:
        write_file(target / name, read_bytes(source / name))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(copy, stamps(source)))
