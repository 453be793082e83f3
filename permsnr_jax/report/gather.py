"""Finished results, gathered from one workdir or several that agree."""

import fnmatch
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from permsnr_jax.analysis import controls
from permsnr_jax.config.fields import ReportOptions
from permsnr_jax.errors import UsageError
from permsnr_jax.models import catalog
from permsnr_jax.report.entries import ACCURACIES, Collection, Entry, extent_of
from permsnr_jax.workdir.manifest import Workdir, identity, is_optional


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


def is_named(model: str, name: str) -> bool:
    """By itself, its last parts, a pattern, or the training run that it is a checkpoint of."""
    name = os.path.normpath(os.path.expanduser(name))
    return any(
        own == name or own.endswith(f"/{name}") or fnmatch.fnmatchcase(own, name)
        for own in (os.path.normpath(model), catalog.run_and_step(model)[0])
        # A twin has its own name.
        if name.startswith("random:") == own.startswith("random:")
    )


def collect(
    workdirs: Sequence[Workdir], options: ReportOptions, only: Sequence[str] = ()
) -> Collection:
    models = {m: entry for workdir in workdirs for m, entry in workdir.manifest["models"].items()}
    numbers = {model: number for number, model in enumerate(models, 1)}
    sizes, families = dict(options.sizes), dict(options.families)
    failures = {m: why for workdir in workdirs for m, why in workdir.manifest["failures"].items()}
    known = [*models | failures]
    kept = [m for m in known if not only or any(is_named(m, name) for name in only)]
    excluded = [m for m in known if m not in kept or any(is_named(m, n) for n in options.exclude)]
    entries: dict[tuple[str, str], Entry] = {}
    unfinished: dict[tuple[str, str], None] = {}
    several = len({workdir.manifest["fixed"]["seed"] for workdir in workdirs}) > 1
    for workdir in workdirs:
        settings = {name: workdir.setting(name) for name in workdir.manifest["settings"]}
        for name, model, folder in workdir.results():
            if model in excluded:
                continue
            setting = f"{name}_seed{workdir.manifest['fixed']['seed']}" if several else name
            if (summary := folder.summary()) is None:
                unfinished[setting, model] = None
                continue
            named, step = catalog.run_and_step(summary["source"])
            # Earlier releases stored none of these.
            later = dict.fromkeys(("snr_shuffled", "position_baseline"))
            summary = {"backend": "jax", "step": step} | later | summary
            size = sizes[model] * 1e9 if model in sizes else catalog.nominal_size(named)
            family = families.get(model) or catalog.ancestry(named)
            size = float(summary["parameters"] if size is None else size)
            measured = replace(settings[name].first(*extent_of(summary)[:2]), name=setting)
            entry = Entry(model, numbers[model], size, family, measured, summary, folder, "")
            if entry.extent > entries.setdefault((setting, model), entry).extent:
                entries[setting, model] = entry

    order = {name: index for index, name in enumerate(dict.fromkeys(s for s, _ in entries))}
    ordered = sorted(entries.values(), key=lambda entry: (order[entry.setting.name], entry.number))
    labels = catalog.labels([entry.source.removeprefix("random:") for entry in ordered])
    ordered = [replace(entry, label=label) for entry, label in zip(ordered, labels, strict=True)]
    notes = [f"{m} was skipped: {why}" for m, why in failures.items() if m not in excluded]
    notes += [f"Left out on request: {', '.join(excluded)}."] * bool(excluded)
    notes += [
        f"report.exclude names {name}, which has no results."
        for name in options.exclude
        if not any(is_named(model, name) for model in known)
    ]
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
                f"{entry.model} was cut off in {summary['cut_off']:.0%} of its responses in "
                f"{name}, which lowers its accuracy; sampling.max_new_tokens sets the limit."
            )
        if entry.controls["values"] and entry.controls.get("rules") != controls.RULES:
            warnings.append(
                "Some SNR controls are an earlier release's, whose intervals held the orderings "
                "fixed and are left out. --mode=report redoes those that have pooled states."
            )
        warnings += [f"{entry.model} in {name}: {doubt}." for doubt in _doubts(entry)]
        twice = first_with.setdefault(
            (name, models[entry.model]["fingerprint"], summary["twin"]), entry
        )
        if twice.run != entry.run or (twice is not entry and entry.step is twice.step is None):
            warnings.append(f"{twice.model} and {entry.model} are the same model, counted twice.")
    return list(dict.fromkeys(warnings))


def _doubts(entry: Entry) -> Iterator[str]:
    for effects in entry.interventions:
        shares = {each["subspace"]: each.get("held_out_share") for each in effects["conditions"]}
        ordering, matched = shares.get("ordering"), shares.get("matched")
        if ordering is None or matched is None:
            yield "its intervention's intervals are outdated and left out; use --mode=intervene"
        elif abs(matched - ordering) > 0.1 * ordering:
            yield (
                f"the matched control holds {matched:.0%} of the held-out variance against "
                f"{ordering:.0%}, so it is no match. If an earlier release drew it, delete its "
                "folder under interventions/ and use --mode=intervene"
            )
