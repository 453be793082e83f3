"""Makes a report: shows its findings and main tables, and then writes its files."""

import contextlib
import logging
import re
import textwrap
from collections.abc import Callable, Sequence

from permsnr_jax.config.fields import ReportOptions
from permsnr_jax.io import files
from permsnr_jax.report import writing
from permsnr_jax.report.entries import Collection
from permsnr_jax.report.findings import said
from permsnr_jax.report.gather import collect, open_compatible
from permsnr_jax.report.render.destination import Destination
from permsnr_jax.report.sections import SECTIONS, paper
from permsnr_jax.workdir.advisories import is_of_first_version
from permsnr_jax.workdir.reading import Workdir

log = logging.getLogger(__name__)


def destination(
    workdirs: Sequence[Workdir], output: str | None = None, settings: Sequence[str] = ()
) -> Destination:
    """`settings` are those that a run is about to add. Raises if a user's file is in the way."""
    joins = len(workdirs) > 1
    path = workdirs[0].path / "combined" if joins else workdirs[0].path
    stored = [name for workdir in workdirs for name in workdir.manifest.settings]
    flag = "--output" if output or joins else "--workdir"
    sections = [section for section in SECTIONS if joins or not section.joins_workdirs]
    tables = [name for section in sections for name in section.table_names]
    named = "|".join(map(re.escape, [*stored, *settings]))
    setting = rf"({named})(_seed\d+)?(@.+)?"
    figures = "|".join(
        name.format(setting) for section in sections for name in section.figure_names
    )
    target = Destination(files.as_path(output) if output else path, tables, figures, flag)
    if not output and is_of_first_version(workdirs[0].manifest):  # its report may list no files
        target.set_unlisted_aside()
    target.check()
    return target


def write_report(
    paths: Sequence[str],
    options: ReportOptions,
    target: Destination | None = None,
    show: Callable[[str], None] = lambda text: None,
    known_skips: Sequence[str] = (),
    only: Sequence[str] = (),
) -> None:
    """`show` gets the main tables as text, before the figures are drawn.

    `known_skips` are models whose reason was already shown. `only` names the models to keep.
    """
    workdirs = open_compatible(paths)
    with contextlib.ExitStack() as stack:
        for workdir in workdirs:
            stack.enter_context(workdir.listed_once())
        _report(
            collect(workdirs, options, only), target or destination(workdirs), show, known_skips
        )


def _report(
    collection: Collection,
    target: Destination,
    show: Callable[[str], None],
    known_skips: Sequence[str],
) -> None:
    main = {section.key: section.main_tables(collection) for section in SECTIONS}
    found = said(collection)
    shown = (table.defined() for group in main.values() for table in group if not table.is_long)
    parts = [
        "\n".join(textwrap.fill(text, 100, break_on_hyphens=False) for text in found.findings)
        or "No result is finished."
    ]
    parts += [table.text() for table in shown if table.rows]
    told = tuple(f"{model} was skipped: " for model in known_skips)
    notes = [note for note in (*found.notes, *collection.notes) if not note.startswith(told)]
    if known_skips:
        notes.append(f"{len(known_skips)} model(s) were skipped; the log and the report say why.")
    show("\n\n".join(filter(None, [*parts, "\n".join(notes)])))
    results = paper.results(collection)
    target.write({"results.csv": results.csv(paper.RESULT_COLUMNS)})
    writing.write_files(collection, target, found, main)
    log.info("the report is %s", target.path / "report.html")
