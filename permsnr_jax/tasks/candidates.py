"""From a record to a problem for a judge, who is asked which of some candidates is best."""

import re
from typing import Any

from permsnr_jax.tasks.cells import Fault, Skip, plain, text_of, unpacked
from permsnr_jax.tasks.columns import KEYS, Columns
from permsnr_jax.tasks.items import LETTERS, TIE, Items
from permsnr_jax.tasks.keys import COUNTS
from permsnr_jax.tasks.problem import Problem, paragraphs
from permsnr_jax.tasks.verdicts import verdict_of


def judged_problem(
    fields: dict[str, Any], columns: Columns, tie: int | str | None
) -> tuple[Problem, list[Any]]:
    """The problem, and its raw candidates. Unlike an option, one may be empty or say anything."""
    untouched = unpacked(fields["choices"], "choices")
    if not isinstance(untouched, list) or len(untouched) >= len(LETTERS):
        raise Fault(
            f"<choices> must list up to {len(LETTERS) - 1} candidates; name their columns, as in "
            f"{columns.setting('choices', 'first+second')}"
        )
    if any(isinstance(candidate, list | dict) for candidate in untouched):
        raise Fault("<choices> holds lists or messages; save each candidate as one text")
    if None in untouched:
        raise Skip("with a candidate that is missing")
    texts = tuple(text_of(candidate, "choices") for candidate in untouched)
    if len(set(texts)) < len(texts):
        raise Skip("with two equal candidates")
    before = paragraphs(*(text_of(fields.get(role, ""), role) for role in ("before", "after")))
    role = next((role for role in KEYS if plain(fields.get(role)) is not None), None)
    key = None
    if role:
        stated = text_of(fields[role], role)
        is_tie = tie is not None and stated.lower().removesuffix(".0") == str(tie).lower()
        key = TIE if is_tie else _key(stated, role, texts, columns)
    choices = *LETTERS[: len(texts)], TIE
    system = text_of(fields.get("system", ""), "system")
    problem = Problem(
        system, before, texts, "", key, choices, options=texts, items=Items.CANDIDATES
    )
    return problem, untouched


def _key(stated: str, role: str, texts: tuple[str, ...], columns: Columns) -> str | None:
    if role == "answer_text" and stated in texts:
        return LETTERS[texts.index(stated)]
    if stated.lower() in ("", "-", "-1", "na", "n/a", "nan", "null"):
        return None
    if not re.fullmatch(r"\d{1,3}(?:\.0+)?", stated, re.ASCII):
        if verdict := verdict_of(stated, len(texts)):
            return verdict
        raise Fault(
            f"<{role}> names no candidate; write it as A, B, A>B, B>A or tie, or set task.tie"
        )
    if role in COUNTS and 0 <= (index := int(float(stated)) - COUNTS[role][1]) < len(texts):
        return LETTERS[index]
    fixes = [
        f"for {reading} set {columns.setting(counting, replaces=role)}"
        for counting, reading in zip(COUNTS, ("an index from 0", "a count from 1"), strict=True)
        if counting != role
    ]
    raise Fault(f"<{role}> is {stated}; {', '.join(fixes)}, and for a tie set task.tie={stated}")
