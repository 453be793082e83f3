"""The scheduler and the page table, against a pool that records whose positions each page holds."""

import collections

import numpy as np
import pytest
from hypothesis import event, given
from hypothesis import strategies as st

from permsnr_jax.engine.page_table import PageTable
from permsnr_jax.engine.scheduler import Response, Scheduler

PAGE, SHARED = 4, 2
# The prompt's positions, the limit, and the step at which a stop token comes.
RESPONSES = st.lists(
    st.tuples(st.integers(0, 12), st.integers(1, 30), st.integers(1, 40)), min_size=1, max_size=30
)


def simulate(responses, spare, slots, steps, lag, overbooks):
    """Returns how many pauses there were."""
    pages = SHARED + max(-(-(start + limit) // PAGE) for start, limit, _ in responses) + spare
    table = PageTable(pages, SHARED)
    scheduler = Scheduler(table, PAGE, slots, steps, overbooks)
    largest = Response(-1, max(r[0] for r in responses), max(r[1] for r in responses))
    waiting, unread = collections.deque(enumerate(responses)), collections.deque()
    pool, saved, sampled, pauses = {}, {}, collections.Counter(), 0

    def write(index, positions):
        for at in positions:
            pool[table.owned[index][at // PAGE], at % PAGE] = (index, at)

    def contents(owned):
        return [[pool.get((page, offset)) for offset in range(PAGE)] for page in owned]

    def restore(owned, held):
        for page, items in zip(owned, held, strict=False):
            pool.update({(page, offset): item for offset, item in enumerate(items)})

    for _ in range(sum(limit + 2 for _, limit, _ in responses)):
        for _ in range(min(scheduler.room(largest), len(waiting))):
            index, (start, limit, _) = waiting.popleft()
            scheduler.admit(Response(index, start, limit))
            write(index, range(start))
        planned = scheduler.plan()
        saved |= {index: contents(owned) for index, owned in planned.paused.items()}
        pauses += len(planned.paused)
        for index, owned in planned.resumed.items():
            restore(owned, saved.pop(index))
        for source, target in table.compact(table.used):
            restore([target], contents([source]))

        owned = [page for row_pages in table.owned.values() for page in row_pages]
        assert sorted(owned) == list(range(SHARED, table.used)), "leaked, or owned twice"
        assert len(planned.rows) <= slots
        assert planned.rows or scheduler.idle
        for index, first, count in planned.rows:
            assert first == sampled[index]
            sampled[index] += count
            end = responses[index][0] + sampled[index]
            write(index, range(end - count, end))
            held = [item for page in contents(table.owned[index]) for item in page]
            assert held[:end] == [(index, at) for at in range(end)]
        scheduler.dispatched(planned)
        unread.append(planned.rows)
        for index, first, count in unread.popleft() if len(unread) > lag else ():
            if first + count >= responses[index][2]:
                scheduler.finish(index)
        if scheduler.idle and not waiting:
            break

    assert scheduler.idle
    assert (table.free, table.owned) == (pages - SHARED, {})
    for index, (_, limit, stop) in enumerate(responses):
        assert min(limit, stop) <= sampled[index] <= min(limit, stop - 1 + (1 + lag) * steps)
    return pauses


@given(
    *(RESPONSES, st.integers(0, 25), st.integers(1, 20), st.integers(1, 6)),
    *(st.integers(0, 1), st.booleans()),
)
def test_every_response_finishes_with_its_own_pages(responses, spare, slots, steps, lag, overbooks):
    event("paused", bool(simulate(responses, spare, slots, steps, lag, overbooks)))


def test_responses_pause_only_when_the_pool_is_short_and_overbooked():
    responses, options = [(2, 30, 40)] * 6, {"slots": 6, "steps": 2, "lag": 1}
    assert simulate(responses, spare=4, overbooks=True, **options) > 0
    assert simulate(responses, spare=40, overbooks=True, **options) == 0
    assert simulate(responses, spare=4, overbooks=False, **options) == 0


def paused_share_and_rounds(lengths, limit, overbooks=False):
    """With the pool, the slots and the prompts of an 8B model on an H100."""
    table = PageTable(3300, 1)
    scheduler = Scheduler(table, 128, 896, 8, overbooks)
    waiting = collections.deque(Response(index, 190, limit) for index in range(len(lengths)))
    paused = rounds = 0
    while waiting or not scheduler.idle:
        for _ in range(min(scheduler.room(Response(-1, 190, limit)), len(waiting))):
            scheduler.admit(waiting.popleft())
        scheduler.dispatched(planned := scheduler.plan())
        paused += sum(map(len, planned.paused.values()))
        rounds += 1
        for index, first, count in planned.rows:
            if first + count >= lengths[index]:
                scheduler.finish(index)
    return paused / np.ceil((190 + np.minimum(lengths, limit)) / 128).sum(), rounds


@pytest.mark.parametrize("limit", [256, 1024])
def test_responses_that_all_reach_the_limit_do_not_pause(limit):
    lengths = np.full(3000, limit)
    assert paused_share_and_rounds(lengths, limit)[0] == 0
    assert paused_share_and_rounds(lengths, limit, overbooks=True)[0] > 0.02


@pytest.mark.parametrize("limit", [1024, 32768])
def test_responses_that_stop_early_fill_the_pool_all_the_same(limit):
    lengths = np.random.default_rng(0).lognormal(np.log(350), 0.5, 15_000).clip(1, 1024)
    share, rounds = paused_share_and_rounds(lengths, limit)
    assert share < 0.02
    assert rounds < 1.06 * paused_share_and_rounds(lengths, limit, overbooks=True)[1]
