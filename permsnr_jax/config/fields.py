"""Every config field with its default, meaning and limits."""

import math
from dataclasses import asdict, dataclass
from numbers import Integral
from typing import Any

from permsnr_jax.config.limits import MAX_SHOTS
from permsnr_jax.config.paper import paper_models
from permsnr_jax.errors import UsageError

DTYPES = ("auto", "float32", "bfloat16")
BACKENDS = ("auto", "jax", "transformers")
ATTENTIONS = ("auto", "kernel", "xla")
ROLES = ("before", "lines", "after", "answer", "answer_index", "answer_text", "system", "choices")
PRESETS = ("uniform", "checkpoint")
POOLINGS = ("without_first", "rules", "question", "last_token")
ACCURACY_MEASURES = ("auto", "accuracy", "strict_accuracy", "forced_choice_accuracy")


def check_seed(seed: int) -> None:
    if not (_is_count(seed) and seed < 1 << 32):
        raise UsageError(f"seed is {seed!r}; use a whole number from 0 to {(1 << 32) - 1}")


def _is_count(value: object) -> bool:
    return isinstance(value, Integral) and int(value) >= 0


@dataclass(frozen=True)
class TaskOptions:
    settings: tuple[tuple[int, int], ...] = ((2, 4),)  # (depth, distractors) pairs
    problems: int | None = None  # none is 100 generated problems, or all of `file`
    orderings: int = 50
    file: str | None = None  # the user's own problems, in place of `settings` and `kind`
    kind: str = "composition"  # or question_first, fixed_functions, deduction
    columns: tuple[tuple[str, str], ...] = ()  # (role, the file's column) pairs
    split: str = "lines"  # how a text column becomes items; or sentences
    reorder: str = "lines"  # or choices: the options move, and are lettered afresh
    separator: str = "\n"  # joins the items

    def __post_init__(self) -> None:
        if len(dict(self.columns)) < len(self.columns):
            raise UsageError("task.columns gives a role twice; keep one")
        for name in ("columns", "split", "reorder"):
            if not self.file and getattr(self, name) != getattr(TaskOptions, name):
                raise UsageError(f"task.{name} is for a file of problems; set task.file")
        for name in ("problems", "orderings"):
            if (count := getattr(self, name)) is not None and count < 1:
                raise UsageError(f"task.{name} is {count}; use 1 or more")
        if not self.settings and not self.file:
            raise UsageError("task.settings is empty; give (depth, distractors) pairs")
        for depth, distractors in self.settings:
            if depth < 1 or distractors < 0:
                raise UsageError(
                    f"task.settings holds ({depth}, {distractors}); "
                    "use a depth of 1 or more and 0 or more distractors"
                )


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.7  # 0 is greedy
    top_k: int = 50  # 0 keeps every token
    top_p: float = 0.95
    repetition_penalty: float = 1.0
    preset: str = "uniform"  # "checkpoint" takes the four above from generation_config.json
    max_new_tokens: int = 1024  # 0 skips generation
    stop: tuple[str, ...] = ()  # strings that end a response

    def values(self) -> dict[str, Any]:
        """As a workdir stores them. Earlier releases had no `stop`."""
        found = asdict(self) | {"stop": sorted(set(self.stop))}
        return {name: value for name, value in found.items() if value != []}

    def __post_init__(self) -> None:
        rules = {
            "temperature": (0 <= self.temperature < math.inf, "0 (greedy) or more"),
            "top_k": (_is_count(self.top_k), "a whole number, or 0 for no limit"),
            "top_p": (0 < self.top_p <= 1, "a value above 0 and at most 1"),
            "repetition_penalty": (0 < self.repetition_penalty < math.inf, "a value above 0"),
            "max_new_tokens": (_is_count(self.max_new_tokens), "a whole number, 0 or more"),
            "stop": (
                all(isinstance(s, str) and s for s in self.stop),
                "strings that are not empty",
            ),
            "preset": (self.preset in PRESETS, " or ".join(PRESETS)),
        }
        for name, (holds, allowed) in rules.items():
            if not holds:
                raise UsageError(f"sampling.{name} is {getattr(self, name)!r}; use {allowed}")
        if self.preset == "checkpoint":
            for name in ("temperature", "top_k", "top_p", "repetition_penalty"):
                if getattr(self, name) != getattr(Sampling, name):
                    raise UsageError(
                        f"sampling.{name} is set, but sampling.preset=checkpoint would override "
                        "it; drop one of the two"
                    )


@dataclass(frozen=True)
class PromptOptions:
    system: str | None = None  # in place of the task's; empty for no system message
    suffix: str = ""  # follows the question
    shots: int = 0  # worked examples before the problem
    template_kwargs: tuple[tuple[str, Any], ...] = ()  # for the chat template

    def __post_init__(self) -> None:
        if not 0 <= self.shots <= MAX_SHOTS:
            raise UsageError(f"prompt.shots is {self.shots}; use 0 to {MAX_SHOTS}")


@dataclass(frozen=True)
class BatchOptions:
    """These change speed and memory, and results only by rounding. Sizes are per copy."""

    prompts: int = 0  # prompts in a forward pass; 0 chooses from the memory at hand
    slots: int = 0  # responses sampled at once; 0 chooses from the memory at hand
    attention: str = "auto"  # auto takes the Hopper kernel where a trial finds it right and faster

    def __post_init__(self) -> None:
        if self.attention not in ATTENTIONS:
            raise UsageError(
                f"batch.attention is {self.attention!r}; use one of {', '.join(ATTENTIONS)}"
            )


@dataclass(frozen=True)
class HostOptions:
    cluster: str | None = None  # "tpu" or "slurm": take the next three from the cluster
    coordinator: str | None = None  # host:port of host 0
    count: int = 1
    id: int = 0
    join_seconds: int = 300  # how long to wait for all hosts to start
    silence_seconds: int = 60  # how long a host may be silent before the run ends

    def __post_init__(self) -> None:
        if self.cluster not in (None, "tpu", "slurm"):
            raise UsageError(f"hosts.cluster is {self.cluster!r}; use tpu or slurm")
        if self.cluster and (self.coordinator or self.count != 1 or self.id):
            raise UsageError(
                "hosts.cluster finds hosts.coordinator, count and id; drop those three"
            )
        if not 0 <= self.id < self.count:
            raise UsageError(f"hosts.id is {self.id}; use 0 to hosts.count - 1 ({self.count - 1})")
        if self.count > 1 and not (self.coordinator or "").rpartition(":")[2].isdigit():
            raise UsageError("hosts.count is above 1; set hosts.coordinator to host 0's host:port")
        if self.coordinator and self.count == 1:
            raise UsageError("hosts.coordinator is set; set hosts.count and hosts.id too")
        if min(self.join_seconds, self.silence_seconds) < 2:
            raise UsageError("hosts.join_seconds and hosts.silence_seconds must be 2 or more")


@dataclass(frozen=True)
class MeshOptions:
    model: int = 0  # devices that share one copy of the weights; 0 is the fewest that fit
    cpu_devices: int = 0  # 0 is one for each usable core


@dataclass(frozen=True)
class ControlOptions:
    snr: bool = True  # the null, the corrected estimate, and the other checks on the SNR
    forced_choice: bool = False  # score each possible answer's likelihood
    poolings: tuple[str, ...] = ()  # further poolings, from POOLINGS


@dataclass(frozen=True)
class ReportOptions:
    accuracy: str = "auto"  # what is correlated with SNR; auto is forced choice without generation
    sizes: tuple[tuple[str, float], ...] = ()  # (model, billions of parameters)
    families: tuple[tuple[str, str], ...] = ()  # (model, family)
    exclude: tuple[str, ...] = ()  # models, runs or patterns that the report leaves out


@dataclass(frozen=True)
class PlanOptions:
    topology: str | None = None  # such as v5e:4x4 or h100:8; none is the devices at hand


@dataclass(frozen=True)
class BenchOptions:
    parts: tuple[str, ...] = ("extraction", "generation", "study")
    shape: bool = False  # random weights in the built-in shape of each of `models`
    rounds: int = 3
    peer_ways: tuple[str, ...] = ("paper", "tuned", "continuous")  # timed where torch is installed
    peer_batches: tuple[int, ...] = ()  # batch sizes that peers try; empty is a range per part
    batches: tuple[int, ...] = ()  # a sweep of batch.prompts and batch.slots
    devices: tuple[int, ...] = ()  # a sweep of device counts
    trace: bool = False  # write a profiler trace


@dataclass(frozen=True)
class InterveneOptions:
    layers: tuple[int, ...] = ()  # to edit, from 1 to the last but one; empty is the SNR's peak
    rank: int = 4  # directions in the ordering subspace
    scales: tuple[float, ...] = (0.0, 0.5, 2.0)  # 0 removes the component; 1 leaves it


@dataclass(frozen=True)
class Config:
    models: tuple[str, ...] = tuple(paper_models())  # hub ids, folders, or random:<either>
    backend: str = "auto"  # jax where it has the architecture, and transformers elsewhere
    tokenizer: str | None = None  # a hub id or folder, for checkpoints that have none
    seed: int = 0  # of problems, orderings and sampling
    dtype: str = "auto"  # float32 on CPU, bfloat16 on GPU and TPU
    keep_pooled: bool = True  # False drops pooled states once a result is final
    chunk_prompts: int = 0  # prompts committed together, in whole problems; 0 suits the platform
    task: TaskOptions = TaskOptions()
    prompt: PromptOptions = PromptOptions()
    sampling: Sampling = Sampling()
    mesh: MeshOptions = MeshOptions()
    batch: BatchOptions = BatchOptions()
    hosts: HostOptions = HostOptions()
    controls: ControlOptions = ControlOptions()
    report: ReportOptions = ReportOptions()
    plan: PlanOptions = PlanOptions()
    bench: BenchOptions = BenchOptions()
    intervene: InterveneOptions = InterveneOptions()

    def __post_init__(self) -> None:
        check_seed(self.seed)
        if not self.models or not all(self.models):
            raise UsageError("models is empty or holds an empty name; give hub ids or folders")
        at_least = {
            "chunk_prompts": (0, [self.chunk_prompts]),
            "mesh.model": (0, [self.mesh.model]),
            "mesh.cpu_devices": (0, [self.mesh.cpu_devices]),
            "batch.prompts": (0, [self.batch.prompts]),
            "batch.slots": (0, [self.batch.slots]),
            "bench.rounds": (1, [self.bench.rounds]),
            "bench.peer_batches": (1, self.bench.peer_batches),
            "bench.batches": (1, self.bench.batches),
            "bench.devices": (1, self.bench.devices),
            "intervene.layers": (1, self.intervene.layers),
            "intervene.rank": (1, [self.intervene.rank]),
            "report.sizes": (0, [size for _, size in self.report.sizes]),
        }
        for name, (least, numbers) in at_least.items():
            if too_small := [number for number in numbers if number < least]:
                raise UsageError(f"{name} is {too_small[0]}; use {least} or more")
        one_of = {
            "dtype": (DTYPES, [self.dtype]),
            "task.columns": (ROLES, [role for role, _ in self.task.columns]),
            "task.split": (("lines", "sentences"), [self.task.split]),
            "task.reorder": (("lines", "choices"), [self.task.reorder]),
            "backend": (BACKENDS, [self.backend]),
            "controls.poolings": (POOLINGS, self.controls.poolings),
            "report.accuracy": (ACCURACY_MEASURES, [self.report.accuracy]),
            "bench.parts": (BenchOptions.parts, self.bench.parts),
            "bench.peer_ways": (BenchOptions.peer_ways, self.bench.peer_ways),
        }
        for name, (allowed, words) in one_of.items():
            if unknown := [word for word in words if word not in allowed]:
                raise UsageError(f"{name} is {unknown[0]!r}; use one of {', '.join(allowed)}")
        if self.backend == "transformers" and (self.mesh.model or self.plan.topology):
            raise UsageError("mesh.model and plan.topology need backend=jax; drop one or the other")
