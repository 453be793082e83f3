"""effects.json: each edit against the plain run, and the ordering subspace against its controls."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from permsnr_jax.analysis.intervals import Estimate, Samples, difference_interval, share_interval
from permsnr_jax.analysis.stories import halves
from permsnr_jax.analysis.subspaces import (
    SUBSPACES,
    jackknife_snr,
    snr_difference,
    snr_interval,
    variance_share,
)
from permsnr_jax.errors import DamagedError, ModelError
from permsnr_jax.io import files
from permsnr_jax.tasks.draws import drawn_stories
from permsnr_jax.tasks.problem import Setting
from permsnr_jax.tasks.status import Status, status_of
from permsnr_jax.workdir import upgrade
from permsnr_jax.workdir.folder import ResultFolder
from permsnr_jax.workdir.marking import Final, forced_choices
from permsnr_jax.workdir.records import Condition, Directions, Effects

EFFECTS = "effects.json"
DIRECTIONS = "subspaces.json"

_BY_STORY = "_by-story"
DRAWN = "_drawn"  # in a folder without it, the halves are the first and the last stories
_MISMATCH = 0.1  # of the ordering subspace's share of the variance

Edit = tuple[str, float]  # a subspace and a scale
Measures = dict[str, np.ndarray]  # for an SNR its jackknife, and for a share its hits


def folder_suffix(setting: Setting) -> str:
    """In a folder without it, the problems were halved, which puts a story on both sides."""
    return _BY_STORY if setting.story_count < len(setting.problems) else ""


def kept_states(folder: ResultFolder) -> np.ndarray:
    final = folder.final()
    if final is None or not folder.has_states(final.summary):
        raise ModelError(f"the pooled states of {folder.path} were dropped; use another --workdir")
    return folder.states(final.summary)


def read_subspaces(root: ResultFolder) -> dict[str, list[Directions]]:
    if (found := root.read(DIRECTIONS, upgrade.subspaces)) is None:
        raise DamagedError(f"{root.path / DIRECTIONS} is damaged; use --mode=intervene again")
    return found


@dataclass(frozen=True)
class Edits:
    """One intervention's edited runs. They are paired with the plain run, draw for draw."""

    root: ResultFolder
    plain: ResultFolder
    final: Final  # the plain run's
    setting: Setting  # as far as the plain run measured it

    @classmethod
    def of(cls, plain: ResultFolder, final: Final, setting: Setting) -> list["Edits"]:
        """Those made on the plain run's own prompts and token limit."""
        parent = plain.path / "interventions"
        names = files.listing(parent)
        replaced = {name.replace(DRAWN, "") for name in names if DRAWN in name}
        roots = (ResultFolder(parent / name) for name in names if name not in replaced)
        found = (cls(root, plain, final, setting) for root in roots)
        return [edits for edits in found if edits.edited]

    @property
    def holds_stories_out(self) -> bool:
        return folder_suffix(self.setting) in self.root.path.name

    @cached_property
    def edited(self) -> dict[Edit, ResultFolder]:
        """The finished runs that measured the most."""
        found = []
        for folder in (ResultFolder(self.root.path / n) for n in files.listing(self.root.path)):
            summary = folder.summary()
            if summary and summary.size.extent == self.final.summary.size.extent:
                found.append((summary.size, (summary.subspace or "", summary.scale or 0.0), folder))
        largest = max((size for size, _, _ in found), default=None)
        found.sort(key=lambda run: (SUBSPACES.index(run[1][0]), run[1][1]))
        return {edit: folder for size, edit, folder in found if size == largest}

    def stored(self) -> Effects | None:
        return self.root.read(EFFECTS, upgrade.effects) if self.holds_stories_out else None

    def from_states(self) -> Effects:
        subspaces = read_subspaces(self.root)
        layers = [subspace.layer for subspace in subspaces["ordering"]]

        def snrs(states: np.ndarray) -> Measures:
            snr = jackknife_snr(states, self._stories)
            return {"snr": snr.mean(1), "snr_from_edit": snr[:, layers[0] :].mean(1)}

        edited = {edit: snrs(self._held_out(kept_states(f))) for edit, f in self.edited.items()}
        states = self._held_out(kept_states(self.plain))
        conditions = [_condition(*edit, subspaces[edit[0]], states) for edit in edited]
        effects = _with_changes(
            Effects(layers=layers, held_out_problems=len(states), conditions=conditions),
            snrs(states),
            edited,
            snr_interval,
            snr_difference,
        )
        return self.with_accuracies(effects)

    def with_accuracies(self, effects: Effects) -> Effects:
        """Leaves out a run that is damaged, which --mode=intervene makes again."""
        finals = {edit: folder.final() for edit, folder in self.edited.items()}
        edited = {edit: self._hits(final) for edit, final in finals.items() if final}
        conditions = [c for c in effects.conditions if (c.subspace, c.scale) in edited]
        plain = self._hits(self.final)
        plain = {
            name: plain[name] for name in plain if all(name in hits for hits in edited.values())
        }
        effects = effects.changed(conditions=conditions, stamp=self.final.summary.stamp)
        samples = Samples(self._held_out(np.array(self.setting.samples)))
        return _with_changes(
            effects,
            plain,
            edited,
            lambda hits: share_interval(np.nan_to_num(hits), samples),
            partial(difference_interval, samples=samples),
        )

    @cached_property
    def held_out(self) -> np.ndarray:
        if DRAWN in self.root.path.name:
            return halves(drawn_stories(self.setting, self.final.summary.seed))[1]
        return halves(self.setting.stories)[1]

    @cached_property
    def _stories(self) -> np.ndarray:
        return self._held_out(np.array(self.setting.stories))

    def _held_out(self, values: np.ndarray) -> np.ndarray:
        """An edited run has rows for the last problems only."""
        return values[self.held_out - len(self.setting.problems) + len(values)]

    def _hits(self, final: Final) -> Measures:
        """NaN for no answer, which the plain run's accuracy counts as wrong."""
        found = {}
        shape = (-1, len(self.setting.orderings))
        for name, rows in {
            "accuracy": final.responses,
            "forced_choice_accuracy": forced_choices(self.setting, final.measurements),
        }.items():
            if rows and self.setting.has_keys:
                statuses = [status_of(row, self.setting.items) for row in rows]
                is_answered = np.array(statuses) == Status.ANSWERED
                hits = np.where(is_answered, [bool(row["correct"]) for row in rows], np.nan)
                found[name] = self._held_out(hits.reshape(shape))
        if "accuracy" in found:
            found["no_answer"] = np.isnan(found["accuracy"])
        return found


def is_no_match(condition: Condition, effects: Effects) -> bool:
    """Whether a matched control holds too different a share of the variance to be compared."""
    if condition.subspace != "matched":
        return False
    shares = {other.subspace: other.held_out_share for other in effects.conditions}
    ordering, matched = shares.get("ordering"), shares["matched"]
    return ordering is None or matched is None or abs(matched - ordering) > _MISMATCH * ordering


def _condition(
    kind: str, scale: float, subspaces: list[Directions], held_out: np.ndarray
) -> Condition:
    shares = [
        variance_share(held_out[:, :, subspace.layer], np.array(subspace.basis))
        for subspace in subspaces
    ]
    return Condition(
        subspace=kind,
        scale=scale,
        rank=max(len(subspace.basis) for subspace in subspaces),
        variance_share=float(np.mean([subspace.variance_share for subspace in subspaces])),
        held_out_share=float(np.mean(shares)),
    )


def _with_changes(
    effects: Effects,
    plain: Measures,
    edited: dict[Edit, Measures],
    interval: Callable[[np.ndarray], Estimate | None],
    difference: Callable[[np.ndarray, np.ndarray], Estimate | None],
) -> Effects:
    """With the plain run's measures, and each edit's changes in them."""

    def renewed(old: dict[str, Estimate], left: Measures, right: Measures) -> dict[str, Estimate]:
        """Without an accuracy in which no problem has an answer on both sides."""
        found = old | {name: difference(left[name], right[name]) for name in plain}
        return {name: estimate for name, estimate in found.items() if estimate is not None}

    conditions = []
    for condition in effects.conditions:
        measures = edited[condition.subspace, condition.scale]
        ordering = edited.get(("ordering", condition.scale))
        change = renewed(condition.change, measures, plain)
        contrast = None
        if (
            ordering is not None
            and ordering is not measures
            and not is_no_match(condition, effects)
        ):
            contrast = renewed(condition.ordering_minus or {}, ordering, measures)
        conditions.append(condition.changed(change=change, ordering_minus=contrast))
    baseline = effects.baseline | {name: interval(values) for name, values in plain.items()}
    return effects.changed(baseline=baseline, conditions=conditions)
