"""Draws the figures, and writes tables/, figures/ and report.html."""

from permsnr_jax.report.entries import Collection
from permsnr_jax.report.render.destination import Destination
from permsnr_jax.report.render.table import Table
from permsnr_jax.report.sections import all_tables


def write_files(
    collection: Collection, target: Destination, found: list[str], main: dict[str, list[Table]]
) -> None:
    """`found` are the opening sentences. Files of an earlier report that this one lacks go."""
    # Imported late: matplotlib takes a second, and the results are shown first.
    from permsnr_jax.report.figures import draw_all
    from permsnr_jax.report.overview import for_paper, page

    tables = {
        section: [table for table in group if table.defined().rows]
        for section, group in all_tables(collection, main).items()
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
