"""--mode=intervene: find the ordering subspace on half the problems, and edit it on the others."""

import functools
from collections.abc import Callable
from dataclasses import replace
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
from permsnr_jax.backend import Loaded, Steering
from permsnr_jax.config.fields import Config
from permsnr_jax.errors import ModelError, UsageError
from permsnr_jax.io import files
from permsnr_jax.models.architecture import Architecture
from permsnr_jax.models.checkpoint import Checkpoint
from permsnr_jax.study.job import Job
from permsnr_jax.study.measure import Measurer
from permsnr_jax.study.summarise import summarise
from permsnr_jax.study.target import Target
from permsnr_jax.tasks.problem import Setting
from permsnr_jax.workdir.folder import Json, ResultFolder, forced_choices
from permsnr_jax.workdir.size import Size

_FEWEST_PROBLEMS = 6  # three held out are the fewest that give an interval


class Intervention:
    """The plain result first, then one result on the held-out half for each subspace and scale."""

    def __init__(self, config: Config, settings: list[Setting]) -> None:
        self._config, options = config, config.intervene
        if not config.keep_pooled:
            raise UsageError("--mode=intervene reads pooled states; set keep_pooled=True")
        if config.backend == "transformers":
            raise UsageError("--mode=intervene is for the JAX back end; drop backend")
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

    def is_done(self, target: Target) -> bool:
        root = self._root(target)
        recorded = (root.read("effects.json") or {}).get("conditions", [])
        measured = {(condition["subspace"], condition["scale"]) for condition in recorded}
        final = [each.is_final() for each in (target, *self._held_out(target).values())]
        return all(final) and measured >= set(self._conditions)

    def check(self, checkpoint: Checkpoint) -> None:
        """Refuses a model before any work."""
        if checkpoint.backend != "jax":
            raise ModelError(
                "it runs through transformers, and interventions need the JAX back end"
            )
        arch = checkpoint.architecture
        if max(self._levels, default=1) >= arch.layers or self._config.intervene.rank >= arch.width:
            raise ModelError(
                f"it has {arch.layers} layers of width {arch.width}; use intervene.layers from 1 "
                f"to {arch.layers - 1}, and an intervene.rank below the width"
            )

    def run(self, job: Job, load: Callable[[], Loaded], measurer: Measurer) -> None:
        hosts, config, plain = measurer.hosts, self._config, job.target

        def complete(job: Job, load: Callable[[], Loaded], config: Config) -> None:
            if not hosts.leader(job.target.is_final):
                hosts.leader(lambda: files.remove(root.path / "effects.json"))
                measured = measurer.measure(job, load)
                hosts.leader(lambda: summarise(measured, config))

        root, half = self._root(plain), plain.size.problems // 2
        complete(job, load, config)
        hosts.leader(lambda: self._estimate(root, plain.folder, half))
        subspaces = files.read_json(root.path / "subspaces.json")
        config = replace(config, controls=replace(config.controls, snr=False))
        for (kind, scale), target in self._held_out(plain).items():
            steering = make_steering(job.checkpoint.architecture, subspaces[kind], scale)
            condition: Json = {"condition": f"{kind} x{scale:g}", "subspace": kind, "scale": scale}
            steered = functools.cache(functools.partial(_steered, load, steering))
            complete(replace(job, target=target, condition=condition), steered, config)
        hosts.leader(lambda: _write_effects(root, plain, half, subspaces))

    def _root(self, target: Target) -> ResultFolder:
        """Other problems or orderings have other halves and directions, and their own folder."""
        size, parent = target.size, target.folder.path / "interventions"
        own, first = parent / f"{self._name}_{size.problems}x{size.orderings}", parent / self._name
        if files.exists(own / "subspaces.json"):
            return ResultFolder(own)
        runs = (ResultFolder(first / name).read("run.json") for name in files.listing(first))
        extents = {(run["problem_range"][1], run["orderings"]) for run in runs if run}
        return ResultFolder(first if extents <= {(size.problems, size.orderings)} else own)

    def _held_out(self, plain: Target) -> dict[tuple[str, float], Target]:
        root, half = self._root(plain).path, plain.size.problems // 2
        return {
            (kind, scale): replace(
                plain, folder=ResultFolder(root / f"{kind}_x{scale!r}"), first=half
            )
            for kind, scale in self._conditions
        }

    def _estimate(self, root: ResultFolder, folder: ResultFolder, half: int) -> None:
        """Stored once, so that a resumed run edits the very same directions."""
        started = any(
            ResultFolder(root.path / n).read("run.json") for n in files.listing(root.path)
        )
        if started and root.read("subspaces.json"):
            return
        states = _states(folder)[:half]
        # The last level follows the final norm, so it is not in the residual stream.
        levels = self._levels or [1 + int(snr_terms(states).ratio[1:-1].argmax())]
        found: dict[str, list[dict[str, Any]]] = {kind: [] for kind in SUBSPACES}
        for level in levels:
            rng = np.random.default_rng([self._config.seed, level])
            for kind, subspace in find_subspaces(
                states[:, :, level], self._config.intervene.rank, rng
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


def _steered(load: Callable[[], Loaded], steering: Steering) -> Loaded:
    return load().steered(steering)


def make_steering(arch: Architecture, subspaces: list[dict[str, Any]], scale: float) -> Steering:
    rank = max(1, *(len(subspace["basis"]) for subspace in subspaces))
    basis = np.zeros((arch.layers, rank, arch.width), np.float32)
    centre = np.zeros((arch.layers, rank), np.float32)
    for subspace in subspaces:
        layer, rows = subspace["level"] - 1, len(subspace["basis"])  # level 0 is the embedding
        basis[layer, :rows] = np.reshape(subspace["basis"], (rows, arch.width))
        centre[layer, :rows] = subspace["centre"]
    return Steering(basis, centre, np.float32(scale - 1) * basis.swapaxes(1, 2))


def _states(folder: ResultFolder) -> np.ndarray:
    summary = folder.summary()
    if summary is None or not folder.has_states(summary):
        raise ModelError(f"the pooled states of {folder.path} were dropped; use another --workdir")
    return folder.states(summary)


def _write_effects(root: ResultFolder, plain: Target, half: int, subspaces: dict[str, Any]) -> None:
    """Each condition against the plain run on the same prompts, with the same random draws."""
    setting = plain.setting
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

    baseline, conditions = measures(plain.folder), []
    for path in (root.path / name for name in files.listing(root.path)):
        if (summary := ResultFolder(path).summary()) and Size.of(summary) == plain.size:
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
