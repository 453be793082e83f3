"""What a study found, in a few plain sentences that claim no more than its controls allow."""

from collections.abc import Iterator, Sequence

from permsnr_jax.report.correlation_tables import tested
from permsnr_jax.report.entries import Collection, Entry
from permsnr_jax.report.table import display, heading

_ALPHA = 0.05


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def findings(collection: Collection) -> list[str]:
    measured = collection.counted()
    return [
        *_accuracy(measured, collection.measure),
        *_snr([entry for entry in measured if entry.has_snr]),
        *dict.fromkeys(
            f"{entry.setting.name} has no SNR: {why}."
            for entry in measured
            if (why := entry.setting.why_no_snr())
        ),
        *_correlations(collection),
        *_interventions(collection),
    ]


def _span(values: Sequence[float]) -> str:
    low, high = display(min(values)), display(max(values))
    return f"is {low}" if low == high else f"runs from {low} to {high}"


def _share(holds: Sequence[bool]) -> str:
    if len(holds) == 1:
        return "this result" if holds[0] else "no result"
    return f"{'each' if all(holds) else sum(holds) or 'none'} of the {len(holds)} results"


def _accuracy(entries: Sequence[Entry], main: str) -> Iterator[str]:
    baselines = [own for e in entries if (own := e.summary.position_baseline) is not None]
    for measure in dict.fromkeys([main, "forced_choice_accuracy"]):
        found = [(a, e.summary.position_baseline) for e in entries if (a := e.accuracy(measure))]
        if not found:
            continue
        text = f"The {heading(measure)} {_span([own.value for own, _ in found])}."
        above = [(own.low or 0) > baseline for own, baseline in found if baseline is not None]
        if above and measure == main:
            text += (
                " The position baseline, which is the best score that copying from one position "
                f"gets, {_span(baselines)}."
            )
        if above:
            text += f" The whole 95% interval lies above that baseline in {_share(above)}"
            if not any(above):
                text += ": the study is too small, or accuracy too low, to show more than copying"
            text += "."
        yield text


def _snr(entries: Sequence[Entry]) -> Iterator[str]:
    if not entries:
        return
    text = f"The SNR {_span([entry.summary.snr or 0 for entry in entries])}."
    if shuffled := [snr for e in entries if (snr := e.summary.snr_shuffled) is not None]:
        text += f" Without the reference ordering it {_span(shuffled)}"
        if beats := [p <= _ALPHA for e in entries if (p := e.control("shuffled_null_p"))]:
            text += f", and exceeds its null (p at most {_ALPHA}) in {_share(beats)}"
            if any(beats):
                text += ". That shows that the order is represented, not that it is used"
        text += "."
    yield text


def _correlations(collection: Collection) -> Iterator[str]:
    undefined: dict[str, list[str]] = {}
    for name, entries in collection.by_setting().items():
        found = tested(entries, collection.measure)
        if isinstance(rho := found["spearman"], str):
            reason = rho.removeprefix("n/a: ").replace("not measured", "accuracy is not measured")
            undefined.setdefault(reason, []).append(name)
            continue
        p, within = found["permutation_p"], found["within_family_p"]
        text = (
            f"In {name}, the rank correlation of {heading(collection.measure)} with SNR across "
            f"{len(entries)} models is {display(rho.value)} (p = {display(p)}"
        )
        has_relatives = not isinstance(within, str)
        text += f"; within families, p = {display(within)}). " if has_relatives else "). "
        if has_relatives and within <= _ALPHA:
            yield text + "The two are linked among relatives, which does not show a cause."
        elif p > _ALPHA:
            yield text + "That shows neither a link nor its absence."
        elif len({entry.family for entry in entries}) < len(entries):
            yield text + "Differences between families could explain it."
        else:
            yield text + "The two are linked if these models are unrelated; that is not a cause."
    for reason, names in undefined.items():
        yield f"No correlation is given for {', '.join(names)} ({reason})."


def _interventions(collection: Collection) -> Iterator[str]:
    contrasts = [
        condition.ordering_minus
        for entry in collection.entries
        for effects in entry.interventions
        for condition in effects.conditions
        if condition.subspace == "matched" and condition.ordering_minus
    ]
    counts = [
        f"{sum((low or 0) * (high or 0) > 0 for _, low, high in found)} for {name}"
        for measure, name in {"snr_from_edit": "SNR", collection.measure: "accuracy"}.items()
        if (found := [each[measure] for each in contrasts if measure in each])
    ]
    if counts:
        yield (
            f"Of {counted(len(contrasts), 'edit')} to the ordering subspace, the number whose "
            "effect differs from the matched control's (by the 95% interval) is "
            f"{' and '.join(counts)}."
        )
