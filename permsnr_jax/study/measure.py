"""Fills gaps: requests go to the back end, and its outcomes into chunks."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from permsnr_jax.backend import Loaded, Outcome, in_streams, run_each_once
from permsnr_jax.errors import ModelError
from permsnr_jax.study.progress import Bar
from permsnr_jax.study.prompts import Prompts
from permsnr_jax.study.target import Gap
from permsnr_jax.workdir.chunks import Row
from permsnr_jax.workdir.folder import ResultFolder
from permsnr_jax.workdir.writer import Writer

LARGEST_STATE = 1e18  # its square is close to the largest float32


@dataclass(frozen=True, eq=False)
class Part:
    """This host's share of one result."""

    prompts: Prompts
    gaps: list[Gap]
    writer: Writer
    on_filled: Callable[[ResultFolder], None]


def measure(
    model: Loaded,
    parts: Sequence[Part],
    chunk_prompts: int,
    bar: Bar,
    may_go_on: Callable[[], bool],
) -> None:
    last: Future[None] | None = None
    left = collections.Counter({part: len(part.gaps) for part in parts})
    with ThreadPoolExecutor(1) as thread:  # writing overlaps the devices' work
        for part, gaps, outcomes in _finished_chunks(model, parts, chunk_prompts, bar):
            if last:
                last.result()
            goes_on = may_go_on()
            left[part] -= len(gaps)
            last = thread.submit(_commit, part, gaps, outcomes, is_last=not left[part])
            if not goes_on:
                break
    if last:
        last.result()


def _finished_chunks(
    model: Loaded, parts: Sequence[Part], most: int, bar: Bar
) -> Iterator[tuple[Part, list[Gap], list[Outcome]]]:
    """Similar work runs as one stream, so slots stay full across chunks and settings."""
    chunked = [
        (part, _in_chunks(alike, most))
        for samples in (False, True)
        for part in parts
        if (alike := [gap for gap in part.gaps if (gap.response is not None) == samples])
    ]
    works = [part.prompts.work_for([*itertools.chain(*chunks)]) for part, chunks in chunked]
    for stream in in_streams([(asked, how and how.sampling) for asked, how in works]):
        requests = [request for index in stream for request in works[index][0]]
        if generation := works[stream[0]][1]:
            identities = [how.identities for index in stream if (how := works[index][1])]
            generation = replace(
                generation, identities=np.concatenate(identities), on_work=bar.work
            )
        chunks = [(chunked[index][0], gaps) for index in stream for gaps in chunked[index][1]]
        numbers = [number for number, (_, gaps) in enumerate(chunks) for _ in gaps]
        arrived = collections.defaultdict(list)
        run = functools.partial(run_each_once, model) if requests[0].items else model.run
        for outcome in run(requests, generation):
            bar.advance(len(outcome.tokens) + outcome.finished)
            arrived[number := numbers[outcome.index]].append(outcome)
            if len(arrived[number]) == len(chunks[number][1]):
                yield *chunks[number], sorted(arrived.pop(number), key=lambda done: done.index)


def _in_chunks(gaps: list[Gap], most: int) -> list[list[Gap]]:
    """A chunk's prompts lack the same poolings, and it never ends within a problem."""
    chunks: list[list[Gap]] = []
    by_poolings = sorted(gaps, key=lambda gap: gap.poolings)
    for (poolings, _), group in itertools.groupby(by_poolings, lambda g: (g.poolings, g.prompt[0])):
        more = list(group)
        if not chunks or chunks[-1][0].poolings != poolings or len(chunks[-1]) + len(more) > most:
            chunks.append([])
        chunks[-1] += more
    return chunks


def _commit(part: Part, gaps: Sequence[Gap], outcomes: Sequence[Outcome], is_last: bool) -> None:
    prompts = part.prompts
    rows = []
    for gap, outcome in zip(gaps, outcomes, strict=True):
        row = Row(problem=gap.prompt[0], ordering=gap.prompt[1], choice_scores=outcome.scores)
        row["prompt_tokens"] = len(prompts.request(gap.prompt).tokens)
        if gap.response is not None:
            stops = prompts.sampling.stop
            text, tokens, finished = prompts.chat.response(outcome.tokens, outcome.finished, stops)
            row |= {"text": text, "finished": finished, "tokens": len(tokens)}
            row |= {} if finished else {"token_ids": tokens}
        rows.append(row)
    states = {
        pooling: np.stack([outcome.pooled[index] for outcome in outcomes])
        for index, pooling in enumerate(prompts.size.poolings)
        if pooling in gaps[0].poolings
    }
    largest = max((np.abs(pooled).max() for pooled in states.values()), default=0)
    if largest > LARGEST_STATE:
        raise ModelError(
            f"its hidden states reach {largest:.0e}, and their squares would overflow; check the "
            "checkpoint's weights"
        )
    part.writer.commit(rows, states)
    if is_last:
        part.on_filled(part.writer.folder)
