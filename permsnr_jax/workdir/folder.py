"""The folder of one model in one setting. summary.json is written last, and marks it final."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from etils import epath

from permsnr_jax.errors import UsageError
from permsnr_jax.io import files
from permsnr_jax.tasks.problem import Setting
from permsnr_jax.tasks.scoring import comparable, mark
from permsnr_jax.workdir.chunks import Chunks, checksum

MEAN = "mean"  # the paper's pooling

Row = dict[str, Any]

_RESPONSE_FIELDS = ("problem", "ordering", "text", "finished", "tokens")
_MEASUREMENT_FIELDS = ("problem", "ordering", "prompt_tokens", "choice_scores")


@dataclass(frozen=True)
class ResultFolder:
    path: epath.Path

    @property
    def chunks(self) -> Chunks:
        return Chunks(self.path)

    def read(self, name: str) -> dict[str, Any] | None:
        """A JSON file of this folder, or None where it is absent or damaged."""
        try:
            value = files.read_json(self.path / name) if (self.path / name).exists() else None
        except ValueError:
            return None
        return value if isinstance(value, dict) else None

    def summary(self) -> dict[str, Any] | None:
        """None unless the result is final and its rows are the ones that were measured."""
        summary = self.read("summary.json")
        try:
            rows = _raw(self.responses(), self.measurements())
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None
        return summary if summary and summary.get("rows_checksum") == checksum(rows) else None

    def is_final(self) -> bool:
        """Also checks the pooled states, unless they were dropped or deleted as a whole."""
        summary = self.summary()
        if summary is None:
            return False
        if not self.has_states(summary):
            return True
        return self.chunks.sweep(trust_stamps=True) == set(range(*summary["problem_range"]))

    def has_states(self, summary: dict[str, Any]) -> bool:
        return summary["pooled_kept"] and (self.path / "pooled").exists()

    def responses(self) -> list[Row]:
        return files.read_json_lines(self.path / "responses.jsonl")

    def measurements(self) -> list[Row]:
        return files.read_json_lines(self.path / "measurements.jsonl")

    def states(self, summary: dict[str, Any], pooling: str = MEAN) -> np.ndarray:
        if not self.has_states(summary):
            raise UsageError(
                f"the pooled states of {self.path} were dropped; run with keep_pooled=True "
                "in another workdir"
            )
        if pooling not in summary["poolings"]:
            raise UsageError(f"no pooling {pooling!r}; use one of {', '.join(summary['poolings'])}")
        return self.chunks.states(pooling, range(*summary["problem_range"]))

    def write_final(self, setting: Setting, summary: dict[str, Any], rows: list[Row]) -> None:
        """From the rows of all chunks, in order."""
        responses = [{key: row[key] for key in _RESPONSE_FIELDS} for row in rows if "text" in row]
        measurements = [{key: row[key] for key in _MEASUREMENT_FIELDS} for row in rows]
        files.write_file(self.path / "measurements.jsonl", files.json_lines(measurements))
        summary = summary | {"rows_checksum": checksum(_raw(responses, measurements))}
        self._write_scored(setting, summary, responses, measurements)

    def rescore(self, setting: Setting, summary: dict[str, Any]) -> None:
        self._write_scored(setting, summary, self.responses(), self.measurements())

    def drop_states(self, summary: dict[str, Any]) -> None:
        if summary["pooled_kept"]:
            files.write_json(self.path / "summary.json", summary | {"pooled_kept": False})
        self.chunks.drop()

    def _write_scored(
        self, setting: Setting, summary: dict[str, Any], responses: list[Row], measured: list[Row]
    ) -> None:
        opening = "<think>" if summary["opens_thinking"] else ""
        for row in responses:
            row |= mark(setting.problems[row["problem"]], opening + row["text"], row["finished"])
        chosen = forced_choices(setting, measured)
        shares = {
            "accuracy": [row["correct"] for row in responses],
            "strict_accuracy": [row["strict_correct"] for row in responses],
            "unparsed": [row["extracted"] is None for row in responses],
            "cut_off": [not row["finished"] for row in responses],
            "forced_choice_accuracy": [row["correct"] for row in chosen],
        }
        scores = {name: float(np.mean(each)) if each else None for name, each in shares.items()}
        leading = {key: summary[key] for key in ("model", "setting")} | scores
        files.write_file(self.path / "responses.jsonl", files.json_lines(responses))
        files.write_json(self.path / "summary.json", leading | summary | scores)


def forced_choices(setting: Setting, measurements: list[Row]) -> list[Row]:
    """The likeliest choice for each prompt, or nothing where choices were not scored."""
    rows = []
    for row in measurements:
        if row["choice_scores"]:
            problem = setting.problems[row["problem"]]
            choice = problem.choices[int(np.argmax(row["choice_scores"]))]
            correct = comparable(choice) == comparable(problem.answer)
            rows.append({"extracted": choice, "correct": correct})
    return rows


def _raw(responses: list[Row], measurements: list[Row]) -> list[Any]:
    """What was measured, without what rescoring may change."""
    return [[[row[key] for key in _RESPONSE_FIELDS] for row in responses], measurements]
