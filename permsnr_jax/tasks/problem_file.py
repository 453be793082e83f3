"""From the records of a user's file to problems."""

import ast
import contextlib
import functools
import hashlib
import json
import logging
import math
import re
import warnings
from dataclasses import replace
from typing import Any

from permsnr_jax.config.fields import ROLES, TaskOptions
from permsnr_jax.config.limits import (
    MAX_ANSWER_CHARACTERS,
    MAX_LINES,
    MAX_PROBLEMS,
    MAX_PROMPT_CHARACTERS,
    MAX_STUDY_CHARACTERS,
)
from permsnr_jax.errors import UsageError, one_line
from permsnr_jax.tasks import composition, deduction
from permsnr_jax.tasks.problem import LETTERS, Answer, Problem, paragraphs, with_letters
from permsnr_jax.tasks.records import Pairs, read_records
from permsnr_jax.tasks.scoring import UNDECIDED, comparable

log = logging.getLogger(__name__)

_MEANT_FOR_US = ("messages", "prompt", "instruction", "system_prompt", "options", *ROLES)
_OUR_EXPORTS = ("intermediates", "needed", "question", "separator", "working", "other_columns")
_QUESTIONS = ("question", "query")
_LETTERED = re.compile(r"\(?([A-Za-z])[).:]\s+(.*)", re.S)
_LONGEST_PASSAGE = 20_000  # the splitter's time grows faster than the text
_INVISIBLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\xa0\xad\u200b\u202f\ufeff]")
_PLAIN_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?", re.ASCII)
_DRESSED_NUMBER = re.compile(r"[-+($\u20ac\xa3'\s]*\d[\d,.'\s]*[-%$\u20ac\xa3)]?")


class _Fault(Exception):
    """What is wrong with one problem, and the fix."""


def read_problems(
    file: str, task: TaskOptions | None = None, most: int = MAX_PROBLEMS + 1
) -> list[Problem]:
    task, problems, skipped, characters = task or TaskOptions(), [], [], 0
    doubts: dict[str, str] = {}  # with the first place that raises each
    for place, record in read_records(file):
        try:
            fields, others = _fields(record, task)
            problem = _problem(fields, task)
        except RecursionError:
            raise UsageError(f"{file}, {place}: it is nested too deep; flatten it") from None
        except _Fault as fault:
            raise UsageError(f"{file}, {place}: {fault}") from None
        if problem is None:
            skipped.append(place)
        else:
            kept = json.dumps(others, default=str) if others else ""
            problems.append(replace(problem, other_columns=kept) if kept else problem)
            characters += problem.characters + len(kept)
            if _INVISIBLE.search(
                "".join((problem.system, problem.before, *problem.lines, problem.after))
            ):
                doubts.setdefault("invisible characters reach the model as they are", place)
            if isinstance(problems[0].answer, str) != isinstance(problem.answer, str):
                doubts.setdefault("some answers are numbers and some are text", place)
            for key in (key for key in others if key.strip().lower() in _MEANT_FOR_US):
                doubts.setdefault(f'"{key}" is not used; task.columns says which keys are', place)
        if characters > MAX_STUDY_CHARACTERS // 4 or len(skipped) > MAX_PROBLEMS:
            raise UsageError(f"{file} holds too much text, or too many rows to skip; split it")
        if len(problems) == most:
            break
    for doubt, place in doubts.items():
        log.warning("%s, %s: %s", file, place, doubt)
    if not problems:
        fix = "none has two items; check task.split" if skipped else "write one in each record"
        raise UsageError(f"{file} holds no problems; {fix}")
    if skipped:
        counted = f"skipped {len(skipped)} record(s) with nothing to reorder"
        log.warning("%s: %s, the first at %s", file, counted, skipped[0])
    return problems


def _fields(record: Any, task: TaskOptions) -> tuple[dict[str, Any], dict[str, Any]]:
    """By role, and the other columns with `id` first."""
    if not isinstance(record, Pairs):
        raise _Fault('not a JSON object; write {"lines": [...], "after": "...", "answer": ...}')
    columns = {role: role for role in ROLES} | {r: c.strip().lower() for r, c in task.columns}
    taken = {column for role, column in columns.items() if role != column}
    roles = {c: r for r, c in columns.items() if r != c or c not in taken}
    fields: dict[str, Any] = {}
    others: dict[str, Any] = {}
    for spelling, value in record:
        if (role := roles.get(key := spelling.strip().lower())) is None:
            others["id" if key == "id" else spelling] = _plain(value)
        elif value is not None and fields.setdefault(role, value) not in [value]:
            raise _Fault(f'"{key}" is given twice, with different values; keep one')
    if "|" in (fixed := dict(task.columns).get("choices", "")):
        fields.setdefault("choices", fixed.split("|"))
    needed = ["choices" if task.reorder == "choices" else "lines", "answer"]
    for role in [*needed, *dict(task.columns)]:
        if role not in fields:
            keys = one_line(", ".join(repr(key) for key, _ in record[:12]) or "none", 150)
            raise _Fault(
                f'"{columns[role]}" is missing, and the keys are {keys}; add it, or name its '
                f"column with task.columns={role}=NAME"
            )
    questions = [key for key in others if key.strip().lower() in _QUESTIONS]
    if questions and "after" not in fields and task.split == task.reorder == "lines":
        raise _Fault(
            f'"after" is missing, so the model would never see "{questions[0]}"; name that column '
            f"with task.columns=after={questions[0].strip()}"
        )
    ours = _OUR_EXPORTS if "needed" in others else ()
    return fields, {k: others[k] for k in sorted(others, key=lambda k: k != "id") if k not in ours}


def _plain(value: Any) -> Any:
    """As JSON can hold it."""
    if isinstance(value, Pairs):
        return {key: _plain(each) for key, each in value}
    if isinstance(value, list):
        return list(map(_plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _problem(fields: dict[str, Any], task: TaskOptions) -> Problem | None:
    """None where there is nothing to reorder."""
    before, after = (_text(fields.get(role, ""), role) for role in ("before", "after"))
    lines = _items(fields.get("lines", []), "lines", task.split)
    if task.split == "sentences" and "after" not in fields and lines:
        after = lines.pop()  # it asks the question
    listed, given, working = _items(fields.get("choices") or [], "choices"), fields["answer"], ""
    if isinstance(given, str) and re.search(r"^\s*####", given, re.M):  # as in GSM8K
        working, _, given = given.rpartition("####")
        working = re.sub(r"<<[^<>]*>>", "", _text(working, "answer"))
        given = re.sub(r"(?<=\d),(?=\d{3}\b)", "", given)
    given = str(given) if isinstance(given, bool) and listed else given
    options, answer, choices = _choices(listed, given, task)
    story = ""
    if task.reorder == "choices":
        story = hashlib.sha256(json.dumps(sorted(lines)).encode()).hexdigest() if lines else ""
        before, lines, after = paragraphs(before, task.separator.join(lines), after), [*options], ""
    elif options:
        after = "\n".join(filter(None, [after, *with_letters(options)]))
    if len(lines) < 2:
        return None
    if len(lines) > MAX_LINES:
        raise _Fault(f'"lines" has {len(lines)} entries; give from 2 to {MAX_LINES}')
    default_system = deduction.SYSTEM if isinstance(answer, str) else composition.SYSTEM
    system = _text(fields.get("system", default_system), "system")
    problem = Problem(
        *(system, before, tuple(lines), after, answer, choices),
        options=options,
        lettered=task.reorder == "choices",
        story=story,
        working=working,
    )
    if (length := problem.characters) > MAX_PROMPT_CHARACTERS:
        raise _Fault(f"the prompt has {length} characters; the limit is {MAX_PROMPT_CHARACTERS}")
    return problem


def _choices(
    listed: list[str], given: Any, task: TaskOptions
) -> tuple[tuple[str, ...], Answer, tuple[Answer, ...]]:
    """The options' texts where they go by letter, then the answer and the choices."""
    if not listed and task.reorder == "lines":
        return (), _answer(given, "answer"), ()
    stated, keys = comparable(_text(given, "answer")), list(map(comparable, listed))
    letters = [letter.lower() for letter in LETTERS[: len(listed)]]
    is_letter = stated in letters and stated not in keys
    if is_letter or task.reorder == "choices":
        parts = [found for each in listed if (found := _LETTERED.fullmatch(each))]
        texts = [p[2] for p in parts] if [p[1].lower() for p in parts] == letters else listed
        own = list(map(comparable, texts))
        among = next((each for each in (keys, letters, own) if stated in each), None)
        if among is None or len(set(own)) < len(own) or len(listed) > len(LETTERS):
            raise _Fault('"choices" must hold the answer, no value twice, and at most 26')
        return tuple(texts), LETTERS[among.index(str(stated))], tuple(LETTERS[: len(texts)])
    if stated in UNDECIDED and stated not in keys:
        given = next((each for each in listed if comparable(each) in UNDECIDED), given)
    answer, choices = _answer(given, "answer"), tuple(_answer(c, "choices") for c in listed)
    if any(isinstance(choice, str) for choice in choices):  # such as 1, 2 and "none"
        answer, choices = str(answer), tuple(map(str, choices))
    keys = [comparable(choice) for choice in choices]
    if choices and (comparable(answer) not in keys or len(set(keys)) < len(keys)):
        raise _Fault('"choices" must hold the answer, and no value twice')
    # The answer takes its choice's spelling: a spreadsheet turns True into TRUE.
    return (), choices[keys.index(comparable(answer))] if keys else answer, choices


def _items(value: Any, key: str, split: str = "lines") -> list[str]:
    """Of a list, of a list as a table's cell holds one, or of a text. Empty ones are dropped."""
    if isinstance(value, str) and len(value) > MAX_PROMPT_CHARACTERS:
        raise _Fault(f'"{key}" has {len(value)} characters; the limit is {MAX_PROMPT_CHARACTERS}')
    if isinstance(value, str) and re.fullmatch(r"""\s*\[\s*(["'\d-].*)?\]\s*""", value, re.S):
        value = _parsed_list(value, key)
    if isinstance(value, str):
        text = _text(value, key)
        value = _sentences(text, key) if split == "sentences" else text.split("\n")
    if not isinstance(value, list) or isinstance(value, Pairs):
        raise _Fault(f'"{key}" is not a list; write it as ["...", "..."]')
    return list(filter(None, (_text(str(v) if isinstance(v, bool) else v, key) for v in value)))


def _parsed_list(text: str, key: str) -> Any:
    """As JSON, or as pandas saves a list."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    # Python would join strings that have no comma between them, as NumPy prints an array.
    if not re.search(r"""['"]\s+['"]""", text):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(text.strip())
    raise _Fault(f'"{key}" looks like a list, but is not one; write it as ["...", "..."]')


def _sentences(text: str, key: str) -> list[str]:
    if len(text) > _LONGEST_PASSAGE:
        raise _Fault(
            f'"{key}" is over {_LONGEST_PASSAGE} characters, too long to split; give a list'
        )
    found = _splitter().segment(text)
    if "".join("".join(found).split()) != "".join(text.split()):  # it uses some symbols as marks
        raise _Fault(f'"{key}" cannot be split into sentences without loss; give a list')
    return found


@functools.cache
def _splitter() -> Any:
    with warnings.catch_warnings(action="ignore"):  # its patterns have escapes that Python dislikes
        import pysbd

    return pysbd.Segmenter(language="en", clean=False)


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
    if re.fullmatch(r"#(?:N/A|[A-Z]+(?:/0)?[!?])", text):
        raise _Fault(f'"{key}" is {text}, an error of a spreadsheet; mend that cell')
    if _DRESSED_NUMBER.fullmatch(digits):
        raise _Fault(
            f'"{key}" is {text!r}, which could be read in several ways; '
            "write a plain number such as 1234.5"
        )
    return text
