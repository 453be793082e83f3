"""The folder of one model in one setting. summary.json is written last, and marks it final."""

import contextlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
from etils import epath

from permsnr_jax.analysis import controls as snr_controls
from permsnr_jax.errors import UsageError
from permsnr_jax.io import files
from permsnr_jax.io.arrays import EVERY
from permsnr_jax.tasks.positions import position_baseline
from permsnr_jax.tasks.problem import Setting
from permsnr_jax.tasks.scoring import RULES, comparable, mark
from permsnr_jax.workdir.chunks import Chunks, Row, checksum, key_of
from permsnr_jax.workdir.size import MEAN, Size

Json = dict[str, Any]

_RESPONSE_FIELDS = ("problem", "ordering", "text", "finished", "tokens")
_MEASUREMENT_FIELDS = ("problem", "ordering", "prompt_tokens", "choice_scores")
_CONTROLS = (  # how their names start
    *("snr_", "null_", "corrected", "shuffled_", "standardised"),
    *("problem_", "ordering_", "interaction_"),
)
_SCORES = ("accuracy", "strict_accuracy", "unparsed", "cut_off", "forced_choice_accuracy")


@dataclass(frozen=True)
class ResultFolder:
    path: epath.Path

    @property
    def chunks(self) -> Chunks:
        return Chunks(self.path)

    def read(self, name: str) -> Json | None:
        """A JSON file of this folder, or None where it is absent or malformed."""
        with contextlib.suppress(*files.MALFORMED):
            return dict(files.read_json(self.path / name).items())
        return None

    def stated(self) -> Json | None:
        """The summary, if what it measured is unedited. Its rows may have changed since."""
        summary = self.read("summary.json") or {}
        with contextlib.suppress(*files.MALFORMED):
            if "checksum" in summary:
                return summary if summary["checksum"] == _measured_checksum(summary) else None
            Size.of(summary)  # format version 1 can only be held to its own figures
            return summary if math.isclose(summary["snr"], fmean(summary["snr_by_layer"])) else None
        return None

    def summary(self, scored: bool = True) -> Json | None:
        """None unless the result is final and unedited. Without `scored`, its marks may be."""
        summary = self.stated()
        if summary is None or (rows := self._final_rows(summary)) is None:
            return None
        return summary if not scored or _scores_hold(summary, rows[0]) else None

    def has_states(self, summary: Json) -> bool:
        """Not where they were dropped, or deleted as a whole."""
        return summary.get("pooled_kept", True) and files.exists(self.path / "pooled")

    def responses(self) -> list[Json]:
        return files.read_json_lines(self.path / "responses.jsonl")

    def measurements(self) -> list[Json]:
        return files.read_json_lines(self.path / "measurements.jsonl")

    def controls(self, summary: Json) -> Json:
        """Without what an earlier release stored that today's rules do not bear out."""
        stored = self.read("controls.json") or {}
        if not stored or summary["snr"] is None:
            return {"values": {}}
        void: tuple[str, ...] = ()
        if stored.get("stories", summary["problems"]) != summary["stories"]:
            void = ("snr_", "null_", "corrected", "shuffled_")  # they counted problems as samples
        elif stored.get("rules") != snr_controls.RULES:
            void = ("corrected_",)  # that interval held the orderings fixed
        values = {
            name: value
            for name, value in stored.get("values", {}).items()
            if name.startswith(_CONTROLS) and not name.startswith(void)
        }
        return stored | {"values": values, "outdated": bool(void)}

    def states(self, summary: Json, pooling: str = MEAN, layers: slice = EVERY) -> np.ndarray:
        if not self.has_states(summary):
            raise UsageError(
                f"the pooled states of {self.path} were dropped; run with keep_pooled=True "
                "in another workdir"
            )
        if pooling not in summary["poolings"]:
            raise UsageError(f"no pooling {pooling!r}; use one of {', '.join(summary['poolings'])}")
        problems = range(*summary["problem_range"])
        return self.chunks.states(pooling, problems, summary["orderings"], layers)

    def recover_rows(self) -> None:
        """Commits final rows that no chunk holds: format version 1 dropped them with the states."""
        if final := self._final_rows(self.read("summary.json") or {}):
            held, responses = self.chunks.held(), {key_of(row): row for row in _raw(final[0])}
            rows: list[Any] = [
                row | responses.get(key_of(row), {}) for row in final[1] if key_of(row) not in held
            ]
            if rows:
                self.chunks.commit(rows, {})

    def write_final(
        self, setting: Setting, summary: Json, rows: Sequence[Row], controls: Json | None
    ) -> None:
        """In an order that never leaves a valid summary beside another size's files."""
        responses = _raw([row for row in rows if "text" in row])
        measurements = _picked(rows, _MEASUREMENT_FIELDS)
        if controls != self.read("controls.json"):
            files.remove(self.path / "controls.json")
        files.write_file(self.path / "measurements.jsonl", files.json_lines(measurements))
        if controls:
            files.write_json(self.path / "controls.json", controls)
        summary = summary | {"rows_checksum": _rows_checksum(responses, measurements)}
        self._write(_scored(setting, summary, responses, measurements), responses)

    def rescore(self, setting: Setting, summary: Json) -> int:
        """Returns how many responses went from right to wrong, or back."""
        responses = self.responses()
        before = [row.get("correct") for row in responses]
        self._write(_scored(setting, summary, responses, self.measurements()), responses)
        return sum(was != row["correct"] for was, row in zip(before, responses, strict=True))

    def drop_states(self, summary: Json) -> None:
        if summary.get("pooled_kept", True):
            files.write_json(self.path / "summary.json", summary | {"pooled_kept": False})
        self.chunks.drop_states(summary["problem_range"][1], summary["orderings"])

    def _final_rows(self, summary: Json) -> tuple[list[Json], list[Json]] | None:
        """The responses and measurements, if they are the ones that the summary was made from."""
        with contextlib.suppress(*files.MALFORMED):
            expected, rows = summary["rows_checksum"], (self.responses(), self.measurements())
            return rows if expected == _rows_checksum(*rows) else None
        return None

    def _write(self, summary: Json, responses: list[Json]) -> None:
        files.write_file(self.path / "responses.jsonl", files.json_lines(responses))
        files.write_json(self.path / "summary.json", summary)


def measured_part(setting: Setting, summary: Json) -> Setting:
    problems = setting.problems[slice(*summary["problem_range"])]
    return Setting(setting.name, problems, setting.orderings[: summary["orderings"]])


def by_story(setting: Setting, summary: Json) -> Json:
    """With the count of its stories, and without an SNR where they give none."""
    shown = measured_part(setting, summary)
    if shown.why_no_snr():
        summary = summary | {"snr": None, "snr_shuffled": None}
        summary |= {"snr_by_layer": [], "snr_by_pooling": {}}
    return summary | {"stories": shown.story_count}


def is_current(setting: Setting, summary: Json) -> bool:
    stories = measured_part(setting, summary).story_count
    return (summary.get("scoring_rules"), summary.get("stories")) == (RULES, stories)


def _scored(setting: Setting, summary: Json, responses: list[Json], measured: list[Json]) -> Json:
    """Marks the responses in place, and returns the summary that goes with them."""
    opening = "<think>" if summary["opens_thinking"] else ""
    for row in responses:
        problem = setting.asked(*key_of(row))
        row |= mark(problem, opening + row["text"], row["finished"])
        if "id" in (others := json.loads(problem.other_columns or "{}")):
            row["id"] = others["id"]
    chosen = [row["correct"] for row in forced_choices(setting, measured)]
    scores = _response_scores(responses) | {"forced_choice_accuracy": _share(chosen)}
    summary = {key: summary[key] for key in ("model", "setting")} | scores | summary | scores
    summary = by_story(setting, summary)
    summary["position_baseline"] = position_baseline(measured_part(setting, summary))
    summary["scoring_rules"] = RULES
    summary["checksum"] = _measured_checksum(summary)
    summary["scores_checksum"] = checksum([scores, responses])
    return summary


def forced_choices(setting: Setting, measurements: list[Json]) -> list[Json]:
    """The likeliest choice for each prompt, or nothing where choices were not scored."""
    rows = []
    for row in measurements:
        if row["choice_scores"]:
            problem = setting.asked(*key_of(row))
            choice = problem.choices[int(np.argmax(row["choice_scores"]))]
            correct = comparable(choice) == comparable(problem.answer)
            rows.append({"extracted": choice, "correct": correct})
    return rows


def _share(hits: list[bool]) -> float | None:
    return float(np.mean(hits)) if hits else None


def _response_scores(responses: list[Json]) -> dict[str, float | None]:
    return {
        "accuracy": _share([row["correct"] for row in responses]),
        "strict_accuracy": _share([row["strict_correct"] for row in responses]),
        "unparsed": _share([row["extracted"] is None for row in responses]),
        "cut_off": _share([not row["finished"] for row in responses]),
    }


def _scores_hold(summary: Json, responses: list[Json]) -> bool:
    with contextlib.suppress(*files.MALFORMED):
        if "scores_checksum" not in summary:  # format version 1
            return _response_scores(responses).items() <= summary.items()
        scores = {name: summary[name] for name in _SCORES}
        return summary["scores_checksum"] == checksum([scores, responses])
    return False


def _measured_checksum(summary: Json) -> int:
    later = (*_SCORES, "scoring_rules", "pooled_kept", "checksum", "scores_checksum")
    measured = {key: value for key, value in summary.items() if key not in later}
    return checksum([measured, Size.of(summary).fields()])


def _picked(rows: Sequence[Mapping[str, Any]], fields: Sequence[str]) -> list[Json]:
    return [{key: row[key] for key in fields} for row in rows]


def _raw(responses: Sequence[Mapping[str, Any]]) -> list[Json]:
    """What was sampled, without the marks that rescoring may change."""
    return _picked(responses, _RESPONSE_FIELDS)


def _rows_checksum(responses: list[Json], measurements: list[Json]) -> int:
    return checksum([[list(row.values()) for row in _raw(responses)], measurements])
