"""`Model.pool` and `Model.generate` against OpenVINO GenAI, in turns. See docs/performance.md.

Its exporter needs an environment of its own. The third line turns off its telemetry.

    python3 -m venv ov && ov/bin/pip install torch openvino-genai "optimum-intel[openvino]"
    ov/bin/pip uninstall -y torchvision
    ov/bin/opt_in_out --opt_out
    ov/bin/optimum-cli export openvino -m HuggingFaceTB/SmolLM2-135M-Instruct \\
        --task text-generation-with-past --weight-format fp32 exported
    python benchmarks/versus_openvino.py ov/bin/python exported --rounds 3

Both get the same 100 prompts as token ids, and sample up to 128 tokens. OpenVINO uses continuous
batching. It shares the prompts' common start only once that is cached, so we send it first, inside
the timing. It returns no hidden states, so its pass over the prompts ends in one token.
"""

import argparse
import json
import subprocess
import time
from pathlib import Path
from statistics import median
from typing import Any

import permsnr_jax as ps
from permsnr_jax.config.fields import Config, TaskOptions
from permsnr_jax.models.chat import Chat
from permsnr_jax.models.sources import locate
from permsnr_jax.study.study import Study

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

    model = ps.load(flags.model, flags.dtype)
    chat = Chat(locate(flags.model))
    setting = Study.of(Config(task=TaskOptions(((2, 4),), problems=2, orderings=50))).settings[0]
    prompts = [tokens.tolist() for tokens in chat.encode(setting.conversations())]
    greedy = [r.tokens for r in model.generate(prompts[:2], max_new_tokens=8, temperature=0.0)]

    def ours(new_tokens: int) -> dict[str, Any]:
        start = time.perf_counter()
        tokens = 0
        if new_tokens > 1:
            replies = model.generate(prompts, max_new_tokens=new_tokens, **SAMPLING)
            tokens = sum(len(reply.tokens) for reply in replies)
        else:
            model.pool(prompts)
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
        print(f"  ours, with compiling: {ours(new_tokens)}", flush=True)
        rates: dict[str, list[float]] = {"ours": [], "OpenVINO": []}
        for _ in range(flags.rounds):
            for (name, measured), way in zip(rates.items(), (ours, theirs), strict=True):
                found = way(new_tokens)
                measured.append(
                    (found["tokens"] if new_tokens > 1 else len(prompts)) / found["seconds"]
                )
                print(f"  {name}: {found}", flush=True)
        first, second = map(median, rates.values())
        print(f"{part}: ours {first:.2f}, OpenVINO {second:.2f}, {first / second:.2f}x", flush=True)


if __name__ == "__main__":
    main()
