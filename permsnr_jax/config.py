"""Every config field with its default and meaning.

The `task`, `sampling`, `batch` and `hosts` groups are declared beside the code that reads them.
"""

from dataclasses import dataclass

from permsnr_jax.engine.hosts import HostOptions
from permsnr_jax.engine.mesh import resolve_dtype
from permsnr_jax.engine.shapes import BatchOptions
from permsnr_jax.errors import UsageError
from permsnr_jax.models.catalog import paper_models
from permsnr_jax.models.sampling import Sampling, check_seed
from permsnr_jax.tasks.settings import TaskOptions

POOLINGS = ("without_first", "rules", "question", "last_token")
ACCURACY_MEASURES = ("auto", "accuracy", "strict_accuracy", "forced_choice_accuracy")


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


@dataclass(frozen=True)
class PlanOptions:
    topology: str | None = None  # such as v5e:4x4 or h100:8; none is the devices at hand


@dataclass(frozen=True)
class BenchOptions:
    parts: tuple[str, ...] = ("extraction", "generation", "study")
    shape: bool = False  # random weights in the built-in shape of each of `models`
    rounds: int = 3
    peers: bool = True  # also time transformers, where torch is installed
    peer_ways: tuple[str, ...] = ("paper", "tuned", "continuous")  # which peers to time
    peer_batches: tuple[int, ...] = ()  # batch sizes that peers try; empty is a range per part
    batches: tuple[int, ...] = ()  # a sweep of batch.prompts and batch.slots
    devices: tuple[int, ...] = ()  # a sweep of device counts
    trace: bool = False  # write a profiler trace


@dataclass(frozen=True)
class InterveneOptions:
    layers: tuple[int, ...] = ()  # levels to edit, 1 to layers - 1; empty is the peak of the SNR
    rank: int = 4  # directions in the ordering subspace
    scales: tuple[float, ...] = (0.0, 0.5, 2.0)  # 0 removes the component; 1 leaves it


@dataclass(frozen=True)
class Study:
    models: tuple[str, ...] = tuple(paper_models())  # hub ids, folders, or random:<either>
    seed: int = 0  # of problems, orderings and sampling
    dtype: str = "auto"  # float32 on CPU, bfloat16 on GPU and TPU
    keep_pooled: bool = True  # False drops pooled states once a result is final
    chunk_prompts: int = 0  # prompts committed together, in whole problems; 0 suits the platform
    task: TaskOptions = TaskOptions()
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
        resolve_dtype(self.dtype, "cpu")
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
            "controls.poolings": (POOLINGS, self.controls.poolings),
            "report.accuracy": (ACCURACY_MEASURES, [self.report.accuracy]),
            "bench.parts": (BenchOptions.parts, self.bench.parts),
            "bench.peer_ways": (BenchOptions.peer_ways, self.bench.peer_ways),
        }
        for name, (allowed, words) in one_of.items():
            if unknown := [word for word in words if word not in allowed]:
                raise UsageError(f"{name} is {unknown[0]!r}; use one of {', '.join(allowed)}")
