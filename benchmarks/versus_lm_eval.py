"""Options and examples in several orders: our engine beside lm-evaluation-harness.

    pip install ".[lm-eval]"
    python benchmarks/versus_lm_eval.py [--peer-tokens N] [--only WORK]

Both score the same prompts with SmolLM2-135M in float32, from text to log-likelihoods, after a
warm-up. Ours also pools every layer. The questions are random words, of MMLU's lengths.
"""

import argparse
import json
import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from scipy import stats

MODEL = "HuggingFaceTB/SmolLM2-135M"
QUESTIONS = 200
BATCHES = (1, 4, 16)
WORKS = {  # each one's config and flags
    "zero-shot": ("mmlu", {}),
    "five-shot": ("mmlu", {"prompt.shots": "5"}),
    "examples": ("fewshot", {}),
}
Asked = list[tuple[str, list[str], int]]  # a prompt, its choices, and its length in tokens


def write_questions(path: Path, config: str) -> None:
    from permsnr_jax.tasks.deduction import NAMES

    rng = np.random.default_rng(0)

    def texts(count: int, median: float, spread: float) -> list[str]:
        """Their lengths are evenly spaced quantiles of a lognormal, so no draw is lucky."""
        lengths = stats.lognorm(spread, scale=median).ppf((rng.permutation(count) + 0.5) / count)
        return [" ".join(rng.choice(NAMES, round(length))) for length in lengths]

    def records(count: int) -> Iterator[dict[str, object]]:
        if config == "fewshot":  # sentences, as in SST-2
            for number, text in enumerate(texts(count, 21, 0.4)):
                yield {"text": text, "label": ("negative", "positive")[number % 2]}
            return
        for subject in ("anatomy", "world_religions"):
            options = np.reshape(texts(2 * count, 7, 0.6), (-1, 4)).tolist()
            for number, question in enumerate(texts(count // 2, 30, 1.3)):
                record = {
                    "question": f"{question}?",
                    "choices": options[number],
                    "answer": number % 4,
                }
                yield {"subject": subject} | record

    examples = path.with_name("examples.jsonl"), 4 if config == "fewshot" else 10
    for name, count in ((path, QUESTIONS), examples):
        name.write_text("".join(json.dumps(record) + "\n" for record in records(count)))


def ours(name: str, flags: dict[str, str]) -> tuple[float, float, Asked, np.ndarray, str]:
    """The seconds of Model.score, and those of a study's own pass, which also warms it up."""
    import permsnr_jax
    from permsnr_jax.backend import Aids
    from permsnr_jax.config.reading import load_config, validated
    from permsnr_jax.engine.backend import JaxBackend
    from permsnr_jax.engine.mesh import request_cpu_devices
    from permsnr_jax.models.sources import locate
    from permsnr_jax.study.prompts import tokenise
    from permsnr_jax.study.study import Study

    request_cpu_devices()
    config = validated(load_config(name), flags | {"dtype": "float32"})
    study = Study.of(config)
    checkpoint = locate(MODEL)
    chat = study.chat(checkpoint, study.settings)
    setting = study.settings[0]
    prompts = tokenise(study, checkpoint, chat, setting)
    model = JaxBackend(config).load(checkpoint, prompts.work, "float32", Aids())
    model.runner.warm_up(model.runner.shapes_for(prompts.requests, None), None)
    start = time.perf_counter()
    requests = tokenise(study, checkpoint, chat, setting).requests
    scores = {outcome.index: outcome.scores for outcome in model.run(requests, None)}
    study_seconds = time.perf_counter() - start
    asked = [
        (problem.user_text(ordering), [f" {c}" for c in problem.choices], len(request.tokens))
        for (problem, ordering), request in zip(setting.prompts(), requests, strict=True)
    ]
    public = permsnr_jax.load(MODEL, "float32")
    start = time.perf_counter()
    found = public.score([text for text, *_ in asked], setting.problems[0].choices)
    seconds = time.perf_counter() - start
    np.testing.assert_allclose(found, [scores[i] for i in range(len(asked))], atol=1e-4)
    return seconds, study_seconds, asked, found, str(checkpoint.folder)


def sample(asked: Asked, tokens: int, batch: int) -> list[int]:
    """Evenly spaced batches of the prompts sorted by length, so that it pads no more than usual."""
    order = np.argsort([length for *_, length in asked], kind="stable")
    batches = [order[at : at + batch] for at in range(0, len(order), batch)]
    count = len(batches) * min(tokens / sum(length for *_, length in asked), 1)
    count = max(round(count), 1)
    return [int(i) for n in range(count) for i in batches[int((n + 0.5) * len(batches) / count)]]


def peer(folder: str, asked: Asked, tokens: int) -> tuple[float, int, dict[int, list[float]]]:
    """Seconds for all the prompts, scaled by their tokens where only a sample is run."""
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    def run(model: HFLM, chosen: list[int]) -> tuple[float, dict[int, list[float]]]:
        pairs = [(asked[i][0], choice) for i in chosen for choice in asked[i][1]]
        requests = [Instance("loglikelihood", {}, pair, 0) for pair in pairs]
        start = time.perf_counter()
        found = iter(model.loglikelihood(requests, disable_tqdm=True))
        share = sum(asked[i][2] for i in chosen) / sum(length for *_, length in asked)
        seconds = (time.perf_counter() - start) / share
        return seconds, {i: [next(found)[0] for _ in asked[i][1]] for i in chosen}

    models = {n: HFLM(folder, dtype="float32", device="cpu", batch_size=n) for n in BATCHES}
    run(models[1], [0, 1])
    best = min(BATCHES, key=lambda n: run(models[n], sample(asked, 1, max(BATCHES)))[0])
    seconds, scores = run(models[best], sample(asked, tokens, best))
    return seconds, best, scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-tokens", type=int, default=10**9, help="time lm-eval on so many")
    parser.add_argument("--only", choices=WORKS, action="append")
    options = parser.parse_args()
    for work in options.only or WORKS:
        name, flags = WORKS[work]
        # Each side has a process of its own, so that their threads never compete.
        pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
        with tempfile.TemporaryDirectory() as scratch, pool:
            write_questions(path := Path(scratch, "questions.jsonl"), name)
            files = {"task.file": str(path)}
            if work != "zero-shot":
                files["task.shots_file"] = str(path.with_name("examples.jsonl"))
            timed = pool.submit(ours, name, flags | files)
            seconds, study_seconds, asked, scores, folder = timed.result()
            lengths = [length for *_, length in asked]
            print(
                f"{work}: {len(asked)} prompts of {min(lengths)} to {max(lengths)} tokens, "
                f"{sum(lengths):,} in all. Model.score took {seconds:.1f} s, "
                f"and a study {study_seconds:.1f} s.",
                flush=True,
            )
            if options.peer_tokens:
                theirs, batch, found = pool.submit(
                    peer, folder, asked, options.peer_tokens
                ).result()
                error = max(np.abs(np.subtract(scores[i], row)).max() for i, row in found.items())
                print(
                    f"  lm-eval at batch size {batch}, from {len(found)} prompts: {theirs:.0f} s, "
                    f"or {theirs / seconds:.1f}x. Scores differ by at most {error:.1e}.",
                    flush=True,
                )


if __name__ == "__main__":
    main()
