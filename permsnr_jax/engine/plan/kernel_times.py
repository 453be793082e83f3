"""How long one kernel of a compiled program would take."""

import math
import re
from dataclasses import replace

from permsnr_jax.engine.plan.hlo import Instruction, Module, dimensions, size_in_bytes
from permsnr_jax.engine.plan.topologies import Card, Chip

# The shares of a card's peak rates that its kernels reach, and the time to launch one. They agree
# with an H100's times, and are assumed for other cards.
OF_PEAK_FLOPS = 0.657
OF_PEAK_BANDWIDTH = 0.85
LAUNCH_SECONDS = 3e-6

_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
_FREE |= {"add-dependency", "partition-id", "replica-id", "after-all"}
_NO_DATA = ("AllocateBuffer", "ConcatBitcast", "AssumeGatherIndicesInBound")
_COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "collective-permute")
_SLICES = {"slice", "dynamic-slice", "gather"}
_UPDATES = {"dynamic-update-slice": 1, "scatter": 2}  # the input that holds the new values
_ONE_TO_ONE = {"bitcast", "bitcast-convert", "reshape", "convert", "transpose", "copy", "select"}
_ONE_TO_ONE |= {"add", "subtract", "multiply", "divide", "maximum", "minimum", "negate"}


def kernel_seconds(module: Module, kernel: Instruction, device: Chip | Card) -> float:
    """Kernels are taken to run one after another, transfers that could overlap included."""
    if cycles := kernel.field(r'"estimated_cycles":"(\d+)"'):
        assert isinstance(device, Chip)
        return int(cycles) / device.cycles
    if kernel.opcode in _FREE or kernel.target in _NO_DATA:
        return 0
    if kernel.opcode.endswith(("-start", "-update")):  # counted at the matching "-done"
        return 0
    if isinstance(device, Card) and kernel.opcode == "async-done":
        kernel = next(op for op in module.body(kernel.inputs[0]) if op.is_root)
    if isinstance(device, Card) and kernel.opcode == "fusion-done":
        kernel = replace(kernel.inputs[0], opcode="fusion", result=kernel.result)
    if any(part.startswith(_COLLECTIVES) for part in module.inside(kernel)):
        return 2 * kernel.bytes / device.link
    if isinstance(device, Chip):
        return _moved_on_chip(module, kernel) / device.bandwidth
    multiplying = sum(_product_seconds(part, device) for part in module.parts(kernel))
    moved = _read(module, kernel) + _written(module, kernel)
    return max(moving_seconds(moved, device), multiplying) + LAUNCH_SECONDS


def moving_seconds(count: float, card: Card) -> float:
    return count / (OF_PEAK_BANDWIDTH * card.bandwidth)


def _moved_on_chip(module: Module, kernel: Instruction) -> int:
    """A TPU's compiler estimates every matrix product. The rest is bound by the bytes it moves."""
    parts = module.inside(kernel)
    inputs = sorted(operand.bytes for operand in kernel.inputs)
    if parts & _UPDATES.keys():  # in place
        return 2 * sum(inputs[:-1])
    if kernel.opcode in ("copy-done", "slice-done"):  # between HBM and the chip's own memory
        return kernel.bytes
    if parts & _SLICES or kernel.opcode.endswith("-done"):
        return 2 * kernel.bytes
    if "sort" in parts:
        return 2 * kernel.bytes * math.ceil(math.log2(max(dimensions(kernel.result)[0])))
    return sum(inputs) + kernel.bytes


def _is_cublas(op: Instruction) -> bool:
    return op.target.startswith("__cublas") and "dot_dimension_numbers" in op.line


def product_flops(op: Instruction) -> int:
    if op.opcode != "dot" and not _is_cublas(op):
        return 0
    axes = op.field(r'lhs_contracting_dim(?:s=\{|ensions":\[)([\d,"]*)') or ""
    left = op.inputs[0].result
    depth = math.prod(dimensions(left)[0][int(axis)] for axis in re.findall(r"\d+", axes))
    return 2 * math.prod(dimensions(op.result)[0]) * depth


def _product_seconds(op: Instruction, card: Card) -> float:
    if not (flops := product_flops(op)):
        return 0
    rate = card.flops
    # TF32 runs at half the rate, and true float32 cannot use the tensor cores.
    if op.inputs[0].result.startswith("f32"):
        rate = card.float32_flops if "highest" in op.line.lower() else rate / 2
    return flops / (OF_PEAK_FLOPS * rate)


def _read(module: Module, op: Instruction) -> float:
    """Bytes read, assuming a cold cache: each input at most once, and of a slice only its part."""
    sizes = [operand.bytes for operand in op.inputs]
    if op.opcode == "fusion":
        return sum(size * share for size, share in zip(sizes, _shares(module, op), strict=True))
    if op.opcode in _SLICES:
        return op.bytes + sum(sizes[1:])
    return sum(sizes[1:] if op.opcode in _UPDATES else sizes)


def _shares(module: Module, fusion: Instruction) -> list[float]:
    """How much of each input a fusion reads."""
    body = module.body(fusion)
    share = {op: float(op.is_root) for op in body}
    for user in reversed(body):
        nested = _shares(module, user) if user.opcode == "fusion" else []
        used = min(share[user], 1)
        for index, op in enumerate(user.inputs):
            if nested:
                share[op] += nested[index]
            elif user.opcode in _SLICES and index == 0:
                share[op] += used * user.bytes / max(op.bytes, 1)
            elif user.opcode in _ONE_TO_ONE:
                share[op] += used
            elif user.opcode not in _UPDATES or index:
                share[op] += 1
    numbered = {op.field(r" parameter\((\d+)"): op for op in body}
    return [min(share[numbered[str(number)]], 1) for number in range(len(fusion.inputs))]


def _written(module: Module, op: Instruction) -> float:
    """Bytes written. An update writes in place, and cuBLAS's second result is scratch space."""
    if op.opcode == "fusion":
        return _written(module, next(inner for inner in module.body(op) if inner.is_root))
    if op.opcode == "tuple":
        return sum(_written(module, operand) for operand in op.inputs)
    if op.opcode == "bitcast" and op.inputs[0].opcode in _UPDATES:
        return _written(module, op.inputs[0])
    if op.opcode in _UPDATES:
        return op.inputs[_UPDATES[op.opcode]].bytes
    if op.opcode == "get-tuple-element" and _is_cublas(op.inputs[0]):
        return op.bytes if op.field(r"index=(\d+)") == "0" else 0
    return size_in_bytes(op.result.partition("]")[0] + "]") if _is_cublas(op) else op.bytes
