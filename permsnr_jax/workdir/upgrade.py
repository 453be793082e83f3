"""From a JSON file as any release wrote it to today's record.

What an earlier release got wrong is left to `advisories`.

Each function raises one of `files.MALFORMED` for a file that is damaged or has been edited.
"""

import math
from statistics import fmean

from permsnr_jax.models.catalog import run_and_step
from permsnr_jax.workdir.chunks import checksum
from permsnr_jax.workdir.records import (
    FORMAT_VERSION,
    SCORES,
    SERVED,
    Controls,
    Directions,
    Effects,
    Json,
    Manifest,
    Run,
    Summary,
)

_ONCE_FIXED = ("sampling.max_new_tokens", "controls.poolings", "controls.forced_choice")
_RETIRED_CONTROLS = ("length_regressed",)
_FIRST_STAMP = 5  # the rules that were numbered 4 for controls and for intervals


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
    if stored["format_version"] < 4:
        stored["unchecked"] = list(settings)
        for entry in models.values():
            entry["dropped"] = _never_sent(fixed) if entry["backend"] == SERVED else []
    return Manifest.model_validate(stored | {"format_version": FORMAT_VERSION, "models": models})


def _never_sent(fixed: Json) -> list[str]:
    """Before format version 4, a server chose these values itself while they had our defaults."""
    defaults = {"top_k": (0, 50), "top_p": (1,), "repetition_penalty": (1,)}
    names = [name for name, values in defaults.items() if fixed.get(f"sampling.{name}") in values]
    return names + ["repeat_penalty"] * ("repetition_penalty" in names)


def run(stored: Json) -> Run:
    return Run.model_validate(_unrecorded(stored) | stored)


def summary(stored: Json) -> Summary:
    if "checksum" in stored:
        holds = stored["checksum"] == measured_checksum(stored)
    else:  # format version 1 can only be held to its own figures
        holds = math.isclose(stored["snr"], fmean(stored["snr_by_layer"]))
    if not holds:
        raise ValueError("it has been edited")
    stamp = _stamp_of_marks(stored, stored.get("scoring_rules"))
    return Summary.model_validate(_unrecorded(stored) | {"stamp": stamp} | stored)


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


def controls(stored: Json, problems: int) -> Controls:
    rules = stored.get("rules", 1)
    stamp = {"rules": _FIRST_STAMP if rules == 4 else rules, "inputs": stored.get("digests", {})}
    values = {name: v for name, v in stored["values"].items() if name not in _RETIRED_CONTROLS}
    earlier = {"stamp": stamp, "stories": problems}
    return Controls.model_validate(earlier | stored | {"values": values})


def subspaces(stored: Json) -> dict[str, list[Directions]]:
    return {
        kind: [
            Directions.model_validate({"layer": directions.get("level")} | directions)
            for directions in layers
        ]
        for kind, layers in stored.items()
    }


def effects(stored: Json) -> Effects:
    has_intervals = "stamp" in stored or stored.get("interval_rules") == 4
    if not has_intervals:  # earlier ones were of another kind, so only the values are read
        names = "change", "ordering_minus"
        groups = [condition.get(name, {}) for condition in stored["conditions"] for name in names]
        for estimates in (stored["baseline"], *groups):
            estimates |= {name: estimate[:1] for name, estimate in estimates.items()}
    stamp = _stamp_of_marks(stored, _FIRST_STAMP if has_intervals else None)
    return Effects.model_validate({"layers": stored.get("levels"), "stamp": stamp} | stored)


def _stamp_of_marks(stored: Json, rules: int | None) -> Json:
    return {"rules": rules or 0, "inputs": {"marks": stored.get("marks_digest") or 0}}


def _unrecorded(stored: Json) -> Json:
    known = {"backend": "jax", "step": run_and_step(stored["source"])[1], "input_rules": 0}
    return known | {"tokenizer": stored["model"], "weights": None, "device": None}
