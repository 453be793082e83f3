"""The sentences on the answers: how often they change, what is favoured, and the accuracy."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from permsnr_jax.analysis.intervals import Estimate
from permsnr_jax.report.answers import Answers
from permsnr_jax.report.entries import Collection, Entry, by_model_and_file
from permsnr_jax.report.file_tables import by_file, joined_share
from permsnr_jax.report.measures import ends, examples, picks, position, reference, spread, tau
from permsnr_jax.report.phrases import clearly, of_models, percent, shared_level, span

Answered = list[tuple[Entry, Answers]]


def telling(entry: Entry, measure: str) -> Answers | None:
    """Forced choice shows a change for certain, where sampled responses may hide it in chance."""
    own, forced = entry.main_answers(measure), entry.answers.get("forced_choice_accuracy")
    return forced if own and own.is_sampled and forced and forced.changed.any() else own


def depends_on_order(answers: Answers, among: int) -> bool:
    if not answers.is_sampled:
        return bool(answers.changed.any())
    if _spread(answers):
        return _spread(answers).spread_p <= min(shared_level(among, 0.001), 0.01)
    return any(own and own.one_of(among).excludes_zero for own in _effects(answers).values())


def on_order(answered: Answered) -> Iterator[str]:
    yield from _changes(answered)
    yield from (contrast := list(_contrast(answered)))
    if favoured := _favoured(answered):
        yield favoured
    elif not contrast and any(_by_place(own) or _pull(own) for _, own in answered):
        yield "No position is shown to be favoured."


def _changes(answered: Answered) -> Iterator[str]:
    if not answered:
        return
    exact = [(entry, own) for entry, own in answered if not own.is_sampled]
    files = by_model_and_file(
        (e, (own.agreement.value, e.extent[0])) for e, own in exact or answered
    )
    shares = [fmean(*zip(*own, strict=True)) for own in files.values()]
    text = f"Two orderings of a problem get the same answer {span(shares, percent)} of the time."
    if exact:
        by_model: dict[str, list[bool]] = {}
        for entry, own in exact:
            by_model.setdefault(entry.model, []).extend(own.changed)
        shares = list(map(fmean, by_model.values()))
        varies = ", depending on the model" * (len(set(map(percent, shares))) > 1)
        changed = f"in {span(shares, percent)} of the problems{varies}"
        is_forced = any(own.scores and entry.responses for entry, own in exact)
        subject = "By forced choice, the answer" if is_forced else "The answer"
        yield f"{subject} changes with the order {changed}. {text}"
        return
    text += (
        " The responses were sampled, so some of that difference is chance; "
        "sampling.temperature=0 removes it."
    )
    count = len(answered)
    if clear := [(e, own) for e, own in answered if _spread(own) and depends_on_order(own, count)]:
        entry, own = max(clear, key=lambda each: (each[0].extent[0], np.ptp(each[1].hits.mean(0))))
        text += (
            f" {_in(entry, answered) or 'Still, '}accuracy runs from "
            f"{span(own.hits.mean(0).tolist(), percent)} over the orderings, which is more "
            "than chance would give."
        )
    yield text


def _in(entry: Entry, answered: Answered) -> str:
    """Names a result, where there are several."""
    if len({e.model for e, _ in answered}) < 2:
        return f"In {entry.setting.name}, " * (len(answered) > 1)
    setting = f" in {entry.setting.name}" * (len({e.setting.name for e, _ in answered}) > 1)
    return f"For {entry.label}{setting}, "


def _contrast(answered: Answered) -> Iterator[str]:
    """The comparison that a design is made for."""
    found: list[tuple[float, Estimate]] = []  # one side's accuracy, and its lead over the other
    for _, own in answered:
        noun = own.setting.problems[0].noun
        if lead := _ends(own):
            sides = f"with the needed {noun} first or last", "with it in between"
            found.append((float(own.hits[:, [0, -1]].mean()), lead))
        elif _by_tau(own) and (last := _by_tau(own)[-1])["tau"] == -1:
            sides = f"with the needed {noun}s backward", "with them forward"
            found.append((last["accuracy"].value, last["less_forward"]))
    if found:
        first, second = [own for own, _ in found], [own - lead.value for own, lead in found]
        yield (
            f"The accuracy is {span(first, percent)} {sides[0]}, and {span(second, percent)} "
            f"{sides[1]}. The former is {clearly([lead for _, lead in found])}."
        )


def _favourite(answers: Answers, results: int) -> tuple[str, float, str] | None:
    """What is favoured, by how much, and the evidence."""
    first = answers.setting.problems[0]
    if (pull := _pull(answers)) and pull.one_of(results).exceeds(0):
        text = f"its label is picked {100 * pull.value:.0f} points more often for standing last"
        return "the last example", pull.value, text
    if first.lettered and (rows := _by_choice(answers)):
        top = max(rows, key=lambda row: row["picked"].value - row["is_right"])
        picked, right = top["picked"], top["is_right"]
        if not picked.one_of(results).exceeds(right):
            return None
        text = f"it is picked {percent(picked.value)} of the time, and is right {percent(right)}"
        return f"the letter {top['choice']}", picked.value - right, f"{text} of the time"
    if at := {place: own.one_of(results) for place, own in _by_place(answers).items()}:
        best, worst = max(at, key=lambda n: at[n].low or 0), min(at, key=lambda n: at[n].high or 1)
        if at[best].exceeds(at[worst].high or 1):
            high, low = at[best].value, at[worst].value
            text = (
                f"accuracy is {percent(high)} with the answer there, and {percent(low)} with it at "
                f"position {worst}"
            )
            return f"position {best} among the {_among(answers)}", high - low, text
    return None


def _favoured(answered: Answered) -> str | None:
    found = [(e, own) for e, answers in answered if (own := _favourite(answers, len(answered)))]
    if not found:
        return None
    commonest = Counter(own[0] for _, own in found).most_common(1)[0][0]
    alike = [(entry, own) for entry, own in found if own[0] == commonest]
    entry, (_, _, evidence) = max(alike, key=lambda each: (each[0].extent[0], each[1][1]))
    who = of_models([e for e, _ in alike], [e for e, _ in answered]).replace(" of ", " by ", 1)
    example = _in(entry, answered)
    end = f". {example}{evidence}." if example else f": {evidence}."
    return f"{commonest[0].upper()}{commonest[1:]} is favoured{who}{end}"


def on_accuracy(collection: Collection, entries: Sequence[Entry]) -> Iterator[str]:
    """A file counts whole, or its settings of a few problems would set the range."""
    measure = collection.measure
    files = by_model_and_file((e, e) for e in entries if e.accuracy(measure))
    if not files:
        return
    accuracies = {key: _whole(own, measure) for key, own in files.items()}
    values = [own.value for own in accuracies.values()]
    text = f"Over all orderings, the accuracy is {span(values, percent)}."
    first = entries[0].setting.problems[0]
    original = [
        float(np.concatenate([own.hits[:, 0] for own in results]).mean())
        for (model, file, own_measure), results in by_file(collection).items()
        if first.lettered and (model, file) in files and own_measure == measure
    ]
    text += f" In the original order it is {span(original, percent)}." if original else ""
    rules = {
        key: fmean([e.summary.position_baseline or 0 for e in own], [e.extent[0] for e in own])
        for key, own in files.items()
        if all(entry.summary.position_baseline is not None for entry in own)
    }
    if rules:
        copied = "taking the answer from one position" if first.needed else "giving one answer"
        copied = "picking one letter" if first.lettered else copied
        above = {key: accuracies[key].exceeds(rule) for key, rule in rules.items()}
        text += f" Always {copied} would score {span([*rules.values()], percent)}. {_better(above)}"
    yield text


def _whole(entries: Sequence[Entry], measure: str) -> Estimate:
    results = [entry.answers[measure.removeprefix("strict_")] for entry in entries]
    parts = [(own, np.arange(len(own.hits))) for own in results]
    found = joined_share(parts, [entry.hits(measure).mean(1) for entry in entries])
    assert found
    return found


def _better(above: dict[tuple[str, str], bool]) -> str:
    """From whether each model, in each file or setting, is clearly above the baseline."""
    models = {model for (model, _), is_above in above.items() if is_above}
    count, total = len(models), len({model for model, _ in above})
    if not models:
        return f"{'The model is not' if total == 1 else 'No model is'} shown to do better."
    who = f"{count} of the {total} models" if count < total else "Every model"
    is_always = all(is_above for (model, _), is_above in above.items() if model in models)
    return (
        f"{'The model' if total == 1 else who} clearly {'does' if count in (1, total) else 'do'} "
        f"better{'' if is_always else ' in at least one setting'}."
    )


def _spread(answers: Answers) -> Any:
    return (found := answers.measured(spread.compute)) and found.spread


def _effects(answers: Answers) -> Any:
    return answers.measured(reference.compute).effects


def _by_place(answers: Answers) -> Any:
    return found.by_place if (found := answers.measured(position.compute)) else {}


def _among(answers: Answers) -> Any:
    return (found := answers.measured(position.compute)) and found.among


def _pull(answers: Answers) -> Any:
    return answers.measured(examples.compute)


def _ends(answers: Answers) -> Any:
    return answers.measured(ends.compute)


def _by_tau(answers: Answers) -> Any:
    return answers.measured(tau.compute)


def _by_choice(answers: Answers) -> Any:
    return answers.measured(picks.compute)
