"""effects.json: each edit against the plain run, and the ordering subspace against its controls."""

from typing import Any

import numpy as np

from permsnr_jax.analysis.intervals import Estimate, difference_interval, share_interval
from permsnr_jax.analysis.subspaces import SUBSPACES, jackknife_snr, snr_interval, variance_share
from permsnr_jax.errors import ModelError
from permsnr_jax.io import files
from permsnr_jax.study.target import Target
from permsnr_jax.workdir.folder import ResultFolder, forced_choices
from permsnr_jax.workdir.size import Size

Measures = dict[str, np.ndarray]  # for an SNR its jackknife, and for an accuracy its hits


def kept_states(folder: ResultFolder) -> np.ndarray:
    summary = folder.summary()
    if summary is None or not folder.has_states(summary):
        raise ModelError(f"the pooled states of {folder.path} were dropped; use another --workdir")
    return folder.states(summary)


def write_effects(root: ResultFolder, plain: Target, half: int, subspaces: dict[str, Any]) -> None:
    """Everything is paired by prompt, with the same random draws."""
    setting, held_out = plain.setting, len(plain.setting.problems) - half
    layers = [subspace["level"] for subspace in subspaces["ordering"]]

    def measures(folder: ResultFolder, states: np.ndarray) -> Measures:
        snr = jackknife_snr(states)
        found = {"snr": snr.mean(1), "snr_from_edit": snr[:, layers[0] :].mean(1)}
        for name, rows in {
            "accuracy": folder.responses(),
            "forced_choice_accuracy": forced_choices(setting, folder.measurements()),
        }.items():
            if rows:
                hits = np.reshape([row["correct"] for row in rows], (-1, len(setting.orderings)))
                found[name] = hits[-held_out:]
        return found

    def difference(first: Measures, second: Measures) -> dict[str, Estimate]:
        return {
            name: difference_interval(own, second[name])
            if own.ndim > 1
            else snr_interval(own - second[name], held_out)
            for name, own in first.items()
        }

    edited: dict[tuple[str, float], Measures] = {}
    for folder in (ResultFolder(root.path / name) for name in files.listing(root.path)):
        if (summary := folder.summary()) and Size.of(summary) == plain.size:
            edited[summary["subspace"], summary["scale"]] = measures(folder, kept_states(folder))
    states = kept_states(plain.folder)[half:]
    baseline, conditions = measures(plain.folder, states), []
    for kind, scale in sorted(edited, key=lambda key: (SUBSPACES.index(key[0]), key[1])):
        own = subspaces[kind]
        shares = [variance_share(states[:, :, each["level"]], each["basis"]) for each in own]
        condition = {
            "subspace": kind,
            "scale": scale,
            "rank": max(len(each["basis"]) for each in own),
            "variance_share": float(np.mean([each["variance_share"] for each in own])),
            "held_out_share": float(np.mean(shares)),
            "change": difference(edited[kind, scale], baseline),
        }
        if kind != "ordering" and ("ordering", scale) in edited:
            condition["ordering_minus"] = difference(edited["ordering", scale], edited[kind, scale])
        conditions.append(condition)
    effects = {
        "levels": layers,
        "held_out_problems": held_out,
        "baseline": {
            name: share_interval(own) if own.ndim > 1 else snr_interval(own, held_out)
            for name, own in baseline.items()
        },
        "conditions": conditions,
    }
    files.write_json(root.path / "effects.json", effects)
