"""A bar for the result in hand, which also says how far the study has come."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from tqdm import tqdm

_BURST_SECONDS = 0.5  # a batch's outcomes arrive within this time
_SAMPLE = 0.1  # share of the prompts that an estimate rests on, up to _ENOUGH
_ENOUGH = 200


class Progress:
    def __init__(self, results: int) -> None:
        self.results, self.finished = results, 0

    @contextlib.contextmanager
    def bar(self, label: str, prompts: int) -> Iterator[Callable[[], None]]:
        with _Bar(self, label, prompts) as bar:
            yield bar.advance


class _Bar(tqdm):
    """Times from the first batch's end, because compiling lies before it."""

    def __init__(self, study: Progress, label: str, prompts: int) -> None:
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
        shown, study, total = dict(super().format_dict), self._study, self.total or 1
        share = (study.finished + self.n / total) / study.results
        shown["postfix"] = f"study {share:.0%}, result {study.finished + 1} of {study.results}"
        if self.n < total:
            timed = self.n - self._before
            if timed >= min(_SAMPLE * total, _ENOUGH):
                shown["rate"] = timed / (time.monotonic() - self._first)
            else:
                shown["initial"] = self.n  # no rate, so no estimate
        return shown
