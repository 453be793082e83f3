"""A bar for the work in hand, which also says how far the study has come."""

import sys
import time
from typing import Any

from tqdm import tqdm

_BURST_SECONDS = 0.5  # a batch's outcomes arrive within this time
_SAMPLE = 0.1  # share of the prompts that an estimate rests on, up to _ENOUGH
_ENOUGH = 200
_FORMAT = "{l_bar}{bar}| {counts} [{elapsed}<{remaining}{postfix}]"


class Bar(tqdm):
    """Times from the first batch's end, because compiling lies before it.

    Reading a prompt moves it half of that prompt's way, and the response's tokens the other half.
    It has no label, because a terminal cuts off the end of a long line, and with it the figures.
    """

    def __init__(self, prompts: int, study: tuple[float, float], limit: int = 0) -> None:
        """`study` is how much of it is done, before and after. `limit` is of new tokens."""
        self._study, self._first, self._before, self._limit = study, 0.0, 0, max(limit, 1)
        self._read = self._tokens = self._unfinished = 0
        self._first_tokens, self._reached = (0.0, 0), 0.0
        options: dict[str, Any] = {"smoothing": 0, "mininterval": 0.5, "miniters": 0}
        super().__init__(total=prompts, bar_format=_FORMAT, **options)

    def advance(self, tokens: int = 0) -> None:
        """A prompt is done, with a response of so many tokens."""
        self._first = self._first or time.monotonic()
        self._before += time.monotonic() - self._first < _BURST_SECONDS
        self._unfinished = max(self._unfinished - tokens, 0)
        self._show(1)

    def work(self, prompts: int, tokens: int) -> None:
        """So many more prompts are read, and tokens sampled."""
        if tokens and not self._tokens:
            self._first_tokens = time.monotonic(), tokens
        self._read, self._tokens = self._read + prompts, self._tokens + tokens
        self._unfinished += tokens
        self._show(0)

    def _show(self, done: int) -> None:
        if not sys.stderr.isatty():  # in a log file, each refresh stays
            self.mininterval = min(2 + (time.time() - self.start_t) / 5, 30)
        self.update(done)

    @property
    def format_dict(self) -> Any:
        shown, (before, after), total = dict(super().format_dict), self._study, self.total or 1
        reached = (max(self._read, self.n) + self.n + self._unfinished / self._limit) / 2
        shown["n"] = self._reached = min(max(reached, self._reached), total)
        shown["counts"] = f"{self.n}/{total} prompts"
        shown["postfix"] = f"study {before + (after - before) * self._reached / total:.0%}"
        began, earlier = self._first_tokens
        if self._tokens > earlier:
            rate = (self._tokens - earlier) / max(time.monotonic() - began, 1e-3)
            shown["counts"] += f", {rate:,.{0 if rate > 10 else 1}f} tokens/s"
        if self.n < total:
            timed = self.n - self._before
            if timed >= min(_SAMPLE * total, _ENOUGH):
                shown["rate"] = timed / (time.monotonic() - self._first)
                shown["counts"] += "" if self._tokens else f" at {shown['rate']:.3g}/s"
            else:
                shown["initial"] = shown["n"]  # no rate, so no estimate
        return shown
