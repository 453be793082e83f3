"""From config files and flags, by way of a ConfigDict, to a validated `Config`."""

import ast
import dataclasses
import difflib
import itertools
import operator
import os
import re
import runpy
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pydantic
from ml_collections import ConfigDict

from permsnr_jax.config.fields import Config, Roles, Sampling
from permsnr_jax.errors import UsageError, one_line


def default_config() -> ConfigDict:
    """The paper's 16 models at (2, 4). Setting a field that does not exist is an error."""
    config = ConfigDict(type_safe=False)
    for name, value in dataclasses.asdict(Config()).items():
        config[name] = ConfigDict(value, type_safe=False) if isinstance(value, dict) else value
    config.sampling.temperature = None  # `validated` decides
    return config.lock()


def load_config(name: str) -> ConfigDict:
    """From a Python file with a `get_config()`, or by the name of a bundled one."""
    package = Path(__file__).parents[1]
    bundled = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    by_name = {path.stem: path for path in sorted(bundled.glob("*.py"))}
    path = Path(name).expanduser()
    if not path.is_file():
        if path.parent not in (Path(), Path("configs")) or path.stem not in by_name:
            raise UsageError(f"config {name} not found; give a file or one of {', '.join(by_name)}")
        path = by_name[path.stem]
    try:
        config = runpy.run_path(os.fspath(path))["get_config"]()
        return ConfigDict(config, type_safe=False) if isinstance(config, dict) else config.lock()
    except Exception as error:  # the file is the user's own code
        raise UsageError(
            f"config {name} failed ({type(error).__name__}: {one_line(error)}); "
            "it must define get_config() and return a ConfigDict of known fields"
        ) from error


def validated(
    config: ConfigDict, overrides: Mapping[str, str] | None = None, temperature: float | None = None
) -> Config:
    """Validates a config, after applying `overrides`: dotted field names to command-line text.

    `temperature` is that of the results in the workdir.
    """
    values = config.to_dict()
    overrides = overrides or {}
    task = values.get("task", {})
    if "task.file" in overrides and not (task.get("file") or task.get("columns")):
        task.pop("problems", None)  # that count was meant for a generated task
    sampling = values.setdefault("sampling", {})
    if overrides.get("sampling.preset") == "checkpoint":
        sampling.pop("temperature", None)  # the flag replaces the config's choice
    for name, text in overrides.items():
        group, _, leaf = name.rpartition(".")
        hint = _field_types().get(name) or _raise_unknown(name)
        (values.setdefault(group, {}) if group else values)[leaf] = _flag_value(name, text, hint)
    if sampling.get("temperature") is None:
        if sampling.get("preset") == "checkpoint":
            temperature = Sampling.temperature
        elif temperature is None:  # greedy for a file: sampling would hide a model's habits
            temperature = 0.0 if values.get("task", {}).get("file") else Sampling.temperature
        sampling["temperature"] = temperature
    return build(Config, values)


def _flag_value(name: str, text: str, hint: Any) -> Any:
    """A shell makes it hard to type a line break, so some fields take \\n for one."""
    if text.strip() == "None":  # never the text "None"; a required field refuses it later
        return None
    if name in ("prompt.system", "prompt.suffix", "task.pattern", "task.fixed"):
        return text
    if name in ("task.separator", "prompt.template", "prompt.item"):
        return text.replace("\\n", "\n")
    if name == "task.columns":
        return _parse(text, Roles)
    if name == "sampling.stop" and not text.startswith(("('", '("', "['", '["', "()", "[]")):
        return [part.replace("\\n", "\n") for part in text.split(",") if part]
    return _parse(text, hint)


def build(kind: Any, values: Any, prefix: str = "") -> Any:
    """A dataclass of options from nested dicts, with every value's type checked."""
    if not isinstance(values, Mapping):
        raise UsageError(f"{prefix[:-1]} is a group of fields; set them one by one")
    hints = typing.get_type_hints(kind)
    fields = {}
    for name, value in values.items():
        hint = hints.get(name) or _raise_unknown(prefix + name)
        if dataclasses.is_dataclass(hint):
            fields[name] = build(hint, value, f"{prefix}{name}.")
            continue
        if prefix + name == "task.columns":
            hint = tuple[Roles, ...] if _has_several_sets(value) else Roles
        try:
            fields[name] = _checked(value, hint)
        except (TypeError, pydantic.ValidationError):
            wanted = _EXAMPLES.get(hint, "text")
            raise UsageError(f"{prefix}{name} is {one_line(repr(value))}; use {wanted}") from None
    return kind(**fields)


def _has_several_sets(columns: Any) -> bool:
    if not (isinstance(columns, list | tuple) and columns and (first := columns[0])):
        return False
    is_pairs = isinstance(first, list | tuple) and not isinstance(first[0], str)
    return is_pairs or isinstance(first, Mapping) or (isinstance(first, str) and "=" in first)


_EXAMPLES: dict[Any, str] = {
    int: "a whole number",
    int | None: "a whole number, or None",
    float: "a number",
    bool: "True or False",
    tuple[int, ...]: "whole numbers such as 4,8",
    tuple[float, ...]: "numbers such as 0,0.5",
    tuple[str, ...]: "names such as a,b",
    tuple[tuple[int, int], ...]: "pairs such as '((2,4),(3,4))' or d2m4,d3m4",
    tuple[tuple[str, float], ...]: "pairs such as org/a=1.5,org/b=7",
    tuple[tuple[str, str], ...]: "pairs such as org/a=Llama,org/b=Qwen",
    tuple[Roles, ...]: "sets of pairs such as ('lines=a,answer=b', 'lines=0,answer=1')",
    tuple[tuple[str, Any], ...]: "pairs such as enable_thinking=False",
}


def _field_types(kind: Any = Config, prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, hint in typing.get_type_hints(kind).items():
        nested = dataclasses.is_dataclass(hint)
        found |= _field_types(hint, f"{prefix}{name}.") if nested else {prefix + name: hint}
    return found


def _raise_unknown(name: str) -> typing.NoReturn:
    known = list(_field_types())
    close = [field for field in known if field.endswith(f".{name}") or field.startswith(f"{name}.")]
    close = close or difflib.get_close_matches(name, known, n=1)
    fix = f"did you mean {close[0]}?" if close else "--fields lists them"
    raise UsageError(f"there is no config field {name}; {fix}")


def _parse(text: str, hint: Any) -> Any:
    """Command-line text as a value. What does not parse stays text, for `build` to refuse."""
    text = text.strip()
    if hint is str:
        return text
    if isinstance(hint, types.UnionType):
        return None if text in ("", "None", "none") else _parse(text, typing.get_args(hint)[0])
    if hint is Any and text.lower() in ("true", "false"):  # as text, "false" would be true
        return text.lower() == "true"
    if hint is bool:
        return {"true": True, "1": True, "false": False, "0": False}.get(text.lower(), text)
    if typing.get_origin(hint) is tuple and not text.startswith(("(", "[")):
        item = typing.get_args(hint)[0]
        parts = [part.strip() for part in text.split(",") if part.strip()]
        if item == tuple[int, int]:
            pairs = [re.fullmatch(r"d(\d+)m(\d+)", part) for part in parts]
            if all(pairs):
                return [(int(pair[1]), int(pair[2])) for pair in pairs if pair]
        elif typing.get_origin(item) is tuple:
            halves = [part.rpartition("=") for part in parts]
            if not all(name for name, _, _ in halves):
                return text
            return [(name, _parse(value, typing.get_args(item)[1])) for name, _, value in halves]
        else:
            return [_parse(part, item) for part in parts]
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        unquoted_names = hint == tuple[str, ...] and text.endswith((")", "]"))
        return _parse(text[1:-1], hint) if unquoted_names else text


def _checked(value: Any, hint: Any) -> Any:
    """Validates strictly, so that neither "1" nor True is a number."""
    checker = pydantic.TypeAdapter(hint, config={"strict": True, "allow_inf_nan": False})
    return checker.validate_python(_plain(value, hint))


def _plain(value: Any, hint: Any) -> Any:
    """Converts a config file's value (a path, NumPy scalar, list or dict) to built-in types."""
    if typing.get_origin(hint) is not tuple:
        if hint is Any and not isinstance(value, str | int | float | None):
            raise TypeError
        if isinstance(value, np.generic):
            return value.item()
        return os.fspath(value) if isinstance(value, os.PathLike) else value
    items = typing.get_args(hint)
    if isinstance(value, str) and items[-1] is ... and (items[0] is str or "=" in value):
        value = _parse(value, hint)
    if isinstance(value, Mapping):
        value = list(value.items())
    if not isinstance(value, list | tuple):
        return value
    if (
        typing.get_origin(items[0])
        and items[0] != Roles
        and value
        and not isinstance(value[0], list | tuple)
    ):
        value = [value]  # a lone pair
    hints = itertools.cycle(items[:1] if items[-1] is ... else items)
    return tuple(map(_plain, value, hints))


def by_field(config: Config) -> dict[str, Any]:
    return {name: operator.attrgetter(name)(config) for name in _field_types()}


def field_table(kind: Any = Config, prefix: str = "") -> list[tuple[str, str, str]]:
    """Each field's name, its default as a flag would give it, and its meaning."""
    rows = []
    for field in dataclasses.fields(kind):
        if dataclasses.is_dataclass(field.default):
            rows += field_table(field.default, f"{field.name}.")
        else:
            default = field.metadata["shown"] or _as_flag(field.default)
            rows.append((prefix + field.name, default, field.metadata["meaning"]))
    return rows


def _as_flag(value: Any) -> str:
    if not isinstance(value, tuple):
        return str(value).replace("\n", "\\n")
    return ",".join("d{}m{}".format(*v) if isinstance(v, tuple) else str(v) for v in value)
