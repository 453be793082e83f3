"""How long a TPU would take, by its compiler's estimates. Nothing here has been measured."""

import collections
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from permsnr_jax.backend import Request, workload
from permsnr_jax.engine.intake import tree_sizes
from permsnr_jax.engine.plan.hlo import Instruction, Module, dimensions, size_in_bytes
from permsnr_jax.engine.plan.topologies import Chip
from permsnr_jax.engine.shapes import Shapes
from permsnr_jax.engine.tree import count_nodes
from permsnr_jax.models.placement import Split, layer_flops

RESPONSE_TOKENS = 300  # assumed, where the limit allows so many

_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
_NO_DATA = ("AllocateBuffer", "ConcatBitcast", "AssumeGatherIndicesInBound")
_COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "collective-permute")


@dataclass(frozen=True)
class Prediction:
    extraction_of_peak: float  # useful FLOP/s, on distinct prefixes, over the chips' peak
    new_tokens_per_second: float | None  # for each chip, with every slot in use
    hours: float  # of device work: no loading, compiling, or last few long responses


def predict(
    modules: Mapping[str, Module],
    chip: Chip,
    split: Split,
    copies: int,
    shapes: Shapes,
    requests: Sequence[Request],
) -> Prediction:
    """For one host's share of the prompts."""
    platform, chips = shapes.platform, copies * split.parts

    def seconds(programs: Sequence[str], turns: Mapping[str, float]) -> float:
        return sum(
            times * kernel_seconds(modules[name], kernel, chip)
            for name in programs
            for kernel, times in modules[name].executed(turns)
        )

    def runs(pages: float) -> int:
        return math.ceil((shapes.prefix_pages + pages) / platform.page_run)

    turns = {
        "key_blocks": math.ceil((shapes.length + platform.queries) / platform.keys),
        "page_runs": runs(shapes.prompts * shapes.prompt_pages),
        "choice_tiles": shapes.predicting // platform.queries,
    }
    sizes = tree_sizes(requests, copies, shapes)
    batches = collections.Counter(math.ceil(max(each) / platform.tokens) for each in sizes)
    extraction = sum(
        count * seconds(("start_pass", "pass_layers", "end_pass"), turns | {"tiles": tiles})
        for tiles, count in batches.items()
    )
    share = layer_flops(split.arch) * count_nodes(requests) / (extraction * chips * chip.flops)
    if not shapes.slots:
        return Prediction(share, None, extraction / 3600)

    response = min(RESPONSE_TOKENS, shapes.response)
    own = fmean(len(request.tokens) for request in requests) - workload(requests, 0).prefix
    row_pages = (own + response / 2) / platform.page + 0.5
    rows = min(shapes.slots, (shapes.pages - shapes.prefix_pages) / row_pages)
    round_seconds = seconds(("start_round", "run_steps"), {"page_runs": runs(rows * row_pages)})
    rate = rows * platform.steps / round_seconds / split.parts
    # A response runs to the end of its last round, and through those already planned.
    steps = response + (0.5 + platform.lag) * platform.steps
    return Prediction(share, rate, (extraction + len(requests) * steps / (rate * chips)) / 3600)


def kernel_seconds(module: Module, kernel: Instruction, chip: Chip) -> float:
    """Kernels are taken to run one after another, transfers that could overlap included.

    Every matrix product carries an estimate. What carries none is bound by the bytes it moves.
    """
    if cycles := kernel.field(r'"estimated_cycles":"(\d+)"'):
        return int(cycles) / chip.cycles
    if (
        kernel.opcode in _FREE
        or kernel.opcode.endswith(("-start", "-update"))  # counted where it is done
        or kernel.field(r'custom_call_target="(\w+)"') in _NO_DATA
    ):
        return 0
    written, parts = size_in_bytes(kernel.result), module.inside(kernel)
    operands = sorted(map(size_in_bytes, kernel.operands))
    if any(part.startswith(_COLLECTIVES) for part in parts):
        return 2 * written / chip.link
    if parts & {"scatter", "dynamic-update-slice"}:  # in place
        moved = 2 * sum(operands[:-1])
    elif kernel.opcode in ("copy-done", "slice-done"):  # between HBM and the chip's own memory
        moved = written
    elif parts & {"gather", "slice", "dynamic-slice"} or kernel.opcode.endswith("-done"):
        moved = 2 * written
    elif "sort" in parts:
        moved = 2 * written * math.ceil(math.log2(max(dimensions(kernel.result)[0])))
    else:
        moved = sum(operands) + written
    return moved / chip.bandwidth
