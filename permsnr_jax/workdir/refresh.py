"""Brings finished results up to today's rules, so that no two follow different ones."""

import functools
import logging

import jax

from permsnr_jax.analysis import controls
from permsnr_jax.analysis.snr import shuffled_snr
from permsnr_jax.errors import DamagedError
from permsnr_jax.io import files
from permsnr_jax.tasks.scoring import RULES
from permsnr_jax.workdir.folder import Json, ResultFolder
from permsnr_jax.workdir.manifest import Workdir

log = logging.getLogger(__name__)


def refresh(workdir: Workdir, with_controls: bool, outdated_only: bool = False) -> None:
    """Marks saved responses again, and computes from saved states what a result lacks."""
    setting, changed = functools.cache(workdir.setting), []
    for name, _, folder in workdir.results():
        if (stated := folder.stated()) is None:
            continue
        added = _from_states(folder, stated, with_controls)
        is_current = stated.get("scoring_rules") == RULES and "position_baseline" in stated
        if outdated_only and is_current and not added:
            continue
        if summary := folder.summary(scored=False):
            changed.append(folder.rescore(setting(name), summary | added))
    if changed:
        log.info("rescored %d result(s): %d mark(s) changed", len(changed), sum(changed))


def _from_states(folder: ResultFolder, summary: Json, with_controls: bool) -> Json:
    """Writes the controls, and returns what the summary lacks."""
    stored = folder.controls()
    lacks_controls = with_controls and stored.get("rules") != controls.RULES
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
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        if lacks_controls:
            found = controls.snr_controls(states, summary["seed"])
            found["values"] = stored["values"] | found["values"]  # what is no longer computed stays
            files.write_json(folder.path / "controls.json", found)
        return {} if "snr_shuffled" in summary else {"snr_shuffled": shuffled_snr(states)}
