"""Files and Orbax checkpoints, on a local disk or in a bucket. All Orbax calls are here."""

import contextlib
import errno
import functools
import json
import logging
import math
import os
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import fsspec.config
import jax
import numpy as np
from etils import epath

from permsnr_jax.errors import StorageError, UsageError, one_line

PARTIAL = ".partial"

_COPY_BYTES = 1 << 24
_FILE_BYTES = 1 << 27  # an array is stored in pieces of about this size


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
    return json.loads(path.read_bytes())


def read_json_lines(path: epath.Path) -> list[Any]:
    return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]


def remove(path: epath.Path) -> None:
    if path.is_dir():
        path.rmtree()
    else:
        path.unlink(missing_ok=True)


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


def save_arrays(folder: epath.Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Writes an Orbax checkpoint from this process alone, replacing any that is there."""
    with writing(folder):
        remove(folder)
        if not is_remote(folder):
            _checkpointer().save(folder, dict(arrays))
            return
        # Staged, so that buckets are reached through one client, with one set of credentials.
        with tempfile.TemporaryDirectory() as scratch:
            _checkpointer().save(as_path(scratch) / "arrays", dict(arrays))
            copy_folder(as_path(scratch) / "arrays", folder)


def load_array(folder: epath.Path, name: str) -> np.ndarray:
    import orbax.checkpoint as ocp

    if is_remote(folder):
        with tempfile.TemporaryDirectory() as scratch:
            copy_folder(folder, as_path(scratch))
            return load_array(as_path(scratch), name)
    wanted = ocp.args.PyTreeRestore(
        {name: 0}, {name: ocp.RestoreArgs(restore_type=np.ndarray)}, partial_restore=True
    )
    array = _checkpointer().restore(folder, args=wanted)[name]
    if not isinstance(array, np.ndarray):
        raise ValueError(f"it holds no array named {name}")
    return array


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp

    # By default every host takes part in every save; ours each keep their own pace.
    here = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=here, active_processes={here})
    handler = ocp.PyTreeCheckpointHandler(
        use_ocdbt=False,
        use_compression=False,
        multiprocessing_options=alone,
        type_handler_registry=_array_handlers(),
    )
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


@functools.cache
def _array_handlers() -> Any:
    import orbax.checkpoint as ocp
    import tensorstore

    # Orbax warns at every call that two features which we do not use are off.
    harmless = ("No jax.Array in TypeHandlerRegistry", "Skipping merge of OCDBT")
    logging.getLogger("absl").addFilter(
        lambda record: not any(text in record.getMessage() for text in harmless)
    )

    class AnyHostHandler(ocp.type_handlers.NumpyHandler):
        """Orbax's own writes NumPy arrays on host 0 only, and silently nothing on the others."""

        async def serialize(self, values: Any, infos: Any, args: Any = None) -> list[Any]:
            for array, info in zip(values, infos, strict=True):
                rows = math.ceil(len(array) / math.ceil(array.nbytes / _FILE_BYTES))
                spec = {
                    "driver": "zarr",
                    "kvstore": {"driver": "file", "path": os.fspath(info.parent_dir / info.name)},
                    "metadata": {"chunks": [rows, *array.shape[1:]], "compressor": None},
                    "store_data_equal_to_fill_value": True,
                }
                store = await tensorstore.open(
                    spec, create=True, dtype=array.dtype, shape=array.shape
                )
                await store.write(array)
            return []

    return ocp.type_handlers.create_type_handler_registry((np.ndarray, AnyHostHandler()))
