"""Our engine and OpenVINO GenAI on the same token ids, in turns. See docs/performance.md."""

import argparse
import json
import subprocess
import time
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

from permsnr_jax.backend import Generation, workload
from permsnr_jax.bench.subject import real_subject
from permsnr_jax.config.fields import Config, Sampling, TaskOptions
from permsnr_jax.engine.mesh import request_cpu_devices, resolve_dtype
from permsnr_jax.engine.runner import Runner
from permsnr_jax.study.settings import checked_settings

SAMPLING = {"temperature": 0.7, "top_k": 50, "top_p": 0.95}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the interpreter of OpenVINO's environment")
    parser.add_argument("exported", help="the model, as optimum-cli exported it")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16"))
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--new-tokens", type=int, default=128)
    flags = parser.parse_args()

    request_cpu_devices()
    dtype = resolve_dtype(flags.dtype, "cpu")
    config = Config(task=TaskOptions(((2, 4),), problems=2, orderings=50))
    subject = real_subject(flags.model, checked_settings(config)[0], config, dtype)
    requests, generation = subject.requests, subject.generation
    assert generation is not None
    runner = Runner.place(subject.arch, subject.read, dtype, workload(requests, flags.new_tokens))
    prompts = [request.tokens.tolist() for request in requests]

    def sampled(new_tokens: int, **values: Any) -> Generation | None:
        sampling = Sampling(**(SAMPLING | values), max_new_tokens=new_tokens)
        return replace(generation, sampling=sampling) if new_tokens > 1 else None

    first_two = runner.run(requests[:2], sampled(8, temperature=0.0))
    greedy = [outcome.tokens for outcome in sorted(first_two, key=lambda outcome: outcome.index)]

    def ours(new_tokens: int) -> dict[str, Any]:
        start = time.perf_counter()
        tokens = sum(len(outcome.tokens) for outcome in runner.run(requests, sampled(new_tokens)))
        return {"seconds": time.perf_counter() - start, "tokens": tokens}

    def theirs(new_tokens: int) -> dict[str, Any]:
        job = vars(flags) | {"prompts": prompts, "stops": generation.stop_tokens}
        job["sampling"] = SAMPLING | {"max_new_tokens": new_tokens}
        worker = [flags.python, Path(__file__).with_name("openvino_worker.py")]
        found = json.loads(subprocess.check_output(worker, input=json.dumps(job).encode()))
        if found.pop("greedy") != greedy and flags.dtype == "float32":
            raise SystemExit("greedy tokens differ; export the same model, in fp32")
        return found

    # OpenVINO returns no hidden states: its pass over the prompts ends in one new token.
    for part, new_tokens in {"prompts/s": 1, "new tokens/s": flags.new_tokens}.items():
        runner.warm_up(runner.shapes_for(requests, sampled(new_tokens)), sampled(new_tokens))
        rates: dict[str, list[float]] = {"ours": [], "OpenVINO": []}
        for _ in range(flags.rounds):
            for (name, own), way in zip(rates.items(), (ours, theirs), strict=True):
                found = way(new_tokens)
                own.append((found["tokens"] if new_tokens > 1 else len(prompts)) / found["seconds"])
                print(f"  {name}: {found}", flush=True)
        first, second = map(median, rates.values())
        print(f"{part}: ours {first:.2f}, OpenVINO {second:.2f}, {first / second:.2f}x", flush=True)


if __name__ == "__main__":
    main()
