"""report.html: one file that works offline."""

import base64
import json
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

import jinja2

from permsnr_jax.report.entries import Collection, Entry
from permsnr_jax.report.figures import Picture
from permsnr_jax.report.table import Table

_HEADINGS = {
    "paper": "The paper's measures",
    "training": "What changes during training?",
    "seeds": "How much does the seed matter?",
    "snr": "Is the SNR real?",
    "accuracy": "Is the accuracy real?",
    "invariance": "Are the answers order-invariant?",
    "correlation": "Is the correlation real?",
    "interventions": "Does the ordering signal matter?",
}
_PROVENANCE = ("fixed", "sizes", "versions", "devices")
_LONGEST_TABLE = 200  # longer ones are in tables/ only
_RESPONSE_CHARACTERS = 12_000_000  # a full study's responses would make the page too large to open


def render_page(
    collection: Collection,
    tables: Mapping[str, Sequence[Table]],
    pictures: Mapping[str, Sequence[Picture]],
) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    template = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    sections = [
        {"key": key, "heading": heading, "tables": tables[key], "pictures": pictures.get(key, [])}
        for key, heading in _HEADINGS.items()
        if tables[key]
    ]
    answered = [entry for entry in collection.entries if entry.responses]
    browsable = [_browsable(entry, _RESPONSE_CHARACTERS // len(answered)) for entry in answered]
    shown = max((result["rows"][-1][0] + 1 for result in browsable), default=0)
    settings = {
        entry.setting.name: {
            "orderings": entry.setting.orderings,
            "problems": [
                [p.before, p.lines, p.after, p.answer, p.separator, p.lettered]
                for p in entry.setting.problems[:shown]
            ],
        }
        for entry in sorted(answered, key=lambda entry: entry.extent)  # the largest stays
    }
    provenance = {key: collection.manifest.get(key) for key in _PROVENANCE}
    return environment.from_string(template).render(
        sections=sections,
        notes=collection.notes,
        longest=_LONGEST_TABLE,
        responses={"results": browsable, "settings": settings},
        provenance=json.dumps(provenance, indent=2),
    )


def _browsable(entry: Entry, budget: int) -> dict[str, Any]:
    """The first problems' responses, as many whole problems as the budget allows."""
    rows = []
    for row in entry.responses:
        if budget < 0 and row["ordering"] == 0:
            break
        rows.append(
            [
                row[key]
                for key in ("problem", "ordering", "text", "finished", "extracted", "outcome")
            ]
        )
        budget -= len(row["text"]) + 50
    return {
        "model": entry.model,
        "setting": entry.setting.name,
        "total": len(entry.responses),
        "rows": rows,
    }
