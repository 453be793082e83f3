"""Each remedy for an order effect, applied to a result's stored answers."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from permsnr_jax.analysis import remedies
from permsnr_jax.analysis.intervals import known_mean
from permsnr_jax.tasks.draws import drawn_samples
from permsnr_jax.tasks.items import TIE, Items
from permsnr_jax.tasks.positions import choice_orders, orders
from permsnr_jax.tasks.problem import Answer, Problem
from permsnr_jax.tasks.scoring import without_key
from permsnr_jax.tasks.text_answers import comparable
from permsnr_jax.workdir.answers import RIGHT, Answers

_PRIOR_SHARE = 0.05  # of the questions
_FEWEST_FOR_PRIOR = 20


class Remedied(NamedTuple):
    """Its lists have a value for each problem. NaN is where nothing is measured."""

    name: str
    passes: float  # that a question costs
    answers: Sequence[Answer | None]  # where it takes one ordering, in the reference
    hits: np.ndarray  # of those answers
    usual_hits: np.ndarray  # the same, or the mean over the orderings where none is the usual one
    changes: np.ndarray  # whether the order still changes the answer
    ordering: int | None = None  # where it chooses one
    decided: np.ndarray | None = None  # where it may call a tie instead


@dataclass(frozen=True)
class Remedies:
    answers: Answers

    def all(self) -> Iterator[Remedied]:
        """The first is no remedy. A result with one ordering has none at all."""
        setting = self.answers.setting
        scores = self.answers.scores
        if len(setting.orderings) < 2:
            return
        yield self._none()
        yield self._tie() if setting.is_judged_pair else self._vote()
        if average := self.average():
            yield average
        if self._letter_prior:
            yield self._without_prior(*self._letter_prior)
        # A judge's file may have the better candidate first throughout, which this would undo.
        if scores and self.answers.picks is not None and setting.items is not Items.CANDIDATES:
            yield self._of_picks("batch", 1, remedies.calibrated(self._shown))
        if setting.items is Items.EXAMPLES and self.answers.picks is not None and not setting.banks:
            yield from self._best_order(self.answers.picks)

    def prior(self) -> dict[Answer, float] | None:
        """The letters' from PriDe, or the labels' mean probabilities in the reference."""
        choices = self.answers.setting.problems[0].choices
        if self._letter_prior:
            return dict(zip(choices, self._letter_prior[0].tolist(), strict=False))
        has_labels = self.answers.picks is not None and not self.answers.setting.items.are_choices
        if self.answers.scores and has_labels:
            scored = self._shown[self.answers.is_answered[:, 0], 0]
            return dict(zip(choices, known_mean(scored, 0).tolist(), strict=True))
        return None

    @property
    def has_usual_order(self) -> bool:
        """Whether a user would get the reference. Elsewhere it is a draw, or made from the key."""
        setting = self.answers.setting
        items = self.answers.setting.items
        is_special = items in (Items.RULES, Items.EXAMPLES, Items.CANDIDATES)
        return not (is_special or setting.design.arranges_needed)

    @cached_property
    def _scores(self) -> np.ndarray:
        return np.reshape(self.answers.scores, (*self.answers.hits.shape, -1))

    @cached_property
    def _shown(self) -> np.ndarray:
        return remedies.probabilities(self._scores)

    @cached_property
    def _drawn(self) -> np.ndarray:
        return np.array(drawn_samples(self.answers.setting, self.answers.seed))

    def _none(self) -> Remedied:
        answers = self.answers
        count = len(self.answers.setting.orderings)
        given = [self._named(index) for index in range(0, len(answers.rows), count)]
        hits = answers.hits
        return Remedied("none", 1, given, hits[:, 0], self._usual(hits), answers.changed)

    def _vote(self) -> Remedied:
        setting = self.answers.setting
        count = len(self.answers.setting.orderings)
        is_whole = self._has_all_rotations or setting.stands_for_all_orderings
        given = []
        hits = []
        changes = []
        for problem, row in enumerate(self.answers.hits):
            votes = [self._ballot(problem, ordering) for ordering in range(count)]
            winners = [votes.index(vote) for vote in remedies.commonest(votes)]
            given.append(self._named(problem * count + winners[0]) if winners else None)
            hits.append(row[winners].mean() if winners else np.nan)
            # With all orderings, only a tie can change the vote. Otherwise two halves are compared.
            parts = [votes] if is_whole and not setting.banks else [votes[::2], votes[1::2]]
            meanings = dict(zip(votes, self.answers.given[problem], strict=True))
            outcomes = {meanings[v] for part in parts for v in remedies.commonest(part)} - {None}
            changes.append(len(outcomes) > 1 if outcomes else np.nan)
        return Remedied(
            "vote", count, given, np.array(hits), np.array(hits), np.array(changes, float)
        )

    def _tie(self) -> Remedied:
        """A pair whose two verdicts differ is a tie (Zheng et al. 2023)."""
        answers = self.answers
        has_both = np.isfinite(answers.changed)
        given: list[Answer | None] = []
        decided = []
        hits = []
        for number, problem in enumerate(answers.setting.problems):
            first, second = answers.given[number]
            is_decided = first == second and answers.rows[2 * number]["extracted"] != TIE
            verdict = self._named(2 * number) if is_decided else TIE
            given.append(verdict if has_both[number] else None)
            decided.append(is_decided)
            hits.append(first == RIGHT if is_decided else problem.answer == TIE)
        known = np.where(has_both, np.array([hits, decided, np.zeros(len(hits))]), np.nan)
        return Remedied("tie", 2, given, known[0], known[0], known[2], decided=known[1])

    def _ballot(self, problem: int, ordering: int) -> Hashable:
        """The answer as a vote. Unlike marking, it keeps different right or wrong answers apart."""
        setting = self.answers.setting
        row = self.answers.rows[problem * len(setting.orderings) + ordering]
        asked = setting.problems[problem]
        answer = row["extracted"]
        if answer is None:
            return self.answers.given[problem][ordering]  # no vote, or one for calling no tool
        if isinstance(asked.answer, str) and (not asked.choices or setting.score == "contains"):
            answer = without_key(
                asked, row["text"], row["finished"], setting.score, setting.pattern
            )
        if answer is None:
            return None
        return asked.meaning(setting.bank(problem)[ordering], comparable(answer))

    def average(self) -> Remedied | None:
        setting = self.answers.setting
        if not (self.answers.scores and setting.items.are_lettered):
            return None
        orders = choice_orders(self.answers.setting)
        picks = remedies.averaged(self._shown, orders)
        given = list(map(_picked, setting.problems, picks))
        hits = np.where(picks.any(1), (picks * self._is_right).sum(1), np.nan)
        is_known = picks.any(1) & self._has_all_rotations
        changes = np.where(is_known, np.count_nonzero(picks, 1) > 1, np.nan)
        return Remedied("average", len(setting.orderings), given, hits, hits, changes)

    @cached_property
    def _has_all_rotations(self) -> bool:
        """Whether each item stands equally often at each place."""
        shown = np.sort(orders(self.answers.setting), axis=1)
        turns, rest = divmod(shown.shape[1], shown.shape[2])
        return not rest and bool((shown == np.arange(shown.shape[2]).repeat(turns)[:, None]).all())

    @cached_property
    def _letter_prior(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The prior over the letters, and which questions it was not fitted on."""
        setting = self.answers.setting
        if not (self.answers.scores and setting.items.are_lettered and self._has_all_rotations):
            return None
        scores = self._scores[..., : len(setting.orderings[0])]
        is_scored = np.isfinite(scores).all((1, 2))
        count = max(math.ceil(_PRIOR_SHARE * len(scores)), _FEWEST_FOR_PRIOR)
        if is_scored.sum() < count:
            return None
        is_drawn = self._drawn <= np.sort(self._drawn[is_scored])[count - 1]
        return remedies.letter_prior(scores[is_drawn & is_scored]), ~(is_drawn & is_scored)

    def _without_prior(self, prior: np.ndarray, is_held_out: np.ndarray) -> Remedied:
        passes = 1 + _PRIOR_SHARE * (len(self.answers.setting.orderings) - 1)
        picks = remedies.without_prior(self._shown, prior)
        return _only(is_held_out, self._of_picks("prior", passes, picks))

    def _best_order(self, picks: np.ndarray) -> Iterator[Remedied]:
        problems = self.answers.setting.problems
        is_held_out = self._drawn >= (self._drawn.max() + 1) // 2
        if is_held_out.all():
            return
        best, other = (
            remedies.most_even_order(picks[half], len(problems[0].choices))
            for half in (~is_held_out, is_held_out)
        )
        hits = self.answers.hits[:, best]
        given = list(map(_choice, problems, picks[:, best]))
        has_both = self.answers.is_answered[:, [best, other]].all(1)
        changes = np.where(has_both, picks[:, best] != picks[:, other], np.nan)
        yield _only(is_held_out, Remedied("best_order", 1, given, hits, hits, changes, int(best)))

    def _of_picks(self, name: str, passes: float, picks: np.ndarray) -> Remedied:
        """From a pick in each ordering, by its place there."""
        setting = self.answers.setting
        if setting.items.are_lettered:
            picks = remedies.by_option(picks, choice_orders(setting))
        changes = np.where(picks.any(2).sum(1) > 1, picks.any(1).sum(1) > 1, np.nan)
        given = list(map(_picked, setting.problems, picks[:, 0]))
        hits = self.answers.where_answered((picks * self._is_right[:, None]).sum(-1))
        return Remedied(name, passes, given, hits[:, 0], self._usual(hits), changes)

    @cached_property
    def _is_right(self) -> np.ndarray:
        """[problems, choices], as they are in the reference."""
        return np.array(
            [
                [comparable(choice) in map(comparable, p.right_answers) for choice in p.choices]
                for p in self.answers.setting.problems
            ]
        )

    def _usual(self, hits: np.ndarray) -> np.ndarray:
        return hits[:, 0] if self.has_usual_order else known_mean(hits, 1)

    def _named(self, prompt: int) -> Answer | None:
        """Its answer, as its option's text where it has one."""
        setting = self.answers.setting
        answer = self.answers.rows[prompt]["extracted"]
        asked = setting.asked(*divmod(prompt, len(setting.orderings)))
        forms = list(map(comparable, asked.choices))
        is_choice = comparable(answer) in forms
        return _choice(asked, forms.index(comparable(answer))) if is_choice else answer


def _picked(problem: Problem, pick: np.ndarray) -> Answer | None:
    """The first of those that tie."""
    return _choice(problem, int(pick.argmax())) if pick.any() else None


def _choice(problem: Problem, index: int) -> Answer | None:
    if index < 0:
        return None
    return problem.options[index] if index < len(problem.options) else problem.choices[index]


def _only(is_measured: np.ndarray, remedied: Remedied) -> Remedied:
    return remedied._replace(
        hits=np.where(is_measured, remedied.hits, np.nan),
        usual_hits=np.where(is_measured, remedied.usual_hits, np.nan),
        changes=np.where(is_measured, remedied.changes, np.nan),
    )
