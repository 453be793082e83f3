"""A workdir: its manifest, its settings, and the rule that nothing in it is ever mixed."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import operator
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

from permsnr_jax.config.fields import Config
from permsnr_jax.config.reading import build
from permsnr_jax.errors import UsageError, one_line
from permsnr_jax.io import files
from permsnr_jax.io.ownership import in_the_way
from permsnr_jax.tasks.problem import Problem, Setting
from permsnr_jax.tasks.scoring import comparable
from permsnr_jax.workdir.folder import ResultFolder
from permsnr_jax.workdir.size import Size

FORMAT_VERSION = 2  # every workdir of version 1 is also one of version 2
MANIFEST = "manifest.json"

_ORDERINGS = "orderings.jsonl"
_PLAIN_HUB_ID = re.compile(r"\w[\w.]*(?:-[\w.]+)*/\w[\w.]*(?:-[\w.]+)*", re.ASCII)


class Workdir:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = files.as_path(path)
        self.manifest: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "fixed": {},  # values that every result shares
            "settings": {},  # for each: the count and digest of its stored problems and orderings
            "models": {},  # for each: its folder name, revision, fingerprint and back end
            "failures": {},
        }
        try:
            self.manifest, self.exists = self._read_manifest(), True
        except files.ABSENT:
            self.exists = False

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Workdir":
        workdir = cls(path)
        if not workdir.exists:
            raise UsageError(f"{workdir.path} has no {MANIFEST}; give the --workdir of a run")
        return workdir

    def save(self) -> None:
        files.write_json(self.path / MANIFEST, self.manifest)

    def admit(self, fixed: Mapping[str, Any], settings: list[Setting]) -> list[Setting]:
        """Each setting joined with the stored one. Refuses what would mix results."""
        ours = {*self.manifest["settings"], *self.manifest.get("sizes", ())}
        for name in {setting.name for setting in settings} - ours:
            found = files.listing(self.path / name)
            if files.exists(self.path / name) and not (self.exists and _ORDERINGS in found):
                raise in_the_way(self.path / name)
        if not self._holds_work():
            self.manifest["settings"] = {}
            return settings
        for field in [*fixed, *filter(is_optional, self.manifest["fixed"])]:
            if (before := self.manifest["fixed"].get(field)) != (value := fixed.get(field)):
                raise UsageError(
                    f"{field} is {_shown(value)}, but {self.path} holds results for {field} = "
                    f"{_shown(before)}; change it back, or use another --workdir"
                )
        return [
            self._joined(self._as_spelt_here(self._as_named_here(setting))) for setting in settings
        ]

    def claim(
        self,
        fixed: Mapping[str, Any],
        settings: list[Setting],
        sizes: Mapping[str, Size],
        about: Mapping[str, Any],
    ) -> None:
        """Stores what `admit` returned. Hold the lock.

        The manifest always describes a beginning of the settings' files, wherever a kill falls.
        """
        self.manifest |= {"format_version": FORMAT_VERSION, "fixed": dict(fixed), **about}
        self.manifest["sizes"] = {name: size.fields() for name, size in sizes.items()}
        self.save()
        for setting in settings:
            self._write_setting(setting, sizes[setting.name])
        self.manifest["settings"] |= {setting.name: identity(setting) for setting in settings}
        self.save()

    def listed_once(self) -> AbstractContextManager[None]:
        """For looking through many results while no other host writes."""
        return files.listed_once([self.path / name for name in self.manifest["settings"]])

    def finished_size(self, setting: str) -> Size | None:
        """The smallest that holds every finished result."""
        stated = (self.result(setting, model).stated() for model in self.manifest["models"])
        sizes = [Size.of(summary) for summary in stated if summary]
        return functools.reduce(operator.or_, sizes) if sizes else None

    def stored_config(self) -> dict[str, Any]:
        """The latest run's, for one host."""
        values = self.manifest["config"] | {"hosts": {}}
        if not values["bench"].pop("peers", True):  # a field that earlier releases stored
            values["bench"]["peer_ways"] = []
        if all(each.get("backend") != "transformers" for each in self.manifest["models"].values()):
            # What auto meant where the work began holds on any other device.
            values["dtype"] = (
                self.manifest["fixed"]["dtype"] if self._holds_work() else values["dtype"]
            )
        task = values["task"]
        if self.manifest["format_version"] == 1 and task["file"] and task["problems"] == 100:
            # It stored the default count even where all of a file's problems were used.
            used = sum(each["task.problems"] for each in self.manifest["settings"].values())
            task["problems"] = max(100, used)
        return values

    def settings_made_by(self, config: Config) -> list[Setting]:
        """The stored ones, if the latest run asked for the same prompts."""
        if not self.exists:
            return []
        earlier = build(Config, self.stored_config())
        if (earlier.task, earlier.prompt, earlier.seed) != (
            config.task,
            config.prompt,
            config.seed,
        ):
            return []
        return list(map(self.setting, self.manifest.get("sizes", self.manifest["settings"])))

    def record_failures(self, reasons: Mapping[str, str]) -> None:
        self.manifest["failures"] = dict(reasons)
        self.save()

    def backend_of(self, model: str) -> str | None:
        """The one that the model's results come from, if it has any."""
        entry = self.manifest["models"].get(model)
        return entry.get("backend", "jax") if entry and self._holds_work(model) else None

    def dtype_of(self, model: str) -> str | None:
        """Of a model's results through torch, which may differ from the workdir's."""
        if self.backend_of(model) != "transformers":
            return None
        runs = (folder.read("run.json") for _, own, folder in self.results() if own == model)
        return next((run["dtype"] for run in runs if run), self.manifest["fixed"]["dtype"])

    def register(self, model: str, revision: str | None, fingerprint: str, backend: str) -> None:
        """Records which weights a name stands for. Follow with `save`."""
        entry = self.manifest["models"].get(model)
        if entry and entry["fingerprint"] != fingerprint and self._holds_work(model):
            if entry["revision"] == entry["fingerprint"]:
                pinned = f"{model.partition('@')[0]}@{entry['revision']}"
                raise UsageError(
                    f"models: the revision of {model} is now {revision}, but {self.path} holds "
                    f"results of another; name it {pinned} to continue, or use another --workdir"
                )
            raise UsageError(
                f"models: the weights, config or tokenizer of {model} differ from those behind "
                f"the results in {self.path}; restore them, or use another --workdir"
            )
        folder = entry["folder"] if entry else self._new_folder_name(model)
        self.manifest["models"][model] = {
            "folder": folder,
            "revision": revision,
            "fingerprint": fingerprint,
            "backend": backend,
        }

    def recorded_name(self, model: str) -> str:
        """`org/name@commit` continues the work of the name that resolved to that commit."""
        if model not in self.manifest["models"]:
            for name, entry in self.manifest["models"].items():
                if model == f"{name.partition('@')[0]}@{entry['revision']}":
                    return name
        return model

    def result(self, setting: str, model: str) -> ResultFolder:
        return ResultFolder(self.path / setting / self.manifest["models"][model]["folder"])

    def results(self) -> Iterator[tuple[str, str, ResultFolder]]:
        """Every setting and model, started or not."""
        for setting in self.manifest["settings"]:
            for model in self.manifest["models"]:
                yield setting, model, self.result(setting, model)

    def setting(self, name: str) -> Setting:
        try:
            problems = tuple(
                _problem(row) for row in files.read_json_lines(self.path / name / "problems.jsonl")
            )
            orderings = files.read_json_lines(self.path / name / _ORDERINGS)
            setting = Setting(name, problems, tuple(tuple(row["lines"]) for row in orderings))
            setting = _as_far_as(setting, self.manifest["settings"][name])
            if identity(setting) != self.manifest["settings"][name]:
                raise ValueError("they differ from the manifest")
        except files.MALFORMED as error:
            raise UsageError(
                f"the problems in {self.path / name} are damaged ({one_line(error)}); "
                "run the study's command again to rewrite them"
            ) from error
        return setting

    def _read_manifest(self) -> dict[str, Any]:
        text = files.read_bytes(self.path / MANIFEST)
        try:
            manifest = json.loads(text)
            version = manifest["format_version"]
            complete = version > FORMAT_VERSION or self.manifest.keys() <= manifest.keys()
        except (ValueError, KeyError, TypeError):
            complete = False
        if not complete:
            raise UsageError(
                f"{self.path / MANIFEST} is damaged or is not ours; "
                "restore it, or use another --workdir"
            )
        if version > FORMAT_VERSION:
            raise UsageError(f"{self.path} has format version {version}; upgrade permsnr_jax")
        return manifest

    def _write_setting(self, setting: Setting, size: Size) -> None:
        orderings = ({"ordering": i, "lines": each} for i, each in enumerate(setting.orderings))
        for name, rows in {
            _ORDERINGS: orderings,  # first, because it shows that the folder is ours
            "problems.jsonl": (problem.stored() for problem in setting.problems),
            "prompts.jsonl": setting.first(size.problems, size.orderings).records(),
        }.items():
            files.write_file(self.path / setting.name / name, files.json_lines(rows))

    def _as_named_here(self, setting: Setting) -> Setting:
        """A file's setting has its line count in its name only while the file has several."""
        stored, suffix = self.manifest["settings"], f"-{len(setting.orderings[0])}lines"
        if setting.name not in stored:
            for name in stored.keys() & {setting.name + suffix, setting.name.removesuffix(suffix)}:
                if _unspelt(self.setting(name).problems[0]) == _unspelt(setting.problems[0]):
                    return dataclasses.replace(setting, name=name)
        return setting

    def _as_spelt_here(self, asked: Setting) -> Setting:
        """Earlier releases could store an answer as TRUE where its choice is True."""
        known = self.manifest["settings"].get(asked.name)
        if known is None or identity(_as_far_as(asked, known)) == known:
            return asked
        problems = list(asked.problems)
        with contextlib.suppress(UsageError):  # damaged, which matters only if they hold work
            for index, stored in enumerate(self.setting(asked.name).problems[: len(problems)]):
                if _unspelt(own := problems[index]) == _unspelt(stored):
                    spelling: dict[str, Any] = {"before": stored.before, "answer": stored.answer}
                    problems[index] = dataclasses.replace(own, **spelling)
        return dataclasses.replace(asked, problems=tuple(problems))

    def _joined(self, asked: Setting) -> Setting:
        """Also cuts the manifest's entry down to what holds work, which the result begins with."""
        name, known = asked.name, self.manifest["settings"].get(asked.name)
        if known is None or identity(_as_far_as(asked, known)) == known:
            return asked
        reached = [(0, 0)]
        for model in self.manifest["models"]:
            folder = self.result(name, model)
            reached += [(p + 1, o + 1) for p, o in folder.chunks.held()]
            if summary := folder.read("summary.json"):
                reached.append((summary.get("problems", 0), summary.get("orderings", 0)))
        if max(reached) == (0, 0):
            del self.manifest["settings"][name]
            return asked
        held = self.setting(name).first(*map(max, zip(*reached, strict=True)))
        if identity(_as_far_as(asked, identity(held))) != identity(
            _as_far_as(held, identity(asked))
        ):
            index = first_difference(held, asked)
            which = (
                "" if index is None else f" (problem {index} has changed, or was misread before)"
            )
            raise UsageError(
                f"task has other problems{which}, and {self.path / name} holds results for the "
                "earlier ones; add new problems after those, or use another --workdir"
            )
        self.manifest["settings"][name] = identity(held)
        problems = asked.problems + held.problems[len(asked.problems) :]
        return Setting(name, problems, max(asked.orderings, held.orderings, key=len))

    def _holds_work(self, model: str | None = None) -> bool:
        return any(
            files.exists(folder.path / "summary.json") or any(folder.chunks.records())
            for _, own, folder in self.results()
            if model in (None, own)
        )

    def _new_folder_name(self, model: str) -> str:
        name = folder_name(model)
        taken = {entry["folder"].lower() for entry in self.manifest["models"].values()}
        return f"{name}-{_digest(model)[:8]}" if name.lower() in taken else name


def is_optional(field: str) -> bool:
    """Among the fixed values, these are absent while they have their defaults."""
    return field.startswith(("prompt.", "sampling.stop"))


def _shown(value: Any) -> str:
    return "the default" if value is None else one_line(str(value) or "empty", 60)


def folder_name(model: str) -> str:
    """One safe folder name, distinct for distinct models."""
    if _PLAIN_HUB_ID.fullmatch(model):
        return model.replace("/", "--")
    readable = re.sub(r"[^\w.@-]+", "_", model.rstrip("/").rpartition("/")[2], flags=re.ASCII)
    return f"{readable.lstrip('.-')[:60]}-{_digest(model)[:8]}"


def _problem(row: dict[str, Any]) -> Problem:
    fields: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in row.items()}
    return Problem(**fields)


def _unspelt(problem: Problem) -> Problem:
    """Without the spelling of its answer, or of its worked examples' answers."""
    before = re.sub(r"(?m)^Answer: .*", lambda line: str(comparable(line[0])), problem.before)
    return dataclasses.replace(problem, before=before, answer=comparable(problem.answer))


def first_difference(stored: Setting, fresh: Setting | None) -> int | None:
    """Among the problems that both have."""
    if fresh is None:
        return 0
    pairs = enumerate(zip(stored.problems, fresh.problems, strict=False))
    return next((index for index, (a, b) in pairs if _unspelt(a) != _unspelt(b)), None)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def _as_far_as(setting: Setting, known: Mapping[str, Any]) -> Setting:
    return setting.first(known["task.problems"], known["task.orderings"])


def identity(setting: Setting) -> dict[str, Any]:
    content = [
        [p.system, p.before, p.lines, p.after, p.answer, p.choices, *p.layout()]
        for p in setting.problems
    ]
    return {
        "task.problems": len(setting.problems),
        "task.orderings": len(setting.orderings),
        "task": _digest(json.dumps([content, setting.orderings])),
    }
