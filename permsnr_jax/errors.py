"""The failures that reach users as one line, without a traceback."""


class UsageError(ValueError):
    """Bad usage or input. The command exits with status 2."""


class ModelError(RuntimeError):
    """One model cannot be measured. A study skips it, finishes, and exits with status 1."""


class StorageError(OSError):
    """A write failed. What was committed before it is intact."""


def one_line(error: BaseException | str, limit: int = 300) -> str:
    """A library's message, made fit to quote inside one of ours."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else text[: limit - 3] + "..."
