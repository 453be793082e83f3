"""Which tables a report has, by section."""

from permsnr_jax.report import paper_tables
from permsnr_jax.report.answer_tables import accuracy_tables, measure_tables, order_tables
from permsnr_jax.report.comparison import comparison_table, differences
from permsnr_jax.report.correlation_tables import correlation_tables
from permsnr_jax.report.entries import Collection
from permsnr_jax.report.file_tables import file_tables
from permsnr_jax.report.intervention_tables import intervention_tables
from permsnr_jax.report.render.table import Table
from permsnr_jax.report.seeds import seed_tables
from permsnr_jax.report.sets import set_table
from permsnr_jax.report.snr_tables import explained_table, snr_tables


def main_tables(collection: Collection) -> dict[str, list[Table]]:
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


def all_tables(collection: Collection, main: dict[str, list[Table]]) -> dict[str, list[Table]]:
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
