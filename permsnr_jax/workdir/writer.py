"""Every change to a result's folder. Only `store` makes a Writer."""

import collections
import contextlib
import itertools
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from etils import epath

from permsnr_jax.io import arrays, files
from permsnr_jax.workdir.chunks import Chunk, Row, checksum, prompt_id
from permsnr_jax.workdir.folder import CONTROLS, MEASUREMENTS, RESPONSES, SUMMARY, ResultFolder
from permsnr_jax.workdir.marking import Final, rows_checksum, sampled
from permsnr_jax.workdir.records import Controls, Summary
from permsnr_jax.workdir.upgrade import measured_checksum

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Writer:
    folder: ResultFolder
    _confirm: Callable[[], None]  # raises once the workdir has passed to another run

    def write(self, name: str, content: str | Mapping[str, Any]) -> None:
        if isinstance(content, str):
            files.write_file(self._path(name), content)
        else:
            files.write_json(self._path(name), content)

    def remove(self, name: str) -> None:
        files.remove(self._path(name))

    def commit(self, rows: Sequence[Row], states: Mapping[str, np.ndarray]) -> None:
        """`states` has [rows, layers, width] for each pooling. Only one host writes a problem."""
        counts = collections.Counter(row["problem"] for row in rows)
        names = (f"{min(counts):06d}{f'-{n}' if n else ''}" for n in itertools.count())
        name = next(n for n in names if not files.exists(self.folder.path / f"chunks/{n}.json"))
        if states:
            groups = len(counts) if len(set(counts.values())) == 1 else len(rows)
            by_problem = {p: a.reshape(groups, -1, *a.shape[1:]) for p, a in states.items()}
            arrays.save_arrays(self._path(f"pooled/{name}"), by_problem)
        chunk = Chunk(
            name=name,
            problems=list(counts),
            rows=list(rows),
            checksums={pooling: arrays.checksum(array) for pooling, array in states.items()},
            files=files.stamps(self.folder.path / "pooled" / name) if states else {},
        )
        self.write(f"chunks/{name}.json", json.dumps({**chunk, "checksum": checksum(chunk)}))

    def join_chunks(self) -> None:
        """For a result without states. A server's answers come in thousands of small files."""
        if len(chunks := self.folder.chunks.records()) > 1:
            rows = {json.dumps(row): row for chunk in chunks for row in chunk["rows"]}
            self.commit(list(rows.values()), {})
            for chunk in chunks:
                self.remove(f"chunks/{chunk['name']}.json")

    def sweep(self, trust_stamps: bool = True) -> list[Chunk]:
        """Removes what is damaged or was never committed, and returns the chunks that are left."""
        chunks, damaged, uncommitted = self.folder.chunks.inspect(trust_stamps)
        for name in damaged:
            log.warning("%s is damaged and will be recomputed", self.folder.path / name)
        for name in (*uncommitted, *damaged):
            self.remove(name)
        return chunks

    def recover_rows(self) -> None:
        """Commits the final rows that no chunk holds, so that they need not be sampled again."""
        rows: list[Any] = []
        with contextlib.suppress(*files.MALFORMED):
            expected = self.folder.read(SUMMARY, lambda stored: stored["rows_checksum"])
            responses, measurements = self.folder.rows()
            if expected == rows_checksum(responses, measurements):
                stored = self.folder.chunks.held()
                by_prompt = {prompt_id(r): r for r in sampled(responses)}
                rows = [
                    r | by_prompt.get(prompt_id(r), {})
                    for r in measurements
                    if prompt_id(r) not in stored
                ]
        if rows:
            self.commit(rows, {})

    def finish(self, final: Final, controls: Controls | None) -> None:
        """In an order that never leaves a valid summary beside another size's files.

        Without `controls`, those that are stored stay if they are of the same prompts.
        """
        before = self.folder.summary()
        summary = final.summary
        if controls or not (before and before.size.extent[:2] == summary.size.extent[:2]):
            self.remove(CONTROLS)
        self.write(MEASUREMENTS, files.json_lines(final.measurements))
        self.write_derived(final, controls)

    def write_derived(self, final: Final, controls: Controls | None) -> None:
        if controls:
            self.write(CONTROLS, controls.model_dump())
        self.write(RESPONSES, files.json_lines(final.responses))
        self._write_summary(final.summary)

    def drop_states(self, summary: Summary) -> None:
        """States beyond the summary's belong to growth that is not finished, and stay."""
        if summary.pooled_kept:
            self._write_summary(summary.changed(pooled_kept=False))
        if not files.listing(self.folder.path / "pooled"):
            return
        self.remove("repeats/pooled")
        problems, orderings, _ = summary.size.extent
        for chunk in self.folder.chunks.records():
            if all(p < problems and o < orderings for p, o in map(prompt_id, chunk["rows"])):
                self.remove(f"pooled/{chunk['name']}")
        if not files.listing(self.folder.path / "pooled"):
            self.remove("pooled")

    def _write_summary(self, summary: Summary) -> None:
        stored = summary.model_dump(include={"model", "setting", "snr", *summary.scores})
        stored |= summary.model_dump()  # a reader sees the main figures first
        self.write(SUMMARY, stored | {"checksum": measured_checksum(stored)})

    def _path(self, name: str) -> epath.Path:
        self._confirm()
        return self.folder.path / name
