"""How busy a study keeps a device whose work is a plain delay. See docs/performance.md."""

import argparse
import resource
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from permsnr_jax.backend import Generation, Outcome, Placement, Request, Steering, Workload
from permsnr_jax.config.fields import Config, TaskOptions
from permsnr_jax.models.checkpoint import Checkpoint
from permsnr_jax.models.placement import parameter_count
from permsnr_jax.models.sources import locate
from permsnr_jax.study.hosts import Hosts
from permsnr_jax.study.leader import run_study
from permsnr_jax.study.study import Study

SECONDS_A_PROMPT = 0.025
BATCH = 50
RESPONSE = list(range(100, 400))
LEVELS, WIDTH = 33, 4096  # Llama-3.1-8B's


class Delay:
    """A back end that works only while it is waited for, so every pause of the host counts."""

    dtype = "bfloat16"
    chunk_prompts = 500

    def __init__(self) -> None:
        self.batches: list[tuple[float, float]] = []  # start and duration
        self._states = np.random.default_rng(0).standard_normal((97, 1, LEVELS, WIDTH), np.float32)

    def describe(self) -> dict[str, Any]:
        return {}

    def announce(self) -> None:
        print("running on a delay")

    def placement(self, checkpoint: Checkpoint) -> Placement:
        return Placement("time", "a delay", self.dtype)

    def load(self, checkpoint: Checkpoint, work: Workload, dtype: str) -> "Delay":
        self.parameters = parameter_count(checkpoint.architecture)
        return self

    def steered(self, steering: Steering) -> "Delay":
        return self

    def run(self, requests: Sequence[Request], generation: Generation | None) -> Iterator[Outcome]:
        for start in range(0, len(requests), BATCH):
            indices = range(start, min(start + BATCH, len(requests)))
            self.batches.append((time.perf_counter(), SECONDS_A_PROMPT * len(indices)))
            time.sleep(self.batches[-1][1])
            for index in indices:
                yield Outcome(index, self._states[index % 97].copy(), [], RESPONSE, True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="tokenizer")
    parser.add_argument("--problems", type=int, default=100)
    flags = parser.parse_args()
    device = Delay()
    checkpoint = locate(flags.model)
    checkpoint.fetch()
    with tempfile.TemporaryDirectory() as scratch:
        models = tuple(str(shutil.copytree(checkpoint.folder, Path(scratch, n))) for n in "abcd")
        config = Config(models, task=TaskOptions(problems=flags.problems))
        failures = run_study(Study.of(config), f"{scratch}/run", Hosts(), lambda: device)
        end = time.perf_counter()
    if failures:
        raise SystemExit(str(failures))
    first, last = device.batches[0][0], sum(device.batches[-1])
    busy = sum(seconds for _, seconds in device.batches)
    print(f"busy for {busy:.0f} s of {last - first:.0f} s: {busy / (last - first):.1%}")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1 << 20)
    print(f"the last summary ended {end - last:.0f} s later; peak memory {peak:.1f} GiB")


if __name__ == "__main__":
    main()
