"""Runs --mode=plan, then prints the kernels that copy the pool or a layer's weights,
and how many of our own a sampling step has.

The first argument is empty, or "copies" to plant one of each.
"""

import json
import math
import sys

from jax import lax

from permsnr_jax import main
from permsnr_jax.commands import plan
from permsnr_jax.engine import pages
from permsnr_jax.engine.plan import hlo
from permsnr_jax.models.decoder import Decoder

NO_KERNEL = {"parameter", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
IN_PLACE, PRODUCTS = {"scatter", "dynamic-update-slice"}, {"dot", "convolution"}
ONCE = dict.fromkeys(("tiles", "page_runs", "key_blocks"), 1)


def sizes(result):
    return [math.prod(dims) for dims in hlo.dimensions(result)] if "bf16" in result else [0]


def copies_in(module, arch, parts, shapes):
    keys, queries = (heads * arch.head_width for heads in (arch.kv_heads, arch.heads))
    layer_of_pool = shapes.pages * shapes.platform.page * keys // parts
    hidden = arch.hidden_width * (arch.experts or 1)
    outputs = keys, queries, queries + 2 * keys, hidden, 2 * hidden
    matrices = {n * arch.width // parts for n in outputs}
    stacks = {matrix * arch.layers for matrix in matrices}
    for kernel, _ in module.executed(ONCE):
        inside = module.inside(kernel)
        if any(part.target.startswith("__cublas") for part in module.parts(kernel)):
            inside.add("dot")
        if "convolution" in inside:
            assert "estimated_cycles" in kernel.line, "the prediction counts on that"
        assert ".remat" not in kernel.name
        if kernel.opcode in NO_KERNEL or kernel.is_our_kernel() or inside & (IN_PLACE | PRODUCTS):
            continue
        reads = {size for operand in kernel.inputs for size in sizes(operand.result)}
        written = sizes(kernel.result)
        # The experts' outputs for a whole pass can be as large as a layer of their small pool.
        of_pairs = written == [shapes.platform.tokens * arch.active_experts * arch.width]
        if min(max(written), max(reads, default=0)) >= layer_of_pool and not of_pairs:
            yield "pool", kernel.name, kernel.result
        # A read into a TPU's own memory is no copy in HBM.
        elif reads & stacks and max(written) >= min(matrices) and "S(1)" not in kernel.result:
            yield "weights", kernel.name, kernel.result


def inspected(arch, dtype, mesh, shapes, *rest, **sizes):
    compiled = compile_run(arch, dtype, mesh, shapes, *rest, **sizes)
    for name, module in compiled.modules.items():
        copies.extend(
            (*copy, name) for copy in copies_in(module, arch, mesh.shape["model"], shapes)
        )
    if shapes.platform.name == "gpu":  # raises if any loop's count depends on data
        run = {name: list(module.executed({})) for name, module in compiled.modules.items()}
        kernels.append(sum(kernel.is_our_kernel() for kernel, _ in run["run_steps"]))
    return compiled


if sys.argv[1] == "copies":
    block, scored = Decoder.block, pages.product
    Decoder.block = lambda *given: lax.optimization_barrier(block(*given))
    pages.product = lambda letters, a, b: scored(letters, a, lax.optimization_barrier(b))

copies, kernels, compile_run, plan.compile_run = [], [0], plan.compile_run, inspected
status = main.main(sys.argv[2:])
print(json.dumps([copies, kernels[-1]]))
sys.exit(status)
