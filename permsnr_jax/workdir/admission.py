"""Decides what a run may add to a workdir, so that incompatible results are never mixed."""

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
from permsnr_jax.workdir.advisories import earlier_draws, is_of_first_version
from permsnr_jax.workdir.folder import SUMMARY
from permsnr_jax.workdir.reading import ORDERINGS, Workdir, as_far_as, identity
from permsnr_jax.workdir.records import Identity


class Admitted(NamedTuple):
    settings: list[Setting]  # each one that was asked for, joined with the stored one
    known: dict[str, Identity]  # of every stored setting, the part that stays as it is
    retired: list[str]


def admit(
    workdir: Workdir, fixed: Mapping[str, Any], wanted: list[Setting], is_whole_file: bool
) -> Admitted:
    """Refuses what would mix results. `is_whole_file` says that no limit cut the reading short."""
    manifest = workdir.manifest
    for name in {setting.name for setting in wanted} - {*manifest.settings, *manifest.sizes}:
        found = files.listing(workdir.path / name)
        if files.exists(workdir.path / name) and not (workdir.exists and ORDERINGS in found):
            raise in_the_way(workdir.path / name)
    if not workdir.holds_work():
        return Admitted(wanted, {}, [])
    for field in [*fixed, *filter(_is_optional, manifest.fixed)]:
        stored_value, wanted_value = manifest.fixed.get(field), fixed.get(field)
        # Responses are only marked again for a pattern. A server's results have no dtype.
        is_free = field == "task.pattern" or (field, stored_value) == ("dtype", None)
        if _unquoted(stored_value) != _unquoted(wanted_value) and not is_free:
            raise UsageError(
                f"{field} is {_shown(wanted_value)}, but {workdir.path} holds results for "
                f"{field} = {_shown(stored_value)}; change it back, or use another --workdir"
            )
    stem = wanted[0].name if len(wanted) == 1 else without_line_count(wanted[0].name)
    wanted = [_as_held_here(workdir, _as_named_here(workdir, s), is_whole_file) for s in wanted]
    known = dict(manifest.settings)
    joined = []
    for setting in wanted:
        if setting.name in known and not _begins_with(setting, known[setting.name]):
            if stored := _with_work(workdir, setting.name):
                known[setting.name] = identity(stored)
                setting = _joined(workdir, stored, setting)
            else:
                del known[setting.name]
        joined.append(setting)

    for name in known.keys() - {setting.name for setting in wanted}:
        if is_of_first_version(manifest) and any(earlier_draws(manifest, workdir.setting(name))):
            raise _other_problems(workdir, name, None)

    # A file's problems are settings by their line count, so an edit can move some to another.
    of_file = {n for n in (*known, *(s.name for s in wanted)) if stem in (n, without_line_count(n))}
    counts = {setting.name: len(setting.problems) for setting in wanted if setting.name in of_file}
    has_gained = any(n not in known or count > known[n].problems for n, count in counts.items())
    for whole in joined:
        if has_gained and counts.get(whole.name, len(whole.problems)) < len(whole.problems):
            raise _other_problems(workdir, whole.name, counts[whole.name])
    retired = {*manifest.retired, *(of_file if has_gained or is_whole_file else ())} - counts.keys()
    return Admitted(joined, known, sorted(retired))


def _is_optional(field: str) -> bool:
    """Among the fixed values, these are absent while they have their defaults."""
    return field.startswith(("prompt.", "task.", "sampling.stop"))


def _unquoted(value: Any) -> Any:
    """In a template, {{ '{name}' }} gives the same prompts as {name}."""
    return re.sub(r"\{\{ '(\{\w+\})' \}\}", r"\1", value) if isinstance(value, str) else value


def _unspelt(problem: Problem) -> tuple[object, ...]:
    """The problem's content, ignoring how its answer and its examples' answers are spelt."""
    before = re.sub(r"(?m)^Answer: .*", lambda line: str(comparable(line[0])), problem.before)
    return replace(problem, before=before, answer=comparable(problem.answer)).content()


def _shown(value: Any) -> str:
    return "the default" if value is None else one_line(str(value) or "empty", 60)


def _begins_with(setting: Setting, known: Identity) -> bool:
    return identity(as_far_as(setting, known)) == known


def _as_named_here(workdir: Workdir, setting: Setting) -> Setting:
    """A file's setting has its line count in its name only while the file has several."""
    stored = workdir.manifest.settings
    suffix = f"-{len(setting.orderings[0])}lines"
    if setting.name not in stored:
        for name in stored.keys() & {setting.name + suffix, setting.name.removesuffix(suffix)}:
            if len(workdir.setting(name).orderings[0]) == len(setting.orderings[0]):
                return replace(setting, name=name)
    return setting


def _as_held_here(workdir: Workdir, wanted: Setting, is_whole_file: bool) -> Setting:
    """Problems with results keep their numbers, and the spelling of answers such as TRUE."""
    known = workdir.manifest.settings.get(wanted.name)
    if known is None or _begins_with(wanted, known):
        return wanted
    if (stored := _with_work(workdir, wanted.name)) is None:
        return wanted
    waiting = collections.defaultdict[object, collections.deque[int]](collections.deque)
    for number, stored_problem in enumerate(stored.problems):
        waiting[_unspelt(stored_problem)].append(number)
    by_number = {}
    new = []
    for problem in wanted.problems:
        if numbers := waiting[_unspelt(problem)]:
            stored_problem = stored.problems[number := numbers.popleft()]
            by_number[number] = replace(
                problem, before=stored_problem.before, answer=stored_problem.answer
            )
        else:
            new.append(problem)
    if wanted.banks:  # its pairs are neighbours, so its problems must come as they were drawn
        return wanted
    finished = workdir.finished_size(wanted.name)
    if not (is_whole_file or new) and finished and max(by_number) < finished.problems:
        # A sample of finished problems only asks for less, so all the finished ones are kept.
        by_number = dict(enumerate(stored.problems[: finished.problems])) | by_number
    return replace(wanted, problems=(*map(by_number.__getitem__, sorted(by_number)), *new))


def _with_work(workdir: Workdir, name: str) -> Setting | None:
    """The stored setting, cut to the problems and orderings that some model has work for."""
    reached = []
    for model in workdir.manifest.models:
        folder = workdir.result(name, model)
        reached += [(p + 1, o + 1) for p, o in folder.chunks.held() | folder.repeats.chunks.held()]
        # Even an edited summary may be all that is left of some work.
        if extent := folder.read(
            SUMMARY, lambda summary: (summary["problems"], summary["orderings"])
        ):
            reached.append(extent)
    return workdir.setting(name).first(*map(max, zip(*reached, strict=True))) if reached else None


def _joined(workdir: Workdir, stored: Setting, wanted: Setting) -> Setting:
    if identity(as_far_as(wanted, identity(stored))) != identity(
        as_far_as(stored, identity(wanted))
    ):
        pairs = enumerate(zip(stored.problems, wanted.problems, strict=False))
        index = next((i for i, (old, new) in pairs if _unspelt(old) != _unspelt(new)), None)
        if index is None and wanted.design.places_needed:
            raise UsageError(
                f"task.orderings spaces the positions, and {workdir.path} holds results for "
                "others; change it back, or use another --workdir"
            )
        raise _other_problems(workdir, wanted.name, index)
    problems = wanted.problems + stored.problems[len(wanted.problems) :]
    whole = replace(
        wanted, problems=problems, orderings=max(wanted.orderings, stored.orderings, key=len)
    )
    if not wanted.banks:
        return whole
    covering = (setting for setting in (wanted, stored) if len(setting.problems) == len(problems))
    if (banks := next((o.banks for o in covering if o.orderings == whole.orderings), None)) is None:
        raise UsageError(
            f"{workdir.path / wanted.name} holds {len(stored.problems)} problems in "
            f"{len(stored.orderings)} orderings; to add to one, ask for at least as many of the "
            "other"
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
