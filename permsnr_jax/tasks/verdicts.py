"""A judge's verdict: the letter of the better candidate, or a tie."""

import re

from permsnr_jax.tasks.answers import without_markup
from permsnr_jax.tasks.items import LETTERS, TIE
from permsnr_jax.tasks.thinking import without_thinking

_TIE = re.compile(r"(?:a )?(?:tie\b.*|draw)|equal|same|a? ?= ?b?|0")
_NAME = r"(?i:response|answer|output|assistant|candidate|option|model) "
_LETTER = r"""[A-Z](?: ?[>=]+ ?[A-Z])?|(?<=[("])[a-z]"""
_PICK = rf"(?:{_NAME})?\(?(?P<pick>(?i:(?:a )?tie)|{_LETTER})\)?(?![\w'-])"
_BETTER = r" is (?:\w+ly |much |far )?(?:the )?(?:better|best)(?: response| answer| one| overall)?"
# What may follow a verdict: the end of its sentence, a remark, or a reason without a "but".
_END = (
    r"""(?= *(?:[.!"}]|$|\([^()\n]*\)\W*$)|(?:,? (?:because|since|as|than)\b|: | - )"""
    r"(?![^.\n]*\b(?:but|however|although|though)\b))"
)
_SENTENCE = (
    r"(?:^[#> -]*|(?<=[.!] ))(?:(?:Therefore|Thus|So|Hence|Overall|In conclusion),? )?"
    r"(?:[Bb]ased on [^.\n]{1,150}?, |I (?:think|believe) (?:that )?)?"
)
_LABEL = r"(?i:(?:my |the )?(?:final |overall )?(?:verdict|winner|decision|better response))"
_CHOOSES = r"(?:I prefer|I choose|(?i:it's|it is|the (?:better|best) (?:response|one) is:?))"
_APART = r"(?:\.? *$|(?:\.|(?<=\))(?<!\(.\))| -|, because) )"  # from its reason, as in "B) It"

_LABELLED = (
    rf"""(?:{_SENTENCE}{_LABEL}(?::| is:?)|["']{_LABEL}["']:)"""
    rf"""\s*["'\[]*{_PICK}\]*(?:{_BETTER})?{_END}"""
)
# Code has [[1]] too, and a judge may repeat its instructions.
_BRACKETED = r"""\[\[(?P<pick>[^\[\]\n\d]{1,12}|\d(?=\]\]\W*\Z))\]\](?!"? (?:if|for|means)\b)"""
_SENTENCES = rf"{_SENTENCE}{_PICK}{_BETTER}{_END}", rf"{_SENTENCE}{_CHOOSES} {_PICK}{_END}"
_LAST_LINE = rf"^(?:(?i:(?:final )?answer): |.*\\boxed\{{)?{_PICK}\W*\Z", r"\A(?P<pick>[a-z])\.?\Z"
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
    """The only verdict that is labelled, or else bracketed, or else stated in a line or sentence.

    A judge discusses every candidate, so a letter that is merely named is no verdict.
    """
    text = without_markup(without_thinking(response)).strip()
    text = re.sub(r"( is:?) *\n+", r"\1 ", text)  # such a line only completes its sentence
    if not finished:  # its last words may be the start of anything
        text += "\nand" if response.endswith("\n") else " and"

    def found(*forms: str, at_start: bool = False) -> set[str]:
        verdicts = set()
        for match in (match for form in forms for match in re.finditer(form, text, re.M)):
            pick = re.sub(_NAME, "", match["pick"])
            is_other_letter = pick == LETTERS[candidates] and "[[" not in match[0]
            if not (is_other_letter or (at_start and match.start())):
                verdicts.add(verdict_of(pick, candidates))
        return set(filter(None, verdicts))

    closing = found(*_LAST_LINE)
    goes_through_them = len(found(_HEADING)) > 1 and not closing
    opening = set() if goes_through_them else found(_OPENING)
    stated = opening | found(*_SENTENCES, at_start=not finished) | closing
    verdicts = found(_LABELLED) or found(_BRACKETED) or stated
    return verdicts.pop() if len(verdicts) == 1 else None


def ends_on_verdict(pattern: str, response: str) -> bool:
    """Whether a pattern's last match is all that its sentence says, apart from a label or reason.

    Before its verdict, a judge discusses each candidate in the words that the pattern looks for.
    """
    text = without_thinking(response)
    *_, match = re.finditer(pattern, text)
    opens = re.search(rf"(?:{_SENTENCE}|:)\W*\Z", text[: match.start()], re.M)
    return bool(opens and re.match(rf"[\])*]*(?:{_BETTER})?{_END}", text[match.end() :], re.M))
