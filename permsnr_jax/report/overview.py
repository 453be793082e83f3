"""What the page holds: the study's description, its findings, and its sections."""

import functools
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from permsnr_jax.report.entries import Collection, Entry
from permsnr_jax.report.findings import Said
from permsnr_jax.report.grid import grid_data
from permsnr_jax.report.phrases import counted, few_of
from permsnr_jax.report.render.page import Part, Picture, render_page
from permsnr_jax.report.render.table import Table
from permsnr_jax.report.sections import SECTIONS
from permsnr_jax.tasks.items import Items

_PROVENANCE = ("fixed", "sizes", "versions", "devices")
_EXAMPLE_CHARACTERS = 3000
_MAIN_TABLES = ("comparison", "verdicts", "options", "table1", "overall", "results")  # best first


def page(
    collection: Collection,
    found: Said,
    tables: Mapping[str, Sequence[Table]],
    pictures: Mapping[str, Sequence[Picture]],
    files: Mapping[str, str | bytes],
) -> str:
    sections = []
    for section in SECTIONS:
        key = section.key
        shown = [_for_page(table, collection) for table in tables[key]]
        sentences = found.by_section.get(key, [])
        if shown or sentences:
            sections.append(Part(key, section.heading, sentences, shown, pictures.get(key, [])))
    by_name = {table.name: table for part in sections for table in part.tables}
    if not all(entry.is_like_the_paper for entry in collection.entries):
        by_name.pop("table1", None)
    provenance = collection.manifest.model_dump(include=set(_PROVENANCE))
    # From the results, because the torch backend has a dtype of its own.
    dtypes = sorted({entry.summary.dtype or "" for entry in collection.entries} - {""})
    provenance["fixed"] = collection.manifest.fixed | {"dtype": ", ".join(dtypes)}
    return render_page(
        study=_study(collection),
        findings=found.findings,
        main_table=next(filter(None, map(by_name.get, _MAIN_TABLES)), None),
        opening=pictures.get("opening", []),
        sections=sections,
        files=files,
        latex=functools.partial(for_paper, collection=collection),
        notes=[*found.notes, *collection.public_notes],
        grid=grid_data(collection),
        provenance=json.dumps(provenance, indent=2),
    )


def for_paper(table: Table, collection: Collection) -> str:
    names = {entry.model: entry.short_name for entry in collection.entries}
    return _for_page(table, collection).latex(names)


def _for_page(table: Table, collection: Collection) -> Table:
    """Without a column that could only repeat the study's one setting, file or measure."""
    kinds = {
        "setting": {entry.setting.name for entry in collection.entries},
        "file": {entry.file for entry in collection.entries},
        "measure": {measure for entry in collection.entries for measure in entry.answers},
    }
    repeated = [
        name
        for name, values in kinds.items()
        if len(values | {r.get(name) for r in table.rows}) == 1
    ]
    return replace(table.defined(), headings={**table.headings, **dict.fromkeys(repeated)})


def _study(collection: Collection) -> dict[str, Any] | None:
    """The study's size, what each setting's name means, and one problem in two orderings."""
    if not collection.entries:
        return None
    largest = {entry.setting.name: entry for entry in collection.comparable()}
    setting = min(largest.values(), key=lambda e: e.setting.name not in collection.leading).setting
    first = setting.problems[0]
    half = _EXAMPLE_CHARACTERS // 2
    kinds = {
        e.model: "model" if e.is_plain else "random twin" if e.summary.twin else "set model"
        for e in collection.entries
    }
    return {
        "name": few_of([entry.file for entry in collection.entries]),
        "names": few_of([entry.short_name for entry in collection.entries]),
        "noun": first.noun,
        "is_by_place": any(e.summary.snr_formula == "by_place" for e in collection.entries),
        "has_snr": any(entry.has_snr for entry in collection.entries),
        "models": ", ".join(counted(n, kind) for kind, n in Counter(kinds.values()).items()),
        "prompts": counted(sum(e.extent[0] * e.extent[1] for e in collection.entries), "prompt"),
        "settings": {name: _described(entry) for name, entry in largest.items()},
        "system": first.system,
        "example": [
            (
                text if len(text) <= 2 * half else f"{text[:half]}\n[...]\n{text[-half:]}",
                asked.answer,
            )
            for ordering in setting.orderings[:2]
            for text, asked in [(first.user_text(ordering), first.under(ordering))]
        ],
    }


def _described(entry: Entry) -> str:
    problems, orderings, _ = entry.extent
    first = entry.setting.problems[0]
    shown = entry.setting.design.phrase.format(counted(orderings, "ordering"), first.noun)
    text = f"{counted(problems, 'problem')} with {counted(len(first.lines), first.noun)}, each in "
    text += "its original order only." if orderings == 1 else f"{shown}."
    if first.items is Items.RULES:
        depth = len(first.needed)
        distractors = len(first.lines) // depth - 1
        text += (
            f" The answer takes a chain of {counted(depth, 'rule')} (the depth, d), hidden among "
            f"{counted(distractors, 'other chain')} (the distractors, m)."
        )
    return text
