"""A record's options, and which of them its key names."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from permsnr_jax.tasks.cells import Fault, Label, Skip, items_of, text_of, unpacked
from permsnr_jax.tasks.columns import KEYS, Columns
from permsnr_jax.tasks.items import LETTERS
from permsnr_jax.tasks.text_answers import UNDECIDED, comparable

_LABELLED = re.compile(r"[(\[]?([A-Za-z]|\d\d?(?!\.\d|:))[)\].:]\s*(\S.*)", re.S)
_LOOSELY_LABELLED = re.compile(r"[(\[]?([A-Z])[)\].:?\s]\s*(\S.*)", re.S)
COUNTS = {"answer_index": ("index", 0), "answer_number": ("place", 1)}  # reading, first number


@dataclass(frozen=True)
class Options:
    listed: list[str]  # as the file has them
    texts: list[str]  # without their labels
    labels: list[str]  # the file's own, if it has any
    untouched: list[Any]  # with their spacing, and any further keys

    @classmethod
    def of(cls, fields: dict[str, Any], in_labelled_file: bool = False) -> "Options":
        """Reads a record's options, and takes their labels off.

        Unless the file labels its options, leading letters count as labels only if they run A, B,
        C in order, so that an option such as "C. elegans" keeps its letter.
        """
        value = unpacked(fields.get("choices") or [], "choices")
        labels = fields.get("labels")
        if isinstance(value, dict) and "text" in value:
            value, labels = value["text"], value.get("label")
        elif isinstance(value, dict):
            value, labels = list(value.values()), list(value)
        elif isinstance(value, list) and all(isinstance(option, dict) for option in value):
            labels = [option.get("label") for option in value]
        listed = items_of(value, "choices")
        while listed and not listed[-1]:  # a table has as many columns as its longest row needs
            listed.pop()
        if not all(listed):
            raise Fault("<choices> has an empty option before another; fill it in, or remove it")
        labels = items_of(labels, "choices")[: len(listed)] if isinstance(labels, list) else []
        texts = listed
        count = len(listed)
        if in_labelled_file:
            written, texts = _split(listed, _LABELLED, sorted)
            if not written:
                written, texts = _split(listed, _LOOSELY_LABELLED, sorted)
            if not written and count > 1 and any(map(_LABELLED.fullmatch, listed)):
                raise Skip("with a slip in its options' letters")
            labels = labels if any(labels) else written
        while (parts := _split(texts, _LABELLED, list))[0]:  # some files letter them twice
            labels = labels if any(labels) else parts[0]
            texts = parts[1]
        untouched = value[:count] if isinstance(value, list) else listed
        return cls(listed, texts, labels if all(labels) else [], untouched)

    def readings(self, key: Any) -> dict[str, int | None]:
        """The option that the key names, in each way of reading it."""
        stated = text_of(key, "answer")
        count = len(self.texts)
        bare = re.sub(r"^[(\[]?(\w{1,2})[)\].]?$", r"\1", stated).upper()
        number = int(float(stated)) if re.fullmatch(r"\d{1,3}(?:\.0+)?", stated, re.ASCII) else -1
        labels = [label.upper() for label in self.labels]
        letters = list(LETTERS[:count])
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


def _split(
    texts: list[str], form: re.Pattern[str], arranged: Callable[[list[str]], list[str]]
) -> tuple[list[str], list[str]]:
    """The labels that the texts start with, if they count from A or 1, and what follows them."""
    parts = list(filter(None, map(form.fullmatch, texts)))
    labels = [part[1].upper() for part in parts]
    count = len(texts)
    sequences = list(LETTERS[:count]), [str(number + 1) for number in range(count)]
    if len(parts) == count > 1 and arranged(labels) in map(arranged, sequences):
        return labels, [part[2] for part in parts]
    return [], texts


def _only(indices: Iterable[int]) -> int | None:
    return found[0] if len(found := list(indices)) == 1 else None


class KeyReader:
    """A key may be a label, a letter, an option's text or an index. The whole file decides."""

    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        self._fitting = {"letter", "text", "index", "place"}  # the readings that suit every record
        self._disagreeing: set[str] = set()  # those that somewhere differ from the text
        self._all_counts = self._all_letters = True
        self._certain: set[str] = set()  # of label and text, those that alone suit some key

    def observe(self, options: Options, key: Any) -> None:
        found = options.readings(key)
        if len(suited := {name for name in ("label", "text") if found[name] is not None}) == 1:
            self._certain |= suited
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
        if role in COUNTS:
            reading, first = COUNTS[role]
            if (index := found[reading]) is None:
                (other,) = COUNTS.keys() - {role}
                raise Fault(
                    f"<{role}> must be a whole number from {first} to "
                    f"{first + len(options.texts) - 1}; if the file counts from {1 - first}, set "
                    f"{self._columns.setting(other, replaces=role)}"
                )
            return index, False
        reading = "text" if role == "answer_text" else self._reading(found, key)
        if (index := found[reading]) is None:
            raise Fault(f"<choices> must hold the answer, and <{role}> names none of them")
        return index, reading == "text"

    def _reading(self, found: dict[str, int | None], key: Any) -> str:
        as_index, as_number, as_text = (
            self._columns.setting(role, replaces="answer") for role in KEYS[1:]
        )
        if found["label"] is not None:
            if found["text"] in (None, found["label"]) or "text" not in self._certain:
                return "label"
            if "label" not in self._certain:
                return "text"
            raise Fault(
                "<answer> is one option's label and another's text; give every key as a label, "
                f"or every key as text with {as_text}"
            )
        if self._all_letters or (isinstance(key, Label) and "letter" not in self._fitting):
            return "text"
        if "letter" in self._fitting:
            return "letter"
        could_count = self._fitting & self._disagreeing & {"index", "place"}
        if self._all_counts and (could_count or "text" not in self._fitting):
            raise Fault(
                f"<answer> is a number, which may count the options or be one; for an index from "
                f"0 set {as_index}, for a count from 1 set {as_number}, and for an option's text "
                f"set {as_text}"
            )
        if "text" in self._fitting or found["letter"] is None:
            return "text"
        if found["text"] not in (None, found["letter"]):
            raise Fault(
                "<answer> is one option's letter and another's text; give every key as a letter, "
                f"or every key as text with {as_text}"
            )
        return "letter"
