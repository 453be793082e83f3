"""Fills a result's gaps: requests go to the back end, and its outcomes into chunks."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from permsnr_jax.backend import Loaded, Outcome
from permsnr_jax.errors import ModelError
from permsnr_jax.io import files
from permsnr_jax.study.hosts import Hosts
from permsnr_jax.study.job import Job
from permsnr_jax.study.progress import Progress
from permsnr_jax.study.target import Gap
from permsnr_jax.workdir.chunks import Row, checksum

_LARGEST = 1e18  # float32 ends near its square


@dataclasses.dataclass(frozen=True)
class Measurer:
    hosts: Hosts
    chunk_prompts: int
    progress: Progress

    def measure(self, job: Job, load: Callable[[], Loaded]) -> Job:
        """Every host calls it, and takes an equal share of the problems. Loads only if it must."""
        hosts, folder, gaps = self.hosts, job.target.folder, list[Gap]()

        def look() -> dict[str, int]:
            gaps.extend(job.target.gaps(job.checkpoint))
            return {f"what {folder.path.name} lacks": checksum([vars(gap) for gap in gaps])}

        hosts.leader(lambda: _refuse_other_tokens(job))
        hosts.agree(look)
        if gaps:  # only the weights say whether the head is tied
            job = job.noting(parameters=load().parameters, device=job.placement.device)
            job = job.noting(weights=hosts.leader(lambda: job.checkpoint.weights))
        hosts.leader(lambda: _record_start(job))
        if gaps:
            problems = np.array_split(sorted({gap.key[0] for gap in gaps}), hosts.count)
            share = set(problems[hosts.index].tolist())
            hosts.everyone(lambda: self._fill(job, load(), [g for g in gaps if g.key[0] in share]))
        return job

    def _fill(self, job: Job, model: Loaded, gaps: list[Gap]) -> None:
        last: Future[None] | None = None
        finished = self._finished_chunks(job, model, gaps)
        # Writing overlaps the devices' work. The progress bar ends before any error shows.
        with contextlib.closing(finished), ThreadPoolExecutor(1) as writer:
            for chunk, outcomes in finished:
                if last:
                    last.result()
                last = writer.submit(_commit, job, chunk, outcomes)
                if self.hosts.peer_has_failed():
                    break
        if last:
            last.result()

    def _finished_chunks(
        self, job: Job, model: Loaded, gaps: list[Gap]
    ) -> Generator[tuple[list[Gap], list[Outcome]], None, None]:
        """One stream runs through all chunks that sample, so slots never drain between them."""
        with self.progress.bar(job.label, len(gaps)) as advance:
            for samples in (False, True):
                own = [gap for gap in gaps if (gap.response is not None) == samples]
                chunks = _in_chunks(own, self.chunk_prompts)
                numbers = [number for number, chunk in enumerate(chunks) for _ in chunk]
                arrived: dict[int, list[Outcome]] = {}
                for outcome in model.run(*job.work_for([*itertools.chain(*chunks)])) if own else ():
                    advance()
                    number = numbers[outcome.index]
                    arrived.setdefault(number, []).append(outcome)
                    if len(arrived[number]) == len(chunks[number]):
                        yield chunks[number], sorted(arrived.pop(number), key=lambda o: o.index)


def _in_chunks(gaps: list[Gap], most: int) -> list[list[Gap]]:
    """A chunk's prompts lack the same poolings, and it never ends within a problem."""
    chunks: list[list[Gap]] = []
    by_poolings = sorted(gaps, key=lambda gap: gap.poolings)
    for (poolings, _), group in itertools.groupby(by_poolings, lambda g: (g.poolings, g.key[0])):
        more = list(group)
        if not chunks or chunks[-1][0].poolings != poolings or len(chunks[-1]) + len(more) > most:
            chunks.append([])
        chunks[-1] += more
    return chunks


def _commit(job: Job, gaps: Sequence[Gap], outcomes: Sequence[Outcome]) -> None:
    rows = []
    for gap, outcome in zip(gaps, outcomes, strict=True):
        row = Row(problem=gap.key[0], ordering=gap.key[1], choice_scores=outcome.scores)
        row["prompt_tokens"] = len(job.request(gap.key).tokens)
        if gap.response is not None:
            chat, stops = job.prompts.chat, job.prompts.sampling.stop
            text, tokens, finished = chat.response(outcome.tokens, outcome.finished, stops)
            row |= {"text": text, "finished": finished, "tokens": len(tokens)}
            row |= {} if finished else {"token_ids": tokens}
        rows.append(row)
    states = {
        pooling: np.stack([outcome.pooled[index] for outcome in outcomes])
        for index, pooling in enumerate(job.target.size.poolings)
        if pooling in gaps[0].poolings
    }
    if (largest := max((np.abs(each).max() for each in states.values()), default=0)) > _LARGEST:
        raise ModelError(
            f"its hidden states reach {largest:.0e}, and their squares would overflow; check the "
            "checkpoint's weights"
        )
    job.target.folder.chunks.commit(rows, states)


def _refuse_other_tokens(job: Job) -> None:
    """The same files can give other tokens under another version of transformers."""
    folder, size, now = job.target.folder, job.target.size, job.provenance
    held, before = folder.chunks.held(), folder.read("run.json")
    for record in (folder.stated(), before):
        if record and record.get("fault"):
            raise ModelError(f"its result in {job.target.setting.name} is wrong: {record['fault']}")
    lengths = {key: held[key].prompt_tokens for key in job.target.prompts() if key in held}
    changed = {"token ids": any(len(job.request(key).tokens) != n for key, n in lengths.items())}
    if held and before:
        problems, orderings = before["problem_range"][1], before["orderings"]
        if problems <= size.problems and orderings <= size.orderings:
            changed["token ids"] |= before["tokens_digest"] != job.prompts.digest(
                problems, orderings
            )
        changed["stop tokens"] = before["stop_tokens"] != now.stop_tokens
        if before["sampling"]["max_new_tokens"] and size.new_tokens:
            limit = {"max_new_tokens": size.new_tokens}
            changed["sampling values"] = before["sampling"] | limit != now.sampling
    if what := next(filter(changed.get, changed), None):
        raise ModelError(
            f"its {what} differ from those of the chunks in {folder.path}; restore the earlier "
            "version of transformers, or delete that folder"
        )


def _record_start(job: Job) -> None:
    path = job.target.folder.path
    files.write_json(path / "run.json", job.described())
    files.write_file(
        path / "prompt.txt", job.prompts.chat.decode(job.request((0, 0)).tokens.tolist())
    )
