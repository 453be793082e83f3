"""Checks on the correlation across models. docs/controls.md explains each column."""

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from permsnr_jax.analysis import correlation
from permsnr_jax.analysis.intervals import Estimate
from permsnr_jax.report.entries import ACCURACIES, Collection, Entry, column, or_reason
from permsnr_jax.report.phrases import ALPHA, Finding, few_of, listed, span
from permsnr_jax.report.render.canvas import fitted, grid, legend
from permsnr_jax.report.render.marks import look
from permsnr_jax.report.render.table import Table, Term, Undefined, display, heading
from permsnr_jax.report.sections.paper import table_one
from permsnr_jax.report.sections.section import Drawing, Section

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DEPTHS = [step / 10 for step in range(1, 11)]  # the embedding's SNR is zero by construction
_MOST_LISTED = 3  # settings, in a sentence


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
        Table(
            "correlation_by_depth",
            "Spearman's rho by relative depth",
            _by_depth(collection),
            is_long=True,
        ),
    ]


def _by_depth(collection: Collection) -> list[dict[str, Any]]:
    rows = []
    for name, entries in collection.by_setting().items():
        for depth in DEPTHS:
            snrs = [_snr_at_depth(entry, depth) for entry in entries]
            if not isinstance(rho := _rho(entries, collection.measure, snrs), str):
                rows.append({"setting": name, "relative_depth": depth, "spearman": rho})
    return rows


def sentences(collection: Collection) -> Iterator[str]:
    groups = collection.leading_by_setting()
    found = {}
    undefined = dict[str, list[str]]()
    for name, entries in groups.items():
        checks = tested(entries, collection.measure)
        if not isinstance(rho := checks["spearman"], Undefined):
            found[name] = checks
        elif sum(entry.setting.name == name and entry.has_snr for entry in collection.entries) > 1:
            is_measured = None not in column(entries, collection.measure)
            reason = rho.reason if is_measured else "accuracy is not measured"
            undefined.setdefault(reason, []).append(name)
    if found:
        is_asked = all(groups[name][0].is_like_the_paper for name in found)
        for text in _on_correlations(found, groups, collection):
            yield Finding(text) if is_asked else text
    served = {
        entry.model for entry in collection.judged if entry.is_served and entry.is_like_the_paper
    }
    if len(served) > 2 and not groups:
        yield Finding(
            "No correlation with the SNR is given, because a server gives no hidden states."
        )
    for reason, names in undefined.items():
        text = f"No correlation is given for {few_of(names)} ({reason})."
        is_asked = any(
            len(groups[name]) > 2 and groups[name][0].is_like_the_paper for name in names
        )
        yield Finding(text) if is_asked else text


def _on_correlations(
    found: dict[str, dict[str, Any]], groups: dict[str, list[Entry]], collection: Collection
) -> Iterator[str]:
    is_named = len({entry.setting.name for entry in collection.entries if entry.has_snr}) > 1
    values = []
    for name, checks in found.items():
        where = f" in {name}" if is_named else ""
        values.append(
            f"{_rho_text(checks['spearman'].value)}{where} (p = {display(checks['permutation_p'])})"
        )
    if len(found) > _MOST_LISTED:
        rhos = [checks["spearman"].value for checks in found.values()]
        values = [f"{_all_of(rhos)} in {len(found)} settings"]
    yield (
        f"Across {span([len(groups[name]) for name in found], str)} models, the rank correlation "
        f"of {heading(collection.measure)} with SNR is {listed(values)}."
    )
    texts = []
    rows = [row for row in table_one(collection).rows if row["setting"] in found]
    if partial := _all_of([row["partial_spearman"] for row in rows]):
        texts.append(f"With their size held fixed, it is {partial}.")
    if min(checks["permutation_p"] for checks in found.values()) > ALPHA / len(found):
        texts.append("That shows neither a link nor its absence.")
    elif any(len({e.family for e in groups[name]}) < len(groups[name]) for name in found):
        texts.append("Some of the models are related, which makes p too small.")
        if within := _all_of([checks["within_families"] for checks in found.values()]):
            texts.append(f"Within families, it is {within}.")
    else:
        texts.append("A small p shows a link if these models are unrelated, but not a cause.")
    yield " ".join(texts)


def _all_of(rhos: list[Any]) -> str:
    """In the order of their settings. It is empty unless each is defined."""
    if any(isinstance(rho, Undefined) for rho in rhos):
        return ""
    return span(rhos, _rho_text) if len(rhos) > _MOST_LISTED else listed(list(map(_rho_text, rhos)))


def _rho_text(rho: float) -> str:
    return f"{round(rho, 2) + 0.0:.2f}"


def drawings(collection: Collection) -> Iterator[Drawing]:
    if rows := _by_depth(collection):
        caption = "The correlation when SNR is taken at one relative depth."
        yield Drawing("correlation_by_depth", caption, map(_draw, [rows]))


def _draw(all_rows: list[dict[str, Any]]) -> "Figure":
    figure, (axes,) = grid(1, 1, 2.6, extra=0.4)
    for index, (name, rows) in enumerate(itertools.groupby(all_rows, lambda row: row["setting"])):
        points = np.array([(row["relative_depth"], row["spearman"]) for row in rows])
        axes.plot(*points.T, markersize=4, label=fitted(name, 30), **look(index))
    axes.axhline(0, color="0.7", linewidth=0.8)
    axes.set(xlabel="relative depth", ylabel="Spearman's \u03c1", ylim=(-1.05, 1.05))
    legend(figure, [axes])
    return figure


SECTION = Section(
    "correlation",
    "Is the correlation real?",
    ("correlation_robustness", "correlation_variants", "correlation_by_depth"),
    ("correlation_by_depth",),
    tables=correlation_tables,
    drawings=drawings,
    sentences=sentences,
)
