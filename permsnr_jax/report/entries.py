"""Finished results, as the report's tables and figures read them."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from permsnr_jax.analysis.correlation import UndefinedCorrelationError
from permsnr_jax.analysis.intervals import Estimate, estimate_of
from permsnr_jax.models import catalog
from permsnr_jax.report.phrases import Who
from permsnr_jax.report.render.table import Undefined
from permsnr_jax.tasks.items import Items
from permsnr_jax.tasks.problem import Setting
from permsnr_jax.tasks.settings import without_line_count
from permsnr_jax.workdir.answers import Answers, answers_by_measure
from permsnr_jax.workdir.effects import Edits
from permsnr_jax.workdir.folder import ResultFolder
from permsnr_jax.workdir.marking import Final, part_with_states
from permsnr_jax.workdir.records import SERVED, Control, Controls, Effects, Json, Manifest, Summary

ACCURACIES = ("accuracy", "strict_accuracy", "forced_choice_accuracy")

T = TypeVar("T")


@dataclass(frozen=True)
class Entry:
    """One model in one setting."""

    model: str  # as it is published: without the folders above it
    number: int  # identifies the model in every panel and table
    size: float | None  # in parameters, which a server does not say
    family: str
    setting: Setting  # as far as it was measured; among several seeds, its name has the seed
    final: Final  # read once, so a run that goes on beside the report changes none of it
    is_retired: bool  # its problem file no longer holds these problems
    folder: ResultFolder
    label: str  # short, and no other model's
    fingerprint: str  # of all its files
    condition: str = (
        ""  # ends its setting's name, where workdirs differ in their prompt or the like
    )

    is_beside_local: bool = True  # the report has a model that is not served

    @property
    def summary(self) -> Summary:
        return self.final.summary

    @property
    def source(self) -> str:
        return self.summary.source

    @property
    def run(self) -> str:
        """The training run that it may be a checkpoint of."""
        return catalog.run_and_step(self.source)[0]

    @property
    def step(self) -> int | None:
        return self.summary.step

    @property
    def has_snr(self) -> bool:
        return self.summary.snr is not None

    @property
    def extent(self) -> tuple[int, int, int]:
        return self.summary.size.extent

    @property
    def numbered(self) -> str:
        return f"{self.number}\xa0\xa0{self.short_name}"

    @property
    def short_name(self) -> str:
        kinds = {
            "random": self.summary.twin,
            "set": self.summary.as_set,
            "server": self.is_served and self.is_beside_local,
        }
        kind = next(filter(kinds.get, kinds), None)
        return f"{self.label} ({kind})" if kind else self.label

    @property
    def is_served(self) -> bool:
        return self.summary.backend == SERVED

    def has_weights_of(self, other: "Entry") -> bool:
        """The digest may be unknown, and a conversion may have a fingerprint in its place."""
        weights, other_weights = self.summary.weights, other.summary.weights
        if weights == other.fingerprint or other_weights == self.fingerprint:
            return True
        if weights and other_weights:
            return weights == other_weights
        return self.fingerprint == other.fingerprint or self.source == other.source

    @cached_property
    def controls(self) -> Controls | None:
        return self.folder.controls(part_with_states(self.setting, self.summary))

    @property
    def control_values(self) -> dict[str, Control]:
        return self.controls.values if self.controls else {}

    @property
    def responses(self) -> list[Json]:
        return self.final.responses

    @cached_property
    def answers(self) -> dict[str, Answers]:
        """By measure."""
        return answers_by_measure(self.setting, self.final)

    def main_answers(self, measure: str) -> Answers | None:
        """The answers of this measure, or else those of the first measure that has any."""
        return self.answers.get(measure) or next(iter(self.answers.values()), None)

    @property
    def is_plain(self) -> bool:
        """Neither a random twin nor a set model."""
        return not (self.summary.twin or self.summary.as_set)

    @property
    def is_fixed(self) -> bool:
        """Its problems are asked in their original order only."""
        return self.setting.items is Items.FIXED_OPTIONS

    @property
    def is_like_the_paper(self) -> bool:
        """Whether it asks about the states. One of options or positions is about the answers."""
        return self.setting.design.shuffles_freely and not self.setting.items.are_choices

    @property
    def file(self) -> str:
        """The name that the settings of one file share. A generated setting has its own."""
        return without_line_count(self.setting.name)

    @property
    def who(self) -> dict[str, Any]:
        return {"model": self.model, "setting": self.setting.name}

    @property
    def subject(self) -> Who:
        """This result as the report's sentences name it."""
        return Who.of(self.short_name, self.setting)._replace(condition=self.condition)

    @cached_property
    def edits(self) -> list[Edits]:
        return Edits.of(self.folder, self.final, self.setting)

    @cached_property
    def interventions(self) -> list[tuple[Edits, Effects]]:
        stored = ((edits, edits.stored()) for edits in self.edits)
        return [(edits, effects) for edits, effects in stored if effects and effects.conditions]

    def marked_as(self, measure: str) -> Answers | None:
        return self._strict_answers if measure == "strict_accuracy" else self.answers.get(measure)

    @cached_property
    def _strict_answers(self) -> Answers | None:
        if not (answers := self.answers.get("accuracy")):
            return None
        repeats = answers.repeats and _strictly(answers.repeats)
        return replace(answers, rows=_strictly(answers.rows), repeats=repeats)

    def accuracy(self, measure: str) -> Estimate | None:
        answers = self.marked_as(measure)
        return estimate_of(answers.accuracy) if answers else None

    def control(self, name: str) -> float | None:
        return self.control_values[name].average if name in self.control_values else None

    def ranged(self, name: str, value: float | None) -> Estimate | None:
        """The value with the interval that is stored as `name`_low and `name`_high."""
        ends = self.control(f"{name}_low"), self.control(f"{name}_high")
        return None if value is None else Estimate(value, *ends)

    def snr_variants(self) -> dict[str, float]:
        found = {name: getattr(self.summary, name) for name in ("snr", "snr_shuffled")}
        found |= {n: self.control(n) for n in ("corrected", "shuffled_corrected", "standardised")}
        found |= {
            f"pooled_{name}": np.mean(snr) for name, snr in self.summary.snr_by_pooling.items()
        }
        return {name: float(value) for name, value in found.items() if value is not None}


def column(entries: Sequence[Entry], name: str) -> list[float | None]:
    return [getattr(entry.summary, name) for entry in entries]


def or_reason(statistic: Callable[..., Any], *columns: Sequence[Any]) -> Any:
    """A statistic across models, or the words that say why there is none."""
    if any(value is None for column in columns for value in column):
        return Undefined("not measured")
    try:
        return statistic(*columns)
    except UndefinedCorrelationError as error:
        return Undefined(str(error))


def _strictly(rows: list[Json]) -> list[Json]:
    return [row | {"correct": row["strict_correct"]} for row in rows]


def by_model_and_file(values: Iterable[tuple[Entry, T]]) -> dict[tuple[str, str], list[T]]:
    found: dict[tuple[str, str], list[T]] = {}
    for entry, value in values:
        found.setdefault((entry.model, entry.file), []).append(value)
    return found


@dataclass(frozen=True)
class Collection:
    entries: list[Entry]
    measure: str  # the accuracy that is correlated with SNR
    manifest: Manifest  # of the first workdir
    notes: list[str]  # with names and paths in full, for the terminal
    public_notes: list[str]
    by: str | None = None  # the column that groups the results
    skipped: dict[str, dict[str, int]] = field(default_factory=dict)  # records, by file and reason
    _derived: dict[object, Any] = field(default_factory=dict, init=False)

    def derived(self, compute: Callable[["Collection"], T]) -> T:
        """Caches `compute(self)`, because tables and sentences ask for the same values."""
        if compute not in self._derived:
            self._derived[compute] = compute(self)
        return self._derived[compute]

    @property
    def scope(self) -> str:
        """What the intervals stand for."""
        settings = [entry.setting for entry in self.entries if not entry.is_fixed]
        text = "Brackets are 95% intervals. They allow for the draw of problems, and hold for "
        if all(setting.stands_for_all_orderings for setting in settings):
            return text + "all orderings."
        if any(not setting.design.shuffles_freely for setting in settings):
            return text + "the orderings of this design."
        return (
            text + "the orderings that were shown. For all orderings, use task.design=independent."
        )

    def comparable(self) -> list[Entry]:
        """SNR and accuracy depend on a result's size, so only a setting's largest are compared."""
        return [
            entry for entry in self.entries if entry.extent == self._largest[entry.setting.name]
        ]

    @cached_property
    def _largest(self) -> dict[str, tuple[int, int, int]]:
        return {e.setting.name: e.extent for e in sorted(self.entries, key=lambda e: e.extent)}

    @cached_property
    def leading(self) -> set[str]:
        """Of each file, the setting with the most problems. The others can be tiny."""
        largest: dict[str, str] = {}
        for entry in sorted(self.entries, key=lambda e: (not e.is_retired, e.extent), reverse=True):
            if not entry.is_fixed:
                largest.setdefault(entry.file, entry.setting.name)
        return set(largest.values())

    def trajectories(self) -> dict[str, dict[str, list[Entry]]]:
        """By setting and run, in step order."""
        found: dict[str, dict[str, list[Entry]]] = {}
        stepped = [e for e in self.comparable() if e.step is not None and e.is_plain]
        for entry in sorted(stepped, key=lambda entry: entry.step or 0):
            if sum((e.setting.name, e.run) == (entry.setting.name, entry.run) for e in stepped) > 1:
                found.setdefault(entry.setting.name, {}).setdefault(entry.run, []).append(entry)
        return found

    @cached_property
    def earlier(self) -> set[tuple[str, str]]:
        """The (setting, model) of every checkpoint but the last of its training run."""
        runs: dict[tuple[str, str], list[Entry]] = {}
        for entry in self.comparable():
            if entry.is_plain:
                runs.setdefault((entry.setting.name, entry.run.partition("@")[0]), []).append(entry)
        return {
            (entry.setting.name, entry.model)
            for members in runs.values()
            if any(entry.step is not None for entry in members)
            # One without a step is the finished model. Stages of a run count steps afresh.
            for entry in sorted(members, key=lambda e: (e.step is None, e.run, e.step or 0))[:-1]
        }

    @cached_property
    def _last_checkpoints(self) -> list[Entry]:
        return [
            entry
            for entry in self.comparable()
            if entry.is_plain and (entry.setting.name, entry.model) not in self.earlier
        ]

    @cached_property
    def copies(self) -> dict[tuple[str, str], str]:
        """By setting and model: the earlier model that has the same weights."""
        found: dict[tuple[str, str], str] = {}
        for first, second in itertools.combinations(self._last_checkpoints, 2):
            if first.setting.name == second.setting.name and first.has_weights_of(second):
                found.setdefault((second.setting.name, second.model), first.model)
        return found

    def counted(self) -> list[Entry]:
        """Plain models, equal weights once, and of each training run the last checkpoint."""
        return [e for e in self._last_checkpoints if (e.setting.name, e.model) not in self.copies]

    @cached_property
    def judged(self) -> list[Entry]:
        """The entries that the sentences speak of."""
        entries = self.counted() or [e for e in self.comparable() if not e.summary.twin]
        return [entry for entry in entries if not entry.is_retired] or entries

    def answers(self, measure: str, moved: bool = False) -> dict[Who, Answers]:
        """Those of the judged entries. `moved` leaves out those with one ordering."""
        entries = [entry for entry in self.judged if entry.extent[1] > 1 or not moved]
        return {entry.subject: found for entry in entries if (found := entry.marked_as(measure))}

    def by_setting(self, twins: bool = False) -> dict[str, list[Entry]]:
        """Entries with an SNR: those that count in correlations, or with `twins` all of them."""
        groups: dict[str, list[Entry]] = {}
        for entry in self.entries if twins else self.counted():
            if entry.has_snr and not (entry.summary.as_set and (entry.summary.snr or 0) < 1e-6):
                groups.setdefault(entry.setting.name, []).append(entry)
        return groups

    def leading_by_setting(self) -> dict[str, list[Entry]]:
        return {name: group for name, group in self.by_setting().items() if name in self.leading}

    @cached_property
    def drawn(self) -> dict[str, list[Entry]]:
        """By setting: the entries that get a panel in its figures."""
        groups: dict[str, list[Entry]] = {}
        for entry in self.entries:
            if entry.extent[1] > 1 and (entry.setting.name, entry.model) not in self.earlier:
                groups.setdefault(entry.setting.name, []).append(entry)
        return groups

    @property
    def largest_drawn(self) -> str | None:
        return max(self.drawn, key=lambda name: self.drawn[name][0].extent, default=None)

    @property
    def drawn_with_snr(self) -> dict[str, list[Entry]]:
        groups = {}
        for name, entries in self.by_setting(twins=True).items():
            if kept := [entry for entry in entries if (name, entry.model) not in self.earlier]:
                groups[name] = kept
        return groups
