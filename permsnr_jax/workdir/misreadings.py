"""Advisories on the files that releases before 0.5.0 misread, from what their workdirs store."""

import json
from collections.abc import Callable, Iterator

from permsnr_jax.config.fields import Config
from permsnr_jax.config.reading import build
from permsnr_jax.tasks.fixed import refer_to_others
from permsnr_jax.tasks.items import LETTERS, Items
from permsnr_jax.tasks.problem import Setting
from permsnr_jax.tasks.templates import single_braced, variables
from permsnr_jax.tasks.tools import lacks_properties
from permsnr_jax.tasks.wording import offers_two
from permsnr_jax.workdir.records import Manifest


def misreadings(manifest: Manifest, setting: Setting) -> Iterator[str]:
    if setting.name not in manifest.unchecked:
        return
    for text, applies in _ADVISORIES.items():
        if applies(manifest, setting):
            yield (
                f"An earlier version may have misread the file of {setting.name}: {text}. Run its "
                "command again, which asks nothing, and is refused if that is so. Then measure "
                "it in another workdir."
            )


def _drops_before(manifest: Manifest, setting: Setting) -> bool:
    if not (template := manifest.fixed.get("prompt.template")):
        return False
    shown = {name.lower() for name in variables(template, "prompt.template")}
    task = build(Config, manifest.config).task
    columns = (
        dict(roles).get("before", "").lower().partition(".")[0] for roles in task.column_sets
    )
    return "before" not in shown and any(column and column not in shown for column in columns)


def _drops_input(manifest: Manifest, setting: Setting) -> bool:
    for problem in setting.problems:
        for name, value in json.loads(problem.other_columns or "{}").items():
            if name.lower() in ("input", "instruction") and str(
                value or ""
            ).strip() not in problem.around(""):
                return True
    return False


def _sends_braces(manifest: Manifest, setting: Setting) -> bool:
    return any(single_braced(manifest.fixed.get(f"prompt.{name}")) for name in ("template", "item"))


def _offers_too_few(manifest: Manifest, setting: Setting) -> bool:
    has_many = setting.items is Items.CANDIDATES and len(setting.problems[0].lines) > 2
    return has_many and offers_two(manifest.fixed.get("prompt.template") or "")


def _loses_parameters(manifest: Manifest, setting: Setting) -> bool:
    lines = (line for problem in setting.problems if problem.conversation for line in problem.lines)
    functions = (json.loads(line)["function"] for line in lines)
    return any(lacks_properties(f.get("parameters")) or "input_schema" in f for f in functions)


def _moves_references(manifest: Manifest, setting: Setting) -> bool:
    pattern = manifest.config["task"].get("fixed")
    moved = setting.problems if setting.items is Items.OPTIONS else ()
    return any(refer_to_others(p.lines, LETTERS[: len(p.lines)], pattern) for p in moved)


def _has_two_keys(manifest: Manifest, setting: Setting) -> bool:
    lettered = (p for p in setting.problems if p.answer in p.options and p.answer in p.choices)
    return any(p.options.index(str(p.answer)) != p.choices.index(p.answer) for p in lettered)


_ADVISORIES: dict[str, Callable[[Manifest, Setting], bool]] = {
    "the prompts lack the column in the role before": _drops_before,
    "the prompts lack the column input or instruction": _drops_input,
    "the prompts hold a name in braces, and not its value": _sends_braces,
    "the judge was offered only two of its candidates": _offers_too_few,
    "the model did not get the tools' parameters": _loses_parameters,
    "options that refer to the others were moved": _moves_references,
    "a key that was read as a letter is also another option's text": _has_two_keys,
}
