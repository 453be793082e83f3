"""The kinds of thing that move. Each makes a prompt and a key from a problem and an ordering."""

import operator
import string
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

from permsnr_jax.tasks.orderings import Ordering

if TYPE_CHECKING:
    from permsnr_jax.tasks.problem import Problem

LETTERS = string.ascii_uppercase

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class Items:
    """The premises or documents of a file. The other kinds say how they differ from these."""

    are_generated: ClassVar[bool] = False  # chains of equal length, with the needed one first
    are_examples: ClassVar[bool] = False
    are_choices: ClassVar[bool] = False  # the answer is one of them
    are_lettered: ClassVar[bool] = False  # and is named by the letter of its place
    are_fixed: ClassVar[bool] = False  # they make sense in the reference ordering only

    def noun(self, problem: "Problem") -> str:
        if '"title":' in "".join(problem.keys):
            return "document"
        return "sentence" if problem.separator == " " else "item"

    def messages(self, problem: "Problem", ordering: Ordering) -> Messages:
        return problem.saying(problem.user_text(ordering))

    def under(self, problem: "Problem", ordering: Ordering) -> "Problem":
        """With the answer that is right in this ordering."""
        return problem

    def meaning(self, problem: "Problem", ordering: Ordering, answer: Hashable) -> Hashable:
        """What an answer, in its comparable form, stands for in any ordering."""
        return answer

    def premises(self, problem: "Problem") -> object:
        """Equal within a story."""
        lines = map(operator.add, problem.lines, problem.keys) if problem.keys else problem.lines
        return tuple(sorted(lines))

    def stored(self, problem: "Problem") -> dict[str, object]:
        """What problems.jsonl says of the kind."""
        return {"marked": True} if problem.needed else {}


class Rules(Items):
    are_generated = True

    def noun(self, problem: "Problem") -> str:
        return "rule"

    def stored(self, problem: "Problem") -> dict[str, object]:
        return {}


class Examples(Items):
    are_examples = True

    def noun(self, problem: "Problem") -> str:
        return "example"

    def stored(self, problem: "Problem") -> dict[str, object]:
        return {"of_shots": True}


class MovingOptions(Items):
    are_choices = are_lettered = True

    def noun(self, problem: "Problem") -> str:
        return "option"

    def under(self, problem: "Problem", ordering: Ordering) -> "Problem":
        letter = LETTERS[ordering.index(LETTERS.index(str(problem.answer)))]
        return replace(problem, answer=letter, options=tuple(problem.lines[i] for i in ordering))

    def meaning(self, problem: "Problem", ordering: Ordering, answer: Hashable) -> Hashable:
        return dict(zip(string.ascii_lowercase, ordering, strict=False)).get(str(answer), answer)

    def premises(self, problem: "Problem") -> object:
        """Unrelated questions share their options, so those are not enough."""
        return problem.before, super().premises(problem), problem.after

    def stored(self, problem: "Problem") -> dict[str, object]:
        return {"lettered": True}


class FixedOptions(MovingOptions):
    are_fixed = True

    def stored(self, problem: "Problem") -> dict[str, object]:
        return {"lettered": True, "pinned": True}


def stored_items(row: dict[str, Any]) -> Items:
    """Takes what `Items.stored` wrote out of a row of problems.jsonl."""
    flags = {name for name in ("lettered", "pinned", "of_shots", "marked") if row.pop(name, False)}
    if "lettered" in flags:
        return FixedOptions() if "pinned" in flags else MovingOptions()
    if "of_shots" in flags:
        return Examples()
    return Rules() if row.get("needed") and "marked" not in flags else Items()
