"""How parameters are shaped, split over the model axis, and put on devices."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from permsnr_jax.models.architecture import Architecture
from permsnr_jax.models.decoder import Decoder
from permsnr_jax.models.parts import JOINED, MODEL_AXIS, SPLIT_DIMENSIONS

# Returns a whole parameter on the host, given its name, shape and dtype.
Reader = Callable[[str, tuple[int, ...], np.dtype], np.ndarray]

_ALIGNMENT = 64
_CENTRES = "layers", "keys"
_MOST_READ_AHEAD = 4 << 30  # bytes


@dataclass(frozen=True)
class Split:
    """An architecture divided into equal parts.

    Key-value heads that the parts do not divide are copied, and their query heads are dealt among
    the copies. Whatever is still uneven is padded with zeros, which add nothing to any output.
    """

    arch: Architecture
    parts: int = 1

    @property
    def kv_copies(self) -> int:
        return self.parts // math.gcd(self.parts, self.arch.kv_heads)

    @property
    def kv_heads(self) -> int:
        return self.arch.kv_heads * self.kv_copies

    @property
    def group(self) -> int:
        """Query heads per key-value head."""
        return math.ceil(self.arch.heads // self.arch.kv_heads / self.kv_copies)

    def shape(self, dimensions: tuple[str, ...]) -> tuple[int, ...]:
        arch = self.arch
        sizes = {
            "layers": arch.layers,
            "width": arch.width,
            "head_width": arch.head_width,
            "context": arch.context,
            "experts": arch.experts,
            "heads": self.kv_heads * self.group,
            "keys": self.kv_heads * arch.head_width,
            "queries": self.kv_heads * self.group * arch.head_width,
            "hidden": math.ceil(arch.hidden_width / self.parts) * self.parts,
            "vocabulary": math.ceil(arch.vocabulary / self.parts) * self.parts,
        }
        sizes["query_key_value"] = sizes["queries"] + 2 * sizes["keys"]
        sizes["gate_up"] = 2 * sizes["hidden"]
        return tuple(sizes[dimension] for dimension in dimensions)

    def parameters_per_part(self) -> int:
        return sum(
            math.prod(self.shape(dimensions)) // (self.parts if any(_spec(dimensions)) else 1)
            for dimensions in parameter_dimensions(self.arch).values()
        )

    def widen(self, whole: np.ndarray, dimensions: tuple[str, ...]) -> np.ndarray:
        """A parameter as stored, brought to a shape that the parts divide."""
        shape = self.shape(dimensions)
        for axis, dimension in enumerate(dimensions):
            if whole.shape[axis] == shape[axis]:
                continue
            runs = self.arch.kv_heads if dimension in ("keys", "queries", "heads") else 1
            by_run = whole.reshape(*whole.shape[:axis], runs, -1, *whole.shape[axis + 1 :])
            padding = [(0, 0)] * by_run.ndim
            padding[axis + 1] = (0, (shape[axis] - whole.shape[axis]) // runs)
            padded = np.pad(by_run, padding, "wrap" if dimension == "keys" else "constant")
            whole = padded.reshape(shape)
        return whole


@functools.cache
def parameter_dimensions(arch: Architecture, in_rows: bool = False) -> dict[str, tuple[str, ...]]:
    found: dict[str, tuple[str, ...]] = {}
    Decoder(found.__setitem__, arch, in_rows)
    return found


def parameter_shapes(arch: Architecture) -> dict[str, tuple[int, ...]]:
    return {name: Split(arch).shape(dims) for name, dims in parameter_dimensions(arch).items()}


def parameter_count(arch: Architecture) -> int:
    return Split(arch).parameters_per_part()


def layer_flops(arch: Architecture) -> int:
    """For one token: its products with the layers' weights, and its own experts'."""
    matrices = [s for name, s in parameter_shapes(arch).items() if name.endswith("weight")]
    of_experts = sum(math.prod(s) * arch.active_experts // s[1] for s in matrices if len(s) == 4)
    return 2 * (sum(math.prod(s) for s in matrices if len(s) == 3) + of_experts)


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Host memory that CPU devices use in place, so that any number of them share one copy."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def abstract_decoder(arch: Architecture, mesh: Mesh, dtype: np.dtype, in_rows: bool) -> Decoder:
    """A decoder of shapes alone, enough to compile against."""
    split = Split(arch, mesh.shape[MODEL_AXIS])

    def fill(name: str, dimensions: tuple[str, ...]) -> jax.ShapeDtypeStruct:
        sharding = NamedSharding(mesh, _spec(dimensions))
        return jax.ShapeDtypeStruct(split.shape(dimensions), dtype, sharding=sharding)

    return Decoder(fill, arch, in_rows)


def place_stacks(
    read: Reader, arch: Architecture, mesh: Mesh, dtype: np.dtype, stack_size: int, in_rows: bool
) -> tuple[Decoder, ...]:
    """A decoder for each `stack_size` layers. They share the parameters outside the layers.

    The host holds one parameter at a time, and beside it the next one, unless that is very large.
    """
    split = Split(arch, mesh.shape[MODEL_AXIS])
    starts = range(0, arch.layers, stack_size)

    def members(name: str, dimensions: tuple[str, ...]) -> list[str]:
        kind = next(filter(JOINED.get, dimensions), None)
        return [name.replace(kind, member) for member in JOINED[kind]] if kind else [name]

    parameters = parameter_dimensions(arch, in_rows).items()
    stored = _read_ahead(read, arch, dtype, [m for p in parameters for m in members(*p)])

    def place(whole: np.ndarray, dimensions: tuple[str, ...]) -> jax.Array:
        sharding = NamedSharding(mesh, _spec(dimensions))
        pieces: dict[str, np.ndarray] = {}
        shards = []
        for device, index in sharding.addressable_devices_indices_map(whole.shape).items():
            if str(index) not in pieces:
                pieces[str(index)] = _aligned(whole[index or ...])
            shards.append(jax.device_put(pieces[str(index)], device))
        placed = jax.make_array_from_single_device_arrays(whole.shape, sharding, shards)
        return placed.block_until_ready()

    def joined(name: str, dimensions: tuple[str, ...]) -> list[jax.Array]:
        """On the devices, so that the host still holds one parameter at a time."""
        sharding = NamedSharding(mesh, _spec(dimensions))
        shape = stack_size, *split.shape(dimensions)[1:]
        stacks = [jnp.zeros(shape, dtype, device=sharding) for _ in starts]
        row = 0
        for member in members(name, dimensions):
            placed = per_stack(member, parameter_dimensions(arch)[member])
            stacks = [_put_rows(*pair, row, sharding) for pair in zip(stacks, placed, strict=True)]
            row += placed[0].shape[1] // split.parts
            del placed
        return jax.block_until_ready(stacks)

    def per_stack(name: str, dimensions: tuple[str, ...]) -> list[jax.Array]:
        if JOINED.keys() & set(dimensions):
            return joined(name, dimensions)
        whole = split.widen(next(stored), dimensions)
        if dimensions[0] != "layers":
            return [place(whole, dimensions)] * len(starts)
        return [place(whole[start : start + stack_size], dimensions) for start in starts]

    placed = {name: iter(per_stack(name, dimensions)) for name, dimensions in parameters}
    return tuple(Decoder(lambda name, _: next(placed[name]), arch, in_rows) for _ in starts)


def centred(
    stacks: tuple[Decoder, ...], mesh: Mesh, centres: np.ndarray | None
) -> tuple[Decoder, ...]:
    """Takes real weights, or their shapes."""
    if centres is None:
        return stacks
    sharding = NamedSharding(mesh, _spec(_CENTRES))
    widened = Split(stacks[0].arch, mesh.shape[MODEL_AXIS]).widen(centres, _CENTRES)
    if isinstance(stacks[0].embedding.get_value(), jax.ShapeDtypeStruct):
        outline = jax.ShapeDtypeStruct(widened.shape, widened.dtype, sharding=sharding)
        return (stacks[0].with_centres(outline),)
    placed = jax.device_put(np.split(widened, len(stacks)), sharding)
    return tuple(map(Decoder.with_centres, stacks, placed))


def _read_ahead(
    read: Reader, arch: Architecture, dtype: np.dtype, names: list[str]
) -> Iterator[np.ndarray]:
    shapes = parameter_shapes(arch)
    begun: dict[str, Future[np.ndarray]] = {}
    with ThreadPoolExecutor(1) as thread:
        for name, following in itertools.zip_longest(names, names[1:]):
            if name not in begun:
                begun[name] = thread.submit(read, name, shapes[name], dtype)
            if following and math.prod(shapes[following]) * dtype.itemsize <= _MOST_READ_AHEAD:
                begun[following] = thread.submit(read, following, shapes[following], dtype)
            yield begun.pop(name).result()


@functools.partial(jax.jit, static_argnums=3, donate_argnums=0)
def _put_rows(joined: jax.Array, member: jax.Array, row: int, sharding: NamedSharding) -> jax.Array:
    """Each device joins its own parts."""
    return jax.shard_map(
        lambda whole, rows, start: lax.dynamic_update_slice_in_dim(whole, rows, start, 1),
        mesh=sharding.mesh,
        in_specs=(sharding.spec, sharding.spec, PartitionSpec()),
        out_specs=sharding.spec,
        check_vma=False,
    )(joined, member, row)


def partition_specs(decoder: Decoder, mesh: Mesh) -> Decoder:
    """The `in_specs` entry for a decoder."""
    shapes = abstract_decoder(decoder.arch, mesh, decoder.dtype, decoder.in_rows)
    specs = jax.tree.map(lambda parameter: parameter.sharding.spec, shapes)
    if decoder.frequencies is not None:
        specs = specs.for_programs(lambda _: PartitionSpec())
    if decoder.blocks.key_centre is not None:
        specs = specs.with_centres(_spec(_CENTRES))
    return specs.with_edit(jax.tree.map(lambda _: PartitionSpec(), decoder.blocks.edit))


def _spec(dimensions: tuple[str, ...]) -> PartitionSpec:
    return PartitionSpec(*(MODEL_AXIS if d in SPLIT_DIMENSIONS else None for d in dimensions))


def _aligned(array: np.ndarray) -> np.ndarray:
    if array.flags.c_contiguous and array.ctypes.data % _ALIGNMENT == 0:
        return array
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy
