"""How a problem is put to the model: its templates, its worked examples and its system message."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from permsnr_jax.config.fields import PromptOptions, TaskOptions
from permsnr_jax.config.limits import MAX_PROMPT_CHARACTERS, check_characters
from permsnr_jax.errors import UsageError, one_line
from permsnr_jax.tasks.items import LETTERS, TIE, Items
from permsnr_jax.tasks.problem import Problem, gap_after, paragraphs
from permsnr_jax.tasks.templates import TemplateError, render, single_braced, variables

# Placeholders that show where a template puts the items and the examples. They hold spaces, a line
# break and mixed case, so that a filter which would change real text changes them too.
_ITEMS = "\ue000 an\nItem \ue001"
_SHOTS = "\ue000 a\nShot \ue001"
_AFTER_SHOT = "\n\n"


def offers_two(template: str) -> bool:
    return bool(re.search(r"\bA\W*(?:,| or)\W+B\b", template)) and not re.search(
        r"\b[D-H]\b|B\W+(or\W+)?C\b", template
    )


class Wording:
    def __init__(self, task: TaskOptions, prompt: PromptOptions) -> None:
        self._task = task
        self._prompt = prompt
        self.names = variables(prompt.template, "prompt.template")
        self._item_names = variables(prompt.item, "prompt.item")
        self.has_template = prompt.template is not None
        self.has_item = prompt.item is not None
        if self.has_template and task.reorder != "shots" and "items" not in self.names:
            raise UsageError("prompt.template drops the items that move; add {{ items }}")
        if self.has_template and prompt.shots and "shots" not in self.names:
            raise UsageError("prompt.template drops the worked examples; add {{ shots }}")

        for field, template in {"template": prompt.template, "item": prompt.item}.items():
            if name := single_braced(template):
                raise UsageError(
                    f"prompt.{field} would send {{{name}}} as it stands; write {{{{ {name} }}}} "
                    f"for a column, or {{{{ '{{{name}}}' }}}} for those very characters"
                )

    def shows(self, column: str) -> bool:
        return column.strip().lower() in map(str.lower, self.names)

    def framed(self, problem: Problem, values: Mapping[str, Any], items: Sequence[Any]) -> Problem:
        """Applies the templates. `values` are the record's fields, and `items` its raw lines."""
        problem = replace(problem, separator=self._task.separator)
        if self._prompt.item is not None and problem.lines:
            problem = self._with_item(problem, self._prompt.item, items)
        if (template := self._prompt.template) is None:
            return problem

        if problem.items is Items.CANDIDATES and offers_two(template) and problem.lines[2:]:
            raise TemplateError(
                f"prompt.template offers A or B, and there are {len(problem.lines)} candidates; "
                "write one that offers them all"
            )

        def text(items: str) -> str:
            slots = {"items": items, "shots": _SHOTS if self._prompt.shots else ""}
            return render(template, {**values, **slots}, "prompt.template")

        lines = problem.lines_text(tuple(range(len(problem.lines))))
        heading, shots, rest = text(_ITEMS).rpartition(_SHOTS)
        before, middle, after = rest.partition(_ITEMS)
        if (lines and not middle) or text(lines) != heading + shots + before + lines + after:
            raise TemplateError(
                "prompt.template must show {{ items }} once, unchanged, and after any {{ shots }}; "
                "word each item with prompt.item"
            )
        if self._prompt.shots and (not shots or _SHOTS in heading):
            raise TemplateError("prompt.template must show {{ shots }} once, unchanged; correct it")
        question = problem.question or problem.after or str(values.get("after", "")).strip()
        frame: dict[str, Any] = {"heading": heading, "before": before, "after": after}
        question = question if question in before or question in after else ""
        return replace(problem, **frame, verbatim=True, question=question)

    def _with_item(self, problem: Problem, item: str, items: Sequence[Any]) -> Problem:
        values = [entry if isinstance(entry, dict) else {"text": entry} for entry in items]
        named = sorted(self._item_names - {"text", "letter", "number"})
        keys = [{name: fields[name] for name in named if name in fields} for fields in values]
        problem = replace(
            problem,
            item=item,
            lines=tuple(str(fields["text"]) for fields in values),
            line_values=tuple(json.dumps(used, default=str) for used in keys) if named else (),
        )
        last = len(items) - 1
        shown = [problem.shown(index, last) for index in range(len(items))]
        if sum(map(len, shown)) > MAX_PROMPT_CHARACTERS:
            raise TemplateError(
                f"prompt.item makes over {MAX_PROMPT_CHARACTERS} characters; shorten the items"
            )
        if len({*shown}) < min(len({*problem.lines}), 2):
            raise TemplateError("prompt.item drops the item; add {{ text }}")
        # A judge's verdict may be a number, but only letters are scored.
        may_count = problem.items is Items.CANDIDATES and self._task.score != "loglik"
        labels = {"letter", "number"} if may_count else {"letter"}
        if problem.items.are_lettered and not labels & self._item_names:
            raise TemplateError("prompt.item drops an option's letter; add {{ letter }}")
        return problem

    def finished(self, problems: Sequence[Problem], examples: Sequence[Problem]) -> list[Problem]:
        """Gives each problem the first worked examples that have its heading."""
        count = self._prompt.shots
        by_heading = dict[str, list[Problem]]()
        for example in examples:
            by_heading.setdefault(example.heading, []).append(example)
        shown = {}
        for heading in dict.fromkeys(problem.heading for problem in problems):
            if len(chosen := by_heading.get(heading, [])[:count]) < count:
                under = f" under the heading {one_line(heading, 100)!r}" if heading else ""
                raise UsageError(
                    f"prompt.shots is {count}, but there are {len(chosen)} examples{under}; lower "
                    "it, or give more in task.shots_file"
                )
            shown[heading] = [
                self._solved(_in_turn(example, n)) for n, example in enumerate(chosen)
            ]
        added = (sum(map(len, shown[p.heading])) + len(self._prompt.suffix) for p in problems)
        check_characters(sum(added))
        if self._task.reorder != "shots":
            return [self._after_examples(problem, shown[problem.heading]) for problem in problems]
        return [_moving(self._asked(p), shown[p.heading], by_heading[p.heading]) for p in problems]

    def _asked(self, problem: Problem) -> Problem:
        system = self._prompt.system
        suffix = self._prompt.suffix
        if system is None and not suffix:
            return problem
        return replace(
            problem,
            system=problem.system if system is None else system,
            after=paragraphs(problem.after, suffix),
            question=problem.question or (problem.after if suffix else ""),
        )

    def _after_examples(self, problem: Problem, shown: list[str]) -> Problem:
        if not shown:
            return self._asked(problem)
        before = paragraphs(*shown, problem.before)
        if problem.verbatim:
            before = problem.heading + _AFTER_SHOT.join([*shown, problem.before])
        return replace(self._asked(problem), before=before, heading="")

    def _solved(self, example: Problem) -> str:
        text = self._asked(example).user_text(tuple(range(len(example.lines))))
        if example.verbatim or self._task.score == "loglik":
            return f"{text}{gap_after(text)}{example.answer}"
        steps = [example.lines[index] for index in example.needed if example.items is Items.RULES]
        solution = [*(steps or [example.working]), f"Answer: {example.answer}"]
        return paragraphs(text, "\n".join(filter(None, solution)))


def _in_turn(example: Problem, turn: int) -> Problem:
    """Rotates a judge's example, so that examples do not teach that the first candidate wins."""
    count = len(example.lines)
    if example.items is not Items.CANDIDATES or example.answer == TIE:
        return example
    shift = LETTERS.index(str(example.answer)) - turn
    ordering = tuple((place + shift) % count for place in range(count))
    lines = tuple(example.lines[line] for line in ordering)
    keys = tuple(example.line_values[line] for line in ordering) if example.line_values else ()
    return replace(example.under(ordering), lines=lines, line_values=keys)


def _moving(problem: Problem, shown: list[str], examples: list[Problem]) -> Problem:
    """The examples become the lines, and all of the problem's own text follows them."""
    text = problem.user_text(tuple(range(len(problem.lines))))
    premises = problem.premises() if problem.lines else text
    return replace(
        problem,
        before=problem.heading,
        lines=tuple(shown),
        after=_AFTER_SHOT + text if problem.verbatim else text,
        separator=_AFTER_SHOT,
        line_values=tuple(
            json.dumps({"answer": example.answer}) for example in examples[: len(shown)]
        ),
        story=hashlib.sha256(json.dumps(premises).encode()).hexdigest(),
        question=problem.question or text,
        items=Items.EXAMPLES,
        needed=(),
        item="",
        heading="",
    )
