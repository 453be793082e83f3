"""What the seed draws from a file. The order of the file's records plays no part in it."""

import hashlib
import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Sequence

from permsnr_jax.tasks.items import Items
from permsnr_jax.tasks.orderings import shuffled
from permsnr_jax.tasks.problem import Problem, Setting, numbered
from permsnr_jax.tasks.text_answers import comparable

_FEWEST_PAIRS = 100  # enough to detect an effect on one problem in twenty, on a steady server


def drawn_order(problems: Sequence[Problem], seed: int) -> list[int]:
    """Indices, shuffled by a hash of each problem's content. Any prefix is a random sample."""
    copies = Counter[str]()
    lots = {}
    # Problems with one digest may still differ in their key, or in the order of their lines.
    for index, problem in sorted(enumerate(problems), key=lambda pair: repr(pair[1].content())):
        copies[problem.digest] += 1
        lots[index] = _lot(seed, problem.digest, copies[problem.digest])
    return sorted(lots, key=lots.__getitem__)


def drawn_examples(candidates: Sequence[Problem], count: int, seed: int) -> list[Problem]:
    """Draws `count` examples for each heading, with the labels taking turns."""
    by_heading = defaultdict(list)
    seen = Counter[object]()
    for rank, index in enumerate(drawn_order(candidates, seed) if count else ()):
        example = candidates[index]
        label = example.heading, comparable(example.answer)
        by_heading[example.heading].append((seen[label], rank, index))
        seen[label] += 1
    examples = []
    for turns in by_heading.values():
        chosen = [index for *_, index in sorted(turns)[:count]]
        # If all are used, keep the order that the file's author chose, as in MMLU's dev files.
        examples += [candidates[i] for i in (chosen if len(turns) > count else sorted(chosen))]
    return examples


def drawn_stories(setting: Setting, seed: int) -> tuple[int, ...]:
    """The setting's stories, numbered as they are drawn. Generated ones are random already."""
    if setting.items is Items.RULES:
        return setting.stories
    return _renumbered(setting, setting.stories, seed)


def drawn_samples(setting: Setting, seed: int) -> tuple[int, ...]:
    """The same for `Setting.samples`."""
    return _renumbered(setting, setting.samples, seed)


def _renumbered(setting: Setting, groups: Sequence[int], seed: int) -> tuple[int, ...]:
    lots = (_lot(seed, problem.premises()) for problem in setting.problems)
    drawn = [group for _, group in sorted(zip(lots, groups, strict=True))]
    numbers = dict(zip(drawn, numbered(drawn), strict=True))
    return tuple(numbers[group] for group in groups)


def repeated_prompts(setting: Setting, seed: int) -> list[tuple[int, int]]:
    """The problems and orderings that are measured twice, in pairs from one problem."""
    problems, orderings = len(setting.problems), len(setting.orderings)
    pairs = max(_FEWEST_PAIRS, problems * orderings // 40)
    drawn = shuffled(problems, f"{seed}/repeats")[:pairs]
    order = {problem: shuffled(orderings, f"{seed}/repeats/{problem}") for problem in drawn}
    turns = itertools.product(range(0, orderings - 1, 2), drawn)
    return [
        (problem, ordering)
        for start, problem in itertools.islice(turns, pairs)
        for ordering in order[problem][start : start + 2]
    ]


def _lot(*parts: object) -> bytes:
    return hashlib.sha256(json.dumps(parts).encode()).digest()
