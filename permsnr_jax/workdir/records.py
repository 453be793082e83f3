"""What a workdir's JSON files hold, in today's form. docs/workdir.md explains the keys."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer

from permsnr_jax.analysis.intervals import Estimate
from permsnr_jax.workdir.size import Size

FORMAT_VERSION = 4  # every workdir of an earlier version is also one of this
SERVED = "server"  # as a result's back end
AUDITED = 2  # `input_rules` is lower only where version 0.1.0 made a result that nobody audited
SCORES = ("accuracy", "strict_accuracy", "unparsed", "cut_off", "forced_choice_accuracy")

Json = dict[str, Any]


class Record(BaseModel):
    model_config = ConfigDict(
        frozen=True, allow_inf_nan=False, validate_by_name=True, serialize_by_alias=True
    )

    def changed(self, **changes: Any) -> Self:
        return self.model_validate(vars(self) | changes)


def _rare() -> Any:
    """A field that is stored only where it has a value."""
    return Field(exclude_if=lambda value: value is None)


class Stamp(Record):
    rules: int = 0
    inputs: dict[str, int] = {}  # checksums


class Identity(Record):
    """Of a setting's stored problems and orderings."""

    problems: Annotated[int, Field(alias="task.problems")]
    orderings: Annotated[int, Field(alias="task.orderings")]
    digest: Annotated[str, Field(alias="task")]


class Registered(Record):
    """Which files a model's name stands for."""

    folder: str
    revision: str | None
    fingerprint: str  # empty until its work begins
    backend: str
    dropped: list[str] = []  # the optional values that its server does not get


StoredSize = Annotated[
    Size,
    BeforeValidator(lambda size: size if isinstance(size, Size) else Size.from_fields(size)),
    PlainSerializer(Size.fields),
]


class Manifest(Record):
    format_version: int = FORMAT_VERSION
    fixed: Json = {}  # by config field: the values that every result shares
    settings: dict[str, Identity] = {}
    retired: list[str] = []  # settings whose problems their file no longer holds
    models: dict[str, Registered] = {}
    unchecked: list[str] = []  # settings that only an earlier format's release has read
    skipped: dict[str, dict[str, int]] = {}  # how many records, by file and reason
    # The rest is the latest run's.
    failures: dict[str, str] = {}
    config: Json = {}
    sizes: dict[str, StoredSize] = {}
    run: str = ""
    versions: dict[str, str] = {}
    devices: dict[str, str | int] = {}
    seconds: dict[str, float] = {}  # empty until it ends


class SamplingValues(Record):
    temperature: float
    top_k: int | None  # these three are None where a server chose them itself
    top_p: float | None
    repetition_penalty: float | None
    preset: str
    max_new_tokens: int
    stop: Annotated[list[str] | None, _rare()] = None
    dropped: Annotated[list[str] | None, _rare()] = None  # what a server did not take

    @property
    def is_random(self) -> bool:
        return bool(self.temperature) and self.top_k != 1


class Run(Record):
    """run.json: what a result's chunks are computed with. The defaults are a server's."""

    model: str
    setting: str
    problem_range: list[int]
    orderings: int
    poolings: list[str] = []
    source: str  # a converted checkpoint has the size and family of the model it was made from
    revision: str | None
    step: int | None = None  # of training
    twin: bool = False
    weights: str | None = None  # a digest, where it is known
    architecture: str | None = None
    parameters: int | None = None
    backend: str
    dtype: str | None = None
    device: str | None = None  # that last measured it, where that is known
    tokenizer: str | None = None
    prompt_style: str
    template_date: str | None = None
    opens_thinking: bool = False
    tokens_digest: str | None = None
    seed: int
    sampling: SamplingValues
    stop_tokens: list[int] = []
    input_rules: int = AUDITED
    as_set: Annotated[bool | None, _rare()] = None  # it was read with set attention
    widened_from: Annotated[str | None, _rare()] = None  # fp8 or mxfp4
    centred: Annotated[bool | None, _rare()] = None  # its keys were
    rounding: Annotated[float | None, _rare()] = None  # how far bfloat16 moves its pooled states
    unrendered: Annotated[list[int] | None, _rare()] = None  # problems that its template fails on
    fault: Annotated[str | None, _rare()] = None
    subspace: Annotated[str | None, _rare()] = None  # these two are an intervention's
    scale: Annotated[float | None, _rare()] = None


class Summary(Run):
    problems: int
    snr: float | None = None
    snr_formula: Annotated[str | None, _rare()] = None  # where it is not the paper's
    snr_shuffled: float | None = None
    rounding_share: Annotated[float | None, _rare()] = None  # of the variance of its states
    snr_by_layer: list[float] = []
    between_by_layer: list[float] = []
    within_by_layer: list[float] = []
    snr_by_pooling: dict[str, list[float]] = {}
    pooled_kept: bool = False
    # The rest comes with the marking of its rows.
    accuracy: float | None = None
    strict_accuracy: float | None = None
    unparsed: float | None = None
    cut_off: float | None = None
    forced_choice_accuracy: float | None = None
    withheld: Annotated[float | None, _rare()] = None
    arguments_accuracy: Annotated[float | None, _rare()] = None
    argument_changes: Annotated[float | None, _rare()] = None
    scored_choices: Annotated[bool | None, _rare()] = None  # they were scored, but not marked
    position_baseline: float | None = None
    stories: int | None = None
    stamp: Stamp = Stamp()
    rows_checksum: int | None = None
    scores_checksum: int | None = None

    @property
    def size(self) -> Size:
        extent = self.problem_range[1], self.orderings, self.sampling.max_new_tokens
        is_forced = self.forced_choice_accuracy is not None or bool(self.scored_choices)
        return Size(*extent, tuple(self.poolings), is_forced)

    @property
    def problems_with_states(self) -> list[int]:
        return sorted(set(range(*self.problem_range)).difference(self.unrendered or ()))

    @property
    def scores(self) -> dict[str, float | None]:
        return {name: getattr(self, name) for name in SCORES}


class Control(Record):
    by_layer: list[float]
    average: float


class Projection(Record):
    layer: int
    points: list[list[list[float]]]  # [problems, orderings, 2]


class Controls(Record):
    stamp: Stamp
    shuffles: int
    stories: int
    values: dict[str, Control]
    left_out: list[float] = []  # the SNR without each story, or each pair of them
    projection: Projection | None = None
    outdated: Annotated[bool, Field(exclude=True)] = False  # `advisories` withheld some values


class Directions(Record):
    """A subspace of one layer."""

    layer: int
    variance_share: float
    centre: list[float]
    basis: list[list[float]]


class Condition(Record):
    """What one edit changes."""

    subspace: str
    scale: float
    rank: int
    variance_share: float
    held_out_share: float | None = None
    change: dict[str, Estimate] = {}
    ordering_minus: Annotated[dict[str, Estimate] | None, _rare()] = None


class Effects(Record):
    layers: list[int]
    held_out_problems: int
    baseline: dict[str, Estimate] = {}
    conditions: list[Condition]
    stamp: Stamp = Stamp()
