"""Each set model beside the plain model that it was made from, problem by problem."""

from collections.abc import Iterator
from typing import Any

from permsnr_jax.analysis.intervals import difference_interval, share_interval
from permsnr_jax.models.catalog import SET
from permsnr_jax.report.entries import Collection, Entry
from permsnr_jax.report.render.table import Table, Term


def set_pairs(collection: Collection) -> Iterator[tuple[Entry, Entry]]:
    entries = {(e.setting.name, e.model): e for e in collection.comparable() if e.extent[1] > 1}
    for (setting, model), entry in entries.items():
        plain = entries.get((setting, model.replace(SET, "", 1)))
        if entry.summary.as_set and plain and entry.setting.has_keys:
            yield plain, entry


def set_table(collection: Collection) -> Table:
    rows: list[dict[str, Any]] = []
    for plain, as_set in set_pairs(collection):
        for measure in (name for name in plain.answers if name in as_set.answers):
            answers = plain.answers[measure]
            hits = as_set.answers[measure].hits
            parts = {
                "reference": answers.hits[:, :1],
                "shuffles": answers.hits[:, 1:],
                "as_set": hits,
            }
            row = {
                name: share_interval(part_hits, answers.samples)
                for name, part_hits in parts.items()
            }
            for name in ("shuffles", "reference"):
                row[f"set_less_{name}"] = difference_interval(hits, parts[name], answers.samples)
            rows.append(
                plain.who | {"measure": Term(measure)} | row | {"set_snr": as_set.summary.snr}
            )
    note = (
        "With set attention, no item sees another and all have the same position, so their order "
        "cannot reach the model. The model was not trained to read in this way, so a loss may come "
        "from that and not from the missing order."
    )
    return Table("set_attention", "Accuracy with the items read as a set", rows, note)


def carries_order(entry: Entry) -> bool:
    """Whether an item's text depends on its place, as with a letter or a number."""
    problem = entry.setting.problems[0]
    return problem.shown(0, 0) != problem.shown(0, 1)
