"""A page table, as the arrays that programs take."""

from collections.abc import Sequence

import numpy as np

from permsnr_jax.config.fields import Sampling
from permsnr_jax.engine.decode import Rows
from permsnr_jax.engine.pages import NO_PAGE, UNOWNED, Fills, Ownership
from permsnr_jax.engine.shapes import Shapes
from permsnr_jax.models.decoder import NO_WINDOW


def make_fills(owned: Sequence[Sequence[int]], prefix: int, shapes: Shapes) -> Fills:
    """The pages that a forward pass writes, given the pages that each of its prompts owns."""
    page = shapes.platform.page
    first = prefix - page if shapes.kernel_reads_prefix else 0
    entries = [(shared, 0, first + shared * page) for shared in range(shapes.prefix_pages) if owned]
    for request, pages in enumerate(owned):
        places = enumerate(pages[: shapes.prompt_pages])
        entries += [(target, request, prefix + place * page) for place, target in places]
    padding = shapes.prefix_pages + shapes.prompts * shapes.prompt_pages - len(entries)
    targets, requests, starts = np.array(entries + [(NO_PAGE, 0, 0)] * padding, np.int32).T
    return Fills(targets, requests, starts, np.array([len(entries)], np.int32))


def make_rows(
    owned: Sequence[Sequence[int]],
    prefix: int,
    extent: tuple[int, int],
    sampling: Sampling,
    shapes: Shapes,
) -> Rows:
    """Rows with no steps to take yet. Row `i` owns the pages `owned[i]`."""
    rows, pages = extent
    table = np.zeros((rows, shapes.row_pages), np.int32)
    for row, row_pages in enumerate(owned):
        table[row, : len(row_pages)] = row_pages
    owner = np.zeros(pages, np.int32)
    start = np.full(pages, UNOWNED, np.int32)
    owners, places = table.nonzero()
    owner[table[owners, places]] = owners
    start[table[owners, places]] = prefix + places * shapes.platform.page
    ownership = Ownership(table, owner, start, table.max()[None] + 1, np.array([prefix], np.int32))
    token, source, position, place, step, steps = np.zeros((6, rows), np.int32)
    penalised = sampling.repetition_penalty != 1
    history = np.zeros((rows, shapes.length + shapes.response), np.int32) if penalised else None
    identity = np.zeros((rows, 3), np.uint32)
    positions = np.full((rows, shapes.length), NO_WINDOW, np.int32) if shapes.sets else None
    return Rows(
        token, source, position, place, step, steps, identity, history, positions, ownership
    )
