"""Mixtures of experts on one H100, predicted from the compiled programs. It needs no GPU.

For d2m4 at 100 x 50, it gives the arithmetic of the pass over the prompts beside that of the active
experts, the memory, and the hours.
"""

import functools

import jax.numpy as jnp

from permsnr_jax.backend import Request, workload
from permsnr_jax.config.fields import BatchOptions, Sampling, TaskOptions
from permsnr_jax.engine.intake import tree_sizes
from permsnr_jax.engine.plan.compiled import compile_run
from permsnr_jax.engine.plan.kernel_times import product_flops
from permsnr_jax.engine.plan.prediction import Gauge, predict
from permsnr_jax.engine.plan.topologies import find_target
from permsnr_jax.engine.shapes import GIB
from permsnr_jax.models.catalog import rough_tokens
from permsnr_jax.models.families import read_architecture
from permsnr_jax.models.placement import Split, layer_flops, parameter_count
from permsnr_jax.tasks.settings import make_settings

DTYPE = jnp.dtype("bfloat16")
CONFIGS = {  # transformers' defaults give the rest
    "Qwen3-30B-A3B": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "head_dim": 128,
        "norm_topk_prob": True,
    },
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32},
}


def main() -> None:
    target = find_target("h100")
    sampling = Sampling()
    (setting,) = make_settings(TaskOptions(), 0)
    requests = [Request(rough_tokens(messages)) for messages in setting.conversations()]
    work = workload(requests, sampling.max_new_tokens)
    for name, config in CONFIGS.items():
        split = Split(arch := read_architecture(config))
        hardware = target.hardware.with_attention("auto", split, DTYPE, True, planning=True)
        mesh = hardware.mesh_for(arch, DTYPE, work, 1)
        shapes = hardware.shapes_for(arch, DTYPE, work, mesh, BatchOptions())
        compiled = compile_run(arch, DTYPE, mesh, shapes, sampling)
        held = parameter_count(arch) * DTYPE.itemsize + shapes.pages * shapes.page_bytes(
            split, DTYPE
        )

        layers = compiled.modules["pass_layers"]
        tile = shapes.platform.tokens
        kernels = layers.executed({"tiles": 1, "key_blocks": 1})
        flops = sum(
            n * product_flops(part) for kernel, n in kernels for part in layers.parts(kernel)
        )
        sizes = [nodes for (nodes,) in tree_sizes(requests, 1, shapes)]
        filled = sum(sizes) / sum(-(-nodes // tile) * tile for nodes in sizes)

        run = functools.partial(compile_run, arch, DTYPE, mesh, shapes, sampling)
        speeds = predict(run, Gauge(target.device, split, DTYPE, shapes), 1, requests)
        print(
            f"{name}, {parameter_count(arch) / 1e9:.1f}B: a tile takes "
            f"{flops / (tile * layer_flops(arch)):.2f}x the active arithmetic, and is {filled:.0%} "
            f"full. Peak {(held + compiled.working) / GIB:.1f} of {hardware.memory / GIB:.1f} GiB, "
            f"{speeds.extraction_of_peak:.0%} of peak, {speeds.new_tokens_per_second:,.0f} new "
            f"tokens/s in {shapes.slots} slots, {speeds.hours:.2f} hours.",
            flush=True,
        )


if __name__ == "__main__":
    main()
