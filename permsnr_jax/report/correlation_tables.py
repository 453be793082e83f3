"""Checks on the correlation across models. docs/controls.md explains each column."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from permsnr_jax.analysis import correlation
from permsnr_jax.analysis.intervals import Estimate
from permsnr_jax.report.entries import ACCURACIES, Collection, Entry
from permsnr_jax.report.paper_tables import column, or_reason
from permsnr_jax.report.render.table import Table, Term

DEPTHS = [step / 10 for step in range(1, 11)]  # the embedding's SNR is zero by construction


def _rho(entries: Sequence[Entry], measure: str, snr: Sequence[float | None]) -> Any:
    return or_reason(correlation.spearman, column(entries, measure), snr)


def tested(entries: Sequence[Entry], measure: str) -> dict[str, Any]:
    """Spearman's rho and the checks on it, or the reason for each that fails."""
    columns = column(entries, measure), column(entries, "snr")
    rho = or_reason(correlation.spearman, *columns)
    if isinstance(rho, str):
        return {"spearman": rho}
    has_interval = len(entries) > 3 and abs(rho) < 1
    ends = correlation.spearman_interval(rho, len(entries)) if has_interval else ()
    families = [entry.family for entry in entries]
    return {
        "spearman": Estimate(rho, *ends),
        "permutation_p": or_reason(correlation.permutation_p_value, *columns),
        "within_families": or_reason(correlation.within_families, *columns, families),
    }


def _subsets(entries: list[Entry]) -> Iterator[tuple[str, list[Entry]]]:
    yield "all", entries
    families = [entry.family for entry in entries]
    if len(set(families)) > 1:
        for family in dict.fromkeys(families):
            yield f"without {family}", [entry for entry in entries if entry.family != family]
        largest = max(families, key=families.count)
        yield f"only {largest}", [entry for entry in entries if entry.family == largest]


def _variants(entry: Entry) -> dict[str, float]:
    """The SNR's variants, and its between and within terms.

    A term's size varies vastly by layer, so it is a geometric mean over those after the embedding.
    """
    found = entry.snr_variants()
    for part in ("explained_snr", "remaining_snr"):
        if (value := entry.control(part)) is not None:
            found[part] = value
    for term in ("between", "within"):
        with np.errstate(divide="ignore"):
            logs = np.log(np.maximum(getattr(entry.summary, f"{term}_by_layer")[1:], 0))
        found[term] = float(np.exp(logs.mean()))
    return found


def _snr_at_depth(entry: Entry, depth: float) -> float:
    by_layer = entry.summary.snr_by_layer
    return float(np.interp(depth, np.linspace(0, 1, len(by_layer)), by_layer))


def correlation_tables(collection: Collection) -> list[Table]:
    robustness = []
    variants = []
    by_depth = []
    measure = collection.measure
    for name, entries in collection.by_setting().items():
        robustness += [
            {"setting": name, "models_kept": label, "models": len(kept)} | tested(kept, measure)
            for label, kept in _subsets(entries)
        ]
        measures = [m for m in ACCURACIES if None not in column(entries, m)]
        found = list(map(_variants, entries))
        for variant in dict.fromkeys(key for snrs in found for key in snrs) if measures else ():
            snr = [snrs.get(variant) for snrs in found]
            variants.append(
                {"setting": name, "snr": Term(variant)}
                | {m: _rho(entries, m, snr) for m in measures}
            )
        for depth in DEPTHS:
            rho = _rho(entries, measure, [_snr_at_depth(entry, depth) for entry in entries])
            if not isinstance(rho, str):
                by_depth.append({"setting": name, "relative_depth": depth, "spearman": rho})
    return [
        Table(
            "correlation_robustness",
            "Spearman's rho, with families left out",
            robustness,
            "The interval and the permutation p treat models as independent. Relatives are not. "
            "The correlation within families leaves out what differs between families, and has no "
            "p-value, because no test of it keeps its level.",
        ),
        Table(
            "correlation_variants",
            "Spearman's rho for each variant of the SNR, and for its two terms",
            variants,
            "None is corrected for the number tried. Between and within are the SNR's numerator "
            "and denominator. Unlike their ratio, they grow with the scale of a model's states.",
        ),
        Table("correlation_by_depth", "Spearman's rho by relative depth", by_depth, is_long=True),
    ]
