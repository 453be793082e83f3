"""Which responses have an answer, and why the others have none."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from permsnr_jax.report.entries import Collection
from permsnr_jax.report.phrases import Caveat, Claims, Who, by_file, by_kind, percent, some_of
from permsnr_jax.report.render.table import Table, Term
from permsnr_jax.report.sections.section import Section
from permsnr_jax.tasks.status import Status
from permsnr_jax.workdir.answers import NO_CALL, Answers

FEW_MISSING = 0.02  # of the responses; a larger share gets a sentence

_REASONS = {Status.CUT_OFF: "cut off", Status.UNREADABLE: "unreadable", Status.WITHHELD: "withheld"}


def _status_table(collection: Collection) -> Table:
    rows = []
    for entry in collection.entries:
        for kind, answers in entry.answers.items():
            shares = {status.value: float(np.mean(answers.statuses == status)) for status in Status}
            late = _cut_off_answers(answers) / len(answers.rows)
            if late or not answers.is_answered.all():
                rows.append(
                    entry.who | {"measure": Term(kind)} | shares | {"answered_then_cut_off": late}
                )
    note = (
        "These are shares of all responses, and all but the last add up to 1. An accuracy counts "
        "those that are cut off or unreadable as wrong, and leaves out those that the server or "
        "the chat template withheld."
    )
    return Table("statuses", "The status of the responses", rows, note)


def _cut_off_answers(answers: Answers) -> int:
    is_cut_off = answers.grid([not row.get("finished", True) for row in answers.rows])
    return int((is_cut_off & answers.is_answered).sum())


def sentences(collection: Collection) -> Iterator[str]:
    generated = collection.answers("accuracy")
    yield from on_missing(generated)
    yield from _on_no_calls(generated)
    for text in on_missing(collection.answers("forced_choice_accuracy")):
        yield by_kind("forced choice" if generated else "", text)


def on_missing(results: Mapping[Who, Answers]) -> Iterator[str]:
    claims = Claims(results)
    shares = {}
    reasons = Counter[str]()
    late = {}
    for who, parts in by_file(results).items():
        statuses = Counter(status for part in parts for status in part.statuses.flat)
        answered = statuses.pop(Status.ANSWERED, 0)
        if (share := _share_of_file(parts, lambda part: ~part.is_answered)) > FEW_MISSING:
            shares[who] = [share]
            reasons += statuses
        if count := sum(map(_cut_off_answers, parts)):
            late[who] = count / answered, count, answered
    if shares:
        figures = claims.figures(shares, with_scope=False)
        why = _on_reasons(reasons, any(answers.setting.has_keys for answers in results.values()))
        yield Caveat(f"The share of responses without an answer is {figures}. {why}")
    if late:
        figures = claims.figures(late, some_of("answer"), with_scope=False)
        yield Caveat(f"In all, {figures} came from responses that were cut off afterwards.")


def _share_of_file(parts: list[Answers], chosen: Callable[[Answers], np.ndarray]) -> float:
    """Each problem weighs the same, as in the file's accuracy."""
    return float(np.concatenate([chosen(part).mean(1) for part in parts]).mean())


def _on_no_calls(results: Mapping[Who, Answers]) -> Iterator[str]:
    """To call nothing is an answer, so a model that cannot call looks steady."""
    shares = {}
    for who, parts in by_file(results).items():
        if (share := _share_of_file(parts, _calls_nothing)) > FEW_MISSING:
            shares[who] = [share]
    if shares:
        figures = Claims(results).figures(shares, lambda s: f"{percent(s)} of the responses", False)
        yield Caveat(f"No tool is called in {figures}, which counts as an answer.")


def _calls_nothing(answers: Answers) -> np.ndarray:
    return np.array([[answer == NO_CALL for answer in row] for row in answers.given])


def _on_reasons(counts: Counter[str], has_keys: bool) -> str:
    commonest_first = [Status(status) for status, _ in counts.most_common()]
    text = f"They were {_REASONS[commonest_first[0]]}"
    if others := [_REASONS[status] for status in commonest_first[1:]]:
        text = f"They were most often {_REASONS[commonest_first[0]]}"
    if commonest_first[0] is Status.CUT_OFF:
        text += " (raise sampling.max_new_tokens)"
    text += f", and otherwise {' or '.join(others)}" if others else ""
    if not has_keys or commonest_first == [Status.WITHHELD]:
        return f"{text}, and are left out."
    some = "all but the withheld" if Status.WITHHELD in counts else "them"
    return f"{text}. The accuracy counts {some} as wrong, and claims about order leave them out."


SECTION = Section(
    "statuses",
    "Which responses have an answer?",
    ("statuses",),
    tables=lambda collection: [_status_table(collection)],
    sentences=sentences,
)
