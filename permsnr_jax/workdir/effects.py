"""effects.json: each edit against the plain run, and the ordering subspace against its controls."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from permsnr_jax.analysis.intervals import Estimate, difference_interval, share_interval
from permsnr_jax.analysis.stories import halves, story_rows
from permsnr_jax.analysis.subspaces import SUBSPACES, jackknife_snr, snr_interval, variance_share
from permsnr_jax.errors import ModelError
from permsnr_jax.io import files
from permsnr_jax.tasks.problem import Setting
from permsnr_jax.workdir.folder import Json, ResultFolder, forced_choices
from permsnr_jax.workdir.size import Size

EFFECTS, DIRECTIONS = "effects.json", "subspaces.json"

_BY_STORY = "_by-story"
_MISMATCH = 0.1  # of the ordering subspace's share of the variance

Edit = tuple[str, float]  # a subspace and a scale
Measures = dict[str, np.ndarray]  # for an SNR its jackknife, and for an accuracy its hits


def folder_suffix(setting: Setting) -> str:
    """Earlier releases halved the problems, which put a story on both sides."""
    return _BY_STORY if setting.story_count < len(setting.problems) else ""


def kept_states(folder: ResultFolder) -> np.ndarray:
    summary = folder.summary()
    if summary is None or not folder.has_states(summary):
        raise ModelError(f"the pooled states of {folder.path} were dropped; use another --workdir")
    return folder.states(summary)


@dataclass(frozen=True)
class Edits:
    """One intervention's edited runs. They are paired with the plain run, draw for draw."""

    root: ResultFolder
    plain: ResultFolder
    setting: Setting  # as far as the plain run measured it

    @classmethod
    def of(cls, plain: ResultFolder, setting: Setting) -> list["Edits"]:
        """Those made on the plain run's own prompts and token limit."""
        parent = plain.path / "interventions"
        found = (cls(ResultFolder(parent / name), plain, setting) for name in files.listing(parent))
        return [each for each in found if each.edited]

    @property
    def holds_stories_out(self) -> bool:
        return folder_suffix(self.setting) in self.root.path.name

    @cached_property
    def edited(self) -> dict[Edit, ResultFolder]:
        """The finished runs that measured the most."""
        extent, found = Size.of(self.plain.stated() or {}).extent, []
        for folder in (ResultFolder(self.root.path / n) for n in files.listing(self.root.path)):
            if (summary := folder.stated()) and Size.of(summary).extent == extent:
                found.append((Size.of(summary), (summary["subspace"], summary["scale"]), folder))
        largest = max((size for size, _, _ in found), default=None)
        found.sort(key=lambda each: (SUBSPACES.index(each[1][0]), each[1][1]))
        return {edit: folder for size, edit, folder in found if size == largest}

    def subspaces(self) -> dict[str, list[Json]]:
        found = files.read_json(self.root.path / DIRECTIONS)
        for subspace in (each for own in found.values() for each in own):
            subspace.setdefault("layer", subspace.get("level"))  # as earlier releases named it
        return found

    def write(self) -> None:
        subspaces, stories = self.subspaces(), len(set(self._stories))
        layers = [subspace["layer"] for subspace in subspaces["ordering"]]

        def snrs(states: np.ndarray) -> Measures:
            snr = jackknife_snr(states, self._stories)
            return {"snr": snr.mean(1), "snr_from_edit": snr[:, layers[0] :].mean(1)}

        def described(kind: str, scale: float) -> Json:
            own = subspaces[kind]
            shares = [variance_share(states[:, :, each["layer"]], each["basis"]) for each in own]
            return {
                "subspace": kind,
                "scale": scale,
                "rank": max(len(each["basis"]) for each in own),
                "variance_share": float(np.mean([each["variance_share"] for each in own])),
                "held_out_share": float(np.mean(shares)),
                "change": {},
            }

        edited = {edit: snrs(self._held_out(kept_states(f))) for edit, f in self.edited.items()}
        states = self._held_out(kept_states(self.plain))
        effects = {
            "layers": layers,
            "held_out_problems": len(states),
            "baseline": {},
            "conditions": [described(*edit) for edit in edited],
        }
        _fill(
            effects,
            snrs(states),
            edited,
            lambda values: snr_interval(values, stories),
            lambda first, second: snr_interval(first - second, stories),
        )
        self._write_with_accuracies(effects)

    def refresh(self, outdated_only: bool) -> list[int]:
        """Follows the plain run's rescoring. Returns how many marks changed in each run."""
        changed = []
        for edit, folder in list(self.edited.items()):
            if not (summary := folder.summary(scored=False)):
                del self.edited[edit]  # it is damaged, and --mode=intervene makes it again
            elif not (outdated_only and summary.get("scoring_rules") == self._rules):
                changed.append(folder.rescore(self.setting, summary))
        effects = self.root.read(EFFECTS)
        if not effects or not self.holds_stories_out:
            return changed
        if outdated_only and not changed and effects.get("scoring_rules") == self._rules:
            return changed
        if "levels" in effects:
            effects = {"layers": effects.pop("levels")} | effects
        if all("held_out_share" in each for each in effects["conditions"]):
            self._write_with_accuracies(effects)
        elif all(f.has_states(f.stated() or {}) for f in (self.plain, *self.edited.values())):
            self.write()
        else:  # format version 1's intervals held the orderings fixed
            for values in (effects["baseline"], *(c["change"] for c in effects["conditions"])):
                values |= {name: Estimate(estimate[0]) for name, estimate in values.items()}
            self._write_with_accuracies(effects)
        return changed

    @cached_property
    def _rules(self) -> int:
        """Those that the plain run is marked by."""
        return (self.plain.stated() or {})["scoring_rules"]

    @cached_property
    def _stories(self) -> np.ndarray:
        return self._held_out(np.array(self.setting.stories))

    def _held_out(self, values: np.ndarray) -> np.ndarray:
        """An edited run has rows for the last problems only."""
        problems = halves(self.setting.stories)[1]
        return values[problems - len(self.setting.problems) + len(values)]

    def _hits(self, folder: ResultFolder) -> Measures:
        found, shape = {}, (-1, len(self.setting.orderings))
        for name, rows in {
            "accuracy": folder.responses(),
            "forced_choice_accuracy": forced_choices(self.setting, folder.measurements()),
        }.items():
            if rows:
                hits = self._held_out(np.reshape([row["correct"] for row in rows], shape))
                found[name] = story_rows(hits, self._stories)
        return found

    def _write_with_accuracies(self, effects: Json) -> None:
        edited = {edit: self._hits(folder) for edit, folder in self.edited.items()}
        conditions = [c for c in effects["conditions"] if (c["subspace"], c["scale"]) in edited]
        effects = effects | {"conditions": conditions, "scoring_rules": self._rules}
        plain = self._hits(self.plain)
        plain = {name: plain[name] for name in plain if all(name in own for own in edited.values())}
        _fill(effects, plain, edited, share_interval, difference_interval)
        for condition in conditions:
            if ("ordering", condition["scale"]) not in edited or is_no_match(condition, effects):
                condition.pop("ordering_minus", None)
        files.write_json(self.root.path / EFFECTS, effects)


def is_no_match(condition: Json, effects: Json) -> bool:
    """A matched control that holds another share of the variance tells nothing apart."""
    if condition["subspace"] != "matched":
        return False
    shares = {each["subspace"]: each.get("held_out_share") for each in effects["conditions"]}
    ordering, matched = shares.get("ordering"), shares["matched"]
    return ordering is None or matched is None or abs(matched - ordering) > _MISMATCH * ordering


def _fill(
    effects: Json,
    plain: Measures,
    edited: dict[Edit, Measures],
    interval: Callable[[np.ndarray], Estimate],
    difference: Callable[[np.ndarray, np.ndarray], Estimate],
) -> None:
    """Enters the plain run's measures, and each edit's changes in them."""

    def differences(first: Measures, second: Measures) -> dict[str, Estimate]:
        return {name: difference(first[name], second[name]) for name in plain}

    effects["baseline"] |= {name: interval(values) for name, values in plain.items()}
    for condition in effects["conditions"]:
        kind, scale = condition["subspace"], condition["scale"]
        condition["change"] |= differences(edited[kind, scale], plain)
        if kind != "ordering" and ("ordering", scale) in edited:
            contrast = differences(edited["ordering", scale], edited[kind, scale])
            condition["ordering_minus"] = condition.get("ordering_minus", {}) | contrast
