"""Options that refer to the others, such as "Both A and B", and so cannot be moved."""

import functools
import re
import tomllib
from collections.abc import Sequence
from importlib import resources

from permsnr_jax.tasks.items import LETTERS

_WORDING = tomllib.loads(resources.files(__package__).joinpath("fixed.toml").read_text("utf-8"))
_PHRASES = [phrase for language in _WORDING["phrases"].values() for phrase in language]
_PHRASES += [
    rf"^(?:{amount})(?:(?: \S+){{0,3}} (?:{pointer})(?: \S+){{0,3}})?\W*$"
    for amount, pointer in _WORDING["words"].values()
]
# Anchored phrases are matched separately, because a search would try them at every character.
_OPENING = re.compile("|".join(p for p in _PHRASES if p.startswith("^")), re.I)
_INSIDE = re.compile("|".join(p for p in _PHRASES if not p.startswith("^")), re.I)


def refer_to_others(texts: Sequence[str], labels: Sequence[str], pattern: str | None) -> bool:
    """`pattern` is task.fixed."""
    if pattern is not None:
        return bool(pattern) and any(re.search(pattern, text) for text in texts)
    letters = LETTERS[: len(texts)]  # a writer may use these, whatever the file's labels are
    finders = _OPENING.match, _INSIDE.search, _naming(*labels).search, _naming(*letters).search
    return any(find(text) for text in texts for find in finders)


@functools.lru_cache(256)
def _naming(*labels: str) -> re.Pattern[str]:
    """Finds the labels of two options side by side, or of one that is called an option."""
    label = rf"[(\[]?(?:{'|'.join(map(re.escape, labels))})[)\]]?"
    joint = rf"\.?,? (?:{_WORDING['conjunctions']}) |, ?| ?{_WORDING['particles']} ?"
    inside_word = r"[0-9A-Za-z\xc0-\u024f_'-]"
    several = rf"(?<!{inside_word}){label}(?:{joint}){label}(?!{inside_word})"
    return re.compile(rf"{several}|\b(?:option|answer|choice)s? {label}(?![\w'])", re.I)
