"""From a config's task fields to settings."""

import functools
import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from permsnr_jax.config.fields import PromptOptions, TaskOptions
from permsnr_jax.config.limits import MAX_LINES, MAX_PROBLEMS, check_characters, check_counts
from permsnr_jax.errors import UsageError
from permsnr_jax.tasks import composition, deduction, orderings
from permsnr_jax.tasks.designs import DESIGNS, Layout
from permsnr_jax.tasks.draws import drawn_examples, drawn_order
from permsnr_jax.tasks.items import Items
from permsnr_jax.tasks.problem import Problem, Setting
from permsnr_jax.tasks.problem_file import Skipped, read_problems
from permsnr_jax.tasks.sources import stem_of
from permsnr_jax.tasks.wording import Wording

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
    """A file's records that are left out are added to `skipped`."""
    prompt = prompt or PromptOptions()
    if task.kind not in _MAKERS:
        raise UsageError(f"task.kind is {task.kind!r}; use one of {', '.join(_MAKERS)}")
    if task.kind == "fixed_functions" and not DESIGNS[task.design].shuffles_freely:
        raise UsageError("task.kind=fixed_functions has its own orderings; drop task.design")
    if task.file:
        return _from_file(task, task.file, seed, prompt, skipped)
    pairs = dict.fromkeys(task.settings)
    count = task.problems or _GENERATED
    characters = 0
    for depth, distractors in pairs:
        name = f"d{depth}m{distractors}"
        check_counts(name, count, task.orderings)
        if (lines := depth * (distractors + 1)) > MAX_LINES:
            raise UsageError(
                f"task.settings gives {name} {lines:,} lines, past the limit of {MAX_LINES:,}; "
                "lower the depth or the distractors"
            )
        (example,) = _generated(task, depth, distractors, seed, prompt, 1)
        characters += example.characters * count * task.orderings
    check_characters(characters)
    settings = []
    for depth, distractors in pairs:
        name = f"d{depth}m{distractors}" + ("" if task.kind == "composition" else f"-{task.kind}")
        problems = _generated(task, depth, distractors, seed, prompt, count)
        kinds = depth if task.kind == "fixed_functions" and task.reorder != "shots" else 1
        settings.append(_setting(name, problems, task, task.orderings, seed, kinds))
    return settings


def without_line_count(setting: str) -> str:
    """The name that all of one file's settings share."""
    return re.sub(r"(-fixed)?-\d+lines(?=(_seed\d+)?(@.*)?$)", "", setting)


def _generated(
    task: TaskOptions, depth: int, distractors: int, seed: int, prompt: PromptOptions, count: int
) -> list[Problem]:
    wording = Wording(task, prompt)

    def made(use: str, index: int) -> Problem:
        # The variants get the same values as the paper's task, so that they pair with it.
        problem = _MAKERS[task.kind](
            depth, distractors, f"{seed}/d{depth}m{distractors}/{use}/{index}"
        )
        problem = replace(problem, system="") if wording.has_template else problem
        return wording.framed(
            problem, {"before": problem.before, "after": problem.after}, problem.lines
        )

    examples = [made("example", index) for index in range(prompt.shots)]
    return wording.finished([made("problem", index) for index in range(count)], examples)


def _setting(
    name: str, problems: Sequence[Problem], task: TaskOptions, size: int, seed: int, kinds: int = 1
) -> Setting:
    """A setting with the design's bank of at most `size` orderings."""
    first = problems[0]
    design = DESIGNS[task.design]
    needed = {len(problem.needed) for problem in problems}
    if (design.arranges_needed and len(needed) > 1) or (design.places_needed and needed == {0}):
        raise UsageError(
            f"task.design={design.name} needs equally many needed items in each problem of {name}; "
            "name them with the role needed in task.columns, or use another design"
        )
    chains = len(first.lines) // len(first.needed) if first.items is Items.RULES else 1
    layout = Layout(len(first.lines), len(first.needed), chains, kinds)
    setting = Setting(name, tuple(problems), (), design, task.score, pattern=task.pattern)
    if design.is_paired:
        pairs = range(max(setting.samples) + 1)
        banks = tuple(design.bank(layout, size, f"{seed}/{pair}") for pair in pairs)
        return replace(setting, orderings=banks[0], banks=banks)
    bank = design.bank(layout, size, seed)
    if design.varies_tau and len(bank) < size:
        log.info("%s has %d orderings, to keep the taus in balance", name, len(bank))
    return replace(setting, orderings=bank)


def _file_problems(
    task: TaskOptions, file: str, seed: int, prompt: PromptOptions, skipped: Skipped | None
) -> list[Problem]:
    """A whole file keeps its order, unless the design pairs problems: pairs must be random."""
    problems = candidates = read_problems(file, task, skipped, prompt)
    if task.shots_file:
        candidates = read_problems(task.shots_file, replace(task, answers_file=None), prompt=prompt)
    if prompt.shots and candidates[0].answer is None:
        raise UsageError("a worked example needs its key, and the file has none; drop prompt.shots")
    examples = drawn_examples(candidates, prompt.shots, seed)
    shown = {example.digest for example in examples}
    count = len(problems)
    problems = [problem for problem in problems if problem.digest not in shown]
    if not problems:
        raise UsageError(f"prompt.shots takes all {count} problems of {file}; lower it")
    if task.shots_file and len(problems) < count:
        log.warning("%s: skipped %d record(s) that are examples too", file, count - len(problems))
    wanted = task.problems or len(problems)
    if wanted > len(problems):
        log.info("%s holds only %d problems: all are used", file, len(problems))
    if wanted < len(problems) or DESIGNS[task.design].is_paired:
        problems = [problems[index] for index in drawn_order(problems, seed)[:wanted]]
    if len(problems) > MAX_PROBLEMS:
        raise UsageError(
            f"{file} is past the limit of {MAX_PROBLEMS:,} problems; set task.problems to draw "
            "a sample"
        )
    return Wording(task, prompt).finished(problems, examples)


def _from_file(
    task: TaskOptions, file: str, seed: int, prompt: PromptOptions, skipped: Skipped | None
) -> list[Setting]:
    groups: dict[tuple[bool, int], list[Problem]] = {}
    for problem in _file_problems(task, file, seed, prompt, skipped):
        groups.setdefault((problem.items is Items.FIXED_OPTIONS, len(problem.lines)), []).append(
            problem
        )
    stem = re.sub(r'[\\/:*?"<>|\x00-\x1f]', "_", stem_of(file)).lstrip(".") or "problems"
    if stem.lower() in _RESERVED or stem.lower().endswith((".json", ".csv", ".html")):
        stem += "-problems"
    counts = {}
    design = DESIGNS[task.design]
    for (pinned, lines), group in groups.items():
        most = orderings.count_orderings(lines) if design.is_drawn else lines
        counts[pinned, lines] = 1 if pinned else min(task.orderings, most)
        check_counts(file, len(group), counts[pinned, lines])
    check_characters(
        sum(p.characters * counts[key] for key, group in groups.items() for p in group)
    )
    settings = []
    has_several = sum(not pinned for pinned, _ in groups) > 1
    for (pinned, lines), group in sorted(groups.items()):
        name = f"{stem}-{lines}lines" if has_several else stem
        name = f"{stem}-fixed-{lines}lines" if pinned else name
        size = counts[pinned, lines]
        if size < task.orderings and not pinned and (design.is_drawn or design.places_needed):
            log.info("%s: %d lines have only %d orderings: all are used", name, lines, size)
        settings.append(_setting(name, group, task, size, seed))
    if has_several:
        sizes = ", ".join(f"{s.name} ({len(s.problems)} problems)" for s in settings)
        log.info("problems with different line counts are separate settings: %s", sizes)
    return settings
