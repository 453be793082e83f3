"""Our controls, which the paper does not have. docs/controls.md explains each column."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from permsnr_jax.analysis import behaviour, correlation
from permsnr_jax.analysis.behaviour import Estimate, mean_interval, share_interval
from permsnr_jax.report.entries import ACCURACIES, Collection, Entry
from permsnr_jax.report.paper_tables import column, or_reason
from permsnr_jax.report.table import Table
from permsnr_jax.tasks.scoring import OUTCOMES, comparable

DEPTHS = [step / 10 for step in range(1, 11)]  # the embedding's SNR is zero by construction


def _who(entry: Entry) -> dict[str, Any]:
    return {"model": entry.model, "setting": entry.setting.name}


def _ranged(entry: Entry, *names: str) -> Estimate | None:
    value, low, high = map(entry.control, names)
    return None if value is None else Estimate(value, low, high)


def snr_tables(collection: Collection) -> list[Table]:
    checks, variants, by_layer = [], [], []
    for entry in (entry for entry in collection.entries if entry.has_snr):
        shares = {
            f"{part}_share": entry.control(f"{part}_share")
            for part in ("problem", "ordering", "interaction")
        }
        checks.append(
            _who(entry)
            | {
                "snr": entry.summary["snr"],
                "null": _ranged(entry, "null_mean", "null_low", "null_high"),
                "null_p": entry.control("null_p"),
                "corrected": _ranged(entry, "corrected", "corrected_low", "corrected_high"),
            }
            | shares
        )
        variants.append(_who(entry) | entry.snr_variants())
        columns = {name: entry.summary[f"{name}_by_layer"] for name in ("snr", "between", "within")}
        columns |= {name: each["by_layer"] for name, each in entry.controls["values"].items()}
        columns |= {f"pooled_{name}": snr for name, snr in entry.summary["snr_by_pooling"].items()}
        for layer in range(len(columns["snr"])):
            by_layer.append(
                _who(entry) | {"layer": layer} | {n: c[layer] for n, c in columns.items()}
            )
    return [
        Table(
            "snr_checks",
            "SNR against its null",
            checks,
            "Averages over layers. The null shuffles ordering labels within each problem. The "
            "corrected value is free of small-sample bias. Brackets are 95% ranges.",
        ),
        Table("snr_variants", "SNR measured in other ways", variants),
        Table("snr_by_layer", "Every SNR control by layer", by_layer),
    ]


def accuracy_tables(collection: Collection) -> list[Table]:
    intervals, errors = [], []
    for entry in collection.entries:
        row = _who(entry)
        row |= {
            name: share_interval(entry.grid(rows, "correct"))
            for name, rows in entry.answers.items()
        }
        if "forced_choice_accuracy" in row:
            row["chance"] = float(np.mean([1 / len(p.choices) for p in entry.setting.problems]))
        if entry.responses:
            row["strict_accuracy"] = share_interval(entry.grid(entry.responses, "strict_correct"))
            outcomes = entry.grid(entry.responses, "outcome")
            shares = {outcome: float((outcomes == outcome).mean()) for outcome in OUTCOMES}
            errors.append(_who(entry) | shares | {"cut_off": entry.summary["cut_off"]})
        if entry.answers:
            intervals.append(
                {name: row.get(name) for name in (*_who(entry), *ACCURACIES, "chance")}
            )
    return [
        Table("accuracy", "Accuracy", intervals, "Brackets are 95% intervals over problems."),
        Table(
            "errors",
            "What the responses gave",
            errors,
            "Shares of all responses; all but cut off sum to 1.",
        ),
    ]


def _given(entry: Entry, index: int, extracted: Any) -> Any:
    """An option is the same answer under whichever letter it has."""
    problem = entry.setting.asked(*divmod(index, len(entry.setting.orderings)))
    texts = dict(zip(map(comparable, problem.choices), problem.options, strict=False))
    return None if extracted is None else texts.get(comparable(extracted), comparable(extracted))


def invariance_tables(collection: Collection) -> list[Table]:
    summaries, per_ordering = [], []
    for entry in collection.entries:
        orderings, needed = entry.setting.orderings, entry.setting.problems[0].needed
        distances = behaviour.kendall_distances(orderings)
        # The reference is left out of these two: it would dominate both.
        ordered = np.array([behaviour.in_order(each, needed) for each in orderings[1:]], bool)
        for measure, rows in entry.answers.items():
            hits = entry.grid(rows, "correct").astype(float)
            who, shuffled = _who(entry) | {"measure": measure}, hits[:, 1:]
            for index, accuracy in enumerate(hits.mean(0)):
                per_ordering.append(
                    who
                    | {
                        "ordering": index,
                        "accuracy": float(accuracy),
                        "kendall_distance": float(distances[index]),
                        "needed_in_order": behaviour.in_order(orderings[index], needed)
                        if needed
                        else None,
                    }
                )
            if not shuffled.size:
                continue
            given = [_given(entry, index, row["extracted"]) for index, row in enumerate(rows)]
            row = who | {
                "reference": float(hits[:, 0].mean()),
                "shuffled": float(shuffled.mean()),
                "reference_gain": mean_interval(hits[:, 0] - shuffled.mean(1)),
                "slope_on_distance": behaviour.slope(shuffled, distances[1:]),
            }
            if ordered.any() and not ordered.all():
                gain = shuffled[:, ordered].mean(1) - shuffled[:, ~ordered].mean(1)
                row["in_order_gain"] = mean_interval(gain)
            per_problem = [
                given[i : i + len(orderings)] for i in range(0, len(given), len(orderings))
            ]
            summaries.append(row | {"agreement": behaviour.agreement(per_problem)})
    return [
        Table(
            "invariance",
            "Accuracy and the order of the lines",
            summaries,
            "Among the shuffles: the slope is per unit of Kendall distance, and the in-order gain "
            "compares those that keep the needed lines in order with the rest. Agreement is how "
            "often two orderings of a problem get the same answer.",
        ),
        Table("accuracy_by_ordering", "Accuracy for every ordering", per_ordering),
    ]


def _rho(entries: Sequence[Entry], measure: str, snr: Sequence[float | None] | None = None) -> Any:
    snr = column(entries, "snr") if snr is None else snr
    return or_reason(correlation.spearman, column(entries, measure), snr)


def _robustness(entries: list[Entry], measure: str) -> Iterator[dict[str, Any]]:
    families = [entry.family for entry in entries]
    subsets = {"all": entries}
    if len(set(families)) > 1:
        largest = max(families, key=families.count)
        subsets |= {f"without {f}": [e for e in entries if e.family != f] for f in families}
        subsets[f"only {largest}"] = [entry for entry in entries if entry.family == largest]
    for label, subset in subsets.items():
        rho = _rho(subset, measure)
        row = {"models_kept": label, "models": len(subset), "spearman": rho}
        if not isinstance(rho, str):
            columns = column(subset, measure), column(subset, "snr")
            row["permutation_p"] = or_reason(correlation.permutation_p_value, *columns)
            if len(subset) > 3 and abs(rho) < 1:
                row["spearman"] = Estimate(rho, *correlation.spearman_interval(rho, len(subset)))
        yield row


def snr_at_depth(entry: Entry, depth: float) -> float:
    by_layer = entry.summary["snr_by_layer"]
    return float(np.interp(depth, np.linspace(0, 1, len(by_layer)), by_layer))


def correlation_tables(collection: Collection) -> list[Table]:
    robustness, variants, by_depth = [], [], []
    for name, entries in collection.by_setting().items():
        robustness += [{"setting": name} | row for row in _robustness(entries, collection.measure)]
        measures = [m for m in ACCURACIES if None not in column(entries, m)]
        for variant in dict.fromkeys(v for entry in entries for v in entry.snr_variants()):
            snr = [entry.snr_variants().get(variant) for entry in entries]
            variants.append(
                {"setting": name, "snr": variant} | {m: _rho(entries, m, snr) for m in measures}
            )
        for depth in DEPTHS:
            rho = _rho(
                entries, collection.measure, [snr_at_depth(entry, depth) for entry in entries]
            )
            if not isinstance(rho, str):
                by_depth.append({"setting": name, "relative_depth": depth, "spearman": rho})
    return [
        Table(
            "correlation_robustness",
            "Spearman's rho with families left out",
            robustness,
            "The interval and the p-value treat models as independent; related models are not.",
        ),
        Table(
            "correlation_variants",
            "Spearman's rho under every variant",
            [row for row in variants if len(row) > 2],
            "All variants are shown, and none is corrected for the number tried.",
        ),
        Table("correlation_by_depth", "Spearman's rho by relative depth", by_depth),
    ]


def intervention_table(collection: Collection) -> Table:
    rows = []
    for entry in collection.entries:
        for effects in entry.interventions:
            who = _who(entry) | {"layers": " ".join(map(str, effects["levels"]))}
            baseline = {name: Estimate(*values) for name, values in effects["baseline"].items()}
            blank = dict.fromkeys(("rank", "variance_share", "scale"))
            rows.append(who | {"subspace": "none"} | blank | baseline)
            for condition in effects["conditions"]:
                described = {key: condition[key] for key in ("subspace", *blank)}
                rows.append(
                    who | described | {n: Estimate(*v) for n, v in condition["change"].items()}
                )
    note = (
        "On held-out problems. The row for no subspace is the plain run; the others are changes "
        "from it, paired by prompt, with 95% intervals over problems."
    )
    return Table("interventions", "Interventions", rows, note)
