"""The known faults of earlier releases, as far as the stored fields show them."""

import itertools
import math
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from permsnr_jax.analysis.intervals import unseen_snr
from permsnr_jax.tasks.fixed import refer_to_others
from permsnr_jax.tasks.items import LETTERS, Items
from permsnr_jax.tasks.positions import key_places
from permsnr_jax.tasks.problem import Setting
from permsnr_jax.workdir import stamp
from permsnr_jax.workdir.records import AUDITED, Control, Controls, Manifest, Run

_RECURRENT = re.compile(r"mamba2?|falcon_mamba|rwkv|xlstm")
_LETTER = re.compile(r"\s*\(?([A-Z])[.):]")
_EXPLAINED = ("explained_", "remaining_")  # by the features of the orderings


class Suspect(NamedTuple):
    """A result of version 0.1.0 that no later version has audited."""

    run: Run
    setting: Setting
    has_scores: bool

    @property
    def is_oldest(self) -> bool:
        return self.run.input_rules == 0


def _has_lettered_options(setting: Setting) -> bool:
    """Whether some options still start with the letters that their file gave them."""
    for problem in setting.problems if setting.items.are_lettered else ():
        letters = [found[1] for line in problem.lines if (found := _LETTER.match(line))]
        if sorted(letters) == list(LETTERS[: len(problem.lines)]):
            return True
    return False


def _has_misread_choices(run: Run, setting: Setting) -> bool:
    """Scores were wrong under a chat template, and where one choice starts another."""
    in_order = {tuple(sorted(map(str, problem.choices))) for problem in setting.problems}
    pairs = (pair for choices in in_order for pair in itertools.pairwise(choices))
    overlap = any(longer.startswith(shorter) for shorter, longer in pairs)
    return setting.score == "loglik" and (run.prompt_style != "no template" or overlap)


_WITHHELD: dict[str, Callable[[Suspect], object]] = {
    "its choices were scored inside a thinking block": lambda result: (
        result.is_oldest and result.run.opens_thinking and result.has_scores
    ),
    "its layers were counted from the first block, not the embedding": lambda result: (
        result.is_oldest and _RECURRENT.fullmatch(result.run.architecture or "")
    ),
    "its choices were probably scored as tokens that it would not write": lambda result: (
        _has_misread_choices(result.run, result.setting)
    ),
    "the letters of its options were misread": lambda result: _has_lettered_options(result.setting),
}
# Only the file, the tokenizer or the model's config could show these.
_DOUBTED: dict[str, Callable[[Suspect], object]] = {
    "misread its file": lambda result: result.setting.items is not Items.RULES,
    "given it wrong token ids": lambda result: (
        result.is_oldest or result.run.prompt_style == "no template"
    ),
    "scored its choices as other tokens": lambda result: result.has_scores,
    "scaled the positions of the wrong layers": lambda result: (
        result.is_oldest and result.run.architecture == "olmo3"
    ),
}


def fault(run: Run, setting: Setting, has_scores: bool) -> str | None:
    """Why a result is withheld, and what to do about it."""
    if run.fault or not (found := _that_apply(_WITHHELD, Suspect(run, setting, has_scores))):
        return run.fault
    return f"{found[0]}; measure it again in another --workdir"


def doubt(run: Run, setting: Setting, has_scores: bool) -> str | None:
    """A warning about a result that is not withheld."""
    if not (found := _that_apply(_DOUBTED, Suspect(run, setting, has_scores))):
        return None
    return (
        f"Version 0.1.0 may have {', or '.join(found)}. Before you publish it, measure it again "
        "in another workdir, or audit it with --mode=report of version 0.3.0."
    )


def _that_apply(table: dict[str, Callable[[Suspect], object]], result: Suspect) -> list[str]:
    if result.run.input_rules == AUDITED:
        return []
    return [text for text, applies in table.items() if applies(result)]


def is_of_first_version(manifest: Manifest) -> bool:
    return manifest.versions.get("permsnr_jax") == "0.1.0"


def earlier_draws(manifest: Manifest, setting: Setting) -> Iterator[str]:
    """What version 0.1.0 chose in a way that can bias a finding. Later runs refuse those."""
    if not is_of_first_version(manifest):
        return
    task = manifest.config["task"]
    first = setting.problems[0]
    if first.items is Items.RULES:
        if setting.design.varies_tau and len(first.lines) > len(first.needed):
            yield "its orderings move the answer's last rule along with tau"
        return
    used = sum(known.problems for known in manifest.settings.values())
    if task["file"] and used >= (task.get("problems") or math.inf):
        yield "its problems are the first of their file, not a sample"
    if manifest.fixed.get("prompt.shots") and not task.get("shots_file"):
        yield "its worked examples are the first of their file, whatever their labels"
    if setting.banks:
        yield "its SNR pairs each problem with its neighbour in the file"
    moved = (
        p.lines
        for p in setting.problems
        if p.items.are_lettered and p.items is not Items.FIXED_OPTIONS
    )
    if count := sum(refer_to_others(lines, LETTERS[: len(lines)], None) for lines in moved):
        yield f"{count} of its problems had options that refer to the others moved"


def sound_part(controls: Controls, setting: Setting) -> Controls | None:
    """Without the values that today's rules, or today's problems, do not bear out."""
    inputs = controls.stamp.inputs
    wanted = stamp.of_controls(setting).inputs
    if inputs and inputs["prompts"] != wanted["prompts"]:
        return None
    if not inputs and key_places(setting) is not None:  # states were labelled by their rotation
        return None
    void: tuple[str, ...] = ()
    if controls.stories != setting.story_count:
        void = ("snr_", "null_", "corrected", "shuffled_")  # they treated problems as independent
    elif controls.stamp.rules < 3:
        void = ("snr_", "corrected_", "shuffled_corrected_")  # those intervals were too narrow
    elif controls.stamp.rules == 3:
        controls = _with_wider_intervals(controls, setting)
    if inputs:
        void += _EXPLAINED if inputs["needed"] != wanted["needed"] else ()
    elif setting.items is not Items.RULES:  # a file's needed items may have been corrected since
        names = controls.values
        used = any("needed" in name for name in names) or setting.problems[0].needed
        void += _EXPLAINED if used and any(name.startswith(_EXPLAINED) for name in names) else ()
    values = {name: value for name, value in controls.values.items() if not name.startswith(void)}
    return controls.changed(values=values, outdated=bool(void))


def _with_wider_intervals(controls: Controls, setting: Setting) -> Controls:
    """Their upper ends left no room for a story that was not drawn."""
    room = unseen_snr(setting.story_count // 2 if setting.banks else setting.story_count)
    ends = {
        name: Control(by_layer=[x + room for x in end.by_layer], average=end.average + room)
        for name, end in controls.values.items()
        if name.endswith(("snr_high", "corrected_high"))
    }
    return controls.changed(values=controls.values | ends, stamp=controls.stamp.changed(rules=4))
