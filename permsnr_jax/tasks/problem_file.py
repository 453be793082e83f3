"""Reading a user's problems: JSON Lines or a JSON array, as people really save them."""

import itertools
import json
import logging
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from permsnr_jax.config.limits import (
    MAX_ANSWER_CHARACTERS,
    MAX_FILE_BYTES,
    MAX_LINES,
    MAX_PROBLEMS,
    MAX_PROMPT_CHARACTERS,
    MAX_RECORD_CHARACTERS,
)
from permsnr_jax.errors import UsageError
from permsnr_jax.tasks import composition, deduction
from permsnr_jax.tasks.problem import Answer, Problem
from permsnr_jax.tasks.scoring import comparable

log = logging.getLogger(__name__)

_KEYS = ("before", "lines", "after", "answer", "system", "choices")
_SEPARATORS = re.compile(r"[\s,\ufeff\x1a]*")
_INVISIBLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\xa0\xad\u200b\u202f\ufeff]")
_PLAIN_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?", re.ASCII)
_DRESSED_NUMBER = re.compile(r"[-+($\u20ac\xa3'\s]*\d[\d,.'\s]*[-%$\u20ac\xa3)]?")


class _Fault(Exception):
    """What is wrong with one problem, and the fix."""


def read_problems(file: str) -> list[Problem]:
    """Stops at the first problem past the limit."""
    problems = []
    doubts: dict[str, int] = {}  # with the first line that raises each
    for line, record in itertools.islice(_records(file, _read_text(file)), MAX_PROBLEMS + 1):
        try:
            problems.append(_problem(record))
        except _Fault as fault:
            raise UsageError(f"{file}, line {line}: {fault}") from None
        first, latest = problems[0], problems[-1]
        if _INVISIBLE.search("".join((latest.system, latest.before, *latest.lines, latest.after))):
            doubts.setdefault("invisible characters reach the model as they are", line)
        if isinstance(first.answer, str) != isinstance(latest.answer, str):
            doubts.setdefault("some answers are numbers and some are text", line)
    for doubt, line in doubts.items():
        log.warning("%s, line %d: %s", file, line, doubt)
    if not problems:
        raise UsageError(f"{file} holds no problems; write one JSON object a line")
    return problems


def _read_text(file: str) -> str:
    try:
        path = Path(file).expanduser()
        with path.open("rb") as stream:
            too_large = path.stat().st_size > MAX_FILE_BYTES
            data = b"" if too_large else stream.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(
            f"task.file {file}: {error.strerror}; give a readable local file"
        ) from error
    if too_large or len(data) > MAX_FILE_BYTES:
        raise UsageError(f"{file} is over the limit of {MAX_FILE_BYTES >> 20} MiB; split it")
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "ignore").count("\n") + 1
        raise UsageError(
            f"{file}, line {line}: the text is neither UTF-8 nor UTF-16, so its characters "
            "could be misread; save it as UTF-8"
        ) from error


class _Pairs(list[tuple[str, Any]]):
    """A JSON object with its repeated keys kept."""


def _records(file: str, text: str) -> Iterator[tuple[int, Any]]:
    """Each value with the line that it starts on, whether or not an array surrounds them."""
    decoder = json.JSONDecoder(object_pairs_hook=_Pairs)
    at, line, counted, in_array, brackets = 0, 1, 0, False, 0
    start, window = 0, text[: 2 * MAX_RECORD_CHARACTERS]  # parsed JSON is many times its text
    while (at := _SEPARATORS.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, at), at
        if text[at] == "]["[not in_array]:
            if brackets > 2 * MAX_PROBLEMS:
                raise UsageError(f"{file} holds over {MAX_PROBLEMS:,} arrays; write one, or none")
            at, in_array, brackets = at + 1, not in_array, brackets + 1
            continue
        if at - start > MAX_RECORD_CHARACTERS:
            start, window = at, text[at : at + 2 * MAX_RECORD_CHARACTERS]
        try:
            record, end = decoder.raw_decode(window, at - start)
        except (ValueError, RecursionError) as error:
            cause = "a number too long, or nesting too deep"
            if isinstance(error, json.JSONDecodeError):
                placed = json.JSONDecodeError(error.msg, text, start + error.pos)
                cause = f"{error.msg}: line {placed.lineno}, column {placed.colno}"
                ran_out = error.msg.startswith("Unterminated") or error.pos > len(window) - 16
                if ran_out and start + len(window) < len(text):
                    cause = f"no end within the limit of {MAX_RECORD_CHARACTERS:,} characters"
            raise UsageError(
                f"{file}, line {line}: not valid JSON ({cause}); "
                "write one JSON object a line, with straight double quotes"
            ) from None
        at = start + end
        yield line, record
    if in_array:
        raise UsageError(f"{file}, line {line}: the array is never closed; is the file cut short?")


def _problem(record: Any) -> Problem:
    if not isinstance(record, _Pairs):
        raise _Fault('not a JSON object; write {"lines": [...], "after": "...", "answer": ...}')
    fields: dict[str, Any] = {}
    for spelling, value in record:
        key = spelling.strip().lower()
        if key in _KEYS and value is not None and fields.setdefault(key, value) not in [value]:
            raise _Fault(f'"{key}" is given twice, with different values; keep one')
    for key in ("lines", "after", "answer"):
        if key not in fields:
            raise _Fault(f'"{key}" is missing; every problem needs "lines", "after" and "answer"')

    lines = tuple(_text(line, "lines") for line in _list(fields["lines"], "lines"))
    if not 2 <= len(lines) <= MAX_LINES:
        raise _Fault(f'"lines" has {len(lines)} entries; give from 2 to {MAX_LINES}')
    if any(not line or "\n" in line for line in lines):
        raise _Fault('an entry of "lines" is empty or spans lines; give one line of text each')
    answer = _answer(fields["answer"], "answer")
    choices = tuple(_answer(c, "choices") for c in _list(fields.get("choices") or [], "choices"))
    if any(isinstance(choice, str) for choice in choices):  # such as 1, 2 and "none"
        answer, choices = str(answer), tuple(map(str, choices))
    keys = [comparable(choice) for choice in choices]
    if choices and (comparable(answer) not in keys or len(set(keys)) < len(keys)):
        raise _Fault('"choices" must hold the answer, and no value twice')
    default_system = deduction.SYSTEM if isinstance(answer, str) else composition.SYSTEM
    problem = Problem(
        system=_text(fields.get("system", default_system), "system"),
        before=_text(fields.get("before", ""), "before"),
        lines=lines,
        after=_text(fields["after"], "after"),
        answer=answer,
        choices=choices,
    )
    if (length := problem.characters) > MAX_PROMPT_CHARACTERS:
        raise _Fault(f"the prompt has {length} characters; the limit is {MAX_PROMPT_CHARACTERS}")
    return problem


def _list(value: Any, key: str) -> list[Any]:
    if not isinstance(value, list) or isinstance(value, _Pairs):
        raise _Fault(f'"{key}" is not a list; write it as ["...", "..."]')
    return value


def _text(value: Any, key: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise _Fault(f'"{key}" holds something that is neither text nor a number; put it in quotes')
    if isinstance(value, float) and not math.isfinite(value):  # how pandas saves an empty cell
        raise _Fault(f'"{key}" is {value}; give a value, or leave the key out')
    text = re.sub(r"\r\n?", "\n", str(value)).strip()
    if re.search("[\ud800-\udfff]", text):
        raise _Fault(f'"{key}" holds half of a Unicode character; retype it')
    return text


def _answer(value: Any, key: str) -> Answer:
    text = _text(value, key)
    digits = text.replace("\u2212", "-")
    if _PLAIN_NUMBER.fullmatch(digits):
        if re.fullmatch(r"[-+]?\d{1,200}", digits):
            return int(digits)
        number = float(digits)
        if abs(number) >= 2**53:
            raise _Fault(f'"{key}" is too large to compare exactly; write it in plain digits')
        return int(number) if number.is_integer() else number
    if not comparable(text) or len(text) > MAX_ANSWER_CHARACTERS or "\n" in text:
        raise _Fault(
            f'"{key}" must be a number or one line of 1 to {MAX_ANSWER_CHARACTERS} characters'
        )
    if _DRESSED_NUMBER.fullmatch(digits):
        raise _Fault(
            f'"{key}" is {text!r}, which could be read in several ways; '
            "write a plain number such as 1234.5"
        )
    return text
