"""--mode=intervene: find the ordering subspace on half the problems, and edit it on the others."""

import dataclasses
from typing import Any

import numpy as np

from permsnr_jax.analysis.behaviour import mean_interval
from permsnr_jax.analysis.snr import snr_terms
from permsnr_jax.analysis.subspaces import (
    SUBSPACES,
    find_subspaces,
    jackknife_interval,
    jackknife_snr,
)
from permsnr_jax.config.fields import Config
from permsnr_jax.engine.runner import Runner
from permsnr_jax.errors import ModelError, UsageError
from permsnr_jax.io import files
from permsnr_jax.models.architecture import Architecture
from permsnr_jax.models.checkpoint import Checkpoint
from permsnr_jax.models.decoder import Edit
from permsnr_jax.study.hosts import Hosts
from permsnr_jax.study.job import Job
from permsnr_jax.study.measure import measure
from permsnr_jax.study.run import Measurement
from permsnr_jax.tasks.problem import Setting
from permsnr_jax.workdir.folder import ResultFolder, forced_choices

_FEWEST_PROBLEMS = 6  # three held out are the fewest that give an interval


class Intervention(Measurement):
    """The plain result first, then one result on the held-out half for each subspace and scale."""

    def __init__(self, config: Config, settings: list[Setting]) -> None:
        self._options = options = config.intervene
        if not config.keep_pooled:
            raise UsageError("--mode=intervene reads pooled states; set keep_pooled=True")
        if not options.scales:
            raise UsageError("intervene.scales is empty; give scales such as 0,2")
        for setting in settings:
            if len(setting.problems) < _FEWEST_PROBLEMS:
                raise UsageError(
                    f"{setting.name} has {len(setting.problems)} problems, too few to halve; "
                    f"--mode=intervene needs {_FEWEST_PROBLEMS} or more"
                )
            if options.rank >= len(setting.orderings):
                raise UsageError(
                    f"intervene.rank is {options.rank}, but {len(setting.orderings)} orderings "
                    f"span only {len(setting.orderings) - 1} directions; lower it, or add orderings"
                )
        self._levels = sorted(set(options.layers))
        self._name = f"layers-{'-'.join(map(str, self._levels)) or 'peak'}_rank-{options.rank}"
        self._conditions = [
            (kind, scale) for kind in SUBSPACES for scale in sorted(set(options.scales))
        ]

    def is_done(self, folder: ResultFolder) -> bool:
        recorded = (self._root(folder).read("effects.json") or {}).get("conditions", [])
        measured = {(condition["subspace"], condition["scale"]) for condition in recorded}
        return folder.is_final() and measured >= set(self._conditions)

    def check(self, job: Job, checkpoint: Checkpoint) -> None:
        arch = checkpoint.architecture
        if max(self._levels, default=1) >= arch.layers or self._options.rank >= arch.width:
            raise ModelError(
                f"it has {arch.layers} layers of width {arch.width}; use intervene.layers from 1 "
                f"to {arch.layers - 1}, and an intervene.rank below the width"
            )

    def run(
        self, job: Job, runner: Runner, folder: ResultFolder, config: Config, hosts: Hosts
    ) -> None:
        if not hosts.leader(folder.is_final):
            measure(job, runner, folder, config, hosts)
        root, half = self._root(folder), len(job.problems) // 2
        hosts.leader(lambda: self._estimate(folder, half, config.seed))
        subspaces = files.read_json(root.path / "subspaces.json")
        config = dataclasses.replace(
            config, controls=dataclasses.replace(config.controls, snr=False)
        )
        for kind, scale in self._conditions:
            target = ResultFolder(root.path / f"{kind}_x{scale!r}")
            if not hosts.leader(target.is_final):
                held_out = job.with_details(
                    problem_range=[half, len(job.problems)],
                    condition=f"{kind} x{scale:g}",
                    subspace=kind,
                    scale=scale,
                )
                edit = make_edit(runner.arch, subspaces[kind], scale)
                measure(held_out, runner.with_edit(edit), target, config, hosts)
        hosts.leader(lambda: _write_effects(root, folder, job.setting, half, subspaces))

    def _root(self, folder: ResultFolder) -> ResultFolder:
        return ResultFolder(folder.path / "interventions" / self._name)

    def _estimate(self, folder: ResultFolder, half: int, seed: int) -> None:
        """Stored once, so that a resumed run edits the very same directions."""
        root = self._root(folder)
        if root.read("subspaces.json"):
            return
        states = _states(folder)[:half]
        # The last level follows the final norm, so it is not in the residual stream.
        levels = self._levels or [1 + int(snr_terms(states).ratio[1:-1].argmax())]
        found: dict[str, list[dict[str, Any]]] = {kind: [] for kind in SUBSPACES}
        for level in levels:
            rng = np.random.default_rng([seed, level])
            for kind, subspace in find_subspaces(
                states[:, :, level], self._options.rank, rng
            ).items():
                found[kind].append(
                    {
                        "level": level,
                        "variance_share": subspace.variance_share,
                        "centre": subspace.centre.tolist(),
                        "basis": subspace.basis.tolist(),
                    }
                )
        files.remove(root.path)
        files.write_json(root.path / "subspaces.json", found)


def make_edit(arch: Architecture, subspaces: list[dict[str, Any]], scale: float) -> Edit:
    rank = max(1, *(len(subspace["basis"]) for subspace in subspaces))
    basis = np.zeros((arch.layers, rank, arch.width), np.float32)
    centre = np.zeros((arch.layers, rank), np.float32)
    for subspace in subspaces:
        layer, rows = subspace["level"] - 1, len(subspace["basis"])  # level 0 is the embedding
        basis[layer, :rows] = np.reshape(subspace["basis"], (rows, arch.width))
        centre[layer, :rows] = subspace["centre"]
    return Edit(basis, centre, np.float32(scale - 1) * basis.swapaxes(1, 2))


def _states(folder: ResultFolder) -> np.ndarray:
    summary = folder.summary()
    if summary is None or not folder.has_states(summary):
        raise ModelError(f"the pooled states of {folder.path} were dropped; use another --workdir")
    return folder.states(summary)


def _write_effects(
    root: ResultFolder, plain: ResultFolder, setting: Setting, half: int, subspaces: dict[str, Any]
) -> None:
    """Each condition against the plain run on the same prompts, with the same random draws."""
    held_out = len(setting.problems) - half
    levels = [subspace["level"] for subspace in subspaces["ordering"]]

    def measures(folder: ResultFolder) -> dict[str, np.ndarray]:
        snr = jackknife_snr(_states(folder)[-held_out:])
        found = {"snr": snr.mean(1), "snr_from_edit": snr[:, levels[0] :].mean(1)}
        for name, rows in {
            "accuracy": folder.responses(),
            "forced_choice_accuracy": forced_choices(setting, folder.measurements()),
        }.items():
            if rows:
                hits = np.reshape([row["correct"] for row in rows], (-1, len(setting.orderings)))
                found[name] = hits[-held_out:].mean(1)
        return found

    def estimate(name: str, values: np.ndarray) -> list[float | None]:
        return list(jackknife_interval(values) if name.startswith("snr") else mean_interval(values))

    baseline, conditions = measures(plain), []
    for path in sorted(root.path.iterdir()):
        if path.is_dir() and (summary := ResultFolder(path).summary()):
            kind, edited = summary["subspace"], measures(ResultFolder(path))
            conditions.append(
                {
                    "subspace": kind,
                    "scale": summary["scale"],
                    "rank": max(len(subspace["basis"]) for subspace in subspaces[kind]),
                    "variance_share": float(
                        np.mean([s["variance_share"] for s in subspaces[kind]])
                    ),
                    "change": {
                        name: estimate(name, edited[name] - baseline[name]) for name in edited
                    },
                }
            )
    conditions.sort(
        key=lambda condition: (SUBSPACES.index(condition["subspace"]), condition["scale"])
    )
    effects = {
        "levels": levels,
        "held_out_problems": held_out,
        "baseline": {name: estimate(name, values) for name, values in baseline.items()},
        "conditions": conditions,
    }
    files.write_json(root.path / "effects.json", effects)
