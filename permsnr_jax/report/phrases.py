"""Numbers and counts as the report's sentences give them."""

from collections.abc import Callable, Sequence

from permsnr_jax.analysis.intervals import Estimate
from permsnr_jax.report.entries import Entry

ALPHA = 0.05


def shared_level(results: int, least: float) -> float:
    """One result is enough for a claim, so all share the risk, as far as their tests can go."""
    return max(ALPHA / results, least)


def clearly(changes: Sequence[Estimate]) -> str:
    """Such as "clearly lower in 2 of the 4 results"."""
    clear = [own.value > 0 for own in changes if own.one_of(len(changes)).excludes_zero]
    counts = {"higher": sum(clear), "lower": len(clear) - sum(clear)}
    where = f" in {{}} of the {len(changes)} results" * (len(changes) > 1)
    found = " and ".join(f"clearly {word}{where.format(n)}" for word, n in counts.items() if n)
    return found or "neither clearly higher nor lower"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def percent(share: float) -> str:
    """Only none is 0%, and only all is 100%."""
    if 0 < share < 0.005 or 0.995 <= share < 1:
        return "under 1%" if share < 0.5 else "over 99%"
    return f"{share:.0%}"


def span(values: Sequence[float], spelt: Callable[[float], str]) -> str:
    low, high = spelt(min(values)), spelt(max(values))
    return low if low == high else f"{low} to {high}"


def of_models(some: Sequence[Entry], everyone: Sequence[Entry]) -> str:
    """Such as " of 3 of the 4 models". It is empty where there is one."""
    count, total = (len({entry.model for entry in own}) for own in (some, everyone))
    if total < 2:
        return ""
    if count == total:
        return " of both models" if total == 2 else f" of all {total} models"
    return f" of {count} of the {total} models"
