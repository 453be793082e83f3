"""report.html: one file that works offline."""

import base64
import json
import re
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

import jinja2

from permsnr_jax.report.entries import Collection, Entry
from permsnr_jax.report.figures import Picture
from permsnr_jax.report.findings import counted, findings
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
_MOST_ROWS = 200  # longer tables are in tables/ only
_EXAMPLE_CHARACTERS = 4000
_RESPONSE_CHARACTERS = 12_000_000  # a full study's responses would make the page too large to open


def render_page(
    collection: Collection,
    tables: Mapping[str, Sequence[Table]],
    pictures: Mapping[str, Sequence[Picture]],
) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    template = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    shown_tables = {
        key: [own for table in group if (own := table.defined()).rows]
        for key, group in tables.items()
    }
    sections = [
        {
            "key": key,
            "heading": heading,
            "tables": shown_tables[key],
            "pictures": pictures.get(key, []),
        }
        for key, heading in _HEADINGS.items()
        if shown_tables[key]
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
    provenance = collection.manifest.model_dump(include=set(_PROVENANCE))
    dtypes = sorted({entry.summary.dtype for entry in collection.entries})  # torch has its own
    provenance["fixed"] = collection.manifest.fixed | {"dtype": ", ".join(dtypes)}
    return environment.from_string(template).render(
        study=_study(collection),
        findings=findings(collection),
        opening=pictures.get("opening", []),
        sections=sections,
        notes=collection.public_notes,
        most_rows=_MOST_ROWS,
        responses={"results": browsable, "settings": settings},
        provenance=json.dumps(provenance, indent=2),
    )


def _study(collection: Collection) -> dict[str, Any] | None:
    """The study's size, what each setting's name means, and one problem in two orderings."""
    if not collection.entries:
        return None
    largest = {entry.setting.name: entry for entry in collection.comparable()}
    setting = next(iter(largest.values())).setting
    prompts = [setting.problems[0].user_text(ordering) for ordering in setting.orderings[:2]]
    half = _EXAMPLE_CHARACTERS // 2
    return {
        "models": counted(len({entry.model for entry in collection.entries}), "model"),
        "prompts": counted(sum(e.extent[0] * e.extent[1] for e in collection.entries), "prompt"),
        "settings": {name: _described(entry) for name, entry in largest.items()},
        "example": [
            (text if len(text) <= 2 * half else f"{text[:half]}\n[...]\n{text[-half:]}", own.answer)
            for index, text in enumerate(prompts)
            for own in [setting.asked(0, index)]
        ],
    }


def _described(entry: Entry) -> str:
    (problems, orderings, _), first = entry.extent, entry.setting.problems[0]
    text = f"{counted(problems, 'problem')}, each in the same {counted(orderings, 'ordering')}. "
    if first.needed and (named := re.match(r"d(\d+)m(\d+)", entry.setting.name)):
        depth, distractors = map(int, named.groups())
        return text + (
            f"The answer takes a chain of {counted(depth, 'rule')} (the depth, d), hidden among "
            f"{counted(distractors, 'other chain')} (the distractors, m)."
        )
    moved = counted(len(first.lines), "option" if first.lettered else "line")
    return text + f"They come from a file, and have {moved} to reorder."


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
