"""Each result's answers, and how they depend on the order. docs/controls.md explains them."""

import functools
import itertools
import operator
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from permsnr_jax.analysis.correlation import spearman
from permsnr_jax.report.entries import ACCURACIES, Collection
from permsnr_jax.report.measures import MEASURES
from permsnr_jax.report.measures.measure import TableSpec
from permsnr_jax.report.paper_tables import or_reason
from permsnr_jax.report.render.table import Table, Term
from permsnr_jax.tasks.positions import best_position_rule
from permsnr_jax.tasks.problem import Problem
from permsnr_jax.tasks.scoring import OUTCOMES


def outcome_words(problem: Problem) -> dict[str, str]:
    if problem.answer is None:
        return dict.fromkeys(OUTCOMES, "answered") | {"unparsed": "no answer"}
    rival = "another chain's answer" if problem.items.are_generated else "a wrong option"
    words = {"correct": "right", "other_chain": rival, "intermediate": "a value on the way"}
    return words | {
        "other": "wrong otherwise" if problem.choices else "wrong",
        "unparsed": "no answer",
    }


def accuracy_tables(collection: Collection) -> list[Table]:
    intervals = []
    errors = []
    words = {}
    for entry in (
        entry for entry in collection.entries if entry.answers and entry.setting.has_keys
    ):
        row = entry.who | {name: entry.accuracy(name) for name in ACCURACIES}
        if rule := best_position_rule(entry.setting):
            row |= {"position_baseline": rule[0], "which_copies": f"no. {rule[2]} of the {rule[1]}"}
        if "forced_choice_accuracy" in entry.answers:
            row["chance"] = float(np.mean([1 / len(p.choices) for p in entry.setting.problems]))
        intervals.append(row)
        if entry.responses:
            outcomes = entry.grid(entry.responses, "outcome")
            words = outcome_words(entry.setting.problems[0])
            shares = {outcome: float((outcomes == outcome).mean()) for outcome in OUTCOMES}
            errors.append(entry.who | shares | {"cut_off": entry.summary.cut_off})
    unused = [name for name in ("other_chain", "intermediate") if not any(r[name] for r in errors)]
    return [
        Table(
            "accuracy",
            "Accuracy",
            intervals,
            f"{collection.scope} The position baseline is the best score of a rule that always "
            "takes its answer from one position. Chance is the score of a guess.",
        ),
        Table(
            "errors",
            "What the responses gave",
            errors,
            "These are shares of all responses. All but the last add up to 1.",
            headings=words | dict.fromkeys(unused),
        ),
    ]


def measure_tables(collection: Collection, section: str, main: bool = False) -> list[Table]:
    specs = dict.fromkeys(measure.table for measure in MEASURES)
    return [
        _of_measures(spec, collection)
        for spec in specs
        if (spec.section, spec.is_main) == (section, main)
    ]


def order_tables(collection: Collection) -> list[Table]:
    note = "This is the rank correlation of two models' accuracies over the orders."
    good = Table(
        "good_orders", "Do the models agree on the good orders?", [*_good_orders(collection)], note
    )
    return [*measure_tables(collection, "order"), good]


def _of_measures(spec: TableSpec, collection: Collection) -> Table:
    measures = [measure for measure in MEASURES if measure.table == spec]
    rows = []
    # Joined columns keep their order, whichever measures apply to the first result.
    columns = {name: None for m in measures for name in m.meanings if len(measures) > 1}
    for entry in collection.entries:
        for kind, answers in entry.answers.items() if entry.extent[1] > 1 else ():
            values = ((measure, measure.of(answers)) for measure in measures)
            found = [measure.rows(value) for measure, value in values if value is not None]
            who = entry.who | {"measure": Term(kind)} | columns
            rows += [
                functools.reduce(operator.or_, parts, who) for parts in zip(*found, strict=True)
            ]
    table = Table(spec.name, spec.title, rows, is_long=spec.is_long)
    meanings = [
        text for m in measures for name, text in m.meanings.items() if name in table.columns
    ]
    note = " ".join([spec.note, *meanings, collection.scope if spec.states_scope else ""])
    return replace(table, note=note.strip())


def _good_orders(collection: Collection) -> Iterator[dict[str, Any]]:
    found = [
        (entry, answers.hits.mean(0))
        for entry in collection.counted()
        if entry.setting.items.are_examples and not entry.setting.banks
        if (answers := entry.main_answers(collection.measure))
    ]
    for (first, first_accuracies), (second, second_accuracies) in itertools.combinations(found, 2):
        if first.setting.name == second.setting.name:
            yield first.who | {
                "with": second.model,
                "spearman": or_reason(spearman, first_accuracies, second_accuracies),
            }
