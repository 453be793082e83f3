"""One result's answers by one measure, and how they depend on the order."""

import json
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy

from permsnr_jax.analysis import behaviour
from permsnr_jax.analysis.intervals import (
    Estimate,
    Samples,
    difference_interval,
    ratio_interval,
    share_interval,
)
from permsnr_jax.tasks.positions import answer_positions, orders, places_of
from permsnr_jax.tasks.problem import Answer, Setting
from permsnr_jax.tasks.text_answers import comparable
from permsnr_jax.workdir.records import Json


def samples_of(setting: Setting) -> Samples:
    return Samples(np.array(setting.samples), 2 if setting.banks else 1)


@dataclass(frozen=True)
class Answers:
    """Grids are [problems, orderings]."""

    setting: Setting
    rows: list[Json]  # for each prompt: what was `extracted`, and whether it is `correct`
    is_sampled: bool  # then two answers also differ by chance
    scores: list[list[float]]  # for each prompt, of its choices; empty for generated answers

    @cached_property
    def samples(self) -> Samples:
        return samples_of(self.setting)

    @cached_property
    def hits(self) -> np.ndarray:
        return self._grid([row["correct"] for row in self.rows])

    @cached_property
    def accuracy(self) -> Estimate:
        return share_interval(self.hits, self.samples)

    @cached_property
    def given(self) -> list[list[Hashable]]:
        """An option is the same answer under whichever letter it has, and so is any right one."""
        count, found = len(self.setting.orderings), list[Hashable]()
        for index, row in enumerate(self.rows):
            answer = None if row["extracted"] is None else comparable(row["extracted"])
            if self.setting.problems[0].lettered:
                asked = self.setting.asked(*divmod(index, count))
                texts = dict(zip(map(comparable, asked.choices), asked.options, strict=True))
                answer = (texts[answer],) if answer in texts else answer  # type: ignore[assignment]
            found.append(() if row["correct"] else answer)
        return [found[start : start + count] for start in range(0, len(found), count)]

    @cached_property
    def changed(self) -> np.ndarray:
        """For each problem, whether it got more than one answer."""
        return np.array([len(set(row)) > 1 for row in self.given])

    @cached_property
    def agreement(self) -> Estimate:
        return behaviour.agreement(self.given, self.samples)

    @cached_property
    def spread(self) -> behaviour.Spread | None:
        """Only where the problems share their orderings."""
        is_possible = not self.setting.banks and min(self.hits.shape) > 1
        return behaviour.spread(self.hits, self.samples) if is_possible else None

    @cached_property
    def averaged_hits(self) -> np.ndarray | None:
        """For each problem, whether its options' mean probabilities pick the right one."""
        if not (self.scores and self.setting.problems[0].lettered):
            return None
        bank = orders(self.setting)
        shown = scipy.special.softmax(np.reshape(self.scores, bank.shape), axis=-1)
        mean = np.take_along_axis(shown, np.argsort(bank, axis=-1), -1).mean(1)
        return mean.argmax(1) == [p.choices.index(p.answer) for p in self.setting.problems]

    @cached_property
    def picks(self) -> np.ndarray | None:
        """Indices into the choices, or -1. Only where all problems have the same few choices."""
        first = self.setting.problems[0]
        if first.is_generated or {p.choices for p in self.setting.problems} != {
            first.choices or None
        }:
            return None
        return self._grid([self._index(row["extracted"]) for row in self.rows])

    @cached_property
    def by_choice(self) -> list[dict[str, Any]]:
        if (picks := self.picks) is None:
            return []
        (problems, count), rows = picks.shape, []
        asked = (self.setting.asked(p, o) for p in range(problems) for o in range(count))
        keys = self._grid([self._index(own.answer) for own in asked])
        for index, choice in enumerate(self.setting.problems[0].choices):
            is_key = keys == index
            row = {"choice": choice, "picked": share_interval(picks == index, self.samples)}
            rows.append(row | {"is_right": float(is_key.mean()), "recall": self._among(is_key)})
        return rows

    @cached_property
    def by_position(self) -> list[dict[str, Any]]:
        return [
            {"among": among, "position": position, "prompts": int(there.sum())}
            | {"accuracy": self._among(there)}
            for among, positions in answer_positions(self.setting).items()
            for position in np.unique(positions).tolist()
            for there in [positions == position]
        ]

    @cached_property
    def by_place(self) -> dict[int, Estimate]:
        """Accuracy by the answer's position among the things that move, where that is known."""
        rows = self.by_position
        if not rows or (rows[0]["among"] == "choices" and not self.setting.problems[0].lettered):
            return {}
        return {
            row["position"]: row["accuracy"] for row in rows if row["among"] == rows[0]["among"]
        }

    @property
    def among(self) -> str:
        """What those things are."""
        first = self.setting.problems[0]
        return "final rules" if first.is_generated else f"{first.noun}s"

    @cached_property
    def ends_less_middle(self) -> Estimate | None:
        if self.setting.design != "positions" or self.hits.shape[1] < 3:
            return None
        return difference_interval(self.hits[:, [0, -1]], self.hits[:, 1:-1], self.samples)

    @cached_property
    def pull_of_last(self) -> Estimate | None:
        if self.picks is None or not self.setting.problems[0].of_shots or self.hits.shape[1] < 2:
            return None
        labels = [
            [self._index(json.loads(k)["answer"]) for k in p.keys] for p in self.setting.problems
        ]
        last = np.take_along_axis(np.array(labels), orders(self.setting)[..., -1], 1)
        return behaviour.pull_of_last(self.picks, last, self.samples)

    @cached_property
    def distances(self) -> np.ndarray:
        """Kendall's, over all the lines."""
        banks = np.array(self.setting.banks or [self.setting.orderings])
        own = list(self.setting.samples) if self.setting.banks else [0] * len(self.hits)
        return behaviour.kendall_distances(banks)[own]

    @cached_property
    def needed_distances(self) -> np.ndarray | None:
        """Over the needed lines, where every problem has equally many and two or more."""
        needed = [problem.needed for problem in self.setting.problems]
        if len(set(map(len, needed))) > 1 or len(needed[0]) < 2:
            return None
        places = [places_of(self.setting, lines) for lines in zip(*needed, strict=True)]
        return behaviour.kendall_distances(np.stack(places, -1))

    @cached_property
    def effects(self) -> dict[str, Estimate | None]:
        """A distance from the reference means nothing where the reference is arbitrary."""
        setting, flat = self.setting, np.zeros(self.hits.shape)
        is_graded = (
            setting.design not in ("cyclic", "positions") and not setting.problems[0].of_shots
        )
        in_order = flat if self.needed_distances is None else self.needed_distances == 0
        distances = self.distances if is_graded else flat
        return behaviour.order_effects(self.hits, distances, in_order, self.samples)

    @cached_property
    def by_tau(self) -> list[dict[str, Any]]:
        if self.setting.design != "tau":
            return []
        distances = self.distances if self.needed_distances is None else self.needed_distances
        taus = (1 - 2 * distances[0]).round(9)
        return [
            {"tau": tau, "orderings": own.shape[1], "accuracy": share_interval(own, self.samples)}
            | {
                "less_forward": difference_interval(own, self.hits[:, taus == 1], self.samples)
                if tau < 1
                else None
            }
            for tau in np.unique(taus)[::-1].tolist()
            for own in [self.hits[:, taus == tau]]
        ]

    def _among(self, chosen: np.ndarray) -> Estimate | None:
        if not chosen.any():
            return None
        return ratio_interval((self.hits & chosen).sum(1), chosen.sum(1), self.samples)

    @cached_property
    def _indices(self) -> dict[Answer, int]:
        return {comparable(each): i for i, each in enumerate(self.setting.problems[0].choices)}

    def _index(self, answer: Answer | None) -> int:
        return -1 if answer is None else self._indices.get(comparable(answer), -1)

    def _grid(self, values: list[Any]) -> np.ndarray:
        return np.reshape(values, (-1, len(self.setting.orderings)))
