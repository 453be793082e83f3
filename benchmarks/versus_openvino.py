"""Our engine and OpenVINO GenAI on the same token ids, in turns. See docs/performance.md."""

import argparse
import json
import subprocess
import time
from pathlib import Path
from statistics import median
from typing import Any

import permsnr_jax as ps
from permsnr_jax.models.chat import Chat
from permsnr_jax.models.checkpoint import locate
from permsnr_jax.tasks.settings import TaskOptions, make_settings

SAMPLING = {"temperature": 0.7, "top_k": 50, "top_p": 0.95}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the interpreter of OpenVINO's environment")
    parser.add_argument("exported", help="the model, as optimum-cli exported it")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--new-tokens", type=int, default=128)
    flags = parser.parse_args()

    model, chat = ps.load(flags.model, flags.dtype), Chat(locate(flags.model))
    (setting,) = make_settings(TaskOptions(((2, 4),), problems=2, orderings=50), 0)
    prompts = [tokens.tolist() for tokens in chat.encode(setting.conversations())]
    greedy = [reply.tokens for reply in model.generate(prompts[:2], 8, temperature=0.0)]

    def ours(new_tokens: int) -> dict[str, Any]:
        start, replies = time.perf_counter(), []
        if new_tokens > 1:
            replies = model.generate(prompts, new_tokens, **SAMPLING)
        else:
            model.pool(prompts)
        tokens = sum(len(reply.tokens) for reply in replies)
        return {"seconds": time.perf_counter() - start, "tokens": tokens}

    def theirs(new_tokens: int) -> dict[str, Any]:
        job = vars(flags) | {"prompts": prompts, "stops": chat.stop_tokens}
        job["sampling"] = SAMPLING | {"max_new_tokens": new_tokens}
        worker = [flags.python, Path(__file__).with_name("openvino_worker.py")]
        found = json.loads(subprocess.check_output(worker, input=json.dumps(job).encode()))
        if found.pop("greedy") != greedy and flags.dtype == "float32":
            raise SystemExit("greedy tokens differ; export the same model, in fp32")
        return found

    # OpenVINO returns no hidden states: its pass over the prompts ends in one new token.
    for part, new_tokens in {"prompts/s": 1, "new tokens/s": flags.new_tokens}.items():
        ours(new_tokens)  # compiles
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
