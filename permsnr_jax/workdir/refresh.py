"""Brings finished results up to today's rules, so that no two follow different ones."""

import functools
import logging

from permsnr_jax.analysis.controls import snr_controls
from permsnr_jax.analysis.on_cpu import on_cpu
from permsnr_jax.analysis.snr import shuffled_snr
from permsnr_jax.errors import DamagedError
from permsnr_jax.io import files
from permsnr_jax.tasks.problem import Setting
from permsnr_jax.workdir.effects import Edits
from permsnr_jax.workdir.folder import Json, ResultFolder, by_story, is_current, measured_part
from permsnr_jax.workdir.manifest import Workdir
from permsnr_jax.workdir.recheck import Recheck

log = logging.getLogger(__name__)


def refresh(
    workdir: Workdir, recheck: Recheck, with_controls: bool, outdated_only: bool = False
) -> None:
    """Marks saved responses again, and computes from saved states what a result lacks."""
    settings, changed = functools.cache(workdir.setting), []
    for name, model, folder in workdir.results():
        if (stated := folder.stated()) is None:
            started = folder.read("run.json")
            if not (started and any(folder.chunks.records())):
                continue
            if verdict := recheck.verdict(model, folder, settings(name), started):
                files.write_json(folder.path / "run.json", started | verdict)
            continue
        setting = measured_part(settings(name), stated)
        added = _from_states(folder, setting, stated, with_controls)
        added |= recheck.verdict(model, folder, setting, stated)
        if added or not (outdated_only and is_current(setting, stated)):
            if not (summary := folder.summary(scored=False)):
                continue
            changed.append(folder.rescore(setting, summary | added))
        interventions = Edits.of(folder, setting)
        for edits in interventions if interventions and folder.summary() else ():
            changed += edits.refresh(outdated_only)
    if changed:
        log.info("rescored %d result(s): %d mark(s) changed", len(changed), sum(changed))


def _from_states(
    folder: ResultFolder, setting: Setting, summary: Json, with_controls: bool
) -> Json:
    """Writes the controls, and returns what the summary lacks."""
    if setting.why_no_snr():
        files.remove(folder.path / "controls.json")
        return {}
    stored = folder.controls(by_story(setting, summary))
    lacks_controls = with_controls and stored.get("outdated", True)
    if "snr_shuffled" in summary and not lacks_controls:
        return {}
    if not folder.has_states(summary) or not folder.summary(scored=False):
        return {}
    log.info("reading the pooled states of %s, for statistics that it lacks", folder.path)
    try:
        states = folder.states(summary)
    except DamagedError as error:  # the rest of the result still holds
        log.warning("%s", error)
        return {}
    # On a GPU, JAX's first program would take the memory that torch may need.
    with on_cpu():
        if lacks_controls:
            found = snr_controls(states, summary["seed"], setting.stories)
            files.write_json(folder.path / "controls.json", found)
        return {} if "snr_shuffled" in summary else {"snr_shuffled": shuffled_snr(states)}
