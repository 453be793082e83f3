"""The files that task.file names, on this machine or on the hub, and their bytes."""

import contextlib
import fnmatch
import functools
import glob
import gzip
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any
from urllib.parse import unquote

from permsnr_jax.config.limits import MAX_FILE_BYTES
from permsnr_jax.errors import UsageError, one_line

_WILDCARD = re.compile(r"[*?]|\[.+?\]")
_ADDRESS = re.compile(
    r"hf://datasets/(?P<repo_id>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?/(?P<filename>.+)"
)


class UnreadableError(UsageError):
    """A file cannot be had, or does not hold what its name says."""


def unzipped_name(file: str) -> PurePath:
    return PurePath(re.sub(r"(?i)\.gz$", "", file))


def _is_pattern(file: str) -> bool:
    return bool(_WILDCARD.search(file)) and not os.path.exists(os.path.expanduser(file))


def stem_of(file: str) -> str:
    """A file's stem. For a pattern, what its files' names share, or else their folder's name."""
    if not _is_pattern(file):
        return unzipped_name(file).stem
    path = unzipped_name(file)
    names = (_WILDCARD.sub("", part).strip("_-. ") for part in (path.stem, *path.parts[-2::-1]))
    return next(filter(None, names), "")


def matching(file: str) -> list[str]:
    """The files that a name or a pattern stands for, sorted by name."""
    if not _is_pattern(file):
        return [file]
    if file.startswith("hf://"):
        found = list(map(str, _fetched(file)))
    else:
        found = list(filter(os.path.isfile, glob.glob(os.path.expanduser(file), recursive=True)))
    if not found:
        raise UnreadableError(f"task.file {file} matches no file; check the pattern")
    return sorted(found)


def read_bytes(file: str) -> bytes:
    try:
        path = _fetched(file)[0] if file.startswith("hf://") else Path(file).expanduser()
        with gzip.open(path) if file.lower().endswith(".gz") else path.open("rb") as stream:
            too_large = path.stat().st_size > MAX_FILE_BYTES
            data = b"" if too_large else stream.read(MAX_FILE_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UsageError(f"{file} cannot be unpacked ({one_line(error)}); save it again") from None
    except OSError as error:
        raise UnreadableError(
            f"task.file {file}: {error.strerror}; give a readable local file, or hf://datasets/..."
        ) from error
    if too_large or len(data) > MAX_FILE_BYTES:
        raise _too_large(file)
    return data


def _too_large(file: str) -> UsageError:
    return UsageError(f"{file} is over the limit of {MAX_FILE_BYTES >> 20} MiB; split it")


def _hub_options(address: str) -> dict[str, Any]:
    form = "hf://datasets/ORG/NAME[@REVISION]/PATH"
    if not (found := _ADDRESS.fullmatch(address)):
        raise UsageError(f"task.file is {address}; write it as {form}")
    revision = found["revision"] and unquote(found["revision"])
    return {**found.groupdict(), "repo_type": "dataset", "revision": revision}


@contextlib.contextmanager
def _asking_hub(address: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's own errors, and those of its HTTP library
        raise UnreadableError(
            f"task.file {address} cannot be fetched ({one_line(error, 150)}); check the address, "
            "the network and HF_TOKEN"
        ) from error


def _fetched(address: str) -> list[Path]:
    """Downloads an hf:// address. Offline, the client uses its cache if all files are there."""
    from huggingface_hub import errors, get_cached_repo_tree, hf_hub_download, snapshot_download

    options = _hub_options(address)
    name = options.pop("filename")
    download: Any = functools.partial(hf_hub_download, filename=name, **options)
    if is_pattern := _is_pattern(address):
        download = functools.partial(snapshot_download, allow_patterns=name, **options)
    with _asking_hub(address):
        planned: list[Any] = []
        with contextlib.suppress(errors.DryRunError):
            planned = download(dry_run=True) if is_pattern else [download(dry_run=True)]
        if all(file.file_size <= MAX_FILE_BYTES for file in planned):
            if not is_pattern:
                return [Path(download())]
            folder = Path(download())
            names = [file.path for file in get_cached_repo_tree(**options)]
            return [folder / found for found in fnmatch.filter(names, name)]
    raise _too_large(address)
