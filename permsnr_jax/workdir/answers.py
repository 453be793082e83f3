"""One result's answers by one measure, and how they depend on the order."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from permsnr_jax.analysis import behaviour
from permsnr_jax.analysis.intervals import (
    Estimate,
    Ratio,
    Samples,
    mean_where_known,
    ratio,
)
from permsnr_jax.tasks.items import Items
from permsnr_jax.tasks.positions import places_of
from permsnr_jax.tasks.problem import Answer, Setting
from permsnr_jax.tasks.status import Status, status_of
from permsnr_jax.tasks.text_answers import comparable
from permsnr_jax.workdir.chunks import prompt_id
from permsnr_jax.workdir.marking import Final, forced_choices, log_likelihoods, with_marks
from permsnr_jax.workdir.records import SERVED, Json

T = TypeVar("T")

RIGHT, WRONG = ("right",), ("wrong",)  # tuples, so that no real answer equals them
NO_CALL = ("no call",)


def samples_of(setting: Setting) -> Samples:
    return Samples(np.array(setting.samples), 2 if setting.banks else 1)


def meaning_of(setting: Setting, row: Json, problem: int, ordering: int) -> Hashable:
    """What is compared across orderings: an option without its letter, or RIGHT or WRONG.

    Wrong free texts all count as WRONG, because they may be one answer in different words.
    """
    if status_of(row, setting.items) is not Status.ANSWERED:
        return None
    if row["correct"]:
        return RIGHT
    if row["extracted"] is None:
        return NO_CALL
    if row.get("outcome") == "other" and isinstance(row["extracted"], str):
        is_open = not (setting.has_keys or setting.problems[problem].choices)
        if not (is_open or setting.items is Items.TOOLS):
            return WRONG
    shown = setting.bank(problem)[ordering]
    return setting.problems[problem].meaning(shown, comparable(row["extracted"]))


@dataclass(frozen=True)
class Answers:
    """Grids are [problems, orderings]."""

    setting: Setting
    rows: list[Json]  # for each prompt: what was `extracted`, and whether it is `correct`
    is_sampled: bool  # then two answers also differ by chance
    scores: list[list[float]]  # for each prompt, of its choices; empty for generated answers
    repeats: list[Json] | None = None  # as `rows`, for the prompts that were measured twice
    seed: int = 0
    is_served: bool = False  # otherwise its repeats differ in their rounding
    _measured: dict[object, Any] = field(default_factory=dict, init=False)

    def measured(self, compute: Callable[["Answers"], T]) -> T:
        """Caches `compute(self)`, because tables, sentences and figures ask for the same values."""
        if compute not in self._measured:
            self._measured[compute] = compute(self)
        return self._measured[compute]

    @cached_property
    def samples(self) -> Samples:
        return samples_of(self.setting)

    @cached_property
    def statuses(self) -> np.ndarray:
        return self.grid([status_of(row, self.setting.items) for row in self.rows])

    @cached_property
    def is_answered(self) -> np.ndarray:
        return self.statuses == Status.ANSWERED

    @cached_property
    def marks(self) -> np.ndarray:
        """What an accuracy counts: 1 for right, NaN for withheld, and 0 for all else."""
        is_right = self.grid([bool(row["correct"]) for row in self.rows])
        return np.where(self.statuses == Status.WITHHELD, np.nan, is_right)

    @cached_property
    def hits(self) -> np.ndarray:
        """What a claim compares: 1 for right, 0 for wrong, and NaN for no answer."""
        return self.where_answered(self.marks)

    def where_answered(self, values: np.ndarray) -> np.ndarray:
        return np.where(self.is_answered, values, np.nan)

    @cached_property
    def accuracy(self) -> Ratio | None:
        return mean_where_known(self.marks, self.samples) if self.setting.has_keys else None

    @cached_property
    def given(self) -> list[list[Hashable]]:
        """What each response means, or None where it has no answer."""
        count = len(self.setting.orderings)
        found = [
            meaning_of(self.setting, row, *divmod(index, count))
            for index, row in enumerate(self.rows)
        ]
        return [found[start : start + count] for start in range(0, len(found), count)]

    @property
    def is_noisy(self) -> bool:
        """Whether the same prompt may get another answer: by sampling, a server or rounding."""
        return self.is_sampled or self.repeats is not None

    @cached_property
    def repeated(self) -> dict[int, dict[int, Hashable]]:
        """What each repeat means, by problem and ordering."""
        found: dict[int, dict[int, Hashable]] = {}
        for row in self.repeats or ():
            problem, ordering = prompt_id(row)
            found.setdefault(problem, {})[ordering] = meaning_of(
                self.setting, row, problem, ordering
            )
        return found

    @cached_property
    def changed(self) -> np.ndarray:
        """For each problem, 1 if it got different answers, and NaN if it got fewer than two."""
        answered = ([answer for answer in row if answer is not None] for row in self.given)
        return np.array([len(set(row)) > 1 if row[1:] else np.nan for row in answered], float)

    @cached_property
    def agreement(self) -> Ratio | None:
        return mean_where_known(behaviour.agreements(self.given), self.samples)

    @cached_property
    def picks(self) -> np.ndarray | None:
        """Indices into the choices, or -1. Only where all problems have the same few choices.

        Tools differ between problems, so theirs are the places of those that are called.
        """
        setting = self.setting
        are_shared = {p.choices for p in setting.problems} == {setting.problems[0].choices or None}
        if setting.items is Items.RULES or not (are_shared or setting.items is Items.TOOLS):
            return None
        return self.as_picks([row["extracted"] for row in self.rows])

    def as_picks(self, answers: Sequence[Answer | None]) -> np.ndarray:
        """From an answer for each prompt."""
        if self.setting.items is not Items.TOOLS:
            return self.grid(list(map(self.index_of, answers)))
        offered = ([p.choices[line] for line in order] for p, order in self.setting.prompts())
        pairs = zip(offered, answers, strict=True)
        return self.grid([names.index(name) if name in names else -1 for names, name in pairs])

    @cached_property
    def distances(self) -> np.ndarray:
        """Kendall distances between the orderings, over all the lines."""
        banks = np.array(self.setting.banks or [self.setting.orderings])
        bank_indices = list(self.setting.samples) if self.setting.banks else [0] * len(self.hits)
        return behaviour.kendall_distances(banks)[bank_indices]

    @cached_property
    def needed_distances(self) -> np.ndarray | None:
        """Over the needed lines, where every problem has equally many and two or more."""
        needed = [problem.needed for problem in self.setting.problems]
        if len(set(map(len, needed))) > 1 or len(needed[0]) < 2:
            return None
        places = [places_of(self.setting, lines) for lines in zip(*needed, strict=True)]
        return behaviour.kendall_distances(np.stack(places, -1))

    def accuracy_among(self, chosen: np.ndarray) -> Estimate | None:
        if not (chosen := chosen & self.is_answered).any():
            return None
        return ratio((chosen & (self.hits == 1)).sum(1), chosen.sum(1), self.samples).estimate

    @cached_property
    def _indices(self) -> dict[Answer, int]:
        return {comparable(choice): i for i, choice in enumerate(self.setting.problems[0].choices)}

    def index_of(self, answer: Answer | None) -> int:
        return -1 if answer is None else self._indices.get(comparable(answer), -1)

    def grid(self, values: list[Any]) -> np.ndarray:
        return np.reshape(values, (-1, len(self.setting.orderings)))


def answers_by_measure(setting: Setting, final: Final) -> dict[str, Answers]:
    summary = final.summary
    found = {}
    is_served = summary.backend == SERVED
    again = [
        {"problem": row["problem"], "ordering": row["ordering"]} | row["repeat"]
        for row in final.measurements
        if "repeat" in row
    ]
    if final.responses:
        is_sampled = summary.sampling.is_random
        has_repeats = is_served or (again and not is_sampled)
        repeats = with_marks(setting, again, final.thinking) if has_repeats else None
        found["accuracy"] = Answers(
            setting, final.responses, is_sampled, [], repeats, summary.seed, is_served
        )
    if chosen := forced_choices(setting, final.measurements):
        scores = list(map(log_likelihoods, final.measurements))
        repeats = forced_choices(setting, again) if is_served or again else None
        found["forced_choice_accuracy"] = Answers(
            setting, chosen, False, scores, repeats, summary.seed, is_served
        )
    return found
