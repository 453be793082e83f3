"""What the measures of a favoured letter, example or position have in common."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from permsnr_jax.report.phrases import Claims, Who, scope


class Lead(NamedTuple):
    size: float
    p: float  # of this place alone
    evidence: str


class Places(NamedTuple):
    leads: dict[str, Lead]  # by the name of each place that is tested
    kind: str  # what they all are, such as "letters"


def place_name(place: int, count: int, noun: str) -> str:
    """`place` counts from 0."""
    word = {count - 1: "last", 0: "first"}.get(place)
    return f"The {word} {noun}" if word else f"{noun.capitalize()} {place + 1} of {count}"


def least_p(places: Places) -> float | None:
    leads = places.leads.values()
    return len(leads) * min(lead.p for lead in leads) if leads else None


def favoured(found: Mapping[Who, Places], claims: Claims) -> Iterator[str]:
    """Each result's favourite, if it has one, and the models that have none."""
    tested = {who: places for who, places in found.items() if places.leads}
    by_place: dict[str, dict[Who, Lead]] = {}
    for who, (leads, _) in tested.items():
        if clear := [name for name in leads if len(leads) * leads[name].p <= claims.risk]:
            best = max(clear, key=lambda name: leads[name].size)
            by_place.setdefault(best, {})[who] = leads[best]
    texts = []
    for name, results in sorted(by_place.items(), key=lambda item: -len(item[1])):
        shown = max(results, key=lambda who: (who.problems, results[who].size))
        evidence = f"{results[shown].evidence}, over {scope([shown])}."
        end = f". The evidence{claims.which([shown])} is that" if len(results) > 1 else ":"
        texts.append(f"{name} is favoured{claims.which(results)}{end} {evidence}")
    biased = {who.model for results in by_place.values() for who in results}
    if rest := [who for who in tested if who.model not in biased]:
        largest = tested[max(rest, key=lambda who: who.problems)]
        whom = claims.whom("for", rest)
        if whom and {who.model for who in rest} == {who.model for who in claims.results}:
            whom = " for any model"
        texts.append(f"None of the {largest.kind} is shown to be favoured{whom}.")
    if texts:
        yield " ".join(texts)
