"""What a measure of the answers gives to the report."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from permsnr_jax.report.phrases import Claims, Who, by_file
from permsnr_jax.workdir.answers import Answers

if TYPE_CHECKING:
    from matplotlib.axes import Axes

T = TypeVar("T")
Row = dict[str, Any]

ANSWERED_ONLY = (
    "Responses without an answer are left out, and a difference counts only the problems with an "
    "answer on both sides."
)


@dataclass(frozen=True)
class TableSpec:
    """Measures that share a table have one row for each result, and their columns are joined."""

    name: str
    title: str
    note: str = ""
    is_long: bool = False
    section: str = "order"  # of the page
    is_main: bool = False  # the terminal shows it too
    states_scope: bool = False  # its note says what the intervals stand for


@dataclass(frozen=True)
class Panel(Generic[T]):
    """A figure for each setting, with a panel for each model."""

    name: str
    caption: str
    labels: Callable[[T], tuple[str, str] | None]  # of the axes; None where there is no figure
    # Draws one kind of answers, given its style. With `is_of_main`, only the study's own kind.
    draw: Callable[["Axes", T, dict[str, Any]], None]
    is_of_main: bool = False
    has_baseline: bool = True  # its height is an accuracy, from 0 to 1


@dataclass(frozen=True)
class Measure(Generic[T]):
    table: TableSpec
    compute: Callable[[Answers], T | None]  # None where it does not apply
    rows: Callable[[T], list[Row]]
    meanings: Mapping[str, str] = field(default_factory=dict)  # of columns, for the table's note
    panel: Panel[T] | None = None
    sentences: Callable[[Mapping[Who, T], Claims], Iterable[str]] = lambda found, claims: ()
    # The p-value of the claim that the order matters, corrected for the measure's number of tests.
    p: Callable[[T], float | None] = lambda value: None
    needs_keys: bool = True
    # Joins the values of a file's settings, where the sentences and `p` are of the whole file.
    joined: Callable[[list[T]], T] | None = None

    def of(self, answers: Answers) -> T | None:
        applies = answers.setting.has_keys or not self.needs_keys
        return answers.measured(self.compute) if applies else None

    def of_all(self, results: Mapping[Who, Answers]) -> dict[Who, T]:
        """As the sentences take them."""
        found = {who: value for who in results if (value := self.of(results[who])) is not None}
        if not (join := self.joined):
            return found
        return {
            who: join(parts) if parts[1:] else parts[0] for who, parts in by_file(found).items()
        }


ORDER_EFFECTS = TableSpec(
    "order_effects", "What the order changes", ANSWERED_ONLY, states_scope=True
)
