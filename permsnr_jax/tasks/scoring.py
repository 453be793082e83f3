"""Marking a response against its problem, whether the answer is a number or short text."""

import functools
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

RULES = 4  # goes up whenever a response may get another mark

_CLAUSE_END = re.compile(r"[,;.]\s|(?<!is)\s\(|\s(?:since|because)\b", re.I)
# A letter is an option only where it is written as one: "a" and "A" are also words.
_OPENING_LETTER = re.compile(r"^[ \t]*\(?([A-Z])(?:[):]|\.(?!\w)| - |[ \t]*$)", re.M)
_NAMED_LETTER = re.compile(
    r"(?<!\w)\(?([A-Z])\)|\b(?i:option|choice|letter) ([A-Z])\b"
    r"|\b(?:is|be|not|or) ([A-Z])\b(?! (?!or\b)[a-z])|\b([A-Z])(?= (?:is|or)\b)"
)
# Any other capital that stands alone may be a rival, unless it opens a sentence as a word would.
_LONE_LETTER = re.compile(r"(?<![\w'-])(?!I\b[ '])([A-Z])(?![\w'-])")
_ARTICLE = re.compile(r"""(?:^|(?<=[.!?:"] )|(?<="))A (?!(?:is|or|and|has|was)\b)(?=\w)""", re.M)
_NO_CHOICE = re.compile(r"(?:not|none|neither)\b", re.I)
_IN_A_NUMBER = r"(?:(?<=\d[./,:])|(?<=[-^]))\d|(?<=\d)[./,:^]\d"
# Chinese, Japanese and Thai put no space between words, and Korean none before a particle.
_SPACED = r"[^\W\u0e00-\u0eff\u3040-\u9fff\uac00-\ud7af]"
_WORD_EDGE = rf"(?:(?<!{_SPACED})|(?!{_SPACED}))"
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


@functools.lru_cache(1 << 17, typed=True)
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


def mark_contained(problem: Problem, text: str, pattern: str | None = None) -> dict[str, Any]:
    """As `mark`, for task.score=contains. Only a response that is an answer is strictly right."""
    line = _captured(pattern, text) if pattern else without_thinking(text).strip().split("\n")[0]
    response = normalised(line)
    # Without its punctuation, "Paris-based" or "1990-1995" would be one word.
    words = response + "\n" + normalised(re.sub("[-/']", " ", line))
    keys = {normalised(str(key)): key for key in (problem.answer, *problem.accepted)}
    held = (form for form in keys if form and form in words)
    found = next(
        (keys[f] for f in held if re.search(_WORD_EDGE + re.escape(f) + _WORD_EDGE, words)), None
    )
    return {
        "extracted": (response[:MAX_ANSWER_CHARACTERS] or None) if found is None else found,
        "correct": found is not None,
        "strict_correct": found is not None and response in keys,
        "outcome": "correct" if found is not None else "other" if response else "unparsed",
    }


def mark(problem: Problem, text: str, finished: bool, pattern: str | None = None) -> dict[str, Any]:
    """The scored fields of a row of responses.jsonl. `pattern` is task.pattern."""
    extracted: Answer | None
    strict: Answer | None
    read = f"Answer: {_captured(pattern, text)}" if pattern else text
    if isinstance(problem.answer, str):
        extracted, strict = _text_answer(problem, read, finished), _strict_text(text)
        keys = [str(key).casefold() for key in (problem.answer, *problem.accepted)]
        keys += [key[1] for key in keys if re.fullmatch(r"\([a-z]\)", key)]
        strictly_right = strict is not None and strict.casefold() in keys
    else:
        extracted, strict = answers.extract_answer(read, finished), answers.strict_answer(text)
        strictly_right = strict in (problem.answer, *problem.accepted)
    outcome = _outcome(problem, extracted)
    return {
        "extracted": extracted,
        "correct": outcome == "correct",
        "strict_correct": strictly_right,
        "outcome": outcome,
    }


def _captured(pattern: str, text: str) -> str:
    """The first group of the last match, on one line."""
    groups = [match[1] for match in re.finditer(pattern, without_thinking(text))]
    return " ".join((groups[-1] or "").split()) if groups else ""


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
    if found is None and len(reader.affirmed(text)) > 1:
        return None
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
        """The same order as for numbers: marker, box, then the only choice that it names."""
        for _, line, is_formal in answers.markers(text):
            stated, found = self._stated(answers.BOX.sub(r"\1", line))
            is_placeholder = stated == "x" and not found
            if stated and not is_placeholder and (found or is_formal):
                return stated
            if _NO_CHOICE.match(line) and not self._mentions(line):  # "The answer is not listed."
                return None
        if boxes := answers.BOX.findall(text):
            return self._stated(boxes[-1])[0] or None
        if opening := self._opening(text.strip(), finished):
            return opening
        if not finished:
            return None
        if self._lettered and len(_OPENING_LETTER.findall(text)) > 1:  # it goes through the options
            text = _OPENING_LETTER.sub("", text)
        return self._singled_out(text) if self._has_choices or self._lettered else None

    def _opening(self, text: str, finished: bool) -> str | None:
        """The choice that a response starts with. It may go on to discuss the others."""
        first, *rest = (str(comparable(_unwrapped(line))) for line in text.split("\n"))
        is_whole_line = not rest if finished else bool(rest) and self.known.isdisjoint(rest)
        line = text.partition("\n")[0]
        if self._mentions(line) and self.affirmed(line) != [first]:  # "(A) is worse than (B)"
            first = str(comparable(line))
        if is_whole_line and first in self.known:
            return first
        # A lone "A" that was cut off may have been the start of a sentence.
        if not self._lettered or text == "A" or self._several.match(text):
            return None
        letters = [letter.lower() for letter in _OPENING_LETTER.findall(text)]
        if finished and len(letters) != 1:
            return None
        if not finished and (letters[:2] == ["a", "b"] or not _OPENING_LETTER.match(text)):
            return None
        option = re.sub(r"^\(?(\w)(?:[).:]| -)", r"\1", first)
        is_stated = option in self.known or option in self._with_text
        return letters[0] if is_stated or self.affirmed(text) == letters[:1] else None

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
        elif self._has_choices and (named := self._singled_out(clause)):
            return named, True
        return str(comparable(clause)), False

    def _names_several(self, line: str) -> bool:
        found = self._several.match(line)
        return bool(found and len(set(re.findall(r"\w+", found[0].lower()))) > 1)

    def _singled_out(self, text: str) -> str | None:
        """The only choice that a text affirms. A letter must be written as an option."""
        if len(affirmed := self.affirmed(text)) != 1:
            return None
        written = {found[found.lastindex or 0].lower() for found in _NAMED_LETTER.finditer(text)}
        return affirmed[0] if affirmed[0] in written or not self._lettered else None

    def _mentions(self, text: str) -> list[tuple[re.Match[str], str]]:
        if self._lettered:
            found = [(m, m[1].lower()) for m in _LONE_LETTER.finditer(_ARTICLE.sub("a ", text))]
        else:
            longest_first = "|".join(map(re.escape, sorted(self.known, key=len, reverse=True)))
            whole = rf"(?<!\w)(?!{_IN_A_NUMBER})(?:{longest_first})(?!\w|{_IN_A_NUMBER})"
            found = [(m, m[0]) for m in re.finditer(whole, str(comparable(text)))]
        return [(mention, value) for mention, value in found if value in self.known]

    def affirmed(self, text: str) -> list[str]:
        """The choices that a text names and does not go on to deny."""
        # "Yes or no" affirms neither.
        text = self._several.sub(lambda m: "some" if self._names_several(m[0]) else m[0], text)
        affirmed: dict[str, None] = {}
        for mention, value in self._mentions(text):
            text, (at, end) = mention.string, mention.span()
            denied = _DENIED_BEFORE.search(text[max(at - 80, 0) : at].rstrip("("))
            denied = denied or _DENIED_AFTER.match(text[end : end + 40].lstrip(")"))
            affirmed.pop(value, None)
            if not denied:
                affirmed[value] = None
            elif self.known in _OPPOSITES:
                affirmed = dict.fromkeys(self.known - {value})
        return list(affirmed)
