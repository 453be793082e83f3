"""English text, cut into sentences where the cuts are certain."""

import re

from permsnr_jax.tasks.cells import Skip

_LONGEST = 2000  # characters in a sentence, which also bounds the time
_IN_DOUBT = "whose sentences cannot be told apart for certain"
_ENDING = re.compile(r"""([.?!]{1,9})(["'\u201d\u2019)\]]{0,9})\s+|\n\s*""")
_TITLES = re.compile(r"Mr|Mrs|Ms|Mx|Dr|Prof|Mt|Rev|Sgt|Capt|Gen|Sen|Gov|vs|cf|approx|e\.g|i\.e")
_ABBREVIATIONS = re.compile(  # at the end of a text
    r"(?:\b(?:(?:[A-Za-z]\.)+[A-Za-z]|Ph\.D|St|Jr|Sr|Inc|Ltd|Co|Corp|Ave|Rd|etc|et al|sq|ft|lbs|oz)"
    r"|\d ?(?:lbs?|oz|ft|in|hrs?|mins?|sec|tsp|tbsp|gal|am|pm))$"
)
_BEFORE_NUMBERS = re.compile(r"No|Fig|Rs|Jan|Feb|Aug|Sept?|Oct|Nov|Dec")
_OPENERS = re.compile(  # words that start a sentence, and follow no initial or abbreviation
    r"(?:He|She|It|They|We|You|His|Her|Their|The|This|That|These|There|An?|Each|Every|All|If|In|On"
    r"|At|For|After|Then|But|So|How|What|Who|Which|When|Where|Why|Is|Are|Does|Do|Find)\b(?!\.)"
)
_REMARK = re.compile(r"\(.*\)\W*|(?:Round|Express|Give|Write|Answer|Note|Assume|Ignore)\b.*", re.S)


def sentences(text: str) -> list[str]:
    found = []
    start = 0
    names = set(re.findall(r"\b[B-HJ-Z]\b(?!\.)", text))  # capitals that are surely no initials
    for ending in _ENDING.finditer(text):
        if ending.start() - start > _LONGEST:
            raise Skip(_IN_DOUBT)
        if _is_cut(text, start, ending, names):
            found.append(text[start : ending.end()].strip())
            start = ending.end()
    if _is_open(text[start:]):
        raise Skip(_IN_DOUBT)
    return [sentence for sentence in (*found, text[start:].strip()) if sentence]


def question_start(found: list[str]) -> int:
    """The question stays in its place, with any remarks that follow it."""
    last = len(found) - 1
    while last > 0 and _REMARK.fullmatch(found[last]):
        last -= 1
    return next((index for index, sentence in enumerate(found) if sentence.endswith("?")), last)


def _is_open(text: str) -> bool:
    unmatched = (text.count(a) > text.count(b) for a, b in ("()", "\u201c\u201d"))
    return any(unmatched) or len(re.findall(r'(?<!\d)"|"(?=[.,?!]?$)', text.strip())) % 2 == 1


def _is_cut(text: str, start: int, ending: re.Match[str], names: set[str]) -> bool:
    before, after = text[start : ending.start()], text[ending.end() : ending.end() + 40]
    after = after.lstrip("\"'(\u201c")
    word = re.split(r"""[\s("\u201c]""", before[-40:])[-1]
    if _is_open(text[start : ending.end()]) or _TITLES.fullmatch(word):
        return False
    if not ending[1]:  # a line break, which may only wrap a sentence
        return not after[:1].islower()
    if ending[1][-1] != ".":
        return not (ending[2] and after[:1].islower())
    # A number alone is that of an item in a list.
    if before.isdigit() or (_BEFORE_NUMBERS.fullmatch(word) and after[:1].isdigit()):
        return False
    is_name = re.match(r"[a-z]\d*\b(?!\.)|[A-Z]\d*\b(?!\.)", after)  # as of a variable
    if _ABBREVIATIONS.search(before[-40:]) or len(ending[1]) > 1:
        if after[:1].islower():
            return False
        certain = bool(_OPENERS.match(after))
    elif re.fullmatch("[A-Z]", word):
        certain = bool(is_name or word in names or _OPENERS.match(after))
    else:
        is_sloppy = text[:1].islower() or _OPENERS.match(after.capitalize())
        certain = bool(not after[:1].islower() or is_name or is_sloppy)
    if not certain:
        raise Skip(_IN_DOUBT)
    return True
