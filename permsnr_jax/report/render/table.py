"""A table, and its forms as text. Whatever a cell holds stays text in each of them."""

import csv
import io
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from permsnr_jax.analysis.intervals import Estimate

_SMALLEST = 1e-6  # the smallest value that is shown
_ROWS_ON_A_PAGE = 30  # of LaTeX, beside a long caption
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


class Term(str):
    """A name that a CSV file holds as it is, and that people read as a heading."""


class Undefined(str):
    """Stands in a cell whose statistic has no value."""

    reason: str

    def __new__(cls, reason: str) -> Self:
        cell = super().__new__(cls, f"n/a: {reason}")
        cell.reason = reason
        return cell


@dataclass(frozen=True)
class Table:
    name: str  # of its files
    title: str
    rows: list[dict[str, Any]]
    note: str = ""
    is_shown: bool = True  # otherwise it is only a CSV file
    is_long: bool = False  # too long for a paper or the terminal
    # For reading, in place of a column's name. None leaves the column to the CSV file.
    headings: Mapping[str, str | None] = field(default_factory=dict)

    @property
    def columns(self) -> list[str]:
        """The names of the columns that have a value in some row."""
        names = dict.fromkeys(name for row in self.rows for name in row)
        return [name for name in names if any(row.get(name) is not None for row in self.rows)]

    def cells(self) -> list[list[str]]:
        """The heading and the rows, rounded for reading."""
        shown = self._shown()
        rows = ([_cell(name, row.get(name)) for name in shown] for row in self.rows)
        return [list(shown.values()), *rows]

    def _shown(self) -> dict[str, str]:
        headings = {name: self.headings.get(name, heading(name)) for name in self.columns}
        return {name: text for name, text in headings.items() if text}

    def defined(self) -> "Table":
        """Without the rows that hold only reasons why there is no value."""

        def is_defined(row: dict[str, Any]) -> bool:
            values = row.values()
            has_reason = any(isinstance(v, Undefined) for v in values)
            return not has_reason or any(isinstance(v, float | Estimate) for v in values)

        return replace(self, rows=list(filter(is_defined, self.rows)))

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

        head, *rows = ([escaped(cell) for cell in row] for row in self.cells())
        return "".join(f"| {' | '.join(row)} |\n" for row in [head, ["---"] * len(head), *rows])

    def latex(self, names: Mapping[str, str] | None = None) -> str:
        """It needs booktabs, graphicx and longtable. `names` has short ones for long cells."""
        heads = []
        columns = []
        kinds = ""
        characters = 0
        is_tall = len(self.rows) > _ROWS_ON_A_PAGE
        for name, (head, *cells) in zip(
            self._shown(), zip(*self.cells(), strict=True), strict=True
        ):
            values = [row.get(name) for row in self.rows]
            cells = [(names or {}).get(cell, cell) for cell in cells]
            words = head.split() if is_tall else [head]
            characters += max(map(len, [*cells, *words])) + 2
            head = r"\\".join(map(_as_latex, words))
            head = rf"\shortstack{{{head}}}" if words[1:] else head
            if not any(isinstance(value, int | float | Estimate) for value in values):
                parts = [list(map(_as_latex, cells))]
                kind = "l"
            elif any(isinstance(value, Estimate) for value in values):
                numbers, _, ends = zip(*(c.partition(" [") for c in cells), strict=True)
                intervals = [_signed(f"[{end}") if end else "" for end in ends]
                parts = [_aligned(numbers), intervals]
                kind = "r@{ }l"
                head = rf"\multicolumn{{2}}{{c}}{{{head}}}"
            else:
                parts = [_aligned(cells)]
                kind = "r"
            heads.append(head)
            columns += parts
            kinds += kind
        caption = _as_latex(
            f"{self.title}{'' if self.title.endswith('?') else '.'} {self.note}".strip()
        )
        title = rf"\caption{{{caption}}}", rf"\label{{tab:{self.name}}}"
        top = [r"\toprule", " & ".join(heads) + r" \\", r"\midrule"]
        body = [" & ".join(row) + r" \\" for row in zip(*columns, strict=True)]
        if is_tall:
            return "\n".join([*_across_pages(kinds, title, top, body, characters), ""])
        return "\n".join([*_on_one_page(kinds, title, top, body), ""])


def _on_one_page(kinds: str, title: tuple[str, str], top: list[str], body: list[str]) -> list[str]:
    return [
        r"\begin{table}",
        r"\centering",
        title[0],
        title[1] + r"\medskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{kinds}}}",
        *top,
        *body,
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table}",
    ]


def _across_pages(
    kinds: str, title: tuple[str, str], top: list[str], body: list[str], characters: int
) -> list[str]:
    """Such a table cannot be scaled, so its type is as large as lets a row fit the line."""
    return [
        r"\begingroup",
        rf"\dimen0=\dimexpr\linewidth*7/{4 * characters}\relax",
        r"\ifdim\dimen0>10pt \dimen0=10pt\fi",
        r"\tabcolsep=0.4\dimen0",
        r"\fontsize{2.5\tabcolsep}{3\tabcolsep}\selectfont",
        rf"\begin{{longtable}}{{{kinds}}}",
        "".join(title) + r" \\",
        *top,
        r"\endfirsthead",
        *top,
        r"\endhead",
        *body,
        r"\bottomrule",
        r"\end{longtable}",
        r"\endgroup",
    ]


def _as_latex(text: str) -> str:
    return "".join(_LATEX.get(char, char) for char in text)


def _signed(text: str) -> str:
    return re.sub(r"-(?=\d)", "$-$", _as_latex(text))


def _aligned(cells: Sequence[str]) -> list[str]:
    """Padded on the right, so that their decimal points line up."""
    decimals = [len(found[0]) if (found := re.search(r"(?<=\.)\d+$", c)) else 0 for c in cells]
    return [
        _signed(cell) + (rf"\phantom{{{'0' * lacking}}}" if count and lacking else "")
        for cell, count in zip(cells, decimals, strict=True)
        for lacking in [max(decimals) - count]
    ]


def heading(name: str) -> str:
    return name.replace("_", " ").replace("snr", "SNR")


def _cell(column: str, value: Any) -> str:
    if column.endswith("_p") and isinstance(value, float) and value < _SMALLEST:
        return f"< {display(_SMALLEST)}"
    return heading(value) if isinstance(value, Term) else display(value)


def _number(value: float, scale: float) -> str:
    """Three decimals, or three digits where `scale` is small. Rounding error prints as 0."""
    decimals = (
        3 if scale >= 0.0095 or scale < _SMALLEST else min(2 - math.floor(math.log10(scale)), 6)
    )
    return np.format_float_positional(round(value, decimals) + 0.0, decimals, min_digits=3)


def display(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, Estimate):
        parts = [part for part in value if part is not None]
        first, *ends = (_number(part, max(map(abs, parts))) for part in parts)
        if not float(first):  # it is far smaller than its interval
            first = _number(value.value, abs(value.value))
        return f"{first} [{', '.join(ends)}]" if ends else first
    if isinstance(value, float):
        return _number(value, abs(value))
    return re.sub(r"[\x00-\x1f\x7f]", " ", str(value))


def _inert(value: Any) -> Any:
    """A spreadsheet runs text that starts like a formula, unless a quote comes first."""
    if not isinstance(value, str):
        return value
    text = re.sub(r"\r\n?", "\n", value)  # the writer quotes only the line break that it uses
    return f"'{text}" if re.match(r"\t|\s*[=+\-@]", text) else text
