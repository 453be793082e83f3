"""A workdir opened for reading: its manifest, its settings, and where its results are."""

import contextlib
import functools
import hashlib
import json
import operator
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Self

from permsnr_jax.errors import UsageError, one_line
from permsnr_jax.io import files
from permsnr_jax.tasks.designs import DESIGNS
from permsnr_jax.tasks.orderings import Ordering
from permsnr_jax.tasks.problem import Problem, Setting
from permsnr_jax.workdir import upgrade
from permsnr_jax.workdir.folder import ResultFolder
from permsnr_jax.workdir.records import FORMAT_VERSION, Identity, Json, Manifest, Run
from permsnr_jax.workdir.size import Size

MANIFEST = "manifest.json"
ORDERINGS = "orderings.jsonl"
PROBLEMS = "problems.jsonl"
PROMPTS = "prompts.jsonl"
PLACES = "places.json"


class Workdir:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = files.as_path(path)
        try:
            self.manifest = self._read_manifest()
            self.exists = True
        except files.ABSENT:
            self.manifest = Manifest()
            self.exists = False

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        workdir = cls(path)
        if not workdir.exists:
            raise UsageError(f"{workdir.path} has no {MANIFEST}; give the --workdir of a run")
        return workdir

    def listed_once(self) -> AbstractContextManager[None]:
        """For looking through many results while no other host writes."""
        return files.listed_once([self.path / name for name in self.manifest.settings])

    def finished_size(self, setting: str) -> Size | None:
        """The smallest size that covers every finished result."""
        summaries = (self.result(setting, model).summary() for model in self.manifest.models)
        sizes = [summary.size for summary in summaries if summary]
        return functools.reduce(operator.or_, sizes) if sizes else None

    def stored_config(self) -> Json:
        """The latest run's config, without its host options."""
        return self.manifest.config | {"hosts": {}}

    def dtype(self) -> str | None:
        """The one that its work was begun in, if it has any."""
        return self.manifest.fixed["dtype"] if self.holds_work() else None

    def temperature(self) -> float | None:
        """The sampling temperature of its results, if it has any."""
        has_results = any(folder.summary() for *_, folder in self.results()) or self.holds_work()
        return self.manifest.fixed["sampling.temperature"] if has_results else None

    def holds_work(self, model: str | None = None) -> bool:
        return any(
            folder.holds_work() for _, name, folder in self.results() if model in (None, name)
        )

    def backend_of(self, model: str) -> str | None:
        """The one that the model's results come from, if it has any."""
        entry = self.manifest.models.get(model)
        return entry.backend if entry and self.holds_work(model) else None

    def run_of(self, model: str) -> Run | None:
        """How some of the model's work was done. All of it shares the dtype and the centring."""
        begun = (f for _, name, f in self.results() if name == model and f.holds_work())
        return next(filter(None, (folder.summary() or folder.run() for folder in begun)), None)

    def dtype_of(self, model: str) -> str | None:
        """It may differ from the workdir's, through torch or because of rounding."""
        if not self.holds_work(model):
            return None
        return run.dtype if (run := self.run_of(model)) else self.manifest.fixed["dtype"]

    def recorded_name(self, model: str) -> str:
        """`org/name@commit` continues the work of the name that resolved to that commit."""
        if model not in self.manifest.models:
            for name, entry in self.manifest.models.items():
                if model == f"{name.partition('@')[0]}@{entry.revision}":
                    return name
        return model

    def result(self, setting: str, model: str) -> ResultFolder:
        return ResultFolder(self.path / setting / self.manifest.models[model].folder)

    def results(self) -> Iterator[tuple[str, str, ResultFolder]]:
        """Every setting and model, started or not."""
        for setting in self.manifest.settings:
            for model in self.manifest.models:
                yield setting, model, self.result(setting, model)

    def setting(self, name: str) -> Setting:
        try:
            problems = tuple(
                map(Problem.from_stored, files.read_json_lines(self.path / name / PROBLEMS))
            )
            with contextlib.suppress(*files.MALFORMED):  # only the report shows them
                places = files.read_json(self.path / name / PLACES)["places"]
                problems = tuple(
                    replace(p, place=at) for p, at in zip(problems, places, strict=True)
                )
            by_pair: dict[int, list[Ordering]] = {}
            for row in files.read_json_lines(self.path / name / ORDERINGS):
                by_pair.setdefault(row.get("pair", 0), []).append(tuple(row["lines"]))
            banks = tuple(map(tuple, by_pair.values()))
            fixed = self.manifest.fixed
            design = DESIGNS[fixed.get("task.design", "random")]
            score = fixed.get("task.score", "auto")
            pattern = fixed.get("task.pattern")
            paired_banks = banks if design.is_paired else ()
            setting = Setting(
                name, problems, tuple(by_pair[0]), design, score, paired_banks, pattern
            )
            setting = as_far_as(setting, self.manifest.settings[name])
            if identity(setting) != self.manifest.settings[name]:
                raise ValueError("they differ from the manifest")
        except files.MALFORMED as error:
            raise UsageError(
                f"the problems in {self.path / name} are damaged ({one_line(error)}); "
                "run the study's command again to rewrite them"
            ) from error
        return setting

    def _read_manifest(self) -> Manifest:
        text = files.read_bytes(self.path / MANIFEST)
        try:
            stored = json.loads(text)
            if (version := stored["format_version"]) <= FORMAT_VERSION:
                return upgrade.manifest(stored)
        except files.MALFORMED:
            raise UsageError(
                f"{self.path / MANIFEST} is damaged or is not ours; "
                "restore it, or use another --workdir"
            ) from None
        raise UsageError(f"{self.path} has format version {version}; upgrade permsnr_jax")


def as_far_as(setting: Setting, known: Identity) -> Setting:
    return setting.first(known.problems, known.orderings)


def identity(setting: Setting) -> Identity:
    content = [problem.content() for problem in setting.problems]
    digest = hashlib.sha256(
        json.dumps([content, setting.banks or setting.orderings]).encode()
    ).hexdigest()
    return Identity(problems=len(content), orderings=len(setting.orderings), digest=digest)
