"""What a study found, in plain sentences that claim no more than its controls agree on."""

from collections.abc import Iterator, Sequence

from permsnr_jax.report import answer_findings, side_findings
from permsnr_jax.report.answer_findings import Answered, depends_on_order, telling
from permsnr_jax.report.entries import Collection, Entry
from permsnr_jax.report.phrases import of_models, percent, shared_level, span
from permsnr_jax.report.render.table import display


def findings(collection: Collection) -> list[str]:
    """The first answers the report's question."""
    entries = collection.counted() or [e for e in collection.comparable() if not e.summary.twin]
    entries = [entry for entry in entries if not entry.is_retired] or entries
    moved = [entry for entry in entries if entry.extent[1] > 1]
    answered = [(e, own) for e in moved if (own := telling(e, collection.measure))]
    unread = list(_unread(entries, collection.measure))
    verdict = _verdict(moved, [] if unread else answered) if entries else ""
    return [
        *unread,
        *filter(None, [verdict]),
        *(() if unread else answer_findings.on_order(answered)),
        *answer_findings.on_accuracy(collection, [e for e in entries if not e.is_fixed]),
        *_states([entry for entry in entries if entry.setting.name in collection.leading]),
        *side_findings.all_of(collection),
    ]


def _unread(entries: Sequence[Entry], measure: str) -> Iterator[str]:
    rows = [row for entry in entries for row in entry.responses]
    cut_off = sum(not row["finished"] for row in rows)
    unparsed = sum(row["finished"] and row["extracted"] is None for row in rows)
    if 2 * (cut_off + unparsed) <= len(rows) or measure == "forced_choice_accuracy":
        return
    what, fix = "were cut off", "Raise sampling.max_new_tokens."
    if unparsed > cut_off:
        what, fix = "gave no answer that could be read", "Read a few of them, and check the prompt."
    if 2 * max(cut_off, unparsed) <= len(rows):
        what = "were cut off or gave no answer that could be read"
    else:
        cut_off, unparsed = max(cut_off, unparsed), 0
    yield (
        f"Most responses ({percent((cut_off + unparsed) / len(rows))}) {what}, so this study "
        f"cannot say whether the order changes the answers. {fix}"
    )


def _is_represented(entry: Entry, among: int) -> bool | None:
    """The null and the corrected interval must agree. The reference alone does not count."""
    prefix = "shuffled_" if entry.extent[1] > 2 else ""
    p, low = entry.control(f"{prefix}null_p"), entry.control(f"{prefix}corrected_low")
    return None if p is None or low is None else p <= shared_level(among, 0.005) and low > 1e-9


def _verdict(entries: Sequence[Entry], answered: Answered) -> str:
    if not entries:
        return "Each problem was shown in one ordering, so this study says nothing about order."
    changing = [entry for entry, own in answered if depends_on_order(own, len(answered))]
    tested = [entry for entry in entries if _is_represented(entry, 1) is not None]
    shown = [entry for entry in tested if _is_represented(entry, len(tested))]
    answers = f"the answers{of_models(changing, [entry for entry, _ in answered])}"
    states = f"the hidden states{of_models(shown, tested)}"
    order = f"the order of the {entries[0].setting.problems[0].noun}s"
    if shown and of_models(changing, [e for e, _ in answered]) == of_models(shown, tested):
        answers = "the answers"
    if changing:
        rest = f" and {states}" if shown else ", but no trace of it is found in the hidden states"
        return f"{order.capitalize()} changes {answers}{rest if tested else ''}."
    is_noisy = any(own.is_sampled and own.agreement.value < 0.5 for _, own in answered)
    doubt = " The sampled answers vary so much that they could hide one." * is_noisy
    if shown:
        rest = ", but no effect on the answers is found" if answered else ""
        return f"{order.capitalize()} changes {states}{rest}.{doubt}"
    places = [name for name, own in (("answers", answered), ("hidden states", tested)) if own]
    return f"No effect of {order} is found on the {' or the '.join(places)}.{doubt}" * bool(places)


def _states(entries: Sequence[Entry]) -> Iterator[str]:
    if with_snr := [entry for entry in entries if entry.has_snr]:
        name = "corrected SNR" if with_snr[0].summary.snr_formula else "SNR"
        parts = dict.fromkeys(e.setting.name for e in with_snr if e.setting.name != e.file)
        subject = f"In {', '.join(parts)}, which has the most problems, it" if parts else "It"
        text = (
            f"The {name} says how distinctly the states tell the orderings apart. {subject} is "
            f"{span([entry.summary.snr or 0 for entry in with_snr], display)}"
        )
        if shuffled := [snr for e in with_snr if (snr := e.summary.snr_shuffled) is not None]:
            text += f", and {span(shuffled, display)} without the reference ordering"
        verdicts = {_is_represented(entry, len(with_snr)) for entry in with_snr}
        if True in verdicts:
            yield f"{text}. That the states hold the order does not show that a model uses it."
        elif False in verdicts:
            yield f"{text}. That cannot be told from noise in a study of this size."
        else:
            yield f"{text}. Telling that from noise takes controls.snr and more problems."
    yield from dict.fromkeys(
        f"{entry.setting.name} has no SNR: {why}."
        for entry in entries
        if (why := entry.setting.why_no_snr())
    )
