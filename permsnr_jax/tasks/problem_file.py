"""From the records of a user's file to problems."""

import contextlib
import hashlib
import itertools
import json
import logging
import re
from dataclasses import replace
from typing import Any

from permsnr_jax.config.fields import TaskOptions
from permsnr_jax.config.limits import (
    MAX_LINES,
    MAX_PROBLEMS,
    MAX_PROMPT_CHARACTERS,
    MAX_STUDY_CHARACTERS,
)
from permsnr_jax.errors import UsageError
from permsnr_jax.tasks import composition, deduction
from permsnr_jax.tasks.cells import Cell, Fault, Skip, answer_of, items_of, text_of, unpacked
from permsnr_jax.tasks.columns import KEYS, Columns
from permsnr_jax.tasks.keys import KeyReader, Options
from permsnr_jax.tasks.problem import LETTERS, Answer, Problem, paragraphs, with_letters
from permsnr_jax.tasks.records import open_records
from permsnr_jax.tasks.scoring import comparable
from permsnr_jax.tasks.sentences import question_start, sentences

log = logging.getLogger(__name__)

Skipped = dict[str, list[str]]  # the places of the records that are left out, by the reason

_INVISIBLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\xa0\xad\u200b\u202f\ufeff]")
_MISSING = re.compile(r"(?i:n/a|nan|null|<na>)|NA|\\N")
_MISSING_NUMBER = re.compile(r"na|none|nil|missing|tbd|-+|\?", re.I)


def read_problems(
    file: str,
    task: TaskOptions | None = None,
    most: int = MAX_PROBLEMS + 1,
    skipped: Skipped | None = None,
) -> list[Problem]:
    reader, problems, characters = _Reader(task or TaskOptions()), list[Problem](), 0
    skipped = {} if skipped is None else skipped
    records = open_records(file, reader.columns.fits, reader.columns.numbered)
    with contextlib.suppress(UsageError):  # it is raised below, if the reading gets that far
        for _, record in itertools.islice(records(), MAX_PROBLEMS):
            reader.observe(record)
    doubts: dict[str, str] = {}  # with the first place that raises each
    for place, record in records():
        try:
            problems.append(problem := reader.problem(record))
        except RecursionError:
            raise UsageError(f"{file}, {place}: it is nested too deep; flatten it") from None
        except Fault as fault:
            raise UsageError(f"{file}, {place}: {reader.columns.worded(fault)}") from None
        except Skip as reason:
            skipped.setdefault(str(reason), []).append(place)
        else:
            characters += problem.characters + len(problem.other_columns)
            texts = problem.system, problem.before, *problem.lines, problem.after
            if _INVISIBLE.search("".join(texts)):
                doubts.setdefault("invisible characters reach the model as they are", place)
            if isinstance(problems[0].answer, str) != isinstance(problem.answer, str):
                doubts.setdefault("some answers are numbers and some are text", place)
        if characters > MAX_STUDY_CHARACTERS // 4 or sum(map(len, skipped.values())) > MAX_PROBLEMS:
            raise UsageError(f"{file} holds too much text, or too many rows to skip; split it")
        if len(problems) == most:
            break
    if not problems:
        fix = f"{skipped_lines(skipped)[0]}; check task.split" if skipped else "write some"
        raise UsageError(f"{file} holds no problems; {fix}")
    for doubt, place in doubts.items():
        log.warning("%s, %s: %s", file, place, doubt)
    for line in skipped_lines(skipped):
        log.warning("%s: %s", file, line)
    return problems


def skipped_lines(skipped: Skipped) -> list[str]:
    return [
        f"skipped {len(places)} record(s) {reason}, the first at {places[0]}"
        for reason, places in skipped.items()
    ]


class _Reader:
    """It sees every record before it reads one, so that task.problems changes no reading."""

    def __init__(self, task: TaskOptions) -> None:
        self._task, self.columns = task, Columns(task)
        self._keys, self._has_numbers = KeyReader(self.columns), False

    def observe(self, record: Any) -> None:
        with contextlib.suppress(Fault, Skip, RecursionError):
            fields = self.columns.read(record)[0]
            options = Options.of(fields)
            role, (key, *_), _ = self._given(fields, options)
            if not options.texts:
                self._has_numbers |= not isinstance(answer_of(key, role), str)
            elif role == "answer":
                self._keys.observe(options, key)

    def problem(self, record: Any) -> Problem:
        (fields, others), task = self.columns.read(record), self._task
        before, after = (text_of(fields.get(role, ""), role) for role in ("before", "after"))
        value = unpacked(fields.get("lines", []), "lines")
        if task.split == "sentences" and isinstance(value, str):
            value = sentences(text_of(value, "lines"))
        lines = list(filter(None, items_of(value, "lines")))
        if task.split == "sentences" and "after" not in fields and lines:
            start = question_start(lines)
            lines, after = lines[:start], " ".join(lines[start:])
        listed = Options.of(fields)
        role, keys, working = self._given(fields, listed)
        options, (answer, *accepted), choices = self._keyed(listed, role, keys)
        story = ""
        if task.reorder == "choices":
            listed.refuse_to_move()
            story = hashlib.sha256(json.dumps(sorted(lines)).encode()).hexdigest() if lines else ""
            before = paragraphs(before, task.separator.join(lines), after)
            lines, after = [*options], ""
        elif options:
            after = "\n".join(filter(None, [after, *with_letters(options)]))
        default_system = deduction.SYSTEM if isinstance(answer, str) else composition.SYSTEM
        system = text_of(fields.get("system", default_system), "system")
        problem = Problem(system, before, tuple(lines), after, answer, choices, options=options)
        if (length := problem.characters) > MAX_PROMPT_CHARACTERS:
            raise Fault(f"the prompt has {length} characters; the limit is {MAX_PROMPT_CHARACTERS}")
        if len(lines) < 2:
            raise Skip("with nothing to reorder")
        if len(lines) > MAX_LINES:
            raise Fault(f"<lines> has {len(lines)} entries; give from 2 to {MAX_LINES}")
        return replace(
            problem,
            lettered=task.reorder == "choices",
            accepted=tuple(accepted),
            story=story,
            working=working,
            other_columns=json.dumps(others, default=str) if others else "",
        )

    def _given(self, fields: dict[str, Any], options: Options) -> tuple[str, list[Any], str]:
        """The key's role, each value that is right, and the working that leads to it."""
        role = next(role for role in KEYS if role in fields)
        given, working = fields[role], ""
        if isinstance(given, str) and re.search(r"^\s*####", given, re.M):  # as in GSM8K
            working, _, given = given.rpartition("####")
            working = re.sub(r"<<[^<>]*>>", "", text_of(working, role))
            given = re.sub(r"(?<=\d),(?=\d{3}\b)", "", given)
        if isinstance(given, str) and role == "answer" and given.strip() not in options.texts:
            if re.match(r"""\s*\[\s*["']""", given):
                given = unpacked(given, role)
            elif isinstance(given, Cell) and re.fullmatch(r"\s*\[[-\d.,\s]+\]\s*", given):
                raise Fault(
                    "<answer> may be a list of numbers or one text; put each number in quotes, "
                    f"or set {self.columns.setting('answer_text', replaces='answer')}"
                )
        keys = given if type(given) is list else [given]
        if not keys:
            raise Skip("whose answer is missing")
        stated = text_of(keys[0], role)
        is_missing = _MISSING.fullmatch(stated) or (
            self._has_numbers and _MISSING_NUMBER.fullmatch(stated)
        )
        if is_missing and role != "answer_text" and stated not in options.texts:
            raise Skip("whose answer is missing")
        return role, keys, working

    def _keyed(
        self, options: Options, role: str, keys: list[Any]
    ) -> tuple[tuple[str, ...], list[Answer], tuple[Answer, ...]]:
        """The options' texts where they go by letter, then the right answers and the choices."""
        texts, moves = options.texts, self._task.reorder == "choices"
        if not texts:
            if role == "answer_index":
                raise Fault("<answer_index> counts the options, and <choices> has none; add them")
            return (), _of_one_kind([answer_of(key, role) for key in keys]), ()
        if len(set(texts)) < len(texts):
            raise Skip("with two equal options")
        found = [self._keys.index(options, role, key) for key in keys]
        if len({index for index, _ in found}) > 1:
            raise Skip("with several right options")
        index, is_by_text = found[0]
        # Marking could not tell apart options that differ only in case or in marks.
        look_alike = len(set(map(comparable, texts))) < len(texts)
        if moves or look_alike or not (is_by_text or options.are_letters):
            if len(texts) > len(LETTERS):
                raise Fault(f"<choices> has {len(texts)} options; letters allow {len(LETTERS)}")
            return tuple(texts), [LETTERS[index]], tuple(LETTERS[: len(texts)])
        choices = _of_one_kind([answer_of(each, "choices") for each in options.listed])
        if len(set(choices)) < len(choices):
            raise Skip("with two equal options")
        return (), [choices[index]], tuple(choices)


def _of_one_kind(answers: list[Answer]) -> list[Answer]:
    """Numbers among text, as in 1, 2 and "none", become text."""
    return list(map(str, answers)) if any(isinstance(a, str) for a in answers) else answers
