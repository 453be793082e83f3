"""The sentences on what the SNR measures, whether it is needed, and how it goes with accuracy."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import scipy

from permsnr_jax.analysis.intervals import difference
from permsnr_jax.report.correlation_tables import tested
from permsnr_jax.report.entries import Collection, Entry
from permsnr_jax.report.phrases import ALPHA, Claims, Who, counted, per_file, percent, span
from permsnr_jax.report.render.table import Undefined, display, heading
from permsnr_jax.report.sets import carries_order, set_pairs
from permsnr_jax.report.snr_tables import GROUPS, explained_shares, too_few_shuffles
from permsnr_jax.report.state_findings import States
from permsnr_jax.tasks.orderings import count_orderings

_PLENTY = 96  # with this many shuffles, an explained share is only a few points too low


def all_of(collection: Collection) -> Iterator[str]:
    for part in (_explained, _sets, _correlations, _interventions):
        yield from part(collection)


class Fit(NamedTuple):
    """By group of features."""

    shares: dict[str, float]
    p: dict[str, float]
    has_signal: bool = True


def on_fits(fits: Mapping[Who, Fit]) -> Iterator[str]:
    level = ALPHA / len(GROUPS)
    clear = {
        name: {who: fit.shares[name] for who, fit in fits.items() if fit.p.get(name, 1) <= level}
        for name in sorted(GROUPS.keys() - {"all"})
    }
    # Among many results, a few pass by chance.
    names = [
        n for n in clear if scipy.special.bdtrc(len(clear[n]) - 1, len(fits), level) < 1.001 * level
    ]
    if names:
        best = max(names, key=lambda name: sum(clear[name].values()))
        which = Claims(fits).which(clear[best])
        text = (
            f"What best predicts how the states differ between shuffles{which} "
            f"is {GROUPS[best]}, with {span([*clear[best].values()], percent)} of that variance."
        )
        if (shuffles := min(who.orderings for who in clear[best]) - 1) < _PLENTY:
            text += f" With only {shuffles} shuffles, that share is likely too low."
        yield text
    elif any(fit.has_signal for fit in fits.values()):
        yield "None of our features is shown to explain how the states differ between shuffles."


def _explained(collection: Collection) -> Iterator[str]:
    entries = [e for group in _leading(collection).values() for e in group if e.controls]
    fitted = {
        entry.subject: Fit(
            shares,
            {name: entry.control(f"explained_{name}_p") or 1 for name in shares},
            (entry.control("shuffled_corrected_low") or 0) > 0,
        )
        for entry in entries
        if (shares := explained_shares(entry)) and not States.of(entry).are_blind
    }
    yield from on_fits(fitted)
    lacking = {
        name: count
        for entry in entries
        for name, count in too_few_shuffles(entry).items()
        if entry.setting.design.shuffles_freely
        and count < count_orderings(len(entry.setting.orderings[0]))
    }
    if lacking:
        groups = " or ".join(GROUPS[name] for name in lacking)
        what = f"test {groups}" if fitted else "say what the SNR measures"
        yield f"There are too few orderings to {what}. It takes {max(lacking.values()) + 1}."


def _leading(collection: Collection) -> dict[str, list[Entry]]:
    return {n: entries for n, entries in collection.by_setting().items() if n in collection.leading}


def _sets(collection: Collection) -> Iterator[str]:
    measure = collection.measure.removeprefix("strict_")
    values = {}
    leads = {}
    for plain, as_set in set_pairs(collection):
        if (usual := plain.answers.get(measure)) and (unordered := as_set.answers.get(measure)):
            parts = unordered.hits, usual.hits[:, 1:], usual.hits[:, 0]
            values[plain.subject] = [float(hits.mean()) for hits in parts]
            lead = difference(unordered.hits, usual.hits[:, 1:], usual.samples)
            leads[plain.subject] = lead.value, lead.p
    if values:
        form = "{}, against {} over the shuffles and {} in the reference"
        found = Claims(values, ALPHA / len(values)).clearly(leads)
        yield (
            f"With set attention, which hides the order, the accuracy is {per_file(values, form)}. "
            f"Compared with the shuffles, it is {found}."
        )
    if any(carries_order(as_set) for _, as_set in set_pairs(collection)):
        yield (
            "The items have letters or numbers, which still tell a set model their order. So its "
            "SNR is not zero, and its answers can change."
        )


def _correlations(collection: Collection) -> Iterator[str]:
    groups = _leading(collection)
    undefined = dict[str, list[str]]()
    found = {name: tested(entries, collection.measure) for name, entries in groups.items()}
    for name in groups:
        if isinstance(rho := found[name]["spearman"], Undefined):
            del found[name]
            if (
                sum(entry.setting.name == name and entry.has_snr for entry in collection.entries)
                > 1
            ):
                reason = rho.reason.replace("not meas", "accuracy is not meas")
                undefined.setdefault(reason, []).append(name)
    if found:
        is_named = len({entry.setting.name for entry in collection.entries if entry.has_snr}) > 1
        values = ", ".join(
            f"{display(checks['spearman'].value)}{f' in {name}' if is_named else ''} "
            f"(p = {display(checks['permutation_p'])})"
            for name, checks in found.items()
        )
        text = (
            f"Across {span([len(groups[name]) for name in found], str)} models, the rank "
            f"correlation of {heading(collection.measure)} with SNR is {values}. "
        )
        within = [
            w for checks in found.values() if not isinstance(w := checks["within_families"], str)
        ]
        if min(checks["permutation_p"] for checks in found.values()) > ALPHA / len(found):
            yield text + "That shows neither a link nor its absence."
        elif any(len({e.family for e in groups[name]}) < len(groups[name]) for name in found):
            rest = f" Within families it is {span(within, display)}." if within else ""
            yield f"{text}Some of the models are related, which makes p too small.{rest}"
        else:
            yield text + "A small p shows a link if these models are unrelated, but not a cause."
    for reason, names in undefined.items():
        yield f"No correlation is given for {', '.join(names)} ({reason})."


def _interventions(collection: Collection) -> Iterator[str]:
    contrasts = [
        condition.ordering_minus
        for entry in collection.entries
        for _, effects in entry.interventions
        for condition in effects.conditions
        if condition.subspace == "matched" and condition.ordering_minus
    ]
    counts = [
        f"{sum(estimate.excludes_zero for estimate in found)} for {name}"
        for measure, name in {"snr_from_edit": "SNR", collection.measure: "accuracy"}.items()
        if (found := [contrast[measure] for contrast in contrasts if measure in contrast])
    ]
    if counts:
        yield (
            f"Of {counted(len(contrasts), 'edit')} to the ordering subspace, the number whose "
            "effect differs from the matched control's (by the 95% interval) is "
            f"{' and '.join(counts)}."
        )
