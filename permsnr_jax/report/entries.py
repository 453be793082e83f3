"""Finished results, as the report's tables and figures read them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from permsnr_jax.analysis import controls
from permsnr_jax.analysis.intervals import Estimate, share_interval
from permsnr_jax.io import files
from permsnr_jax.models import catalog
from permsnr_jax.tasks.positions import answer_positions
from permsnr_jax.tasks.problem import Setting
from permsnr_jax.workdir.folder import Json, ResultFolder, forced_choices
from permsnr_jax.workdir.size import Size

ACCURACIES = ("accuracy", "strict_accuracy", "forced_choice_accuracy")


@dataclass(frozen=True)
class Entry:
    """One model in one setting."""

    model: str
    number: int  # identifies the model in every panel and table
    size: float  # in parameters
    family: str
    setting: Setting  # as far as it was measured; among several seeds, its name has the seed
    summary: dict[str, Any]
    folder: ResultFolder
    label: str  # short, and no other model's

    @property
    def source(self) -> str:
        return self.summary["source"]

    @property
    def run(self) -> str:
        """The training run that it may be a checkpoint of."""
        return catalog.run_and_step(self.source)[0]

    @property
    def step(self) -> int | None:
        return self.summary["step"]

    @cached_property
    def has_snr(self) -> bool:
        """With one set of lines, the within term is all but zero."""
        return min(len(self.setting.by_premises()), len(self.setting.orderings)) > 1

    @property
    def extent(self) -> tuple[int, int, int]:
        return extent_of(self.summary)

    @property
    def numbered(self) -> str:
        return f"{self.number}\xa0\xa0{self.label}{' (random)' * self.summary['twin']}"

    @cached_property
    def controls(self) -> dict[str, Any]:
        """Without what earlier releases stored that is no evidence."""
        stored, void = self.folder.controls(), ["length_regressed"]
        void += ["corrected_low", "corrected_high"] * (stored.get("rules") != controls.RULES)
        return stored | {"values": {k: v for k, v in stored["values"].items() if k not in void}}

    @cached_property
    def responses(self) -> list[Json]:
        return self.folder.responses()

    @cached_property
    def answers(self) -> dict[str, list[Json]]:
        """By measure: a row for each prompt, with what was `extracted` and if it is `correct`."""
        chosen = forced_choices(self.setting, self.folder.measurements())
        found = {"accuracy": self.responses, "forced_choice_accuracy": chosen}
        return {measure: rows for measure, rows in found.items() if rows}

    @cached_property
    def interventions(self) -> list[dict[str, Any]]:
        """Those made on this result's own prompts and token limit."""
        parent, found = self.folder.path / "interventions", []
        for root in (parent / name for name in files.listing(parent)):
            conditions = (ResultFolder(root / name).stated() for name in files.listing(root))
            if any(each and extent_of(each) == self.extent for each in conditions):
                found.append(ResultFolder(root).read("effects.json"))
        return [_without_old_intervals(effects) for effects in found if effects]

    @cached_property
    def hits(self) -> dict[str, np.ndarray]:
        """By measure: booleans [problems, orderings]."""
        found = {measure: self.grid(rows, "correct") for measure, rows in self.answers.items()}
        if self.responses:
            found["strict_accuracy"] = self.grid(self.responses, "strict_correct")
        return found

    def accuracy(self, measure: str) -> Estimate | None:
        return share_interval(self.hits[measure]) if measure in self.hits else None

    def by_position(self, measure: str) -> Iterator[dict[str, Any]]:
        for among, positions in answer_positions(self.setting).items():
            for position in np.unique(positions).tolist():
                own = self.hits[measure][positions == position]
                place = {"among": among, "position": position}
                yield place | {"prompts": len(own), "accuracy": float(own.mean())}

    def grid(self, rows: list[Json], field: str) -> np.ndarray:
        return np.reshape([row[field] for row in rows], (-1, len(self.setting.orderings)))

    def control(self, name: str) -> float | None:
        return self.controls["values"].get(name, {}).get("average")

    def ranged(self, name: str, value: float | None) -> Estimate | None:
        """With the stored ends of that name."""
        ends = self.control(f"{name}_low"), self.control(f"{name}_high")
        return None if value is None else Estimate(value, *ends)

    def snr_variants(self) -> dict[str, float]:
        found = {name: self.summary[name] for name in ("snr", "snr_shuffled")}
        found |= {n: self.control(n) for n in ("corrected", "shuffled_corrected", "standardised")}
        found |= {
            f"pooled_{name}": np.mean(snr) for name, snr in self.summary["snr_by_pooling"].items()
        }
        return {name: float(value) for name, value in found.items() if value is not None}


def _without_old_intervals(effects: Json) -> Json:
    """Those of earlier releases hold the orderings fixed."""
    if any("held_out_share" not in each for each in effects["conditions"]):
        for values in (effects["baseline"], *(each["change"] for each in effects["conditions"])):
            values |= {name: [estimate[0], None, None] for name, estimate in values.items()}
    return effects


@dataclass(frozen=True)
class Collection:
    entries: list[Entry]
    measure: str  # the accuracy that is correlated with SNR
    manifest: dict[str, Any]  # of the first workdir
    notes: list[str]

    def comparable(self) -> list[Entry]:
        """SNR and accuracy depend on a result's size, so only a setting's largest are compared."""
        return [
            entry for entry in self.entries if entry.extent == self._largest[entry.setting.name]
        ]

    @cached_property
    def _largest(self) -> dict[str, tuple[int, int, int]]:
        return {e.setting.name: e.extent for e in sorted(self.entries, key=lambda e: e.extent)}

    def trajectories(self) -> dict[str, dict[str, list[Entry]]]:
        """By setting and run, in step order."""
        found: dict[str, dict[str, list[Entry]]] = {}
        stepped = [e for e in self.comparable() if e.step is not None and not e.summary["twin"]]
        for entry in sorted(stepped, key=lambda entry: entry.step or 0):
            if sum((e.setting.name, e.run) == (entry.setting.name, entry.run) for e in stepped) > 1:
                found.setdefault(entry.setting.name, {}).setdefault(entry.run, []).append(entry)
        return found

    @cached_property
    def earlier(self) -> set[tuple[str, str]]:
        """The settings and models of checkpoints that a later one of their run stands for."""
        runs: dict[tuple[str, str], list[Entry]] = {}
        for entry in self.comparable():
            if not entry.summary["twin"]:
                runs.setdefault((entry.setting.name, entry.run.partition("@")[0]), []).append(entry)
        return {
            (entry.setting.name, entry.model)
            for own in runs.values()
            if any(entry.step is not None for entry in own)
            # One without a step is the finished model. Stages of a run count steps afresh.
            for entry in sorted(own, key=lambda e: (e.step is None, e.run, e.step or 0))[:-1]
        }

    def by_setting(self, twins: bool = False) -> dict[str, list[Entry]]:
        """Correlations take no random twin, and of each training run only the last checkpoint."""
        groups: dict[str, list[Entry]] = {}
        for entry in self.entries if twins else self.comparable():
            if not entry.has_snr:
                continue
            if twins or not (
                entry.summary["twin"] or (entry.setting.name, entry.model) in self.earlier
            ):
                groups.setdefault(entry.setting.name, []).append(entry)
        return groups


def extent_of(summary: dict[str, Any]) -> tuple[int, int, int]:
    size = Size.of(summary)
    return size.problems, size.orderings, size.new_tokens
