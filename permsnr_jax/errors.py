"""The failures that reach users as one line, without a traceback."""

import os


class UsageError(ValueError):
    """Bad usage or input. The command exits with status 2."""


class ModelError(RuntimeError):
    """One model cannot be measured. A study skips it, finishes, and exits with status 1."""


class DamagedError(ModelError):
    """A stored file is missing or malformed, or has the wrong checksum."""


class StorageError(OSError):
    """A read or a write failed. What was committed before it is intact."""


def unfinished_status() -> int:
    """Of a run that ended early. Launchers set it, to tell that from a skipped model."""
    return int(os.environ.get("PERMSNR_UNFINISHED_STATUS", "1"))


def one_line(error: BaseException | str, limit: int = 300) -> str:
    """A library's message, made fit to quote inside one of ours."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else text[: limit - 3] + "..."
