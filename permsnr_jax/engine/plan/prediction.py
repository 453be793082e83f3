"""How long a run would take on a GPU or TPU, predicted from its compiled programs."""

import collections
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from permsnr_jax.backend import Request, workload
from permsnr_jax.engine.intake import tree_sizes
from permsnr_jax.engine.plan.compiled import Compiled
from permsnr_jax.engine.plan.hlo import Instruction, Module, dimensions
from permsnr_jax.engine.plan.kernel_times import LAUNCH_SECONDS, kernel_seconds, moving_seconds
from permsnr_jax.engine.plan.topologies import Card, Chip
from permsnr_jax.engine.shapes import Shapes
from permsnr_jax.engine.tracing import FORWARD, SAMPLING
from permsnr_jax.engine.tree import count_nodes
from permsnr_jax.models import expert_kernel
from permsnr_jax.models.placement import Split, layer_flops

RESPONSE_TOKENS = 300  # assumed, where the limit allows so many
FUSED_OF_PEAK = 0.4  # assumed: the share of a card's arithmetic that cuDNN reaches, with a mask
GROUPED_OF_PEAK = 0.42  # the same for the experts' kernel, as measured on an H100

# As measured beside an H100, with 16 cores and the weights in the page cache.
START_AND_END_SECONDS = 40  # of a run, with its last statistics and its report
_BETWEEN_SECONDS = 2
_COMPILE_SECONDS = 5
_LOAD_RATE = 2.4e9  # bytes a second


@dataclass(frozen=True)
class Prediction:
    extraction_of_peak: float  # useful FLOP/s, on distinct prefixes, over the devices' peak
    new_tokens_per_second: float | None  # for each device, with every slot in use
    hours: float  # of device work: no loading, compiling, or last few long responses


class Gauge:
    """The seconds that calls to one copy of the weights take."""

    def __init__(self, device: Chip | Card, split: Split, dtype: np.dtype, shapes: Shapes) -> None:
        self.device = device
        self.split = split
        self.shapes = shapes
        self._dtype = dtype
        self._known: dict[object, float] = {}

    def forward(self, modules: Mapping[str, Module], nodes: int) -> float:
        """The modules are for a pass of this size."""
        shapes = self.shapes
        platform = self.shapes.platform
        nodes = shapes.pass_size_for(nodes) if platform.fixed_loops else nodes
        turns = {
            "tiles": math.ceil(nodes / platform.tokens),
            "key_blocks": math.ceil((shapes.length + platform.queries) / platform.keys),
            "page_runs": self._runs(shapes.prompts * shapes.prompt_pages),
        }
        seconds = sum(self.seconds(modules[name], **turns) for name in FORWARD)
        if shapes.choices:
            predicting = min(shapes.predicting, nodes)
            seconds += predicting // platform.queries * self.seconds(modules["score_tile"])
        return seconds + (turns["tiles"] * self._fused_tile() if platform.fused else 0)

    def _fused_tile(self) -> float:
        """cuDNN is charged every key of the longest list, though it skips a list's padding."""
        assert isinstance(self.device, Card)
        split = self.split
        platform = self.shapes.platform
        features = split.kv_heads // split.parts * split.arch.head_width
        pairs = platform.tokens * (self.shapes.length + platform.run)
        multiplying = 4 * pairs * features * split.group / (FUSED_OF_PEAK * self.device.flops)
        moved = 2 * pairs * (1 + 2 * features / platform.run)  # the mask, keys and values
        return split.arch.layers * max(multiplying, moving_seconds(moved, self.device))

    def round(self, modules: Mapping[str, Module], pages: float) -> float:
        """Seconds for a sampling round whose rows own `pages` pages, each counted as read whole."""
        seconds = sum(self.seconds(modules[n], page_runs=self._runs(pages)) for n in SAMPLING)
        if self.shapes.platform.kernel and isinstance(self.device, Card):
            read = pages * self.shapes.page_bytes(self.split, self._dtype)
            seconds += self.shapes.platform.steps * moving_seconds(read, self.device)
        return seconds

    def seconds(self, module: Module, **turns: float) -> float:
        if (key := (module, *turns.items())) not in self._known:
            self._known[key] = sum(
                times * self._kernel_seconds(module, kernel)
                for kernel, times in module.executed(turns)
            )
        return self._known[key]

    def _kernel_seconds(self, module: Module, kernel: Instruction) -> float:
        if kernel.is_our_kernel(expert_kernel.SCOPE):
            return self._grouped_seconds(kernel)
        if kernel.is_our_kernel():  # `round` adds its reading
            return LAUNCH_SECONDS
        return kernel_seconds(module, kernel, self.device)

    def _grouped_seconds(self, kernel: Instruction) -> float:
        """Every expert is taken to have some pairs, and its last block to be half full."""
        assert isinstance(self.device, Card)
        experts = self.split.arch.experts
        (blocks, size, inputs), (_, outputs, _) = (
            dimensions(operand.result)[0] for operand in kernel.inputs[:2]
        )
        rows = max(blocks - experts / 2, experts) * size
        moved = 2 * (experts * outputs * inputs + rows * (inputs + outputs))
        multiplying = 2 * rows * outputs * inputs / (GROUPED_OF_PEAK * self.device.flops)
        return max(multiplying, moving_seconds(moved, self.device)) + LAUNCH_SECONDS

    def _runs(self, pages: float) -> int:
        run = self.shapes.platform.page_run
        return math.ceil((self.shapes.prefix_pages + pages) / run) if run else 0


def seconds_before(stored_bytes: int) -> float:
    """For which the devices wait before a model's stream. Compiling and loading overlap."""
    return _BETWEEN_SECONDS + max(_COMPILE_SECONDS, stored_bytes / _LOAD_RATE)


def full_round(shapes: Shapes, requests: Sequence[Request]) -> tuple[float, float]:
    """The rows of a round with every slot in use, and the pages that they own."""
    mean_suffix = fmean(len(request.tokens) for request in requests) - workload(requests, 0).prefix
    row_pages = (
        mean_suffix + min(RESPONSE_TOKENS, shapes.response) / 2
    ) / shapes.platform.page + 0.5
    pages = min(shapes.slots * row_pages, shapes.pages - shapes.prefix_pages)
    return min(pages / row_pages, shapes.slots), pages


def predict(
    compiled: Callable[..., Compiled], gauge: Gauge, copies: int, requests: Sequence[Request]
) -> Prediction:
    """For one host's share of the prompts. `compiled` takes `compile_run`'s last two arguments."""
    shapes = gauge.shapes
    split = gauge.split
    platform = gauge.shapes.platform
    devices = copies * split.parts
    batches = tree_sizes(requests, copies, shapes)
    counts = collections.Counter(map(max, batches))
    extraction = 0.0
    for nodes, count in counts.items():
        extraction += count * gauge.forward(compiled(nodes=nodes).modules, nodes)
    useful = layer_flops(split.arch) * count_nodes(requests)
    share = useful / (extraction * devices * gauge.device.flops)
    if not shapes.slots:
        return Prediction(share, None, extraction / 3600)

    rows, pages = full_round(shapes, requests)
    modules = compiled(shapes.extent_for(rows, shapes.prefix_pages + int(pages))).modules
    rate = rows * platform.steps / gauge.round(modules, pages) / split.parts
    # A response runs to the end of its last round, and through those already planned.
    steps = min(RESPONSE_TOKENS, shapes.response) + (0.5 + platform.lag) * platform.steps
    return Prediction(share, rate, (extraction + len(requests) * steps / (rate * devices)) / 3600)
