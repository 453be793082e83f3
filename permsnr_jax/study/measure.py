"""Fills gaps: requests go to the back end, and its outcomes into chunks."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from permsnr_jax.backend import (
    MOST_WAITING_BYTES,
    Generation,
    Loaded,
    Outcome,
    Request,
    in_streams,
    run_each_once,
)
from permsnr_jax.errors import ModelError
from permsnr_jax.io.stopwatch import Stopwatch
from permsnr_jax.models.chat import Chat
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
    chunk_prompts: int
    writer: Writer
    decoder: Executor  # the helper that has the tokenizer
    on_filled: Callable[[ResultFolder], None]


class Stream(NamedTuple):
    """Similar work runs as one, so that slots stay full across chunks and settings."""

    requests: list[Request]
    generation: Generation | None
    chunks: list[tuple[Part, list[Gap]]]  # in the order of the requests


def measure(
    model: Loaded,
    work: Sequence[Stream],
    bar: Bar,
    stopwatch: Stopwatch,
    may_go_on: Callable[[], bool],
) -> None:
    """A thread commits the chunks. The devices wait for it only if it falls far behind."""
    unwritten: dict[Future[None], int] = {}  # the bytes of their states, oldest first
    left = collections.Counter(part for stream in work for part, _ in stream.chunks)
    with ThreadPoolExecutor(1) as thread, stopwatch.on("stream"):
        for part, gaps, outcomes in _finished_chunks(model, work, bar):
            for commit in list(unwritten):
                if commit.done() or sum(unwritten.values()) > MOST_WAITING_BYTES:
                    with stopwatch.on("waiting"):
                        commit.result()
                    del unwritten[commit]
            goes_on = may_go_on()
            left[part] -= 1
            commit = thread.submit(_commit, part, gaps, outcomes, is_last=not left[part])
            unwritten[commit] = sum(outcome.pooled.nbytes for outcome in outcomes)
            if not goes_on:
                break
    for commit in unwritten:
        commit.result()


def streams(parts: Sequence[Part]) -> Iterator[Stream]:
    chunked = [
        (part, _in_chunks(alike, part.chunk_prompts))
        for samples in (False, True)
        for part in parts
        if (alike := [gap for gap in part.gaps if (gap.response is not None) == samples])
    ]
    works = [part.prompts.work_for([*itertools.chain(*chunks)]) for part, chunks in chunked]
    for stream in in_streams([(asked, how and how.sampling) for asked, how in works]):
        requests = [request for index in stream for request in works[index][0]]
        if generation := works[stream[0]][1]:
            identities = [how.identities for index in stream if (how := works[index][1])]
            generation = replace(generation, identities=np.concatenate(identities))
        chunks = [(chunked[index][0], gaps) for index in stream for gaps in chunked[index][1]]
        yield Stream(requests, generation, chunks)


def _finished_chunks(
    model: Loaded, work: Sequence[Stream], bar: Bar
) -> Iterator[tuple[Part, list[Gap], list[Outcome]]]:
    for requests, generation, chunks in work:
        numbers = [number for number, (_, gaps) in enumerate(chunks) for _ in gaps]
        arrived = collections.defaultdict(list)
        run = functools.partial(run_each_once, model) if requests[0].items else model.run
        for outcome in run(requests, generation, bar.work):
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


def _decoded(chat: Chat, stops: Sequence[str], sampled: list[tuple[list[int], bool]]) -> list[Row]:
    rows = []
    for response in sampled:
        text, tokens, finished = chat.response(*response, stops)
        row = Row(text=text, finished=finished, tokens=len(tokens))
        rows.append(row if finished else row | Row(token_ids=tokens))
    return rows


def _commit(part: Part, gaps: Sequence[Gap], outcomes: Sequence[Outcome], is_last: bool) -> None:
    prompts = part.prompts
    rows = []
    for gap, outcome in zip(gaps, outcomes, strict=True):
        row = Row(problem=gap.prompt[0], ordering=gap.prompt[1], choice_scores=outcome.scores)
        rows.append(row | Row(prompt_tokens=len(prompts.request(gap.prompt).tokens)))
    if gaps[0].response is not None:
        sampled = [(outcome.tokens, outcome.finished) for outcome in outcomes]
        decoded = part.decoder.submit(_decoded, prompts.chat, prompts.sampling.stop, sampled)
        rows = [row | response for row, response in zip(rows, decoded.result(), strict=True)]
    states = {
        pooling: np.stack([outcome.pooled[index] for outcome in outcomes])
        for index, pooling in enumerate(prompts.size.poolings)
        if pooling in gaps[0].poolings
    }
    largest = max((max(pooled.max(), -pooled.min()) for pooled in states.values()), default=0)
    if largest > LARGEST_STATE:
        raise ModelError(
            f"its hidden states reach {largest:.0e}, and their squares would overflow; check the "
            "checkpoint's weights"
        )
    part.writer.commit(rows, states)
    if is_last:
        part.on_filled(part.writer.folder)
