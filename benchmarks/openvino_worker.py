"""One timed round of OpenVINO GenAI, for versus_openvino.py. It runs in OpenVINO's environment."""

import json
import os
import resource
import sys
import time
from typing import Any

import numpy as np
import openvino
import openvino_genai


def generate(job: dict[str, Any]) -> dict[str, Any]:
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.enable_prefix_caching = True
    scheduler.max_num_seqs = 256
    scheduler.cache_size = 4  # GB
    # Its default cache is quantised.
    precision = {"float32": "f32", "bfloat16": "bf16"}[job["dtype"]]
    hints = {"INFERENCE_PRECISION_HINT": precision, "KV_CACHE_PRECISION": precision}
    pipeline = openvino_genai.ContinuousBatchingPipeline(job["exported"], scheduler, "CPU", hints)

    def run(prompts: list[list[int]], **sampling: Any) -> list[list[int]]:
        config = openvino_genai.GenerationConfig(stop_token_ids=set(job["stops"]), **sampling)
        config.eos_token_id = job["stops"][0]
        inputs = [openvino.Tensor(np.array([prompt], np.int64)) for prompt in prompts]
        replies = pipeline.generate(inputs, [config] * len(inputs))
        return [[t for t in r.m_generation_ids[0] if t not in job["stops"]] for r in replies]

    run([list(range(10, 90))] * 4, max_new_tokens=2)  # shares no prefix with the timed prompts
    start = time.perf_counter()
    # It shares a start only if that is cached before the requests arrive.
    run([os.path.commonprefix(job["prompts"])], max_new_tokens=1)  # noqa: RUF071
    replies = run(job["prompts"], do_sample=True, **job["sampling"])
    return {
        "seconds": time.perf_counter() - start,
        "tokens": sum(map(len, replies)),
        "greedy": run(job["prompts"][:2], max_new_tokens=8),
        "peak_kib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
    }


if __name__ == "__main__":
    print(json.dumps(generate(json.load(sys.stdin))))
