"""Reading the final answer out of a response. The paper gives no rule: docs/method.md has ours."""

import math
import re

Number = int | float

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
# A sign straight after an operand is a subtraction, and digits inside a word are a name.
_NUMBER = re.compile(
    rf"(?P<sign>(?<![\w)])[-+])?(?<![\w.])(?P<value>(?:{_DIGITS})(?:[eE][-+]?\d+)?)"
    r"(?:/(?P<divisor>\d+))?",
    re.ASCII,
)
MARKER = re.compile(
    r"(?P<heading>^[ \t#>]*(?:final )?answer[ \t]*(?::|$))"
    r"|(?P<label>(?-i:\bAnswer)[ \t]*:|\bfinal answer[ \t]*:)"
    r"|\banswer[ \t]*(?:[:=]|\b(?:is|would be|should be|will be)\b(?: therefore| thus)?[ \t]*:?)",
    re.IGNORECASE | re.MULTILINE,
)
BOX = re.compile(r"\\boxed\s*\{((?:[^{}]|\{[^{}]*\})*)\}")
_STRICT = re.compile(r"Answer: (-?[0-9]+(?:\.[0-9]+)?)")
_APPLICATION = re.compile(r"\b[A-Za-z]\d*\([^()]*\)")
_CONDITION = re.compile(r"\b(?:given|when|if|for|with|at)\s+(?:that\s+)?x\s*=\s*-?\d+,?", re.I)
_REASON = re.compile(r"\.\s|(?<=\d)\s+\(|\s(?:since|because|as|from|using|where|given)\b", re.I)
_CONCLUSION = re.compile(r"\bvalue of \w+ (?:is|=) [-+]?\d")
_EQUALS = re.compile(r"=|\bis\b|\bequals\b|->|\u2192")
_BARE_VALUE = re.compile(r"[\s(\[{\"']*(?:[A-Za-z]\d*\s*=\s*)*[-+]?\.?\d")
_LIST_ITEM = re.compile(r"\s*(?:\d+[.)]|step \d+\W?)\s+\S", re.I)
_LOOKALIKES = str.maketrans(
    {"\u2212": "-", "\u2013": "-", "\u2011": "-", "\uff0d": "-", "\uff1a": ":", "\xa0": " "}
)


def extract_answer(text: str, finished: bool = True) -> Number | None:
    """The number that a response gives as its answer, or None.

    Outside thinking blocks: the last answer marker, else the last boxed value, else the last
    number. `finished=False` marks a response that was cut off, whose last number is no answer.
    """
    text = without_markup(without_thinking(text))
    for marker in reversed(list(MARKER.finditer(text))):
        rest = text[marker.end() :]
        line = rest.lstrip().partition("\n")[0].strip()
        on_marker_line = bool(rest.partition("\n")[0].strip())
        if re.match(r"X\b(?!\s*(?:=|is\b))", line):  # the system prompt's placeholder, echoed
            continue
        is_first_step = _LIST_ITEM.match(line) or (
            _APPLICATION.match(line) and rest.count("=") > line.count("=")
        )
        if (_is_bare_value(line) or _CONCLUSION.search(line)) and (
            on_marker_line or not is_first_step
        ):
            return _stated_value(line)
        if not (marker["heading"] or marker["label"]):  # "the answer is correct" marks nothing
            continue
        if on_marker_line and not line.endswith(":") and not _continues_working(rest):
            value = _stated_value(line)
            return _boxed_value(rest) if value is None else value
        return _unmarked_value(rest, finished)
    return _unmarked_value(text, finished)


def strict_answer(text: str) -> Number | None:
    """The number on the last line that reads exactly `Answer: X`, outside thinking blocks."""
    for line in reversed(without_thinking(text).splitlines()):
        if match := _STRICT.fullmatch(line.strip()):
            return _first_number(match[1])
    return None


def without_thinking(text: str) -> str:
    text = re.sub(r"<(think|thinking)>.*?(?:</\1>|\Z)", "\n", text, flags=re.S | re.I)
    # A template can open the block itself, which leaves only its end in the response.
    return re.split(r"</think(?:ing)?>", text, flags=re.I)[-1]


def without_markup(text: str) -> str:
    text = text.translate(_LOOKALIKES).replace("\r\n", "\n").replace("{,}", ",")
    text = re.sub(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}", r"\1/\2", text)
    text = re.sub(r"\\(?:text|math)[a-z]*\{([^{}]*)\}", r"\1", text)
    text = re.sub(r"\\(?:left|right|[()\[\],;! ])|\*\*|__|[$`]|</?[a-z]+>", "", text)
    text = re.sub(r"(?<![\d ])\*|\*(?![\d ])|(?<= )\*(?=\d)", "", text)  # emphasis, not a product
    return re.sub(r"([:={] *-) +(?=\d)", r"\1", text)


def _is_bare_value(line: str) -> bool:
    return bool(_BARE_VALUE.match(_without_arguments(line.replace("\\boxed", ""))))


def _continues_working(rest: str) -> bool:
    """Whether a marker opens a worked solution in prose instead of stating a value."""
    return bool(re.match(r"\s*(?:to|let|first|we|step)\b", rest, re.I))


def _without_arguments(text: str) -> str:
    """Reduces G(F(3)) to a name, so that an argument is never taken for a result."""
    replaced = 1
    while replaced:
        text, replaced = _APPLICATION.subn("f", text)
    return text


def _stated_value(line: str) -> Number | None:
    """What a line comes to, before any reasons that it gives."""
    statement = _REASON.split(_without_arguments(_CONDITION.sub("", line)))[0]
    value = None
    for clause in re.split(r"[,;]\s|\sand\s", statement):
        if value is not None and "=" not in clause:  # only a chain of equations goes on
            break
        numbers = map(_first_number, reversed(_EQUALS.split(clause)))
        value = next((number for number in numbers if number is not None), value)
        if value is not None and "=" not in clause:
            break
    return value


def _unmarked_value(text: str, finished: bool) -> Number | None:
    if "\\boxed" in text:
        return _boxed_value(text)
    numbers = list(_NUMBER.finditer(text))
    return _to_number(numbers[-1]) if finished and numbers else None


def _boxed_value(text: str) -> Number | None:
    boxes = BOX.findall(text)
    return _stated_value(boxes[-1]) if boxes else None


def _first_number(text: str) -> Number | None:
    match = _NUMBER.search(text)
    return _to_number(match) if match else None


def _to_number(match: re.Match[str]) -> Number | None:
    divisor = float(match["divisor"] or 1)
    value = float(match["value"].replace(",", "")) / divisor if divisor else math.inf
    if not math.isfinite(value):
        return None
    value = -value if match["sign"] == "-" else value
    return int(value) if value.is_integer() else value
