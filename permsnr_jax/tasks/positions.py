"""Where the answer stands in each prompt, and how far a rule that knows only that would get."""

from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from permsnr_jax.tasks.items import Items
from permsnr_jax.tasks.problem import Problem, Setting
from permsnr_jax.tasks.text_answers import comparable


def orders(setting: Setting) -> np.ndarray:
    """[problems, orderings, places]: the line that stands at each place."""
    if setting.banks:
        return np.array(setting.banks)[list(setting.samples)]
    bank = np.array(setting.orderings)
    return np.broadcast_to(bank, (len(setting.problems), *bank.shape))


def places_of(setting: Setting, lines: Sequence[int]) -> np.ndarray:
    """[problems, orderings]: where one line of each problem stands, from 0."""
    if setting.banks:
        return (orders(setting) == np.array(lines)[:, None, None]).argmax(-1)
    return np.argsort(setting.orderings, axis=1).T[list(lines)]


def answer_positions(setting: Setting, unlisted: bool = False) -> dict[str, np.ndarray]:
    """Positions [problems, orderings], from 1, by what they are counted among.

    Choices that the prompt does not list, such as class labels, count only with `unlisted`.
    """
    problems = setting.problems
    first = setting.problems[0]
    found: dict[str, np.ndarray] = {}
    if not setting.has_keys:
        return found
    if all(problem.needed for problem in problems):
        final_places = places_of(setting, [problem.needed[-1] for problem in problems])
        if first.items is Items.RULES:
            rivals = range(first.needed[-1], len(first.lines), len(first.needed))
            ahead = [places_of(setting, [line] * len(problems)) < final_places for line in rivals]
            found["final rules"] = np.sum(ahead, 0)
        found["lines"] = final_places
    # The paper's task shows no list of its choices, and has its own rules of position.
    has_choices = all(
        p.choices and (isinstance(p.answer, str) or p.items is not Items.RULES) for p in problems
    )
    if setting.items.are_choices:
        found["choices"] = _key_places(setting)
    elif has_choices and (
        unlisted or first.items is Items.RULES or all(p.options for p in problems)
    ):
        found["choices"] = np.c_[list(map(_choice_index, problems))]
    shape = len(problems), len(setting.orderings)
    return {among: np.broadcast_to(position + 1, shape) for among, position in found.items()}


def key_places(setting: Setting) -> np.ndarray | None:
    """[problems, orderings]: where the right option stands, if it takes each place once.

    Those places then label the states. The number of a rotation means nothing across questions.
    """
    first = setting.problems[0]
    if not (setting.items.are_choices and setting.has_keys):
        return None
    if setting.banks or len(setting.orderings) != len(first.lines):
        return None
    places = _key_places(setting)
    return places if (np.sort(places) == np.arange(len(first.lines))).all() else None


def choice_orders(setting: Setting) -> np.ndarray:
    """As `orders`, where the items are the choices. A tie stays in its place after them."""
    shown = orders(setting)
    first = setting.problems[0]
    if len(first.choices) == len(first.lines):
        return shown
    return np.pad(shown, [(0, 0), (0, 0), (0, 1)], constant_values=len(first.lines))


def _key_places(setting: Setting) -> np.ndarray:
    keys = np.array(list(map(_choice_index, setting.problems)))
    return (choice_orders(setting) == keys[:, None, None]).argmax(-1)


def _choice_index(problem: Problem) -> int:
    return [*map(comparable, problem.choices)].index(comparable(problem.answer))


def best_position_rule(*settings: Setting) -> tuple[float, str, int] | None:
    """The best rule that always answers one position: its accuracy, its list and that position."""
    scores = defaultdict[tuple[str, int], Fraction](Fraction)
    problems = sum(len(s.problems) for s in settings)
    for setting in settings:
        for among, positions in answer_positions(setting, unlisted=True).items():
            for position, count in enumerate(np.bincount(positions.ravel()).tolist()):
                scores[among, position] += Fraction(count, len(setting.orderings))
    best = max(scores, key=scores.__getitem__, default=None)
    return (float(scores[best] / problems), *best) if best else None


def position_baseline(setting: Setting) -> float | None:
    rule = best_position_rule(setting)
    return rule[0] if rule else None
