"""Committed work. A chunk is some prompts' pooled states, then a record with a row for each.

The record is written last and atomically, so a chunk exists exactly when its record does. It is
never rewritten: what a study needs later goes into further chunks.
"""

import collections
import contextlib
import itertools
import json
import logging
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypedDict

import numpy as np
from etils import epath

from permsnr_jax.errors import DamagedError
from permsnr_jax.io import arrays, files

log = logging.getLogger(__name__)

Key = tuple[int, int]  # problem and ordering

_OURS = re.compile(r"\d{6}")  # how the name of a chunk, or of what a kill left of one, starts
_READERS = 4


class Row(TypedDict, total=False):
    problem: int
    ordering: int
    prompt_tokens: int
    choice_scores: list[float]  # empty where they were not asked for
    text: str  # this and the rest only where a response was sampled
    finished: bool
    tokens: int
    token_ids: list[int]  # of a response that was cut off; format version 1 has none


class Record(TypedDict):
    name: str
    problems: list[int]
    rows: list[Row]
    checksums: dict[str, int]  # by pooling; each array's vectors are in the order of the rows
    files: dict[str, list[float]]  # size and time


@dataclass
class Held:
    """What all the chunks together hold of one prompt."""

    prompt_tokens: int = 0
    poolings: set[str] = field(default_factory=set)
    choice_scores: list[float] = field(default_factory=list)
    responses: list[Row] = field(default_factory=list)

    def response(self, limit: int) -> Row | None:
        """The one that a run with this token limit gives."""
        for row in self.responses:
            if row["tokens"] < limit if row["finished"] else row["tokens"] == limit:
                return row
        return None

    def head_start(self, limit: int) -> list[int]:
        """The longest cut-off response that such a run can continue."""
        cut_off = [row.get("token_ids", []) for row in self.responses if row["tokens"] < limit]
        return max(cut_off, key=len, default=[])


def checksum(value: Any) -> int:
    return zlib.crc32(json.dumps(value, sort_keys=True).encode())


def key_of(row: Mapping[str, Any]) -> Key:
    return row["problem"], row["ordering"]


@dataclass(frozen=True)
class Chunks:
    folder: epath.Path  # of one result

    def commit(self, rows: Sequence[Row], states: Mapping[str, np.ndarray]) -> None:
        """`states` has [rows, layers, width] for each pooling. Only one host writes a problem."""
        counts = collections.Counter(row["problem"] for row in rows)
        names = (f"{min(counts):06d}{f'-{n}' if n else ''}" for n in itertools.count())
        name = next(each for each in names if not files.exists(self._record_path(each)))
        if states:
            groups = len(counts) if len(set(counts.values())) == 1 else len(rows)
            by_problem = {p: a.reshape(groups, -1, *a.shape[1:]) for p, a in states.items()}
            arrays.save_arrays(self.folder / "pooled" / name, by_problem)
        record = Record(
            name=name,
            problems=list(counts),
            rows=list(rows),
            checksums={pooling: arrays.checksum(array) for pooling, array in states.items()},
            files=files.stamps(self.folder / "pooled" / name) if states else {},
        )
        sealed = {**record, "checksum": checksum(record)}
        files.write_file(self._record_path(name), json.dumps(sealed))

    def records(self) -> list[Record]:
        """The records that are whole, without a look at their states."""
        return list(filter(None, _in_parallel(self._record, self._names())))

    def held(self, records: Sequence[Record] | None = None) -> dict[Key, Held]:
        found: dict[Key, Held] = collections.defaultdict(Held)
        with_states = set(files.listing(self.folder / "pooled"))
        for record in self.records() if records is None else records:
            for row in record["rows"]:
                own = found[key_of(row)]
                own.prompt_tokens = row["prompt_tokens"]
                own.poolings.update(record["checksums"] if record["name"] in with_states else ())
                own.choice_scores = own.choice_scores or row["choice_scores"]
                own.responses += [row] if "text" in row else []
        return dict(found)

    def sweep(self, trust_stamps: bool = True) -> list[Record]:
        """Removes what is damaged or was never committed, and returns the records that are left.

        A read that fails removes nothing.
        With `trust_stamps`, states whose files have kept their size and time are not read.
        """
        stored = list(filter(_OURS.match, files.listing(self.folder / "pooled")))
        names = self._names()
        records = dict(zip(names, _in_parallel(self._record, names), strict=True))

        def is_sound(name: str) -> bool:
            record = records.get(name)
            if record is None:
                return False
            if trust_stamps and record["files"] == files.stamps(self.folder / "pooled" / name):
                return True
            try:
                for pooling in record["checksums"]:
                    self._read(record, pooling)
            except DamagedError:
                log.warning("%s is damaged and will be recomputed", self.folder / "pooled" / name)
                return False
            return True

        for name, sound in zip(stored, _in_parallel(is_sound, stored), strict=True):
            if not sound:
                files.remove(self.folder / "pooled" / name)
        for name, record in records.items():
            if record is None:
                log.warning("%s is damaged and will be recomputed", self._record_path(name))
                files.remove(self._record_path(name))
        return list(filter(None, records.values()))

    def states(
        self, pooling: str, problems: range, orderings: int, layers: slice = arrays.EVERY
    ) -> np.ndarray:
        """[problems, orderings, layers, width]. Each chunk is read once."""
        stored = set(files.listing(self.folder / "pooled"))
        missing = set(itertools.product(problems, range(orderings)))
        sources: list[tuple[Record, dict[int, Key]]] = []
        for record in self.records():
            wanted = {i: k for i, k in enumerate(map(key_of, record["rows"])) if k in missing}
            if wanted and pooling in record["checksums"] and record["name"] in stored:
                sources.append((record, wanted))
                missing.difference_update(wanted.values())
        if missing:
            raise DamagedError(
                f"{self.folder} lacks pooled states for {len(missing)} prompts; "
                "run the same command again to recompute them"
            )
        made: dict[None, np.ndarray] = {}

        def place(source: tuple[Record, dict[int, Key]]) -> None:
            part = self._read(source[0], pooling, layers)
            shape = (len(problems), orderings, *part.shape[1:])
            whole = made.setdefault(None, np.empty(shape, np.float32))  # the first thread's stays
            for index, (problem, ordering) in source[1].items():
                whole[problem - problems.start, ordering] = part[index]

        _in_parallel(place, sources)
        return made[None]

    def drop_states(self, problems: int, orderings: int) -> None:
        """States beyond so many belong to growth that is not finished, and stay."""
        stored = set(files.listing(self.folder / "pooled"))
        if not stored:
            return
        for record in self.records():
            if all(p < problems and o < orderings for p, o in map(key_of, record["rows"])):
                files.remove(self.folder / "pooled" / record["name"])
        if not files.listing(self.folder / "pooled"):
            files.remove(self.folder / "pooled")

    def _record_path(self, name: str) -> epath.Path:
        return self.folder / "chunks" / f"{name}.json"

    def _names(self) -> list[str]:
        found = filter(_OURS.match, files.listing(self.folder / "chunks"))
        return [name.removesuffix(".json") for name in found if name.endswith(".json")]

    def _record(self, name: str) -> Record | None:
        with contextlib.suppress(*files.MALFORMED):
            record = files.read_json(self._record_path(name))
            if record.pop("checksum") == checksum(record) and record["name"] == name:
                return record
        return None

    def _read(self, record: Record, pooling: str, layers: slice = arrays.EVERY) -> np.ndarray:
        folder = self.folder / "pooled" / record["name"]
        fix = "delete it and run the same command again to recompute it"
        array = arrays.load_array(folder, pooling, record["checksums"][pooling], fix, layers)
        return array.reshape(-1, *array.shape[2:])


def _in_parallel(work: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    with ThreadPoolExecutor(_READERS) as pool:
        return list(pool.map(work, items))
