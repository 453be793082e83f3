"""A problem whose lines can be reordered, and a setting: problems that share a bank of orderings."""

from dataclasses import dataclass

Ordering = tuple[int, ...]


@dataclass(frozen=True)
class Problem:
    system: str
    before: str
    lines: tuple[str, ...]
    after: str
    answer: int

    def user_text(self, ordering: Ordering) -> str:
        lines = "\n".join(self.lines[index] for index in ordering)
        return "\n\n".join(part for part in (self.before, lines, self.after) if part)

    def messages(self, ordering: Ordering) -> list[dict[str, str]]:
        return [
            {"role": "system", "content": self.system},
            {"role": "user", "content": self.user_text(ordering)},
        ]


@dataclass(frozen=True)
class Setting:
    name: str
    problems: tuple[Problem, ...]
    orderings: tuple[Ordering, ...]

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
