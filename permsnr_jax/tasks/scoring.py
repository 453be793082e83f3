"""Marking a response against its problem, whether the answer is a number or short text."""

import re
import string
import unicodedata
from dataclasses import replace
from typing import Any

from permsnr_jax.config.limits import MAX_ANSWER_CHARACTERS
from permsnr_jax.tasks import answers
from permsnr_jax.tasks.problem import Answer, Problem
from permsnr_jax.tasks.thinking import without_thinking

OUTCOMES = ("correct", "other_chain", "intermediate", "other", "unparsed")
UNDECIDED = {"uncertain", "unknown"}  # data sets use the two for one label

RULES = 3  # goes up whenever a response may get another mark

_CLAUSE_END = re.compile(r"[,;.]\s|(?<!is)\s\(|\s(?:since|because)\b", re.I)
# A letter is an option only where it is written as one: "a" and "A" are also words.
_OPENING_LETTER = re.compile(r"^[ \t]*\(?([A-Z])(?:[):]|\.(?!\w)| - |[ \t]*$)", re.M)
_NAMED_LETTER = re.compile(
    r"(?<!\w)\(?([A-Z])\)|\b(?i:option|choice|letter) ([A-Z])\b"
    r"|\b(?:is|be|not|or) ([A-Z])\b(?! (?!or\b)[a-z])|\b([A-Z])(?= (?:is|or)\b)"
)
_DENIED_BEFORE = re.compile(
    r"(?:\b(?:not|never|cannot|neither|nor)|n't)(?: \w+){0,2} $"
    r"|\b(?:none|nothing|no \w+)\b[^.,;:]* (?:makes?|shows?|proves?|impl(?:y|ies)|says?|renders?)"
    r"(?: \w+){0,4} $",
    re.I,
)
_WRAPPED = re.compile(
    r"""\s*(?:"([^"]+)"\s*[,}]|'([^']+)'\s*[,}]|[\[{<(\u3010]+([^\[\]{}<>()\u3011]+)[\]}>)\u3011]+(?=\s|\W*$)|([^\s{}]+)\s*\}\W*$)"""
)
_DENIED_AFTER = re.compile(r"(?: \w+)? (?:is not|isn't|is wrong|is incorrect|cannot)\b")
_OPPOSITES = ({"true", "false"}, {"yes", "no"})
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")


def comparable(answer: Answer) -> Answer:
    """Text without its case, spacing, markup and enclosing punctuation."""
    if not isinstance(answer, str):
        return answer
    text = answers.without_markup(unicodedata.normalize("NFKC", answer).translate(_QUOTES))
    text = " ".join(text.casefold().split()).rstrip(" .,;:!\"'").lstrip("\"'")
    return re.sub(r"^[(\[]([a-z])[)\]]$", r"\1", text)


def normalised(text: str) -> str:
    """As SQuAD compares answers: in lower case, with no punctuation, articles or extra space."""
    words = re.sub(r"\b(?:a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION))
    return " ".join(words.split())


def mark_contained(problem: Problem, text: str) -> dict[str, Any]:
    """As `mark`, for task.score=contains. Only a response that is an answer is strictly right."""
    response = normalised(without_thinking(text))
    keys = {normalised(str(key)): key for key in (problem.answer, *problem.accepted)}
    found = next((key for form, key in keys.items() if form and form in response), None)
    return {
        "extracted": (response[:MAX_ANSWER_CHARACTERS] or None) if found is None else found,
        "correct": found is not None,
        "strict_correct": found is not None and response in keys,
        "outcome": "correct" if found is not None else "other" if response else "unparsed",
    }


def mark(problem: Problem, text: str, finished: bool) -> dict[str, Any]:
    """The scored fields of a row of responses.jsonl."""
    extracted: Answer | None
    strict: Answer | None
    if isinstance(problem.answer, str):
        extracted, strict = _text_answer(problem, text, finished), _strict_text(text)
        keys = [str(key).casefold() for key in (problem.answer, *problem.accepted)]
        keys += [key[1] for key in keys if re.fullmatch(r"\([a-z]\)", key)]
        strictly_right = strict is not None and strict.casefold() in keys
    else:
        extracted, strict = answers.extract_answer(text, finished), answers.strict_answer(text)
        strictly_right = strict in (problem.answer, *problem.accepted)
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
        "correct": (problem.answer, *problem.accepted),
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
    exactly = dict(zip(problem.options, map(str, problem.choices), strict=True))
    line = next((line for _, line, _ in answers.markers(text)), text.strip())
    if letter := exactly.get(line) or exactly.get(line.removesuffix(".")):
        return letter.lower()
    forms = list(map(comparable, exactly))
    by_text = {comparable(k): v for k, v in exactly.items() if forms.count(comparable(k)) == 1}
    worded = replace(problem, answer=problem.options[0], choices=problem.options, options=())
    named = _text_answer(worded, text, finished)
    return str(by_text[named]).lower() if named in by_text else found


def _unwrapped(line: str) -> str:
    """The value in brackets that a line starts with, or in the rest of a JSON object."""
    return found[found.lastindex or 0] if (found := _WRAPPED.match(line)) else line


class _TextReader:
    def __init__(self, problem: Problem) -> None:
        values = problem.answer, *problem.accepted, *problem.choices
        self.known = {str(comparable(value)) for value in values}
        self._with_text = {
            str(comparable(f"{letter} {option}")): str(letter).lower()
            for letter, option in zip(problem.choices, problem.options, strict=False)
        }
        self._has_choices = bool(problem.choices)
        self._lettered = all(re.fullmatch("[a-z]", value) for value in self.known)
        one = "|".join(map(re.escape, sorted(self.known, key=len, reverse=True)))
        one = rf"\(?(?:{one.upper()}|[A-H])\)?" if self._lettered else f"(?i:{one})"
        # Commas alone make a list only where no words follow, unlike in "Yes, no rule forbids it".
        self._several = re.compile(
            rf"(?<!\w){one}(?:[,;] ?{one})*"
            rf"(?:(?:,? (?:or|and|&) | ?/ ?){one}(?![\w']| is not| is wrong)"
            rf"|[,;] ?{one}(?= are\b|(?! *[\w'])))"
        )

    def read(self, text: str, finished: bool) -> str | None:
        """The same order as for numbers: marker, box, then the last choice that it names."""
        for _, line, is_formal in answers.markers(text):
            stated, found = self._stated(answers.BOX.sub(r"\1", line))
            is_placeholder = stated == "x" and not found
            if stated and not is_placeholder and (found or is_formal):
                return stated
        if boxes := answers.BOX.findall(text):
            return self._stated(boxes[-1])[0] or None
        if opening := self._opening(text.strip(), finished):
            return opening
        if not finished:
            return None
        affirmed = self._affirmed(text) if self._has_choices or self._lettered else []
        return affirmed[-1] if affirmed else None

    def _opening(self, text: str, finished: bool) -> str | None:
        """The choice that a response starts with. It may go on to discuss the others."""
        first, *rest = (str(comparable(_unwrapped(line))) for line in text.split("\n"))
        is_whole_line = not rest if finished else bool(rest) and self.known.isdisjoint(rest)
        if is_whole_line and first in self.known:
            return first
        # A lone "A" that was cut off may have been the start of a sentence.
        if not self._lettered or text == "A" or self._several.match(text):
            return None
        letters = _OPENING_LETTER.findall(text)
        if finished:
            return letters[0].lower() if len(letters) == 1 else None
        is_listing = letters[:2] == ["A", "B"]
        return letters[0].lower() if _OPENING_LETTER.match(text) and not is_listing else None

    def _stated(self, line: str) -> tuple[str, bool]:
        """What a line states, and whether that is a known value."""
        whole, clause = str(comparable(line)), _CLAUSE_END.split(line)[0]
        if whole in self.known or whole in self._with_text:
            return self._with_text.get(whole, whole), True
        if (self._has_choices or self._lettered) and self._names_several(line.lstrip("[{\"' ")):
            return whole, False
        for candidate in (clause, _unwrapped(line)):
            if (stated := str(comparable(candidate))) in self.known:
                return stated, True
        if (inner := _unwrapped(line)) != line and line.lstrip()[0] in "\"'[":
            return self._stated(inner)
        if self._lettered and (opening := _OPENING_LETTER.match(line)):
            if not re.match(r"\s*(?:or|and|,)\s*\(?[A-Z]\b", line[opening.end() :]):
                return opening[1].lower(), True
        # With rivals to tell it from, a choice counts inside a phrase, if it is the only one there.
        elif self._has_choices and len(named := set(self._affirmed(clause))) == 1:
            return named.pop(), True
        return str(comparable(clause)), False

    def _names_several(self, line: str) -> bool:
        found = self._several.match(line)
        return bool(found and len(set(re.findall(r"\w+", found[0].lower()))) > 1)

    def _affirmed(self, text: str) -> list[str]:
        """The choices that a text names and does not go on to deny."""
        # "Yes or no" affirms neither.
        text = self._several.sub(lambda m: "some" if self._names_several(m[0]) else m[0], text)
        if self._lettered:
            found = [(m, m[m.lastindex or 0].lower()) for m in _NAMED_LETTER.finditer(text)]
        else:
            text = str(comparable(text))
            longest_first = "|".join(map(re.escape, sorted(self.known, key=len, reverse=True)))
            found = [(m, m[0]) for m in re.finditer(rf"(?<!\w)(?:{longest_first})(?!\w)", text)]
        affirmed: dict[str, None] = {}
        for mention, value in (each for each in found if each[1] in self.known):
            at, end = mention.start(mention.lastindex or 0), mention.end()
            denied = _DENIED_BEFORE.search(text[max(at - 80, 0) : at].rstrip("("))
            denied = denied or _DENIED_AFTER.match(text[end : end + 40])
            affirmed.pop(value, None)
            if not denied:
                affirmed[value] = None
            elif self.known in _OPPOSITES:
                affirmed = dict.fromkeys(self.known - {value})
        return list(affirmed)
