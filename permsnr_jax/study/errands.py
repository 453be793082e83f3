"""Requests to a server, many at once. A prompt that alone fails is told from a server that does."""

import collections
import zlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

from permsnr_jax.server.client import PROMPT_ERRORS
from permsnr_jax.server.model import Question
from permsnr_jax.tasks.problem import Problem, Setting
from permsnr_jax.tasks.status import Withheld
from permsnr_jax.workdir.chunks import PromptId, Row, withheld_row
from permsnr_jax.workdir.folder import ResultFolder


@dataclass(frozen=True, eq=False)
class Errand:
    """One request."""

    result: ResultFolder
    setting: Setting
    prompt: PromptId
    new_tokens: int  # 0 asks for the choices' scores
    is_repeat: bool = False

    @property
    def folder(self) -> ResultFolder:
        return self.result.repeats if self.is_repeat else self.result

    @property
    def problem(self) -> Problem:
        return self.setting.problems[self.prompt[0]]

    @property
    def place(self) -> str:
        return self.problem.place or f"problem {self.prompt[0]} of {self.setting.name}"

    def question(self, seed: int) -> Question:
        problem, ordering = self.prompt
        draw = zlib.crc32(repr((seed, self.prompt, self.is_repeat)).encode()) >> 1
        messages = self.problem.messages(self.setting.bank(problem)[ordering])
        choices = () if self.new_tokens else self.problem.choices
        return Question(messages, choices, self.new_tokens, draw)

    def withheld(self, reason: Withheld) -> Row:
        return withheld_row(self.prompt, len(self.problem.choices), reason.value)


Arrived = Sequence[tuple[Errand, Row]]


def ask_all(
    errands: Iterable[Errand],
    ask: Callable[[Errand], Row],
    keep: Callable[[Arrived], None],
    places: Callable[[], int],
    prove_alive: Callable[[], object],
) -> dict[Errand, BaseException]:
    """Returns those that failed although a later request succeeded.

    An answer is kept before the next request leaves, so a kill loses only those in flight. A
    failure holds its place until such a success, so the run soon ends if the server is down.
    """
    waiting = collections.deque(errands)
    in_flight: dict[Future[Row], tuple[Errand, int]] = {}  # with the failures before each left
    failed: dict[Errand, BaseException] = {}
    outlived = 0  # of those failures
    fatal: list[BaseException] = []
    with ThreadPoolExecutor(
        max(len(waiting), 1)
    ) as pool:  # it starts only the threads that it needs
        while in_flight or (not fatal and (waiting or outlived < len(failed))):
            free = 0 if fatal else places() - len(in_flight) - (len(failed) - outlived)
            for _ in range(min(free, len(waiting))):
                errand = waiting.popleft()
                in_flight[pool.submit(ask, errand)] = errand, len(failed)
            if not in_flight:
                prove_alive()
                outlived = len(failed)
                continue
            arrived = []
            for request in wait(in_flight, return_when=FIRST_COMPLETED).done:
                errand, failed_before = in_flight.pop(request)
                if (error := request.exception()) is None:
                    arrived.append((errand, request.result()))
                    outlived = max(outlived, failed_before)
                elif isinstance(error, PROMPT_ERRORS):
                    failed[errand] = error
                else:
                    fatal.append(error)
            keep(arrived)
    if fatal:
        raise fatal[0]
    return failed
