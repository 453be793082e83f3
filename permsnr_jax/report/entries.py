"""Finished results, gathered from one workdir or several that agree."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from permsnr_jax.config.fields import ReportOptions
from permsnr_jax.errors import UsageError
from permsnr_jax.models import catalog
from permsnr_jax.tasks.problem import Setting
from permsnr_jax.workdir.folder import ResultFolder, Row, forced_choices
from permsnr_jax.workdir.manifest import Workdir

ACCURACIES = ("accuracy", "strict_accuracy", "forced_choice_accuracy")


@dataclass(frozen=True)
class Entry:
    """One model in one setting."""

    model: str
    number: int  # identifies the model in every panel and table
    size: float  # in parameters
    family: str
    setting: Setting
    summary: dict[str, Any]
    folder: ResultFolder

    @property
    def source(self) -> str:
        return self.summary["source"]

    @cached_property
    def controls(self) -> dict[str, Any]:
        return self.folder.read("controls.json") or {"values": {}}

    @cached_property
    def responses(self) -> list[Row]:
        return self.folder.responses()

    @cached_property
    def answers(self) -> dict[str, list[Row]]:
        """By measure: a row for each prompt, with what was `extracted` and if it is `correct`."""
        chosen = forced_choices(self.setting, self.folder.measurements())
        found = {"accuracy": self.responses, "forced_choice_accuracy": chosen}
        return {measure: rows for measure, rows in found.items() if rows}

    @cached_property
    def interventions(self) -> list[dict[str, Any]]:
        root = self.folder.path / "interventions"
        folders = sorted(root.iterdir()) if root.exists() else []
        found = (ResultFolder(path).read("effects.json") for path in folders if path.is_dir())
        return [effects for effects in found if effects]

    def grid(self, rows: list[Row], field: str) -> np.ndarray:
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

    def by_setting(self, twins: bool = False) -> dict[str, list[Entry]]:
        """Random twins are a control, and take no part in correlations."""
        groups: dict[str, list[Entry]] = {}
        for entry in self.entries:
            if twins or not entry.summary["twin"]:
                groups.setdefault(entry.setting.name, []).append(entry)
        return groups


def open_compatible(paths: Sequence[str]) -> list[Workdir]:
    workdirs = [Workdir.open(path) for path in paths]
    seen: dict[str, tuple[Any, Workdir]] = {}
    for workdir in workdirs:
        manifest = workdir.manifest
        values = dict(manifest["fixed"])
        for name, identity in manifest["settings"].items():
            values |= {f"{field} of {name}": value for field, value in identity.items()}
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
    for workdir in workdirs:
        settings = {name: workdir.setting(name) for name in workdir.manifest["settings"]}
        for setting, model, folder in workdir.results():
            if (summary := folder.summary()) is None:
                unfinished[setting, model] = None
                continue
            named = summary["source"]
            size = sizes[model] * 1e9 if model in sizes else catalog.nominal_size(named)
            family = families.get(model) or catalog.ancestry(named)
            size = float(summary["parameters"] if size is None else size)
            entry = Entry(model, numbers[model], size, family, settings[setting], summary, folder)
            entries.setdefault((setting, model), entry)

    order = {name: index for index, name in enumerate(dict.fromkeys(s for s, _ in entries))}
    ordered = sorted(entries.values(), key=lambda entry: (order[entry.setting.name], entry.number))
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
    return Collection(ordered, _measure(options, ordered), workdirs[0].manifest, notes)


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
        if min(summary["problems"], summary["orderings"]) < 2:
            warnings.append(f"{name} has one problem or one ordering: its SNR means nothing.")
        if (summary["cut_off"] or 0) > 0.2:
            warnings.append(
                f"{entry.model} was cut off in {summary['cut_off']:.0%} of {name}'s responses, "
                "which lowers its accuracy; sampling.max_new_tokens sets the limit."
            )
        twice = first_with.setdefault(
            (name, models[entry.model]["fingerprint"], summary["twin"]), entry
        )
        if twice is not entry:
            warnings.append(f"{twice.model} and {entry.model} are the same model, counted twice.")
    return list(dict.fromkeys(warnings))
