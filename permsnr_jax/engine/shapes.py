"""The static sizes that programs are compiled for, chosen by platform and memory."""

import math
from dataclasses import dataclass

import numpy as np

from permsnr_jax.errors import ModelError
from permsnr_jax.models.architecture import Architecture
from permsnr_jax.models.placement import Split

GIB = 1 << 30


@dataclass(frozen=True)
class Tiling:
    """How work is cut up. A CPU core wants pieces that stay in cache; an accelerator wants few."""

    tokens: int  # tree nodes per product with the weights
    queries: int  # tree nodes that share one list of keys
    keys: int  # keys per step of the running softmax
    rows: int  # decoded rows per product with the weights; 0 is all of them
    wide_rows: int  # a multiple of `rows`, used instead while that many are left
    serial: bool  # attend one piece at a time, and copy a layer's weights once for all its tiles
    steps: int  # tokens decoded between visits to the host
    slots: int  # most rows decoded at once
    usable: float  # share of free memory to plan for


# 288 is no multiple of 64: transposing rows a power of two apart thrashes the cache.
CPU_TILING = Tiling(288, 32, 64, rows=16, wide_rows=32, serial=True, steps=4, slots=128, usable=0.6)
ACCELERATOR_TILING = Tiling(
    1024, 128, 128, rows=0, wide_rows=0, serial=False, steps=16, slots=256, usable=0.85
)

# Enough that each batch's own copy of the common prefix, and its last tile, cost a few percent.
_PROMPTS = 50
_FEWEST_USEFUL = 8


def tiling_for(platform: str) -> Tiling:
    return CPU_TILING if platform == "cpu" else ACCELERATOR_TILING


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@dataclass(frozen=True)
class BatchOptions:
    """Sizes per copy of the weights. They change speed and memory, never results."""

    prompts: int = 0  # prompts in a forward pass; 0 chooses from the memory at hand
    slots: int = 0  # responses sampled at once; 0 chooses from the memory at hand


@dataclass(frozen=True)
class Workload:
    """What the sizes depend on."""

    prompts: int
    longest: int
    prefix: int  # tokens that all prompts start with
    new_tokens: int
    poolings: int = 1
    choices: int = 0  # continuations to score after each prompt
    choice_length: int = 0


@dataclass(frozen=True)
class Shapes:
    """Sizes per copy of the weights, rounded so that similar workloads share programs."""

    tiling: Tiling
    prompts: int
    length: int  # of a path
    prefix: int  # room for the common prefix
    suffix: int  # room for the rest of a prompt
    slots: int  # 0 without generation
    capacity: int  # positions in a slot: a suffix and its response
    poolings: int
    choices: int
    choice_length: int

    @property
    def requests(self) -> int:
        """Room for prompts in a tree: balancing nodes gives some trees more than their share."""
        return self.prompts + self.prompts // 4

    @property
    def nodes(self) -> int:
        each = self.suffix + self.choices * self.choice_length
        return round_up(self.prefix + self.prompts * each, self.tiling.tokens)

    @property
    def predicting(self) -> int:
        """Room for the nodes whose logits score a continuation."""
        return round_up(self.requests * self.choices * self.choice_length, self.tiling.queries)

    @property
    def row_tiles(self) -> list[int]:
        """The numbers of rows that a sampling step takes at a time, widest first."""
        sizes = {self.tiling.wide_rows, self.tiling.rows}
        return sorted((s for s in sizes if 0 < s <= self.slots), reverse=True) or [self.slots]

    def working_bytes(self, split: Split, dtype: np.dtype) -> int:
        """An upper estimate of one device's memory beside the weights."""
        arch = split.arch
        itemsize = 4 if self.tiling.serial else dtype.itemsize  # see Decoder.cache_dtype
        kv_token = 2 * split.kv_heads // split.parts * arch.head_width * itemsize
        pooled = 4 * self.requests * self.poolings * (arch.layers + 1) * arch.width
        tile = 4 * self.tiling.tokens * (4 * arch.hidden_width // split.parts + 8 * arch.width)
        layer = split.parameters_per_part() // arch.layers * 4
        total = self.nodes * (8 * arch.width + 3 * kv_token) + 3 * pooled + tile + layer
        if self.choices:
            total += 12 * arch.vocabulary * self.tiling.queries
        if self.slots:
            cached = self.nodes + self.slots * self.capacity + self.prefix + 2 * self.suffix
            logits = 4 * arch.vocabulary * self.row_tiles[0]
            total += cached * arch.layers * kv_token + 4 * logits + self.slots * arch.vocabulary
        return total


def make_shapes(
    work: Workload, arch: Architecture, tiling: Tiling, prompts: int, slots: int
) -> Shapes:
    suffix = round_up(max(work.longest - work.prefix, 1), 32)
    response = min(work.new_tokens, arch.context)
    if tiling.rows and slots > tiling.rows:
        slots = round_up(slots, tiling.rows)
    return Shapes(
        tiling,
        prompts=prompts,
        length=round_up(work.longest + work.choice_length, 64),
        prefix=round_up(max(work.prefix, 1), 32),
        suffix=suffix,
        slots=slots if work.new_tokens else 0,
        capacity=round_up(suffix + response, tiling.keys) if work.new_tokens else 0,
        poolings=work.poolings,
        choices=work.choices,
        choice_length=round_up(work.choice_length, 4),
    )


def choose_shapes(
    work: Workload,
    split: Split,
    dtype: np.dtype,
    tiling: Tiling,
    copies: int,
    budget: int,
    options: BatchOptions,
) -> Shapes:
    """The largest useful batch that needs at most `budget` bytes a device beside the weights."""
    share = math.ceil(work.prompts / copies)
    share = 1 << (share - 1).bit_length() if share < 16 else round_up(share, 16)
    prompts = min(options.prompts or _PROMPTS, share)
    slots = min(options.slots or tiling.slots, share)
    while True:
        shapes = make_shapes(work, split.arch, tiling, prompts, slots)
        needed = shapes.working_bytes(split, dtype)
        fewer_slots = not options.slots and shapes.slots > 1
        fewer_prompts = not options.prompts and prompts > 1
        if needed <= budget:
            return shapes
        if fewer_slots and (slots > prompts or not fewer_prompts):
            slots = (slots - 1) // 8 * 8 or slots // 2
        elif fewer_prompts:
            prompts //= 2
        elif options.prompts or options.slots:  # the user's word beats our estimate
            return shapes
        else:
            raise ModelError(
                f"one prompt needs {needed / GIB:.1f} GiB a device beside the weights, and "
                f"{max(budget, 0) / GIB:.1f} GiB is at hand; raise mesh.model, or lower "
                "sampling.max_new_tokens or the number of CPU devices"
            )


def choose_parts(
    work: Workload, arch: Architecture, dtype: np.dtype, tiling: Tiling, devices: int, memory: int
) -> int:
    """The fewest accelerators, of `memory` bytes each, that hold the weights and a useful batch."""
    divisors = [parts for parts in range(1, devices + 1) if devices % parts == 0]
    for batch in (_FEWEST_USEFUL, 1):
        shapes = make_shapes(work, arch, tiling, batch, batch)
        for parts in divisors:
            split = Split(arch, parts)
            needed = split.parameters_per_part() * dtype.itemsize
            needed += shapes.working_bytes(split, dtype)
            if needed <= memory * tiling.usable:
                return parts
    raise ModelError(
        f"the model needs {needed / GIB:.1f} GiB on each of this host's {devices} devices, which "
        f"have {memory / GIB:.1f} GiB; use bfloat16, or more or larger devices per host"
    )
