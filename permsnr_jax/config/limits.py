"""The largest input that is accepted. The paper's study is 100 problems by 50 orderings."""

import contextlib
import itertools
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from permsnr_jax.errors import UsageError

MAX_PROBLEMS = 100_000
MAX_ORDERINGS = 100_000
MAX_PROMPTS = 1_000_000  # in one setting
MAX_SHOTS = 100
MAX_STUDY_CHARACTERS = 2_000_000_000  # of all prompts together

MAX_FILE_BYTES = 256 << 20
MAX_RECORDS = 1_000_000  # that a sample is drawn from
MAX_JSON_VALUES = 20_000_000  # in a Parquet file, or a JSON file that is not JSON Lines
MAX_LINES = 1000  # in one problem
MAX_LABELS = 200  # distinct answers that serve as a file's choices
MAX_PROMPT_CHARACTERS = 200_000
MAX_ANSWER_CHARACTERS = 200
MAX_TEMPLATE_STEPS = 1_000_000


def check_counts(setting: str, problems: int, orderings: int) -> None:
    for field, count, limit in (
        ("task.problems", problems, MAX_PROBLEMS),
        ("task.orderings", orderings, MAX_ORDERINGS),
        ("task.problems x task.orderings", problems * orderings, MAX_PROMPTS),
    ):
        if count > limit:
            raise UsageError(
                f"{field} is {count:,} in {setting}, past the limit of {limit:,}; lower it"
            )


def check_characters(characters: int) -> None:
    if characters > MAX_STUDY_CHARACTERS:
        raise UsageError(
            f"the prompts have {characters:,} characters in all, past the limit of "
            f"{MAX_STUDY_CHARACTERS:,}; use fewer problems, orderings or settings"
        )


@contextlib.contextmanager
def limited_template_steps() -> Iterator[None]:
    """Ends a Jinja template that loops on and on, which its sandbox allows."""
    steps = itertools.count()
    earlier = sys.gettrace()

    def count(frame: FrameType, *_: object) -> Any:
        if frame.f_code.co_filename != "<template>":
            return None
        if next(steps) > MAX_TEMPLATE_STEPS:
            raise ValueError(f"it loops for over {MAX_TEMPLATE_STEPS:,} steps")
        return count

    sys.settrace(count)
    try:
        yield
    finally:
        sys.settrace(earlier)
