"""Finding the final answer in a response. The paper gives no rule: docs/method.md has ours."""

import itertools
import re
from collections import deque
from collections.abc import Callable, Iterator

from permsnr_jax.tasks.thinking import without_thinking
from permsnr_jax.tasks.values import (
    NUMBER,
    Number,
    first_value,
    is_no_single_number,
    states_value,
    value_of,
)

# These bounds keep the time linear in a response's length.
_MOST_MARKERS = 50
_MOST_QUESTIONS = 8
_REACH = 800

_MARKER = re.compile(
    r"(?P<heading>^[ \t#>]*(?:final )?answer[ \t]*(?::|$))"
    r"|(?P<label>(?-i:\bAnswer)[ \t]*:|\bfinal answer[ \t]*:|[\"'](?:final_)?answer[\"'][ \t]*:)"
    r"|(?P<hashes>(?<!#)####(?=[ \t]*[-+]?\.?\d)(?![ \t]*\d+[.):][ \t]+\w))"
    r"|(?P<aside>\b(?:same|this|that|an|first|previous|wrong|initial|intermediate) )?"
    r"\banswer[ \t]*(?:[:=]|\b(?:is|would be|should be|will be)\b(?: therefore| thus)?[ \t]*:?)",
    re.IGNORECASE | re.MULTILINE,
)
BOX = re.compile(r"\\boxed\s*\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}")
_NEXT_QUESTION = re.compile(r"^[ \t#>]*(?:Question|Q|Problem|User|Human)(?: ?\d+)?[ \t]*:", re.M)
_STRICT = re.compile(r"Answer: (-?[0-9]+(?:\.[0-9]+)?)")
_APPLICATION = re.compile(r"\b[A-Za-z]\d*\([^()]*\)")
_CONDITION = re.compile(r"\b(?:given|when|if|for|with|at)\s+(?:that\s+)?x\s*=\s*-?\d+,?", re.I)
_SETTING = re.compile(
    r"\b(?:after|in|over|within|during|for)(?: the| all| those)? \d+ "
    r"(?:second|minute|hour|day|week|month|year|step)s?\b,?"
    r"|^\W*(?:after|with|from|of|using)(?: the| all)? \d+ [a-z]+,?",
    re.I,
)
_SENTENCE_END = r"(?<!\bMr)(?<!\bMrs)(?<!\bMs)(?<!\bDr)(?<!\bSt)\.\s"
_REASON = re.compile(rf"{_SENTENCE_END}|\s(?:since|because)\b", re.I)
_REMARK = re.compile(r"(?<=\w)\s+\(|\s(?:as|from|using|where|when|if|given|based on)\b", re.I)
_LAST_REMARK = re.compile(
    r"(?<=\w)\s+\([^()]*\)\W*$"
    r"|(?<!and)(?<!but)(?<!\bso)\s(?:when|if|given|since|because|based on)\b"
    r"(?:(?!\b(?:so|then)\b)[^,;])*$",
    re.I,
)
_CONCLUSION = re.compile(r"\bvalue of \w+ (?:is|=) [-+]?\d")
_EQUALS = re.compile(r"=|\bis\b|\bequals\b|->|\u2192")
_BARE_VALUE = re.compile(r"[\s(\[{\"']*(?:[A-Za-z]\d*\s*=\s*)*[-+]?(?:\.?\d|\\(?:sqrt|[dt]?frac))")
_LIST_ITEM = re.compile(r"\s*(?:\d+[.)]|step \d+\W?)\s+\S", re.I)
_LOOKALIKES = str.maketrans(
    {"\u2212": "-", "\u2013": "-", "\u2011": "-", "\uff0d": "-", "\uff1a": ":"}
    | dict.fromkeys("\xa0\u2009\u202f", " ")
    | {"\xd7": "*", "\xf7": " / "}
)


def extract_answer(text: str, finished: bool = True) -> Number | None:
    """The number that a response gives as its answer, or None.

    Outside thinking blocks: the last answer marker, else the last boxed value, else the last
    number. `finished=False` marks a response that was cut off, whose last number is no answer.
    """
    return _number(own_part(text, lambda part: _number(part, False) is not None), finished)


def strict_answer(text: str) -> Number | None:
    """The number on the last line that reads exactly `Answer: X`, outside thinking blocks."""
    for line in reversed(answering_lines(text)):
        if match := _STRICT.fullmatch(line):
            return first_value(match[1])
    return None


def answering_lines(text: str) -> list[str]:
    """The response's lines, up to any new question that the model makes up after `Answer:`."""
    lines = [line.strip() for line in without_thinking(text).splitlines()]
    first = next((i for i, line in enumerate(lines) if line.startswith("Answer: ")), len(lines))
    more = itertools.takewhile(lambda line: not _NEXT_QUESTION.match(line), lines[first:])
    return [*lines[:first], *more]


def own_part(text: str, is_answered: Callable[[str], bool]) -> str:
    """Without markup, and without a question that the model asks itself once it has answered."""
    text = without_markup(re.sub("<answer>", "\nAnswer: ", without_thinking(text), flags=re.I))
    for question in itertools.islice(_NEXT_QUESTION.finditer(text), _MOST_QUESTIONS):
        if is_answered(part := text[: question.start()]):
            return part
    return text


def markers(text: str) -> Iterator[tuple[re.Match[str], str, bool]]:
    """The answer markers, last first: the match, the line that it marks, and whether it is formal.

    An informal one, such as "the answer is", is left out if a box comes later, unless the marked
    line starts with a box.
    """
    last_box = text.rfind("\\boxed")
    for marker in reversed(deque(_MARKER.finditer(text), _MOST_MARKERS)):
        line = text[marker.end() : marker.end() + _REACH].lstrip().partition("\n")[0].strip()
        is_formal = bool(marker["heading"] or marker["label"] or marker["hashes"])
        if is_formal or last_box < marker.end() or BOX.match(line.lstrip("[( ")):
            yield marker, line, is_formal


def without_markup(text: str) -> str:
    text = text.translate(_LOOKALIKES).replace("\r\n", "\n").replace("{,}", ",")
    text = re.sub(r"(?<=\d) ?\\[dt]?frac\{(\d+)\}\{(\d+)\}", r" \1/\2", text)
    text = re.sub(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}", r"\1/\2", text)
    text = re.sub(r"\\(?:text|math)[a-z]*\{([^{}]*)\}", r"\1", text)
    text = re.sub(r"\^\{?\\circ\}?", "", re.sub("</answer>", "\n", text, flags=re.I))
    text = re.sub(r"(?<=\d)\*\*(?=\d)", "^", text)
    text = re.sub(r"\\(?:left|right|[()\[\],;! $])|\*\*|__|[$`]|</?[a-z]+>", "", text)
    text = re.sub(r"(?<![\d ])\*|\*(?![\d ])|(?<= )\*(?=\d)", "", text)  # emphasis, not a product
    return re.sub(r"([:={] *-) +(?=\d)", r"\1", text)


def _number(text: str, finished: bool) -> Number | None:
    for marker, line, is_formal in markers(text):
        if re.match(r"X\b(?!\s*(?:=|is\b))", line):  # the system prompt's placeholder, echoed
            continue
        rest = text[marker.end() :]
        near = rest[:_REACH]
        on_marker_line = bool(near.partition("\n")[0].strip())
        later = near.lstrip().partition("\n")[2]
        is_first_step = _LIST_ITEM.match(line) or (_APPLICATION.match(line) and "=" in later)
        if _is_used_again(line, later) or (
            (marker["aside"] or re.match(r"[-\d.]+,? but\b", line))
            and len(NUMBER.findall(near)) > 1
        ):
            return _unmarked_value(rest, finished)
        if (_is_bare_value(line) or _CONCLUSION.search(line)) and (
            on_marker_line or not is_first_step
        ):
            return _stated_value(line)
        if not is_formal:  # "the answer is correct" marks nothing
            continue
        if on_marker_line and not line.endswith(":") and not _continues_working(near):
            value = _stated_value(line)
            return _boxed_value(rest) if value is None else value
        return _unmarked_value(rest, finished)
    return _unmarked_value(text, finished)


def _is_bare_value(line: str) -> bool:
    return bool(_BARE_VALUE.match(_without_arguments(line.replace("\\boxed", ""))))


def _continues_working(rest: str) -> bool:
    """Whether a marker opens a worked solution in prose instead of stating a value."""
    return bool(re.match(r"\s*(?:to|let|first|we|step)\b", rest, re.I))


def _is_used_again(line: str, later: str) -> bool:
    """Whether a line is a step of working, whose result the next equation takes up."""
    left, equals, right = line.rpartition("=")
    following, goes_on, _ = later.partition("=")
    if not (equals and goes_on and states_value(left) and (result := NUMBER.search(right))):
        return False
    is_a_check = re.search(r"\b(?:check|verif|because|since|explanation)", following, re.I)
    return not is_a_check and result[0] in [number[0] for number in NUMBER.finditer(following)]


def _without_arguments(text: str) -> str:
    """Reduces G(F(3)) to a name, so that an argument is never taken for a result."""
    replaced = 1
    while replaced:
        text, replaced = _APPLICATION.subn("f", text)
    return text


def _without(pattern: re.Pattern[str], text: str) -> str:
    """Removes the pattern from the text, unless no number would be left."""
    shorter = pattern.sub("", text)
    return shorter if states_value(shorter) else text


def _stated_value(line: str) -> Number | None:
    """What a line comes to, before any reasons that it gives."""
    line = BOX.sub(r"\1", line[:_REACH])
    statement = _REASON.split(_without_arguments(_CONDITION.sub("", line)))[0]
    statement = _without(_SETTING, statement)
    if (first := NUMBER.search(statement)) and (remark := _REMARK.search(statement, first.end())):
        statement = statement[: remark.start()]
    if is_no_single_number(_EQUALS.split(statement)[-1]):
        return None
    stated = ""
    for clause in re.split(r"[,;]\s|\sand\s", statement):
        if stated and "=" not in clause:  # only a chain of equations goes on
            break
        stated = next(filter(states_value, reversed(_EQUALS.split(clause))), stated)
        if stated and "=" not in clause:
            break
    return first_value(stated)


def _unmarked_value(text: str, finished: bool) -> Number | None:
    """The last number, but for those in a closing condition or remark."""
    if "\\boxed" in text:
        return _boxed_value(text)
    if not finished or not (last := deque(NUMBER.finditer(text), 1)):
        return None
    start = last[0].start()
    before = re.split(rf"{_SENTENCE_END}|\n", text[max(start - _REACH, 0) : start])[-1]
    sentence = before + re.split(rf"{_SENTENCE_END}|\n", text[start : start + _REACH])[0]
    for pattern in (_LAST_REMARK, _CONDITION, _SETTING):
        sentence = _without(pattern, sentence)
    return value_of([last[0], *NUMBER.finditer(sentence)][-1])


def _boxed_value(text: str) -> Number | None:
    boxes = BOX.findall(text)
    return _stated_value(boxes[-1]) if boxes else None
