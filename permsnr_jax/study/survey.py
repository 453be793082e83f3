"""Host 0's first steps: it claims the workdir, tidies it, and finds out what is missing."""

import contextlib
import logging
import uuid
from collections.abc import Callable, Container, Iterable, Iterator
from concurrent.futures import Executor, Future

from permsnr_jax.backend import Backend
from permsnr_jax.errors import ModelError, UsageError
from permsnr_jax.models.chat import Chat, UnreadablePromptError, check_keywords
from permsnr_jax.models.checkpoint import Checkpoint
from permsnr_jax.models.sources import distinct_models, is_on_hub
from permsnr_jax.study.protocol import Assignment, Inspect
from permsnr_jax.study.study import Study, check_size
from permsnr_jax.study.target import Gap, Target
from permsnr_jax.tasks.problem import Setting
from permsnr_jax.tasks.settings import without_line_count
from permsnr_jax.workdir.admission import admit
from permsnr_jax.workdir.reading import Workdir, identity
from permsnr_jax.workdir.refresh import refresh
from permsnr_jax.workdir.store import Store

log = logging.getLogger(__name__)

Locate = Callable[[Iterable[str]], dict[str, Future[Checkpoint]]]


def refuse_long_prompts(study: Study, workdir: Workdir, locate: Locate, helper: Executor) -> None:
    """Before anything is written: new prompts that no model can read are bad input."""
    new = [s for s in study.settings if workdir.manifest.settings.get(s.name) != identity(s)]
    refusals = []
    for model, found in locate(distinct_models(study.models) if new else ()).items():
        try:
            helper.submit(study.chat, found.result(), new).result()
            return
        except UnreadablePromptError as error:
            refusals.append(f"{model}: {error}")
        except Exception:  # it is reported when the model's turn comes
            log.debug("%s cannot be asked", model, exc_info=True)
    if refusals and not study.served:
        raise UsageError(f"no model can read these prompts. For {refusals[0]}")


def refuse_unread_keywords(
    study: Study, workdir: Workdir, locate: Locate, helper: Executor
) -> None:
    """Where a workdir has results with these keywords, one of its earlier models may read them."""
    if study.prompt.template_kwargs and not (study.served or workdir.holds_work()):
        located = locate(distinct_models(study.models)).values()
        checkpoints = [found.result() for found in located if not found.exception()]
        helper.submit(_check_keywords, study, checkpoints).result()


def _check_keywords(study: Study, checkpoints: list[Checkpoint]) -> None:
    def chats() -> Iterator[Chat]:
        for checkpoint in checkpoints:
            with contextlib.suppress(ModelError, OSError):  # reported when its turn comes
                yield study.chat(checkpoint, [])

    check_keywords(study.prompt.template_kwargs, chats())


def claim(study: Study, store: Store, backend: Backend) -> None:
    """Stores what was asked for, or more where a finished result is larger."""
    fixed = study.fixed(backend.dtype or store.manifest.fixed.get("dtype"))
    sizes = {}
    kept = []
    admitted = admit(store, fixed, study.settings, study.is_whole_file)
    for model in map(store.recorded_name, distinct_models(study.models)):
        is_torch = store.backend_of(model) == "transformers"
        for field, wanted, word, stored in (
            ("backend", study.backend, "from", store.backend_of(model)),
            ("dtype", study.dtype, "in", is_torch and store.dtype_of(model)),
        ):
            if stored and wanted not in ("auto", stored):
                raise UsageError(
                    f"{field} is {wanted}, but {store.path} holds results of {model} {word} "
                    f"{stored}; use {field}=auto, or another --workdir"
                )
    for wanted_size, setting in zip(study.sizes.values(), admitted.settings, strict=True):
        finished = store.finished_size(setting.name)
        size = sizes[setting.name] = wanted_size | (finished or wanted_size)
        check_size(setting.first(size.problems, size.orderings), size)
        kept += [
            (setting.name, k, v) for k, v in size.fields().items() if v != wanted_size.fields()[k]
        ]
    about = {"fixed": fixed, "config": study.recorded, "run": uuid.uuid4().hex, "seconds": {}}
    file = without_line_count(admitted.settings[0].name)
    skipped = store.manifest.skipped | {file: study.skipped}
    about["skipped"] = {name: reasons for name, reasons in skipped.items() if reasons}
    store.claim(admitted, sizes, **about, **backend.describe())
    backend.announce()
    for name, field, value in kept:
        log.warning(
            "%s keeps %s = %s, which it has finished; for less, use another --workdir",
            *(name, field, value),
        )
    refresh(store, study.with_controls, stale_only=True)
    study.remark()


def unfinished(
    study: Study, store: Store, skipped: Container[str]
) -> list[tuple[Inspect, list[Setting]]]:
    """Sweeps every result. Returns the models to look at, each with the settings that it lacks."""
    sizes = store.manifest.sizes
    found = []
    finished = 0
    settings = [store.setting(n).first(size.problems, size.orderings) for n, size in sizes.items()]
    sources = {store.recorded_name(name): name for name in distinct_models(study.models)}
    for model, source in sources.items():
        missing = settings
        if model in store.manifest.models:
            missing = [s for s in settings if not _tidy(study, store, Target.of(store, model, s))]
        finished += len(settings) - len(missing)
        if (missing or not is_on_hub(source)) and model not in skipped:
            stored_backend = store.backend_of(model)
            inspect = Inspect(
                model=model,
                source=source,
                backend=stored_backend or study.backend,
                has_work=bool(stored_backend),
                is_finished=not missing,
            )
            found.append((inspect, missing))
    if finished:
        log.info("reusing %d of %d results whole", finished, len(sources) * len(settings))
    return found


def _tidy(study: Study, store: Store, target: Target) -> bool:
    """Removes damage, and states that are not to be kept. Returns whether nothing is lacking."""
    writer = store.writer(target.folder)
    is_done = target.is_final(writer.sweep())
    for follow_up in study.follow_ups:
        final = [
            edited.is_final(store.writer(edited.folder).sweep())
            for edited in follow_up.targets(target)
        ]
        is_done = is_done and all(final) and follow_up.is_concluded(target)
    if is_done and not study.keep_pooled and (summary := target.folder.summary()):
        writer.drop_states(summary)
    return is_done


def take_stock(
    study: Study, store: Store, model: str, checkpoint: Checkpoint, settings: list[Setting]
) -> tuple[Assignment, list[Target]]:
    targets = [Target.of(store, model, setting) for setting in settings]
    earlier = store.run_of(model)
    gaps = []
    for target in targets:
        store.writer(target.folder).recover_rows()
        store.writer(target.folder.repeats).sweep()
        gaps.append(target.gaps(checkpoint))
        if any(target.folder.chunks.records()):
            _say_what_is_reused(model, target, gaps[-1])
        gaps[-1] += target.repeats(target.folder.run() or earlier).gaps(checkpoint)
    assignment = Assignment(
        model=model,
        has_work=store.holds_work(model),
        dtype=store.dtype_of(model),
        centred=bool(earlier.centred) if earlier else not store.holds_work(model),
        rounding=earlier.rounding if earlier else None,
        sizes={target.setting.name: target.size for target in targets},
        vectors=[sum(len(gap.poolings) for gap in target_gaps) for target_gaps in gaps],
        needs_weights=any(gaps) or bool(study.follow_ups),
    )
    return assignment, targets


def _say_what_is_reused(model: str, target: Target, gaps: list[Gap]) -> None:
    problems = len(target.problems)
    missing = {
        "pooled states": sum(bool(gap.poolings) for gap in gaps),
        "forced choice": sum(gap.choices for gap in gaps),
        "a response": sum(gap.response == [] for gap in gaps),
        "the rest of a cut-off response": sum(bool(gap.response) for gap in gaps),
    }
    log.info(
        "resuming %s in %s: %d of %d problems are done; of %d prompts, %s; all else is reused",
        *(model, target.setting.name, problems - len({gap.prompt[0] for gap in gaps}), problems),
        problems * target.size.orderings,
        ", ".join(f"{n} lack {what}" for what, n in missing.items() if n) or "none lacks anything",
    )
