"""A workdir opened for reading, from Python."""

import json
import os
from typing import Any

import numpy as np

from permsnr_jax.errors import UsageError
from permsnr_jax.io import files
from permsnr_jax.workdir.folder import ResultFolder
from permsnr_jax.workdir.manifest import Workdir
from permsnr_jax.workdir.size import MEAN


class Results:
    """Tables are lists of dicts, as `pandas.DataFrame` takes them. No model is loaded.

    `model` and `setting` may be left out where the workdir has only one.
    """

    def __init__(self, workdir: str | os.PathLike[str]) -> None:
        self._workdir = Workdir.open(workdir)

    @property
    def models(self) -> list[str]:
        return list(self._workdir.manifest["models"])

    @property
    def settings(self) -> list[str]:
        return list(self._workdir.manifest["settings"])

    @property
    def failures(self) -> dict[str, str]:
        """Why each model that the latest run skipped was skipped."""
        return dict(self._workdir.manifest["failures"])

    def table(self) -> list[dict[str, Any]]:
        """A row for each finished model and setting: the single values of its summary."""
        summaries = (folder.summary() for _, _, folder in self._workdir.results())
        return [
            {key: value for key, value in summary.items() if not isinstance(value, list | dict)}
            for summary in summaries
            if summary
        ]

    def summary(self, model: str | None = None, setting: str | None = None) -> dict[str, Any]:
        return self._finished(model, setting)[1]

    def prompts(self, setting: str | None = None) -> list[dict[str, Any]]:
        name = _pick("setting", setting, self.settings)
        return files.read_json_lines(self._workdir.path / name / "prompts.jsonl")

    def responses(
        self, model: str | None = None, setting: str | None = None
    ) -> list[dict[str, Any]]:
        """A problem file's other columns come first."""
        folder, summary = self._finished(model, setting)
        problems = self._workdir.setting(summary["setting"]).problems
        others = [json.loads(problem.other_columns or "{}") for problem in problems]
        return [others[row["problem"]] | row for row in folder.responses()]

    def pooled(
        self, model: str | None = None, setting: str | None = None, pooling: str = MEAN
    ) -> np.ndarray:
        """[problems, orderings, layers + 1, width], float32."""
        folder, summary = self._finished(model, setting)
        return folder.states(summary, pooling)

    def _finished(
        self, model: str | None, setting: str | None
    ) -> tuple[ResultFolder, dict[str, Any]]:
        model, setting = (
            _pick("model", model, self.models),
            _pick("setting", setting, self.settings),
        )
        folder = self._workdir.result(setting, model)
        if (summary := folder.summary()) is None:
            raise UsageError(f"{model} is not finished in {setting}; run the study again")
        return folder, summary


def open_workdir(workdir: str | os.PathLike[str]) -> Results:
    """Opens a run's results, finished or not."""
    return Results(workdir)


def _pick(what: str, given: str | None, known: list[str]) -> str:
    if given is None and len(known) == 1:
        return known[0]
    if given not in known:
        raise UsageError(f"{what} is {given!r}; give one of {known}")
    return str(given)
