"""Every config field with its default, meaning and limits."""

import math
import re
from dataclasses import asdict, dataclass, field
from numbers import Integral
from typing import Any, ClassVar

from permsnr_jax.config.limits import MAX_SHOTS
from permsnr_jax.config.paper import paper_models
from permsnr_jax.errors import UsageError

DTYPES = ("auto", "float32", "bfloat16")
BACKENDS = ("auto", "jax", "transformers")
ATTENTIONS = ("auto", "kernel", "xla")
ROLES = (
    *("before", "lines", "after", "answer", "answer_index", "answer_number", "answer_text"),
    *("system", "choices", "needed", "messages", "tools"),
)
DESIGNS = ("random", "cyclic", "positions", "tau", "independent")
SCORES = ("auto", "loglik", "contains")
PRESETS = ("uniform", "checkpoint")
POOLINGS = ("without_first", "rules", "question", "last_token")
ACCURACY_MEASURES = ("auto", "accuracy", "strict_accuracy", "forced_choice_accuracy")

# These fields do not change what is measured: only speed, or what host 0 alone does.
UNMEASURED = (
    *("hosts.", "mesh.", "batch.", "chunk_prompts", "helpers"),
    *("report.", "plan.", "bench.", "server."),
)

Roles = tuple[tuple[str, str], ...]  # (role, the file's column) pairs


def _means(default: Any, meaning: str, shown: str | None = None) -> Any:
    """`permsnr --fields` and docs/config.md both show the meaning, and the default or `shown`."""
    return field(default=default, metadata={"meaning": meaning, "shown": shown})


def check_seed(seed: int) -> None:
    if not (_is_count(seed) and seed < 1 << 32):
        raise UsageError(f"seed is {seed!r}; use a whole number from 0 to {(1 << 32) - 1}")


def _is_count(value: object) -> bool:
    return isinstance(value, Integral) and int(value) >= 0


@dataclass(frozen=True)
class TaskOptions:
    settings: tuple[tuple[int, int], ...] = _means(
        ((2, 4),), "The sizes of a generated task, as (depth, distractors) pairs."
    )
    problems: int | None = _means(
        None, "How many problems to generate, or to draw from a file. None is 100, or all of it."
    )
    orderings: int = _means(
        50, "How many orderings each problem is shown in, the reference included."
    )
    file: str | None = _means(
        None, "A file of problems, or a pattern of files, in place of a generated task."
    )
    kind: str = _means(
        "composition",
        "The generated task: `composition`, `question_first`, `fixed_functions` or `deduction`.",
    )
    columns: Roles | tuple[Roles, ...] = _means(
        (), "Which column of the file plays each role, as in `lines=premises,answer=label`."
    )
    split: str = _means(
        "lines", "How a text column is cut into items: into `lines` or `sentences`."
    )
    reorder: str = _means(
        "lines",
        "What moves: `lines`, `choices`, worked examples (`shots`), a judge's `candidates` or "
        "`tools`.",
    )
    separator: str = _means("\n", "The text between two items.")
    shots_file: str | None = _means(
        None, "The file of worked examples. Without it, they are drawn from `task.file`."
    )
    answers_file: str | None = _means(
        None, "A file that holds the keys apart from the problems. Records are joined by `id`."
    )
    design: str = _means(
        "random",
        "Which orderings are shown: `random`, `cyclic`, `positions`, `tau` or `independent`.",
    )
    score: str = _means("auto", "How an answer is marked: `auto`, `loglik` or `contains`.")
    pattern: str | None = _means(
        None, "A regular expression whose first group, in its last match, is a response's answer."
    )
    fixed: str | None = _means(
        None,
        "A regular expression for options that must not move. None is ours, and empty moves all.",
    )

    tie: int | str | None = _means(None, "The key that means a tie in a judge's file, such as 0.")

    @property
    def column_sets(self) -> tuple[Roles, ...]:
        columns: Any = self.columns
        return columns if columns and not isinstance(columns[0][0], str) else (columns,)

    def __post_init__(self) -> None:
        if any(len(dict(roles)) < len(roles) for roles in self.column_sets):
            raise UsageError("task.columns gives a role twice; keep one")
        for name in ("columns", "split", "reorder", "shots_file", "answers_file"):
            if not self.file and getattr(self, name) not in (getattr(TaskOptions, name), "shots"):
                raise UsageError(f"task.{name} is for a file of problems; set task.file")
        if self.tie is not None and self.reorder != "candidates":
            raise UsageError("task.tie is for a judge's file; use --config judge, or drop it")
        for name in ("pattern", "fixed"):
            try:
                expression = re.compile(getattr(self, name) or "")
            except (re.error, RecursionError, OverflowError) as error:
                raise UsageError(f"task.{name} does not compile ({error}); correct it") from None
            if name == "pattern" and self.pattern is not None and not expression.groups:
                raise UsageError("task.pattern has no group; put ( and ) around the answer")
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
    temperature: float = _means(
        0.7,
        "0 takes the likeliest token. None is the workdir's own, else 0 for a file, else 0.7.",
        shown="None",
    )
    top_k: int = _means(50, "Sampling keeps this many of the likeliest tokens. 0 keeps all.")
    top_p: float = _means(
        0.95, "Sampling keeps the likeliest tokens that hold this much probability."
    )
    repetition_penalty: float = _means(
        1.0, "Above 1, tokens that have occurred become less likely."
    )
    preset: str = _means(
        "uniform",
        "`checkpoint` takes the four values above from each model's generation_config.json.",
    )
    max_new_tokens: int = _means(1024, "The longest response. 0 generates nothing.")
    stop: tuple[str, ...] = _means((), "Strings that end a response.")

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
    system: str | None = _means(
        None, "The system message, in place of the task's. If it is empty, there is none."
    )
    suffix: str = _means("", "A paragraph that follows the question.")
    shots: int = _means(0, "How many worked examples come before the problem, up to 100.")
    template_kwargs: tuple[tuple[str, Any], ...] = _means(
        (), "Values for the chat template, as in `enable_thinking=False`."
    )
    template: str | None = _means(None, "A Jinja template for the whole message.")
    item: str | None = _means(None, "A Jinja template for each item.")
    chat: bool = _means(True, "False gives the model the bare text, without its chat template.")

    def __post_init__(self) -> None:
        if self.template is not None and self.suffix:
            raise UsageError("prompt.template is the whole message; move prompt.suffix into it")
        if self.template_kwargs and not self.chat:
            raise UsageError("prompt.template_kwargs needs the chat template; drop prompt.chat")
        if not 0 <= self.shots <= MAX_SHOTS:
            raise UsageError(f"prompt.shots is {self.shots}; use 0 to {MAX_SHOTS}")


@dataclass(frozen=True)
class BatchOptions:
    """These change speed and memory, and results only by rounding. Sizes are per copy."""

    prompts: int = _means(
        0, "Prompts in a forward pass, for each copy of the weights. 0 chooses for you."
    )
    slots: int = _means(0, "Responses that each copy samples at once. 0 chooses for you.")
    attention: str = _means(
        "auto",
        "On a GPU, `auto` uses the kernels that suit the card, and `xla` uses none. `kernel` is "
        "`auto` that insists on a Hopper card.",
    )

    def __post_init__(self) -> None:
        if self.attention not in ATTENTIONS:
            raise UsageError(
                f"batch.attention is {self.attention!r}; use one of {', '.join(ATTENTIONS)}"
            )


@dataclass(frozen=True)
class HostOptions:
    cluster: str | None = _means(
        None, "`tpu` or `slurm` takes the next three fields from the cluster."
    )
    coordinator: str | None = _means(None, "The address of host 0, as `host:port`.")
    count: int = _means(1, "The number of hosts.")
    id: int = _means(0, "This host's number, from 0.")
    join_seconds: int = _means(300, "How long to wait for all hosts to start.")
    silence_seconds: int = _means(60, "How long a host may be silent before the run ends.")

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
class ServerOptions:
    url: str | None = _means(
        None, "The OpenAI-compatible address of `server:` models, as in `http://127.0.0.1:8000/v1`."
    )
    concurrency: int = _means(16, "How many requests are sent at once.")
    timeout: float = _means(600.0, "The most seconds for one whole reply.")

    gets_key: ClassVar[bool] = True

    def __post_init__(self) -> None:
        # The workdir stores it, so it must hold no password.
        if self.url is not None and not re.fullmatch(r"https?://[^\s/@?#]+(/[^\s?#]*)?", self.url):
            raise UsageError(
                "server.url must be a plain address such as http://127.0.0.1:8000/v1; put any key "
                "in OPENAI_API_KEY"
            )
        if self.concurrency < 1:
            raise UsageError(f"server.concurrency is {self.concurrency}; use 1 or more")
        if self.timeout <= 0:
            raise UsageError(f"server.timeout is {self.timeout}; use a number of seconds above 0")


class StoredServer(ServerOptions):
    """Its address comes from a workdir's manifest, which anyone may have written."""

    gets_key = False


@dataclass(frozen=True)
class MeshOptions:
    model: int = _means(0, "How many devices share one copy of the weights. 0 chooses for you.")
    cpu_devices: int = _means(
        0, "How many CPU devices to use. 0 is one for each core, unless JAX is told otherwise."
    )


@dataclass(frozen=True)
class ControlOptions:
    snr: bool = _means(
        True, "Whether to compute the null, the intervals and the other checks on the SNR."
    )
    forced_choice: bool = _means(
        False, "Whether to also score the likelihood of each possible answer."
    )
    poolings: tuple[str, ...] = _means(
        (), "Further parts to average over: `without_first`, `rules`, `question`, `last_token`."
    )


@dataclass(frozen=True)
class ReportOptions:
    accuracy: str = _means(
        "auto",
        "The main measure: `accuracy`, `strict_accuracy`, `forced_choice_accuracy` or `auto`.",
    )
    sizes: tuple[tuple[str, float], ...] = _means(
        (), "Sizes in billions of parameters, as in `org/a=1.5`, in place of those in the names."
    )
    families: tuple[tuple[str, str], ...] = _means(
        (), "Families, as in `org/a=Llama`, in place of those that the names suggest."
    )
    exclude: tuple[str, ...] = _means(
        (), "Models, training runs or patterns that the report leaves out."
    )
    by: str | None = _means(
        None, "A column of the file, such as `subject`, that groups the results."
    )


@dataclass(frozen=True)
class PlanOptions:
    topology: str | None = _means(
        None, "The devices to plan for, such as `h100`, `l4:2` or `v5e:4x4`. None is those at hand."
    )


@dataclass(frozen=True)
class BenchOptions:
    parts: tuple[str, ...] = _means(
        ("extraction", "generation", "study"), "What the benchmark times."
    )
    shape: bool = _means(
        False, "Whether to time random weights in the shape of one of the paper's models."
    )
    rounds: int = _means(3, "How often each part is timed. The median is reported.")
    peer_ways: tuple[str, ...] = _means(
        ("paper", "tuned", "continuous"),
        "The ways of running transformers that are timed too, where torch is installed.",
    )
    peer_batches: tuple[int, ...] = _means(
        (), "The batch sizes that those try. Without any, each part has its own range."
    )
    batches: tuple[int, ...] = _means((), "Batch sizes of our own to compare.")
    devices: tuple[int, ...] = _means((), "Numbers of devices to compare.")
    trace: bool = _means(
        False, "Whether to write a profiler trace to the workdir's `trace` folder."
    )


@dataclass(frozen=True)
class InterveneOptions:
    layers: tuple[int, ...] = _means(
        (), "The layers to edit. Without any, it is the layer of highest SNR."
    )
    rank: int = _means(4, "How many directions the ordering subspace has.")
    scales: tuple[float, ...] = _means(
        (0.0, 0.5, 2.0), "What the subspace is multiplied by: 0 removes it, and 1 leaves it."
    )


@dataclass(frozen=True)
class Config:
    models: tuple[str, ...] = _means(
        tuple(paper_models()),
        "Hub ids, folders or `server:NAME`. `set:` before a name hides the order, and `random:` "
        "untrains it.",
        shown="the paper's 16",
    )
    backend: str = _means(
        "auto", "`jax`, `transformers`, or `auto`, which takes JAX where it has the architecture."
    )
    tokenizer: str | None = _means(
        None, "A hub id or a folder, for checkpoints that have no tokenizer."
    )
    seed: int = _means(0, "The seed of the problems, the orderings and the sampling.")
    dtype: str = _means(
        "auto",
        "`float32` or `bfloat16`. `auto` is float32 on a CPU, and bfloat16 elsewhere, unless that "
        "would move a model's results.",
    )
    keep_pooled: bool = _means(True, "False deletes the hidden states once a result is final.")
    chunk_prompts: int = _means(
        0, "How many prompts are saved together. 0 is 50 on a CPU, and 500 elsewhere."
    )
    helpers: int | None = _means(
        None,
        "Processes on each host, up to 4, for work that needs no device. None is 0 on a CPU, and "
        "4 elsewhere.",
    )
    task: TaskOptions = TaskOptions()
    prompt: PromptOptions = PromptOptions()
    sampling: Sampling = Sampling()
    server: ServerOptions = ServerOptions()
    mesh: MeshOptions = MeshOptions()
    batch: BatchOptions = BatchOptions()
    hosts: HostOptions = HostOptions()
    controls: ControlOptions = ControlOptions()
    report: ReportOptions = ReportOptions()
    plan: PlanOptions = PlanOptions()
    bench: BenchOptions = BenchOptions()
    intervene: InterveneOptions = InterveneOptions()

    @property
    def forced_choice(self) -> bool:
        return self.controls.forced_choice or self.task.score == "loglik"

    def __post_init__(self) -> None:
        check_seed(self.seed)
        if not self.models or not all(self.models):
            raise UsageError("models is empty or holds an empty name; give hub ids or folders")
        if not 0 <= (self.helpers or 0) <= 4:
            raise UsageError(f"helpers is {self.helpers}; use 0 to 4")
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
            "task.columns": (ROLES, [role for roles in self.task.column_sets for role, _ in roles]),
            "task.split": (("lines", "sentences"), [self.task.split]),
            "task.reorder": (
                ("lines", "choices", "shots", "candidates", "tools"),
                [self.task.reorder],
            ),
            "task.design": (DESIGNS, [self.task.design]),
            "task.score": (SCORES, [self.task.score]),
            "backend": (BACKENDS, [self.backend]),
            "controls.poolings": (POOLINGS, self.controls.poolings),
            "report.accuracy": (ACCURACY_MEASURES, [self.report.accuracy]),
            "bench.parts": (BenchOptions.parts, self.bench.parts),
            "bench.peer_ways": (BenchOptions.peer_ways, self.bench.peer_ways),
        }
        for name, (allowed, words) in one_of.items():
            if unknown := [word for word in words if word not in allowed]:
                raise UsageError(f"{name} is {unknown[0]!r}; use one of {', '.join(allowed)}")
        if self.task.reorder == "shots" and self.prompt.shots < 2:
            raise UsageError("task.reorder=shots moves the examples; set prompt.shots to 2 or more")
        if self.task.shots_file and not self.prompt.shots:
            raise UsageError("task.shots_file is set, but no example is shown; set prompt.shots")
        if self.task.score == "contains" and self.task.reorder in ("choices", "candidates"):
            raise UsageError("task.score=contains cannot mark a letter; use auto or loglik")
        if self.task.reorder == "tools":
            self._check_tools()
        if self.task.pattern and not self.sampling.max_new_tokens:
            raise UsageError(
                "task.pattern reads responses, and none is generated; drop it, or set "
                "task.score=auto and sampling.max_new_tokens"
            )
        if self.task.score == "loglik" and (self.prompt.template or "").endswith(" "):
            raise UsageError("task.score=loglik adds the space that ends prompt.template; drop it")
        if self.backend == "transformers" and (self.mesh.model or self.plan.topology):
            raise UsageError("mesh.model and plan.topology need backend=jax; drop one or the other")

    def _check_tools(self) -> None:
        unsuited = {
            "prompt.template": self.prompt.template is not None,
            "prompt.item": self.prompt.item is not None,
            "prompt.shots": self.prompt.shots,
            "prompt.chat": not self.prompt.chat,
            "task.score": self.task.score != "auto",
            "controls.forced_choice": self.controls.forced_choice,
            "rules from controls.poolings": "rules" in self.controls.poolings,
        }
        if name := next(filter(unsuited.get, unsuited), None):
            raise UsageError(
                f"tools go through the chat template, and the model must call one; drop {name}"
            )
