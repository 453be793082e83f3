"""Marking a response against its problem, whether the answer is a number or short text."""

import re
import unicodedata
from typing import Any

from permsnr_jax.tasks import answers
from permsnr_jax.tasks.problem import Answer, Problem

OUTCOMES = ("correct", "other_chain", "intermediate", "other", "unparsed")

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
    lines = map(str.strip, reversed(answers.without_thinking(text).splitlines()))
    return next((line[len("Answer: ") :] for line in lines if line.startswith("Answer: ")), None)


def _text_answer(problem: Problem, text: str, finished: bool) -> str | None:
    """The same order as for numbers: marker, box, then the last choice that a response names."""
    text = answers.without_markup(answers.without_thinking(text))
    known = [str(comparable(value)) for value in (problem.answer, *problem.choices)]
    for marker in reversed(list(answers.MARKER.finditer(text))):
        line = text[marker.end() :].lstrip().partition("\n")[0]
        stated, found = _stated_text(answers.BOX.sub(r"\1", line), known, bool(problem.choices))
        is_placeholder = stated == "x" and not found
        if stated and not is_placeholder and (found or marker["heading"] or marker["label"]):
            return stated
    if boxes := answers.BOX.findall(text):
        return _stated_text(boxes[-1], known, bool(problem.choices))[0] or None
    if not finished:
        return None
    if (whole := str(comparable(text))) in known:
        return whole
    named = _mentions(whole, known) if problem.choices else []
    return named[-1] if named else None


def _stated_text(line: str, known: list[str], has_choices: bool) -> tuple[str, bool]:
    """What a line states, and whether that is a known value."""
    whole = str(comparable(line))
    clause = str(comparable(re.split(r"[,;.]\s|\s\(|\s(?:since|because)\b", whole)[0]))
    for candidate in (whole, clause):
        if candidate in known:
            return candidate, True
    # With rivals to tell it from, a choice counts inside a phrase, if it is the only one there.
    named = set(_mentions(clause, known)) if has_choices else set()
    if len(named) == 1 and not re.search(r"\bnot\b|n't\b", clause):
        return named.pop(), True
    return clause, False


def _mentions(text: str, known: list[str]) -> list[str]:
    longest_first = "|".join(map(re.escape, sorted(known, key=len, reverse=True)))
    return re.findall(rf"(?<!\w)(?:{longest_first})(?!\w)", text)
