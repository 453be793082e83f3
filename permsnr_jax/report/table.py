"""A table, and its forms as text. Whatever a cell holds stays text in each of them."""

import csv
import io
import re
from dataclasses import dataclass
from typing import Any

from permsnr_jax.analysis.behaviour import Estimate

_LATEX = {char: "\\" + char for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # at the start of a row, these two would be read as options of the line break
    "*": "{*}",
}


@dataclass(frozen=True)
class Table:
    name: str  # of its files
    title: str
    rows: list[dict[str, Any]]
    note: str = ""

    @property
    def columns(self) -> list[str]:
        """Those with a value in some row."""
        names = dict.fromkeys(name for row in self.rows for name in row)
        return [name for name in names if any(row.get(name) is not None for row in self.rows)]

    def cells(self) -> list[list[str]]:
        """The heading and the rows, rounded for reading."""
        columns = self.columns
        heading = [name.replace("_", " ") for name in columns]
        return [heading, *([display(row.get(name)) for name in columns] for row in self.rows)]

    def text(self) -> str:
        cells = self.cells()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
        return "\n".join([self.title, *lines])

    def csv(self, columns: list[str] | None = None) -> str:
        """At full precision. An estimate's interval takes two more columns."""
        columns = columns or self.columns
        ranged = {c for c in columns if any(isinstance(row.get(c), Estimate) for row in self.rows)}
        output = io.StringIO()
        writer = csv.writer(output, lineterminator="\n")
        suffixes = {name: ("", "_low", "_high") if name in ranged else ("",) for name in columns}
        writer.writerow(name + suffix for name in columns for suffix in suffixes[name])
        for row in self.rows:
            values: list[Any] = []
            for name in columns:
                value = row.get(name)
                parts = list(value) if isinstance(value, Estimate) else [value, None, None]
                values += parts[: len(suffixes[name])]
            writer.writerow(map(_inert, values))
        return output.getvalue()

    def markdown(self) -> str:
        def escaped(cell: str) -> str:
            return re.sub(r"([\\`*_|<>\[\]&$~])", r"\\\1", cell)

        heading, *rows = ([escaped(cell) for cell in row] for row in self.cells())
        return "".join(
            f"| {' | '.join(row)} |\n" for row in [heading, ["---"] * len(heading), *rows]
        )

    def latex(self) -> str:
        heading, *rows = (
            " & ".join("".join(_LATEX.get(char, char) for char in cell) for cell in row) + r" \\"
            for row in self.cells()
        )
        begin = rf"\begin{{tabular}}{{{'l' * len(self.columns)}}}"
        return "\n".join(
            [begin, r"\hline", heading, r"\hline", *rows, r"\hline", r"\end{tabular}", ""]
        )


def display(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, Estimate):
        interval = "" if value.low is None else f" [{display(value.low)}, {display(value.high)}]"
        return display(value.value) + interval
    if isinstance(value, float):
        return f"{value:.3f}" if value == 0 or abs(value) >= 0.0995 else f"{value:#.3g}"
    return re.sub(r"[\x00-\x1f\x7f]", " ", str(value))


def _inert(value: Any) -> Any:
    """A spreadsheet runs text that starts like a formula, unless a quote comes first."""
    is_formula = isinstance(value, str) and re.match(r"[\t\r]|\s*[=+\-@]", value)
    return f"'{value}" if is_formula else value
