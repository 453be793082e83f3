"""--mode=intervene: find the ordering subspace on half the stories, and edit it on the others."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from permsnr_jax.analysis.snr import snr_terms
from permsnr_jax.analysis.stories import halves
from permsnr_jax.analysis.subspaces import SUBSPACES, find_subspaces, variance_share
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
from permsnr_jax.workdir.effects import DIRECTIONS, EFFECTS, Edits, folder_suffix, kept_states
from permsnr_jax.workdir.folder import Json, ResultFolder

_FEWEST_STORIES = 6  # three held out are the fewest that give an interval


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
            if setting.story_count < _FEWEST_STORIES:
                raise UsageError(
                    f"{setting.name} has {setting.story_count} problems with premises of their "
                    f"own, too few to halve; --mode=intervene needs {_FEWEST_STORIES} or more"
                )
            if options.rank >= len(setting.orderings):
                raise UsageError(
                    f"intervene.rank is {options.rank}, but {len(setting.orderings)} orderings "
                    f"span only {len(setting.orderings) - 1} directions; lower it, or add orderings"
                )
        self._layers = sorted(set(options.layers))
        self._name = f"layers-{'-'.join(map(str, self._layers)) or 'peak'}_rank-{options.rank}"
        self._conditions = [
            (kind, scale) for kind in SUBSPACES for scale in sorted(set(options.scales))
        ]

    def is_done(self, target: Target) -> bool:
        root = self._root(target)
        recorded = (root.read(EFFECTS) or {}).get("conditions", [])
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
        if max(self._layers, default=1) >= arch.layers or self._config.intervene.rank >= arch.width:
            raise ModelError(
                f"it has {arch.layers} layers of width {arch.width}; use intervene.layers from 1 "
                f"to {arch.layers - 1}, and an intervene.rank below the width"
            )

    def run(self, job: Job, load: Callable[[], Loaded], measurer: Measurer) -> None:
        hosts, config, plain = measurer.hosts, self._config, job.target

        def complete(job: Job, load: Callable[[], Loaded], config: Config) -> None:
            if not hosts.leader(job.target.is_final):
                hosts.leader(lambda: files.remove(root.path / EFFECTS))
                measured = measurer.measure(job, load)
                hosts.leader(lambda: summarise(measured, config))

        root = self._root(plain)
        complete(job, load, config)
        hosts.leader(lambda: self._estimate(root, plain))
        subspaces = Edits(root, plain.folder, plain.setting).subspaces()
        config = replace(config, controls=replace(config.controls, snr=False))
        for (kind, scale), target in self._held_out(plain).items():
            steering = make_steering(job.checkpoint.architecture, subspaces[kind], scale)
            condition: Json = {"condition": f"{kind} x{scale:g}", "subspace": kind, "scale": scale}
            steered = functools.cache(functools.partial(_steered, load, steering))
            complete(replace(job, target=target, condition=condition), steered, config)
        hosts.leader(Edits(root, plain.folder, plain.setting).write)

    def _root(self, target: Target) -> ResultFolder:
        """Other problems or orderings have other halves and directions, and their own folder."""
        size, parent = target.size, target.folder.path / "interventions"
        first = parent / (self._name + folder_suffix(target.setting))
        own = parent / f"{first.name}_{size.problems}x{size.orderings}"
        if files.exists(own / DIRECTIONS):
            return ResultFolder(own)
        runs = (ResultFolder(first / name).read("run.json") for name in files.listing(first))
        extents = {(run["problem_range"][1], run["orderings"]) for run in runs if run}
        return ResultFolder(first if extents <= {(size.problems, size.orderings)} else own)

    def _held_out(self, plain: Target) -> dict[tuple[str, float], Target]:
        root, first = self._root(plain).path, int(halves(plain.setting.stories)[1][0])
        return {
            (kind, scale): replace(
                plain, folder=ResultFolder(root / f"{kind}_x{scale!r}"), first=first
            )
            for kind, scale in self._conditions
        }

    def _estimate(self, root: ResultFolder, plain: Target) -> None:
        """Stored once, so that a resumed run edits the very same directions."""
        started = any(
            ResultFolder(root.path / n).read("run.json") for n in files.listing(root.path)
        )
        if started and root.read(DIRECTIONS):
            return
        pooled, (fitted, held_out) = kept_states(plain.folder), halves(plain.setting.stories)
        states = pooled[fitted]
        # The last layer follows the final norm, so it is not in the residual stream.
        layers = self._layers or [1 + int(snr_terms(states).ratio[1:-1].argmax())]
        found: dict[str, list[dict[str, Any]]] = {kind: [] for kind in SUBSPACES}
        for layer in layers:
            rng = np.random.default_rng([self._config.seed, layer])
            for kind, subspace in find_subspaces(
                states[:, :, layer], pooled[held_out, :, layer], self._config.intervene.rank, rng
            ).items():
                found[kind].append(
                    {
                        "layer": layer,
                        "variance_share": variance_share(states[:, :, layer], subspace.basis),
                        "centre": subspace.centre.tolist(),
                        "basis": subspace.basis.tolist(),
                    }
                )
        files.remove(root.path)
        files.write_json(root.path / DIRECTIONS, found)


def _steered(load: Callable[[], Loaded], steering: Steering) -> Loaded:
    return load().steered(steering)


def make_steering(arch: Architecture, subspaces: list[dict[str, Any]], scale: float) -> Steering:
    rank = max(1, *(len(subspace["basis"]) for subspace in subspaces))
    basis = np.zeros((arch.layers, rank, arch.width), np.float32)
    centre = np.zeros((arch.layers, rank), np.float32)
    for subspace in subspaces:
        block, rows = subspace["layer"] - 1, len(subspace["basis"])  # layer 0 is the embedding
        basis[block, :rows] = np.reshape(subspace["basis"], (rows, arch.width))
        centre[block, :rows] = subspace["centre"]
    return Steering(basis, centre, np.float32(scale - 1) * basis.swapaxes(1, 2))
