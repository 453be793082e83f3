"""What a study found, in plain sentences that claim no more than its controls agree on."""

from collections.abc import Iterator, Sequence

import numpy as np

from permsnr_jax.backend import MOST_ROUNDING
from permsnr_jax.report.entries import Collection, Entry
from permsnr_jax.report.order_findings import Results, judge, on_unread, unread, verdict
from permsnr_jax.report.phrases import Claims, Who, counted, listed, names_of, percent, span
from permsnr_jax.report.render.table import heading
from permsnr_jax.report.sections import comparison, correlation, explained, interventions, sets
from permsnr_jax.report.sections.accuracy import on_accuracy, on_probability
from permsnr_jax.report.sections.snr import States, on_states
from permsnr_jax.tasks.settings import without_line_count
from permsnr_jax.workdir.answers import Answers

_FORCED = "forced_choice_accuracy"


def findings(collection: Collection) -> list[str]:
    """The report's findings. The first says whether the order matters."""
    entries = collection.counted() or [e for e in collection.comparable() if not e.summary.twin]
    if not (entries := [entry for entry in entries if not entry.is_retired] or entries):
        return []
    measure = collection.measure
    moved = [entry for entry in entries if entry.extent[1] > 1]
    generated = {} if measure == _FORCED else _of_kind(moved, measure)
    forced = _of_kind(moved, _FORCED)
    is_forced = not generated or _says_more(forced, generated)
    results = forced if is_forced else generated
    left_out = unread(results)
    leading = [entry for entry in entries if entry.setting.name in collection.leading]
    states = {entry.subject: States.of(entry) for entry in leading if entry.has_snr}
    blind = [who for who in states if states[who].are_blind]
    judged = judge({who: results[who] for who in results if who not in left_out}, results, blind)
    moved_states = [who for who in states if states[who].are_moved]
    has_served = any(entry.is_served for entry in entries)
    first = [verdict(judged, moved_states, Claims([e.subject for e in moved]), has_served)]
    if not moved:
        first = ["Each problem was shown in one ordering, so this study says nothing about order."]
    warnings = [*on_unread(generated, is_forced), *on_unread(forced if is_forced else {}, False)]
    has_responses = any(entry.responses for entry in entries)
    sentences = judged.sentences
    if has_responses and (is_forced or measure == "strict_accuracy"):
        how = "forced choice" if is_forced else "the strict marks"
        sentences = [f"By {how}, {text[0].lower()}{text[1:]}" for text in sentences]
    found = [
        *(warnings + first if len(left_out) == len(results) else first + warnings),
        *_rounded(collection),
        *_skipped(collection),
        *comparison.sentences(collection),
        *sentences,
        *on_probability(forced if is_forced else {}),
        *on_accuracy(_of_kind(entries, measure), heading(measure) if has_responses else "accuracy"),
        *on_states(states),
        "A server gives no hidden states, so its models have no SNR." if has_served else "",
        *{
            f"{e.setting.name} has no SNR: {why}.": 0
            for e in leading
            if (why := e.setting.why_no_snr())
        },
        *(
            text
            for part in (explained, sets, correlation, interventions)
            for text in part.sentences(collection)
        ),
    ]
    return list(filter(None, found))


def _of_kind(entries: Sequence[Entry], kind: str) -> dict[Who, Answers]:
    return {entry.subject: answers for entry in entries if (answers := entry.marked_as(kind))}


def _says_more(forced: Results, generated: Results) -> bool:
    """Forced choice shows a change for certain, where responses are sampled or cannot be read."""
    if not generated.keys() <= forced.keys():
        return False
    sampled = (who for who, answers in generated.items() if answers.is_sampled)
    return bool(unread(generated)) or any(np.nansum(forced[who].changed) for who in sampled)


def _rounded(collection: Collection) -> Iterator[str]:
    errors = {
        entry.subject: error
        for entry in collection.entries
        if entry.summary.dtype == "bfloat16"
        and (error := entry.summary.rounding or 0) > MOST_ROUNDING
    }
    if errors:
        yield (
            f"Rounding to bfloat16 moves the results of {names_of(errors)}: pooled states are off "
            f"by {span([*errors.values()], percent)}. Before you publish those, measure them in "
            "another workdir, and with dtype=float32 if this is said there too."
        )


def _skipped(collection: Collection) -> Iterator[str]:
    files = {without_line_count(entry.summary.setting) for entry in collection.entries}
    for file, reasons in collection.skipped.items():
        if reasons and file in files:
            parts = [f"{counted(count, 'record')} {reason}" for reason, count in reasons.items()]
            yield f"No figure counts the skipped part of {file}: {listed(parts)}."
