"""Which responses run on one copy of the weights. It sees lengths, never tokens or devices."""

import collections
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from permsnr_jax.engine.forecast import Forecast
from permsnr_jax.engine.page_table import PageTable

# Nothing starts or resumes unless a page stays free for every so many responses that are running.
_ROWS_PER_SPARE_PAGE = 8


@dataclass
class Response:
    index: int  # of the prompt
    start: int  # the prompt's positions in its pages: past the common prefix, before the last token
    limit: int  # most tokens to sample
    scheduled: int = 0  # tokens that rounds have been planned for


@dataclass
class Round:
    """What the device does next, in the order of these fields."""

    paused: dict[int, list[int]] = field(default_factory=dict)  # pages to save, by prompt
    resumed: dict[int, list[int]] = field(default_factory=dict)  # pages to restore
    rows: list[tuple[int, int, int]] = field(default_factory=list)  # prompt, first step, steps


class Scheduler:
    """The oldest response always runs, so all finish if the pool holds the longest one."""

    def __init__(
        self, table: PageTable, page: int, slots: int, steps: int, overbooks: bool = False
    ) -> None:
        self._overbooks = overbooks
        self._forecast = Forecast()
        self._capacity = table.free
        self.table = table
        self._page = page
        self._slots = slots
        self._steps = steps
        self._running: dict[int, Response] = {}  # oldest first
        self._paused: collections.OrderedDict[int, Response] = collections.OrderedDict()

    @property
    def idle(self) -> bool:
        return not (self._running or self._paused)

    def room(self, largest: Response) -> int:
        """How many responses of this size could start now. None does while another is paused."""
        now = 0 if self._paused else self._fitting(itertools.repeat(largest))
        return now if self._overbooks or not now else min(now, self._room_to_grow(largest))

    def admit(self, response: Response) -> list[int]:
        """Returns the pages that the prompt's keys and values go to."""
        self._running[response.index] = response
        return self.table.grow(response.index, self._needs(response))

    def finish(self, index: int) -> None:
        """The response may have been paused, or have reached its limit, since its last token."""
        if response := self._running.pop(index, None) or self._paused.pop(index, None):
            self._forecast.record(response.scheduled, response.scheduled < response.limit)
        self.table.release(index)

    def plan(self) -> Round:
        planned = Round()
        for index, response in list(self._running.items()):
            while index in self._running and self._lacks(response) > self.table.free:
                youngest, paused = self._running.popitem()
                self._paused[youngest] = paused
                self._paused.move_to_end(youngest, last=False)
                planned.paused[youngest] = self.table.release(youngest)
            if index in self._running:
                self.table.grow(index, self._needs(response))
        for _ in range(0 if planned.paused else self._fitting(self._paused.values())):
            index, response = self._paused.popitem(last=False)
            planned.resumed[index] = self.admit(response)
        for index, response in self._running.items():
            steps = min(self._steps, response.limit - response.scheduled)
            planned.rows.append((index, response.scheduled, steps))
        return planned

    def dispatched(self, planned: Round) -> None:
        """Advances the responses, and releases the pages of those that reach their limit.

        The device runs calls in order, so a page can be reassigned before its last read is done.
        """
        for index, _, steps in planned.rows:
            response = self._running[index]
            response.scheduled += steps
            if response.scheduled == response.limit:
                self.finish(index)

    def _room_to_grow(self, new: Response) -> int:
        """How many could start, if the pages that all are expected to need must always fit."""
        responses = [(r.start, r.scheduled, r.limit) for r in (new, *self._running.values())]
        starts, ages, limits = np.array(responses).T[..., None]
        times = self._forecast.times(ages[:, 0], new.limit)
        # One that runs at the start of a stretch of time is charged what it needs at the end.
        running = self._forecast.still_running(ages[:, 0], times[:-1]) * (
            ages + times[:-1] < limits
        )
        positions = starts + np.minimum(ages + np.maximum(times[1:], self._steps), limits)
        pages = running * np.ceil(positions / self._page)
        room = (self._capacity - pages[1:].sum(0)) / pages[0]
        return max(int(room.min()), self.idle)

    def _needs(self, response: Response) -> int:
        """Pages that it must have by the end of the next round."""
        positions = response.start + min(response.scheduled + self._steps, response.limit)
        return -(-positions // self._page)

    def _lacks(self, response: Response) -> int:
        return self._needs(response) - len(self.table.owned[response.index])

    def _fitting(self, responses: Iterable[Response]) -> int:
        rows = len(self._running)
        free = self.table.free
        for response in responses:
            free -= self._needs(response)
            if rows == self._slots or free < rows // _ROWS_PER_SPARE_PAGE:
                break
            rows += 1
        return rows - len(self._running)
