"""The kinds of thing that move. Each makes a prompt and a key from a problem and an ordering."""

import json
import operator
import string
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

from permsnr_jax.tasks.orderings import Ordering

if TYPE_CHECKING:
    from permsnr_jax.tasks.problem import Problem

LETTERS = string.ascii_uppercase
TIE = "tie"
TOOLS = "tools"  # the role of a first message that holds the tools, as JSON

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class Items:
    """The premises or documents of a file. The other kinds say how they differ from these."""

    are_generated: ClassVar[bool] = False  # chains of equal length, with the needed one first
    are_examples: ClassVar[bool] = False
    are_choices: ClassVar[bool] = False  # the answer is one of them
    are_lettered: ClassVar[bool] = False  # and is named by the letter of its place
    are_fixed: ClassVar[bool] = False  # they make sense in the reference ordering only
    are_candidates: ClassVar[bool] = False  # before a judge, who may call a tie
    are_tools: ClassVar[bool] = False

    def noun(self, problem: "Problem") -> str:
        if '"title":' in "".join(problem.line_values):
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
        """A value that is equal for problems that share their premises (one story)."""
        lines = (
            map(operator.add, problem.lines, problem.line_values)
            if problem.line_values
            else problem.lines
        )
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
        moved: dict[Any, str] = {LETTERS[line]: LETTERS[n] for n, line in enumerate(ordering)}
        key = moved.get(problem.answer, problem.answer)  # a tie stays as it is
        return replace(problem, answer=key, options=tuple(problem.lines[i] for i in ordering))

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


class Candidates(MovingOptions):
    are_candidates = True

    def noun(self, problem: "Problem") -> str:
        return "candidate"

    def stored(self, problem: "Problem") -> dict[str, object]:
        return {"kind": "candidates"}


class Tools(Items):
    """Each line is a function, as JSON."""

    are_choices = are_tools = True

    def noun(self, problem: "Problem") -> str:
        return "tool"

    def messages(self, problem: "Problem", ordering: Ordering) -> Messages:
        tools = {"role": TOOLS, "content": f"[{', '.join(problem.lines[i] for i in ordering)}]"}
        *earlier, last = json.loads(problem.conversation)
        system = problem.saying("")[:-1]
        return [tools, *system, *earlier, last | {"content": problem.after}]

    def premises(self, problem: "Problem") -> object:
        """An agent offers the same tools with every request."""
        return problem.conversation, super().premises(problem)

    def stored(self, problem: "Problem") -> dict[str, object]:
        return {"kind": "tools"}


def split_tools(messages: Sequence[Any]) -> tuple[list[dict[str, Any]] | None, Messages]:
    """Any tools, and the conversation itself."""
    if messages[0]["role"] != TOOLS:
        return None, list(messages)
    return json.loads(messages[0]["content"]), list(messages[1:])


def stored_items(row: dict[str, Any]) -> Items:
    """Takes what `Items.stored` wrote out of a row of problems.jsonl."""
    if "kind" in row:
        return {"candidates": Candidates(), "tools": Tools()}[row.pop("kind")]
    flags = {name for name in ("lettered", "pinned", "of_shots", "marked") if row.pop(name, False)}
    if "lettered" in flags:
        return FixedOptions() if "pinned" in flags else MovingOptions()
    if "of_shots" in flags:
        return Examples()
    return Rules() if row.get("needed") and "marked" not in flags else Items()
