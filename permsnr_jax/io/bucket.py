"""Objects in Google Cloud Storage. Rights on objects are enough: no call asks about the bucket.

gcsfs retries a 429, a 5xx or a dropped connection itself, with backoff.
"""

import contextlib
import functools
import logging
from collections.abc import Iterator
from typing import Any

from permsnr_jax.errors import UsageError, one_line

SCHEME = "gs://"

Stamps = dict[str, list[float]]  # size and time, by the path below a folder

_remembered: dict[str, Stamps] = {}  # by folder


@functools.cache
def _client() -> Any:
    try:
        # The package's default class asks for each bucket's layout, which needs more rights.
        from gcsfs.core import GCSFileSystem
    except ImportError as error:
        raise UsageError('gs:// needs the gcs extra; run pip install ".[gcs]"') from error
    logging.getLogger("gcsfs").addHandler(logging.NullHandler())  # it logs what it also raises
    # A listing that the client kept would hide what other hosts have written since.
    return GCSFileSystem(use_listings_cache=False, skip_instance_cache=True)


def _call(method: str, *arguments: Any, **options: Any) -> Any:
    """Every failure becomes an OSError. The client's ValueError would pass for a damaged file."""
    call = getattr(_client(), method)
    try:
        return call(*arguments, **options)
    except (FileNotFoundError, FileExistsError):
        raise
    except Exception as error:
        from gcsfs.retry import GenerationMismatchError

        if isinstance(error, GenerationMismatchError):
            raise FileExistsError(one_line(error)) from error
        refused = str(error).startswith("Forbidden") or getattr(error, "code", None) == 401
        raise (PermissionError if refused else OSError)(one_line(error)) from error


@contextlib.contextmanager
def listed_once(folder: str) -> Iterator[None]:
    """Caches one listing of the folder for all look-ups, so no other host may write to it."""
    with contextlib.suppress(FileNotFoundError):  # a missing bucket is reported at the first write
        _remembered[folder] = stamps(folder)
    try:
        yield
    finally:
        _remembered.pop(folder, None)


def _recall(path: str) -> tuple[Stamps, str] | None:
    """The remembered listing that covers the path, and the path's name in it."""
    for folder, known in list(_remembered.items()):
        if f"{path}/".startswith(f"{folder}/"):
            return known, path[len(folder) + 1 :]
    return None


def stamps(folder: str) -> Stamps:
    if recalled := _recall(folder):
        found = dict(recalled[0])
        prefix = f"{recalled[1]}/".lstrip("/")
    else:
        prefix = f"{folder.removeprefix(SCHEME)}/"
        found = {
            name: [about["size"], int(about["mtime"].timestamp())]
            for name, about in _call("find", folder, detail=True).items()
            if not name.endswith("/")  # the console's marker of a folder
        }
    return {
        name.removeprefix(prefix): stamp for name, stamp in found.items() if name.startswith(prefix)
    }


def exists(path: str) -> bool:
    if recalled := _recall(path):
        return recalled[1] in recalled[0] or bool(stamps(path))
    with contextlib.suppress(FileNotFoundError):
        return bool(_call("info", path))
    return False


def read(path: str) -> bytes:
    if (recalled := _recall(path)) and recalled[1] not in recalled[0]:
        raise FileNotFoundError(path)
    return _call("cat_file", path)


def write(path: str, data: bytes) -> None:
    """An object appears only once it is complete."""
    _call("pipe_file", path, data)
    if recalled := _recall(path):
        recalled[0][recalled[1]] = []  # the file exists, but its size and time are unknown


def remove(path: str) -> None:
    """An object, or all below a folder."""
    for object_path in [f"{path}/{name}" for name in stamps(path)] or [path]:
        remove_object(object_path)


def remove_object(path: str) -> None:
    recalled = _recall(path)
    if recalled is None or recalled[1] in recalled[0]:
        with contextlib.suppress(FileNotFoundError):
            _call("rm_file", path)
    if recalled:
        recalled[0].pop(recalled[1], None)


def generation(path: str) -> int:
    """A number that changes with every write to the object."""
    return int(_request("GET", path, json_out=True)["generation"])


def replace_generation(path: str, data: bytes, generation: int) -> None:
    """Raises FileExistsError if the object has another generation. An absent one has 0."""
    _call("pipe_file", path, data, if_generation_match=generation)


def remove_generation(path: str, generation: int) -> None:
    _request("DELETE", path, ifGenerationMatch=generation)


def _request(method: str, path: str, **options: Any) -> Any:
    return _call("call", method, "b/{}/o/{}", *path.removeprefix(SCHEME).split("/", 1), **options)
