"""The designs: which orderings a setting's problems are shown in."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from permsnr_jax.tasks import orderings
from permsnr_jax.tasks.orderings import Bank


class Layout(NamedTuple):
    """What a bank depends on in a setting's problems."""

    lines: int
    needed: int = 0  # they come first
    chains: int = 1  # of a generated task
    kinds: int = 1  # of lines; a line trades places only with those of its kind


@dataclass(frozen=True)
class Design:
    name: str
    phrase: str  # for the report, around "8 orderings" and what moves
    bank: Callable[[Layout, int, int | str], Bank] = field(repr=False)  # from a size and a seed
    is_drawn: bool = False  # otherwise it has one ordering for each line at most
    is_paired: bool = False  # each pair of problems has a bank of its own
    places_needed: bool = False  # the needed items move together from the first place to the last
    varies_tau: bool = False  # the needed items go from their forward order to the backward

    @property
    def arranges_needed(self) -> bool:
        return self.places_needed or self.varies_tau

    @property
    def shuffles_freely(self) -> bool:
        return self.is_drawn and not self.arranges_needed


def _shuffles(layout: Layout, size: int, seed: int | str) -> Bank:
    return orderings.ordering_bank(layout.lines, size, seed, layout.kinds)


def _rotations(layout: Layout, size: int, seed: int | str) -> Bank:
    return orderings.cyclic_bank(layout.lines, size)


def _positions(layout: Layout, size: int, seed: int | str) -> Bank:
    return orderings.positions_bank(layout.lines, size, layout.needed)


def _taus(layout: Layout, size: int, seed: int | str) -> Bank:
    needed = layout.needed or layout.lines
    return orderings.tau_bank(layout.lines, size, seed, needed, layout.chains)


RANDOM = Design("random", "the same {}", _shuffles, is_drawn=True)
_OTHERS = (
    Design("cyclic", "{} that rotate the {}s", _rotations),
    Design(
        "positions", "{} that move the needed {} from first to last", _positions, places_needed=True
    ),
    Design(
        "tau",
        "{} that take the needed {}s from forward to backward",
        _taus,
        is_drawn=True,
        varies_tau=True,
    ),
    Design(
        "independent",
        "{}, which are drawn afresh for each pair of problems",
        _shuffles,
        is_drawn=True,
        is_paired=True,
    ),
)
DESIGNS = {design.name: design for design in (RANDOM, *_OTHERS)}
