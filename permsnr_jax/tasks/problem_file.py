"""From a user's files to problems."""

import contextlib
import itertools
import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import PurePath

from permsnr_jax.config.fields import PromptOptions, Roles, TaskOptions
from permsnr_jax.config.limits import MAX_RECORDS, MAX_STUDY_CHARACTERS
from permsnr_jax.errors import UsageError, one_line
from permsnr_jax.tasks.answers_file import joined
from permsnr_jax.tasks.cells import Fault, Keyless, Pairs, Skip
from permsnr_jax.tasks.problem import Problem
from permsnr_jax.tasks.reader import NO_KEY, Labels, Reader
from permsnr_jax.tasks.records import Records, open_records
from permsnr_jax.tasks.sources import UnreadableError, matching, unzipped_name
from permsnr_jax.tasks.templates import TemplateError
from permsnr_jax.tasks.wording import Wording

log = logging.getLogger(__name__)

Skipped = dict[str, list[str]]  # the places of the records that are left out, by the reason

_INVISIBLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\xa0\xad\u200b\u202f\ufeff]")


def read_problems(
    file: str,
    task: TaskOptions | None = None,
    skipped: Skipped | None = None,
    prompt: PromptOptions | None = None,
) -> list[Problem]:
    """All of a file's problems, in its order, and without worked examples."""
    task = task or TaskOptions()
    skipped = {} if skipped is None else skipped
    problems = list[Problem]()
    characters = 0
    doubts: dict[str, str] = {}  # with the first place that raises each
    for place, problem in _each(file, task, Wording(task, prompt or PromptOptions())):
        if isinstance(problem, Skip):
            skipped.setdefault(str(problem), []).append(place.removeprefix(f"{file}, "))
            continue
        problems.append(problem)
        characters += problem.characters + len(problem.other_columns)
        texts = problem.system, problem.before, *problem.lines, problem.after
        if _INVISIBLE.search("".join(texts)):
            doubts.setdefault("invisible characters reach the model as they are", place)
        kinds = {
            isinstance(answer, str) for p in (problems[0], problem) for answer in p.right_answers
        }
        if len(kinds) > 1:
            doubts.setdefault("some answers are numbers and some are text", place)
        if characters > MAX_STUDY_CHARACTERS // 4:
            raise UsageError(f"{file} holds too much text; split it")
    problems = _with_keys_or_without(problems, skipped)
    if not problems:
        fix = "write some"
        if skipped:
            fix = f"{skipped_lines(skipped)[0]}; check task.columns and task.split"
        raise UsageError(f"{file} holds no problems; {fix}")
    for doubt, place in doubts.items():
        log.warning("%s: %s", place, doubt)
    for line in skipped_lines(skipped):
        log.warning("%s: %s", file, line)
    return problems


def _with_keys_or_without(problems: list[Problem], skipped: Skipped) -> list[Problem]:
    """Drops problems without a key if others have one, so all measures count the same problems."""
    keyless = [problem.place for problem in problems if problem.answer is None]
    if 0 < len(keyless) < len(problems):
        skipped.setdefault(NO_KEY, []).extend(keyless)
        return [problem for problem in problems if problem.answer is not None]
    return problems


def skipped_lines(skipped: Skipped) -> list[str]:
    return [
        f"skipped {len(places)} record(s) {reason}, the first at {places[0]}"
        for reason, places in skipped.items()
    ]


def _each(
    pattern: str, task: TaskOptions, wording: Wording
) -> Iterator[tuple[str, Problem | Skip]]:
    labels: Labels = {}
    opened = []
    counter = itertools.count(1)
    for file in matching(pattern):
        reader = Reader(task, _fitting(file, task, wording), wording, labels)
        opened.append((file, reader, records := _open(file, task, reader, wording)))
        for place, record in records():
            if next(counter) > MAX_RECORDS:
                raise UsageError(f"{pattern} holds over {MAX_RECORDS:,} records; split it")
            with _placed(f"{file}, {place}", reader):
                reader.observe(record)
    for file, reader, records in opened:
        for place, record in records():
            try:
                with _placed(where := f"{file}, {place}", reader):
                    read = reader.problem(record)
                problem: Problem | Skip = replace(read, place=f"{PurePath(file).name}, {place}")
            except Skip as reason:
                problem = reason
            yield where, problem


@contextlib.contextmanager
def _placed(where: str, reader: Reader) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise UsageError(f"{where}: it is nested too deep; flatten it") from None
    except Fault as fault:
        raise UsageError(f"{where}: {reader.columns.worded(fault)}") from None
    except TemplateError as error:
        raise UsageError(f"{where}: {error}") from None


def _open(file: str, task: TaskOptions, reader: Reader, wording: Wording) -> Callable[[], Records]:
    records = open_records(file, reader.columns.fits, reader.columns.numbered)
    if task.answers_file:
        records = joined(records, task.answers_file)
    if not (reader.columns.numbered and "subject" in wording.names):
        return records
    # A table with no header has no such column, and MMLU's are named after their subjects.
    subject = re.sub(r"_(test|dev|val)$", "", unzipped_name(file).stem)
    return lambda: ((at, Pairs([*row, ("subject", subject)])) for at, row in records())


def _fitting(file: str, task: TaskOptions, wording: Wording) -> Roles:
    """Of several sets of columns, the only one that can read the first record with a key."""
    if len(sets := task.column_sets) == 1:
        return sets[0]
    fitting = []
    causes = []
    for roles in sets:
        reader = Reader(task, roles, wording, {})
        try:
            _try_first_key(reader, _open(file, task, reader, wording)())
            fitting.append(roles)
        except UnreadableError:
            raise
        except (Fault, UsageError) as error:
            cause = reader.columns.worded(error) if isinstance(error, Fault) else str(error)
            causes.append(one_line(cause.partition(";")[0], 120))
    if len(causes) == len(sets) and len(set(causes)) == 1:  # no choice of columns would help
        return sets[0]
    if len(fitting) != 1:
        found = f"{len(fitting)} of them fit" if fitting else "; ".join(dict.fromkeys(causes))
        first = ",".join(map("=".join, (fitting or sets)[0]))
        raise UsageError(
            f"{file} must fit exactly one of the config's {len(sets)} sets of columns ({found}); "
            f"name its columns, as in task.columns={first}"
        )
    return fitting[0]


def _try_first_key(reader: Reader, records: Records) -> None:
    fault = Fault("it has no record")
    for _, record in itertools.islice(records, MAX_RECORDS):
        try:
            with contextlib.suppress(Skip):
                reader.try_key(record)
            return
        except Keyless as keyless:
            fault = keyless
    raise fault
