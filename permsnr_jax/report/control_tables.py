"""Our controls on each result, which the paper does not have. docs/controls.md explains them."""

from typing import Any

import numpy as np

from permsnr_jax.analysis import behaviour
from permsnr_jax.analysis.intervals import Estimate
from permsnr_jax.analysis.stories import halves
from permsnr_jax.report.entries import ACCURACIES, Collection, Entry
from permsnr_jax.report.table import Table
from permsnr_jax.tasks.positions import best_position_rule, position_baseline
from permsnr_jax.tasks.problem import Setting
from permsnr_jax.tasks.scoring import OUTCOMES, comparable

_INTERVALS = "Brackets are 95% intervals over problems and orderings."


def _who(entry: Entry) -> dict[str, Any]:
    return {"model": entry.model, "setting": entry.setting.name}


def _against_null(entry: Entry, prefix: str) -> dict[str, Any]:
    return {
        "null": entry.ranged(f"{prefix}null", entry.control(f"{prefix}null_mean")),
        "null_p": entry.control(f"{prefix}null_p"),
        "corrected": entry.ranged(f"{prefix}corrected", entry.control(f"{prefix}corrected")),
    }


def snr_tables(collection: Collection) -> list[Table]:
    checks, shuffled, variants, by_layer = [], [], [], []
    for entry in (entry for entry in collection.entries if entry.has_snr):
        who, summary = _who(entry), entry.summary
        shares = [f"{part}_share" for part in ("problem", "ordering", "interaction")]
        checks.append(
            who
            | {"snr": summary.snr}
            | _against_null(entry, "")
            | {name: entry.control(name) for name in shares}
        )
        if (snr := summary.snr_shuffled) is not None:
            shuffled.append(who | {"snr_shuffled": snr} | _against_null(entry, "shuffled_"))
        variants.append(who | entry.snr_variants())
        columns = {
            name: getattr(summary, f"{name}_by_layer") for name in ("snr", "between", "within")
        }
        columns |= {name: each.by_layer for name, each in entry.control_values.items()}
        columns |= {f"pooled_{name}": snr for name, snr in summary.snr_by_pooling.items()}
        for layer in range(len(columns["snr"])):
            by_layer.append(who | {"layer": layer} | {n: c[layer] for n, c in columns.items()})
    return [
        Table(
            "snr_checks",
            "SNR against its null",
            checks,
            "The null gives each problem's prompts one another's ordering labels; 95% of it lies "
            "in its brackets. The corrected value is free of small-sample bias, and has a 95% "
            "interval over problems and orderings. The shares split the states' variance.",
        ),
        Table(
            "snr_shuffled",
            "SNR without the reference ordering",
            shuffled,
            "Among few orderings, much of the SNR can be the reference against all the shuffles.",
        ),
        Table("snr_variants", "SNR measured in other ways", variants),
        Table("snr_by_layer", "Every SNR control by layer", by_layer),
    ]


def accuracy_tables(collection: Collection) -> list[Table]:
    intervals, errors, by_position = [], [], []
    for entry in (entry for entry in collection.entries if entry.answers):
        row = _who(entry) | {name: entry.accuracy(name) for name in ACCURACIES}
        if rule := best_position_rule(entry.setting):
            row |= {"position_baseline": rule[0], "which_copies": f"no. {rule[2]} of the {rule[1]}"}
        if "forced_choice_accuracy" in entry.answers:
            row["chance"] = float(np.mean([1 / len(p.choices) for p in entry.setting.problems]))
        intervals.append(row)
        if entry.responses:
            outcomes = entry.grid(entry.responses, "outcome")
            shares = {outcome: float((outcomes == outcome).mean()) for outcome in OUTCOMES}
            errors.append(_who(entry) | shares | {"cut_off": entry.summary.cut_off})
        for measure in entry.answers:
            who = _who(entry) | {"measure": measure}
            by_position += [who | row for row in entry.by_position(measure)]
    return [
        Table(
            "accuracy",
            "Accuracy",
            intervals,
            f"{_INTERVALS} The position baseline is the best score, on these orderings, of a rule "
            "that always copies from one position. Chance is that of a uniform guess.",
        ),
        Table(
            "errors",
            "What the responses gave",
            errors,
            "Shares of all responses; all but cut off sum to 1.",
        ),
        Table("accuracy_by_position", "Accuracy by the position of the answer", by_position),
    ]


def _given(entry: Entry, index: int, extracted: Any) -> Any:
    """An option is the same answer under whichever letter it has."""
    problem = entry.setting.asked(*divmod(index, len(entry.setting.orderings)))
    texts = dict(zip(map(comparable, problem.choices), problem.options, strict=False))
    return None if extracted is None else texts.get(comparable(extracted), comparable(extracted))


def _agreement(entry: Entry, measure: str) -> Estimate | None:
    """Two samples differ by chance, and that cannot be told from an effect of the order."""
    sampling, count = entry.summary.sampling, len(entry.setting.orderings)
    if measure == "accuracy" and sampling.temperature and sampling.top_k != 1:
        return None
    given = [_given(entry, i, row["extracted"]) for i, row in enumerate(entry.answers[measure])]
    by_problem = [given[i : i + count] for i in range(0, len(given), count)]
    return behaviour.agreement(by_problem, entry.setting.stories)


def invariance_tables(collection: Collection) -> list[Table]:
    summaries, per_ordering = [], []
    for entry in collection.entries:
        orderings, needed = entry.setting.orderings, entry.setting.problems[0].needed
        distances = behaviour.kendall_distances(orderings)
        for measure in entry.answers:
            who, hits = _who(entry) | {"measure": measure}, entry.hits[measure]
            for index, accuracy in enumerate(hits.mean(0)):
                in_order = behaviour.in_order(orderings[index], needed) if needed else None
                row = {"ordering": index, "accuracy": float(accuracy)}
                row |= {"kendall_distance": float(distances[index])}
                per_ordering.append(who | row | {"needed_in_order": in_order})
            if len(orderings) > 1:
                summaries.append(
                    who
                    | {"reference": float(hits[:, 0].mean()), "shuffled": float(hits[:, 1:].mean())}
                    | behaviour.order_effects(entry.hits_by_story(measure), orderings, needed)
                    | {"agreement": _agreement(entry, measure)}
                )
    return [
        Table(
            "invariance",
            "Accuracy and the order of the lines",
            summaries,
            "Among the shuffles: the slope is per unit of Kendall distance, and the in-order gain "
            "compares those that keep the needed lines in order with the rest. Agreement is how "
            "often two orderings of a problem get the same answer, where that is not sampled. "
            + _INTERVALS,
        ),
        Table("accuracy_by_ordering", "Accuracy for every ordering", per_ordering),
    ]


def intervention_tables(collection: Collection) -> list[Table]:
    changes, contrasts, described = [], [], ("subspace", "rank", "held_out_share", "scale")
    for entry in collection.entries:
        for effects in entry.interventions:
            who = _who(entry) | {"layers": " ".join(map(str, effects.layers))}
            plain = dict.fromkeys(described) | {"subspace": "none"} | effects.baseline
            if any(name in plain for name in ACCURACIES):
                held_out = tuple(
                    entry.setting.problems[i] for i in halves(entry.setting.stories)[1]
                )
                own = Setting("", held_out, entry.setting.orderings)
                plain["position_baseline"] = position_baseline(own)
            changes.append(who | plain)
            for each in effects.conditions:
                changes.append(who | {k: getattr(each, k) for k in described} | each.change)
                if each.ordering_minus:
                    row = {"control": each.subspace, "scale": each.scale}
                    contrasts.append(who | row | each.ordering_minus)
    note = (
        "On held-out problems, with each subspace's share of their variance. The row for no "
        f"subspace is the plain run, and the others are changes from it. {_INTERVALS}"
    )
    claim = "An effect is particular to the ordering subspace only where its interval excludes 0."
    return [
        Table("interventions", "Interventions", changes, note),
        Table(
            "intervention_contrasts", "The ordering subspace minus each control", contrasts, claim
        ),
    ]
