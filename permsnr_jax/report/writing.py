"""Draws the figures, and writes tables/, figures/ and report.html."""

import io
import itertools
from collections.abc import Iterator

from permsnr_jax.report.entries import Collection
from permsnr_jax.report.findings import Said
from permsnr_jax.report.overview import for_paper, page
from permsnr_jax.report.render.canvas import style
from permsnr_jax.report.render.destination import Destination
from permsnr_jax.report.render.page import Picture
from permsnr_jax.report.render.table import Table
from permsnr_jax.report.sections import SECTIONS
from permsnr_jax.report.sections.section import Drawing


def write_files(
    collection: Collection, target: Destination, found: Said, main: dict[str, list[Table]]
) -> None:
    """Files of an earlier report that this one lacks go."""
    tables = {}
    for section in SECTIONS:
        all_tables = [*main[section.key], *section.tables(collection)]
        tables[section.key] = [table for table in all_tables if table.defined().rows]
    contents: dict[str, str | bytes] = {}
    names = [name for entry in collection.entries for name in (entry.label, entry.setting.name)]
    for table in itertools.chain(*tables.values()):
        names += [str(row["choice"]) for row in table.rows if "choice" in row]
        contents[f"tables/{table.name}.csv"] = table.csv()
        if not table.is_long:
            contents[f"tables/{table.name}.md"] = table.markdown()
            contents[f"tables/{table.name}.tex"] = for_paper(table, collection)
    with style(names):
        pictures = _pictures(collection)
    for picture in itertools.chain(*pictures.values()):
        contents[f"figures/{picture.name}.png"] = picture.png
        contents[f"figures/{picture.name}.pdf"] = picture.pdf
    contents["report.html"] = page(collection, found, tables, pictures, contents)
    target.write(contents)
    target.remove_all_but(contents)


def _pictures(collection: Collection) -> dict[str, list[Picture]]:
    """By the key of the section that shows them, or as the page's "opening"."""
    drawn = []
    for section in SECTIONS:
        for drawing in section.drawings(collection):
            if saved := list(_saved(drawing)):
                drawn.append((section.key, drawing, saved))
    ranked = [drawing for _, drawing, _ in drawn if drawing.opens is not None]
    opening = min(ranked, key=lambda drawing: drawing.opens or 0, default=None)
    pictures: dict[str, list[Picture]] = {}
    for key, drawing, saved in drawn:
        pictures.setdefault("opening" if drawing is opening else key, []).extend(saved)
    return pictures


def _saved(drawing: Drawing) -> Iterator[Picture]:
    for number, figure in enumerate(drawing.pages, 1):
        png, pdf = io.BytesIO(), io.BytesIO()
        figure.savefig(png, format="png", dpi=200)
        figure.set_layout_engine("none")  # laid out once, for both formats
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
        name = drawing.name if number == 1 else f"{drawing.name}_page{number}"
        yield Picture(name, drawing.caption, png.getvalue(), pdf.getvalue())
