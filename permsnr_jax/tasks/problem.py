"""A problem whose lines can be reordered, and a setting: problems that share orderings."""

import json
import math
import operator
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from permsnr_jax.tasks.designs import RANDOM, Design
from permsnr_jax.tasks.items import LETTERS, TOOLS, Items, Messages, split_tools
from permsnr_jax.tasks.orderings import Bank, Ordering
from permsnr_jax.tasks.templates import render

Answer = int | float | str

_ALWAYS_STORED = (
    *("system", "before", "lines", "after", "answer"),
    *("choices", "intermediates", "needed", "question"),
)
_STORED_IF_SET = (
    *("separator", "options", "lettered", "accepted", "item", "keys", "verbatim", "of_shots"),
    *("pinned", "marked", "heading", "story", "working", "other_columns", "kind", "conversation"),
    "accepted_arguments",
)


def paragraphs(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))


def gap_after(text: str) -> str:
    """What a writer puts between this text and an answer that goes on from it."""
    return "" if re.match(r"[\s(\[{\uff08\uff1a\u300c]", text[-1:]) else " "


def with_letters(options: Sequence[str]) -> list[str]:
    return [f"{letter}) {option}" for letter, option in zip(LETTERS, options, strict=False)]


@dataclass(frozen=True)
class Problem:
    system: str
    before: str
    lines: tuple[str, ...]
    after: str
    answer: Answer | None  # None where the file has no keys
    choices: tuple[Answer, ...] = ()  # the answer and its rivals, for forced choice
    intermediates: tuple[Answer, ...] = ()  # values on the way to the answer
    needed: tuple[int, ...] = ()  # the lines that lead to the answer, in the order they apply
    question: str = ""  # where that is not `after`
    separator: str = "\n"
    options: tuple[str, ...] = ()  # what the choices stand for, where those are letters
    items: Items = Items.LINES  # what the lines are
    accepted: tuple[Answer, ...] = ()  # further answers that are right
    item: str = ""  # the template that shows each line
    line_values: tuple[str, ...] = ()  # as JSON: what else `item` shows, or an example's answer
    verbatim: bool = False  # a template has put all the spacing into `before` and `after`
    conversation: str = ""  # as JSON, where tools move; `before` only shows it
    accepted_arguments: str = field(default="", compare=False)  # as JSON, for each right call
    heading: str = field(default="", compare=False)  # goes above the examples, until it has them
    story: str = field(default="", compare=False)  # a digest of premises that are not the lines
    working: str = field(default="", compare=False)  # for its use as a worked example
    other_columns: str = field(default="", compare=False)  # the file's, as JSON
    digest: str = field(default="", compare=False)  # of what its record asks; only for drawing
    place: str = field(default="", compare=False)  # its file's name, and its line or row there

    @property
    def characters(self) -> int:
        texts = (self.system, self.before, self.after, *self.lines, *self.line_values)
        return sum(map(len, texts)) + (len(self.separator) + len(self.item) - 1) * len(self.lines)

    @property
    def right_answers(self) -> tuple[Answer, ...]:
        return () if self.answer is None else (self.answer, *self.accepted)

    @property
    def own_id(self) -> dict[str, Any]:
        """Its file's column `id`, if there is one."""
        others = json.loads(self.other_columns or "{}")
        return {"id": others["id"]} if "id" in others else {}

    @property
    def names_needed(self) -> bool:
        """Whether its file says which lines are needed."""
        return bool(self.needed) and self.items is not Items.RULES

    @property
    def noun(self) -> str:
        """What one of its lines is."""
        if self.items is not Items.LINES:
            return self.items.value.removeprefix("fixed ")
        if '"title":' in "".join(self.line_values):
            return "document"
        return "sentence" if self.separator == " " else "item"

    def premises(self) -> object:
        """A value that is equal for problems that share their premises (one story)."""
        if self.story:
            return self.story
        with_values = map(operator.add, self.lines, self.line_values)
        lines = tuple(sorted(with_values if self.line_values else self.lines))
        # Unrelated questions share their options, and an agent offers the same tools every time.
        if self.items.are_lettered:
            return self.before, lines, self.after
        return (self.conversation, lines) if self.conversation else lines

    def layout(self) -> tuple[object, ...]:
        """The rest of `content`: how the lines are shown. It is empty for the plainest problems."""
        listing = (self.separator, self.options, self.items.are_lettered)
        if self.conversation:
            return (self.conversation,)
        if any(
            templated := (self.item, self.line_values, self.verbatim, self.items is Items.EXAMPLES)
        ):
            return *listing, self.accepted, *templated
        if self.accepted:
            return *listing, self.accepted
        return () if listing == ("\n", (), False) else listing

    def content(self) -> tuple[object, ...]:
        """All that its prompts and its key depend on."""
        shown = self.system, self.before, self.lines, self.after
        return *shown, self.answer, self.choices, *self.layout()

    def stored(self) -> dict[str, object]:
        """Its row of problems.jsonl."""
        values = vars(self) | self.items.stored(bool(self.needed))
        values |= {"keys": self.line_values} if self.line_values else {}
        rare = (name for name in _STORED_IF_SET if name in values)
        changed = (name for name in rare if values[name] != getattr(Problem, name, None))
        return {name: values[name] for name in (*_ALWAYS_STORED, *changed)}

    @classmethod
    def from_stored(cls, row: Mapping[str, Any]) -> "Problem":
        fields: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in row.items()}
        fields["line_values"] = fields.pop("keys", ())
        items = Items.taken_from(fields)
        return cls(**fields, items=items)

    def under(self, ordering: Ordering) -> "Problem":
        """With the answer that is right in this ordering."""
        if not self.items.are_lettered:
            return self
        moved: dict[Any, str] = {LETTERS[line]: LETTERS[n] for n, line in enumerate(ordering)}
        key = moved.get(self.answer, self.answer)  # a tie stays as it is
        return replace(self, answer=key, options=tuple(self.lines[i] for i in ordering))

    def meaning(self, ordering: Ordering, answer: Hashable) -> Hashable:
        """What an answer, in its comparable form, stands for in any ordering."""
        if not self.items.are_lettered:
            return answer
        return dict(zip(LETTERS.lower(), ordering, strict=False)).get(str(answer), answer)

    def spelt_out(self, answer: Answer) -> str:
        """A letter with its option."""
        for letter, option in zip(self.choices, self.options, strict=False):
            if str(letter).lower() == str(answer).lower():
                return f"{letter}) {option}"
        return str(answer)

    def shown(self, index: int, place: int) -> str:
        """A line as it reads at a place, from 0."""
        line = self.lines[index]
        letter = LETTERS[place : place + 1] or None
        if not self.item:
            return f"{letter}) {line}" if self.items.are_lettered else line
        built_in = {"text": line, "letter": letter, "number": place + 1}
        keys = json.loads(self.line_values[index]) if self.line_values else {}
        return render(self.item, keys | built_in, "prompt.item")

    def shown_lines(self, ordering: Ordering) -> list[str]:
        return [self.shown(index, place) for place, index in enumerate(ordering)]

    def lines_text(self, ordering: Ordering) -> str:
        return self.separator.join(self.shown_lines(ordering))

    def around(self, middle: str) -> str:
        """The user's message, with this text where the lines go."""
        parts = self.before, middle, self.after
        return "".join(parts) if self.verbatim else paragraphs(*parts)

    def user_text(self, ordering: Ordering) -> str:
        return self.around(self.lines_text(ordering))

    def messages(self, ordering: Ordering) -> Messages:
        if not self.conversation:
            return self.saying(self.user_text(ordering))
        tools = {"role": TOOLS, "content": f"[{', '.join(self.lines[i] for i in ordering)}]"}
        *earlier, last = json.loads(self.conversation)
        system = self.saying("")[:-1]
        return [tools, *system, *earlier, last | {"content": self.after}]

    def saying(self, text: str) -> Messages:
        user = {"role": "user", "content": text}
        return [{"role": "system", "content": self.system}, user] if self.system else [user]


def numbered(keys: Iterable[object]) -> tuple[int, ...]:
    """Numbers the distinct keys from 0, in order of first appearance."""
    numbers: dict[object, int] = {}
    return tuple(numbers.setdefault(key, len(numbers)) for key in keys)


@dataclass(frozen=True)
class Setting:
    name: str
    problems: tuple[Problem, ...]
    orderings: Bank  # in the independent design, those of the first pair
    design: Design = RANDOM
    score: str = "auto"
    banks: tuple[Bank, ...] = ()  # in the independent design, one for each pair of stories
    pattern: str | None = None  # that reads the answer from a response

    @property
    def items(self) -> Items:
        return self.problems[0].items

    @property
    def has_keys(self) -> bool:
        return self.problems[0].answer is not None

    @property
    def is_judged_pair(self) -> bool:
        """Whether a judge sees two candidates, in both orders."""
        shape = len(self.orderings), len(self.orderings[0])
        return self.items is Items.CANDIDATES and shape == (2, 2)

    def first(self, problems: int, orderings: int) -> "Setting":
        pairs = max(self.samples[:problems], default=0) + 1 if self.banks else 0
        return replace(
            self,
            problems=self.problems[:problems],
            orderings=self.orderings[:orderings],
            banks=tuple(bank[:orderings] for bank in self.banks[:pairs]),
        )

    def bank(self, problem: int) -> Bank:
        return self.banks[self.samples[problem]] if self.banks else self.orderings

    def prompts(self) -> list[tuple[Problem, Ordering]]:
        """Every prompt, problem by problem."""
        return [
            (problem, order) for i, problem in enumerate(self.problems) for order in self.bank(i)
        ]

    def asked(self, problem: int, ordering: int) -> Problem:
        return self.problems[problem].under(self.bank(problem)[ordering])

    @cached_property
    def stories(self) -> tuple[int, ...]:
        """Numbers the problems for the SNR. Those that share premises or examples are one."""
        return numbered(
            frozenset(p.lines) if p.items is Items.EXAMPLES else p.premises() for p in self.problems
        )

    @cached_property
    def samples(self) -> tuple[int, ...]:
        """Numbers the problems for intervals on answers: by their premises, or by their bank."""
        by_premises = numbered(problem.premises() for problem in self.problems)
        return tuple(n // 2 for n in by_premises) if self.design.is_paired else by_premises

    @property
    def stands_for_all_orderings(self) -> bool:
        """Whether its intervals hold beyond the orderings that were shown."""
        return bool(self.banks) or len(self.orderings) == math.factorial(len(self.orderings[0]))

    @property
    def story_count(self) -> int:
        return max(self.stories, default=-1) + 1

    def why_no_snr(self) -> str | None:
        """The SNR needs variation both between stories and between orderings."""
        if len(self.orderings) < 2:
            return "it has one ordering"
        if len(self.problems) < 2:
            return "it has one problem"
        if self.items is Items.EXAMPLES and (self.story_count < 2 or self.banks):
            return "its problems share their examples, so their states are one sample"
        if self.story_count < 2:
            return "all its problems share their premises, so they are one story"
        return None

    def remark(self) -> str | None:
        """A note for the user, if the setting has fewer independent samples than it seems to."""
        if self.items is Items.FIXED_OPTIONS:
            return (
                f"{self.name} holds the problems whose options repeat or refer to each other "
                f"({len(self.problems):,} in all), which are asked in their original order only"
            )
        if why := self.why_no_snr():
            return f"{self.name} has no SNR: {why}"
        if self.story_count < len(self.problems):
            return (
                f"{self.name} has problems that share their premises, which are one story: nulls "
                f"and intervals count {self.story_count} stories, not {len(self.problems)} problems"
            )
        return None

    def conversations(self) -> list[Messages]:
        return [problem.messages(ordering) for problem, ordering in self.prompts()]

    def ordering_records(self) -> list[dict[str, object]]:
        """The rows of orderings.jsonl."""
        return [
            ({"pair": pair} if self.banks else {}) | {"ordering": index, "lines": list(lines)}
            for pair, bank in enumerate(self.banks or [self.orderings])
            for index, lines in enumerate(bank)
        ]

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
            | _with_tools(problem, ordering)
            for problem_index, problem in enumerate(self.problems)
            for ordering_index, ordering in enumerate(self.bank(problem_index))
        ]


def _with_tools(problem: Problem, ordering: Ordering) -> dict[str, object]:
    if problem.items is not Items.TOOLS:
        return {}
    tools, messages = split_tools(problem.messages(ordering))
    return {"user": problem.after, "messages": messages, "tools": tools}
