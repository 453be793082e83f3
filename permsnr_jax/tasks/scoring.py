"""Marking a response against its problem, whether the answer is a number or short text."""

import re
import unicodedata
from dataclasses import replace
from typing import Any

from permsnr_jax.tasks import answers
from permsnr_jax.tasks.problem import Answer, Problem

OUTCOMES = ("correct", "other_chain", "intermediate", "other", "unparsed")
UNDECIDED = {"uncertain", "unknown"}  # data sets use the two for one label

RULES = 2  # goes up whenever a response may get another mark

_CLAUSE_END = re.compile(r"[,;.]\s|(?<!is)\s\(|\s(?:since|because)\b", re.I)
# A letter is an option only where it is written as one: "a" and "A" are also words.
_OPENING_LETTER = re.compile(r"^[ \t]*\(?([A-Z])(?:[):]|\.(?!\w)| - |[ \t]*$)", re.M)
_NAMED_LETTER = re.compile(
    r"(?<!\w)\(?([A-Z])\)|\b(?i:option|choice|letter) ([A-Z])\b"
    r"|\b(?:is|be|not|or) ([A-Z])\b(?! (?!or\b)[a-z])|\b([A-Z])(?= (?:is|or)\b)"
)
_DENIED_BEFORE = re.compile(r"(?:\b(?:not|never|cannot|neither|nor)|n't)(?: \w+){0,2} $", re.I)
_DENIED_AFTER = re.compile(r"(?: \w+)? (?:is not|isn't|is wrong|is incorrect|cannot)\b")
_OPPOSITES = ({"true", "false"}, {"yes", "no"})
_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")


def comparable(answer: Answer) -> Answer:
    """Text without its case, spacing, markup and enclosing punctuation."""
    if not isinstance(answer, str):
        return answer
    text = answers.without_markup(unicodedata.normalize("NFKC", answer).translate(_QUOTES))
    return " ".join(text.casefold().split()).rstrip(" .,;:!\"'").lstrip("\"'")


def mark(problem: Problem, text: str, finished: bool) -> dict[str, Any]:
    """The scored fields of a row of responses.jsonl."""
    extracted: Answer | None
    strict: Answer | None
    if isinstance(problem.answer, str):
        extracted, strict = _text_answer(problem, text, finished), _strict_text(text)
        strictly_right = strict is not None and strict.casefold() == problem.answer.casefold()
    else:
        extracted, strict = answers.extract_answer(text, finished), answers.strict_answer(text)
        strictly_right = strict == problem.answer
    outcome = _outcome(problem, extracted)
    return {
        "extracted": extracted,
        "correct": outcome == "correct",
        "strict_correct": strictly_right,
        "outcome": outcome,
    }


def _outcome(problem: Problem, extracted: Answer | None) -> str:
    if extracted is None:
        return "unparsed"
    kinds = {
        "correct": (problem.answer,),
        "other_chain": problem.choices,
        "intermediate": problem.intermediates,
    }
    given = comparable(extracted)
    return next(
        (kind for kind, values in kinds.items() if given in map(comparable, values)), "other"
    )


def _strict_text(text: str) -> str | None:
    lines = reversed(answers.answering_lines(text))
    return next((line[len("Answer: ") :] for line in lines if line.startswith("Answer: ")), None)


def _text_answer(problem: Problem, text: str, finished: bool) -> str | None:
    reader = _TextReader(problem)
    if len(own := reader.known & UNDECIDED) == 1:
        text = re.sub(rf"\b(?:{'|'.join(UNDECIDED)})\b", own.pop(), text, flags=re.I)
    text = answers.own_part(text, lambda part: bool(reader.read(part, False)))
    if (found := reader.read(text, finished)) in reader.known or not problem.options:
        return found
    # It may name an option by its text.
    by_text = dict(zip(map(comparable, problem.options), problem.choices, strict=True))
    worded = replace(problem, answer=problem.options[0], choices=problem.options, options=())
    named = _text_answer(worded, text, finished)
    return str(by_text[named]).lower() if named in by_text else found


class _TextReader:
    def __init__(self, problem: Problem) -> None:
        self.known = {str(comparable(value)) for value in (problem.answer, *problem.choices)}
        self._has_choices = bool(problem.choices)
        self._lettered = all(re.fullmatch("[a-z]", value) for value in self.known)

    def read(self, text: str, finished: bool) -> str | None:
        """The same order as for numbers: marker, box, then the last choice that it names."""
        for _, line, is_formal in answers.markers(text):
            stated, found = self._stated(answers.BOX.sub(r"\1", line))
            is_placeholder = stated == "x" and not found
            if stated and not is_placeholder and (found or is_formal):
                return stated
        if boxes := answers.BOX.findall(text):
            return self._stated(boxes[-1])[0] or None
        if not finished:
            return None
        if (whole := str(comparable(text))) in self.known:
            return whole
        # A response that opens with its option may go on to discuss the others.
        if self._lettered and len(opening := _OPENING_LETTER.findall(text)) == 1:
            return opening[0].lower()
        affirmed = self._affirmed(text) if self._has_choices or self._lettered else []
        return affirmed[-1] if affirmed else None

    def _stated(self, line: str) -> tuple[str, bool]:
        """What a line states, and whether that is a known value."""
        whole, clause = str(comparable(line)), _CLAUSE_END.split(line)[0]
        for candidate in (whole, str(comparable(clause))):
            if candidate in self.known:
                return candidate, True
        if self._lettered and (opening := _OPENING_LETTER.match(line)):
            if not re.match(r"\s*(?:or|and|,)\s*\(?[A-Z]\b", line[opening.end() :]):
                return opening[1].lower(), True
        # With rivals to tell it from, a choice counts inside a phrase, if it is the only one there.
        elif self._has_choices and len(named := set(self._affirmed(clause))) == 1:
            return named.pop(), True
        return str(comparable(clause)), False

    def _affirmed(self, text: str) -> list[str]:
        """The choices that a text names and does not go on to deny."""
        if self._lettered:
            found = [(m, m[m.lastindex or 0].lower()) for m in _NAMED_LETTER.finditer(text)]
        else:
            text = str(comparable(text))
            longest_first = "|".join(map(re.escape, sorted(self.known, key=len, reverse=True)))
            found = [(m, m[0]) for m in re.finditer(rf"(?<!\w)(?:{longest_first})(?!\w)", text)]
        affirmed: dict[str, None] = {}
        for mention, value in (each for each in found if each[1] in self.known):
            at, end = mention.start(mention.lastindex or 0), mention.end()
            denied = _DENIED_BEFORE.search(text[max(at - 40, 0) : at].rstrip("("))
            denied = denied or _DENIED_AFTER.match(text[end : end + 40])
            affirmed.pop(value, None)
            if not denied:
                affirmed[value] = None
            elif self.known in _OPPOSITES:
                affirmed = dict.fromkeys(self.known - {value})
        return list(affirmed)
