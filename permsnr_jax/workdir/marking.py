"""A final result in memory: its rows, their marks, and the summary that goes with them."""

import enum
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from permsnr_jax.tasks.arguments import change_alone
from permsnr_jax.tasks.items import Items
from permsnr_jax.tasks.positions import position_baseline
from permsnr_jax.tasks.problem import Setting
from permsnr_jax.tasks.scoring import mark, mark_calls, mark_contained
from permsnr_jax.tasks.status import status_of
from permsnr_jax.tasks.text_answers import comparable
from permsnr_jax.tasks.thinking import ends_unopened_thinking, shows_thinking
from permsnr_jax.workdir import stamp
from permsnr_jax.workdir.chunks import Row, checksum, prompt_id
from permsnr_jax.workdir.records import SERVED, Json, Summary

_RESPONSE_FIELDS = (
    *("problem", "ordering", "text", "finished", "tokens"),
    *("withheld", "reasoned", "calls"),  # where they apply
)
_MEASUREMENT_FIELDS = (
    "problem",
    "ordering",
    "prompt_tokens",
    "choice_scores",
    "withheld",
    "repeat",
)


class Thinking(enum.Enum):
    """Where a model's thinking starts, if no tag in a response says so."""

    NOWHERE = enum.auto()
    AT_THE_START = enum.auto()  # its template opens the block
    ON_THE_SERVER = enum.auto()  # the same, as far as its other responses show
    UNKNOWN = enum.auto()  # it is served, and none of its responses finished

    @classmethod
    def of(cls, summary: Summary, responses: Sequence[Json]) -> "Thinking":
        if summary.backend != SERVED:
            return cls.AT_THE_START if summary.opens_thinking else cls.NOWHERE
        if any("reasoned" in row or ends_unopened_thinking(row["text"]) for row in responses):
            return cls.ON_THE_SERVER
        has_whole = any(row["finished"] and "withheld" not in row for row in responses)
        return cls.NOWHERE if has_whole else cls.UNKNOWN

    def own_text(self, row: Json) -> str:
        """The part of a response that may hold its answer."""
        text = row["text"]
        if self is Thinking.AT_THE_START:
            return f"<think>{text}"
        if self is Thinking.NOWHERE or row["finished"] or "reasoned" in row or shows_thinking(text):
            return text
        first_line = "".join(text.lstrip().partition("\n")[:2])
        return first_line if self is Thinking.UNKNOWN else ""


@dataclass(frozen=True)
class Final:
    summary: Summary
    responses: list[Json]
    measurements: list[Json]

    @classmethod
    def of(cls, summary: Summary, rows: Sequence[Row]) -> "Final":
        responses = _picked([row for row in rows if "text" in row], _RESPONSE_FIELDS)
        return cls(summary, responses, _picked(rows, _MEASUREMENT_FIELDS))

    @property
    def thinking(self) -> Thinking:
        return Thinking.of(self.summary, self.responses)

    def marked(self, setting: Setting) -> "Final":
        """Marked by the current rules, and with the ids that the problems now have."""
        responses = with_marks(setting, sampled(self.responses), self.thinking)
        chosen = [row["correct"] for row in forced_choices(setting, self.measurements)]
        scores = _response_scores(responses) | {"forced_choice_accuracy": _share(chosen)}
        summary = by_story(setting, self.summary).changed(
            **scores,
            scored_choices=(bool(chosen) and _share(chosen) is None) or None,
            withheld=_share(["withheld" in row for row in self.measurements]) or None,
            arguments_accuracy=_share([row.get("arguments_correct") for row in responses]),
            argument_changes=_argument_changes(responses, self.summary.orderings),
            position_baseline=position_baseline(measured_part(setting, self.summary)),
            stamp=stamp.of_marks(measured_part(setting, self.summary)),
            rows_checksum=rows_checksum(responses, self.measurements),
            scores_checksum=checksum([scores, responses]),
        )
        return Final(summary, responses, self.measurements)

    def is_current(self, setting: Setting) -> bool:
        """Whether marking it again would change nothing."""
        return self.summary.stamp == stamp.of_marks(measured_part(setting, self.summary))

    def rows_hold(self) -> bool:
        """Whether these are the rows that the summary was made from."""
        return self.summary.rows_checksum == rows_checksum(self.responses, self.measurements)

    def marks_hold(self) -> bool:
        scores = self.summary.scores
        expected = self.summary.scores_checksum
        adds_up = _response_scores(self.responses).items() <= scores.items()
        return adds_up and expected in (None, checksum([scores, self.responses]))


def with_marks(
    setting: Setting, responses: list[Json], thinking: Thinking = Thinking.NOWHERE
) -> list[Json]:
    marked = []
    for row in responses:
        problem = setting.asked(*prompt_id(row))
        response = problem, thinking.own_text(row), row["finished"], setting.pattern
        if setting.score == "contains":
            marks = row | mark_contained(*response)
        elif problem.items is Items.TOOLS:
            marks = row | mark_calls(*response, row.get("calls", ()))
        else:
            marks = row | mark(*response)
        if "withheld" in row:
            unmarked = marks.keys() & {"correct", "strict_correct", "arguments_correct"}
            marks |= dict.fromkeys(unmarked)
        marked.append(marks | {"status": status_of(marks, problem.items).value} | problem.own_id)
    return marked


def measured_part(setting: Setting, summary: Summary) -> Setting:
    first, last = summary.problem_range
    part = setting.first(last, summary.orderings)
    return replace(part, problems=part.problems[first:]) if first else part


def part_with_states(setting: Setting, summary: Summary) -> Setting:
    """The measured part, without the problems that the chat template fails on."""
    part = measured_part(setting, summary)
    if not summary.unrendered:
        return part
    return replace(part, problems=tuple(part.problems[n] for n in summary.problems_with_states))


def by_story(setting: Setting, summary: Summary) -> Summary:
    """With the count of its stories, and without an SNR where they give none."""
    shown = part_with_states(setting, summary)
    if shown.why_no_snr():
        summary = summary.changed(snr=None, snr_shuffled=None, snr_by_layer=[], snr_by_pooling={})
    return summary.changed(stories=shown.story_count)


def forced_choices(setting: Setting, measurements: list[Json]) -> list[Json]:
    """The likeliest choice for each prompt, or nothing where choices were not scored."""
    rows = []
    for row in measurements:
        if row["choice_scores"]:
            problem = setting.asked(*prompt_id(row))
            scores = log_likelihoods(row)
            choice = problem.choices[int(np.argmax(scores))] if max(scores) > -math.inf else None
            correct = comparable(choice) in map(comparable, problem.right_answers)
            marks = {"extracted": choice, "correct": correct if setting.has_keys else None}
            if "withheld" in row:
                marks = {"extracted": None, "correct": None, "withheld": row["withheld"]}
            rows.append({"problem": row["problem"], "ordering": row["ordering"]} | marks)
    return rows


def log_likelihoods(measurement: Json) -> list[float]:
    """A choice that was not among a server's likeliest tokens ranks last."""
    return [-math.inf if score is None else score for score in measurement["choice_scores"]]


def sampled(responses: Sequence[Json]) -> list[Json]:
    """Without their marks."""
    return _picked(responses, _RESPONSE_FIELDS)


def rows_checksum(responses: list[Json], measurements: list[Json]) -> int:
    return checksum([[list(row.values()) for row in sampled(responses)], measurements])


def _share(hits: list[Any]) -> float | None:
    counted = [hit for hit in hits if hit is not None]
    return float(np.mean(counted)) if counted else None


def _argument_changes(responses: list[Json], orderings: int) -> float | None:
    if not responses or "arguments" not in responses[0]:
        return None
    starts = range(0, len(responses), orderings)
    return _share([change_alone(responses[start : start + orderings]) for start in starts])


def _response_scores(responses: list[Json]) -> dict[str, float | None]:
    return {
        "accuracy": _share([row["correct"] for row in responses]),
        "strict_accuracy": _share([row["strict_correct"] for row in responses]),
        "unparsed": _share([row["extracted"] is None for row in responses]),
        "cut_off": _share([not row["finished"] for row in responses]),
    }


def _picked(rows: Sequence[Mapping[str, Any]], fields: Sequence[str]) -> list[Json]:
    return [{key: row[key] for key in fields if key in row} for row in rows]
