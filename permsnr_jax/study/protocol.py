"""The commands that host 0 gives every host, itself included, and their answers."""

from typing import Any, ClassVar

from permsnr_jax.errors import ModelError, StorageError, UsageError
from permsnr_jax.study.failures import reason
from permsnr_jax.study.target import Gap
from permsnr_jax.workdir.records import Json, Record, StoredSize

_ERRORS = {kind.__name__: kind for kind in (UsageError, StorageError, ModelError)}


class Facts(Record):
    """An answer in which hosts must not differ."""

    values: Json = {}


class Weighed(Record):
    parameters: int  # only the weights say whether the head is tied


class Failure(Record):
    """Sent in place of the answer when a command fails."""

    kind: str
    text: str

    @classmethod
    def of(cls, error: Exception, where: str = "") -> "Failure":
        kind = next(
            (name for name, error_type in _ERRORS.items() if isinstance(error, error_type)), None
        )
        return cls(kind=kind or "ModelError", text=(str(error) if kind else reason(error)) + where)

    def error(self) -> Exception:
        return _ERRORS[self.kind](self.text)


class Command(Record):
    answer: ClassVar[type[Any]] = Facts


class Greet(Command):
    """Start the devices, and say what the results would depend on."""


class Open(Command):
    """Find this run's workdir, and look for these models."""

    run: str
    sources: list[str]


class Inspect(Command):
    """Check a model, and give its fingerprint if the workdir holds work of it."""

    model: str  # its name in the workdir
    source: str  # the name to load
    backend: str
    has_work: bool
    is_finished: bool  # then only a change in its files matters


class Assignment(Record):
    """A model with work to do."""

    model: str
    has_work: bool  # then Inspect has taken its fingerprint
    dtype: str | None  # of its stored results, if it has any
    centred: bool  # not beside results that were not: a mixture would look like a signal
    rounding: float | None  # as stored
    sizes: dict[str, StoredSize]  # of the settings that it has not finished
    vectors: list[int]  # for each of those, how many pooled states it lacks
    needs_weights: bool  # otherwise only summaries are missing


class Queue(Command):
    """These models are to come, so start to fetch the first."""

    assignments: list[Assignment]


class Prepare(Command):
    """Free the last model, give the next one's digests, and fetch the one after it."""

    index: int


class Share(Record):
    """One host's part of one result."""

    setting: str
    folder: str  # within the workdir
    gaps: list[Gap]


class Load(Command):
    """Put the prepared model on the devices, unless it is there, to fill these gaps."""

    answer: ClassVar[type[Any]] = Weighed
    dtype: str
    shares: list[Share]


class Measure(Command):
    """Fill the gaps that Load named."""

    label: str
    edit: tuple[str, float] | None  # a subspace, stored beside the one share's folder, and a scale
    progress: tuple[float, float]  # how much of the study is done, before and after


class Stop(Command):
    skipped: dict[str, str] = {}  # the reason for each model that failed
    failure: Failure | None = None  # what ended the run early


COMMANDS = {kind.__name__: kind for kind in Command.__subclasses__()}
