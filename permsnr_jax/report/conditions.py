"""Workdirs that put the same problems in other ways: what differs, and which problems pair."""

import collections
import os
import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from permsnr_jax.config.fields import Config
from permsnr_jax.config.reading import by_field
from permsnr_jax.errors import UsageError, one_line
from permsnr_jax.tasks.items import Items
from permsnr_jax.tasks.problem import Problem, Setting
from permsnr_jax.tasks.text_answers import comparable
from permsnr_jax.workdir.reading import Workdir

# The fields that may differ. task.pattern is one because another prompt may need another pattern.
VARYING = ("prompt.", "sampling.", "dtype", "task.pattern", "task.separator")


class Condition(NamedTuple):
    suffix: str  # of its settings' names, such as @five; empty where all workdirs are alike
    values: dict[str, Any]  # of the fields in which the workdirs differ

    def note(self) -> str:
        values = (f"{field} = {one_line(repr(value), 400)}" for field, value in self.values.items())
        return f"The settings that end in {self.suffix} have {' and '.join(values)}."


def conditions(workdirs: Sequence[Workdir]) -> list[Condition]:
    """The condition of each workdir, in the same order."""
    given = list(map(_varying, workdirs))
    dtypes = [values["dtype"] for values in given if values["dtype"]]
    given = [values | {"dtype": values["dtype"] or [*dtypes, None][0]} for values in given]
    # The file of examples is named only where nothing else tells two workdirs apart.
    files = [PurePath(w.manifest.config["task"].get("shots_file") or "").name for w in workdirs]
    if len(set(zip(map(repr, given), files, strict=True))) > len(set(map(repr, given))):
        given = [values | {"task.shots_file": f} for values, f in zip(given, files, strict=True)]
    differing = [field for field in given[0] if len({repr(values[field]) for values in given}) > 1]
    if not differing:
        return [Condition("", {})] * len(workdirs)
    firsts: dict[str, Workdir] = {}
    for workdir, values in zip(workdirs, given, strict=True):
        firsts.setdefault(repr(values), workdir)
    names = dict(zip(firsts, _folder_names(list(firsts.values())), strict=True))
    return [
        Condition(f"@{names[repr(v)]}", {field: v[field] for field in differing}) for v in given
    ]


def _folder_names(workdirs: Sequence[Workdir]) -> list[str]:
    """Each workdir's folder, with as many above it as tell them apart, fit for a file's name."""
    paths = [PurePath(os.path.abspath(workdir.path)).parts[1:] for workdir in workdirs]
    for depth in range(1, max(map(len, paths)) + 1):
        names = [re.sub(r"[^\w.=+-]+", "_", "-".join(parts[-depth:]))[-60:] for parts in paths]
        if len({name.lower() for name in names}) == len(names):
            return names
    return [f"{number}" for number in range(1, len(paths) + 1)]


def _varying(workdir: Workdir) -> dict[str, Any]:
    manifest = workdir.manifest
    sizes = filter(None, map(workdir.finished_size, manifest.settings))
    values = by_field(Config()) | {"dtype": None} | manifest.fixed
    values["task.separator"] = manifest.config["task"].get("separator", "\n")
    values["sampling.max_new_tokens"] = max(
        (size.new_tokens for size in sizes), default=manifest.config["sampling"]["max_new_tokens"]
    )
    return {field: value for field, value in values.items() if field.startswith(VARYING)}


def check_same_problems(first: Workdir, second: Workdir) -> None:
    """Raises unless the workdirs share their problems.

    Worked examples are taken out of a file's problems, so with shots some may lack a partner.
    """
    workdirs = first, second
    have_shots = any(workdir.manifest.fixed.get("prompt.shots") for workdir in workdirs)
    limits = {workdir.manifest.config["task"].get("problems") for workdir in workdirs}
    paired = 0
    counts = [0, 0]
    for name in first.manifest.settings | second.manifest.settings:
        held = {i: w.setting(name) for i, w in enumerate(workdirs) if name in w.manifest.settings}
        for index, setting in held.items():
            counts[index] += len(setting.problems)
        paired += len(paired_problems(held[0], held[1])) if len(held) == 2 else 0
    if paired < max(counts) * (0.5 if have_shots and len(limits) == 1 else 1):
        raise UsageError(
            f"{first.path} and {second.path} differ in their problems, of which they share "
            f"{paired:,}; report on them separately"
        )


def paired_problems(first: Setting, second: Setting) -> list[tuple[int, int]]:
    """The numbers of each problem that both have, however it is worded."""
    words = _words(first)
    other_words = _words(second)

    def are_alike(number: int, partner: int) -> bool:
        # One of them may show more, such as worked examples.
        shown, particular = words[number]
        other_shown, other_particular = other_words[partner]
        shows_all = particular <= other_shown or other_particular <= shown
        return shows_all and _ask_alike(first.problems[number], second.problems[partner])

    partners: dict[int, int] = {}
    # The narrower keys pair nearly all problems, so that few are left to compare with each other.
    for key in (_as_worded, _as_asked, _unworded):
        taken = set(partners.values())
        waiting = collections.defaultdict[object, collections.deque[int]](collections.deque)
        for number, problem in enumerate(second.problems):
            if number not in taken:
                waiting[key(problem)].append(number)
        for number, problem in enumerate(first.problems):
            alike = waiting[key(problem)] if number not in partners else collections.deque()
            if (partner := next((n for n in alike if are_alike(number, n)), None)) is not None:
                alike.remove(partner)
                partners[number] = partner
    return sorted(partners.items())


def _as_worded(problem: Problem) -> object:
    return _unworded(problem), problem.before, problem.after


def _as_asked(problem: Problem) -> object:
    return _unworded(problem), problem.question or problem.after


def _unworded(problem: Problem) -> object:
    lines = () if problem.items is Items.EXAMPLES else problem.lines
    texts = tuple(" ".join(line.split()) for line in lines)
    return texts, comparable(problem.answer), problem.other_columns, problem.conversation


def _words(setting: Setting) -> list[tuple[set[str], set[str]]]:
    """Around each problem's items: all its words, and those that not every problem has."""
    texts = (f"{problem.before} {problem.after}".lower() for problem in setting.problems)
    shown = [set(re.findall(r"[^\W_]+", text)) for text in texts]
    common = set.intersection(*shown)
    return [(words, words - common) for words in shown]


def _ask_alike(first: Problem, second: Problem) -> bool:
    def shows_question(problem: Problem, other: Problem) -> bool:
        last_words = other.after or other.before.rpartition("\n\n")[2]
        question = other.question or ("" if other.verbatim else last_words)
        return question in problem.before or question in problem.after

    return shows_question(first, second) and shows_question(second, first)
