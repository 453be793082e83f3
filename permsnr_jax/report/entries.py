"""Finished results, gathered from one workdir or several that agree."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from permsnr_jax.config.fields import ReportOptions
from permsnr_jax.errors import UsageError
from permsnr_jax.io import files
from permsnr_jax.models import catalog
from permsnr_jax.tasks.problem import Setting
from permsnr_jax.workdir.folder import Json, ResultFolder, forced_choices
from permsnr_jax.workdir.manifest import Workdir, identity, is_optional
from permsnr_jax.workdir.size import Size

ACCURACIES = ("accuracy", "strict_accuracy", "forced_choice_accuracy")


@dataclass(frozen=True)
class Entry:
    """One model in one setting."""

    model: str
    number: int  # identifies the model in every panel and table
    size: float  # in parameters
    family: str
    setting: Setting  # as far as it was measured; among several seeds, its name has the seed
    summary: dict[str, Any]
    folder: ResultFolder
    label: str  # short, and no other model's

    @property
    def source(self) -> str:
        return self.summary["source"]

    @property
    def run(self) -> str:
        """The training run that it may be a checkpoint of."""
        return catalog.run_and_step(self.source)[0]

    @property
    def step(self) -> int | None:
        return self.summary["step"]

    @cached_property
    def has_snr(self) -> bool:
        """With one set of lines, the within term is all but zero."""
        return min(len(self.setting.by_premises()), len(self.setting.orderings)) > 1

    @property
    def extent(self) -> tuple[int, int, int]:
        return _extent(self.summary)

    @cached_property
    def controls(self) -> dict[str, Any]:
        return self.folder.read("controls.json") or {"values": {}}

    @cached_property
    def responses(self) -> list[Json]:
        return self.folder.responses()

    @cached_property
    def answers(self) -> dict[str, list[Json]]:
        """By measure: a row for each prompt, with what was `extracted` and if it is `correct`."""
        chosen = forced_choices(self.setting, self.folder.measurements())
        found = {"accuracy": self.responses, "forced_choice_accuracy": chosen}
        return {measure: rows for measure, rows in found.items() if rows}

    @cached_property
    def interventions(self) -> list[dict[str, Any]]:
        """Those made on this result's own prompts and token limit."""
        parent, found = self.folder.path / "interventions", []
        for root in (parent / name for name in files.listing(parent)):
            conditions = (ResultFolder(root / name).stated() for name in files.listing(root))
            if any(each and _extent(each) == self.extent for each in conditions):
                found.append(ResultFolder(root).read("effects.json"))
        return [effects for effects in found if effects]

    def grid(self, rows: list[Json], field: str) -> np.ndarray:
        return np.reshape([row[field] for row in rows], (-1, len(self.setting.orderings)))

    def control(self, name: str) -> float | None:
        return self.controls["values"].get(name, {}).get("average")

    def snr_variants(self) -> dict[str, float]:
        found = {"paper": self.summary["snr"]}
        found |= {
            name: self.control(name) for name in ("corrected", "length_regressed", "standardised")
        }
        found |= {
            f"pooled_{name}": np.mean(snr) for name, snr in self.summary["snr_by_pooling"].items()
        }
        return {name: float(value) for name, value in found.items() if value is not None}


@dataclass(frozen=True)
class Collection:
    entries: list[Entry]
    measure: str  # the accuracy that is correlated with SNR
    manifest: dict[str, Any]  # of the first workdir
    notes: list[str]

    def comparable(self) -> list[Entry]:
        """SNR and accuracy depend on a result's size, so only a setting's largest are compared."""
        return [
            entry for entry in self.entries if entry.extent == self._largest[entry.setting.name]
        ]

    @cached_property
    def _largest(self) -> dict[str, tuple[int, int, int]]:
        return {e.setting.name: e.extent for e in sorted(self.entries, key=lambda e: e.extent)}

    def trajectories(self) -> dict[str, dict[str, list[Entry]]]:
        """By setting and run, in step order."""
        found: dict[str, dict[str, list[Entry]]] = {}
        stepped = [e for e in self.comparable() if e.step is not None and not e.summary["twin"]]
        for entry in sorted(stepped, key=lambda entry: entry.step or 0):
            if sum((e.setting.name, e.run) == (entry.setting.name, entry.run) for e in stepped) > 1:
                found.setdefault(entry.setting.name, {}).setdefault(entry.run, []).append(entry)
        return found

    @cached_property
    def earlier(self) -> set[tuple[str, str]]:
        """The settings and models of checkpoints that a later one of their run stands for."""
        runs: dict[tuple[str, str], list[Entry]] = {}
        for entry in self.comparable():
            if not entry.summary["twin"]:
                runs.setdefault((entry.setting.name, entry.run.partition("@")[0]), []).append(entry)
        return {
            (entry.setting.name, entry.model)
            for own in runs.values()
            if any(entry.step is not None for entry in own)
            # One without a step is the finished model. Stages of a run count steps afresh.
            for entry in sorted(own, key=lambda e: (e.step is None, e.run, e.step or 0))[:-1]
        }

    def by_setting(self, twins: bool = False) -> dict[str, list[Entry]]:
        """Correlations take no random twin, and of each training run only the last checkpoint."""
        groups: dict[str, list[Entry]] = {}
        for entry in self.entries if twins else self.comparable():
            if not entry.has_snr:
                continue
            if twins or not (
                entry.summary["twin"] or (entry.setting.name, entry.model) in self.earlier
            ):
                groups.setdefault(entry.setting.name, []).append(entry)
        return groups


def open_compatible(paths: Sequence[str]) -> list[Workdir]:
    workdirs = [Workdir.open(path) for path in paths]
    seen: dict[str, tuple[Any, Workdir]] = {}
    optional = [f for workdir in workdirs for f in workdir.manifest["fixed"] if is_optional(f)]
    for workdir in workdirs:
        manifest = workdir.manifest
        values = dict.fromkeys(optional) | manifest["fixed"]
        seed = values.pop("seed")
        for name in manifest["settings"]:
            if size := workdir.finished_size(name):
                values |= {f"{field} of {name}": value for field, value in size.fields().items()}
                setting = workdir.setting(name).first(size.problems, size.orderings)
                values[f"the prompts of {name} with seed {seed}"] = identity(setting)
                if not re.match(r"d\d+m\d+", name):  # not generated, so the same under every seed
                    values[f"the problems of {name}"] = setting.problems
        for field in ("sampling.max_new_tokens", "controls.poolings", "controls.forced_choice"):
            values.pop(field, None)  # fixed in format version 1 only
        values |= {f"the weights of {m}": e["fingerprint"] for m, e in manifest["models"].items()}
        for field, value in values.items():
            earlier, other = seen.setdefault(field, (value, workdir))
            if earlier != value:
                raise UsageError(
                    f"{other.path} and {workdir.path} differ in {field}; report on them separately"
                )
    return workdirs


def collect(workdirs: Sequence[Workdir], options: ReportOptions) -> Collection:
    models = {m: entry for workdir in workdirs for m, entry in workdir.manifest["models"].items()}
    numbers = {model: number for number, model in enumerate(models, 1)}
    sizes, families = dict(options.sizes), dict(options.families)
    entries: dict[tuple[str, str], Entry] = {}
    unfinished: dict[tuple[str, str], None] = {}
    several = len({workdir.manifest["fixed"]["seed"] for workdir in workdirs}) > 1
    for workdir in workdirs:
        settings = {name: workdir.setting(name) for name in workdir.manifest["settings"]}
        for name, model, folder in workdir.results():
            setting = f"{name}_seed{workdir.manifest['fixed']['seed']}" if several else name
            if (summary := folder.summary()) is None:
                unfinished[setting, model] = None
                continue
            named, step = catalog.run_and_step(summary["source"])
            summary = {"backend": "jax", "step": step} | summary  # earlier releases stored neither
            size = sizes[model] * 1e9 if model in sizes else catalog.nominal_size(named)
            family = families.get(model) or catalog.ancestry(named)
            size = float(summary["parameters"] if size is None else size)
            measured = replace(settings[name].first(*_extent(summary)[:2]), name=setting)
            entry = Entry(model, numbers[model], size, family, measured, summary, folder, "")
            if entry.extent > entries.setdefault((setting, model), entry).extent:
                entries[setting, model] = entry

    order = {name: index for index, name in enumerate(dict.fromkeys(s for s, _ in entries))}
    ordered = sorted(entries.values(), key=lambda entry: (order[entry.setting.name], entry.number))
    labels = catalog.labels([entry.source.removeprefix("random:") for entry in ordered])
    ordered = [replace(entry, label=label) for entry, label in zip(ordered, labels, strict=True)]
    failures = {m: why for workdir in workdirs for m, why in workdir.manifest["failures"].items()}
    notes = [f"{model} was skipped: {why}" for model, why in failures.items()]
    notes += [
        f"{model} is not finished in {setting}."
        for setting, model in unfinished
        if (setting, model) not in entries and model not in failures
    ]
    notes += [
        f"report.sizes or report.families names {model}, which has no results."
        for model in sorted({*sizes, *families} - set(models))
    ]
    notes += _warnings(ordered, models)
    collection = Collection(ordered, _measure(options, ordered), workdirs[0].manifest, notes)
    compared = {(entry.setting.name, entry.model) for entry in collection.comparable()}
    notes += [
        f"{model} has not grown with {setting}, and is left out of its correlations; run the "
        "study with it among the models."
        for setting, model in entries
        if (setting, model) not in compared
    ]
    if collection.earlier:
        notes.append("Of each training run, only the last checkpoint counts in correlations.")
    return collection


def _extent(summary: dict[str, Any]) -> tuple[int, int, int]:
    size = Size.of(summary)
    return size.problems, size.orderings, size.new_tokens


def _measure(options: ReportOptions, entries: list[Entry]) -> str:
    present = [name for name in ACCURACIES if any(e.summary[name] is not None for e in entries)]
    if options.accuracy == "auto":
        return present[0] if present else "accuracy"
    return options.accuracy


def _warnings(entries: list[Entry], models: dict[str, Any]) -> list[str]:
    warnings = []
    first_with: dict[tuple[str, str, bool], Entry] = {}
    for entry in entries:
        name, summary = entry.setting.name, entry.summary
        if doubt := entry.setting.doubt():
            warnings.append(f"{doubt}.")
        if (summary["cut_off"] or 0) > 0.2:
            warnings.append(
                f"{entry.model} was cut off in {summary['cut_off']:.0%} of {name}'s responses, "
                "which lowers its accuracy; sampling.max_new_tokens sets the limit."
            )
        twice = first_with.setdefault(
            (name, models[entry.model]["fingerprint"], summary["twin"]), entry
        )
        if twice.run != entry.run or (twice is not entry and entry.step is twice.step is None):
            warnings.append(f"{twice.model} and {entry.model} are the same model, counted twice.")
    return list(dict.fromkeys(warnings))
