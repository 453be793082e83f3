"""--dry-run: all that can be checked without the devices. It writes no workdir."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from permsnr_jax.config.fields import Config
from permsnr_jax.models.chat import Chat, Messages, check_keywords
from permsnr_jax.models.checkpoint import Checkpoint
from permsnr_jax.models.sources import distinct_models, locate_all
from permsnr_jax.study.failures import Failures
from permsnr_jax.study.prompts import tokenise
from permsnr_jax.study.served import check_served, request_count
from permsnr_jax.study.study import Study
from permsnr_jax.tasks.problem import Setting, paragraphs
from permsnr_jax.tasks.problem_file import Skipped, skipped_lines

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a terminal would act on these


def check_inputs(config: Config, intervene: bool) -> dict[str, str]:
    """Returns the reason for each model that a run would skip."""
    skipped: Skipped = {}
    study = Study.of(config, intervene, skipped)
    failures = Failures()
    study.remark()
    settings = study.settings
    located = locate_all(distinct_models(study.models), study.tokenizer, study.backend)
    shown: list[str] = []
    chats: list[Chat] = []
    for model, found in located.items():
        with failures.skipping(model):
            study.check(checkpoint := found.result())
            chat = study.chat(checkpoint, settings)
            chats += [chat] if study.prompt.template_kwargs else []
            for setting in settings:
                _check_length(study, checkpoint, chat, setting)
            checkpoint.to_download()  # asks for the weights, and takes none
            shown = shown or [*_example(settings[0], f"as {model} reads it", chat.as_read)]
    check_keywords(study.prompt.template_kwargs, [] if study.served else chats)
    shown = shown or [*_example(settings[0], "before any chat template", _bare)]
    counts = ", ".join(f"{len(setting.problems)} in {setting.name}" for setting in settings)
    shown += [f"Problems used: {counts}.", *(f"Also {line}." for line in skipped_lines(skipped))]
    requests = sum(request_count(s, study.sizes[s.name], study.seed) for s in settings)
    for model in study.served:
        with failures.skipping(model):
            check_served(study)
            shown.append(
                f"{model} would get {requests:,} requests in a new workdir. None was sent."
            )
    print(_CONTROL.sub(lambda found: repr(found[0])[1:-1], "\n".join(shown)))
    count = len(located) + len(study.served)
    print(f"{count - len(failures.reasons)} of {count} models can run.")
    return failures.reasons


def _check_length(study: Study, checkpoint: Checkpoint, chat: Chat, setting: Setting) -> None:
    """The ordering changes a length by little, so all are tried only near the limit."""
    size = replace(study.sizes[setting.name], orderings=1)
    first = tokenise(study, checkpoint, chat, setting.first(size.problems, 1), size)
    if max(len(request.tokens) for request in first.requests) > checkpoint.outline.context / 2:
        tokenise(study, checkpoint, chat, setting)


def _bare(messages: Messages) -> str:
    return paragraphs(*(message["content"] for message in messages))


def _example(setting: Setting, how: str, render: Callable[[Messages], str]) -> Iterator[str]:
    for index, ordering in enumerate(setting.orderings[:2]):
        asked = setting.asked(0, index)
        key = " or ".join(map(asked.spelt_out, asked.right_answers))
        yield f"--- {setting.name}, problem 0, ordering {index}, {how} ---"
        yield render(setting.problems[0].messages(ordering))
        yield f"--- The key is {key}\n" if key else "--- It has no key\n"
