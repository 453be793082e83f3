"""The spread between workdirs of different seeds."""

from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Any

from permsnr_jax.report.entries import Collection, Entry
from permsnr_jax.report.render.table import Table
from permsnr_jax.report.sections.paper import table_one
from permsnr_jax.report.sections.section import Section


def seed_tables(collection: Collection) -> list[Table]:
    """The tables have rows only for what several seeds have measured."""
    summaries: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for entry in collection.comparable():
        summaries.setdefault((entry.model, entry.summary.setting + entry.condition), []).append(
            vars(entry.summary)
        )
    results = [
        {"model": model, "setting": setting}
        | _spread(by_seed, (collection.measure, "snr"))
        | _spread(by_seed, ("position_baseline", "snr_shuffled"), only="mean")
        for (model, setting), by_seed in summaries.items()
        if len(by_seed) > 1
    ]
    # Correlations over different models would differ by more than their seed.
    alike: dict[tuple[str, tuple[str, ...]], list[dict[str, Any]]] = {}
    groups: Sequence[list[Entry]] = list(collection.by_setting().values())
    for entries, row in zip(groups, table_one(collection).rows, strict=True):
        key = (
            entries[0].summary.setting + entries[0].condition,
            tuple(entry.model for entry in entries),
        )
        alike.setdefault(key, []).append(row)
    correlations = [
        {"setting": setting, "models": len(models)}
        | _spread(rows, ("spearman", "partial_spearman"))
        for (setting, models), rows in alike.items()
        if len(rows) > 1 and all(isinstance(row["spearman"], float) for row in rows)
    ]
    note = "A seed draws problems, orderings and samples. sd is the sample standard deviation."
    return [
        Table("seeds", "Results across seeds", results, note),
        Table("correlation_seeds", "Correlations across seeds", correlations),
    ]


def _spread(rows: list[dict[str, Any]], names: Sequence[str], only: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {"seeds": len(rows)}
    for name in names:
        values = [row[name] for row in rows]
        if all(isinstance(value, float) for value in values):
            for label, statistic in {"mean": fmean, "sd": stdev, "min": min, "max": max}.items():
                if only in ("", label):
                    found[f"{name}_{label}"] = statistic(values)  # type: ignore[operator]
    return found


SECTION = Section(
    "seeds",
    "How much does the seed matter?",
    ("seeds", "correlation_seeds"),
    main_tables=seed_tables,
    joins_workdirs=True,
)
