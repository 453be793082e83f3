"""Finished results, gathered from one workdir or several that agree."""

import fnmatch
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from permsnr_jax.config.fields import ReportOptions
from permsnr_jax.errors import UsageError
from permsnr_jax.models import catalog
from permsnr_jax.report.conditions import check_same_problems, conditions
from permsnr_jax.report.entries import ACCURACIES, Collection, Entry
from permsnr_jax.report.notes import for_publishing, remarks
from permsnr_jax.tasks.groups import check_grouping
from permsnr_jax.tasks.items import Items
from permsnr_jax.workdir import advisories
from permsnr_jax.workdir.marking import by_story, measured_part, part_with_states
from permsnr_jax.workdir.misreadings import misreadings
from permsnr_jax.workdir.reading import Workdir, identity
from permsnr_jax.workdir.statistics import snr_formula

T = TypeVar("T")


def open_compatible(paths: Sequence[str]) -> list[Workdir]:
    workdirs = [Workdir.open(path) for path in paths]
    if len(workdirs) < 2:
        return workdirs
    seen: dict[str, tuple[Any, Workdir]] = {}
    by_seed: dict[int, tuple[str, Workdir]] = {}
    for workdir, (condition, _) in zip(workdirs, conditions(workdirs), strict=True):
        for field, value in _shared_values(workdir, condition).items():
            earlier, other = seen.setdefault(field, (value, workdir))
            if earlier != value:
                raise UsageError(
                    f"{other.path} and {workdir.path} differ in {field}; report on them separately"
                )
        first_condition, first = by_seed.setdefault(
            workdir.manifest.fixed["seed"], (condition, workdir)
        )
        if condition != first_condition:
            check_same_problems(first, workdir)
    if len({condition for condition, _ in conditions(workdirs)}) > len(workdirs) - len(by_seed) + 1:
        raise UsageError(
            "the workdirs differ in their seed and also in how they were asked; keep one of the "
            "two the same, or report on them separately"
        )
    return workdirs


def _shared_values(workdir: Workdir, condition: str) -> dict[str, Any]:
    """What every workdir of a report must agree on, where it has them."""
    manifest = workdir.manifest
    task = workdir.manifest.config["task"]
    values = {field: manifest.fixed.get(field) for field in ("task.design", "task.score")}
    for name in manifest.settings:
        if not (size := workdir.finished_size(name)):
            continue
        setting = workdir.setting(name).first(size.problems, size.orderings)
        if setting.items is not Items.EXAMPLES:  # more examples have more orderings
            values[f"task.orderings of {name}"] = size.orderings
        name += condition
        values |= {f"{field} of {name}": value for field, value in size.fields().items()}
        values[f"the prompts of {name} with seed {manifest.fixed['seed']}"] = identity(setting)
        is_drawn = task.get("problems") or manifest.fixed.get("prompt.shots")
        if task["file"] and not is_drawn:
            values[f"the problems of {name}"] = set(setting.problems)
    begun = {model: entry for model, entry in manifest.models.items() if entry.fingerprint}
    return values | {f"the weights of {m}": entry.fingerprint for m, entry in begun.items()}


def is_named(model: str, name: str) -> bool:
    """Whether `name` is the model's name, the end of its path, a pattern for it, or its run."""
    name = os.path.normpath(os.path.expanduser(name))
    return any(
        candidate == name or candidate.endswith(f"/{name}") or fnmatch.fnmatchcase(candidate, name)
        for candidate in (os.path.normpath(model), catalog.run_and_step(model)[0])
        # A twin or a set model has its own name.
        if catalog.split_prefix(name)[0] == catalog.split_prefix(candidate)[0]
    )


def collect(
    workdirs: Sequence[Workdir], options: ReportOptions, only: Sequence[str] = ()
) -> Collection:
    models = [*{model: None for workdir in workdirs for model in workdir.manifest.models}]
    failures = {m: why for workdir in workdirs for m, why in workdir.manifest.failures.items()}
    public = catalog.public_names([*dict.fromkeys([*models, *failures])])
    kept = [m for m in public if not only or any(is_named(m, name) for name in only)]
    excluded = [m for m in public if m not in kept or any(is_named(m, n) for n in options.exclude)]
    entries: dict[tuple[str, str], Entry] = {}
    unfinished: dict[tuple[str, str], None] = {}
    wrong: list[str] = []
    several = len({workdir.manifest.fixed["seed"] for workdir in workdirs}) > 1
    asked = conditions(workdirs)
    for workdir, (condition, _) in zip(workdirs, asked, strict=True):
        settings = {name: workdir.setting(name) for name in workdir.manifest.settings}
        wrong += [
            f"Version 0.1.0 made {name}: {why}. Run it again in another workdir before you publish."
            for name, setting in settings.items()
            for why in advisories.earlier_draws(workdir.manifest, setting)
        ]
        for stored in settings.values():
            wrong += misreadings(workdir.manifest, stored)
        for name, model, folder in workdir.results():
            if model in excluded:
                continue
            setting = f"{name}_seed{workdir.manifest.fixed['seed']}" if several else name
            setting += condition
            if (final := folder.final()) is None:
                unfinished[setting, model] = None
                continue
            summary = by_story(settings[name], final.summary)
            measured = measured_part(settings[name], summary)
            if fault := advisories.fault(summary, measured, summary.size.forced_choice):
                wrong.append(f"{model} is left out of {setting}, because {fault}.")
                continue
            if doubt := advisories.doubt(summary, measured, summary.size.forced_choice):
                wrong.append(f"{model} in {setting}: {doubt}")
            if summary.snr is not None and summary.snr_formula != snr_formula(
                part_with_states(measured, summary)
            ):
                summary = summary.changed(snr=None, snr_shuffled=None, snr_by_pooling={})
                wrong.append(
                    f"The SNR of {model} in {setting} is left out, because an earlier release "
                    "labelled its states by rotation. --mode=report computes it again where the "
                    "pooled states were kept."
                )
            named = catalog.run_and_step(summary.source)[0]
            size = _given(options.sizes, model)
            family = _given(options.families, model)
            nominal = summary.parameters and catalog.nominal_size(named, summary.parameters)
            entry = Entry(
                model=public[model],
                number=models.index(model) + 1,
                size=nominal if size is None else size * 1e9,
                family=family or catalog.ancestry(named),
                setting=replace(measured, name=setting),
                final=replace(final, summary=summary),
                is_retired=name in workdir.manifest.retired,
                folder=folder,
                label="",
                fingerprint=workdir.manifest.models[model].fingerprint,
                condition=condition,
            )
            if entry.extent > entries.setdefault((setting, model), entry).extent:
                entries[setting, model] = entry

    order = {name: index for index, name in enumerate(dict.fromkeys(s for s, _ in entries))}
    ordered = sorted(entries.values(), key=lambda entry: (order[entry.setting.name], entry.number))
    labels = catalog.labels([catalog.split_prefix(entry.source)[1] for entry in ordered])
    has_local = not all(entry.is_served for entry in ordered)
    ordered = [
        replace(entry, label=label, is_beside_local=has_local)
        for entry, label in zip(ordered, labels, strict=True)
    ]
    check_grouping(options.by, [entry.setting for entry in ordered])
    measure = _measure(options, ordered)
    skipped = {k: v for workdir in workdirs for k, v in workdir.manifest.skipped.items()}
    collection = Collection(ordered, measure, workdirs[0].manifest, [], [], options.by, skipped)

    notes = [f"{m} was skipped: {why}" for m, why in failures.items() if m not in excluded]
    notes += wrong
    notes += {condition.note(): None for condition in asked if condition.suffix}
    if excluded:
        notes.append(f"Left out on request: {', '.join(excluded)}.")
    for field, names in {
        "exclude": options.exclude,
        "sizes": dict(options.sizes),
        "families": dict(options.families),
    }.items():
        notes += [
            f"report.{field} names {name}, which has no results."
            for name in names
            if not any(is_named(model, name) for model in public)
        ]
    notes += [
        f"{model} is not finished in {setting}."
        for setting, model in unfinished
        if (setting, model) not in entries and model not in failures
    ]
    compared = {(entry.setting.name, entry.model) for entry in collection.comparable()}
    notes += [
        f"{model} has not grown with {setting}, and is left out of its correlations; run the "
        "study with it among the models."
        for setting, model in entries
        if (setting, public[model]) not in compared
    ]
    notes += dict.fromkeys(remarks(collection))
    return replace(collection, notes=notes, public_notes=[for_publishing(n, public) for n in notes])


def _given(pairs: Sequence[tuple[str, T]], model: str) -> T | None:
    """The model's own name beats a pattern or a part of it, and a later pair an earlier one."""
    found = dict(pairs)
    return found.get(model, next((found[n] for n in reversed(found) if is_named(model, n)), None))


def _measure(options: ReportOptions, entries: list[Entry]) -> str:
    present = [
        name for name in ACCURACIES if any(getattr(e.summary, name) is not None for e in entries)
    ]
    if options.accuracy == "auto":
        if any(entry.setting.score == "loglik" for entry in entries):
            return "forced_choice_accuracy"
        return present[0] if present else "accuracy"
    return options.accuracy
