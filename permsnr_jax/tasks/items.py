"""The kinds of thing that move."""

import enum
import json
import string
from collections.abc import Sequence
from typing import Any

LETTERS = string.ascii_uppercase
TIE = "tie"
TOOLS = "tools"  # the role of a first message that holds the tools, as JSON

Messages = list[dict[str, Any]]


class Items(enum.Enum):
    LINES = "item"  # the premises or documents of a file
    RULES = "rule"  # generated chains of equal length, with the needed one first
    EXAMPLES = "example"
    OPTIONS = "option"
    FIXED_OPTIONS = "fixed option"  # they make sense in the reference ordering only
    CANDIDATES = "candidate"  # before a judge, who may call a tie
    TOOLS = "tool"  # each line is a function, as JSON

    @property
    def are_lettered(self) -> bool:
        """Whether the answer is one of them, named by the letter of its place."""
        return self in (Items.OPTIONS, Items.FIXED_OPTIONS, Items.CANDIDATES)

    @property
    def are_choices(self) -> bool:
        """Whether the answer is one of them."""
        return self.are_lettered or self is Items.TOOLS

    def stored(self, has_needed: bool) -> dict[str, object]:
        """What problems.jsonl says of the kind."""
        return _STORED.get(self, {"marked": True} if has_needed else {})

    @classmethod
    def taken_from(cls, row: dict[str, Any]) -> "Items":
        """Takes what `stored` wrote out of a row of problems.jsonl."""
        marks = {name: value for name in _MARKS if (value := row.pop(name, None))}
        if not marks and row.get("needed"):
            return cls.RULES
        return next((kind for kind in _STORED if marks and _STORED[kind] == marks), cls.LINES)


_MARKS = ("kind", "lettered", "pinned", "of_shots", "marked")
_STORED: dict[Items, dict[str, object]] = {
    Items.RULES: {},
    Items.EXAMPLES: {"of_shots": True},
    Items.OPTIONS: {"lettered": True},
    Items.FIXED_OPTIONS: {"lettered": True, "pinned": True},
    Items.CANDIDATES: {"kind": "candidates"},
    Items.TOOLS: {"kind": "tools"},
}


def split_tools(messages: Sequence[Any]) -> tuple[list[dict[str, Any]] | None, Messages]:
    """Any tools, and the conversation itself."""
    if messages[0]["role"] != TOOLS:
        return None, list(messages)
    return json.loads(messages[0]["content"]), list(messages[1:])
