"""Each result's answers, and how they depend on the order. docs/controls.md explains them."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from permsnr_jax.analysis.correlation import spearman
from permsnr_jax.analysis.intervals import difference_interval, share_interval
from permsnr_jax.report.answers import Answers
from permsnr_jax.report.entries import ACCURACIES, Collection, Entry
from permsnr_jax.report.paper_tables import or_reason
from permsnr_jax.report.table import Table
from permsnr_jax.tasks.positions import best_position_rule
from permsnr_jax.tasks.problem import Problem
from permsnr_jax.tasks.scoring import OUTCOMES

_GRADES_ANSWERS = "Chen et al. 2024 grade each proof. We grade only the final answer."
_MEANINGS = {  # of columns
    "answer_changes": "Answer changes is the share of problems that get more than one answer.",
    "ends_less_middle": "The ends are the first and last positions, and the middle is all between.",
    "pull_of_last_example": "The pull of the last example is how much more often the pick is its "
    "label than the label that is last in another order.",
    "spread": "The spread is the standard deviation of the orderings' accuracies. Beside it is "
    "what sampling noise alone would give.",
    "slope_on_distance": "The slope is the change in accuracy from an ordering like the reference "
    "to its reverse.",
    "in_order_gain": "The in-order gain compares the shuffles that keep the needed items in order "
    "with the rest.",
    "agreement": "Agreement is how often two orderings of a problem get the same answer.",
}


def outcome_words(problem: Problem) -> dict[str, str]:
    rival = "another chain's answer" if problem.is_generated else "a wrong option"
    words = {"correct": "right", "other_chain": rival, "intermediate": "a value on the way"}
    return words | {
        "other": "wrong" + " otherwise" * bool(problem.choices),
        "unparsed": "no answer",
    }


def _each(collection: Collection) -> Iterator[tuple[dict[str, Any], Entry, Answers]]:
    """Those that were asked in several orderings."""
    for entry in collection.entries:
        for measure, answers in entry.answers.items() if entry.extent[1] > 1 else ():
            yield entry.who | {"measure": measure}, entry, answers


def accuracy_tables(collection: Collection) -> list[Table]:
    intervals, errors, words = [], [], {}
    for entry in (entry for entry in collection.entries if entry.answers):
        row = entry.who | {name: entry.accuracy(name) for name in ACCURACIES}
        if rule := best_position_rule(entry.setting):
            row |= {"position_baseline": rule[0], "which_copies": f"no. {rule[2]} of the {rule[1]}"}
        if "forced_choice_accuracy" in entry.answers:
            row["chance"] = float(np.mean([1 / len(p.choices) for p in entry.setting.problems]))
        intervals.append(row)
        if entry.responses:
            outcomes, words = (
                entry.grid(entry.responses, "outcome"),
                outcome_words(entry.setting.problems[0]),
            )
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


def order_tables(collection: Collection) -> list[Table]:
    effects, changes, by_position, by_choice, by_tau = [], [], [], [], []
    for who, entry, own in _each(collection):
        means = {
            "reference": float(own.hits[:, 0].mean()),
            "shuffled": float(own.hits[:, 1:].mean()),
        }
        effects.append(
            who | means | own.effects | {"agreement": None if own.is_sampled else own.agreement}
        )
        row = {
            "answer_changes": None if own.is_sampled else share_interval(own.changed, own.samples)
        }
        row |= {"ends_less_middle": own.ends_less_middle, "pull_of_last_example": own.pull_of_last}
        if any(row.values()) or own.spread:
            changes.append(who | row | (own.spread._asdict() if own.spread else {}))
        by_position += [who | row for row in own.by_position]
        by_choice += [who | row for row in own.by_choice]
        size = {}
        if entry.setting.problems[0].is_generated:
            depth, lines = len(entry.setting.problems[0].needed), len(entry.setting.orderings[0])
            size = {"depth": depth, "distractors": lines // depth - 1}
        by_tau += [who | size | row for row in own.by_tau]
    is_deduction = any("-deduction" in entry.setting.name for entry in collection.entries)
    return [
        Table(
            "order_effects",
            "What the order changes",
            changes,
            f"{_explained(changes)} {collection.scope}",
        ),
        Table(
            "accuracy_by_tau",
            "Accuracy by the order of the needed items",
            by_tau,
            "Kendall's tau is 1 where they come in the order in which they apply, which is called "
            "forward, and -1 in the reverse. " + _GRADES_ANSWERS * is_deduction,
        ),
        Table(
            "picks",
            "Picks and recall",
            by_choice,
            "Over all orderings: how often each choice is picked, how often it is right, and its "
            "recall, which is the accuracy where it is right.",
        ),
        Table("accuracy_by_position", "Accuracy by the position of the answer", by_position),
        Table(
            "invariance",
            "The reference against the other orderings",
            effects,
            _explained(effects),
        ),
        Table(
            "accuracy_by_ordering",
            "Accuracy for every ordering",
            list(_by_ordering(collection)),
            "Less mean compares an ordering with the mean of all, problem by problem.",
        ),
        Table(
            "good_orders",
            "Do the models agree on the good orders?",
            list(_good_orders(collection)),
            "This is the rank correlation of two models' accuracies over the orders.",
        ),
    ]


def _explained(rows: list[dict[str, Any]]) -> str:
    used = {name for row in rows for name, value in row.items() if value is not None}
    return " ".join(text for name, text in _MEANINGS.items() if name in used)


def _by_ordering(collection: Collection) -> Iterator[dict[str, Any]]:
    for who, entry, own in _each(collection):
        first, mean = entry.setting.problems[0], own.hits.mean(1)
        for index, hits in () if entry.setting.banks else enumerate(own.hits.T):
            row = who | {"ordering": index, "accuracy": float(hits.mean())}
            row["less_mean"] = difference_interval(hits, mean, own.samples)
            row["kendall_distance"] = float(own.distances[0, index])
            if first.is_generated:
                distances = own.needed_distances
                row["needed_in_order"] = distances is None or not distances[0, index]
            if first.of_shots and own.picks is not None:
                shares = [
                    float(np.mean(own.picks[:, index] == i)) for i in range(len(first.choices))
                ]
                row["examples"] = " ".join(str(line + 1) for line in entry.setting.orderings[index])
                row |= {"most_picked": first.choices[np.argmax(shares)], "its_share": max(shares)}
            yield row


def _good_orders(collection: Collection) -> Iterator[dict[str, Any]]:
    found = [
        (entry, own.hits.mean(0))
        for entry in collection.counted()
        if entry.setting.problems[0].of_shots and not entry.setting.banks
        if (own := entry.main_answers(collection.measure))
    ]
    for (first, own), (second, theirs) in itertools.combinations(found, 2):
        if first.setting.name == second.setting.name:
            yield first.who | {"with": second.model, "spearman": or_reason(spearman, own, theirs)}
