"""One value of a record, as text, a list or an answer."""

import ast
import contextlib
import json
import math
import re
import warnings
from typing import Any

from permsnr_jax.config.limits import MAX_ANSWER_CHARACTERS, MAX_PROMPT_CHARACTERS
from permsnr_jax.tasks.problem import Answer
from permsnr_jax.tasks.text_answers import comparable

_NESTED = re.compile(r"""\s*(?:\[\s*(?:["'\d{\[-].*)?\]|\{\s*["'][^"']*["']\s*:.*\})\s*""", re.S)
_PLAIN_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?", re.ASCII)
_DRESSED_NUMBER = re.compile(r"[-+($\u20ac\xa3'\s]*\d[\d,.'\s]*[-%$\u20ac\xa3)]?")


class Fault(Exception):
    """What is wrong with one record, and the fix. `<role>` stands for that role's column."""


class Keyless(Fault):
    """A record has no key. It is skipped if others have one."""


class Skip(Exception):
    """Why a record is left out."""


class Pairs(list[tuple[str, Any]]):
    """A record or a JSON object, with its repeated keys kept."""


class Cell(str):
    """Text from a table, where a list or a truth value can only be spelt out."""


class Label(str):
    """The name of a class that the file stores by its number."""

    number: int

    def __new__(cls, name: str, number: int) -> "Label":
        label = super().__new__(cls, name)
        label.number = number
        return label


def plain(value: Any) -> Any:
    """The value in types that JSON can hold. NaN and infinity become None."""
    if isinstance(value, Pairs):
        return {key: plain(member) for key, member in value}
    if isinstance(value, list):
        return list(map(plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def unpacked(value: Any, role: str) -> Any:
    """A list or an object that is spelt out, as JSON or as pandas saves one, becomes itself."""
    if not isinstance(value, str):
        return plain(value) if isinstance(value, list) else value
    if len(value) > MAX_PROMPT_CHARACTERS:
        raise Fault(f"<{role}> has {len(value)} characters; the limit is {MAX_PROMPT_CHARACTERS}")
    if not (_NESTED.fullmatch(value) or re.match(r'\s*\["[^"]*",', value)):
        return value
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value)
    # Python would join strings that have no comma between them, as NumPy prints an array.
    if not re.search(r"""['"]\s+['"]""", value):
        faults = ValueError, SyntaxError, TypeError, RecursionError, MemoryError
        with contextlib.suppress(*faults), warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(value.strip())
    raise Fault(f'<{role}> looks like a list, but is not one; write it as ["...", "..."]')


def text_of(value: Any, role: str) -> str:
    if not isinstance(value, str | int | float):
        raise Fault(
            f"<{role}> holds something that is neither text nor a number; name a part of it in "
            "task.columns, with a dot"
        )
    if isinstance(value, float) and not math.isfinite(value):  # how pandas saves an empty cell
        raise Fault(f"<{role}> is {value}; give a value, or leave the key out")
    text = re.sub(r"\r\n?", "\n", str(value)).strip()
    if re.search("[\ud800-\udfff]", text):
        raise Fault(f"<{role}> holds half of a Unicode character; retype it")
    return text


def items_of(value: Any, role: str) -> list[str]:
    """A list's items, even empty ones, or a text's lines. A document starts with its title."""
    if isinstance(value := unpacked(value, role), str):
        return [line.strip() for line in text_of(value, role).split("\n") if line.strip()]
    if not isinstance(value, list):
        raise Fault(f'<{role}> is not a list; write it as ["...", "..."]')

    def item(entry: Any) -> str:
        is_document = isinstance(entry, dict) and "text" in entry
        parts = [entry.get("title"), entry["text"]] if is_document else [entry]
        return ": ".join(filter(None, (text_of(p, role) for p in parts if p is not None)))

    return list(map(item, value))


def answer_of(value: Any, role: str) -> Answer:
    text = text_of(value, role)
    digits = text.replace("\u2212", "-")
    if isinstance(value, Cell) and text in ("TRUE", "FALSE"):  # as a spreadsheet saves True
        return text.title()
    if _PLAIN_NUMBER.fullmatch(digits):
        if re.fullmatch(r"[-+]?\d{1,200}", digits):
            return int(digits)
        number = float(digits)
        if abs(number) >= 2**53:
            raise Fault(f"<{role}> is too large to compare exactly; write it in plain digits")
        return int(number) if number.is_integer() else number
    if not comparable(text) or len(text) > MAX_ANSWER_CHARACTERS or "\n" in text:
        raise Fault(
            f"<{role}> must be a number or one line of 1 to {MAX_ANSWER_CHARACTERS} characters"
        )
    if re.fullmatch(r"#(?:N/A|[A-Z]+(?:/0)?[!?])", text):
        raise Fault(f"<{role}> is {text}, an error of a spreadsheet; mend that cell")
    if _DRESSED_NUMBER.fullmatch(digits):
        raise Fault(
            f"<{role}> is {text!r}, which could be read in several ways; "
            "write a plain number such as 1234.5"
        )
    return text
