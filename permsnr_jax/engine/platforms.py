"""All settings that differ between a CPU core, a GPU and a TPU chip. Each set runs on all three."""

import contextlib
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from permsnr_jax.models.experts import Grouping


@dataclass(frozen=True)
class Platform:
    name: str
    dtype: str  # what dtype=auto means
    usable: float  # share of free memory to plan for
    chunk_prompts: int  # a few seconds' work or more, so that writing stays a small share of it
    self_check: bool  # a run compares its first results with the CPU's before it commits any
    helpers: int  # none where the devices need every core
    # One array and one loop for all layers. Otherwise each layer is an array and a call of its own.
    stacked: bool
    lag: int  # results that are left unread, so that the devices never wait for the host

    tokens: int  # tree nodes per product with the weights
    queries: int  # tree nodes per product with keys, or with the output head
    keys: int  # most keys per step of the running softmax
    serial: bool  # attend for one list of keys at a time
    token_major: bool  # between layers, a token's state lies in one piece
    sums_by_product: bool  # attention adds up on the matrix unit, where that is cheaper
    fuses_gathers: bool  # a weighted sum of gathered rows is one fast kernel

    page: int  # positions in a page
    page_run: int  # pages per turn of a loop that ends with the pages in use; 0 is no loop
    lanes: int  # a page's rows are a multiple of this wide; narrower heads lie side by side
    keys_transposed: bool  # a page of keys is [head_width, page]
    writes_bfloat16: bool  # in place; otherwise pages hold its bits, and scratch arrays float32
    slots: int  # most responses sampled at once
    row_multiple: int
    shrink: float  # each sampling program has this share of the rows of the one before
    steps: int  # tokens sampled between visits to the host
    # The pool starts at so many pages, grows and shrinks with their use, and is read whole.
    least_pool: int = 0  # 0 is a pool of one size
    kernel: bool = False  # a row's own pages go through `hopper`, which reads no others
    interpreted: bool = False  # the kernel runs in Pallas's interpreter, as it can on a CPU
    fused: str = ""  # the pass attends through `fused`, by this implementation
    grouped: bool = False  # experts go through `expert_kernel`
    in_rows: bool = False  # see `Decoder`
    fused_run: int = 512  # see `run`
    fixed_loops: bool = False  # no loop's count depends on data, or the host waits on each turn

    @property
    def has_kernels(self) -> bool:
        return self.kernel or self.grouped or bool(self.fused)

    @property
    def run(self) -> int:
        """Tree nodes that share one list of keys. More if fused, as gathering then dominates."""
        return math.gcd(self.fused_run, self.tokens) if self.fused else self.queries

    @property
    def in_pass(self) -> Grouping:
        if self.grouped:
            return Grouping.INTERPRETED if self.interpreted else Grouping.BY_KERNEL
        return Grouping.IN_TURN if self.serial else Grouping.IN_BLOCKS

    @property
    def in_steps(self) -> Grouping:
        return self.in_pass if self.serial or self.grouped else Grouping.NONE

    def scratch_dtype(self, dtype: np.dtype) -> np.dtype:
        return dtype if self.writes_bfloat16 else np.dtype(np.float32)


def _vector_lanes() -> int:
    """How many float32 numbers fit in one of this CPU's vectors: 16, unless known to be 8."""
    with contextlib.suppress(OSError):
        flags = Path("/proc/cpuinfo").read_text().split()
        return 8 if "avx2" in flags and "avx512f" not in flags else 16
    return 16


# XLA's CPU backend copies a slice before it multiplies, repacks keys that are not transposed, and
# widens a whole bfloat16 array to write into it.
CPU = Platform(
    "cpu",
    dtype="float32",
    usable=0.6,
    chunk_prompts=50,
    self_check=False,
    helpers=0,
    stacked=False,
    lag=0,
    tokens=288,  # no multiple of 64: transposing rows a power of two apart thrashes the cache
    queries=32,
    keys=64,
    serial=True,
    token_major=False,
    sums_by_product=False,
    fuses_gathers=False,
    page=64,
    page_run=8,
    lanes=1,
    keys_transposed=True,
    writes_bfloat16=False,
    slots=128,
    row_multiple=_vector_lanes(),  # a product is slower where its last vector is part empty
    shrink=0.7,
    steps=1,
    least_pool=32,
)
GPU = Platform(
    "gpu",
    dtype="bfloat16",
    usable=0.89,  # of JAX's 90%: XLA logs an error for arguments past 80% of the card
    chunk_prompts=500,
    self_check=True,
    helpers=4,
    stacked=True,
    lag=1,
    tokens=4096,
    queries=128,
    keys=1024,
    serial=False,
    token_major=True,
    sums_by_product=False,
    fuses_gathers=True,
    page=128,
    page_run=0,
    lanes=1,
    keys_transposed=False,
    writes_bfloat16=True,
    slots=1024,
    row_multiple=128,
    shrink=0.125,
    steps=8,
    in_rows=True,
    fixed_loops=True,
)
TPU = Platform(
    "tpu",
    dtype="bfloat16",
    usable=0.95,
    chunk_prompts=500,
    self_check=True,
    helpers=4,
    stacked=True,
    lag=1,
    tokens=1024,
    queries=128,
    keys=1024,
    serial=False,
    token_major=True,
    sums_by_product=True,
    fuses_gathers=False,
    page=128,
    page_run=256,
    lanes=128,  # XLA would pad narrower rows, and copy the pool to do so
    keys_transposed=False,
    writes_bfloat16=True,
    slots=512,
    row_multiple=128,
    shrink=0.25,
    steps=8,
)


def platform_named(name: str) -> Platform:
    """`name` is JAX's name for the platform. An unknown accelerator is treated as a GPU."""
    return {"cpu": CPU, "tpu": TPU}.get(name, GPU)
