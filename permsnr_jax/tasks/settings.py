"""From a config's task fields to settings."""

import functools
import logging
import re
from collections.abc import Callable
from dataclasses import replace

from permsnr_jax.config.fields import PromptOptions, TaskOptions
from permsnr_jax.config.limits import MAX_LINES, MAX_PROBLEMS, check_characters, check_counts
from permsnr_jax.errors import UsageError
from permsnr_jax.tasks import composition, deduction
from permsnr_jax.tasks.orderings import count_orderings, ordering_bank
from permsnr_jax.tasks.problem import Problem, Setting, paragraphs
from permsnr_jax.tasks.problem_file import Skipped, read_problems
from permsnr_jax.tasks.records import unzipped_name

log = logging.getLogger(__name__)

_MAKERS: dict[str, Callable[[int, int, str], Problem]] = {
    "composition": composition.make_problem,
    "question_first": functools.partial(composition.make_problem, question_first=True),
    "fixed_functions": composition.make_problem,
    "deduction": deduction.make_problem,
}
_GENERATED = 100  # problems, as in the paper
# Folders that a workdir uses for other things.
_RESERVED = ("figures", "tables", "converted", "combined", "trace")


def make_settings(
    task: TaskOptions,
    seed: int,
    prompt: PromptOptions | None = None,
    skipped: Skipped | None = None,
) -> list[Setting]:
    """`skipped` is told of a file's records that are left out."""
    prompt = prompt or PromptOptions()
    if task.kind not in _MAKERS:
        raise UsageError(f"task.kind is {task.kind!r}; use one of {', '.join(_MAKERS)}")
    if task.file:
        return _from_file(task, task.file, seed, prompt, skipped)
    pairs, count, characters = dict.fromkeys(task.settings), task.problems or _GENERATED, 0
    for depth, distractors in pairs:
        name = f"d{depth}m{distractors}"
        check_counts(name, count, task.orderings)
        if (lines := depth * (distractors + 1)) > MAX_LINES:
            raise UsageError(
                f"task.settings gives {name} {lines:,} lines, past the limit of {MAX_LINES:,}; "
                "lower the depth or the distractors"
            )
        example = _MAKERS[task.kind](depth, distractors, name)
        worded = _worded([example], [example] * prompt.shots, task, prompt)[0]
        characters += worded.characters * count * task.orderings
    check_characters(characters)
    return [_generated(task, *pair, seed, prompt) for pair in pairs]


def without_line_count(setting: str) -> str:
    """The name that all of one file's settings share."""
    return re.sub(r"-\d+lines(?=$|_seed\d+$)", "", setting)


def _generated(
    task: TaskOptions, depth: int, distractors: int, seed: int, prompt: PromptOptions
) -> Setting:
    name = f"d{depth}m{distractors}"
    # The variants get the same values as the paper's task, so that they pair with it.
    made = (
        [_MAKERS[task.kind](depth, distractors, f"{seed}/{name}/{use}/{i}") for i in range(count)]
        for use, count in (("problem", task.problems or _GENERATED), ("example", prompt.shots))
    )
    problems = tuple(_worded(next(made), next(made), task, prompt))
    kinds = depth if task.kind == "fixed_functions" else 1
    bank = ordering_bank(len(problems[0].lines), task.orderings, seed, kinds)
    return Setting(name if task.kind == "composition" else f"{name}-{task.kind}", problems, bank)


def _worded(
    problems: list[Problem], examples: list[Problem], task: TaskOptions, prompt: PromptOptions
) -> list[Problem]:
    if (task.separator, prompt.system, prompt.suffix, examples) == ("\n", None, "", []):
        return problems

    def worded(problem: Problem, shown: list[str]) -> Problem:
        return replace(
            problem,
            system=problem.system if prompt.system is None else prompt.system,
            before=paragraphs(*shown, problem.before),
            after=paragraphs(problem.after, prompt.suffix),
            question=problem.question or (problem.after if prompt.suffix else ""),
            separator=task.separator,
        )

    def solved(example: Problem) -> str:
        steps = [example.lines[index] for index in example.needed] or [example.working]
        solution = "\n".join(filter(None, [*steps, f"Answer: {example.answer}"]))
        return paragraphs(example.user_text(tuple(range(len(example.lines)))), solution)

    shown = [solved(worded(example, [])) for example in examples]
    check_characters(len(problems) * (sum(map(len, shown)) + len(prompt.suffix)))
    return [worded(problem, shown) for problem in problems]


def _from_file(
    task: TaskOptions, file: str, seed: int, prompt: PromptOptions, skipped: Skipped | None
) -> list[Setting]:
    most = min(task.problems or MAX_PROBLEMS + 1, MAX_PROBLEMS + 1)
    problems = read_problems(file, task, most + prompt.shots, skipped)
    examples, problems = problems[: prompt.shots], problems[prompt.shots :]
    if not problems:
        raise UsageError(f"prompt.shots takes all {len(examples)} problems of {file}; lower it")
    if task.problems and len(problems) < most:
        log.info("%s holds only %d problems: all are used", file, len(problems))
    if len(problems) > MAX_PROBLEMS:
        raise UsageError(
            f"{file} is past the limit of {MAX_PROBLEMS:,} problems; set task.problems to use "
            "the first so many"
        )
    by_length: dict[int, list[Problem]] = {}
    problems = _worded(problems, examples, task, prompt)
    for problem in problems:
        by_length.setdefault(len(problem.lines), []).append(problem)
    stem = re.sub(r'[\\/:*?"<>|\x00-\x1f]', "_", unzipped_name(file).stem).lstrip(".") or "problems"
    if stem.lower() in _RESERVED or stem.lower().endswith((".json", ".csv", ".html")):
        stem += "-problems"
    counts = {lines: min(task.orderings, count_orderings(lines)) for lines in by_length}
    for lines, group in by_length.items():
        check_counts(file, len(group), counts[lines])
    check_characters(sum(p.characters * counts[len(p.lines)] for p in problems))
    settings = []
    for lines, group in sorted(by_length.items()):
        name = stem if len(by_length) == 1 else f"{stem}-{lines}lines"
        if (size := counts[lines]) < task.orderings:
            log.info("%s: %d lines have only %d orderings: all are used", name, lines, size)
        settings.append(Setting(name, tuple(group), ordering_bank(lines, size, seed)))
    if len(settings) > 1:
        sizes = ", ".join(f"{s.name} ({len(s.problems)} problems)" for s in settings)
        log.info("problems with different line counts are separate settings: %s", sizes)
    return settings
