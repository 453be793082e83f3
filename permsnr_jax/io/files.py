"""Files, on a local disk or in a bucket."""

import contextlib
import errno
import json
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import fsspec.config
from etils import epath

from permsnr_jax.errors import StorageError, UsageError, one_line

PARTIAL = ".partial"
# What reading a file raises when it is absent or is not what we wrote. Nothing else is damage.
ABSENT = (FileNotFoundError, NotADirectoryError)
MALFORMED = (*ABSENT, ValueError, LookupError, TypeError, AttributeError)

_COPY_BYTES = 1 << 24


def is_remote(path: str | epath.Path) -> bool:
    return "://" in os.fspath(path)


def as_path(path: str | os.PathLike[str]) -> epath.Path:
    text = os.fspath(path)
    if not is_remote(text):
        return epath.Path(os.path.abspath(os.path.expanduser(text)))
    if not text.startswith("gs://"):
        raise UsageError(f"cannot use {text}; give a local path or a gs:// one")
    # A remembered listing would hide what other hosts have written since.
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
    return epath.Path(text)


def cache_folder() -> Path:
    """For what is quick to have and safe to delete."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "permsnr_jax"


@contextlib.contextmanager
def writing(path: epath.Path) -> Iterator[None]:
    try:
        yield
    except StorageError:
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
    """The libraries' own `exists` and `glob` take any failure for absence."""
    with contextlib.suppress(*ABSENT), reading(path):
        return path.exists() if is_remote(path) else bool(os.stat(path))
    return False


def listing(folder: epath.Path) -> list[str]:
    with contextlib.suppress(*ABSENT), reading(folder):
        return sorted(child.name for child in folder.iterdir())
    return []


def read_bytes(path: epath.Path) -> bytes:
    with reading(path):
        return path.read_bytes()


def write_file(path: epath.Path, content: str | bytes) -> None:
    """Readers see the old file or the whole new one."""
    data = content.encode() if isinstance(content, str) else content
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        if is_remote(path):  # an object appears only once it is complete
            path.write_bytes(data)
            return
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
    """Whatever Unicode encoding an editor saved it in."""
    return json.loads(read_bytes(path))


def read_json_lines(path: epath.Path) -> list[Any]:
    return [json.loads(line) for line in read_bytes(path).splitlines() if line.strip()]


def remove(path: epath.Path) -> None:
    with writing(path):
        if path.is_dir():
            path.rmtree()
        else:
            path.unlink(missing_ok=True)


def remove_partial_files(folder: epath.Path) -> None:
    """Those that a kill left in the middle of `write_file`."""
    for path in [] if is_remote(folder) else Path(folder).rglob(f"*.{'[0-9a-f]' * 32}{PARTIAL}"):
        remove(as_path(path))


def files_under(folder: epath.Path) -> Iterator[epath.Path]:
    for child in sorted(folder.iterdir()):
        if child.is_dir():
            yield from files_under(child)
        else:
            yield child


def copy_folder(source: epath.Path, target: epath.Path) -> None:
    for file in files_under(source):
        copy = target / file.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        with file.open("rb") as reader, copy.open("wb") as writer:
            while piece := reader.read(_COPY_BYTES):
                writer.write(piece)
