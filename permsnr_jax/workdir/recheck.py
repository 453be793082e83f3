"""Whether a result of an earlier release had the keys, tokens and weights that it should have."""

import contextlib
import functools
import hashlib
import itertools
import logging
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import TypeVar

import numpy as np

from permsnr_jax.config.fields import Config
from permsnr_jax.config.reading import build
from permsnr_jax.errors import ModelError, UsageError
from permsnr_jax.models.chat import Chat
from permsnr_jax.models.checkpoint import Checkpoint
from permsnr_jax.models.choices import choice_tokens, leaving_thought
from permsnr_jax.models.families import olmo3_rotaries
from permsnr_jax.models.sources import locate
from permsnr_jax.tasks.problem import Setting
from permsnr_jax.tasks.problem_file import read_problems
from permsnr_jax.tasks.sources import UnreadableError, stem_of
from permsnr_jax.tasks.wording import Wording
from permsnr_jax.workdir.admission import unspelt
from permsnr_jax.workdir.folder import ResultFolder
from permsnr_jax.workdir.records import Manifest, Run

log = logging.getLogger(__name__)

INPUT_RULES = 2  # goes up whenever a file or a checkpoint may be read in another way

_RECURRENT = re.compile(r"mamba2?|falcon_mamba|rwkv|xlstm")  # their layer 0 was not the embedding
_DELETE = "in the workdir, and run again"  # ends the message of a fault that cannot be repaired

Made = TypeVar("Made", bound=Run)


class _Unknown(Exception):
    """Names what the check needs and cannot find."""


class Recheck:
    """Looks for known faults of earlier releases. It uses only models that are on the disk."""

    def __init__(self, manifest: Manifest, admitted: Collection[str] = ()) -> None:
        """Takes the manifest as it was before this run replaced its config.

        `admitted` names the settings that have just been compared with their file.
        """
        self._manifest = manifest
        self._admitted = admitted
        self._fresh = functools.cache(self._read_again)

    def checked(self, model: str, folder: ResultFolder, setting: Setting, made: Made) -> Made:
        """`made` with its `fault` set. One that has the current `input_rules` is not rechecked."""
        if made.input_rules == INPUT_RULES or (made.fault or "").endswith(_DELETE):
            return made
        setting = setting.first(made.problem_range[1], made.orderings)
        is_sound = False
        try:
            made = made.changed(fault=next(self._file_faults(setting), None))
            is_sound = not made.fault  # other columns can still mend a file's reading
        except _Unknown as what:
            _say_unchecked(model, setting, what)
        try:
            fault = next(self._model_faults(model, folder, setting, made), None)
            if fault:
                where = f"{folder.path.parent.name}/{folder.path.name}"
                made = made.changed(fault=f"{fault}; delete {where} {_DELETE}")
            if fault or is_sound:
                made = made.changed(input_rules=INPUT_RULES)
        except _Unknown as what:
            _say_unchecked(model, setting, what)
            if not made.fault and setting.score == "loglik" and _is_suspect(setting, made):
                made = made.changed(
                    fault="its choices were probably scored as tokens that it would not write; "
                    "put its tokenizer back on the disk to check, or use another --workdir"
                )
        return made

    @functools.cached_property
    def _config(self) -> Config:
        return build(Config, self._manifest.config | {"hosts": {}})

    def _read_again(self) -> set[object] | UsageError:
        """Every problem of the file, with the examples and the moves that earlier releases had."""
        task = replace(self._config.task, fixed="")
        prompt = self._config.prompt
        try:
            problems = examples = read_problems(task.file or "", task, prompt=prompt)
            if task.shots_file:
                examples = read_problems(task.shots_file, task, prompt=prompt)
            return set(map(unspelt, Wording(task, prompt).finished(problems, examples)))
        except UsageError as error:
            return error

    def _file_faults(self, setting: Setting) -> Iterator[str]:
        if setting.items.are_generated or setting.name in self._admitted:
            return
        file = self._config.task.file or ""
        is_its_file = file and setting.name.startswith(stem_of(file))
        if not is_its_file or setting.name in self._manifest.retired:
            raise _Unknown("its problem file")
        if isinstance(fresh := self._fresh(), UnreadableError):
            raise _Unknown("its problem file")
        if isinstance(fresh, UsageError):
            cause = str(fresh).removeprefix(file).lstrip(", ")
            yield f"its file was read by guessing ({cause}); mend that, and run again"
            return
        for index, problem in enumerate(setting.problems):
            if unspelt(problem) not in fresh:
                yield f"problem {index} was misread, or its file has changed; use another --workdir"

    def _model_faults(
        self, model: str, folder: ResultFolder, setting: Setting, made: Run
    ) -> Iterator[str]:
        has_scores = any(held.choice_scores for held in folder.chunks.held().values())
        is_oldest = made.input_rules == 0
        if is_oldest and made.opens_thinking and has_scores:
            yield "its choices were scored inside a thinking block"
        if is_oldest and _RECURRENT.fullmatch(made.architecture or ""):
            yield "its layers were counted from the first block, not the embedding"
        if not (is_oldest or has_scores or made.prompt_style == "no template"):
            return
        checkpoint = self._checkpoint(model)
        prompt = self._config.prompt
        if is_oldest and made.architecture == "olmo3" and self._had_wrong_rotaries(checkpoint):
            yield "its rotary scaling was applied to the wrong layers"
        try:
            chat = Chat(checkpoint).using(prompt.template_kwargs, prompt.chat)
            if chat.style == "no template" and chat.added_to_text[1]:
                yield "its prompts were followed by the tokenizer's end token"
            if is_oldest:
                tokens = np.concatenate(chat.encode(setting.conversations()))
                if hashlib.sha256(tokens.astype("<i4").data).hexdigest() != made.tokens_digest:
                    yield "its token ids were not those of its tokenizer and template"
            if has_scores and _had_other_choice_tokens(chat, setting):
                yield "its choices were scored as tokens that it would not write"
        except ModelError:
            yield "its prompts are now refused"

    def _checkpoint(self, model: str) -> Checkpoint:
        with contextlib.suppress(ModelError, UsageError, OSError):
            found = locate(model, False, self._config.tokenizer, "auto")
            if found.fingerprint == self._manifest.models[model].fingerprint:
                _ = found.outline
                return found
        raise _Unknown("its tokenizer")

    def _had_wrong_rotaries(self, checkpoint: Checkpoint) -> bool:
        full, sliding = olmo3_rotaries(checkpoint.config).values()
        versions = self._manifest.versions
        version = tuple(map(int, re.findall(r"\d+", versions.get("transformers", ""))[:2]))
        is_flat = "rope_type" in (checkpoint.config.get("rope_parameters") or {})
        return full != sliding and (version < (5, 13) or is_flat)


def _had_other_choice_tokens(chat: Chat, setting: Setting) -> bool:
    lead = leaving_thought(chat.render(setting.problems[0].messages(setting.orderings[0])))

    @functools.cache
    def earlier(choice: object) -> list[int]:
        if setting.score == "loglik":
            return chat.following_tokens(":", f"{lead} {choice}")
        return chat.following_tokens("", f"{lead}Answer: {choice}") + chat.reply_ending

    return any(
        [*map(earlier, problem.choices)] != [choice.tolist() for choice in tokens]
        for problem, tokens in zip(setting.problems, choice_tokens(chat, setting), strict=True)
    )


def _is_suspect(setting: Setting, made: Run) -> bool:
    """Without the tokenizer: whether a chat template was used, or one choice starts another."""
    in_order = {tuple(sorted(map(str, problem.choices))) for problem in setting.problems}
    pairs = (pair for choices in in_order for pair in itertools.pairwise(choices))
    return made.prompt_style != "no template" or any(b.startswith(a) for a, b in pairs)


def _say_unchecked(model: str, setting: Setting, what: Exception) -> None:
    log.info(
        "an earlier release measured %s in %s; without %s, that is not checked for known faults",
        *(model, setting.name, what),
    )
