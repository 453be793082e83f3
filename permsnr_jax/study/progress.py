"""A bar for the work in hand, which also says how far the study has come."""

import sys
import time
from typing import Any

from tqdm import tqdm

_BURST_SECONDS = 0.5  # a batch's outcomes arrive within this time
_SAMPLE = 0.1  # share of the prompts that an estimate rests on, up to _ENOUGH
_ENOUGH = 200


class Bar(tqdm):
    """Times from the first batch's end, because compiling lies before it."""

    def __init__(self, label: str, prompts: int, study: tuple[float, float]) -> None:
        """`study` is how much of it is done, before these prompts and after them."""
        self._study, self._first, self._before = study, 0.0, 0
        interval = 0.5 if sys.stderr.isatty() else 30  # in a log file, each refresh is a line
        options: dict[str, Any] = {"smoothing": 0, "mininterval": interval, "miniters": 1}
        super().__init__(total=prompts, desc=label, unit=" prompts", **options)

    def advance(self) -> None:
        self._first = self._first or time.monotonic()
        self._before += time.monotonic() - self._first < _BURST_SECONDS
        self.update()

    @property
    def format_dict(self) -> Any:
        shown, (before, after), total = dict(super().format_dict), self._study, self.total or 1
        shown["postfix"] = f"study {before + (after - before) * self.n / total:.0%}"
        if self.n < total:
            timed = self.n - self._before
            if timed >= min(_SAMPLE * total, _ENOUGH):
                shown["rate"] = timed / (time.monotonic() - self._first)
            else:
                shown["initial"] = self.n  # no rate, so no estimate
        return shown
