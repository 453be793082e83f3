"""The calls in a response. They are found from the names that were offered."""

import ast
import contextlib
import json
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from permsnr_jax.tasks.thinking import without_thinking

_MOST_STARTS = 200  # names and objects that are looked at, which keeps the time linear
_REACH = 200  # characters before a name
_NAME_KEYS = ("name", "function", "tool", "action", "tool_name", "function_name", "recipient_name")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "params", "input", "action_input")
_UNREADABLE = ValueError, SyntaxError, TypeError, RecursionError, MemoryError

_BRACKETS = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'|[(\[{]|[)\]}]""", re.S)
# What stands before a name that is no part of a sentence.
_APART = re.compile(
    r"""(?:^|\n|[\[\]>=]|\)[,;]|print\(|(?i:call|action|function|tool)\W?:)[ \t"'`]*\Z"""
)
_IN_A_TAG = re.compile(
    r"""(?:<\w+(?:=| name=")|(?:<|\[)[^<>\[\]/]*call[^<>\[\]]*[>\]]\s*|\bto=)\Z""", re.I
)
_IN_BROKEN_JSON = re.compile(r"""["']name["']\s*:\s*["']\Z""")
_OPENS_ARGUMENTS = re.compile(r"""\(\s*(?:\w+\s*=|[)"'\d\[{-])""")
_GOES_ON_IN_WORDS = re.compile(r"[`:, -]* [^\W\d]\w*(?![\w.]*\()")
_BEFORE_OBJECT = re.compile(
    r"""(?:\s|"?>|:\d+|<[^<>]*>|\[\w+\]|```|json|\W?(?i:action input|arg\w*)\W?:)*+(?=\{)"""
)
# A name that was not offered counts only in a list of calls, or in a tag.
_OTHER_NAME = r"(?:(?<=\[)|(?<=\)[,;] ))[A-Za-z_][\w.]*(?=\(\w+ ?=)|(?<=<function=)[\w.-]+(?=>)"
_TAGGED = re.compile(
    r"""<(?:parameter(?:=| name=")|arg_key>)([^<>"]+)"""
    r"""(?:"[^<>]*>|>|</arg_key>\s*<arg_value>)(.*?)</""",
    re.S,
)
_END_OF_TAGS = re.compile(r"</(?:function|invoke|tool_call)>")


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any] | None  # None where they cannot be read


def safe_name(name: str) -> str:
    """OpenAI's API takes no dot in a name, and BFCL's names have them."""
    return re.sub(r"[^\w-]", "_", name, flags=re.ASCII)


def offered_name(name: str, offered: Sequence[object]) -> str | None:
    spellings = {safe_name(str(tool)): str(tool) for tool in offered}
    names = (name, name.removeprefix("functions."))
    return next(filter(None, (spellings.get(safe_name(form)) for form in names)), None)


def call_of(name: str, arguments: Any, offered: Sequence[object]) -> Call:
    """`arguments` is an object, or that as JSON."""
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    arguments = _value(text) if text.strip() else {}
    return Call(
        offered_name(name, offered) or name, arguments if isinstance(arguments, dict) else None
    )


def calls_in(response: str, offered: Sequence[object]) -> list[Call]:
    """A call's arguments are passed over, so a name among them is no further call."""
    text = without_thinking(response)
    spellings = {form for name in map(str, offered) for form in (name, safe_name(name))}
    names = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
    offered_form = rf"(?<![\w.-])(?:functions\.|default_api\.)?({names})(?![\w-]|\.\w|\Z)"
    starts = re.compile(rf"""\{{\s*["']|{offered_form}|({_OTHER_NAME})""")
    calls: list[Call] = []
    at = 0
    for _ in range(_MOST_STARTS):
        if not (start := starts.search(text, at)):
            break
        at = start.end()
        if not (name := start[1] or start[2]):
            end = _closing(text, start.start())
            if end and (value := _value(text[start.start() : end])) is not None:
                calls += _in_value(value, offered)
                at = end
        elif found := _after_name(text, start):
            arguments, at = found
            calls.append(call_of(name, arguments, offered))
    return calls


def _in_value(value: Any, offered: Sequence[object]) -> Iterator[Call]:
    if isinstance(value, dict):
        name = next((value[k] for k in _NAME_KEYS if isinstance(value.get(k), str)), None)
        given = next((value[key] for key in _ARGUMENT_KEYS if key in value), None)
        if name and "description" in value and "arguments" not in value:  # a tool's definition
            return
        has_arguments = isinstance(given, dict) or "arguments" in value
        is_bare = not value.keys() - {*_NAME_KEYS, *_ARGUMENT_KEYS, "type", "id"}
        if name and (has_arguments or (is_bare and offered_name(name, offered))):
            yield call_of(name, given or {}, offered)
            return
        for key, member in value.items():
            if len(value) == 1 and offered_name(str(key), offered) and str(member)[:1] == "{":
                yield call_of(key, member, offered)
                return
        value = list(value.values())
    for member in value if isinstance(value, list) else ():
        yield from _in_value(member, offered)


def _after_name(text: str, name: re.Match[str]) -> tuple[Any, int] | None:
    """The arguments and where they end, or None where the name is only mentioned."""
    before = text[max(name.start() - _REACH, 0) : name.start()]
    at = name.end()
    if _IN_BROKEN_JSON.search(before):
        return None if re.match(r"""\W*description""", text[at : at + _REACH]) else (None, at)
    if _APART.search(before) and _OPENS_ARGUMENTS.match(text, at):
        if not (end := _closing(text, at)):
            return None, at
        return None if _GOES_ON_IN_WORDS.match(text, end) else (_keywords(text[at:end]), end)
    if _APART.search(before) and (gap := _BEFORE_OBJECT.match(text, at)):
        end = _closing(text, gap.end())
        return (text[gap.end() : end], end) if end else (None, at)
    if not _IN_A_TAG.search(before) or _GOES_ON_IN_WORDS.match(text, at):
        return None
    if not (last_tag := _END_OF_TAGS.search(text, at)):
        return None, at
    pairs = _TAGGED.findall(text, at, last_tag.start())
    values = {key: (value.strip(), _value(value)) for key, value in pairs}
    return {
        key: text if value is None else value for key, (text, value) in values.items()
    }, last_tag.end()


def _closing(text: str, start: int) -> int | None:
    """The end of the brackets that open at `start`."""
    depth = 0
    for token in _BRACKETS.finditer(text, start):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if not depth:
            return token.end()
    return None


def _value(text: str) -> Any:
    """Of JSON, or of a Python literal that JSON can hold. Otherwise None."""
    with contextlib.suppress(*_UNREADABLE):
        return _plain(json.loads(text, strict=False))
    with contextlib.suppress(*_UNREADABLE), warnings.catch_warnings(action="ignore"):
        return _plain(ast.literal_eval(text.strip()))
    return None


def _keywords(brackets: str) -> dict[str, Any] | None:
    """Of a Python call. A value without its name cannot be compared."""
    with contextlib.suppress(*_UNREADABLE), warnings.catch_warnings(action="ignore"):
        call = ast.parse(f"f{brackets}", mode="eval").body
        if isinstance(call, ast.Call) and not call.args:
            return _plain({str(word.arg): ast.literal_eval(word.value) for word in call.keywords})
    return None


def _plain(value: Any) -> Any:
    """With lists for tuples, and 5 for 5.0, so that equal values are spelt alike."""
    return json.loads(json.dumps(value, allow_nan=False), parse_float=_number)


def _number(text: str) -> int | float:
    return int(number) if (number := float(text)).is_integer() else number
