"""--mode=intervene: find the ordering subspace on half the stories, and edit it on the others."""

from concurrent.futures import Executor
from dataclasses import replace

import numpy as np

from permsnr_jax.analysis.snr import snr_terms
from permsnr_jax.analysis.stories import halves
from permsnr_jax.analysis.subspaces import SUBSPACES, find_subspaces, variance_share
from permsnr_jax.backend import Steering
from permsnr_jax.config.fields import Config
from permsnr_jax.errors import DamagedError, ModelError, UsageError
from permsnr_jax.io import files
from permsnr_jax.models.architecture import Architecture
from permsnr_jax.models.checkpoint import Checkpoint
from permsnr_jax.study.target import Target
from permsnr_jax.tasks.draws import drawn_stories
from permsnr_jax.tasks.positions import key_places
from permsnr_jax.tasks.problem import Setting
from permsnr_jax.workdir import upgrade
from permsnr_jax.workdir.effects import (
    DIRECTIONS,
    DRAWN,
    EFFECTS,
    Edits,
    folder_suffix,
    kept_states,
    read_subspaces,
)
from permsnr_jax.workdir.folder import ResultFolder
from permsnr_jax.workdir.records import Directions, Json
from permsnr_jax.workdir.store import Store

_FEWEST_STORIES = 6  # three held out are the fewest that give an interval


class Intervention:
    """Follows a plain result with one on the held-out half for each subspace and scale."""

    def __init__(self, config: Config, settings: list[Setting]) -> None:
        options = config.intervene
        self._seed = config.seed
        self._rank = config.intervene.rank
        if not config.keep_pooled:
            raise UsageError("--mode=intervene reads pooled states; set keep_pooled=True")
        if config.backend == "transformers":
            raise UsageError("--mode=intervene is for the JAX back end; drop backend")
        if settings[0].design.is_paired:
            raise UsageError("--mode=intervene needs orderings that all share; drop task.design")
        if not options.scales:
            raise UsageError("intervene.scales is empty; give scales such as 0,2")
        for setting in settings:
            rotates = setting.items.are_choices and not setting.design.is_drawn
            if rotates or key_places(setting) is not None:
                raise UsageError(
                    f"{setting.name} rotates options, and a rotation means something else in each "
                    "question; use --mode=intervene on a study that reorders lines"
                )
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

    def check(self, checkpoint: Checkpoint) -> None:
        """Refuses a model before any work."""
        if checkpoint.backend != "jax":
            raise ModelError(
                "it runs through transformers, and interventions need the JAX back end"
            )
        if checkpoint.reads_sets:
            raise ModelError("a set model has no ordering signal to edit; leave it out of models")
        arch = checkpoint.architecture
        if max(self._layers, default=1) >= arch.layers or self._rank >= arch.width:
            raise ModelError(
                f"it has {arch.layers} layers of width {arch.width}; use intervene.layers from 1 "
                f"to {arch.layers - 1}, and an intervene.rank below the width"
            )

    def targets(self, plain: Target) -> list[Target]:
        root = self._root(plain).path
        first = int(self._halves(plain)[1][0])
        return [
            replace(
                plain,
                folder=ResultFolder(root / f"{kind}_x{scale!r}"),
                first=first,
                edit=(kind, scale),
            )
            for kind, scale in self._conditions
        ]

    def is_concluded(self, plain: Target) -> bool:
        effects = self._root(plain).read(EFFECTS, upgrade.effects)
        measured = (
            {(condition.subspace, condition.scale) for condition in effects.conditions}
            if effects
            else set()
        )
        return measured >= set(self._conditions)

    def begin(self, store: Store, plain: Target, helper: Executor) -> list[Target]:
        """The directions are stored once, so that a resumed run edits the very same ones."""
        root = self._root(plain)
        writer = store.writer(root)
        writer.remove(EFFECTS)
        started = any(ResultFolder(root.path / name).run() for name in files.listing(root.path))
        if not started or root.read(DIRECTIONS, upgrade.subspaces) is None:
            directions = helper.submit(self._estimate, plain).result()
            writer.remove("")
            writer.write(DIRECTIONS, directions)
        return self.targets(plain)

    def conclude(self, store: Store, plain: Target, helper: Executor) -> None:
        if (final := plain.folder.final()) is None:
            raise DamagedError(f"{plain.folder.path} has changed; run the same command again")
        edits = Edits(self._root(plain), plain.folder, final, plain.setting)
        store.writer(edits.root).write(
            EFFECTS, helper.submit(edits.from_states).result().model_dump()
        )

    def _halves(self, plain: Target) -> tuple[np.ndarray, np.ndarray]:
        return halves(drawn_stories(plain.setting, self._seed))

    def _root(self, target: Target) -> ResultFolder:
        """Other problems or orderings have other halves and directions, and their own folder."""
        size = target.size
        parent = target.folder.path / "interventions"
        is_drawn = drawn_stories(target.setting, self._seed) != target.setting.stories
        first = parent / (self._name + (DRAWN if is_drawn else "") + folder_suffix(target.setting))
        sized = parent / f"{first.name}_{size.problems}x{size.orderings}"
        if files.exists(sized / DIRECTIONS):
            return ResultFolder(sized)
        runs = (ResultFolder(first / name).run() for name in files.listing(first))
        extents = {(run.problem_range[1], run.orderings) for run in runs if run}
        return ResultFolder(first if extents <= {(size.problems, size.orderings)} else sized)

    def _estimate(self, plain: Target) -> Json:
        pooled = kept_states(plain.folder)
        fitted, held_out = self._halves(plain)
        states = pooled[fitted]
        found = Json({kind: [] for kind in SUBSPACES})
        # The last layer follows the final norm, so it is not in the residual stream.
        for layer in self._layers or [1 + int(snr_terms(states).ratio[1:-1].argmax())]:
            rng = np.random.default_rng([self._seed, layer])
            layer_states = states[:, :, layer]
            subspaces = find_subspaces(layer_states, pooled[held_out, :, layer], self._rank, rng)
            for kind, subspace in subspaces.items():
                directions = Directions(
                    layer=layer,
                    variance_share=variance_share(layer_states, subspace.basis),
                    centre=subspace.centre.tolist(),
                    basis=subspace.basis.tolist(),
                )
                found[kind].append(directions.model_dump())
        return found


def steering(arch: Architecture, edited: ResultFolder, kind: str, scale: float) -> Steering:
    subspaces = read_subspaces(ResultFolder(edited.path.parent))[kind]
    rank = max(1, *(len(subspace.basis) for subspace in subspaces))
    basis = np.zeros((arch.layers, rank, arch.width), np.float32)
    centre = np.zeros((arch.layers, rank), np.float32)
    for subspace in subspaces:
        block = subspace.layer - 1  # layer 0 is the embedding
        rows = len(subspace.basis)
        basis[block, :rows] = np.reshape(subspace.basis, (rows, arch.width))
        centre[block, :rows] = subspace.centre
    return Steering(basis, centre, np.float32(scale - 1) * basis.swapaxes(1, 2))
