"""Process-wide settings. Only our command line changes them, never a library call."""

import contextlib
import io
import logging
import os
import signal
import sys
import threading
from typing import Any

import jax

from permsnr_jax.io import files


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr)


def log_to_stderr(level: int) -> None:
    logger = logging.getLogger("permsnr_jax")
    logger.handlers = [_Stderr()]
    logger.propagate = False
    logger.setLevel(level)


class _Output(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


def outlive_readers() -> None:
    """Output that nobody reads any more, as after `| head`, is dropped, and the work goes on."""
    for name in ("stdout", "stderr"):
        if isinstance(stream := getattr(sys, name), io.TextIOWrapper):
            output = io.BufferedWriter(_Output(stream.fileno(), "w", closefd=False))
            # Escape characters that the locale cannot encode, instead of crashing.
            text = io.TextIOWrapper(
                output, stream.encoding, "backslashreplace", line_buffering=True
            )
            setattr(sys, name, text)


def keep_compiled_programs() -> None:
    """Turns on JAX's persistent compilation cache, unless the user has placed it already."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        with contextlib.suppress(OSError):  # a read-only home only costs time
            (folder := files.cache_folder() / "compiled").mkdir(parents=True, exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", os.fspath(folder))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
            # It would turn on XLA's cache of tuning results, where a failed write fails a compile.
            jax.config.update("jax_persistent_cache_enable_xla_caches", "none")


def exit_at_once_on_signals() -> None:
    """Commits are atomic, so there is nothing to tidy, and a preempted machine will not wait.

    A thread does it, because Python's handlers wait while the main thread is blocked on a device.
    """
    receiver, sender = os.pipe()
    os.set_blocking(sender, False)
    signal.set_wakeup_fd(sender)
    stops = (signal.SIGINT, signal.SIGTERM)
    for number in stops:
        signal.signal(number, lambda *_: None)

    def wait() -> None:
        while (number := os.read(receiver, 1)[0]) not in stops:
            continue
        try:
            os.write(2, b"\ninterrupted; run the same command to continue\n")
        finally:
            os._exit(128 + number)

    threading.Thread(target=wait, daemon=True).start()
