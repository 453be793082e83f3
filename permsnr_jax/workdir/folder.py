"""Reads the folder of one model in one setting. summary.json marks it final."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from etils import epath

from permsnr_jax.errors import UsageError
from permsnr_jax.io import files
from permsnr_jax.io.arrays import EVERY
from permsnr_jax.tasks.problem import Setting
from permsnr_jax.workdir import advisories, upgrade
from permsnr_jax.workdir.chunks import Chunks
from permsnr_jax.workdir.marking import Final
from permsnr_jax.workdir.records import Controls, Json, Run, Summary
from permsnr_jax.workdir.size import MEAN

RUN = "run.json"
SUMMARY = "summary.json"
CONTROLS = "controls.json"
RESPONSES = "responses.jsonl"
MEASUREMENTS = "measurements.jsonl"

Read = TypeVar("Read")


@dataclass(frozen=True)
class ResultFolder:
    path: epath.Path

    @property
    def chunks(self) -> Chunks:
        return Chunks(self.path)

    @property
    def repeats(self) -> "ResultFolder":
        """It has the chunks of the prompts measured twice, on a server or in bfloat16."""
        return ResultFolder(self.path / "repeats")

    def holds_work(self) -> bool:
        chunked = (folder.chunks.records() for folder in (self, self.repeats))
        return files.exists(self.path / SUMMARY) or any(chunked)

    def read(self, name: str, form: Callable[[Json], Read]) -> Read | None:
        """None where the file is absent or damaged."""
        with contextlib.suppress(*files.MALFORMED):
            return form(files.read_json(self.path / name))
        return None

    def run(self) -> Run | None:
        return self.read(RUN, upgrade.run)

    def summary(self) -> Summary | None:
        """None if it is absent or its measurements were edited. Its rows are not checked."""
        return self.read(SUMMARY, upgrade.summary)

    def final(self, marked: bool = True) -> Final | None:
        """None unless the result is final and unedited. `marked=False` allows edited marks."""
        with contextlib.suppress(*files.MALFORMED):
            if summary := self.summary():
                final = Final(summary, *self.rows())
                return final if final.rows_hold() and (not marked or final.marks_hold()) else None
        return None

    def rows(self) -> tuple[list[Json], list[Json]]:
        """The responses and the measurements, unchecked."""
        responses = files.read_json_lines(self.path / RESPONSES)
        return responses, files.read_json_lines(self.path / MEASUREMENTS)

    def controls(self, setting: Setting) -> Controls | None:
        """For the setting as far as the result has measured it."""
        if setting.why_no_snr():
            return None
        found = self.read(CONTROLS, lambda stored: upgrade.controls(stored, len(setting.problems)))
        return found and advisories.sound_part(found, setting)

    def has_states(self, summary: Summary) -> bool:
        """False if the states were dropped, or their whole folder was deleted."""
        return summary.pooled_kept and files.exists(self.path / "pooled")

    def states(self, summary: Summary, pooling: str = MEAN, layers: slice = EVERY) -> np.ndarray:
        if not summary.poolings:
            raise UsageError(f"{summary.model} gives no hidden states; run the model locally")
        if not self.has_states(summary):
            raise UsageError(
                f"the pooled states of {self.path} were dropped; run with keep_pooled=True "
                "in another workdir"
            )
        if pooling not in summary.poolings:
            raise UsageError(f"no pooling {pooling!r}; use one of {', '.join(summary.poolings)}")
        states = self.chunks.states(
            pooling, summary.problems_with_states, summary.orderings, layers
        )
        if summary.unrendered:  # each problem keeps its number
            places = np.searchsorted(summary.problems_with_states, summary.unrendered)
            return np.insert(states, places, np.nan, axis=0)
        return states
