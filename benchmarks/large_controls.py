"""The time and memory that the SNR controls take at the size of MMLU. See docs/performance.md."""

import argparse
import time

import numpy as np

from permsnr_jax.analysis.controls import snr_controls
from permsnr_jax.bench.timing import peak_memory
from permsnr_jax.engine.shapes import GIB

ORDERINGS, LAYERS, WIDTH = 4, 31, 576  # with the sizes of SmolLM2-135M


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=14_000)
    problems = parser.parse_args().problems
    shape = problems, ORDERINGS, LAYERS, WIDTH
    states = np.random.default_rng(0).standard_normal(shape, np.float32)
    with peak_memory() as memory:
        start = time.perf_counter()
        snr_controls(states, 0, range(problems))
    beside = (memory["host_bytes"] - states.nbytes) / GIB
    print(f"{time.perf_counter() - start:.0f} s, and {beside:.2f} GiB beside the states")


if __name__ == "__main__":
    main()
