"""The command line: flags, then one call."""

import argparse
import io
import logging
import os
import signal
import sys
import threading
from collections.abc import Sequence
from pathlib import PurePath
from typing import NoReturn

from permsnr_jax import __version__, config_dict, modes
from permsnr_jax.errors import ModelError, StorageError, UsageError

_FIELD_FLAG = "--config."


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; --help lists the flags")


def _parse(argv: Sequence[str]) -> tuple[argparse.Namespace, dict[str, str]]:
    parser = _Parser(
        prog="permsnr",
        description="Measure how language models represent the order of their premises.",
        epilog=f"config fields, with their defaults:\n{config_dict.describe_fields()}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--config", default="quick", help="a file or a bundled name (quick)")
    parser.add_argument("--mode", default="run", choices=modes.MODES, help="what to do (run)")
    parser.add_argument(
        "--workdir", action="append", help="where results go (runs/<config>); report takes several"
    )
    parser.add_argument("--output", help="where a report goes (its workdir, or <first>/combined)")
    parser.add_argument("--verbose", action="store_true", help="log tracebacks of failed models")
    parser.add_argument("--version", action="version", version=__version__)
    overrides, others, words = {}, [], list(argv)
    while words:
        word = words.pop(0)
        if not word.startswith(_FIELD_FLAG):
            others.append(word)
            continue
        name, equals, value = word.removeprefix(_FIELD_FLAG).partition("=")
        if not equals:
            value = words.pop(0) if words and not words[0].startswith("--") else "True"
        overrides[name] = value
    return parser.parse_args(others), overrides


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0 all done, 1 something failed, 2 bad usage or input."""
    try:
        flags, overrides = _parse(sys.argv[1:] if argv is None else argv)
        modes.log_to_stderr(logging.DEBUG if flags.verbose else logging.INFO)
        study = config_dict.to_study(config_dict.load_config(flags.config), overrides)
        workdirs = flags.workdir or [f"runs/{PurePath(flags.config).stem}"]
        if flags.mode != "report" and (len(workdirs) > 1 or flags.output):
            raise UsageError("--output and a second --workdir go with --mode=report; drop them")
        if not all(workdirs):
            raise UsageError("--workdir is empty; give a folder")
        return 1 if modes.dispatch(flags.mode, study, workdirs, flags.output) else 0
    except (UsageError, ModelError, StorageError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1


def _exit_at_once_on_signals() -> None:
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


def console() -> NoReturn:
    """`main` as a process of its own."""
    _exit_at_once_on_signals()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the locale cannot spell is no crash
        sys.stdout.reconfigure(errors="backslashreplace")
    modes.keep_compiled_programs()
    modes.keep_torch_unloaded()
    sys.exit(main())


if __name__ == "__main__":
    console()
