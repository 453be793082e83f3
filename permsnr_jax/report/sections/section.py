"""What a section gives to the report."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from permsnr_jax.report.entries import Collection
from permsnr_jax.report.render.table import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _nothing(collection: Collection) -> list[Any]:
    return []


class Drawing(NamedTuple):
    """A figure, which is drawn page by page when the report is written."""

    name: str
    caption: str
    pages: Iterable["Figure"]
    opens: int | None = None  # of those that have a rank, the lowest stands at the top of the page


@dataclass(frozen=True)
class Section:
    key: str
    heading: str
    # The names of its files are known before a run, so that none of the user's is in the way.
    table_names: tuple[str, ...]
    figure_names: tuple[str, ...] = ()  # patterns, in which {} stands for a setting's name
    main_tables: Callable[[Collection], list[Table]] = _nothing  # the terminal shows these too
    tables: Callable[[Collection], list[Table]] = _nothing
    drawings: Callable[[Collection], Iterable[Drawing]] = _nothing
    sentences: Callable[[Collection], Iterable[str]] = _nothing
    joins_workdirs: bool = False  # a report on one workdir never has it
