"""A Python process that runs functions for this one, and ends when this one does.

Pickle is safe here, because both ends of the pipes are our own code.
"""

import contextlib
import itertools
import logging
import os
import pickle
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from logging.handlers import QueueHandler
from types import SimpleNamespace
from typing import IO, Any

_CLOSED = (EOFError, OSError, ValueError, pickle.UnpicklingError)  # a pipe, maybe in mid-message


class EndedError(Exception):
    """The child ended before it answered. The argument is its exit status."""


class Child:
    """It runs `start` first, and then up to `threads` calls at once. Its log becomes ours."""

    def __init__(
        self, start: Callable[[], None], variables: Mapping[str, str], threads: int
    ) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **variables, "PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # so that Ctrl-C reaches only us
        )
        self._numbers = itertools.count()
        self._unanswered: dict[int, Future[bytes]] = {}
        self._sending = threading.Lock()
        self.has_ended = False
        self._send((threads, pickle.dumps(start)))
        threading.Thread(target=self._receive, daemon=True).start()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Threads may call it at once."""
        message = next(self._numbers), pickle.dumps((function, arguments))
        answer = self._unanswered[message[0]] = Future()
        if self.has_ended:
            raise EndedError(self._process.wait())
        self._send(message)
        result, error = pickle.loads(answer.result())
        if error:
            raise error
        return result

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    def _send(self, message: tuple[int, bytes]) -> None:
        assert self._process.stdin
        with self._sending, contextlib.suppress(*_CLOSED):  # `_receive` notices its end
            _write(message, self._process.stdin)

    def _receive(self) -> None:
        assert self._process.stdin and self._process.stdout
        with self._process.stdout as answers, contextlib.suppress(*_CLOSED):
            while True:
                number, content = pickle.load(answers)
                if number is not None:
                    self._unanswered.pop(number).set_result(content)
                elif (logger := logging.getLogger(content.name)).isEnabledFor(content.levelno):
                    logger.handle(content)
        self.close()
        self.has_ended = True
        while self._unanswered:
            self._unanswered.popitem()[1].set_exception(EndedError(self._process.returncode))
        with self._sending, contextlib.suppress(OSError):
            self._process.stdin.close()


def _write(message: object, pipe: IO[bytes]) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


def _outcome(call: bytes, started: Future[None]) -> bytes:
    """The pickled pair of a result and an error."""
    try:
        started.result()
        function, arguments = pickle.loads(call)
        return pickle.dumps((function(*arguments), None))
    except BaseException as error:  # a panic in a Rust library is no Exception
        error.add_note(traceback.format_exc())
        with contextlib.suppress(Exception):  # not every library's errors survive pickling
            pickle.loads(outcome := pickle.dumps((None, error)))
            return outcome
        return pickle.dumps((None, RuntimeError(f"{type(error).__name__}: {error}")))


def _serve() -> None:
    calls, answers = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that nothing which a library prints is taken for an answer
    sending = threading.Lock()

    def send(number: int | None, content: object) -> None:
        with sending, contextlib.suppress(*_CLOSED):
            _write((number, content), answers)

    def answer(number: int, call: bytes) -> None:
        send(number, _outcome(call, started))

    queue: Any = SimpleNamespace(put_nowait=lambda record: send(None, record))
    logger = logging.getLogger("permsnr_jax")
    logger.handlers, logger.propagate = [QueueHandler(queue)], False
    logger.setLevel(logging.DEBUG)
    with contextlib.suppress(*_CLOSED):
        threads, start = pickle.load(calls)
        pool = ThreadPoolExecutor(threads)
        started = pool.submit(lambda: pickle.loads(start)())
        while True:
            pool.submit(answer, *pickle.load(calls))
    os._exit(0)  # the parent has gone, so work in hand is of no use


if __name__ == "__main__":
    _serve()
