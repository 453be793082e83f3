"""The value of a number, or of a short expression, as a response writes it."""

import functools
import re
from fractions import Fraction

Number = int | float

_GROUPED = r"\d{1,3}(?:(?:,\d{3})+|(?: \d{3})+)(?!\d)"
_SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
# A sign straight after an operand is a subtraction, and digits inside a word are a name.
NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])[-+])?(?<![\w.])(?:(?P<whole>\d+) (?=\d{1,2}/\d))?"
    rf"(?P<value>(?:(?:{_GROUPED}|\d+)(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?)(?:/(?P<divisor>\d+))?"
    rf"(?: (?P<scale>{'|'.join(_SCALES)})\b)?",
    re.ASCII,
)
_COMMANDS = r"\\(?:[dt]?frac|sqrt|times|cdot|div)(?![a-z])"
_ARITHMETIC = re.compile(rf"(?:{_COMMANDS}|[-+*/^(){{}}\[\] \d]|[.,](?=\d))+", re.ASCII)
_OPERATION = re.compile(r"\\|\^|[\d)}] *[*+] *[-\d(]|[\d)}] (?:-|/) [-\d(]")
_ALGEBRA = re.compile(
    r"\d[a-z] *[-+^] *[\d(a-z]\b|\d[a-z]\^|\b[a-z] *[+^] *\d|\b[a-z] - \d"
    r"|\d *[-+] +\d*[a-z]\b(?! \w)|\\pi\b|\u03c0"
)
_LIST = re.compile(r"\W*-?[\d.]+(?:(?:,| or| and|, or|, and) -?[\d.]+)+\W*")
_LONGEST = 300  # digits
# sympy cannot be interrupted in a thread, so its time is bounded by what it is given.
_LONGEST_EXPRESSION = 60
_MOST_BRACKETS = 6
_MODEST_POWER = re.compile(r"\^ *(?:-?\d{1,2}(?![\d.])|[{(] *-?\d{1,2}(?:/\d)? *[})])")


def states_value(text: str) -> bool:
    return bool(NUMBER.search(text))


def is_no_single_number(text: str) -> bool:
    return bool(_LIST.fullmatch(text) or _ALGEBRA.search(text))


def first_value(text: str) -> Number | None:
    """The value of the first number, or of the expression that it is part of."""
    if not (number := NUMBER.search(text)):
        return None
    runs = (run[0] for run in _ARITHMETIC.finditer(text) if run.end() > number.start("value"))
    expression = next(runs).strip().rstrip("-+*/([{ ")
    expression = re.sub(r"(?<=[\d)]) +\([^()]*\)?$", "", expression)  # a remark, not a factor
    return _evaluated(expression) if _OPERATION.search(expression) else value_of(number)


def value_of(number: re.Match[str]) -> Number | None:
    digits = re.sub("[, ]", "", number["value"])
    if len(number[0]) > _LONGEST or len(digits.lower().partition("e")[2].lstrip("+-")) > 2:
        return None
    if not (divisor := int(number["divisor"] or 1)):
        return None
    value = Fraction(digits) / divisor + int(number["whole"] or 0)
    return _plain(value * _SCALES.get(number["scale"], 1) * (-1 if number["sign"] == "-" else 1))


def _plain(value: Fraction) -> Number | None:
    if abs(value) >= 10**_LONGEST:
        return None
    return int(value) if value.denominator == 1 else float(value)


@functools.lru_cache(4096)
def _evaluated(expression: str) -> Number | None:
    powers = expression.count("^")
    brackets = sum(map(expression.count, "([{"))
    if len(expression) > _LONGEST_EXPRESSION or brackets > _MOST_BRACKETS:
        return None
    if (
        powers > (1 if "sqrt" in expression else 2)
        or len(_MODEST_POWER.findall(expression)) < powers
    ):
        return None
    if re.search(r"\^[^-+*\\]*\^|sqrt *\[(?!\d\])", expression):  # a tower, or an odd root
        return None
    # Imported late: it takes a second, and few responses need it.
    from latex2sympy2_extended import latex2sympy

    latex = re.sub(r"\^ *\(?(-?\d+)\)?(?![\d/])", r"^{\1}", expression.replace(",", ""))
    latex = re.sub(r"\d*\.\d+", lambda decimal: f"({Fraction(decimal[0])})", latex)  # to be exact
    try:
        value = latex2sympy(latex).doit()
        return _plain(Fraction(value.p, value.q) if value.is_Rational else Fraction(float(value)))
    except Exception:  # its parser raises plain Exception; a complex value, TypeError
        return None
