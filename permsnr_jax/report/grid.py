"""The data behind the page's grid of problems by orderings."""

import json
import math
from collections.abc import Hashable, Sequence
from typing import Any

from permsnr_jax.models.chat import GAP
from permsnr_jax.report.entries import Collection, Entry
from permsnr_jax.report.panels import KINDS
from permsnr_jax.report.sections.accuracy import outcome_words
from permsnr_jax.tasks.problem import Setting
from permsnr_jax.tasks.scoring import OUTCOMES
from permsnr_jax.tasks.status import Status
from permsnr_jax.workdir.answers import Answers

# A full study's texts would make the page too large to open.
_RESPONSE_CHARACTERS = 8_000_000
_PROMPT_CHARACTERS = 4_000_000


def grid_data(collection: Collection) -> dict[str, Any] | None:
    """Every outcome, and the texts of the first problems, as many as the budget allows."""
    leading = collection.leading
    results = [
        (entry, measure, entry.answers[measure])
        for entry in sorted(collection.entries, key=lambda e: e.setting.name not in leading)
        for measure in sorted(entry.answers, key=lambda kind: kind != collection.measure)
    ]
    if not results:
        return None
    settings = {_key(entry): entry.setting for entry, _, _ in results}
    return {
        "settings": {
            n: _prompts(setting, _PROMPT_CHARACTERS // len(settings))
            for n, setting in settings.items()
        },
        "results": [_result(*result, _RESPONSE_CHARACTERS // len(results)) for result in results],
    }


def _key(entry: Entry) -> str:
    """Includes the size, because a smaller result of the same setting has other prompts."""
    return f"{entry.setting.name} {entry.extent[:2]}"


def _prompts(setting: Setting, budget: int) -> dict[str, Any]:
    """A problem's distinct items are kept once, and each ordering is indices into them."""
    problems = []
    for index, problem in enumerate(setting.problems):
        if budget < 0:
            break
        items: dict[str, int] = {}
        bank = setting.bank(index)
        head, _, tail = problem.around(GAP).partition(GAP)
        record = {
            "orders": [
                [items.setdefault(t, len(items)) for t in problem.shown_lines(o)] for o in bank
            ],
            "keys": [
                " or ".join(map(asked.spelt_out, asked.right_answers))
                for asked in map(problem.under, bank)
            ],
            "items": list(items),
            "system": problem.system,
            "around": [head, problem.separator, tail],
            "choices": problem.choices,
            "place": problem.place,
        }
        budget -= len(json.dumps(record))
        problems.append(record)
    others = (json.loads(problem.other_columns or "{}") for problem in setting.problems)
    words = outcome_words(setting.problems[0])
    return {
        "ids": [str(columns.get("id", index)) for index, columns in enumerate(others)],
        "orderings": len(setting.orderings),
        "isPair": setting.is_judged_pair,
        "outcomes": [*(words[outcome] for outcome in OUTCOMES), Status.WITHHELD.value],
        "problems": problems,
    }


def _result(entry: Entry, measure: str, answers: Answers, budget: int) -> dict[str, Any]:
    """An outcome is a letter from a, and a capital where the response was cut off."""
    letters = []
    texts = list[Any]()
    for index, row in enumerate(answers.rows):
        wrong = "unparsed" if row["extracted"] is None else "other_chain"
        outcome = row.get("outcome", "correct" if row["correct"] else wrong)
        number = len(OUTCOMES) if "withheld" in row else OUTCOMES.index(outcome)
        letters.append(chr(ord("a" if row.get("finished", True) else "A") + number))
        if len(texts) == index and (budget > 0 or index % entry.extent[1]):
            text = _rounded(answers.scores[index]) if answers.scores else _with_calls(row)
            asked = entry.setting.asked(*divmod(index, entry.extent[1]))
            texts.append(
                [text, None if row["extracted"] is None else asked.spelt_out(row["extracted"])]
            )
            budget -= len(json.dumps(texts[-1]))
    return {
        "name": f"{entry.model}, {entry.setting.name}, {KINDS[measure]}",
        "setting": _key(entry),
        "outcomes": "".join(letters),
        "answers": "".join(map(_numbered, answers.given)),
        "texts": texts,
        "lettered": entry.setting.items.are_lettered,
    }


def _with_calls(row: dict[str, Any]) -> str:
    calls = (f"{call['name']}({call['arguments']})" for call in row.get("calls", ()))
    return "\n".join(filter(None, [row["text"], *calls]))


def _rounded(scores: Sequence[float]) -> list[float | str]:
    return [round(s, 3) if math.isfinite(s) else "not among the likeliest" for s in scores]


def _numbered(meanings: Sequence[Hashable]) -> str:
    """A character for each of a problem's answers: 0 for none, and else from 1 as they appear."""
    numbers: dict[Hashable, int] = {None: 0}
    return "".join(chr(ord("0") + numbers.setdefault(m, len(numbers))) for m in meanings)
