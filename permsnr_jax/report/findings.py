"""What a study found, in plain sentences that claim no more than its controls agree on."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from permsnr_jax.report import side_findings
from permsnr_jax.report.answers import Answers
from permsnr_jax.report.entries import Collection, Entry
from permsnr_jax.report.file_tables import by_file
from permsnr_jax.report.phrases import ALPHA, of_models, percent, span
from permsnr_jax.report.table import display

Answered = list[tuple[Entry, Answers]]


def findings(collection: Collection) -> list[str]:
    """The first answers the report's question."""
    entries = collection.counted() or [e for e in collection.comparable() if not e.summary.twin]
    moved = [entry for entry in entries if entry.extent[1] > 1]
    answered = [(e, own) for e in moved if (own := e.main_answers(collection.measure))]
    unread = list(_unread(entries, collection.measure))
    verdict = _verdict(moved, [] if unread else answered) if entries else ""
    behaviour = () if unread else (*_changes(answered), *_favoured(answered))
    return [
        *unread,
        *filter(None, [verdict]),
        *behaviour,
        *_accuracy(collection, [entry for entry in entries if not entry.is_fixed]),
        *_states([entry for entry in entries if not entry.is_fixed]),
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


def _level(results: int, least: float) -> float:
    """One result is enough for a claim, so all share the risk, as far as their tests can go."""
    return max(ALPHA / results, least)


def _depends_on_order(answers: Answers, among: int) -> bool:
    if not answers.is_sampled:
        return bool(answers.changed.any())
    if answers.spread:
        return answers.spread.spread_p <= min(_level(among, 0.001), 0.01)
    return any(own and own.excludes_zero for own in answers.effects.values())


def _is_represented(entry: Entry, among: int) -> bool | None:
    """The null and the corrected interval must agree. The reference alone does not count."""
    prefix = "shuffled_" if entry.extent[1] > 2 else ""
    p, low = entry.control(f"{prefix}null_p"), entry.control(f"{prefix}corrected_low")
    return None if p is None or low is None else p <= _level(among, 0.005) and low > 1e-9


def _verdict(entries: Sequence[Entry], answered: Answered) -> str:
    if not entries:
        return "Each problem was shown in one ordering, so this study says nothing about order."
    changing = [entry for entry, own in answered if _depends_on_order(own, len(answered))]
    tested = [entry for entry in entries if _is_represented(entry, 1) is not None]
    shown = [entry for entry in tested if _is_represented(entry, len(tested))]
    answers = f"the answers{of_models(changing, [entry for entry, _ in answered])}"
    states = f"the hidden states{of_models(shown, tested)}"
    order = f"the order of the {entries[0].setting.problems[0].noun}s"
    if (
        changing
        and shown
        and of_models(changing, [e for e, _ in answered]) == of_models(shown, tested)
    ):
        answers = "the answers"
    if changing:
        rest = f" and {states}" if shown else ", but no trace of it is found in the hidden states"
        return f"{order.capitalize()} changes {answers}{rest if tested else ''}."
    if shown:
        rest = ", but no effect on the answers is found" if answered else ""
        return f"{order.capitalize()} changes {states}{rest}."
    places = [name for name, own in (("answers", answered), ("hidden states", tested)) if own]
    return f"No effect of {order} is found on the {' or the '.join(places)}." if places else ""


def _changes(answered: Answered) -> Iterator[str]:
    if exact := [own for _, own in answered if not own.is_sampled]:
        by_model: dict[str, list[bool]] = {}
        for entry, own in answered:
            by_model.setdefault(entry.model, []).extend([] if own.is_sampled else own.changed)
        shares = [float(np.mean(own)) for own in by_model.values() if own]
        varies = ", depending on the model" * (len(set(map(percent, shares))) > 1)
        agreeing = span([own.agreement.value for own in exact], percent)
        yield (
            f"The answer changes with the order in {span(shares, percent)} of the problems{varies}."
            f" Two orderings of a problem get the same answer {agreeing} of the time."
        )
    elif answered:
        text = (
            "Two orderings of a problem get the same answer "
            f"{span([own.agreement.value for _, own in answered], percent)} of the time. The "
            "responses were sampled, so some of that difference is chance; sampling.temperature=0 "
            "removes it."
        )
        count = len(answered)
        if clear := [
            (e, own) for e, own in answered if own.spread and _depends_on_order(own, count)
        ]:
            entry, own = max(clear, key=lambda each: np.ptp(each[1].hits.mean(0)))
            text += (
                f" {_in(entry, answered) or 'Still, '}accuracy runs from "
                f"{span(own.hits.mean(0).tolist(), percent)} over the orderings, which is more "
                "than chance would give."
            )
        yield text


def _in(entry: Entry, answered: Answered) -> str:
    """Names a result, where there are several."""
    setting = f" in {entry.setting.name}" * (len({e.setting.name for e, _ in answered}) > 1)
    return f"For {entry.label}{setting}, " if len(answered) > 1 else ""


def _favourite(answers: Answers) -> tuple[str, float, str] | None:
    """What is favoured, by how much, and the evidence."""
    first = answers.setting.problems[0]
    if (pull := answers.pull_of_last) and pull.exceeds(0):
        text = f"its label is picked {100 * pull.value:.0f} points more often for standing last"
        return "the last example", pull.value, text
    if first.lettered and (rows := answers.by_choice):
        top = max(rows, key=lambda row: row["picked"].value - row["is_right"])
        picked, right = top["picked"].value, top["is_right"]
        text = (
            f"it is picked {percent(picked)} of the time, and is right {percent(right)} of the time"
        )
        return (
            (f"the letter {top['choice']}", picked - right, text)
            if top["picked"].exceeds(right)
            else None
        )
    if rows := [r for r in answers.by_position if r["among"] == answers.by_position[0]["among"]]:
        best = max(rows, key=lambda row: row["accuracy"].low or 0)
        worst = min(rows, key=lambda row: row["accuracy"].high or 1)
        if best["accuracy"].exceeds(worst["accuracy"].high or 1):
            high, low = best["accuracy"].value, worst["accuracy"].value
            among = best["among"].replace("lines", f"{first.noun}s")
            text = (
                f"accuracy is {percent(high)} with the answer there, and {percent(low)} with it at "
                f"position {worst['position']}"
            )
            return f"position {best['position']} among the {among}", high - low, text
    return None


def _favoured(answered: Answered) -> Iterator[str]:
    found = [(entry, own) for entry, answers in answered if (own := _favourite(answers))]
    if not found:
        if any(own.by_position or own.pull_of_last for _, own in answered):
            yield "No position is shown to be favoured."
        return
    commonest = Counter(own[0] for _, own in found).most_common(1)[0][0]
    alike = [(entry, own) for entry, own in found if own[0] == commonest]
    entry, (_, _, evidence) = max(alike, key=lambda each: each[1][1])
    who = of_models([e for e, _ in alike], [e for e, _ in answered]).replace(" of ", " by ", 1)
    example = _in(entry, answered)
    end = f". {example}{evidence}." if example else f": {evidence}."
    yield f"{commonest[0].upper()}{commonest[1:]} is favoured{who}{end}"


def _accuracy(collection: Collection, entries: Sequence[Entry]) -> Iterator[str]:
    found = [(e, own) for e in entries if (own := e.accuracy(collection.measure))]
    if not found:
        return
    text = f"Over all orderings, the accuracy is {span([own.value for _, own in found], percent)}."
    if entries[0].setting.problems[0].lettered:
        models = {entry.model for entry in entries}
        original = [
            float(np.concatenate([own.hits[:, 0] for own in results]).mean())
            for (model, _, measure), results in by_file(collection).items()
            if model in models and measure == collection.measure
        ]
        text += f" In the original order it is {span(original, percent)}." if original else ""
    rules = [
        (e, own, rule) for e, own in found if (rule := e.summary.position_baseline) is not None
    ]
    if rules:
        above = [entry for entry, own, rule in rules if own.exceeds(rule)]
        same = (
            "one label"
            if entries[0].setting.problems[0].of_shots
            else "the answer from one position"
        )
        text += f" Always taking {same} would score {span([rule for *_, rule in rules], percent)}. "
        count, total = len({e.model for e in above}), len({e.model for e, _, _ in rules})
        who = (
            "The model"
            if total == 1
            else "Every model"
            if count == total
            else f"{count} of the {total} models"
        )
        does = "does" if count in (1, total) else "do"
        none = "The model is not" if total == 1 else "No model is"
        text += f"{who} clearly {does} better." if above else f"{none} shown to do better."
    yield text


def _states(entries: Sequence[Entry]) -> Iterator[str]:
    if with_snr := [entry for entry in entries if entry.has_snr]:
        name = "corrected SNR" if with_snr[0].summary.snr_formula else "SNR"
        text = f"The {name} is {span([entry.summary.snr or 0 for entry in with_snr], display)}"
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
