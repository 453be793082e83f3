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
    """Its clock starts when the first batch ends, so that compile time is left out.

    Reading a prompt counts as half of its progress, and sampling the response as the other half.
    It has no label, because a terminal cuts off the end of a long line, and with it the figures.
    """

    def __init__(self, prompts: int, study: tuple[float, float], limit: int = 0) -> None:
        """`study` is the share of the study done before and after. `limit` is in new tokens."""
        self._study = study
        self._first = 0.0
        self._before = 0
        self._limit = max(limit, 1)
        self._read = self._tokens = self._unfinished = 0
        self._first_tokens = (0.0, 0)
        self._reached = 0.0
        options: dict[str, Any] = {"smoothing": 0, "mininterval": 0.5, "miniters": 0}
        super().__init__(total=prompts, bar_format=_FORMAT, **options)

    def advance(self, tokens: int = 0) -> None:
        """Counts one finished prompt, whose response has `tokens` tokens."""
        self._first = self._first or time.monotonic()
        self._before += time.monotonic() - self._first < _BURST_SECONDS
        self._unfinished = max(self._unfinished - tokens, 0)
        self._show(1)

    def work(self, prompts: int, tokens: int) -> None:
        """Counts further prompts that were read, and further tokens that were sampled."""
        if tokens and not self._tokens:
            self._first_tokens = time.monotonic(), tokens
        self._read += prompts
        self._tokens += tokens
        self._unfinished += tokens
        self._show(0)

    def _show(self, done: int) -> None:
        if not sys.stderr.isatty():  # in a log file, each refresh stays
            self.mininterval = min(2 + (time.time() - self.start_t) / 5, 30)
        self.update(done)

    @property
    def format_dict(self) -> Any:
        shown = dict(super().format_dict)
        before, after = self._study
        total = self.total or 1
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
