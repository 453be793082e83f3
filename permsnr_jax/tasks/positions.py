"""Where the answer stands in each prompt, and how far a rule that knows only that would get."""

import numpy as np

from permsnr_jax.tasks.problem import Problem, Setting
from permsnr_jax.tasks.scoring import comparable


def answer_positions(setting: Setting) -> dict[str, np.ndarray]:
    """Positions [problems, orderings], from 1, by what they are counted among."""
    problems, places = setting.problems, np.argsort(setting.orderings, axis=1)
    shape, found = (len(problems), len(places)), {}
    if needed := problems[0].needed:  # generated, so every problem has the same layout
        own, rivals = places[:, needed[-1], None], places[:, needed[-1] :: len(needed)]
        found = {"final rules": (rivals < own).sum(1), "lines": own[:, 0]}
    # The paper's task shows no list of its choices.
    if all(p.choices and (isinstance(p.answer, str) or not needed) for p in problems):
        listed = np.array([_choice_index(problem) for problem in problems])
        found["choices"] = places.T[listed] if problems[0].lettered else listed[:, None]
    return {among: np.broadcast_to(position + 1, shape) for among, position in found.items()}


def _choice_index(problem: Problem) -> int:
    return [*map(comparable, problem.choices)].index(comparable(problem.answer))


def best_position_rule(setting: Setting) -> tuple[float, str, int] | None:
    """Its accuracy, what it counts among, and the position that it copies."""
    rules = []
    for among, positions in answer_positions(setting).items():
        counts = np.bincount(positions.ravel())
        rules.append((float(counts.max() / positions.size), among, int(counts.argmax())))
    return max(rules, key=lambda rule: rule[0], default=None)


def position_baseline(setting: Setting) -> float | None:
    rule = best_position_rule(setting)
    return rule[0] if rule else None
