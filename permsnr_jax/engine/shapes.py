"""The static sizes that programs are compiled for, chosen by platform and memory."""

import math
from dataclasses import dataclass, replace

import numpy as np

from permsnr_jax.backend import Workload
from permsnr_jax.config.fields import BatchOptions
from permsnr_jax.engine.packing import Packing
from permsnr_jax.engine.platforms import Platform
from permsnr_jax.errors import ModelError
from permsnr_jax.models.architecture import Architecture
from permsnr_jax.models.decoder import LOGIT_GROUP
from permsnr_jax.models.experts import Grouping, block_size, most_blocks
from permsnr_jax.models.placement import Split

GIB = 1 << 30
PAGES_IN_TRANSIT = 4  # saved, restored or moved by one call

# Enough that each batch's own copy of the common prefix costs a percent or so.
_PROMPTS = 50
_MOST_PROMPTS = 200  # where they have few tokens of their own; pooling's cost grows with them
_PASS_TOKENS = 3072, 16384  # a forward pass should have so many, and needs no more
_FEWEST_USEFUL = 8
# Tokens that the responses in progress hold on average, where the limit allows so many.
_TYPICAL_RESPONSE = 192
_LONG_STREAM = 8  # prompts for each slot
_KERNEL_SIZES = 3  # sizes of sampling program; a fourth would save less than it takes to compile
_KERNEL_SHRINK = 0.375  # its pool has one size, which leaves room for more sizes of batch
_SHORT_PATH = 512  # tokens, up to which shorter runs of nodes make the fused attention faster
_POOL_GROWTH = 1.25  # smaller steps compile more programs; larger ones read more empty pages


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@dataclass(frozen=True)
class Shapes:
    """Sizes per copy of the weights, rounded so that similar workloads share programs."""

    platform: Platform
    prompts: int
    length: int  # of a path
    prefix: int  # room for the common prefix
    suffix: int  # room for the rest of a prompt
    poolings: int
    choices: int
    choice_length: int
    response: int  # most tokens in one
    slots: int  # 0 without generation
    pages: int  # in the pool
    usual_suffix: int  # what to expect of most prompts, where a few are far longer
    sets: bool
    most_tiles: int = 1 << 30  # in a pass
    overbooks: bool = False  # for checks, responses start without room to grow, and so pause
    logit_group: int = LOGIT_GROUP  # for checks, sampling keeps the best of every so many logits

    @property
    def nodes(self) -> int:
        per_prompt = self.suffix + self.choices * self.choice_length
        # Room for a few long prompts, which share much, and for enough tiles that a partly empty
        # last one costs little.
        most = max(_PASS_TOKENS[1], 4 * per_prompt, 8 * self.platform.tokens)
        size = self.platform.tokens
        useful = min(self.prefix + min(self.prompts * per_prompt, most), self.most_tiles * size)
        return round_up(max(useful, self.prefix + per_prompt), size)

    def pass_sizes(self) -> list[int]:
        """The nodes that each program for a pass covers, smallest first."""
        size = self.platform.tokens
        tiles = self.nodes // size
        halvings = tiles.bit_length() if self.platform.fixed_loops else 1
        return [(tiles >> times) * size for times in reversed(range(halvings))]

    def pass_size_for(self, nodes: int) -> int:
        return next(size for size in self.pass_sizes() if size >= nodes)

    @property
    def predicting(self) -> int:
        """Room for the nodes whose logits score a continuation."""
        return round_up(self.prompts * self.choices * self.choice_length, self.platform.queries)

    @property
    def prefix_pages(self) -> int:
        return math.ceil(self.prefix / self.platform.page)

    @property
    def kernel_reads_prefix(self) -> bool:
        """The prefix then ends where its page does. A long one is multiplied once for all rows."""
        return self.platform.kernel and self.prefix_pages == 1

    @property
    def prompt_pages(self) -> int:
        return math.ceil(self.suffix / self.platform.page)

    @property
    def row_pages(self) -> int:
        """The most pages that one response owns."""
        return math.ceil((self.suffix + self.response) / self.platform.page)

    @property
    def typical_row_pages(self) -> float:
        """A row's last page is half empty on average."""
        typical = (self.usual_suffix + _TYPICAL_RESPONSE) / self.platform.page + 0.5
        return min(typical, self.row_pages)

    def with_pool(self, slots: int, row_pages: float) -> "Shapes":
        """The pool always holds the longest response."""
        owned_pages = max(math.ceil(slots * row_pages), self.row_pages)
        return (
            replace(self, slots=slots, pages=self.prefix_pages + owned_pages)
            if self.response
            else self
        )

    def smaller(self) -> "Shapes":
        """For another try, after memory has run out."""
        slots = max(self.slots * 2 // 3, 1)
        fewer = replace(self, prompts=max(self.prompts * 2 // 3, 1))
        return fewer.with_pool(slots, (self.pages - self.prefix_pages) * 2 // 3 / slots)

    def extents(self) -> list[tuple[int, int]]:
        """The rows and pages that each sampling program covers, smallest first."""
        platform = self.platform
        multiple = self.platform.row_multiple

        shrink = _KERNEL_SHRINK if platform.kernel else platform.shrink

        def shrunk(rows: int) -> int:
            return max(round(rows * shrink / multiple), 1) * multiple

        sizes = [self.slots]
        while shrunk(sizes[-1]) < sizes[-1]:
            sizes.append(shrunk(sizes[-1]))
        if platform.kernel:  # it reads no page that no row owns, so the pool has one size
            return [(rows, self.pages) for rows in reversed(sizes[:_KERNEL_SIZES])]
        found = [(n, min(self.with_pool(n, self.row_pages).pages, self.pages)) for n in sizes]
        typical = self.with_pool(self.slots, self.typical_row_pages).pages
        if not platform.page_run and typical < 0.7 * self.pages:  # empty pages cost time too
            found.append((self.slots, typical))
        return sorted(found)

    def extent_for(self, rows: float, pages: float) -> tuple[int, int]:
        found = next(
            extent for extent in self.extents() if rows <= extent[0] and pages <= extent[1]
        )
        return found[0], min(found[1], self.pool_for(pages))

    def pool_for(self, pages: float) -> int:
        """The smallest size of the pool that holds this many pages."""
        size = self.platform.least_pool or self.pages
        while size < pages:
            size = math.ceil(size * _POOL_GROWTH)
        return min(size, self.pages)

    def page_bytes(self, split: Split, dtype: np.dtype) -> int:
        """On one device, in all layers."""
        arch = split.arch
        packing = Packing(split.kv_heads // split.parts, arch.head_width, self.platform.lanes)
        features = 2 * packing.bundles * packing.width
        return arch.layers * self.platform.page * features * dtype.itemsize

    def working_bytes(self, split: Split, dtype: np.dtype) -> int:
        """An upper estimate of one device's memory beside the weights."""
        arch = split.arch
        platform = self.platform
        kv_heads = split.kv_heads // split.parts
        heads = kv_heads * split.group
        pooled = 4 * self.prompts * self.poolings * (arch.layers + 1) * arch.width
        if platform.fused:  # a mask, and each run's list of keys and values
            per_key = 2 * platform.tokens * (1 + 4 * kv_heads * arch.head_width // platform.run)
            forward = per_key * (self.length + platform.run)
        else:  # scores
            queries = platform.queries if platform.serial else platform.tokens
            forward = 8 * queries * heads * min(platform.keys, self.length + 2 * platform.queries)
        forward += 4 * platform.tokens * (2 * arch.hidden_width // split.parts + 6 * arch.width)
        if arch.experts:
            forward += _expert_bytes(split, dtype, platform.tokens, platform.in_pass)
        if self.choices:
            forward += 12 * arch.vocabulary * platform.queries
        per_node = 4 * arch.width + 8 * kv_heads * arch.head_width
        total = (1 + platform.lag) * (self.nodes * per_node + 2 * pooled)
        if not self.slots:
            return total + forward
        in_runs = platform.page_run and not platform.least_pool
        scores = (platform.page_run if in_runs else self.pages) + self.slots * self.prefix_pages
        partial = self.pages + self.slots * self.row_pages
        if platform.kernel:
            scores = self.slots * self.prefix_pages
            partial = 4 * self.slots
        sampling = 4 * heads * (3 * scores * platform.page + partial * arch.head_width)
        sampling += 12 * arch.vocabulary * self.slots
        if arch.experts:
            sampling += _expert_bytes(split, dtype, self.slots, platform.in_steps)
        pages = self.pages + 2 * PAGES_IN_TRANSIT
        return total + max(forward, sampling) + pages * self.page_bytes(split, dtype)


def _expert_bytes(split: Split, dtype: np.dtype, tokens: int, grouping: Grouping) -> int:
    arch = split.arch
    hidden = arch.hidden_width // split.parts
    size = block_size(tokens, arch, grouping)
    blocks = most_blocks(tokens, arch, size)
    copies, rows = {
        Grouping.IN_TURN: (1, tokens * arch.active_experts),
        Grouping.IN_BLOCKS: (blocks, blocks * size),
        Grouping.NONE: (0, tokens * arch.experts),
    }.get(grouping, (0, blocks * size // 2))  # the kernel's rows are bfloat16
    return 2 * copies * hidden * arch.width * dtype.itemsize + 8 * rows * (arch.width + hidden)


def make_shapes(
    work: Workload, arch: Architecture, platform: Platform, prompts: int, slots: int
) -> Shapes:
    """With a pool in which every response can reach its limit."""
    suffix = round_up(max(work.longest - work.prefix, 1), 32)
    usual = round_up(max(2 * ((work.mean_length or work.longest) - work.prefix), 1), 128)
    if work.longest <= _SHORT_PATH:
        platform = replace(platform, fused_run=platform.fused_run // 2)
    shapes = Shapes(
        platform,
        prompts=prompts,
        length=round_up(work.longest + work.choice_length, 64),
        prefix=round_up(max(work.prefix, 1), 32),
        suffix=suffix,
        poolings=work.poolings,
        choices=work.choices,
        choice_length=1 if work.choice_length == 1 else round_up(work.choice_length, 4),
        response=min(work.new_tokens, arch.context),
        slots=0,
        pages=0,
        usual_suffix=min(suffix, usual),
        sets=work.sets,
    )
    if platform.fixed_loops and work.mean_length:
        # Each size is a program. A pass repeats one prompt's shared tokens, and leaves room unused
        # for less than one prompt's own, so it should be many times as large as either.
        useful = 16 * max(work.mean_own, work.mean_length - work.mean_own)
        shapes = replace(shapes, most_tiles=1 << (useful // platform.tokens).bit_length())
    return shapes.with_pool(slots, shapes.row_pages)


def choose_shapes(
    work: Workload,
    split: Split,
    dtype: np.dtype,
    platform: Platform,
    copies: int,
    budget: int,
    options: BatchOptions,
) -> Shapes:
    """The largest useful batch that needs at most `budget` bytes a device beside the weights."""
    share = math.ceil(work.prompts / copies)
    multiple = min(platform.row_multiple, 16)
    share = 1 << (share - 1).bit_length() if share < 16 else round_up(share, multiple)
    prompts = min(options.prompts or _prompts_a_pass(work, platform), share)
    # Room for two: with a single row, a CPU would convert bfloat16 weights at every step.
    slots = min(options.slots or platform.slots, max(share, 2))
    if platform.kernel and not options.slots and share >= _LONG_STREAM * slots:
        # More rows share a step's fixed cost. With many prompts, that outweighs the idle rows at
        # the end of the run.
        wide = make_shapes(work, split.arch, platform, prompts, 2 * slots)
        if wide.with_pool(wide.slots, wide.row_pages / 2).working_bytes(split, dtype) <= budget:
            slots = wide.slots
    while True:
        roomy = make_shapes(work, split.arch, platform, prompts, slots)
        shapes = roomy.with_pool(slots, roomy.typical_row_pages)
        needed = shapes.working_bytes(split, dtype)
        fewer_slots = not options.slots and shapes.slots > 1
        fewer_prompts = not options.prompts and prompts > 1
        if needed <= budget:
            return _largest_pool(shapes, roomy.pages, split, dtype, budget)
        if fewer_slots and (slots > prompts or not fewer_prompts):
            multiple = platform.row_multiple if slots > 2 * platform.row_multiple else 8
            slots = (slots - 1) // multiple * multiple or slots // 2
        elif fewer_prompts:
            prompts //= 2
        elif options.prompts or options.slots:  # sizes set by the user override our estimate
            return _largest_pool(shapes.with_pool(slots, 0), shapes.pages, split, dtype, budget)
        else:
            raise ModelError(
                f"one prompt needs {needed / GIB:.1f} GiB a device beside the weights, and "
                f"{max(budget, 0) / GIB:.1f} GiB is at hand; raise mesh.model, or lower "
                "sampling.max_new_tokens or the number of CPU devices"
            )


def _prompts_a_pass(work: Workload, platform: Platform) -> int:
    """Enough prompts that their unshared tokens fill the tiles and outweigh the repeated prefix."""
    if work.new_tokens or not work.mean_own:
        return _PROMPTS
    tokens = max(_PASS_TOKENS[0], 3 * platform.tokens, 16 * (work.mean_length - work.mean_own))
    wanted = tokens / work.mean_own
    return next((n for n in (_PROMPTS, 2 * _PROMPTS) if n >= wanted), _MOST_PROMPTS)


def _largest_pool(least: Shapes, most: int, split: Split, dtype: np.dtype, budget: int) -> Shapes:
    needed = least.working_bytes(split, dtype)
    # A page also has its share of attention's working arrays, at most as large as one layer of it.
    bytes_per_page = least.page_bytes(split, dtype) * (
        1 + (not least.platform.kernel) / split.arch.layers
    )
    # Few distinct sizes, so that free memory, which varies, seldom calls for new programs.
    spare = int(max(budget - needed, 0) / bytes_per_page) // least.row_pages * least.row_pages
    return replace(least, pages=min(least.pages + spare, most))


def choose_parts(
    work: Workload,
    arch: Architecture,
    dtype: np.dtype,
    platform: Platform,
    devices: int,
    memory: int,
) -> int:
    """The fewest accelerators, of `memory` bytes each, that hold the weights and a useful batch."""
    divisors = [parts for parts in range(1, devices + 1) if devices % parts == 0]
    for batch in (_FEWEST_USEFUL, 1):
        shapes = make_shapes(work, arch, platform, batch, batch)
        for parts in divisors:
            split = Split(arch, parts)
            needed = split.parameters_per_part() * dtype.itemsize
            needed += shapes.working_bytes(split, dtype)
            if needed <= memory * platform.usable:
                return parts
    raise ModelError(
        f"the model needs {needed / GIB:.1f} GiB on each of this host's {devices} devices, which "
        f"have {memory / GIB:.1f} GiB; use bfloat16, or more or larger devices per host"
    )
