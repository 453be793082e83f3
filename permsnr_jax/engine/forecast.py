"""How long responses go on, judged by those seen so far."""

import numpy as np

_LEAST_HORIZON = 1024  # tokens
_TIMES = 48


class Forecast:
    """Kaplan and Meier's estimate, so responses that still run count too.

    Until some have stopped, every response is expected to reach its limit.
    """

    def __init__(self) -> None:
        self._reached = np.zeros(1)  # by length: how many ended there
        self._stopped = np.zeros(1)  # and how many of those ended before their limit

    def record(self, length: int, has_stopped: bool) -> None:
        self._extend(length)
        self._reached[length] += 1
        self._stopped[length] += has_stopped

    def times(self, ages: np.ndarray, limit: int) -> np.ndarray:
        """The counts of further tokens to look ahead to. A limit far beyond all seen is ignored."""
        horizon = min(limit, max(_LEAST_HORIZON, 2 * len(self._reached), 2 * ages.max(initial=0)))
        return np.unique([0, *np.geomspace(1, horizon, _TIMES).round().astype(int)])

    def still_running(self, ages: np.ndarray, times: np.ndarray) -> np.ndarray:
        """[responses, times]: the chance that each goes on for more than so many further tokens."""
        self._extend(ages.max(initial=0))
        ended_here = self._reached + np.bincount(ages, minlength=len(self._reached))
        came_so_far = ended_here[::-1].cumsum()[::-1]
        going_on = np.cumprod(1 - self._stopped / (came_so_far + 1))  # never quite 0
        return going_on.take(ages[:, None] + times, mode="clip") / going_on[ages, None]

    def _extend(self, length: int) -> None:
        if (lacking := length + 1 - len(self._reached)) > 0:
            self._reached = np.pad(self._reached, (0, lacking))
            self._stopped = np.pad(self._stopped, (0, lacking))
