"""Brings finished results up to today's rules, so that no two follow different ones."""

import functools
import logging

from permsnr_jax.analysis.on_cpu import on_cpu
from permsnr_jax.analysis.subspaces import INTERVAL_RULES
from permsnr_jax.errors import DamagedError
from permsnr_jax.tasks.positions import key_places
from permsnr_jax.tasks.problem import Setting
from permsnr_jax.workdir.effects import EFFECTS, Edits
from permsnr_jax.workdir.folder import CONTROLS, RUN
from permsnr_jax.workdir.marking import Final, measured_part
from permsnr_jax.workdir.recheck import Recheck
from permsnr_jax.workdir.records import Json, Summary
from permsnr_jax.workdir.size import MEAN
from permsnr_jax.workdir.statistics import (
    has_shuffles,
    lacking_controls,
    shuffled_snr,
    snr_fields,
    snr_formula,
    with_controls,
)
from permsnr_jax.workdir.store import Store
from permsnr_jax.workdir.writer import Writer

log = logging.getLogger(__name__)


def refresh(
    store: Store, recheck: Recheck, wants_controls: bool, outdated_only: bool = False
) -> None:
    """Marks saved responses again, and computes from saved states what a result lacks."""
    settings = functools.cache(store.setting)
    changed = list[int]()
    for name, model, folder in store.results():
        writer = store.writer(folder)
        if (final := folder.final(marked=False)) is None:
            if (started := folder.run()) and any(folder.chunks.records()):
                checked = recheck.checked(model, folder, settings(name), started)
                if checked != started:
                    writer.write(RUN, checked.model_dump())
            continue
        setting = measured_part(settings(name), final.summary)
        summary = _from_states(writer, setting, final.summary, wants_controls)
        summary = recheck.checked(model, folder, setting, summary)
        if summary != final.summary or not (outdated_only and final.is_current(setting)):
            final = _mark(
                writer, Final(summary, final.responses, final.measurements), setting, changed
            )
        for edits in Edits.of(folder, final, setting) if final.marks_hold() else ():
            _refresh_edits(store, edits, outdated_only, changed)
    if changed:
        log.info("rescored %d result(s): %d mark(s) changed", len(changed), sum(changed))


def _mark(writer: Writer, final: Final, setting: Setting, changed: list[int]) -> Final:
    """Appends to `changed` how many responses went from right to wrong, or back."""
    writer.write_marks(marked := final.marked(setting))
    pairs = zip(final.responses, marked.responses, strict=True)
    changed.append(sum(before.get("correct") != after["correct"] for before, after in pairs))
    return marked


def _refresh_edits(store: Store, edits: Edits, outdated_only: bool, changed: list[int]) -> None:
    can_recompute = edits.plain.has_states(edits.final.summary)
    for folder in edits.edited.values():
        final = folder.final(marked=False)
        if final and not (outdated_only and final.is_current(edits.setting)):
            _mark(store.writer(folder), final, edits.setting, changed)
        can_recompute &= final is not None and folder.has_states(final.summary)
    if not (effects := edits.stored()):
        return
    is_old = effects.interval_rules != INTERVAL_RULES
    if outdated_only and not is_old and effects.marks_digest == edits.final.summary.marks_digest:
        return
    fresh = edits.from_states() if is_old and can_recompute else edits.with_accuracies(effects)
    store.writer(edits.root).write(EFFECTS, fresh.model_dump())


def _from_states(
    writer: Writer, setting: Setting, summary: Summary, wants_controls: bool
) -> Summary:
    """Writes the controls, and returns the summary with what it lacked."""
    folder = writer.folder
    if setting.why_no_snr():
        writer.remove(CONTROLS)
        return summary
    controls = folder.controls(setting)
    missing = lacking_controls(controls, summary.poolings) if wants_controls else []
    stale = []
    labels = key_places(setting)
    if summary.snr_formula != snr_formula(setting):
        stale = summary.poolings
    elif summary.snr_shuffled is None and has_shuffles(setting):
        stale = [MEAN]
    if not (missing or stale) or not folder.has_states(summary):
        return summary
    log.info("reading the pooled states of %s, for statistics that it lacks", folder.path)
    fields = Json(snr_formula=snr_formula(setting))
    further = dict(summary.snr_by_pooling)
    for pooling in dict.fromkeys([*stale, *missing]):
        try:
            size = range(summary.problems), summary.orderings
            states = folder.chunks.by_layer(pooling, *size, labels)
        except DamagedError as error:  # the rest of the result still holds
            log.warning("%s", error)
            return summary
        # On a GPU, JAX's first program would take the memory that torch may need.
        with on_cpu():
            if pooling in stale and labels is None:  # keep the published SNR as it is
                fields["snr_shuffled"] = shuffled_snr(setting, states)
            elif pooling in stale:
                (fields if pooling == MEAN else further).update(
                    snr_fields(setting, pooling, states)
                )
            if pooling in missing and (
                controls := with_controls(controls, setting, summary.seed, pooling, states)
            ):
                writer.write(CONTROLS, controls.model_dump())
    return summary.changed(**fields, snr_by_pooling=further)
