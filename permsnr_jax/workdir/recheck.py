"""Whether a result of an earlier release had the keys, tokens and weights that it should have."""

import contextlib
import functools
import hashlib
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
from permsnr_jax.models.families import olmo3_rotaries
from permsnr_jax.models.sources import locate
from permsnr_jax.tasks.problem import Setting
from permsnr_jax.tasks.records import MisnamedError
from permsnr_jax.tasks.settings import make_settings
from permsnr_jax.tasks.sources import UnreadableError, unzipped_name
from permsnr_jax.workdir.admission import first_difference
from permsnr_jax.workdir.folder import ResultFolder
from permsnr_jax.workdir.records import Manifest, Run

log = logging.getLogger(__name__)

INPUT_RULES = 1  # goes up whenever a file or a checkpoint may be read in another way

_RECURRENT = re.compile(r"mamba2?|falcon_mamba|rwkv|xlstm")  # their layer 0 was not the embedding

Made = TypeVar("Made", bound=Run)


class _Unknown(Exception):
    """What is not at hand for the check."""


class Recheck:
    """It asks no hub for a model."""

    def __init__(self, manifest: Manifest, admitted: Collection[str] = ()) -> None:
        """Takes the manifest as it was before this run replaced its config.

        `admitted` names the settings that have just been compared with their file.
        """
        self._manifest, self._admitted = manifest, admitted
        self._fresh = functools.cache(self._read_again)

    def checked(self, model: str, folder: ResultFolder, setting: Setting, made: Made) -> Made:
        """With any `fault`. Under today's `input_rules`, the verdict is final."""
        if made.input_rules == INPUT_RULES:
            return made
        setting, is_sound = setting.first(made.problem_range[1], made.orderings), False
        try:
            made = made.changed(fault=next(self._file_faults(setting), None))
            is_sound = not made.fault  # other columns can still mend a file's reading
        except _Unknown as what:
            _say_unchecked(model, setting, what)
        try:
            fault = next(self._model_faults(model, folder, setting, made), None)
            if fault or is_sound:
                made = made.changed(fault=fault, input_rules=INPUT_RULES)
        except _Unknown as what:
            _say_unchecked(model, setting, what)
        return made

    @functools.cached_property
    def _config(self) -> Config:
        return build(Config, self._manifest.config | {"hosts": {}})

    def _read_again(self) -> list[Setting] | UsageError:
        config = self._config
        try:
            return make_settings(replace(config.task, orderings=1), config.seed, config.prompt)
        except UsageError as error:
            return error

    def _file_faults(self, setting: Setting) -> Iterator[str]:
        if setting.problems[0].is_generated or setting.name in self._admitted:
            return
        file = self._config.task.file or ""
        is_its_file = file and setting.name.startswith(unzipped_name(file).stem)
        if not is_its_file or isinstance(fresh := self._fresh(), MisnamedError | UnreadableError):
            raise _Unknown("its problem file")
        if isinstance(fresh, UsageError):
            cause = str(fresh).removeprefix(file).lstrip(", ")
            yield f"its file was read by guessing ({cause}); mend that, and run again"
            return
        alike = (each for each in fresh if len(each.orderings[0]) == len(setting.orderings[0]))
        if (index := first_difference(setting, next(alike, None))) is not None:
            yield f"problem {index} was misread, or its file has changed; use another --workdir"

    def _model_faults(
        self, model: str, folder: ResultFolder, setting: Setting, made: Run
    ) -> Iterator[str]:
        fix = f"delete {folder.path.parent.name}/{folder.path.name} in the workdir, and run again"
        if made.opens_thinking and any(h.choice_scores for h in folder.chunks.held().values()):
            yield f"its choices were scored inside a thinking block; {fix}"
        if _RECURRENT.fullmatch(made.architecture):
            yield f"its layers were counted from the first block, not the embedding; {fix}"
        checkpoint = self._checkpoint(model)
        if made.architecture == "olmo3" and self._had_wrong_rotaries(checkpoint):
            yield f"its rotary scaling was applied to the wrong layers; {fix}"
        try:
            chat = Chat(checkpoint).using(self._config.prompt.template_kwargs)
            tokens = np.concatenate(chat.encode(setting.conversations()))
        except ModelError:
            yield f"its prompts are now refused; {fix}"
            return
        if hashlib.sha256(tokens.astype("<i4").data).hexdigest() != made.tokens_digest:
            yield f"its token ids were not those of its tokenizer and template; {fix}"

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


def _say_unchecked(model: str, setting: Setting, what: Exception) -> None:
    log.info(
        "an earlier release measured %s in %s; without %s, that is not checked for known faults",
        *(model, setting.name, what),
    )
