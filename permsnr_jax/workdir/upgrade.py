"""From a JSON file as any release wrote it to today's record.

What an earlier release got wrong is dealt with elsewhere: `recheck` finds such results, `refresh`
and `effects` compute them again, `admission` keeps them from growing, and the report's `gather`
and `notes` say so.

Each function raises one of `files.MALFORMED` for a file that is damaged or has been edited.
"""

import math
from collections.abc import Iterator
from statistics import fmean

from permsnr_jax.analysis.controls import RULES
from permsnr_jax.analysis.intervals import unseen_snr
from permsnr_jax.analysis.subspaces import INTERVAL_RULES
from permsnr_jax.models.catalog import run_and_step
from permsnr_jax.tasks.fixed import refer_to_others
from permsnr_jax.tasks.items import LETTERS
from permsnr_jax.tasks.positions import key_places
from permsnr_jax.tasks.problem import Setting
from permsnr_jax.workdir.chunks import checksum
from permsnr_jax.workdir.records import (
    FORMAT_VERSION,
    SCORES,
    Controls,
    Directions,
    Effects,
    Json,
    Manifest,
    Run,
    Summary,
)
from permsnr_jax.workdir.statistics import controls_digests

_ONCE_FIXED = ("sampling.max_new_tokens", "controls.poolings", "controls.forced_choice")
_EXPLAINED = ("explained_", "remaining_")  # by the features of the orderings
_CONTROLS = (  # how their names start
    *("snr_", "null_", "corrected", "shuffled_", "standardised"),
    *("problem_", "ordering_", "interaction_", "pooled_", *_EXPLAINED),
)


def manifest(stored: Json) -> Manifest:
    fixed = stored["fixed"]
    config = stored["config"]
    settings = stored["settings"]
    if not config["bench"].pop("peers", True):
        config["bench"]["peer_ways"] = []
    if stored["format_version"] == 1:
        size = {name: fixed.pop(name) for name in _ONCE_FIXED}
        stored["sizes"] = {name: identity | size for name, identity in settings.items()}
        task = config["task"]
        if task["file"] and task["problems"] == 100:  # even where more of the file was used
            task["problems"] = max(
                100, sum(identity["task.problems"] for identity in settings.values())
            )
    models = {name: {"backend": "jax"} | entry for name, entry in stored["models"].items()}
    return Manifest.model_validate(stored | {"format_version": FORMAT_VERSION, "models": models})


def is_of_first_version(manifest: Manifest) -> bool:
    return manifest.versions.get("permsnr_jax") == "0.1.0"


def may_lack_ledger(manifest: Manifest) -> bool:
    """Whether its report may be from before reports listed their files."""
    return is_of_first_version(manifest)


def earlier_draws(manifest: Manifest, setting: Setting) -> Iterator[str]:
    """What version 0.1.0 chose in a way that can bias a finding. Later runs refuse those."""
    if not is_of_first_version(manifest):
        return
    task = manifest.config["task"]
    first = setting.problems[0]
    if first.items.are_generated:
        if setting.design.varies_tau and len(first.lines) > len(first.needed):
            yield "its orderings move the answer's last rule along with tau"
        return
    used = sum(known.problems for known in manifest.settings.values())
    if task["file"] and used >= (task.get("problems") or math.inf):
        yield "its problems are the first of their file, not a sample"
    if manifest.fixed.get("prompt.shots") and not task.get("shots_file"):
        yield "its worked examples are the first of their file, whatever their labels"
    if setting.banks:
        yield "its SNR pairs each problem with its neighbour in the file"
    moved = (p.lines for p in setting.problems if p.items.are_lettered and not p.items.are_fixed)
    if count := sum(refer_to_others(lines, LETTERS[: len(lines)], None) for lines in moved):
        yield f"{count} of its problems had options that refer to the others moved"


def run(stored: Json) -> Run:
    return Run.model_validate(_unrecorded(stored) | stored)


def summary(stored: Json) -> Summary:
    if "checksum" in stored:
        holds = stored["checksum"] == measured_checksum(stored)
    else:  # format version 1 can only be held to its own figures
        holds = math.isclose(stored["snr"], fmean(stored["snr_by_layer"]))
    if not holds:
        raise ValueError("it has been edited")
    return Summary.model_validate(_unrecorded(stored) | {"snr_shuffled": None} | stored)


def measured_checksum(stored: Json) -> int:
    """Of a summary as it is stored, without what may change once it is final."""
    later = (*SCORES, "scoring_rules", "pooled_kept", "checksum", "scores_checksum")
    size = {
        "task.problems": stored["problem_range"][1],
        "task.orderings": stored["orderings"],
        "sampling.max_new_tokens": stored["sampling"]["max_new_tokens"],
        "controls.poolings": stored["poolings"][1:],
        "controls.forced_choice": stored["forced_choice_accuracy"] is not None,
    }
    return checksum([{key: value for key, value in stored.items() if key not in later}, size])


def controls(stored: Json, setting: Setting) -> Controls:
    """Without the values that today's rules, or today's problems, do not bear out."""
    stored = {"rules": 1, "stories": len(setting.problems)} | stored
    void: tuple[str, ...] = ()
    if stored["stories"] != setting.story_count:
        void = ("snr_", "null_", "corrected", "shuffled_")  # they treated problems as independent
    elif stored["rules"] == 3:
        stored = stored | {"rules": RULES, "values": _with_room(stored["values"], setting)}
    elif stored["rules"] != RULES:
        void = ("snr_", "corrected_", "shuffled_corrected_")  # those intervals were too narrow
    digests = stored.get("digests")
    wanted = controls_digests(setting)
    if not digests and key_places(setting) is not None:
        raise ValueError("they are of states that were labelled by their rotation")
    if digests and digests["prompts"] != wanted["prompts"]:
        raise ValueError("they are of other prompts")
    if digests:
        is_stale = digests["needed"] != wanted["needed"]
    else:  # a file's needed items may have been corrected since
        used = any("needed" in name for name in stored["values"]) or setting.problems[0].needed
        is_stale = used and not setting.items.are_generated
    if is_stale and (digests or any(name.startswith(_EXPLAINED) for name in stored["values"])):
        void += _EXPLAINED
    values = {
        name: value
        for name, value in stored["values"].items()
        if name.startswith(_CONTROLS) and not name.startswith(void)
    }
    return Controls.model_validate(stored | {"values": values, "outdated": bool(void)})


def _with_room(values: Json, setting: Setting) -> Json:
    room = unseen_snr(setting.story_count // 2 if setting.banks else setting.story_count)
    return values | {
        name: {"by_layer": [x + room for x in end["by_layer"]], "average": end["average"] + room}
        for name, end in values.items()
        if name.endswith(("snr_high", "corrected_high"))
    }


def subspaces(stored: Json) -> dict[str, list[Directions]]:
    return {
        kind: [
            Directions.model_validate({"layer": directions.get("level")} | directions)
            for directions in layers
        ]
        for kind, layers in stored.items()
    }


def effects(stored: Json) -> Effects:
    conditions = stored["conditions"]
    if stored.get("interval_rules") != INTERVAL_RULES:
        groups = [c.get(name, {}) for c in conditions for name in ("change", "ordering_minus")]
        for estimates in (stored["baseline"], *groups):
            estimates |= {name: estimate[:1] for name, estimate in estimates.items()}
    return Effects.model_validate({"layers": stored.get("levels")} | stored)


def _unrecorded(stored: Json) -> Json:
    known = {"backend": "jax", "step": run_and_step(stored["source"])[1], "input_rules": 0}
    return known | {"tokenizer": stored["model"], "weights": None, "device": None}
