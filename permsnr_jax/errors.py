"""The failures that reach users as one line, without a traceback."""

UNFINISHED = 75  # the exit status of a run that ended early, and that the same command continues


class UsageError(ValueError):
    """Bad usage or input. The command exits with status 2."""


class ModelError(RuntimeError):
    """One model cannot be measured. A study skips it, finishes, and exits with status 1."""


class DamagedError(ModelError):
    """A stored file is missing or malformed, or has the wrong checksum."""


class StorageError(OSError):
    """A read or a write failed. What was committed before it is intact."""


class UnansweredError(StorageError):
    """A server did not answer. As after a failed write, the same command continues the run."""


def one_line(error: BaseException | str, limit: int = 300) -> str:
    """A library's message, made fit to quote inside one of ours."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else text[: limit - 3] + "..."
