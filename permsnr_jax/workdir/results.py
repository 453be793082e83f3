"""A workdir opened for reading, from Python."""

import functools
import json
import logging
import math
import os
from collections.abc import Iterator
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from permsnr_jax.errors import UsageError
from permsnr_jax.io import files
from permsnr_jax.tasks.problem import Setting
from permsnr_jax.tasks.status import status_of
from permsnr_jax.workdir import advisories
from permsnr_jax.workdir.answers import answers_by_measure
from permsnr_jax.workdir.folder import ResultFolder
from permsnr_jax.workdir.marking import (
    Final,
    by_story,
    forced_choices,
    measured_part,
    part_with_states,
)
from permsnr_jax.workdir.misreadings import misreadings
from permsnr_jax.workdir.reading import PROMPTS, Workdir
from permsnr_jax.workdir.records import Summary
from permsnr_jax.workdir.remedies import Remedies
from permsnr_jax.workdir.size import MEAN

log = logging.getLogger(__name__)


class Results:
    """Tables are lists of dicts, as `pandas.DataFrame` takes them. No model is loaded.

    `model` and `setting` may be left out where the workdir has only one.
    """

    def __init__(self, workdir: str | os.PathLike[str]) -> None:
        self._workdir = Workdir.open(workdir)
        self._setting = functools.cache(self._read_setting)
        self._warn_once = functools.cache(log.warning)

    @property
    def models(self) -> list[str]:
        return list(self._workdir.manifest.models)

    @property
    def settings(self) -> list[str]:
        return list(self._workdir.manifest.settings)

    @property
    def failures(self) -> dict[str, str]:
        """Why each model that the latest run skipped was skipped."""
        return dict(self._workdir.manifest.failures)

    def table(self) -> list[dict[str, Any]]:
        """A row for each finished model and setting: the single values of its summary."""
        finished = list(self._all_finished())
        summaries = [final.summary for _, _, final in finished]
        markings = {(f.summary.stamp.rules, f.is_current(self._setting(s))) for s, _, f in finished}
        if len(markings) > 1:
            raise UsageError(
                f"{self._workdir.path} is part way through being marked by newer rules; finish "
                "that with --mode=report"
            )
        return [
            {key: value for key, value in fields.items() if not isinstance(value, list | dict)}
            for fields in map(Summary.model_dump, summaries)
        ]

    def summary(self, model: str | None = None, setting: str | None = None) -> dict[str, Any]:
        return self._finished(model, setting)[1].summary.model_dump()

    def prompts(self, setting: str | None = None) -> list[dict[str, Any]]:
        name = _pick("setting", setting, self.settings)
        return files.read_json_lines(self._workdir.path / name / PROMPTS)

    def orderings(self, setting: str | None = None) -> list[dict[str, Any]]:
        """`lines` holds the index of each line in the reference, in the order shown."""
        return self._setting(_pick("setting", setting, self.settings)).ordering_records()

    def controls(self, model: str | None = None, setting: str | None = None) -> dict[str, Any]:
        """The SNR controls: for each name, a list `by_layer` and their `average`."""
        folder, final = self._finished(model, setting)
        summary = final.summary
        measured = part_with_states(self._setting(summary.setting), summary)
        if why := measured.why_no_snr():
            raise UsageError(f"{summary.setting} has no SNR, and so no controls: {why}")
        if not summary.poolings:
            raise UsageError(f"{summary.model} gives no hidden states; run the model locally")
        if not (stored := folder.controls(measured)):
            raise UsageError(f"{folder.path} has no controls; add them with --mode=report")
        if stored.outdated:
            log.warning(
                "some controls of %s are outdated and left out; --mode=report computes them again",
                folder.path,
            )
        return {name: control.model_dump() for name, control in stored.values.items()}

    def measurements(
        self, model: str | None = None, setting: str | None = None
    ) -> list[dict[str, Any]]:
        """A row for each prompt: its length and, where it was scored, the forced choice.

        A problem file's other columns come first.
        """
        final = self._finished(model, setting)[1]
        rows = final.measurements
        asked = self._setting(final.summary.setting)
        for row, chosen in zip(rows, forced_choices(asked, rows), strict=False):
            row["choices"] = list(asked.problems[row["problem"]].choices)
            row |= {
                "forced_choice": chosen["extracted"],
                "forced_choice_correct": chosen["correct"],
            }
        return self._with_columns(final, rows)

    def all_responses(self) -> list[dict[str, Any]]:
        """Those of every finished result, each with its `model` and `setting`."""
        return [
            row | {"model": model, "setting": setting}
            for setting, model, final in self._all_finished()
            for row in self._responses(final)
        ]

    def responses(
        self, model: str | None = None, setting: str | None = None
    ) -> list[dict[str, Any]]:
        """A problem file's other columns come first."""
        final = self._finished(model, setting)[1]
        return self._responses(final)

    def remedies(
        self, model: str | None = None, setting: str | None = None
    ) -> list[dict[str, Any]]:
        """A row for each problem and remedy, with the `answer` and whether it is `correct`.

        That is None without a key or an answer, and for a problem that the remedy was fitted on.
        """
        final, remedies = self._remedies(model, setting)
        has_keys = remedies.answers.setting.has_keys
        rows = []
        for remedied in remedies.all():
            for problem, hit in enumerate(remedied.hits.tolist()):
                row = {"problem": problem, "remedy": remedied.name}
                correct = hit if has_keys and not math.isnan(hit) else None
                rows.append(row | {"answer": remedied.answers[problem], "correct": correct})
        return self._with_columns(final, rows)

    def prior(self, model: str | None = None, setting: str | None = None) -> dict[Any, float]:
        """The prior of each letter (divide its probability by it) or label (subtract it)."""
        if (prior := self._remedies(model, setting)[1].prior()) is None:
            raise UsageError(
                "a prior takes the scores of labels, or 20 questions whose every letter was scored "
                "in all rotations; use task.score=loglik, more problems, or a local model"
            )
        return prior

    def _remedies(self, model: str | None, setting: str | None) -> tuple[Final, Remedies]:
        """For the answers that the report takes by default."""
        final = self._finished(model, setting)[1]
        measured = measured_part(self._setting(final.summary.setting), final.summary)
        if not (answers := [*answers_by_measure(measured, final).values()]):
            raise UsageError(f"{final.summary.model} gave no answers; set sampling.max_new_tokens")
        return final, Remedies(answers[-1 if measured.score == "loglik" else 0])

    def pooled(
        self,
        model: str | None = None,
        setting: str | None = None,
        pooling: str = MEAN,
        layer: int | None = None,
    ) -> np.ndarray:
        """[problems, orderings, layers + 1, width], float32.

        With `layer` it is [problems, orderings, width], and the others are never held in memory.
        """
        folder, final = self._finished(model, setting)
        summary = final.summary
        if layer is None or not summary.poolings:
            return folder.states(summary, pooling)
        count = len(summary.between_by_layer)
        if not isinstance(layer, Integral) or not -count <= layer < count:
            raise UsageError(f"layer is {layer!r}; use 0 (the embedding) to {count - 1}")
        return folder.states(summary, pooling, slice(layer % count, layer % count + 1))[:, :, 0]

    def _read_setting(self, name: str) -> Setting:
        setting = self._workdir.setting(name)
        for advisory in misreadings(self._workdir.manifest, setting):
            log.warning("%s", advisory)
        return setting

    def _finished(self, model: str | None, setting: str | None) -> tuple[ResultFolder, Final]:
        model = _pick("model", model, self.models)
        setting = _pick("setting", setting, self.settings)
        folder = self._workdir.result(setting, model)
        if (final := folder.final()) is None:
            raise UsageError(f"{model} is not finished in {setting}; run the study again")
        if fault := self._fault(setting, model, final.summary):
            raise UsageError(f"the result of {model} in {setting} is wrong: {fault}")
        return folder, self._by_story(setting, final)

    def _all_finished(self) -> Iterator[tuple[str, str, Final]]:
        for setting, model, folder in self._workdir.results():
            if (final := folder.final()) and not self._fault(setting, model, final.summary):
                yield setting, model, self._by_story(setting, final)

    def _fault(self, setting: str, model: str, summary: Summary) -> str | None:
        """Also warns, once, of a result that is only in doubt."""
        about = summary, self._setting(setting), summary.size.forced_choice
        fault = advisories.fault(*about)
        if not fault and (doubt := advisories.doubt(*about)):
            self._warn_once(f"{model} in {setting}: {doubt}")
        return fault

    def _by_story(self, setting: str, final: Final) -> Final:
        return replace(final, summary=by_story(self._setting(setting), final.summary))

    def _responses(self, final: Final) -> list[dict[str, Any]]:
        """An earlier release stored no status."""
        items = self._setting(final.summary.setting).items
        rows = [row | {"status": status_of(row, items).value} for row in final.responses]
        return self._with_columns(final, rows)

    def _with_columns(self, final: Final, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        problems = self._setting(final.summary.setting).problems
        others = [json.loads(problem.other_columns or "{}") for problem in problems]
        return [others[row["problem"]] | row for row in rows]


def open_workdir(workdir: str | os.PathLike[str]) -> Results:
    """Opens a run's results, finished or not."""
    return Results(workdir)


def _pick(what: str, given: str | None, known: list[str]) -> str:
    if given is None and len(known) == 1:
        return known[0]
    if given not in known:
        raise UsageError(f"{what} is {given!r}; give one of {known}")
    return str(given)
