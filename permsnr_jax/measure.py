"""One model in one setting: from prompts to committed chunks to a final result."""

import dataclasses
import hashlib
import logging
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from tqdm import tqdm

from permsnr_jax import storage
from permsnr_jax.analysis.controls import snr_controls
from permsnr_jax.analysis.snr import snr_terms
from permsnr_jax.config import Study
from permsnr_jax.engine.hosts import Hosts
from permsnr_jax.engine.runner import Runner
from permsnr_jax.engine.shapes import Workload
from permsnr_jax.engine.stream import Generation, Outcome
from permsnr_jax.engine.tree import Request, workload
from permsnr_jax.errors import ModelError
from permsnr_jax.models.chat import TEMPLATE_DATE, Chat
from permsnr_jax.models.checkpoint import Checkpoint
from permsnr_jax.tasks.problem import Setting
from permsnr_jax.workdir.result import MEAN, ResultFolder, Row

log = logging.getLogger(__name__)

# A few seconds' work or more, so that writing stays a small share of it.
_CHUNK_PROMPTS = {"cpu": 50, "accelerator": 500}
# What must not change between the chunks of one result, beyond what the manifest holds fixed.
_FIXED_DETAILS = ("tokens_digest", "stop_tokens", "sampling")


@dataclass(frozen=True)
class Job:
    """A setting, tokenised for one model."""

    setting: Setting
    chat: Chat
    requests: list[Request]  # problem by problem
    generation: Generation | None
    details: dict[str, Any]  # stored with the result

    @property
    def problems(self) -> range:
        return range(*self.details["problem_range"])

    @property
    def work(self) -> Workload:
        new_tokens = self.generation.sampling.max_new_tokens if self.generation else 0
        return workload(self.requests, new_tokens)

    def with_details(self, **details: Any) -> "Job":
        return dataclasses.replace(self, details=self.details | details)


def prepare(model: str, checkpoint: Checkpoint, chat: Chat, setting: Setting, study: Study) -> Job:
    conversations = setting.conversations()
    prompts = chat.encode(conversations)
    poolings = sorted(set(study.controls.poolings))
    spans = _spans(chat, setting, prompts, poolings)
    replies = [
        tuple(chat.reply_tokens(f"Answer: {choice}") for choice in problem.choices)
        if study.controls.forced_choice
        else ()
        for problem in setting.problems
    ]
    orderings = len(setting.orderings)
    requests = [Request(p, spans[i], replies[i // orderings]) for i, p in enumerate(prompts)]
    work, context = workload(requests, 0), checkpoint.architecture.context
    if work.longest + work.choice_length - 1 > context:
        raise ModelError(
            f"a prompt and its choices pass the context length of {context}; use shorter prompts"
        )

    sampling = study.sampling.resolve(checkpoint.generation_config)
    generation = None
    if sampling.max_new_tokens and not checkpoint.is_twin:  # a twin would babble to the limit
        identities = [(study.seed, *divmod(index, orderings)) for index in range(len(prompts))]
        generation = Generation(sampling, chat.stop_tokens, np.array(identities, np.uint32))
    example = chat.render(conversations[0])
    details = {
        "model": model,
        "setting": setting.name,
        # A converted checkpoint has the size and family of the model that it was made from.
        "source": (checkpoint.conversion or {}).get("source", model),
        "problem_range": [0, len(setting.problems)],
        "orderings": orderings,
        "seed": study.seed,
        "revision": checkpoint.commit,
        "twin": checkpoint.is_twin,
        "poolings": [MEAN, *poolings],
        "sampling": dataclasses.asdict(sampling) | {"preset": study.sampling.preset},
        "stop_tokens": list(chat.stop_tokens),
        "prompt_style": chat.style,
        "template_date": TEMPLATE_DATE,
        "opens_thinking": example.rstrip().endswith("<think>"),
        "tokens_digest": hashlib.sha256(np.concatenate(prompts).astype("<i4").data).hexdigest(),
    }
    return Job(setting, chat, requests, generation, details)


def _spans(
    chat: Chat, setting: Setting, prompts: Sequence[np.ndarray], poolings: Sequence[str]
) -> list[tuple[tuple[int, int], ...]]:
    found = {
        "without_first": [(1, len(prompt)) for prompt in prompts],
        "last_token": [(len(prompt) - 1, len(prompt)) for prompt in prompts],
    }
    texts = {
        "rules": lambda problem, ordering: problem.lines_text(ordering),
        "question": lambda problem, ordering: problem.question or problem.after,
    }
    if names := [name for name in poolings if name in texts]:
        parts = [
            [texts[name](problem, ordering) for name in names]
            for problem in setting.problems
            for ordering in setting.orderings
        ]
        located = chat.token_spans(setting.conversations(), parts)
        found |= {name: [spans[i] for spans in located] for i, name in enumerate(names)}
    return [tuple(found[name][index] for name in poolings) for index in range(len(prompts))]


def measure(job: Job, runner: Runner, folder: ResultFolder, study: Study, hosts: Hosts) -> None:
    """Computes what the folder lacks, shared among the hosts, and makes the result final."""
    todo = hosts.leader(lambda: _start(job, folder))
    platform = "cpu" if runner.hardware.platform == "cpu" else "accelerator"
    size = (study.chunk_prompts or _CHUNK_PROMPTS[platform]) // len(job.setting.orderings)
    share = np.array_split(np.array(todo, int), hosts.count)[hosts.index].tolist()
    chunks = [share[start : start + max(size, 1)] for start in range(0, len(share), max(size, 1))]
    hosts.everyone(lambda: _compute(job, runner, folder, chunks, hosts))
    hosts.leader(lambda: _finalise(job, folder, study))


def _start(job: Job, folder: ResultFolder) -> list[int]:
    done = folder.chunks.sweep(trust_stamps=False)
    before = folder.read("run.json") if done else None
    for key in _FIXED_DETAILS if before else ():
        if before and before[key] != job.details[key]:
            raise ModelError(
                f"its {key} differs from that of the chunks in {folder.path}; restore the earlier "
                "version of transformers, or delete that folder"
            )
    storage.write_json(folder.path / "run.json", job.details)
    example = job.chat.decode(job.requests[0].tokens.tolist())
    storage.write_file(folder.path / "prompt.txt", example)
    if done:
        log.info("resuming: %d of %d problems are done", len(done), len(job.problems))
    return [problem for problem in job.problems if problem not in done]


def _compute(
    job: Job, runner: Runner, folder: ResultFolder, chunks: list[list[int]], hosts: Hosts
) -> None:
    with ThreadPoolExecutor(1) as writer:  # writing overlaps the devices' next batch
        writing = None
        for problems, outcomes in _finished_chunks(job, runner, chunks):
            if writing is not None:
                writing.result()
            writing = writer.submit(_commit, job, folder, problems, outcomes)
            if hosts.peer_has_failed():
                break
        if writing is not None:
            writing.result()


def _finished_chunks(
    job: Job, runner: Runner, chunks: list[list[int]]
) -> Iterator[tuple[list[int], list[Outcome]]]:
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


def _finalise(job: Job, folder: ResultFolder, study: Study) -> None:
    rows = [row for record in folder.chunks.records() for row in record["rows"]]
    rows.sort(key=lambda row: (row["problem"], row["ordering"]))
    states = folder.chunks.states(MEAN, job.problems)
    terms = snr_terms(states)
    if study.controls.snr:
        lengths = np.array([row["prompt_tokens"] for row in rows]).reshape(states.shape[:2])
        storage.write_json(folder.path / "controls.json", snr_controls(states, lengths, study.seed))
    del states
    summary = {
        "snr": float(terms.ratio.mean()),
        "problems": len(job.problems),
        **job.details,
        "snr_by_layer": terms.ratio.tolist(),
        "between_by_layer": terms.between.tolist(),
        "within_by_layer": terms.within.tolist(),
        "snr_by_pooling": {
            pooling: snr_terms(folder.chunks.states(pooling, job.problems)).ratio.tolist()
            for pooling in job.details["poolings"][1:]
        },
        "pooled_kept": study.keep_pooled,
    }
    folder.write_final(job.setting, summary, rows)
    if not study.keep_pooled:
        folder.chunks.drop()
