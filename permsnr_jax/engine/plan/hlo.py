"""A compiled program's text, read as far as planning needs."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:, |$)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]")


@dataclass(frozen=True, eq=False)
class Instruction:
    name: str
    result: str
    opcode: str
    inputs: tuple["Instruction", ...]
    line: str

    @property
    def is_root(self) -> bool:
        return self.line.lstrip().startswith("ROOT ")

    @property
    def target(self) -> str:
        """The target of a custom call, or "" for any other instruction."""
        return self.field(r'custom_call_target="([^"]*)"') or ""

    def is_our_kernel(self, scope: str = "") -> bool:
        return self.target.startswith("mosaic_gpu") and scope in self.line

    @property
    def bytes(self) -> int:
        return size_in_bytes(self.result)

    def field(self, pattern: str) -> str | None:
        return found[1] if (found := re.search(pattern, self.line)) else None


def dimensions(result: str) -> list[list[int]]:
    """The dimensions of each array in a result, which may be a tuple."""
    return [[int(n) for n in sizes.split(",") if n] for _, sizes in _ARRAY.findall(result)]


def size_in_bytes(result: str) -> int:
    bits = (int(width or 8) for width, _ in _ARRAY.findall(result))
    return sum(n * math.prod(dims) for n, dims in zip(bits, dimensions(result), strict=True)) // 8


class Module:
    def __init__(self, compiled: Any) -> None:
        self.computations: dict[str, list[Instruction]] = {}
        for text in re.split(r"\n(?=%|ENTRY )", compiled.as_text())[1:]:
            heading, *lines = text.splitlines()
            by_name: dict[str, Instruction] = {}
            for match in filter(None, map(_INSTRUCTION.match, lines)):
                inputs = tuple(
                    by_name[n] for n in re.findall(r"%([\w.-]+)", match[4]) if n in by_name
                )
                by_name[match[1]] = Instruction(match[1], match[2], match[3], inputs, match.string)
            self.computations[heading.split()[0].lstrip("%")] = list(by_name.values())

    def executed(
        self, turns: Mapping[str, float], computation: str = "ENTRY", times: float = 1
    ) -> Iterator[tuple[Instruction, float]]:
        """Each kernel, and how often it runs.

        `turns` gives the count of each loop that depends on data, by its `jax.named_scope`.
        """
        for instruction in self.computations[computation]:
            if instruction.opcode == "while":
                scope = instruction.field(r'op_name="[^"]*?(\w+)/while"') or ""
                count = turns[scope] if scope in turns else self._fixed_count(instruction)
                body = instruction.field(r"body=%([\w.-]+)") or ""
                yield from self.executed(turns, body, times * count)
            elif instruction.opcode == "call":
                called = instruction.field(r"to_apply=%([\w.-]+)") or ""
                yield from self.executed(turns, called, times)
            else:
                yield instruction, times

    def body(self, instruction: Instruction) -> list[Instruction]:
        return self.computations.get(instruction.field(r"calls=%([\w.-]+)") or "", [])

    def parts(self, instruction: Instruction) -> list[Instruction]:
        """The instruction, and all the instructions nested in it."""
        return [
            instruction,
            *(part for inner in self.body(instruction) for part in self.parts(inner)),
        ]

    def inside(self, instruction: Instruction) -> set[str]:
        return {part.opcode for part in self.parts(instruction)}

    def _fixed_count(self, loop: Instruction) -> int:
        if known := loop.field(r'known_trip_count":\{"n":"(\d+)'):
            return int(known)
        condition = self.computations[loop.field(r"condition=%([\w.-]+)") or ""]
        bounds = [int(n) for op in condition if (n := op.field(r" constant\((\d+)\)"))]
        if len(bounds) != 1:
            raise ValueError(f"no count is known for the loop {loop.name}")
        return bounds[0]
