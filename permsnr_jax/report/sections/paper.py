"""The paper's own numbers: each model's result, its Table 1 and its Figure 1."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from permsnr_jax.analysis.correlation import partial_spearman, spearman
from permsnr_jax.config.paper import paper_models
from permsnr_jax.report.entries import Collection, Entry, by_model_and_file, column, or_reason
from permsnr_jax.report.figure_one import figure_one
from permsnr_jax.report.render.canvas import pages
from permsnr_jax.report.render.table import Table
from permsnr_jax.report.sections.section import Drawing, Section
from permsnr_jax.tasks.positions import best_position_rule

RESULT_COLUMNS = [
    *("model", "setting", "accuracy", "snr", "snr_shuffled", "position_baseline"),
    *("strict_accuracy", "forced_choice_accuracy", "unparsed", "cut_off"),
    *("problems", "stories", "orderings", "seed"),
    *("id", "family", "size", "parameters", "revision", "step", "backend", "dtype", "snr_formula"),
]


# Spearman, partial Spearman and its p-value.
PUBLISHED = {
    "d2m4": (0.862, 0.815, 2.13e-4),
    "d2m7": (0.729, 0.647, 9.11e-3),
    "d3m4": (0.621, 0.469, 0.078),
}


def results(collection: Collection, columns: Sequence[str] = RESULT_COLUMNS) -> Table:
    rows = []
    for entry in collection.entries:
        values = vars(entry.summary) | {"model": entry.model, "id": entry.number}
        values["setting"] = entry.summary.setting + entry.condition
        values |= {"size": entry.size, "family": entry.family}
        values["snr_formula"] = (entry.summary.snr_formula or "paper") if entry.has_snr else None
        rows.append({name: values[name] for name in columns})
    return Table("results", "Results", rows)


def headline(collection: Collection) -> Table:
    varying = [
        name
        for name in ("seed", "problems", "orderings", "dtype")
        if len({getattr(entry.summary, name) for entry in collection.entries}) > 1
    ]
    for name, usual in (("step", None), ("backend", "jax")):
        if any(getattr(entry.summary, name) != usual for entry in collection.entries):
            varying.append(name)
    measures = ["accuracy", "position_baseline", "snr", "snr_shuffled"]
    measures += ["strict_accuracy", "forced_choice_accuracy", "unparsed", "cut_off"]
    table = results(collection, ["id", "model", "setting", *measures, *varying])
    if not any(entry.summary.snr_formula == "corrected" for entry in collection.entries):
        return table
    return replace(
        table, headings={"snr": "corrected SNR", "snr_shuffled": "corrected SNR shuffled"}
    )


def overall(collection: Collection) -> Table:
    """A row for each model and file, where the file's line counts make several settings."""
    groups = by_model_and_file(
        (e, e) for e in collection.entries if not (e.is_fixed or e.is_retired)
    )

    def mean(entries: Sequence[Entry], name: str) -> float | None:
        measured = [entry for entry in entries if getattr(entry.summary, name) is not None]
        if name == "position_baseline" and measured:  # one rule for the whole file
            return (best_position_rule(*(entry.setting for entry in measured)) or (None,))[0]
        return (
            fmean([getattr(e.summary, name) for e in measured], [e.extent[0] for e in measured])
            if measured
            else None
        )

    names = ("accuracy", "forced_choice_accuracy", "position_baseline", "snr", "snr_shuffled")
    rows = [
        {"model": model, "file": file, "settings": len(entries)}
        | {"problems": sum(entry.extent[0] for entry in entries)}
        | {name: mean(entries, name) for name in names}
        for (model, file), entries in groups.items()
        if any(entry.setting.name != file for entry in entries)
    ]
    note = "Means over the finished settings, weighted by their problems."
    return Table("overall", "Overall", rows, note)


def table_one(collection: Collection) -> Table:
    rows = []
    for name, entries in collection.by_setting().items():
        accuracy, snr = column(entries, collection.measure), column(entries, "snr")
        partial = or_reason(partial_spearman, accuracy, snr, [entry.size for entry in entries])
        rho, p = (partial, None) if isinstance(partial, str) else partial
        row = {
            "setting": name,
            "models": len(entries),
            "spearman": or_reason(spearman, accuracy, snr),
        }
        row |= {"partial_spearman": rho, "partial_p": p}
        if (published := PUBLISHED.get(entries[0].summary.setting)) and _is_papers_study(entries):
            labels = ("published_spearman", "published_partial", "published_p")
            row |= dict(zip(labels, published, strict=True))
        rows.append(row)
    title = f"Correlation of {collection.measure.replace('_', ' ')} with SNR (the paper's Table 1)"
    return Table(
        "table1", title, rows, "The partial correlation is given each model's nominal size."
    )


def _is_papers_study(entries: Sequence[Entry]) -> bool:
    sizes = {(entry.summary.problems, entry.summary.orderings) for entry in entries}
    names = sorted(entry.source.partition("@")[0] for entry in entries)
    return names == sorted(paper_models()) and sizes == {(100, 50)}


def drawings(collection: Collection) -> Iterator[Drawing]:
    measure = collection.measure
    groups = [
        group
        for group in collection.by_setting().values()
        if len(group) > 2 and None not in column(group, measure)
    ]
    caption = "The paper's Figure 1: accuracy against SNR, with 95% intervals."
    if any(len(set(column(group, "snr"))) > 1 for group in groups):
        caption += " The dashed line is a linear fit, to guide the eye."
    yield Drawing(
        "figure1", caption, (figure_one(page, measure) for page in pages(groups, 6)), opens=0
    )


SECTION = Section(
    "paper",
    "The paper's measures",
    ("overall", "results", "table1"),
    ("figure1",),
    main_tables=lambda collection: [
        overall(collection),
        headline(collection),
        table_one(collection),
    ],
    drawings=drawings,
)
