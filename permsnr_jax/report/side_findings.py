"""The sentences on what the SNR measures, whether it is needed, and how it goes with accuracy."""

from collections.abc import Iterator

from permsnr_jax.report.correlation_tables import tested
from permsnr_jax.report.entries import Collection
from permsnr_jax.report.phrases import ALPHA, counted, of_models, percent, span
from permsnr_jax.report.sets import carries_order, set_pairs, set_table
from permsnr_jax.report.snr_tables import GROUPS, explained_shares, too_few_shuffles
from permsnr_jax.report.table import display, heading

_PLENTY = 96  # shuffles, from which a share is only a few points too low


def all_of(collection: Collection) -> Iterator[str]:
    for part in (_explained, _sets, _correlations, _interventions):
        yield from part(collection)


def _explained(collection: Collection) -> Iterator[str]:
    entries = [e for own in collection.by_setting().values() for e in own if e.controls]
    fitted = [entry for entry in entries if explained_shares(entry)]
    clear = {
        name: [e for e in fitted if (e.control(f"explained_{name}_p") or 1) <= ALPHA / len(GROUPS)]
        for name in GROUPS.keys() - {"all"}
    }
    shares = {n: [explained_shares(e)[n] for e in own] for n, own in sorted(clear.items()) if own}
    if shares:
        best = max(shares, key=lambda name: sum(shares[name]))
        yield (
            f"What best predicts how the states{of_models(clear[best], fitted)} differ between "
            f"shuffles is {GROUPS[best]}, with {span(shares[best], percent)} of that variance."
        ) + _too_low(min(entry.extent[1] for entry in clear[best]) - 1)
    elif any((entry.control("shuffled_corrected_low") or 0) > 0 for entry in fitted):
        yield "No feature that was tried explains how the states differ between shuffles."
    lacking = {n: count for entry in entries for n, count in too_few_shuffles(entry).items()}
    if lacking and any(entry.setting.design == "random" for entry in entries):
        groups = " or ".join(GROUPS[name] for name in lacking)
        what = f"test {groups}" if fitted else "say what the SNR measures"
        yield f"There are too few orderings to {what}. It takes {max(lacking.values()) + 1}."


def _too_low(shuffles: int) -> str:
    return f" With only {shuffles} shuffles, that share is likely too low." * (shuffles < _PLENTY)


def _sets(collection: Collection) -> Iterator[str]:
    measure = collection.measure.removeprefix("strict_")
    if rows := [row for row in set_table(collection).rows if row["measure"] == measure]:
        accuracy = {
            name: span([row[name].value for row in rows], percent)
            for name in ("as_set", "shuffles", "reference")
        }
        changes = [row["set_less_shuffles"] for row in rows]
        clear = [own.value > 0 for own in changes if own.excludes_zero]
        counts = {"higher": sum(clear), "lower": len(clear) - sum(clear)}
        where = f" in {{}} of the {len(rows)} results" * (len(rows) > 1)
        found = " and ".join(f"clearly {word}{where.format(n)}" for word, n in counts.items() if n)
        yield (
            f"With set attention, which hides the order, the accuracy is {accuracy['as_set']}, "
            f"against {accuracy['shuffles']} over the shuffles and {accuracy['reference']} in the "
            f"reference. Compared with the shuffles, it is {found or 'not shown to differ'}."
        )
    if any(carries_order(as_set) for _, as_set in set_pairs(collection)):
        yield (
            "The items have letters or numbers, which still tell a set model their order. So its "
            "SNR is not zero, and its answers can change."
        )


def _correlations(collection: Collection) -> Iterator[str]:
    undefined: dict[str, list[str]] = {}
    for name, entries in collection.by_setting().items():
        found = tested(entries, collection.measure)
        if isinstance(rho := found["spearman"], str):
            if sum(entry.setting.name == name for entry in collection.entries) > 1:
                reason = rho.removeprefix("n/a: ").replace("not meas", "accuracy is not meas")
                undefined.setdefault(reason, []).append(name)
            continue
        p, within = found["permutation_p"], found["within_families"]
        text = (
            f"In {name}, the rank correlation of {heading(collection.measure)} with SNR across "
            f"{len(entries)} models is {display(rho.value)} (p = {display(p)}). "
        )
        if p > ALPHA:
            yield text + "That shows neither a link nor its absence."
        elif len({entry.family for entry in entries}) < len(entries):
            own = "" if isinstance(within, str) else f" Within families it is {display(within)}."
            yield f"{text}Some of the models are related, which makes that p too small.{own}"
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
        f"{sum(own.excludes_zero for own in found)} for {name}"
        for measure, name in {"snr_from_edit": "SNR", collection.measure: "accuracy"}.items()
        if (found := [each[measure] for each in contrasts if measure in each])
    ]
    if counts:
        yield (
            f"Of {counted(len(contrasts), 'edit')} to the ordering subspace, the number whose "
            "effect differs from the matched control's (by the 95% interval) is "
            f"{' and '.join(counts)}."
        )
