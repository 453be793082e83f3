"""Marking a response against its problem, whether the answer is a number or short text."""

import json
import re
import string
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from permsnr_jax.config.limits import MAX_ANSWER_CHARACTERS
from permsnr_jax.tasks import answers
from permsnr_jax.tasks.arguments import are_accepted
from permsnr_jax.tasks.calls import call_of, calls_in
from permsnr_jax.tasks.items import Items
from permsnr_jax.tasks.problem import Answer, Problem
from permsnr_jax.tasks.text_answers import QUOTES, TextReader, comparable, text_answer
from permsnr_jax.tasks.thinking import without_thinking
from permsnr_jax.tasks.verdicts import ends_on_verdict, stated_verdict, verdict_of

OUTCOMES = ("correct", "other_chain", "intermediate", "other", "unparsed")

_SENTENCE_END = re.compile(r"[\n\u3002\uff01\uff1f]|[.!?][\"')*]*\s|(?<!\d)[.!?][\"')*]*\Z")
_NO_KEY = "\ue000"  # a text that no response gives
# Chinese, Japanese and Thai put no space between words, and Korean none before a particle.
_SPACED = r"[^\W\u0e00-\u0eff\u3040-\u9fff\uac00-\ud7af]"
_WORD_EDGE = rf"(?:(?<!{_SPACED})|(?!{_SPACED}))"
_PUNCTUATION = re.compile(rf"(?!(?<=\d)[./]\d)[{re.escape(string.punctuation)}]")
_BETWEEN_WORDS = re.compile(rf"(?!(?<=\d)[./,]\d|(?<=\w)'(?!s\b)\w){_PUNCTUATION.pattern}")


def normalised(text: str, keep_articles: bool = False) -> str:
    """As SQuAD compares answers: in lower case, with no punctuation, articles or extra space.

    Unlike there, 2.5 is not 25, and "vitamin A" keeps its letter.
    """
    words = _PUNCTUATION.sub("", text.translate(QUOTES).lower()).split()
    letter = [words.pop()] if words[1:] and words[-1] == "a" else []
    return " ".join([w for w in words if keep_articles or w not in ("a", "an", "the")] + letter)


def mark_contained(
    problem: Problem, text: str, finished: bool, pattern: str | None = None
) -> dict[str, Any]:
    """As `mark`, for task.score=contains. Only a response that is an answer is strictly right."""
    line = _first_line(text, finished, pattern)
    response = normalised(line)
    # Without its punctuation, "Paris-based" or "1990-1995" would be one word.
    spaced = _BETWEEN_WORDS.sub(" ", line.translate(QUOTES))
    words = "\n".join([response, normalised(spaced), normalised(spaced, keep_articles=True)])
    keys = {normalised(str(key)): key for key in problem.right_answers}
    held = (form for form in keys if form and form in words)
    whole = f"(?<![./]){_WORD_EDGE}{{}}{_WORD_EDGE}(?![./])"
    found = next((keys[f] for f in held if re.search(whole.format(re.escape(f)), words)), None)
    return {
        "extracted": (response[:MAX_ANSWER_CHARACTERS] or None) if found is None else found,
        "correct": found is not None,
        "strict_correct": found is not None and response in keys,
        "outcome": "correct" if found is not None else "other" if response else "unparsed",
    }


def mark(problem: Problem, text: str, finished: bool, pattern: str | None = None) -> dict[str, Any]:
    """The scored fields of a row of responses.jsonl. `pattern` is task.pattern."""
    captured = _captured(pattern, text, finished) if pattern else None
    if pattern and captured and not finished and problem.items is Items.CANDIDATES:
        captured = captured if ends_on_verdict(pattern, text) else ""
    extracted = _extracted(problem, text, finished, captured)
    outcome = _outcome(problem, extracted)
    correct = outcome == "correct"
    asks_for_line = problem.items is not Items.CANDIDATES
    strict = _is_strictly_right(problem, text) if asks_for_line else correct
    return {
        "extracted": extracted,
        "correct": correct if problem.right_answers else None,
        "strict_correct": strict if problem.right_answers else None,
        "outcome": outcome,
    }


def mark_calls(
    problem: Problem, text: str, finished: bool, pattern: str | None, stated: Sequence[Any] = ()
) -> dict[str, Any]:
    """As `mark`, where tools move. `stated` are the calls that a server gave apart from the text.

    Several functions are one answer, whatever the order of their calls.
    """
    calls = [call_of(call["name"], call["arguments"], problem.choices) for call in stated]
    if not calls and not pattern:
        calls = calls_in(text, problem.choices)
    elif not calls and pattern and (name := _captured(pattern, text, finished)):
        calls = [call_of(name, None, problem.choices)]
    extracted = " + ".join(sorted({call.name for call in calls})) or None
    outcome = _outcome(problem, extracted)
    correct = outcome == "correct" if problem.right_answers else None
    marks = {
        "extracted": extracted,
        "correct": correct,
        "strict_correct": correct,
        "outcome": outcome,
    }
    given = sorted((c.arguments for c in calls if c.arguments is not None), key=_canonical)
    is_read = bool(calls) and len(given) == len(calls)
    arguments: dict[str, Any] = {
        "arguments": (given if given[1:] else given[0]) if is_read else None
    }
    if problem.accepted_arguments:
        wanted = json.loads(problem.accepted_arguments)
        fits = (any(are_accepted(one, accepted) for one in given) for accepted in wanted)
        arguments["arguments_correct"] = bool(
            correct and is_read and len(given) == len(wanted) and all(fits)
        )
    return marks | arguments


def _canonical(arguments: dict[str, Any]) -> str:
    return json.dumps(arguments, sort_keys=True)


def without_key(
    problem: Problem, text: str, finished: bool, score: str, pattern: str | None
) -> Answer | None:
    """The answer as a program would read it that has no key, or else the response's first line."""
    stated = None
    if score != "contains":
        keyless = replace(problem, answer=None, accepted=())
        stated = _extracted(
            keyless, text, finished, _captured(pattern, text, finished) if pattern else None
        )
    return (normalised(_first_line(text, finished, pattern)) or None) if stated is None else stated


def _first_line(text: str, finished: bool, pattern: str | None) -> str:
    if pattern:
        return _captured(pattern, text, finished)
    line, line_break, _ = without_thinking(text).lstrip().partition("\n")
    return line.strip() if finished or line_break else ""


def _extracted(problem: Problem, text: str, finished: bool, captured: str | None) -> Answer | None:
    if problem.items is Items.CANDIDATES:
        if captured is None:
            return stated_verdict(text, len(problem.lines), finished)
        return verdict_of(captured, len(problem.lines))
    text = text if captured is None else f"Answer: {captured}"
    if not (known := (*problem.right_answers, *problem.choices)):
        return _open_answer(problem, text, finished)
    read = text_answer if isinstance(known[0], str) else _number_answer
    return read(problem, text, finished)


def _open_answer(problem: Problem, text: str, finished: bool) -> Answer | None:
    """With no key or choices, the answer's type is unknown, so only a marked answer is taken."""
    stated = text_answer(replace(problem, answer=_NO_KEY), text, finished)
    is_text = stated is not None and not re.match(r"(?:\w+ ?= ?)?\W*\d", stated)
    number = None if is_text else answers.extract_answer(text, finished=False)
    return stated if number is None else number


def _is_strictly_right(problem: Problem, text: str) -> bool:
    if not isinstance(problem.answer, str):
        return answers.strict_answer(text) in problem.right_answers
    keys = [str(key).casefold() for key in problem.right_answers]
    keys += [key[1] for key in keys if re.fullmatch(r"\([a-z]\)", key)]
    return (stated := _strict_text(text)) is not None and stated.casefold() in keys


def _captured(pattern: str, text: str, finished: bool) -> str:
    """The first group that took part in the last match, on one line.

    In a sentence that was cut off, a match may only name what the response is discussing.
    """
    text = without_thinking(text)
    matches = list(re.finditer(pattern, text))
    if not matches or not (finished or _SENTENCE_END.search(text, matches[-1].end() - 1)):
        return ""
    return " ".join(next(filter(None, matches[-1].groups()), "").split())


def _number_answer(problem: Problem, text: str, finished: bool) -> Answer | None:
    """Among a file's choices, a number that nothing marks must be the only one affirmed."""
    found = answers.extract_answer(text, finished)
    if problem.items is Items.RULES or found not in problem.choices or not finished:
        return found
    if answers.extract_answer(text, finished=False) is not None:
        return found
    worded = replace(problem, answer=str(found), choices=tuple(map(str, problem.choices)))
    reader = TextReader(worded)
    part = answers.own_part(text, lambda _: True)
    return found if reader.affirmed(part) == [str(found)] or not reader.mentions(part) else None


def _outcome(problem: Problem, extracted: Answer | None) -> str:
    if extracted is None:
        return "unparsed"
    kinds = {
        "correct": problem.right_answers,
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
