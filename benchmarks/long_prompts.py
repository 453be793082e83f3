"""The pass over prompts that are longer than the paper's, as a share of a GPU's peak arithmetic.

It is predicted from the compiled programs or, with --measure, timed on the device at hand with
random weights. The prompts are random tokens, in the shape of the `mmlu` and `nq` configs.
"""

import argparse
import functools
import time
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from permsnr_jax.backend import Request, workload
from permsnr_jax.config.fields import BatchOptions, Sampling
from permsnr_jax.config.paper import paper_models
from permsnr_jax.engine.hardware import Hardware
from permsnr_jax.engine.memory import request_gpu_memory
from permsnr_jax.engine.plan.compiled import compile_run
from permsnr_jax.engine.plan.prediction import Gauge, predict
from permsnr_jax.engine.plan.topologies import CARDS, find_target
from permsnr_jax.engine.runner import Runner
from permsnr_jax.engine.tree import count_nodes
from permsnr_jax.models.families import read_architecture
from permsnr_jax.models.placement import Split, layer_flops
from permsnr_jax.models.sources.twin import random_reader
from permsnr_jax.tasks.orderings import cyclic_bank, positions_bank

DTYPE = jnp.dtype("bfloat16")
PROBLEMS = {"documents": 40, "five-shot": 1000, "zero-shot": 1000}


def requests_of(work: str, problems: int) -> list[Request]:
    rng = np.random.default_rng(0)

    def text(median: int, spread: float = 0) -> np.ndarray:
        length = np.clip(round(rng.lognormal(np.log(median), spread)), 1, 20 * median)
        return rng.integers(10, 30_000, length, np.int32)

    starts = [text(500 if work == "five-shot" else 20) for _ in range(4)]  # one for each subject
    letters = tuple(text(4)[:, None])
    end = text(3)
    requests = []
    for number in range(problems):
        if work == "documents":
            items = [text(140) for _ in range(20)]
            question = text(12)
            shown = (
                [starts[0], *(items[i] for i in o), question] for o in positions_bank(20, 5, 1)
            )
            requests += [Request(np.concatenate(parts)) for parts in shown]
        else:
            opening = [starts[4 * number // problems], text(35, 1.0)]
            items = [text(10, 0.5) for _ in range(4)]
            shown = ([*opening, *(items[i] for i in o), end] for o in cyclic_bank(4, 4))
            requests += [Request(np.concatenate(parts), continuations=letters) for parts in shown]
    return requests


def main(arguments: Sequence[str] | None = None) -> dict[str, float]:
    """Returns the seconds of each work."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--card", default="h100", choices=CARDS)
    parser.add_argument(
        "--model", default="meta-llama/Llama-3.1-8B-Instruct", choices=paper_models()
    )
    parser.add_argument("--attention", default="auto", choices=("auto", "xla"))
    parser.add_argument("--only", choices=PROBLEMS, action="append")
    parser.add_argument("--problems", type=int, help="in place of each work's own number")
    parser.add_argument("--measure", action="store_true", help="on the first device at hand")
    flags = parser.parse_args(arguments)
    if flags.measure:
        request_gpu_memory()
    hardware = Hardware.at_hand(1) if flags.measure else find_target(flags.card).hardware
    arch = read_architecture(paper_models()[flags.model]["config"])
    card = CARDS[flags.card]
    batch = BatchOptions(attention=flags.attention)
    runner = None
    seconds = {}
    for name in flags.only or PROBLEMS:
        requests = requests_of(name, flags.problems or PROBLEMS[name])
        work = workload(requests, 0)
        if flags.measure:
            read = random_reader(arch, 0, repeating=True)
            runner = runner or Runner.place(arch, read, DTYPE, work, 1, batch, hardware)
            runner.warm_up(shapes := runner.shapes_for(requests, None), None)
            start = time.perf_counter()
            for _ in runner.run(requests, None, shapes):
                pass
            seconds[name] = time.perf_counter() - start
        else:
            suited = hardware.with_attention(flags.attention, Split(arch), DTYPE, False, True)
            mesh = suited.mesh_for(arch, DTYPE, work, 1)
            shapes = suited.shapes_for(arch, DTYPE, work, mesh, batch)
            compiled = functools.partial(compile_run, arch, DTYPE, mesh, shapes, Sampling())
            gauge = Gauge(card, Split(arch), DTYPE, shapes)
            seconds[name] = 3600 * predict(compiled, gauge, 1, requests).hours
        share = layer_flops(arch) * count_nodes(requests) / (seconds[name] * card.flops)
        how = "measured" if flags.measure else "predicted"
        print(f"{name}, {how}: {seconds[name]:.1f} s, or {share:.0%} of the {flags.card}'s peak")
    return seconds


if __name__ == "__main__":
    main()
