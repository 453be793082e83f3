"""Whether the order of the tools changes a call's arguments, where it leaves the tool alone."""

from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from permsnr_jax.analysis.intervals import Ratio, estimate_of, mean_where_known, pooled
from permsnr_jax.report.measures import noise
from permsnr_jax.report.measures.measure import Measure, Row, TableSpec
from permsnr_jax.report.phrases import Claims, Finding, Who, some_of
from permsnr_jax.tasks.arguments import change_alone, spelt
from permsnr_jax.workdir.answers import Answers
from permsnr_jax.workdir.chunks import prompt_id


class Arguments(NamedTuple):
    accuracy: Ratio | None
    changes: Ratio | None  # of the requests with two calls or more
    matches: noise.Matches
    is_sampled: bool


def compute(answers: Answers) -> Arguments | None:
    if "arguments" not in answers.rows[0]:
        return None
    count = len(answers.setting.orderings)
    by_problem = [
        answers.rows[start : start + count] for start in range(0, len(answers.rows), count)
    ]
    changes = np.array(list(map(change_alone, by_problem)), float)
    repeated: dict[int, dict[int, Hashable]] = {}
    for row in answers.repeats or ():
        problem, ordering = prompt_id(row)
        if answers.changed[problem] == 0:
            repeated.setdefault(problem, {})[ordering] = spelt(row)
    matches = noise.matches(answers, [list(map(spelt, rows)) for rows in by_problem], repeated)
    return Arguments(
        arguments_accuracy(answers),
        mean_where_known(changes, answers.samples),
        matches,
        answers.is_sampled,
    )


def arguments_accuracy(answers: Answers) -> Ratio | None:
    marks = np.array([row.get("arguments_correct") for row in answers.rows], float)
    return mean_where_known(answers.grid(marks.tolist()), answers.samples)


def joined(parts: list[Arguments]) -> Arguments:
    return parts[0]._replace(
        accuracy=pooled(part.accuracy for part in parts),
        changes=pooled(part.changes for part in parts),
        matches=noise.joined_matches([part.matches for part in parts]),
    )


def rows(found: Arguments) -> list[Row]:
    changes = None if found.is_sampled else estimate_of(found.changes)
    row = {"arguments_accuracy": estimate_of(found.accuracy), "argument_changes": changes}
    return [row] if any(row.values()) else []


def sentences(found: Mapping[Who, Arguments], claims: Claims) -> Iterator[str]:
    counts = {
        who: (changes.value, changes.counts.sum(), changes.totals.sum())
        for who, (_, changes, _, is_sampled) in found.items()
        if changes and not is_sampled
    }
    if counts:
        figures = claims.figures(counts, some_of("request"), with_scope=False)
        text = f"The tool stays and only its arguments change in {figures}."
        yield Finding(text) if any(share for share, _, _ in counts.values()) else text


MEASURE = Measure(
    TableSpec(
        "arguments",
        "The arguments of the calls",
        "The accuracy is the share of responses that call the right tool with arguments that the "
        "key accepts. The changes are the share of requests, among those with two calls or more, "
        "in which the tool stays and its arguments differ.",
    ),
    compute,
    rows,
    sentences=sentences,
    p=lambda found: found.matches.p,
    needs_keys=False,
    joined=joined,
)
