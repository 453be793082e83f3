"""The accuracy, and whether a model does better than a rule of position."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np

from permsnr_jax.analysis.intervals import Ratio, known_share, pooled
from permsnr_jax.report.entries import ACCURACIES, Collection
from permsnr_jax.report.file_tables import has_original_order
from permsnr_jax.report.measures.arguments import arguments_accuracy
from permsnr_jax.report.phrases import (
    ALPHA,
    Caveat,
    Claims,
    Finding,
    Who,
    by_file,
    by_kind,
    listed,
    percent,
    some_of,
    span,
)
from permsnr_jax.report.render.table import Table, Term, heading
from permsnr_jax.report.sections.order import judged_answers
from permsnr_jax.report.sections.section import Section
from permsnr_jax.tasks.items import Items
from permsnr_jax.tasks.positions import best_position_rule
from permsnr_jax.tasks.problem import Problem
from permsnr_jax.tasks.scoring import OUTCOMES
from permsnr_jax.tasks.status import Status
from permsnr_jax.workdir.answers import NO_CALL, Answers

_LITTLE = 0.25  # of a model's probability
_FEW_MISSING = 0.02
_REASONS = {Status.CUT_OFF: "cut off", Status.UNREADABLE: "unreadable", Status.WITHHELD: "withheld"}


def outcome_words(problem: Problem) -> dict[str, str]:
    nothing = {"unparsed": "no call" if problem.items is Items.TOOLS else "no answer"}
    if problem.answer is None:
        return dict.fromkeys(OUTCOMES, "answered") | nothing
    rival = "another chain's answer" if problem.items is Items.RULES else "a wrong option"
    words = {"correct": "right", "other_chain": rival, "intermediate": "a value on the way"}
    return words | {"other": "wrong otherwise" if problem.choices else "wrong"} | nothing


def accuracy_tables(collection: Collection) -> list[Table]:
    intervals = []
    errors = []
    words = {}
    for entry in (
        entry for entry in collection.entries if entry.answers and entry.setting.has_keys
    ):
        row = entry.who | {name: entry.accuracy(name) for name in ACCURACIES}
        if rule := best_position_rule(entry.setting):
            row |= {"position_baseline": rule[0], "which_copies": f"no. {rule[2]} of the {rule[1]}"}
        if "forced_choice_accuracy" in entry.answers:
            row["chance"] = float(np.mean([1 / len(p.choices) for p in entry.setting.problems]))
        intervals.append(row)
        if entry.responses:
            outcomes = np.array([response["outcome"] for response in entry.responses])
            words = outcome_words(entry.setting.problems[0])
            shares = {outcome: float((outcomes == outcome).mean()) for outcome in OUTCOMES}
            errors.append(entry.who | shares | {"cut_off": entry.summary.cut_off})
    unused = [name for name in ("other_chain", "intermediate") if not any(r[name] for r in errors)]
    return [
        _status_table(collection),
        Table(
            "accuracy",
            "Accuracy",
            intervals,
            f"{collection.scope} The position baseline is the best score of a rule that always "
            "takes its answer from one position. Chance is the score of a guess.",
        ),
        Table(
            "errors",
            "What the responses gave",
            errors,
            "These are shares of all responses. All but the last add up to 1.",
            headings=words | dict.fromkeys(unused),
        ),
    ]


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
    return Table("statuses", "Which responses have an answer", rows, note)


def _cut_off_answers(answers: Answers) -> int:
    is_cut_off = answers.grid([not row.get("finished", True) for row in answers.rows])
    return int((is_cut_off & answers.is_answered).sum())


def sentences(collection: Collection) -> Iterator[str]:
    generated = collection.answers("accuracy")
    forced, kind = judged_answers(collection)
    if any(answers.scores for answers in forced.values()):
        yield from on_probability(forced)
        yield from (by_kind(kind, text) for text in on_missing(forced))
    yield from on_missing(generated)
    yield from _on_no_calls(generated)
    name = heading(collection.measure) if generated else "accuracy"
    yield from on_accuracy(collection.answers(collection.measure), name)


def on_missing(results: Mapping[Who, Answers]) -> Iterator[str]:
    claims = Claims(results)
    shares = {}
    reasons = Counter[str]()
    late = {}
    for who, parts in by_file(results).items():
        statuses = Counter(status for part in parts for status in part.statuses.flat)
        answered = statuses.pop(Status.ANSWERED, 0)
        if (share := _share_of_file(parts, lambda part: ~part.is_answered)) > _FEW_MISSING:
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
        if (share := _share_of_file(parts, _calls_nothing)) > _FEW_MISSING:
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


def on_accuracy(results: Mapping[Who, Answers], name: str = "accuracy") -> Iterator[str]:
    claims = Claims(results)
    if keyless := sorted({who.file for who in results if not results[who].setting.has_keys}):
        yield Finding(f"No keys were read for {listed(keyless)}, so there is no accuracy.")
    moved = {}
    original = {}
    with_fixed = set()
    for who, answers in results.items():
        if not answers.accuracy:
            continue
        if answers.setting.items is Items.FIXED_OPTIONS:
            with_fixed.add(who.file)
        else:
            moved[who] = answers
        marks = answers.marks[:, 0]
        if has_original_order(answers.setting) and (share := known_share(marks)) is not None:
            original[who] = share, int(np.isfinite(marks).sum())

    def in_original_order(some: Iterable[Who], with_scope: bool) -> str:
        values = {w._replace(problems=original[w][1], orderings=1): original[w][:1] for w in some}
        return claims.figures(values, with_scope=with_scope)

    if moved:
        text = f"The {name} is {claims.figures(_pooled(moved, lambda part: part.accuracy))}."
        if with_arguments := _pooled(moved, arguments_accuracy):
            figures = claims.figures(with_arguments, with_scope=False)
            text += f" That is of the tool's name, and with its arguments it is {figures}."
        yield Finding(text)
        yield from _against_baseline(moved)
    if paired := [who for who in original if who in moved]:
        yield f"In the original order, the {name} is {in_original_order(paired, False)}."
    if whole_files := [who for who in original if who.file in with_fixed]:
        text = f"With the fixed problems too, it is {in_original_order(whole_files, True)}."
        yield text if moved else Finding(f"The {name} is {in_original_order(whole_files, True)}.")


def _pooled(
    results: Mapping[Who, Answers], measure: Callable[[Answers], Ratio | None]
) -> dict[Who, list[float]]:
    found = {}
    for who, parts in by_file(results).items():
        if whole := pooled(map(measure, parts)):
            problems = sum(int(np.isfinite(part.marks).any(1).sum()) for part in parts)
            found[who._replace(problems=problems)] = [whole.value]
    return found


def _against_baseline(results: Mapping[Who, Answers]) -> Iterator[str]:
    baselines = {}
    p_values = {}
    rules = set()
    for who, parts in by_file(results).items():
        accuracy = pooled(part.accuracy for part in parts)
        if accuracy and (best := best_position_rule(*(part.setting for part in parts))):
            baselines[who.file] = who._replace(model=""), [best[0]]
            p_values[who] = accuracy.p_above(best[0])
            rules.add(_rule(best[1], parts[0].setting.problems[0]))
    if not baselines:
        return
    by_files = dict(baselines.values())
    scores = Claims(by_files).figures(by_files, with_scope=False)
    text = f"Always {' or '.join(sorted(rules))} would score {scores}"
    if better := [who for who, p in p_values.items() if p <= ALPHA / len(p_values)]:
        text += f", and the accuracy is clearly higher{Claims(p_values).which(better)}."
        yield text if len(better) == len(p_values) else Finding(text)
    else:
        wrong = [np.isfinite(part.marks) & ~part.is_answered for part in results.values()]
        how = (
            ", with its missing answers as wrong,"
            if max(map(np.mean, wrong)) > _FEW_MISSING
            else ""
        )
        yield Finding(f"{text}, and the accuracy{how} is not shown to be higher.")


def _rule(among: str, problem: Problem) -> str:
    if among != "choices":
        return "taking the answer from one position"
    if problem.items is Items.RULES:
        return "picking one place in the question's list"
    if problem.items in (Items.CANDIDATES, Items.TOOLS):
        return f"picking the {problem.noun} in one place"
    return "picking one letter" if problem.items.are_lettered else "giving one answer"


def on_probability(results: Mapping[Who, Answers]) -> Iterator[str]:
    """Warns where the choices of a forced choice hold little of the model's probability."""
    little = {}
    for who, answers in results.items():
        masses = answers.grid([np.exp(scores).sum() for scores in answers.scores])
        share = known_share(np.where(answers.statuses == Status.WITHHELD, np.nan, masses))
        if share is not None and share < _LITTLE:
            little[who] = share
    if little:
        yield Caveat(
            f"The scored choices hold {span([*little.values()], percent)} of the probability"
            f"{Claims(results).which(little)}, so a pick may not be what the model would write."
        )


SECTION = Section(
    "accuracy",
    "Is the accuracy real?",
    ("statuses", "accuracy", "errors"),
    tables=accuracy_tables,
    sentences=sentences,
)
