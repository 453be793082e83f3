"""A workdir: its manifest, its settings, and the rule that nothing in it is ever mixed."""

import dataclasses
import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from permsnr_jax.errors import UsageError, one_line
from permsnr_jax.io import files
from permsnr_jax.tasks.problem import Problem, Setting
from permsnr_jax.workdir.folder import ResultFolder

FORMAT_VERSION = 1
MANIFEST = "manifest.json"

_PLAIN_HUB_ID = re.compile(r"\w[\w.]*(?:-[\w.]+)*/\w[\w.]*(?:-[\w.]+)*", re.ASCII)


class Workdir:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = files.as_path(path)
        self.manifest: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "fixed": {},  # values that every result shares
            "settings": {},  # for each: the values that its results share
            "models": {},  # for each: its folder name, revision and fingerprint
            "failures": {},
        }
        self.exists = (self.path / MANIFEST).exists()
        if self.exists:
            self.manifest = self._read_manifest()

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Workdir":
        workdir = cls(path)
        if not workdir.exists:
            raise UsageError(f"{workdir.path} has no {MANIFEST}; give the --workdir of a run")
        return workdir

    def save(self) -> None:
        files.write_json(self.path / MANIFEST, self.manifest)

    def claim(
        self, fixed: Mapping[str, Any], settings: list[Setting], about: Mapping[str, Any]
    ) -> None:
        """Makes this the workdir of a study, unless that would mix results. Hold the lock."""
        if not self.exists:
            for name in ("results.csv", "report.html", *(setting.name for setting in settings)):
                if (self.path / name).exists():
                    raise UsageError(
                        f"{self.path} holds {name} but no {MANIFEST}; use another --workdir"
                    )
        if self._holds_work():
            self._refuse_change(self.manifest["fixed"], fixed)
        else:
            self.manifest["settings"] = {}
        for setting in settings:
            if self._holds_work(setting=setting.name):
                self._refuse_change(self.manifest["settings"][setting.name], _identity(setting))
        self.manifest |= {"fixed": dict(fixed), **about}
        self.manifest["settings"] |= {setting.name: _identity(setting) for setting in settings}
        self.save()
        for setting in settings:
            self._write_setting(setting)

    def register(self, model: str, revision: str | None, fingerprint: str) -> None:
        """Records which weights a name stands for. Follow with `save`."""
        entry = self.manifest["models"].get(model)
        if entry and entry["fingerprint"] != fingerprint and self._holds_work(model=model):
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
            orderings = files.read_json_lines(self.path / name / "orderings.jsonl")
            setting = Setting(name, problems, tuple(tuple(row["lines"]) for row in orderings))
            if _identity(setting) != self.manifest["settings"][name]:
                raise ValueError("they differ from the manifest")
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise UsageError(
                f"the problems in {self.path / name} are damaged ({one_line(error)}); "
                "run the study's command again to rewrite them"
            ) from error
        return setting

    def _read_manifest(self) -> dict[str, Any]:
        try:
            manifest = files.read_json(self.path / MANIFEST)
            version = manifest["format_version"]
            complete = version != FORMAT_VERSION or self.manifest.keys() <= manifest.keys()
        except (ValueError, KeyError, TypeError):
            complete = False
        if not complete:
            raise UsageError(
                f"{self.path / MANIFEST} is damaged or is not ours; "
                "restore it, or use another --workdir"
            )
        if version != FORMAT_VERSION:
            raise UsageError(f"{self.path} has format version {version}; upgrade permsnr_jax")
        return manifest

    def _write_setting(self, setting: Setting) -> None:
        orderings = ({"ordering": i, "lines": each} for i, each in enumerate(setting.orderings))
        for name, rows in {
            "problems.jsonl": map(dataclasses.asdict, setting.problems),
            "orderings.jsonl": orderings,
            "prompts.jsonl": setting.records(),
        }.items():
            files.write_file(self.path / setting.name / name, files.json_lines(rows))

    def _holds_work(self, setting: str | None = None, model: str | None = None) -> bool:
        return any(
            (folder.path / "summary.json").exists() or any(folder.chunks.records())
            for own_setting, own_model, folder in self.results()
            if setting in (None, own_setting) and model in (None, own_model)
        )

    def _refuse_change(self, before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
        for field, value in now.items():
            if before.get(field) != value:
                change = f"is {value}, but" if field != "task" else "has other problems, and"
                held = f"{field} = {before.get(field)}" if field != "task" else "the earlier ones"
                raise UsageError(
                    f"{field} {change} {self.path} holds results for {held}; "
                    "change it back, or use another --workdir"
                )

    def _new_folder_name(self, model: str) -> str:
        name = folder_name(model)
        taken = {entry["folder"].lower() for entry in self.manifest["models"].values()}
        return f"{name}-{_digest(model)[:8]}" if name.lower() in taken else name


def folder_name(model: str) -> str:
    """One safe folder name, distinct for distinct models."""
    if _PLAIN_HUB_ID.fullmatch(model):
        return model.replace("/", "--")
    readable = re.sub(r"[^\w.@-]+", "_", model.rstrip("/").rpartition("/")[2], flags=re.ASCII)
    return f"{readable.lstrip('.-')[:60]}-{_digest(model)[:8]}"


def _problem(row: dict[str, Any]) -> Problem:
    fields: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in row.items()}
    return Problem(**fields)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def _identity(setting: Setting) -> dict[str, Any]:
    content = [
        [p.system, p.before, p.lines, p.after, p.answer, p.choices] for p in setting.problems
    ]
    return {
        "task.problems": len(setting.problems),
        "task.orderings": len(setting.orderings),
        "task": _digest(json.dumps([content, setting.orderings])),
    }
