"""Numbers, counts and names as the report's sentences give them. All of it is plain values."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from permsnr_jax.tasks.problem import Setting
from permsnr_jax.tasks.settings import without_line_count

ALPHA = 0.05
_MOST_NAMES = 4


class Who(NamedTuple):
    """One model in one setting."""

    model: str
    setting: str
    file: str  # the name that the settings of one file share
    problems: int
    orderings: int
    has_all_orderings: bool = False
    noun: str = "item"  # what moves

    @classmethod
    def of(cls, model: str, setting: Setting) -> "Who":
        name = setting.name
        size = (len(setting.problems), len(setting.orderings))
        has_all = setting.stands_for_all_orderings and not setting.banks
        return cls(model, name, without_line_count(name), *size, has_all, setting.problems[0].noun)


@dataclass(frozen=True)
class Claims:
    """What a sentence needs to know of the rest of the study."""

    results: Collection[Who]
    risk: float = ALPHA  # the p-value threshold of one test; over all tests it adds up to ALPHA

    def whom(self, word: str, some: Collection[Who]) -> str:
        """Such as " of all models but X". It is empty where the study has one model."""
        everyone, named = _models(self.results), _models(some)
        others = [model for model in everyone if model not in named]
        if len(everyone) < 2:
            return ""
        if not others:
            return f" {word} {'both' if len(everyone) == 2 else f'all {len(everyone)}'} models"
        if self.exceptions(some):
            return f" {word} all models but {listed(others)}"
        return f" {word} {names_of(some)}"

    def exceptions(self, some: Collection[Who]) -> set[str]:
        """The other models, where it is shorter to name those."""
        named = _models(some)
        others = set(_models(self.results)) - set(named)
        return others if len(named) > max(len(others), 2) and len(others) <= _MOST_NAMES else set()

    def which(self, some: Collection[Who]) -> str:
        """Such as " for X in d2m4". It names only what tells the study's results apart."""
        if len({who.setting for who in self.results}) < 2:
            return self.whom("for", some)
        if len(some) == len(self.results):
            return f" in all {len(some)} results"
        if len(some) > _MOST_NAMES:
            return f" in {len(some)} of the {len(self.results)} results"
        if len(_models(self.results)) < 2:
            return f" in {listed([who.setting for who in some])}"
        return f" for {listed([f'{who.model} in {who.setting}' for who in some])}"

    def clearly(self, leads: Mapping[Who, tuple[float, float]]) -> str:
        """From each difference and its p-value. Such as "clearly lower for X"."""
        clear = {who: lead for who, (lead, p) in leads.items() if p <= self.risk}
        sides = {
            "higher": [who for who in clear if clear[who] > 0],
            "lower": [who for who in clear if clear[who] < 0],
        }
        found = [f"clearly {word}{self.which(some)}" for word, some in sides.items() if some]
        return ", and ".join(found) or "not shown to be higher or lower"


def _models(results: Iterable[Who]) -> list[str]:
    return list(dict.fromkeys(who.model for who in results))


def names_of(results: Iterable[Who]) -> str:
    if len(names := _models(results)) <= _MOST_NAMES:
        return listed(names)
    return listed([*names[: _MOST_NAMES - 1], f"{len(names) - _MOST_NAMES + 1} others"])


def listed(parts: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def percent(share: float) -> str:
    """A whole percentage that never rounds to 0% or 100%, which would read as none or all."""
    if 1e-9 < share < 0.005 or 0.995 <= share < 1 - 1e-9:
        return "under 1%" if share < 0.5 else "over 99%"
    return f"{abs(share):.0%}"


def span(values: Sequence[float], spelt: Callable[[float], str]) -> str:
    low, high = spelt(min(values)), spelt(max(values))
    return low if low == high else f"{low} to {high}"


def scope(results: Collection[Who]) -> str:
    """Such as "20 problems in 8 orderings", for the results of one file."""
    totals = [sum(who.problems for who in results if who.model == m) for m in _models(results)]
    problems = "1 problem" if max(totals) == 1 else f"{span(totals, '{:,}'.format)} problems"
    orderings = span([who.orderings for who in results], "{:,}".format)
    if orderings == "1":
        return problems
    is_all = all(who.has_all_orderings for who in results)
    return f"{problems} in {'all ' if is_all else ''}{orderings} orderings"


def per_file(
    values: Mapping[Who, Sequence[float]],
    form: str = "{}",
    spelt: Callable[[float], str] = percent,
    with_scope: bool = True,
) -> str:
    """For each file, the ranges over its models in this form, and what they were counted over.

    A file's settings are averaged first. Otherwise those with few problems would set the range.
    """
    parts = []
    files = list(dict.fromkeys(who.file for who in values))
    for file in files:
        results = [who for who in values if who.file == file]
        by_model = []
        for model in _models(results):
            settings = [who for who in results if who.model == model]
            columns = zip(*(values[who] for who in settings), strict=True)
            by_model.append([fmean(column, [w.problems for w in settings]) for column in columns])
        text = form.format(*(span(column, spelt) for column in zip(*by_model, strict=True)))
        if len(files) > 1:
            text += f" in {file} ({scope(results)})" if with_scope else f" in {file}"
        elif with_scope:
            text += f", over {scope(results)}"
        parts.append(text)
    return "; ".join(parts)
