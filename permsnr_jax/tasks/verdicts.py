"""A judge's verdict: the letter of the better candidate, or a tie."""

import re

from permsnr_jax.tasks.answers import without_markup
from permsnr_jax.tasks.items import LETTERS, TIE
from permsnr_jax.tasks.thinking import without_thinking

_TIE = re.compile(r"(?:a )?(?:tie\b.*|draw)|equal|same|a? ?= ?b?|0")
_NAME = r"(?i:response|answer|output|assistant|candidate|option|model) "
_PICK = rf"(?:{_NAME})?\(?(?P<pick>(?i:(?:a )?tie)|[A-Z](?:[>=]+[A-Z])?|(?<=\()[a-z])\)?(?![\w'-])"
_BETTER = r" is (?:\w+ly |much |far )?(?:the )?(?:better|best)(?: response| answer| one| overall)?"
_END = r"""(?= *(?:[.!"}]|$)| [(-]|,? (?:because|since|as|than)\b)"""
_SENTENCE = (
    r"(?:^|(?<=[.!] ))(?:(?:Therefore|Thus|So|Hence|Overall|In conclusion),? )?"
    r"(?:[Bb]ased on [^.\n]{1,150}?, )?"
)
_CHOOSES = r"(?:I prefer|I choose|(?i:it's|it is|the (?:better|best) (?:response|one) is:?))"
_APART = r"(?:\.? *$|(?:\.|(?<=\))(?<!\(.\))| -) )"  # from the words that follow, as in "B) It"

_LABELLED = rf"""(?i:verdict|winner)["']?(?::| is:?)\s*["'\[]*{_PICK}\]*(?:{_BETTER})?{_END}"""
_BRACKETED = r"\[\[(?P<pick>[^\[\]\n\d]{1,12}|\d(?=\]\]\W*\Z))\]\]"  # code has [[1]] too
_SENTENCES = rf"{_SENTENCE}{_PICK}{_BETTER}{_END}", rf"{_SENTENCE}{_CHOOSES} {_PICK}{_END}"
_LAST_LINE = rf"^(?:Answer: |.*\\boxed\{{)?{_PICK}\W*\Z", r"\A(?P<pick>[a-z])\.?\Z"
_OPENING = rf"\A(?:Answer: )?{_PICK}{_APART}"
_HEADING = rf"(?:^|(?<=\. )){_PICK}(?::|{_APART})"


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
    """The last labelled or else bracketed verdict, or the only one that a line or sentence states.

    A judge discusses every candidate, so a letter that is merely named is no verdict.
    """
    text = without_markup(without_thinking(response)).strip()
    if not finished:  # its last words may be the start of anything
        text += "\nand" if response.endswith("\n") else " and"

    def found(*forms: str, at_start: bool = False) -> list[str]:
        matches = (match for form in forms for match in re.finditer(form, text, re.M))
        picks = (re.sub(_NAME, "", m["pick"]) for m in matches if not (at_start and m.start()))
        return list(filter(None, (verdict_of(pick, candidates) for pick in picks)))

    if declared := found(_LABELLED) or found(_BRACKETED):
        return declared[-1]
    closing = found(*_LAST_LINE)
    goes_through_them = len(set(found(_HEADING))) > 1 and not closing
    opening = [] if goes_through_them else found(_OPENING)
    stated = {*opening, *found(*_SENTENCES, at_start=not finished), *closing}
    return stated.pop() if len(stated) == 1 else None


def ends_on_verdict(pattern: str, response: str) -> bool:
    """Whether a pattern's last match is all that its sentence says, apart from a label or reason.

    Before its verdict, a judge discusses each candidate in the words that the pattern looks for.
    """
    text = without_thinking(response)
    *_, match = re.finditer(pattern, text)
    opens = re.search(rf"(?:{_SENTENCE}|:)\W*\Z", text[: match.start()], re.M)
    return bool(opens and re.match(rf"[\])*]*(?:{_BETTER})?{_END}", text[match.end() :], re.M))
