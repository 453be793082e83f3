"""The rule that nothing in a workdir is ever mixed: what a run may add to one."""

import collections
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from permsnr_jax.errors import UsageError, one_line
from permsnr_jax.io import files
from permsnr_jax.io.ownership import in_the_way
from permsnr_jax.tasks.problem import Problem, Setting
from permsnr_jax.tasks.settings import without_line_count
from permsnr_jax.tasks.text_answers import comparable
from permsnr_jax.workdir.folder import SUMMARY
from permsnr_jax.workdir.reading import ORDERINGS, Workdir, as_far_as, identity
from permsnr_jax.workdir.records import Identity
from permsnr_jax.workdir.upgrade import earlier_draws, is_of_first_version


class Admitted(NamedTuple):
    settings: list[Setting]  # each one that was asked for, joined with the stored one
    known: dict[str, Identity]  # of every stored setting, the part that stays as it is
    retired: list[str]


def admit(
    workdir: Workdir, fixed: Mapping[str, Any], asked: list[Setting], is_whole_file: bool
) -> Admitted:
    """Refuses what would mix results. `is_whole_file` says that no limit cut the reading short."""
    manifest = workdir.manifest
    for name in {setting.name for setting in asked} - {*manifest.settings, *manifest.sizes}:
        found = files.listing(workdir.path / name)
        if files.exists(workdir.path / name) and not (workdir.exists and ORDERINGS in found):
            raise in_the_way(workdir.path / name)
    if not workdir.holds_work():
        return Admitted(asked, {}, [])
    for field in [*fixed, *filter(_is_optional, manifest.fixed)]:
        before, value = manifest.fixed.get(field), fixed.get(field)
        # Responses are only marked again for a pattern. A server's results have no dtype.
        is_free = field == "task.pattern" or (field, before) == ("dtype", None)
        if before != value and not is_free:
            raise UsageError(
                f"{field} is {_shown(value)}, but {workdir.path} holds results for {field} = "
                f"{_shown(before)}; change it back, or use another --workdir"
            )
    stem = asked[0].name if len(asked) == 1 else without_line_count(asked[0].name)
    asked = [_as_held_here(workdir, _as_named_here(workdir, s), is_whole_file) for s in asked]
    known, joined = dict(manifest.settings), []
    for setting in asked:
        if setting.name in known and not _begins_with(setting, known[setting.name]):
            if held := _with_work(workdir, setting.name):
                known[setting.name], setting = identity(held), _joined(workdir, held, setting)
            else:
                del known[setting.name]
        joined.append(setting)

    for name in known.keys() - {setting.name for setting in asked}:
        if is_of_first_version(manifest) and any(earlier_draws(manifest, workdir.setting(name))):
            raise _other_problems(workdir, name, None)

    # A file's problems are settings by their line count, so an edit can move some to another.
    of_file = {n for n in (*known, *(s.name for s in asked)) if stem in (n, without_line_count(n))}
    counts = {each.name: len(each.problems) for each in asked if each.name in of_file}
    has_gained = any(n not in known or count > known[n].problems for n, count in counts.items())
    for whole in joined:
        if has_gained and counts.get(whole.name, len(whole.problems)) < len(whole.problems):
            raise _other_problems(workdir, whole.name, counts[whole.name])
    retired = {*manifest.retired, *(of_file if has_gained or is_whole_file else ())} - counts.keys()
    return Admitted(joined, known, sorted(retired))


def _is_optional(field: str) -> bool:
    """Among the fixed values, these are absent while they have their defaults."""
    return field.startswith(("prompt.", "task.", "sampling.stop"))


def unspelt(problem: Problem) -> tuple[object, ...]:
    """Its content, without the spelling of its answer or of its worked examples' answers."""
    before = re.sub(r"(?m)^Answer: .*", lambda line: str(comparable(line[0])), problem.before)
    return replace(problem, before=before, answer=comparable(problem.answer)).content()


def _shown(value: Any) -> str:
    return "the default" if value is None else one_line(str(value) or "empty", 60)


def _begins_with(setting: Setting, known: Identity) -> bool:
    return identity(as_far_as(setting, known)) == known


def _as_named_here(workdir: Workdir, setting: Setting) -> Setting:
    """A file's setting has its line count in its name only while the file has several."""
    stored, suffix = workdir.manifest.settings, f"-{len(setting.orderings[0])}lines"
    if setting.name not in stored:
        for name in stored.keys() & {setting.name + suffix, setting.name.removesuffix(suffix)}:
            if len(workdir.setting(name).orderings[0]) == len(setting.orderings[0]):
                return replace(setting, name=name)
    return setting


def _as_held_here(workdir: Workdir, asked: Setting, is_whole_file: bool) -> Setting:
    """Problems with results keep their numbers, and the spelling of answers such as TRUE."""
    known = workdir.manifest.settings.get(asked.name)
    if known is None or _begins_with(asked, known):
        return asked
    if (held := _with_work(workdir, asked.name)) is None:
        return asked
    waiting = collections.defaultdict[object, collections.deque[int]](collections.deque)
    for number, stored in enumerate(held.problems):
        waiting[unspelt(stored)].append(number)
    by_number, new = {}, []
    for problem in asked.problems:
        if numbers := waiting[unspelt(problem)]:
            stored = held.problems[number := numbers.popleft()]
            by_number[number] = replace(problem, before=stored.before, answer=stored.answer)
        else:
            new.append(problem)
    if asked.banks:  # its pairs are neighbours, so its problems must come as they were drawn
        return asked
    finished = workdir.finished_size(asked.name)
    if not (is_whole_file or new) and finished and max(by_number) < finished.problems:
        # A sample of problems that are finished is only a way of asking for less.
        by_number = dict(enumerate(held.problems[: finished.problems])) | by_number
    return replace(asked, problems=(*map(by_number.__getitem__, sorted(by_number)), *new))


def _with_work(workdir: Workdir, name: str) -> Setting | None:
    """The stored setting, as far as any model has come in it."""
    reached = []
    for model in workdir.manifest.models:
        folder = workdir.result(name, model)
        reached += [(p + 1, o + 1) for p, o in folder.chunks.held()]
        # Even an edited summary may be all that is left of some work.
        if extent := folder.read(SUMMARY, lambda own: (own["problems"], own["orderings"])):
            reached.append(extent)
    return workdir.setting(name).first(*map(max, zip(*reached, strict=True))) if reached else None


def _joined(workdir: Workdir, held: Setting, asked: Setting) -> Setting:
    if identity(as_far_as(asked, identity(held))) != identity(as_far_as(held, identity(asked))):
        pairs = enumerate(zip(held.problems, asked.problems, strict=False))
        index = next((i for i, (old, new) in pairs if unspelt(old) != unspelt(new)), None)
        if index is None and asked.design.places_needed:
            raise UsageError(
                f"task.orderings spaces the positions, and {workdir.path} holds results for "
                "others; change it back, or use another --workdir"
            )
        raise _other_problems(workdir, asked.name, index)
    problems = asked.problems + held.problems[len(asked.problems) :]
    whole = replace(
        asked, problems=problems, orderings=max(asked.orderings, held.orderings, key=len)
    )
    if not asked.banks:
        return whole
    covering = (own for own in (asked, held) if len(own.problems) == len(problems))
    if (banks := next((o.banks for o in covering if o.orderings == whole.orderings), None)) is None:
        raise UsageError(
            f"{workdir.path / asked.name} holds {len(held.problems)} problems in "
            f"{len(held.orderings)} orderings; to add to one, ask for at least as many of the other"
        )
    return replace(whole, banks=banks)


def _other_problems(workdir: Workdir, name: str, index: int | None) -> UsageError:
    which = "" if index is None else f" (problem {index} has changed, or was misread before)"
    had_examples = (
        is_of_first_version(workdir.manifest) and "prompt.shots" in workdir.manifest.fixed
    )
    if had_examples or any(earlier_draws(workdir.manifest, workdir.setting(name))):
        return UsageError(
            f"{workdir.path / name} was drawn by the rules of version 0.1.0{which}, and cannot "
            "grow under today's; read it with --mode=report, and run in another --workdir"
        )
    return UsageError(
        f"task has other problems{which}, and {workdir.path / name} holds results for the "
        "earlier ones; keep those and add to them, or use another --workdir"
    )
