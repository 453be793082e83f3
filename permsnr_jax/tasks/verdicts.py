"""A judge's verdict: the letter of the better candidate, or a tie."""

import re

from permsnr_jax.tasks.answers import without_markup
from permsnr_jax.tasks.items import LETTERS, TIE
from permsnr_jax.tasks.thinking import without_thinking

_TIE = re.compile(r"(?:a )?(?:tie\b.*|draw)|equal|same|a? ?= ?b?|0")
_NAME = r"(?:(?i:response|answer|output|assistant|candidate|option) )"
_VERDICT = r"((?i:(?:a )?tie)\b|[A-Z]\b|\([A-Za-z]\))"
_IS_BETTER = r" is (?:the )?(?:better|best)\b"
_DECLARED = re.compile(
    r"\[\[([^\[\]\n]{1,9})\]\]"
    rf"|(?i:verdict|answer|winner)(?::| is:?)\s*{_NAME}?{_VERDICT}(?= *(?:[.!]|$)|{_IS_BETTER})",
    re.M,
)
_OPENING = re.compile(
    rf"{_NAME}?{_VERDICT}\W*\Z|([a-z])\.?\Z|{_NAME}?{_VERDICT}[.)]? *\n"
    rf"(?!(?s:.*)^{_NAME}?\(?[A-Z]\)?\W*$)",  # unless it is the first of several headings
    re.M,
)
_OPENS_WITH_BETTER = re.compile(rf"{_NAME}?{_VERDICT}{_IS_BETTER}\.")
_IN_PASSING = re.compile(
    rf"(?<!if )(?<!If )(?<!whether )(?:{_NAME}|^){_VERDICT}{_IS_BETTER}"
    rf"|\bI (?:prefer|choose) {_NAME}?{_VERDICT}(?![ ,]+or\b)|\b[Ii]t(?:'s| is) (a tie)\b"
    rf"|(?:better|best) (?:{_NAME}|one )is:? {_NAME}?{_VERDICT}(?![ ,]+or\b)"
)


def verdict_of(word: str, candidates: int) -> str | None:
    """From a spelling such as b, 2, B>A or tie. The label after the last candidate's is a tie."""
    word = word.strip(" \t\n.()[]*\"'").lower()
    if _TIE.fullmatch(word):
        return TIE
    word = re.sub(r"^([a-z]) ?>+ ?[a-z]$|^model_([a-z])$", r"\1\2", word)
    verdicts = [*LETTERS[:candidates], TIE]
    for place, verdict in enumerate(verdicts):
        if word in (LETTERS[place].lower(), str(place + 1)):
            return verdict
    return None


def stated_verdict(response: str, candidates: int, finished: bool) -> str | None:
    """The last declared verdict, else one that opens the response, else the only one in passing.

    A judge discusses every candidate, so a letter that is merely named is no verdict.
    """
    text = without_markup(without_thinking(response)).strip()
    found = list(_DECLARED.finditer(text))[-1:]
    if not found and (opening := _OPENING.match(text if finished else f"{text} cut")):
        found = [opening]
    if not found and (finished or _OPENS_WITH_BETTER.match(text)):
        found = list(_IN_PASSING.finditer(text))
    verdicts = {verdict_of(match[match.lastindex or 0], candidates) for match in found}
    return verdicts.pop() if len(verdicts) == 1 else None
