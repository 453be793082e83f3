"""One model in one setting: from prompts to committed chunks to a final result."""

import collections
import contextlib
import dataclasses
import logging
import sys
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from tqdm import tqdm

from permsnr_jax.backend import Outcome
from permsnr_jax.config.fields import Config
from permsnr_jax.engine.runner import Runner
from permsnr_jax.engine.verify.compare import confirm
from permsnr_jax.errors import ModelError
from permsnr_jax.io import files
from permsnr_jax.study.hosts import Hosts
from permsnr_jax.study.job import Job
from permsnr_jax.study.summarise import finalise
from permsnr_jax.workdir.folder import ResultFolder, Row

log = logging.getLogger(__name__)

Chunk = tuple[list[int], list[Outcome]]  # problems, and their outcomes in order

# What must not change between the chunks of one result, beyond what the manifest holds fixed.
_FIXED_DETAILS = ("tokens_digest", "stop_tokens", "sampling")
_CHECKED_STEPS = 64
_UNWRITTEN_CHUNKS = 8  # that may wait in memory while the first one is checked


def measure(job: Job, runner: Runner, folder: ResultFolder, config: Config, hosts: Hosts) -> None:
    """Computes what the folder lacks, shared among the hosts, and makes the result final."""
    todo = hosts.leader(lambda: _start(job, folder))
    prompts = config.chunk_prompts or runner.hardware.platform.chunk_prompts
    size = prompts // len(job.setting.orderings)
    share = np.array_split(np.array(todo, int), hosts.count)[hosts.index].tolist()
    chunks = [share[start : start + max(size, 1)] for start in range(0, len(share), max(size, 1))]
    hosts.everyone(lambda: _compute(job, runner, folder, chunks, hosts))
    hosts.leader(lambda: finalise(job, folder, config, runner.arch))


def _start(job: Job, folder: ResultFolder) -> list[int]:
    done = folder.chunks.sweep(trust_stamps=False)
    before = folder.read("run.json") if done else None
    for key in _FIXED_DETAILS if before else ():
        if before and before[key] != job.details[key]:
            raise ModelError(
                f"its {key} differs from that of the chunks in {folder.path}; restore the earlier "
                "version of transformers, or delete that folder"
            )
    files.write_json(folder.path / "run.json", job.details)
    example = job.chat.decode(job.requests[0].tokens.tolist())
    files.write_file(folder.path / "prompt.txt", example)
    if done:
        log.info("resuming: %d of %d problems are done", len(done), len(job.problems))
    return [problem for problem in job.problems if problem not in done]


def _compute(
    job: Job, runner: Runner, folder: ResultFolder, chunks: list[list[int]], hosts: Hosts
) -> None:
    is_checked = runner.hardware.platform.self_check and bool(chunks)
    writes: collections.deque[Future[None]] = collections.deque()
    check: Future[None] | None = None

    def commit(problems: list[int], outcomes: list[Outcome]) -> None:
        if check is not None:
            check.result()
        _commit(job, folder, problems, outcomes)

    finished = _finished_chunks(_with_logits(job, chunks[0]) if is_checked else job, runner, chunks)
    # Checking and writing overlap the devices' work. The progress bar ends before any error shows.
    with contextlib.closing(finished), ThreadPoolExecutor(1) as writer:
        for problems, outcomes in _starting_with(chunks[0], finished) if is_checked else finished:
            if is_checked and check is None:
                check = writer.submit(_check, job, runner, outcomes)
            writes.append(writer.submit(commit, problems, outcomes))
            backlog = _UNWRITTEN_CHUNKS if check and not check.done() else 1
            while writes and (len(writes) > backlog or writes[0].done()):
                writes.popleft().result()
            if hosts.peer_has_failed():
                break
        for write in writes:
            write.result()


def _with_logits(job: Job, problems: list[int]) -> Job:
    """Asks for the logits of these problems' first and last prompts, which `_check` reads."""
    orderings, requests = len(job.setting.orderings), list(job.requests)
    for index in (problems[0] * orderings, (problems[-1] + 1) * orderings - 1):
        requests[index] = dataclasses.replace(requests[index], logit_steps=_CHECKED_STEPS)
    return dataclasses.replace(job, requests=requests)


def _check(job: Job, runner: Runner, outcomes: list[Outcome]) -> None:
    ends = [outcomes[0], outcomes[-1]]
    sampling = job.generation.sampling if job.generation else None
    confirm(runner, [job.requests[outcome.index] for outcome in ends], ends, sampling)


def _starting_with(problems: list[int], finished: Iterator[Chunk]) -> Iterator[Chunk]:
    earlier: list[Chunk] = []
    for chunk in finished:
        if chunk[0] == problems:
            yield from (chunk, *earlier)
            break
        earlier.append(chunk)
    yield from finished


def _finished_chunks(
    job: Job, runner: Runner, chunks: list[list[int]]
) -> Generator[Chunk, None, None]:
    """One stream runs through all chunks, so that slots never drain between them."""
    orderings = len(job.setting.orderings)
    chunk_of = {problem: number for number, chunk in enumerate(chunks) for problem in chunk}
    indices = [problem * orderings + o for problem in chunk_of for o in range(orderings)]
    generation = job.generation and dataclasses.replace(
        job.generation, identities=job.generation.identities[indices]
    )
    label = " ".join(filter(None, map(job.details.get, ("setting", "model", "condition"))))
    arrived: dict[int, list[Outcome]] = {}
    # In a log file, each refresh would be a line.
    interval = 0.5 if sys.stderr.isatty() else 30
    with tqdm(
        total=len(indices),
        desc=label,
        unit=" prompts",
        smoothing=0,
        mininterval=interval,
        miniters=1,
    ) as progress:
        for outcome in runner.run([job.requests[index] for index in indices], generation):
            outcome.index = indices[outcome.index]
            number = chunk_of[outcome.index // orderings]
            arrived.setdefault(number, []).append(outcome)
            progress.update()
            if len(arrived[number]) == len(chunks[number]) * orderings:
                yield chunks[number], sorted(arrived.pop(number), key=lambda done: done.index)


def _commit(job: Job, folder: ResultFolder, problems: list[int], outcomes: list[Outcome]) -> None:
    rows = []
    for outcome in outcomes:
        problem, ordering = divmod(outcome.index, len(job.setting.orderings))
        row: Row = {"problem": problem, "ordering": ordering, "choice_scores": outcome.scores}
        row["prompt_tokens"] = len(job.requests[outcome.index].tokens)
        if job.generation:
            text = job.chat.decode(outcome.tokens)
            row |= {"text": text, "finished": outcome.finished, "tokens": len(outcome.tokens)}
        rows.append(row)
    states = {}
    for index, pooling in enumerate(job.details["poolings"]):
        stacked = np.stack([outcome.pooled[index] for outcome in outcomes])
        states[pooling] = stacked.reshape(len(problems), -1, *stacked.shape[1:])
    folder.chunks.commit(problems, rows, states)
