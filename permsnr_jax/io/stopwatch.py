"""Where the time of the engine's thread goes."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any

import jax

_COMPILE_EVENTS = ("jaxpr_to_mlir_module_duration", "backend_compile_duration")


class Stopwatch:
    """Time counts for the innermost block that is open, and outside all of them as waiting."""

    def __init__(self) -> None:
        self._seconds = dict.fromkeys(("loading", "compiling", "stream", "waiting"), 0.0)
        self._part = "waiting"
        self._since = time.monotonic()

    @contextlib.contextmanager
    def on(self, part: str) -> Iterator[None]:
        outer = self._switch(part)
        try:
            yield
        finally:
            self._switch(outer)

    @contextlib.contextmanager
    def noticing_compiles(self) -> Iterator[None]:
        """For programs that this thread compiles at their first call, as a CPU's are."""
        thread = threading.current_thread()

        def notice(event: str, duration_secs: float, **_: Any) -> None:
            if event.endswith(_COMPILE_EVENTS) and threading.current_thread() is thread:
                self._seconds[self._part] -= duration_secs
                self._seconds["compiling"] += duration_secs

        jax.monitoring.register_event_duration_secs_listener(notice)
        try:
            yield
        finally:
            jax.monitoring.unregister_event_duration_listener(notice)

    def seconds(self) -> dict[str, float]:
        self._switch(self._part)
        parts = {"all": sum(self._seconds.values())} | self._seconds
        return {name: round(value, 1) for name, value in parts.items()}

    def _switch(self, part: str) -> str:
        now = time.monotonic()
        self._seconds[self._part] += now - self._since
        outer, self._part, self._since = self._part, part, now
        return outer
