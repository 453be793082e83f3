"""Writes results.csv, tables/, figures/ and report.html."""

import contextlib
import logging
import re
import textwrap
from collections.abc import Callable, Sequence

from permsnr_jax.config.fields import ReportOptions
from permsnr_jax.io import files
from permsnr_jax.report import paper_tables
from permsnr_jax.report.answer_tables import accuracy_tables, measure_tables, order_tables
from permsnr_jax.report.comparison import comparison_table, differences
from permsnr_jax.report.correlation_tables import correlation_tables
from permsnr_jax.report.entries import Collection
from permsnr_jax.report.file_tables import file_tables
from permsnr_jax.report.findings import findings
from permsnr_jax.report.gather import collect, open_compatible
from permsnr_jax.report.intervention_tables import intervention_tables
from permsnr_jax.report.measures import MEASURES
from permsnr_jax.report.render.destination import Destination
from permsnr_jax.report.render.table import Table
from permsnr_jax.report.seeds import seed_tables
from permsnr_jax.report.sets import set_table
from permsnr_jax.report.snr_tables import explained_table, snr_tables
from permsnr_jax.workdir.reading import Workdir
from permsnr_jax.workdir.upgrade import may_lack_ledger

log = logging.getLogger(__name__)

# Patterns of the names that figures.py gives, beside those of the measures' panels.
_FIGURES = ("figure1", "correlation_by_depth", "accuracy_by_tau")
_FIGURES_OF_A_SETTING = (
    *("trajectory", "snr_by_layer(_and_step)?", "projection", "snr_explained"),
    *("set_attention", r"model\d+_intervention\d+"),
)


def destination(
    workdirs: Sequence[Workdir], output: str | None = None, settings: Sequence[str] = ()
) -> Destination:
    """`settings` are those that a run is about to add. Raises if a user's file is in the way."""
    joins = len(workdirs) > 1
    path = workdirs[0].path / "combined" if joins else workdirs[0].path
    stored = [name for workdir in workdirs for name in workdir.manifest.settings]
    flag = "--output" if output or joins else "--workdir"
    nothing = Collection([], "accuracy", workdirs[0].manifest, [], [])
    sections = _all_tables(nothing, _main_tables(nothing))
    tables = [
        table
        for key in sections
        if joins or key not in ("seeds", "comparison")
        for table in sections[key]
    ]
    named = "|".join(map(re.escape, [*stored, *settings]))
    of_a_setting = [*_FIGURES_OF_A_SETTING, *(m.panel.name for m in MEASURES if m.panel)]
    figures = "|".join([*_FIGURES, rf"({named})(_seed\d+)?(@.+)?_({'|'.join(of_a_setting)})"])
    target = Destination(files.as_path(output) if output else path, tables, figures, flag)
    if not output and may_lack_ledger(workdirs[0].manifest):
        target.set_unlisted_aside()
    target.check()
    return target


def write_report(
    paths: Sequence[str],
    options: ReportOptions,
    target: Destination | None = None,
    show: Callable[[str], None] = lambda text: None,
    said: Sequence[str] = (),
    only: Sequence[str] = (),
) -> None:
    """`show` gets the main tables as text, before the figures are drawn.

    `said` names skipped models whose reason was already shown. `only` names the models to keep.
    """
    workdirs = open_compatible(paths)
    with contextlib.ExitStack() as stack:
        for workdir in workdirs:
            stack.enter_context(workdir.listed_once())
        _report(collect(workdirs, options, only), target or destination(workdirs), show, said)


def _main_tables(collection: Collection) -> dict[str, list[Table]]:
    """The tables that the terminal shows, by section."""
    return {
        "order": [*measure_tables(collection, "order", main=True), *file_tables(collection)],
        "paper": [
            paper_tables.overall(collection),
            paper_tables.headline(collection),
            paper_tables.table_one(collection),
        ],
        "comparison": [comparison_table(list(differences(collection)))],
        "seeds": seed_tables(collection),
        "sets": [set_table(collection)],
        "interventions": intervention_tables(collection),
    }


def _all_tables(collection: Collection, main: dict[str, list[Table]]) -> dict[str, list[Table]]:
    *first, by_group = main["order"]
    return main | {
        "order": [*first, *order_tables(collection), by_group],
        "remedies": measure_tables(collection, "remedies"),
        "training": [paper_tables.trajectory(collection)],
        "accuracy": accuracy_tables(collection),
        "snr": snr_tables(collection),
        "explained": [explained_table(collection)],
        "correlation": correlation_tables(collection),
    }


def _report(
    collection: Collection, target: Destination, show: Callable[[str], None], said: Sequence[str]
) -> None:
    main = _main_tables(collection)
    found = findings(collection)
    shown = (table.defined() for group in main.values() for table in group if not table.is_long)
    parts = ["\n".join(textwrap.fill(text, 100) for text in found) or "No result is finished."]
    parts += [table.text() for table in shown if table.rows]
    told = tuple(f"{model} was skipped: " for model in said)
    notes = [note for note in collection.notes if not note.startswith(told)]
    if said:
        notes.append(f"{len(said)} model(s) were skipped; the log and the report say why.")
    show("\n\n".join(filter(None, [*parts, "\n".join(notes)])))
    results = paper_tables.results(collection)
    target.write({"results.csv": results.csv(paper_tables.RESULT_COLUMNS)})
    _write_files(collection, target, found, main)
    log.info("the report is %s", target.path / "report.html")


def _write_files(
    collection: Collection, target: Destination, found: list[str], main: dict[str, list[Table]]
) -> None:
    # Imported late: matplotlib takes a second, and the results are shown first.
    from permsnr_jax.report.figures import draw_all
    from permsnr_jax.report.overview import for_paper, page

    tables = {
        section: [table for table in group if table.defined().rows]
        for section, group in _all_tables(collection, main).items()
    }
    by_name = {table.name: table for group in tables.values() for table in group}
    pictures = draw_all(collection, by_name)
    contents: dict[str, str | bytes] = {}
    for name, table in by_name.items():
        contents[f"tables/{name}.csv"] = table.csv()
        if not table.is_long:
            contents[f"tables/{name}.md"] = table.markdown()
            contents[f"tables/{name}.tex"] = for_paper(table, collection)
    for picture in (picture for group in pictures.values() for picture in group):
        contents |= {
            f"figures/{picture.name}.png": picture.png,
            f"figures/{picture.name}.pdf": picture.pdf,
        }
    contents["report.html"] = page(collection, found, tables, pictures, contents)
    target.write(contents)
    target.remove_all_but(contents)
