"""What the measures of a favoured letter, example or position have in common."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from permsnr_jax.report.phrases import ALPHA, Claims, Finding, Who, listed

_NEARLY = 0.8


class Lead(NamedTuple):
    value: float  # below 0 where the place is passed over
    p: float  # one-sided, and of this place alone
    evidence: str
    size: float  # how far the place differs from the others


class Places(NamedTuple):
    leads: dict[str, Lead]  # by the name of each place that is tested
    kind: str  # what they all are, such as "letters"


def place_name(place: int, count: int, noun: str) -> str:
    """`place` counts from 0."""
    word = {count - 1: "second" if (count, noun) == (2, "candidate") else "last", 0: "first"}.get(
        place
    )
    return f"The {word} {noun}" if word else f"{noun.capitalize()} {place + 1} of {count}"


def least_p(places: Places) -> float | None:
    """Of the claim that a place is favoured. If one is passed over, then others are favoured."""
    leads = places.leads.values()
    return len(leads) * min(lead.p if lead.value > 0 else 1 for lead in leads) if leads else None


def _odd_place(leads: Mapping[str, Lead], risk: float) -> str | None:
    """The place that differs most, once it is clear that the places differ."""
    clear = [name for name, lead in leads.items() if lead.value > 0 and len(leads) * lead.p <= risk]
    shunned = [name for name, lead in leads.items() if lead.value < 0 and lead.p <= ALPHA]
    return max([*clear, *shunned], key=lambda name: round(leads[name].size, 9)) if clear else None


def _alike(leads: Mapping[str, Lead], odd: Lead, risk: float) -> list[str]:
    """The other places that differ nearly as much, in the same direction."""
    names = []
    for name, lead in leads.items():
        is_clear = lead.value * odd.value > 0 and len(leads) * lead.p <= risk
        if lead is not odd and is_clear and lead.size >= _NEARLY * odd.size:
            names.append(name[0].lower() + name[1:])
    return names


def favoured(found: Mapping[Who, Places], claims: Claims) -> Iterator[str]:
    """Each result's odd place, if it has one, and the models that have none."""
    tested = {who: places for who, places in found.items() if places.leads}
    by_claim: dict[str, dict[Who, Lead]] = {}
    for who, (leads, _) in tested.items():
        if name := _odd_place(leads, claims.risk):
            claim = f"{name} is {'favoured' if leads[name].value > 0 else 'passed over'}"
            by_claim.setdefault(claim, {})[who] = leads[name]
    commonest_first = sorted(by_claim.items(), key=lambda item: -len(item[1]))
    for rank, (claim, results) in enumerate(commonest_first):
        shown = max(results, key=lambda who: (who.problems, results[who].size))
        evidence = results[shown].evidence
        if shown.setting != shown.file:
            evidence += f" in {shown.setting}"
        joint = ":"
        if len({(who.model, who.file) for who in results}) > 1:
            joint = f". The evidence{claims.which([shown])} is that"
        text = f"{claim}{claims.which(results)}{joint} {evidence}."
        if joint == ":" and (alike := _alike(tested[shown].leads, results[shown], claims.risk)):
            text += f" So {'are' if alike[1:] else 'is'} {listed(alike)}."
        yield Finding(text) if rank < 2 else text
    biased = {who.model for results in by_claim.values() for who in results}
    if rest := [who for who in tested if who.model not in biased]:
        largest = tested[max(rest, key=lambda who: who.problems)]
        whom = claims.whom("for", rest)
        if whom and {who.model for who in rest} == {who.model for who in claims.results}:
            whom = " for any model"
        yield f"None of the {largest.kind} is shown to be favoured{whom}."
