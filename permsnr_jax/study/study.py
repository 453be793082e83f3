"""What a study needs of its config, and the checks on a model that every mode shares."""

import dataclasses
import hashlib
import logging
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from permsnr_jax import __version__
from permsnr_jax.config.fields import (
    UNMEASURED,
    Config,
    PromptOptions,
    Sampling,
    ServerOptions,
    TaskOptions,
)
from permsnr_jax.config.limits import check_counts
from permsnr_jax.config.reading import by_field
from permsnr_jax.errors import ModelError, UsageError
from permsnr_jax.models.catalog import SERVER
from permsnr_jax.models.chat import Chat, UnrenderableError
from permsnr_jax.models.checkpoint import Checkpoint
from permsnr_jax.models.sampling import resolve_sampling
from permsnr_jax.study.intervention import Intervention
from permsnr_jax.tasks.groups import check_grouping
from permsnr_jax.tasks.items import Items
from permsnr_jax.tasks.problem import Setting
from permsnr_jax.tasks.problem_file import Skipped
from permsnr_jax.tasks.settings import make_settings
from permsnr_jax.workdir.chunks import checksum
from permsnr_jax.workdir.records import Json
from permsnr_jax.workdir.size import Size

log = logging.getLogger(__name__)

# Hosts compare the problems themselves, so these paths may differ between them.
_PATHS = ("task.file", "task.shots_file", "task.answers_file")


@dataclass(frozen=True)
class Study:
    models: tuple[str, ...]  # the local ones, as they were given; patterns are not yet expanded
    served: tuple[str, ...]
    server: ServerOptions
    backend: str
    tokenizer: str | None
    dtype: str
    settings: list[Setting]
    sizes: dict[str, Size]  # by setting
    is_whole_file: bool  # task.problems did not cut the reading of a file short
    skipped: dict[str, int]  # how many of its records, by the reason
    seed: int
    sampling: Sampling
    prompt: PromptOptions
    with_controls: bool
    keep_pooled: bool
    chunk_prompts: int
    helpers: int | None
    follow_ups: tuple[Intervention, ...]  # work that needs a model's plain results first
    recorded: Json  # the config for the manifest
    shared: Json  # the fields that hosts must agree on

    @classmethod
    def of(
        cls,
        config: Config,
        intervene: bool = False,
        skipped: Skipped | None = None,
    ) -> "Study":
        """Refuses a config that cannot give what it asks for."""
        served = tuple(dict.fromkeys(m for m in config.models if m.startswith(SERVER)))
        if served and not config.server.url:
            raise UsageError(
                f"{served[0]} needs its address; set server.url, as in http://127.0.0.1:8000/v1"
            )
        skipped = {} if skipped is None else skipped
        settings = make_settings(config.task, config.seed, config.prompt, skipped)
        limit = config.task.problems
        if config.report.accuracy == "forced_choice_accuracy" and not config.forced_choice:
            raise UsageError("report.accuracy is forced choice; set controls.forced_choice=True")
        sizes = {setting.name: Size.asked(config, setting) for setting in settings}
        for setting in settings:
            check_size(setting, sizes[setting.name])
        check_grouping(config.report.by, settings)
        shared = {
            k: v for k, v in by_field(config).items() if not k.startswith(UNMEASURED + _PATHS)
        }
        return cls(
            models=tuple(model for model in config.models if model not in served),
            served=served,
            server=config.server,
            backend=config.backend,
            tokenizer=config.tokenizer,
            dtype=config.dtype,
            settings=settings,
            sizes=sizes,
            is_whole_file=limit is None or sum(size.problems for size in sizes.values()) < limit,
            skipped={reason: len(places) for reason, places in skipped.items()},
            seed=config.seed,
            sampling=config.sampling,
            prompt=config.prompt,
            with_controls=config.controls.snr,
            keep_pooled=config.keep_pooled,
            chunk_prompts=config.chunk_prompts,
            helpers=config.helpers,
            follow_ups=(Intervention(config, settings),) if intervene else (),
            recorded=dataclasses.asdict(config),
            shared={"--mode": "intervene" if intervene else "run"} | shared,
        )

    def fixed(self, dtype: str | None) -> Json:
        """By config field: what all of a workdir's results share. Unset options are left out."""
        fixed: Json = {"seed": self.seed, "dtype": dtype}
        fixed |= {f"sampling.{k}": v for k, v in self.sampling.values().items()}
        del fixed["sampling.max_new_tokens"]
        for name in ("design", "score", "pattern"):
            if (value := self.recorded["task"][name]) != getattr(TaskOptions, name):
                fixed[f"task.{name}"] = value
        options = vars(self.prompt) | {"template_kwargs": dict(self.prompt.template_kwargs) or ()}
        return fixed | {
            f"prompt.{k}": v for k, v in options.items() if v != getattr(PromptOptions, k)
        }

    def determinants(self, dtype: str) -> Json:
        """What all hosts must agree on before any work, the models' files and tokens aside."""
        problems = [checksum(repr(setting)) for setting in self.settings]
        found = {"the version of permsnr_jax": _version()} | self.shared
        return found | {"dtype": dtype, "the problems (task.file)": problems}

    def remark(self) -> None:
        for remark in filter(None, map(Setting.remark, self.settings)):
            log.info("%s", remark)

    def check(self, checkpoint: Checkpoint) -> None:
        """Refuses a model on its config files alone, which is quick."""
        checkpoint.announce()  # and refuses what is unsupported
        _ = checkpoint.lora
        resolve_sampling(self.sampling, checkpoint.generation_config)
        for follow_up in self.follow_ups:
            follow_up.check(checkpoint)

    def chat(self, checkpoint: Checkpoint, settings: Iterable[Setting]) -> Chat:
        """Encodes only the longest prompt of each setting, so that a refusal comes quickly."""
        chat = Chat(checkpoint).using(self.prompt.template_kwargs, self.prompt.chat)
        errors = []
        for setting in settings:
            if checkpoint.reads_sets and setting.items is Items.TOOLS:
                raise ModelError("its chat template lays out the tools; drop set: from its name")
            errors.append(_encode_longest(chat, setting))
        if all(errors) and (error := next(iter(errors), None)):
            raise error
        return chat


def _encode_longest(chat: Chat, setting: Setting) -> UnrenderableError | None:
    """Of the prompts that the template can show. Returns why, if it can show none."""
    error = None
    for problem in sorted(setting.problems, key=lambda problem: -problem.characters):
        try:
            chat.encode(
                [problem.messages(setting.orderings[0])], f"the longest prompt of {setting.name}"
            )
            return None
        except UnrenderableError as failure:
            error = error or failure
    return error


def check_size(setting: Setting, size: Size) -> None:
    check_counts(setting.name, size.problems, size.orderings)
    if size.forced_choice and not all(problem.choices for problem in setting.problems):
        raise UsageError('controls.forced_choice needs "choices" in every problem; add them')
    if "question" in size.poolings and not all(p.question or p.after for p in setting.problems):
        raise UsageError('the question pooling needs an "after" in every problem; add it')


def _version() -> str:
    """With a digest of the source: checkouts of two commits share a version number."""
    sources = sorted(Path(str(resources.files("permsnr_jax"))).rglob("*.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    return f"{__version__}+{digest[:8]}"
