"""Finding the answer in a response, where it is a letter, a label or short text."""

import functools
import re
import unicodedata
from dataclasses import replace
from typing import Any

from permsnr_jax.tasks import answers
from permsnr_jax.tasks.problem import Answer, Problem

UNDECIDED = {"uncertain", "unknown"}  # data sets use the two for one label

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
_ALTERNATIVE = re.compile(r"\bor(?: \w+)? \(?$", re.I)
_FURTHER_ITEM = re.compile(r"(?:[,;]|\band)(?: the)? \(?$", re.I)
QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")


@functools.lru_cache(1 << 17, typed=True)
def comparable(answer: Answer | None) -> Any:
    """Text without its case, spacing, markup and enclosing punctuation."""
    if not isinstance(answer, str):
        return answer
    text = answers.without_markup(unicodedata.normalize("NFKC", answer).translate(QUOTES))
    text = " ".join(text.casefold().split()).rstrip(" .,;:!\"'").lstrip("\"'")
    return re.sub(r"^[(\[]([a-z])[)\]]$", r"\1", text)


def text_answer(problem: Problem, text: str, finished: bool) -> str | None:
    reader = TextReader(problem)
    if len(undecided := reader.known & UNDECIDED) == 1:
        text = re.sub(rf"\b(?:{'|'.join(UNDECIDED)})\b", undecided.pop(), text, flags=re.I)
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
    named = text_answer(worded, text, finished)
    return str(by_text[named]).lower() if named in by_text else found


def _unwrapped(line: str) -> str:
    """The value in brackets that a line starts with, or in the rest of a JSON object."""
    return found[found.lastindex or 0] if (found := _WRAPPED.match(line)) else line


def _without_bracket(option: str) -> str:
    return re.sub(r"^\(?(\w)(?:[).:]| -)", r"\1", option)


class TextReader:
    def __init__(self, problem: Problem) -> None:
        values = *problem.right_answers, *problem.choices
        self.known = {str(comparable(value)) for value in values}
        letters = (str(letter).lower() for letter in problem.choices)
        self._options = dict(zip(letters, problem.options, strict=False))
        self._with_text = {
            str(comparable(f"{letter} {option}")): letter
            for letter, option in self._options.items()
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
        for marker, boxed_line, is_formal in answers.markers(text):
            stated, found = self._stated(line := answers.BOX.sub(r"\1", boxed_line))
            if self._offers_several(line, stated) or self._opens_list(text, marker.end()):
                return None
            is_placeholder = stated == "x" and not found
            if stated and not is_placeholder and (found or is_formal):
                return stated
            if _NO_CHOICE.match(line) and not self.mentions(line):  # "The answer is not listed."
                return None
        if boxes := answers.BOX.findall(text):
            stated = self._stated(boxes[-1])[0]
            line = text[text.rfind("\n", 0, text.rfind("\\boxed")) + 1 :].partition("\n")[0]
            rivals = {self._stated(box)[0] for box in answers.BOX.findall(line)} & self.known
            return None if len(rivals) > 1 else stated or None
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
        if self.mentions(line) and self.affirmed(line) != [first]:  # "(A) is worse than (B)"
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
        option = _without_bracket(first)
        is_stated = option in self.known or option in self._with_text
        return letters[0] if is_stated or self.affirmed(text) == letters[:1] else None

    def _stated(self, line: str) -> tuple[str, bool]:
        """What a line states, and whether that is a known value."""
        whole = str(comparable(line))
        clause = _CLAUSE_END.split(line)[0]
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

    def _offers_several(self, line: str, stated: str) -> bool:
        """As in "B, or maybe C". An option's own text may name others."""
        if not (self._has_choices or self._lettered) or str(comparable(line)) in self.known:
            return False
        if option := self._options.get(stated):
            line = re.sub(re.escape(option), "", line, count=1, flags=re.I)
        if self._names_several(line.lstrip("[{\"' ")):
            return True
        mentions = self.mentions(line)
        affirmed = self.affirmed(line)
        for mention, value in mentions[1:]:
            before, after = mention.string[: mention.start()], mention.string[mention.end() :]
            is_listed = _FURTHER_ITEM.search(before) and re.match(r"\)|\W*$", after)
            is_rival = value != mentions[0][1] and {value, mentions[0][1]} <= {*affirmed}
            if is_rival and (is_listed or _ALTERNATIVE.search(before)):
                return True
        return False

    def _opens_list(self, text: str, start: int) -> bool:
        """Whether the next two lines are two choices and nothing else."""
        lines = (line.lstrip("-\u2022 ") for line in text[start:].lstrip().split("\n", 2)[:2])
        items = {_without_bracket(str(comparable(line))) for line in lines}
        return len({self._with_text.get(item, item) for item in items} & self.known) > 1

    def _names_several(self, line: str) -> bool:
        found = self._several.match(line)
        return bool(found and len(set(re.findall(r"\w+", found[0].lower()))) > 1)

    def _singled_out(self, text: str) -> str | None:
        """The only choice that a text affirms. A letter must be written as an option."""
        if len(affirmed := self.affirmed(text)) != 1:
            return None
        written = {found[found.lastindex or 0].lower() for found in _NAMED_LETTER.finditer(text)}
        return affirmed[0] if affirmed[0] in written or not self._lettered else None

    def mentions(self, text: str) -> list[tuple[re.Match[str], str]]:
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
        for mention, value in self.mentions(text):
            text = mention.string
            at, end = mention.span()
            denied = _DENIED_BEFORE.search(text[max(at - 80, 0) : at].rstrip("("))
            denied = denied or _DENIED_AFTER.match(text[end : end + 40].lstrip(")"))
            affirmed.pop(value, None)
            if not denied:
                affirmed[value] = None
            elif self.known in _OPPOSITES:
                affirmed = dict.fromkeys(self.known - {value})
        return list(affirmed)
