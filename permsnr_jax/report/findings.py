"""What a study found: the few sentences that open its report."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from permsnr_jax.report.entries import Collection
from permsnr_jax.report.phrases import Caveat, Finding, counted, listed
from permsnr_jax.report.sections import SECTIONS
from permsnr_jax.tasks.settings import without_line_count

MOST_WORDS = 150

# The first finding among these answers the study's own question.
_ASKED = ("comparison", "correlation", "order", "snr")
_SHOWN = (
    *("statuses", "comparison", "correlation", "sets", "interventions"),
    *("order", "accuracy", "snr", "remedies"),
)


class Said(NamedTuple):
    findings: list[str]
    by_section: dict[str, list[str]]  # every sentence, beside its tables
    notes: list[str]  # the caveats for which the findings have no room


def said(collection: Collection) -> Said:
    if not collection.judged:
        return Said([], {}, [])
    by_section = {section.key: list(section.sentences(collection)) for section in SECTIONS}
    by_section["accuracy"] += _skipped(collection)
    offered = {
        key: [text for text in by_section[key] if isinstance(text, Finding)] for key in _SHOWN
    }
    texts: list[str] = list(itertools.chain(*offered.values()))
    caveats = [text for text in texts if isinstance(text, Caveat)]
    lead = [text for key in _ASKED for text in offered[key] if text not in caveats][:1]
    opening = [*lead, *offered["correlation"], *caveats]
    # Each section's first finding gets room before any section's second.
    turns = itertools.zip_longest(
        *([t for t in found if t not in caveats] for found in offered.values())
    )
    kept = _within_limit([*opening, *filter(None, itertools.chain(*turns))])
    findings = [text for text in dict.fromkeys([*opening, *texts]) if text in kept]
    return Said(findings, by_section, [text for text in caveats if text not in kept])


def _within_limit(texts: Sequence[str]) -> set[str]:
    kept: set[str] = set()
    room = MOST_WORDS
    for text in dict.fromkeys(texts):
        if (words := len(text.split())) <= room or not kept:
            kept.add(text)
            room -= words
    return kept


def _skipped(collection: Collection) -> Iterator[str]:
    files = {without_line_count(entry.summary.setting) for entry in collection.entries}
    for file, reasons in collection.skipped.items():
        if reasons and file in files:
            parts = [f"{counted(count, 'record')} {reason}" for reason, count in reasons.items()]
            yield Caveat(f"No figure counts the skipped part of {file}: {listed(parts)}.")
