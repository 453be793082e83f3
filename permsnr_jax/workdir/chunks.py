"""Committed work. A chunk is some prompts' pooled states, then a record with a row for each.

The record is written last and atomically, so a chunk exists exactly when its record does. It is
never rewritten: what a study needs later goes into further chunks.
"""

import collections
import contextlib
import functools
import itertools
import json
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
from etils import epath

from permsnr_jax.errors import DamagedError
from permsnr_jax.io import arrays, files
from permsnr_jax.io.layers import States, empty_states
from permsnr_jax.tasks.status import Withheld

PromptId = tuple[int, int]  # problem and ordering

_OURS = re.compile(r"\d{6}")  # how the name of a chunk, or of what a kill left of one, starts
_READERS = 4


class Row(TypedDict, total=False):
    problem: int
    ordering: int
    prompt_tokens: int
    choice_scores: Sequence[float | None]  # empty where they were not asked for
    text: str  # this and the rest only where a response was sampled
    finished: bool
    tokens: int
    token_ids: list[int]  # of a response that was cut off, where they were kept
    calls: list[dict[str, Any]]  # that a server gave apart from the text
    reasoned: bool  # a server kept the response's thinking apart from its text
    withheld: str  # why the prompt got no response and no scores
    repeat: dict[str, Any]  # what it gave when it was measured again


class Chunk(TypedDict):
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
    choice_scores: Sequence[float | None] = field(default_factory=list)
    responses: list[Row] = field(default_factory=list)
    withheld: Row | None = None  # it stands in for what the other rows lack

    def response(self, limit: int) -> Row | None:
        """The stored response that a run with this token limit would give, if there is one."""
        for row in self.responses:
            if row["tokens"] < limit if row["finished"] else row["tokens"] == limit:
                return row
        return None

    def head_start(self, limit: int) -> list[int]:
        """The longest cut-off response that such a run can continue."""
        cut_off = [row.get("token_ids", []) for row in self.responses if row["tokens"] < limit]
        return max(cut_off, key=len, default=[])


def withheld_row(prompt: PromptId, choices: int, reason: str) -> Row:
    """It stands for the prompt's response and for its scores."""
    row = Row(problem=prompt[0], ordering=prompt[1], prompt_tokens=0, withheld=reason)
    return row | Row(choice_scores=[None] * choices, text="", finished=True, tokens=0)


def checksum(value: Any) -> int:
    return zlib.crc32(json.dumps(value, sort_keys=True).encode())


def prompt_id(row: Mapping[str, Any]) -> PromptId:
    return row["problem"], row["ordering"]


@dataclass(frozen=True)
class Chunks:
    folder: epath.Path  # of one result

    def records(self) -> list[Chunk]:
        """The records that are whole, without a look at their states."""
        return list(filter(None, _in_parallel(self._record, self._names())))

    def held(self, records: Sequence[Chunk] | None = None) -> dict[PromptId, Held]:
        found: dict[PromptId, Held] = collections.defaultdict(Held)
        with_states = set(files.listing(self.folder / "pooled"))
        for record in self.records() if records is None else records:
            for row in record["rows"]:
                stored = found[prompt_id(row)]
                if "withheld" in row:
                    if not stored.withheld or row["withheld"] != Withheld.FAILED:
                        stored.withheld = row
                    continue
                stored.prompt_tokens = row["prompt_tokens"]
                stored.poolings.update(record["checksums"] if record["name"] in with_states else ())
                stored.choice_scores = stored.choice_scores or row["choice_scores"]
                stored.responses += [row] if "text" in row else []
        return dict(found)

    def inspect(self, trust_stamps: bool) -> tuple[list[Chunk], list[str], list[str]]:
        """The whole records, the paths of what is damaged, and of states that have no record.

        With `trust_stamps`, states whose files have kept their size and time are not read.
        """
        stored = list(filter(_OURS.match, files.listing(self.folder / "pooled")))
        names = self._names()
        records = dict(zip(names, _in_parallel(self._record, names), strict=True))
        whole = {name: record for name, record in records.items() if record}

        def damage(name: str) -> str | None:
            if trust_stamps and whole[name]["files"] == files.stamps(self.folder / "pooled" / name):
                return None
            try:
                for pooling in whole[name]["checksums"]:
                    self._read(whole[name], pooling)
            except DamagedError:
                return f"pooled/{name}"
            return None

        damaged = list(filter(None, _in_parallel(damage, [n for n in stored if n in whole])))
        damaged += [f"chunks/{name}.json" for name in names if name not in whole]
        return [*whole.values()], damaged, [f"pooled/{n}" for n in stored if n not in whole]

    def states(
        self, pooling: str, problems: Sequence[int], orderings: int, layers: slice = arrays.EVERY
    ) -> np.ndarray:
        """[problems, orderings, layers, width]"""
        in_memory = functools.partial(np.empty, dtype=np.float32)
        return self._gather(pooling, problems, orderings, layers, in_memory)

    def vectors(self, pooling: str) -> dict[PromptId, np.ndarray]:
        """[layers, width] for each prompt whose states are kept."""
        stored = set(files.listing(self.folder / "pooled"))
        return {
            prompt_id(row): vector
            for record in self.records()
            if record["name"] in stored
            for row, vector in zip(record["rows"], self._read(record, pooling), strict=True)
        }

    def by_layer(
        self,
        pooling: str,
        problems: Sequence[int],
        orderings: int,
        labels: np.ndarray | None = None,
    ) -> States:
        """As `states`, for statistics that take a layer at a time. Large arrays go to the disk.

        `labels` gives each prompt another place on the second axis than its ordering's.
        """
        scratch = files.cache_folder() if files.is_remote(self.folder) else Path(self.folder)
        room = functools.partial(empty_states, folder=scratch)
        return self._gather(pooling, problems, orderings, arrays.EVERY, room, labels)

    def _gather(
        self,
        pooling: str,
        problems: Sequence[int],
        orderings: int,
        layers: slice,
        make: Callable[..., Any],
        labels: np.ndarray | None = None,
    ) -> Any:
        """Each chunk is read once."""
        stored = set(files.listing(self.folder / "pooled"))
        missing = set(itertools.product(problems, range(orderings)))
        sources: list[tuple[Chunk, dict[int, PromptId]]] = []
        for record in self.records():
            wanted = {
                i: prompt
                for i, prompt in enumerate(map(prompt_id, record["rows"]))
                if prompt in missing
            }
            if wanted and pooling in record["checksums"] and record["name"] in stored:
                sources.append((record, wanted))
                missing.difference_update(wanted.values())
        if missing:
            raise DamagedError(
                f"{self.folder} lacks pooled states for {len(missing)} prompts; "
                "run the same command again to recompute them"
            )
        made: dict[None, States] = {}
        places = {problem: place for place, problem in enumerate(problems)}

        def place(source: tuple[Chunk, dict[int, PromptId]]) -> None:
            part = self._read(source[0], pooling, layers)
            shape = (len(problems), orderings, *part.shape[1:])
            whole = made.setdefault(None, make(shape))  # all threads use the first array made
            for index, (problem, ordering) in source[1].items():
                label = ordering if labels is None else int(labels[places[problem], ordering])
                whole[places[problem], label] = part[index]

        _in_parallel(place, sources)
        return made[None]

    def _names(self) -> list[str]:
        found = filter(_OURS.match, files.listing(self.folder / "chunks"))
        return [name.removesuffix(".json") for name in found if name.endswith(".json")]

    def _record(self, name: str) -> Chunk | None:
        with contextlib.suppress(*files.MALFORMED):
            record = files.read_json(self.folder / "chunks" / f"{name}.json")
            if record.pop("checksum") == checksum(record) and record["name"] == name:
                return record
        return None

    def _read(self, record: Chunk, pooling: str, layers: slice = arrays.EVERY) -> np.ndarray:
        folder = self.folder / "pooled" / record["name"]
        fix = "delete it and run the same command again to recompute it"
        array = arrays.load_array(folder, pooling, record["checksums"][pooling], fix, layers)
        return array.reshape(-1, *array.shape[2:])


def _in_parallel(work: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    with ThreadPoolExecutor(_READERS) as pool:
        return list(pool.map(work, items))
