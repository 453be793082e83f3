"""report.by: a column of the user's file that sorts the problems into groups."""

import json
from collections.abc import Sequence

from permsnr_jax.errors import UsageError, one_line
from permsnr_jax.tasks.problem import Problem, Setting


def group_of(problem: Problem, column: str) -> str | None:
    """Half a Unicode character, which no file or font can hold, is spelt out."""
    others = json.loads(problem.other_columns or "{}").items()
    value = next((v for k, v in others if k.strip().lower() == column.strip().lower()), None)
    return None if value is None else str(value).strip().encode(errors="backslashreplace").decode()


def check_grouping(column: str | None, settings: Sequence[Setting]) -> None:
    problems = [problem for setting in settings for problem in setting.problems]
    if column and problems and all(group_of(problem, column) is None for problem in problems):
        names = one_line(", ".join(json.loads(problems[0].other_columns or "{}")) or "none", 150)
        raise UsageError(
            f"report.by is {column}, and the problems' other columns are {names}; name one of "
            "those, or set it to None"
        )
