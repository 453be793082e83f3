"""A problem whose lines can be reordered, and a setting: problems that share orderings."""

import string
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

Ordering = tuple[int, ...]
Answer = int | float | str

LETTERS = string.ascii_uppercase


def paragraphs(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))


def with_letters(options: Sequence[str]) -> list[str]:
    return [f"{letter}) {option}" for letter, option in zip(LETTERS, options, strict=False)]


@dataclass(frozen=True)
class Problem:
    system: str
    before: str
    lines: tuple[str, ...]
    after: str
    answer: Answer
    choices: tuple[Answer, ...] = ()  # the answer and its rivals, for forced choice
    intermediates: tuple[Answer, ...] = ()  # values on the way to the answer
    needed: tuple[int, ...] = ()  # the lines that lead to the answer, in the order they apply
    question: str = ""  # where that is not `after`
    separator: str = "\n"
    options: tuple[str, ...] = ()  # what the choices stand for, where those are letters
    lettered: bool = False  # the lines are the options, and get their letters where they stand
    accepted: tuple[Answer, ...] = ()  # further answers that are right
    story: str = field(default="", compare=False)  # then, a digest of the premises in `before`
    working: str = field(default="", compare=False)  # for its use as a worked example
    other_columns: str = field(default="", compare=False)  # the file's, as JSON

    @property
    def characters(self) -> int:
        own = (self.system, self.before, self.after, *self.lines)
        return sum(map(len, own)) + (len(self.separator) - 1) * len(self.lines)

    def premises(self) -> object:
        """Equal within a story. Options are not premises: unrelated questions share them."""
        lines = tuple(sorted(self.lines))
        return self.story or ((self.before, lines) if self.lettered else lines)

    def layout(self) -> tuple[object, ...]:
        """Nothing, unless it differs from the only one that earlier releases had."""
        own = (self.separator, self.options, self.lettered)
        if self.accepted:
            return *own, self.accepted
        return () if own == ("\n", (), False) else own

    def stored(self) -> dict[str, object]:
        later = (
            "separator",
            "options",
            "lettered",
            "accepted",
            "story",
            "working",
            "other_columns",
        )
        return {k: v for k, v in vars(self).items() if k not in later or v != getattr(Problem, k)}

    def under(self, ordering: Ordering) -> "Problem":
        """With the answer that is right in this ordering."""
        if not self.lettered:
            return self
        letter = LETTERS[ordering.index(LETTERS.index(str(self.answer)))]
        return replace(self, answer=letter, options=tuple(self.lines[i] for i in ordering))

    def lines_text(self, ordering: Ordering) -> str:
        lines = [self.lines[index] for index in ordering]
        return self.separator.join(with_letters(lines) if self.lettered else lines)

    def user_text(self, ordering: Ordering) -> str:
        return paragraphs(self.before, self.lines_text(ordering), self.after)

    def messages(self, ordering: Ordering) -> list[dict[str, str]]:
        user = {"role": "user", "content": self.user_text(ordering)}
        return [{"role": "system", "content": self.system}, user] if self.system else [user]


@dataclass(frozen=True)
class Setting:
    name: str
    problems: tuple[Problem, ...]
    orderings: tuple[Ordering, ...]

    def first(self, problems: int, orderings: int) -> "Setting":
        return Setting(self.name, self.problems[:problems], self.orderings[:orderings])

    def asked(self, problem: int, ordering: int) -> Problem:
        return self.problems[problem].under(self.orderings[ordering])

    @cached_property
    def stories(self) -> tuple[int, ...]:
        """Numbers each problem by its premises, from 0. Those that share them are one sample."""
        numbers: dict[object, int] = {}
        return tuple(numbers.setdefault(each.premises(), len(numbers)) for each in self.problems)

    @property
    def story_count(self) -> int:
        return max(self.stories) + 1

    def why_no_snr(self) -> str | None:
        """With one story the within term is all but zero, and with one ordering the between."""
        if len(self.orderings) < 2:
            return "it has one ordering"
        if len(self.problems) < 2:
            return "it has one problem"
        if self.story_count < 2:
            return "all its problems share their premises, so they are one story"
        return None

    def remark(self) -> str | None:
        """Where it has fewer samples than it seems to."""
        if why := self.why_no_snr():
            return f"{self.name} has no SNR: {why}"
        if self.story_count < len(self.problems):
            return (
                f"in {self.name}, problems that share their premises are one story: nulls and "
                f"intervals count {self.story_count} stories, not {len(self.problems)} problems"
            )
        return None

    def conversations(self) -> list[list[dict[str, str]]]:
        """Every prompt, problem by problem."""
        return [problem.messages(order) for problem in self.problems for order in self.orderings]

    def records(self) -> list[dict[str, object]]:
        """The rows of prompts.jsonl."""
        return [
            {
                "problem": problem_index,
                "ordering": ordering_index,
                "system": problem.system,
                "user": problem.user_text(ordering),
                "answer": problem.under(ordering).answer,
            }
            for problem_index, problem in enumerate(self.problems)
            for ordering_index, ordering in enumerate(self.orderings)
        ]
