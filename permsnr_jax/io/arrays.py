"""Arrays as Orbax checkpoints, on a local disk or in a bucket."""

import functools
import logging
import math
import os
import tempfile
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from etils import epath

from permsnr_jax.errors import DamagedError, one_line
from permsnr_jax.io.files import (
    MALFORMED,
    as_path,
    copy_folder,
    is_remote,
    read_bytes,
    read_json,
    remove,
    writing,
)

EVERY = slice(None)

FILE_BYTES = 1 << 27  # an array is stored in pieces of about this size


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


def checksum(array: np.ndarray, so_far: int = 0) -> int:
    return zlib.crc32(np.ascontiguousarray(array).view(np.uint8).data, so_far)


def load_array(
    folder: epath.Path, name: str, expected: int, fix: str, third_axis: slice = EVERY
) -> np.ndarray:
    """Reads the plain Zarr files itself: through Orbax, a failed read looks like damage.

    The checksum covers all of the array, but only what `third_axis` selects is kept.
    """
    try:
        zarr = read_json(folder / name / ".zarray")
        found = 0
        shape = zarr["shape"]
        rows = zarr["chunks"][0]
        kept = (EVERY, EVERY, third_axis)[: len(shape)]
        array = np.empty(np.broadcast_to(0, shape)[kept].shape, zarr["dtype"])
        for number, start in enumerate(range(0, len(array), rows)):
            data = read_bytes(folder / name / f"{number}{'.0' * (array.ndim - 1)}")
            piece = np.frombuffer(data, array.dtype).reshape(zarr["chunks"])[: len(array) - start]
            array[start : start + rows] = piece[kept]
            found = checksum(piece, found)
        if found != expected:
            raise ValueError("wrong checksum")
    except MALFORMED as error:
        raise DamagedError(f"{folder} is damaged ({one_line(error, 100)}); {fix}") from error
    return array


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp

    # By default Orbax makes every host join every save, but our hosts save independently.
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

    # Orbax warns at every call that two features which we do not use are off. Its threads log the
    # traceback of a failed write, which it then raises too.
    harmless = (
        "No jax.Array in TypeHandlerRegistry",
        "Skipping merge of OCDBT",
        "raised an exception",
    )
    logging.getLogger("absl").addFilter(
        lambda record: not any(text in record.getMessage() for text in harmless)
    )

    class AnyHostHandler(ocp.type_handlers.NumpyHandler):
        """Writes on any host. Orbax's handler silently writes nothing except on host 0."""

        async def serialize(self, values: Any, infos: Any, args: Any = None) -> list[Any]:
            for array, info in zip(values, infos, strict=True):
                rows = math.ceil(len(array) / math.ceil(array.nbytes / FILE_BYTES))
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
