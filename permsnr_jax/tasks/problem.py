"""A problem whose lines can be reordered, and a setting: problems that share orderings."""

from dataclasses import dataclass

Ordering = tuple[int, ...]
Answer = int | float | str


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

    @property
    def characters(self) -> int:
        return sum(map(len, (self.system, self.before, self.after, *self.lines)))

    def lines_text(self, ordering: Ordering) -> str:
        return "\n".join(self.lines[index] for index in ordering)

    def user_text(self, ordering: Ordering) -> str:
        parts = (self.before, self.lines_text(ordering), self.after)
        return "\n\n".join(part for part in parts if part)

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
                "answer": problem.answer,
            }
            for problem_index, problem in enumerate(self.problems)
            for ordering_index, ordering in enumerate(self.orderings)
        ]
