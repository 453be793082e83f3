"""Committed work. A chunk is a few whole problems: their pooled states, then a record naming them.

The record is written last and atomically, so a chunk exists exactly when its record does.
"""

import json
import logging
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from etils import epath

from permsnr_jax.errors import ModelError, one_line
from permsnr_jax.io import arrays, files

log = logging.getLogger(__name__)

Record = dict[str, Any]


def checksum(value: Any) -> int:
    if isinstance(value, np.ndarray):
        return zlib.crc32(np.ascontiguousarray(value).data)
    return zlib.crc32(json.dumps(value, sort_keys=True).encode())


@dataclass(frozen=True)
class Chunks:
    folder: epath.Path  # of one result

    def commit(
        self, problems: Sequence[int], rows: list[dict[str, Any]], states: Mapping[str, np.ndarray]
    ) -> None:
        """`states` has an array [problems, orderings, levels, width] for each pooling."""
        name = f"{problems[0]:06d}"
        arrays.save_arrays(self.folder / "pooled" / name, states)
        record: Record = {
            "name": name,
            "problems": list(problems),
            "rows": rows,
            "checksums": {pooling: checksum(array) for pooling, array in states.items()},
            "files": self._file_stamps(name),
        }
        record["checksum"] = checksum(record)
        files.write_file(self.folder / "chunks" / f"{name}.json", json.dumps(record))

    def records(self) -> Iterator[Record]:
        """The records that are whole, without a look at their states."""
        folder = self.folder / "chunks"
        for path in sorted(folder.glob("*.json")) if folder.exists() else ():
            try:
                record = files.read_json(path)
                if record.pop("checksum") == checksum(record) and record["name"] == path.stem:
                    yield record
            except (ValueError, KeyError, TypeError, AttributeError):
                continue

    def sweep(self, trust_stamps: bool) -> set[int]:
        """Removes what is damaged or was never committed; returns the problems that are done.

        With `trust_stamps`, states whose files have kept their size and time are not read again.
        """
        done: set[int] = set()
        kept = set()
        for record in self.records():
            unchanged = trust_stamps and record["files"] == self._file_stamps(record["name"])
            if done.isdisjoint(record["problems"]) and (unchanged or self._is_readable(record)):
                done.update(record["problems"])
                kept |= {record["name"], f"{record['name']}.json"}
        for folder in (self.folder / "chunks", self.folder / "pooled"):
            for path in list(folder.iterdir()) if folder.exists() else ():
                if path.name not in kept:
                    if path.suffix == ".json":
                        log.warning("%s is damaged and will be recomputed", path)
                    files.remove(path)
        return done

    def states(self, pooling: str, problems: range, levels: slice = slice(None)) -> np.ndarray:
        """[problems, orderings, levels, width], filled in place a chunk at a time."""
        whole, missing = None, set(problems)
        for record in self.records():
            part = self._read(record, pooling)[:, :, levels]
            if whole is None:
                whole = np.empty((len(problems), *part.shape[1:]), np.float32)
            whole[np.array(record["problems"]) - problems.start] = part
            missing -= set(record["problems"])
        if whole is None or missing:
            raise ModelError(
                f"{self.folder} lacks pooled states for {len(missing)} problems; "
                "run the same command again to recompute them"
            )
        return whole

    def drop(self) -> None:
        files.remove(self.folder / "chunks")
        files.remove(self.folder / "pooled")

    def _read(self, record: Record, pooling: str) -> np.ndarray:
        folder = self.folder / "pooled" / record["name"]
        try:
            array = arrays.load_array(folder, pooling)
            if checksum(array) != record["checksums"][pooling]:
                raise ValueError("wrong checksum")
        except Exception as error:  # Orbax raises many types for a damaged checkpoint
            raise ModelError(
                f"{folder} is damaged ({one_line(error, 100)}); "
                "delete it and run the same command again to recompute it"
            ) from error
        return array

    def _is_readable(self, record: Record) -> bool:
        try:
            for pooling in record["checksums"]:
                self._read(record, pooling)
        except ModelError:
            return False
        return True

    def _file_stamps(self, name: str) -> dict[str, list[float]]:
        folder = self.folder / "pooled" / name
        if not folder.exists():
            return {}
        stamps = {}
        for path in files.files_under(folder):
            if files.is_remote(path):
                stamps[str(path.relative_to(folder))] = [path.stat().length, path.stat().mtime]
            else:  # etils rounds times to whole seconds
                status = os.stat(path)
                stamps[str(path.relative_to(folder))] = [status.st_size, status.st_mtime_ns]
        return stamps
