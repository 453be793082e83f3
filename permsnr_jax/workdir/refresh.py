"""Derives finished results again where their stamps are stale, so that all follow today's rules."""

import functools
import logging

from permsnr_jax.errors import DamagedError
from permsnr_jax.tasks.problem import Setting
from permsnr_jax.workdir.derive import Derived, derive, lacking_from_states
from permsnr_jax.workdir.effects import EFFECTS, Edits
from permsnr_jax.workdir.folder import CONTROLS
from permsnr_jax.workdir.marking import Final, measured_part, part_with_states
from permsnr_jax.workdir.store import Store
from permsnr_jax.workdir.writer import Writer

log = logging.getLogger(__name__)


def refresh(store: Store, wants_controls: bool, stale_only: bool = False) -> None:
    """Without `stale_only`, all responses are marked again, which also undoes edits to marks."""
    settings = functools.cache(store.setting)
    changed = list[int]()  # for each result, the responses that went from right to wrong or back

    def renewed(writer: Writer, setting: Setting, wants_controls: bool) -> Final | None:
        if (final := writer.folder.final(marked=False)) is None:
            return None
        measured = part_with_states(setting, final.summary)
        if measured.why_no_snr():
            writer.remove(CONTROLS)
        if lacking_from_states(writer.folder, measured, final.summary, wants_controls):
            log.info("reading the states of %s, for statistics that it lacks", writer.folder.path)
        elif stale_only and final.is_current(setting):
            return final
        try:
            derived = derive(writer.folder, setting, final, wants_controls)
        except DamagedError as error:  # the rest of the result still holds
            log.warning("%s", error)
            derived = Derived(final.marked(setting), None)
        writer.write_derived(*derived)
        pairs = zip(final.responses, derived.final.responses, strict=True)
        changed.append(sum(before.get("correct") != after["correct"] for before, after in pairs))
        return derived.final

    for name, _, folder in store.results():
        if not folder.summary():  # its setting may be damaged, and about to be rewritten
            continue
        final = renewed(store.writer(folder), settings(name), wants_controls)
        if final is None or not final.marks_hold():
            continue
        for edits in Edits.of(folder, final, measured_part(settings(name), final.summary)):
            finals = [renewed(store.writer(f), edits.setting, False) for f in edits.edited.values()]
            _renew_effects(store, edits, finals, stale_only)
    if changed:
        log.info("rescored %d result(s): %d mark(s) changed", len(changed), sum(changed))


def _renew_effects(
    store: Store, edits: Edits, finals: list[Final | None], stale_only: bool
) -> None:
    effects = edits.stored()
    wanted = edits.final.summary.stamp
    if effects is None or (stale_only and effects.stamp == wanted):
        return
    runs = zip([edits.plain, *edits.edited.values()], [edits.final, *finals], strict=True)
    has_states = all(final and folder.has_states(final.summary) for folder, final in runs)
    is_old = effects.stamp.rules != wanted.rules
    renewed = edits.from_states() if is_old and has_states else edits.with_accuracies(effects)
    store.writer(edits.root).write(EFFECTS, renewed.model_dump())
