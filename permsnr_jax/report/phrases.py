"""Numbers, counts and names as the report's sentences give them. All of it is plain values."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple, TypeVar

from permsnr_jax.tasks.problem import Setting
from permsnr_jax.tasks.settings import without_line_count

T = TypeVar("T")

ALPHA = 0.05
_MOST_NAMES = 4
_MOST_FIGURES = 3  # models, or files, that a sentence gives a figure each


class Finding(str):
    """A sentence that may open the report. Any other stands only beside its table."""


class Caveat(Finding):
    """A finding without which the others could mislead."""


def by_kind(kind: str, text: str) -> str:
    """Says which answers a sentence rests on, unless they are the usual ones."""
    return type(text)(f"By {kind}, {text[0].lower()}{text[1:]}") if kind else text


class Who(NamedTuple):
    """One model in one setting."""

    model: str
    setting: str
    file: str  # the name that the settings of one file share
    problems: int
    orderings: int
    has_all_orderings: bool = False
    noun: str = "item"  # what moves
    condition: str = ""
    fewest_orderings: int = 0  # where it stands for several settings

    @classmethod
    def of(cls, model: str, setting: Setting) -> "Who":
        name = setting.name
        size = (len(setting.problems), len(setting.orderings))
        has_all = setting.stands_for_all_orderings and not setting.banks
        return cls(model, name, without_line_count(name), *size, has_all, setting.problems[0].noun)


def by_file(values: Mapping[Who, T]) -> dict[Who, list[T]]:
    """Each model's values for each whole file."""
    groups: dict[tuple[str, str], list[Who]] = {}
    for who in values:
        groups.setdefault((who.model, who.file), []).append(who)
    found = {}
    for parts in groups.values():
        whole = parts[0]._replace(
            setting=parts[0].file,
            problems=sum(who.problems for who in parts),
            orderings=max(who.orderings for who in parts),
            has_all_orderings=all(who.has_all_orderings for who in parts),
            fewest_orderings=min(who.fewest_orderings or who.orderings for who in parts),
        )
        found[whole] = [values[who] for who in parts]
    return found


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
        everything, named = _results(self.results), _results(some)
        if len({file for _, file in everything}) < 2:
            return self.whom("for", some)
        if len(named) == len(everything):
            return f" in all {len(named)} results"
        if len(named) > _MOST_FIGURES:
            return f" in {len(named)} of the {len(everything)} results"
        if len(_models(self.results)) < 2:
            return f" in {listed([file for _, file in named])}"
        return f" for {listed([f'{model} in {file}' for model, file in named])}"

    def figures(
        self,
        values: Mapping[Who, Sequence[float]],
        worded: Callable[..., str] | None = None,
        with_scope: bool = True,
    ) -> str:
        """Each file's figures with their models' names, and what they were counted over.

        `worded` spells one model's values, and the first of them ranks the models. A file's
        settings are averaged first. Otherwise those with few problems would set the range.
        """
        means = {}
        for who, parts in by_file({w: (values[w], w.problems) for w in values}).items():
            rows, weights = zip(*parts, strict=True)
            means[who] = [fmean(column, weights) for column in zip(*rows, strict=True)]
        ranked = sorted(means, key=means.__getitem__)
        texts = {who: (worded or percent)(*means[who]) for who in means}
        files = {who.file: [w for w in means if w.file == who.file] for who in means}
        shown = sum(2 if results[_MOST_FIGURES:] else len(results) for results in files.values())
        if len(files) > _MOST_FIGURES or shown > 2 * _MOST_FIGURES:
            ends = self._range(texts, ranked, with_file=True)
            return f"{ends}, across {len(files)} settings"
        scopes = {file: scope(results) for file, results in files.items()}
        is_one_scope = len(set(scopes.values())) == 1
        clauses = []
        for file, results in files.items():
            clause = self._of_models(texts, results, [who for who in ranked if who.file == file])
            if len({who.file for who in self.results}) > 1:
                clause += f" in {file}"
            if with_scope and not is_one_scope:
                clause += f" ({scopes[file]})"
            clauses.append(clause)
        if not (with_scope and is_one_scope):
            return "; ".join(clauses)
        return f"{'; '.join(clauses)}, {'each ' if clauses[1:] else ''}over {scopes[file]}"

    def _of_models(self, texts: Mapping[Who, str], results: list[Who], ranked: list[Who]) -> str:
        if len({texts[who] for who in results}) == 1:
            return texts[results[0]] + self.whom("for", results)
        if len(results) > _MOST_FIGURES:
            return self._range(texts, ranked, with_file=False)
        return listed([f"{texts[who]} for {who.model}" for who in results])

    def _range(self, texts: Mapping[Who, str], ranked: list[Who], with_file: bool) -> str:
        if texts[ranked[0]] == texts[ranked[-1]]:
            return texts[ranked[0]] + (
                self.which(ranked) if with_file else self.whom("for", ranked)
            )
        ends = []
        for who in (ranked[0], ranked[-1]):
            names = [who.model] if _models(self.results)[1:] else []
            names += [who.file] if with_file else []
            ends.append(f"{texts[who]} ({' in '.join(names)})")
        return " to ".join(ends)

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


def _results(results: Iterable[Who]) -> list[tuple[str, str]]:
    return list(dict.fromkeys((who.model, who.file) for who in results))


def names_of(results: Iterable[Who]) -> str:
    return few_of(_models(results))


def few_of(names: Iterable[str]) -> str:
    if len(distinct := list(dict.fromkeys(names))) <= _MOST_NAMES:
        return listed(distinct)
    return listed([*distinct[: _MOST_NAMES - 1], f"{len(distinct) - _MOST_NAMES + 1} others"])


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
    counts = [count for who in results for count in (who.orderings, who.fewest_orderings) if count]
    orderings = span(counts, "{:,}".format)
    if orderings == "1":
        return problems
    is_all = all(who.has_all_orderings for who in results)
    if is_all and orderings == "2":
        return f"{problems} in both orderings"
    return f"{problems} in {'all ' if is_all else ''}{orderings} orderings"


def percents(form: str) -> Callable[..., str]:
    """Spells several shares in a form such as "{} against {}"."""
    return lambda *shares: form.format(*map(percent, shares))


def some_of(noun: str) -> Callable[..., str]:
    """Spells a share, a count and a total as "1 of 12 requests"."""
    return lambda share, count, total: f"{count:,.0f} of {counted(round(total), noun)}"


def points(difference: float) -> str:
    return f"{100 * abs(difference):.1f}"
