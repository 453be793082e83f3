"""A record's options, and which of them its key names."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from permsnr_jax.tasks.cells import Fault, Label, items_of, text_of, unpacked
from permsnr_jax.tasks.columns import KEYS, Columns
from permsnr_jax.tasks.problem import LETTERS
from permsnr_jax.tasks.scoring import UNDECIDED, comparable

_LABELLED = re.compile(r"[(\[]?([A-Za-z]|\d\d?(?!\.\d|:))[)\].:]\s*(\S.*)", re.S)
_BY_PLACE = re.compile(
    r"\b(?:the|of|options?|answers?|choices?|listed|mentioned) (?:above|below|foregoing)\W*$"
    r"|\b(?:all|none|both|neither|any|either) (?:of )?(?:the )?(?:above|below|preceding)\b"
    r"|\b(?:first|second|last|previous)(?: two| three)? (?:option|answer|choice)s?\b",
    re.I,
)


@dataclass(frozen=True)
class Options:
    listed: list[str]  # as the file has them
    texts: list[str]  # without their labels
    labels: list[str]  # the file's own, if it has any
    untouched: list[Any]  # with their spacing, and any further keys

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "Options":
        value, labels = unpacked(fields.get("choices") or [], "choices"), fields.get("labels")
        if isinstance(value, dict) and "text" in value:
            value, labels = value["text"], value.get("label")
        elif isinstance(value, dict):
            value, labels = list(value.values()), list(value)
        elif isinstance(value, list) and all(isinstance(each, dict) for each in value):
            labels = [each.get("label") for each in value]
        listed = items_of(value, "choices")
        while listed and not listed[-1]:  # a table has as many columns as its longest row needs
            listed.pop()
        if not all(listed):
            raise Fault("<choices> has an empty option before another; fill it in, or remove it")
        labels = items_of(labels, "choices")[: len(listed)] if isinstance(labels, list) else []
        texts, count = listed, len(listed)
        sequences = list(LETTERS[:count]), [str(number + 1) for number in range(count)]
        while len(texts) > 1 and all(parts := list(map(_LABELLED.fullmatch, texts))):
            if (own := [part[1].upper() for part in parts if part]) not in sequences:
                break
            texts, labels = [part[2] for part in parts if part], labels if any(labels) else own
        untouched = value[:count] if isinstance(value, list) else listed
        return cls(listed, texts, labels if all(labels) else [], untouched)

    def readings(self, key: Any) -> dict[str, int | None]:
        """The option that the key names, in each way of reading it."""
        stated, count = text_of(key, "answer"), len(self.texts)
        bare = re.sub(r"^[(\[]?(\w{1,2})[)\].]?$", r"\1", stated).upper()
        number = int(float(stated)) if re.fullmatch(r"\d{1,3}(?:\.0+)?", stated, re.ASCII) else -1
        labels, letters = [label.upper() for label in self.labels], list(LETTERS[:count])
        return {
            "label": _only(i for i, label in enumerate(labels) if label in (bare, str(number))),
            "letter": letters.index(bare) if bare in letters else None,
            "text": self._by_text(stated),
            "index": number if 0 <= number < count else None,
            "place": number - 1 if 1 <= number <= count else None,
        }

    @property
    def are_letters(self) -> bool:
        return sorted(text.upper() for text in self.listed) == list(LETTERS[: len(self.listed)])

    @property
    def refer_to_places(self) -> bool:
        """An option such as "Both A and B" would turn false in another place."""
        own = "|".join(map(re.escape, self.labels or LETTERS[: len(self.texts)]))
        one = rf"[(\[]?(?:{own})[)\]]?"
        several = rf"(?<![\w'-]){one}(?:,? (?:and|or|nor|&|but not) |, ?){one}(?![\w'-])"
        naming = re.compile(rf"{several}|\b(?:option|answer|choice)s? {one}(?![\w'])", re.I)
        return any(_BY_PLACE.search(text) or naming.search(text) for text in self.texts)

    def _by_text(self, stated: str) -> int | None:
        def loose(text: str) -> object:
            if re.fullmatch(r"[-+]?\d{1,15}(?:\.\d{1,15})?", text, re.ASCII):
                return float(text)
            return comparable(text)

        def undecided(text: str) -> object:
            return comparable(text) in UNDECIDED or text

        for form in (str, loose, undecided):
            for texts in (self.listed, self.texts):
                if (
                    found := _only(i for i, t in enumerate(texts) if form(t) == form(stated))
                ) is not None:
                    return found
        return None


def _only(indices: Iterable[int]) -> int | None:
    return found[0] if len(found := list(indices)) == 1 else None


class KeyReader:
    """A key may be a label, a letter, an option's text or an index. The whole file decides."""

    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        self._fitting = {"letter", "text", "index", "place"}  # the readings that suit every record
        self._disagreeing: set[str] = set()  # those that somewhere differ from the text
        self._all_counts = self._all_letters = True

    def observe(self, options: Options, key: Any) -> None:
        found = options.readings(key)
        if found["label"] is None:
            self._fitting -= {name for name, index in found.items() if index is None}
            self._disagreeing |= {name for name in found if found[name] != found["text"]}
            self._all_counts &= bool(re.fullmatch(r"-?\d{1,2}(?:\.0+)?", text_of(key, "answer")))
        self._all_letters &= options.are_letters

    def index(self, options: Options, role: str, key: Any) -> tuple[int, bool]:
        """The right option, and whether the key names it by its text."""
        found = options.readings(
            key.number if role == "answer_index" and isinstance(key, Label) else key
        )
        if role == "answer_index":
            if found["index"] is None:
                last = len(options.texts) - 1
                raise Fault(f"<answer_index> must be a whole number from 0 to {last}")
            return found["index"], False
        reading = "text" if role == "answer_text" else self._reading(found, key)
        if (index := found[reading]) is None:
            raise Fault(f"<choices> must hold the answer, and <{role}> names none of them")
        return index, reading == "text"

    def _reading(self, found: dict[str, int | None], key: Any) -> str:
        as_index, as_text = (self._columns.setting(role, replaces="answer") for role in KEYS[1:])
        if found["label"] is not None:
            return "label"
        if self._all_letters or (isinstance(key, Label) and "letter" not in self._fitting):
            return "text"
        if "letter" in self._fitting:
            return "letter"
        could_count = self._fitting & self._disagreeing & {"index", "place"}
        if self._all_counts and (could_count or "text" not in self._fitting):
            raise Fault(
                f"<answer> is a number, which may count the options or be one; for an index from "
                f"0 set {as_index}, and for an option's text set {as_text}"
            )
        if "text" in self._fitting or found["letter"] is None:
            return "text"
        if found["text"] not in (None, found["letter"]):
            raise Fault(
                "<answer> is one option's letter and another's text; give every key as a letter, "
                f"or every key as text with {as_text}"
            )
        return "letter"
