"""The records of a user's file, each with its place: JSON, JSON Lines, a table or Parquet."""

import contextlib
import csv
import functools
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from permsnr_jax.config.limits import MAX_FILE_BYTES, MAX_JSON_VALUES, MAX_RECORDS
from permsnr_jax.errors import UsageError, one_line
from permsnr_jax.tasks.cells import Cell, Label, Pairs
from permsnr_jax.tasks.sources import UnreadableError, read_bytes, unzipped_name

Records = Iterator[tuple[str, Any]]
Fits = Callable[[Sequence[str]], bool]  # whether these names are those of a record's columns

_DELIMITERS = {".csv": ",;\t", ".tsv": "\t", ".txt": "\t"}
_TITLE_LINES = 20  # that may stand above a table's header
_SEPARATORS = re.compile(r"[\s,\ufeff\x1a]*")
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
_WRITTEN = re.compile(rf'(?:(?:{_QUOTED.pattern}|[^"\t\n]*+)[\t\n])*+')  # by a spreadsheet
_VALUE_BYTES = 32  # that Python takes for one value, at the least
_SHORT_LINE = re.compile(r"\{.{0,9999999}\},? *$", re.M)


def open_records(file: str, fits: Fits, numbered: bool) -> Callable[[], Records]:
    """Each call goes through them anew. A table's rows, and JSON's objects, come as `Pairs`.

    The name's ending gives the format. A `numbered` table has no header.
    """
    name, data = unzipped_name(file), read_bytes(file)
    if (suffix := name.suffix.lower()) == ".parquet":
        return functools.partial(_parquet_records, file, data)
    text = _decoded(file, data)
    is_json = re.match(r'\s*+\[?\s*+\{\s*"', text)
    if suffix not in _DELIMITERS or (is_json and suffix == ".txt"):
        return functools.partial(_json_records, file, text, fits)
    if is_json:
        raise UnreadableError(
            f"{file} holds JSON, and its name says that it is a table; rename it to "
            f"{name.with_suffix('.jsonl').name}"
        )
    return functools.partial(_table_records, file, text, _DELIMITERS[suffix], fits, numbered)


def _delimiter(lines: Sequence[str], allowed: str) -> str:
    """Quoted cells and lists are blanked, or the commas in them would count."""
    sample = re.sub(r'"[^"]*"?|\[.*\]', "", "".join(lines)).replace("'", "")
    with contextlib.suppress(csv.Error):
        return csv.Sniffer().sniff(sample, allowed).delimiter
    return allowed[0]


def _table_records(file: str, text: str, allowed: str, fits: Fits, numbered: bool) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FILE_BYTES))
    table = text.rstrip("\x1a").lstrip("\n")
    lines = io.StringIO(table)
    blank = len(text) - len(text.lstrip("\n"))
    top = [line[:10_000] for line in itertools.islice(lines, _TITLE_LINES)]
    skipped = 0
    delimiter = _delimiter(top, allowed)
    for number, line in () if numbered else enumerate(top):
        line_delimiter = _delimiter([line], allowed)
        if fits(next(csv.reader([line], delimiter=line_delimiter), [])):
            skipped = number
            delimiter = line_delimiter
            break
    body = table.split("\n", skipped)[-1]
    quoting: Any = _tab_quoting(file, body) if delimiter == "\t" else csv.QUOTE_MINIMAL
    rows = csv.reader(io.StringIO(body), delimiter=delimiter, quoting=quoting, strict=True)
    skipped += blank
    header: list[str] = []
    try:
        for number, row in enumerate(filter(None, rows), 1):
            if number > 2 * MAX_RECORDS:
                raise csv.Error("too many rows")
            is_title = not header and len(row) == 1 and any(delimiter in line for line in top)
            if is_title or not "".join(row).strip() or row == header:  # joined files repeat it
                continue
            if not header:
                header = list(map(str, range(len(row)))) if numbered else row
                if not numbered:
                    continue
            if "".join(row[len(header) :]).strip():
                raise csv.Error(f"it has {len(row)} cells, and the first row has {len(header)}")
            cells = zip(header, map(Cell, row), strict=False)
            yield f"line {skipped + rows.line_num}", Pairs((k, v) for k, v in cells if k)
    except csv.Error as error:
        raise UsageError(
            f"{file}, line {skipped + rows.line_num}: {one_line(error)}; put {delimiter!r} "
            "between the cells, and double quotes around a cell that holds one"
        ) from None


def _tab_quoting(file: str, table: str) -> Any:
    """Spreadsheets quote a cell with a quotation mark in it. GLUE's files quote nothing."""
    lines = [line for line in table.split("\n") if line.strip()] if '"' in table else []
    cells = (cell for line in lines if '"' in line for cell in line.split("\t"))
    if all(_QUOTED.fullmatch(cell) for cell in cells if '"' in cell):
        return csv.QUOTE_MINIMAL
    tabs = [line.count("\t") for line in lines]
    if len(set(tabs)) == 1:
        return csv.QUOTE_NONE
    # Some lines are short. Each of them may be a row, or a part of one.
    if min(tabs) and max(tabs) == tabs[0] and not _WRITTEN.fullmatch(f"{table}\n"):
        try:
            rows = list(csv.reader(io.StringIO(table), delimiter="\t", strict=True))
        except csv.Error:
            return csv.QUOTE_NONE
        if any("\t" in cell and "\n" in cell for row in rows for cell in row):
            raise UsageError(
                f"{file} has quotation marks that may be text or may join its lines; give every "
                "line equally many tabs, or save it as JSON Lines"
            )
    return csv.QUOTE_MINIMAL


def _parquet_records(file: str, data: bytes) -> Records:
    import pyarrow.parquet

    too_large = UsageError(f"{file} unpacks to over {MAX_FILE_BYTES >> 19} MiB; split it")
    try:
        table = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data))
        groups = [table.metadata.row_group(n) for n in range(table.num_row_groups)]
        if sum(group.total_byte_size for group in groups) > 2 * MAX_FILE_BYTES:
            raise too_large
        table.scan_contents()  # raises on a damaged file, where `column` would abort the process
        chunks = [group.column(n) for group in groups for n in range(group.num_columns)]
        if sum(chunk.num_values for chunk in chunks) > MAX_JSON_VALUES:
            raise too_large
        # A text that is stored once may stand in every row, so it is measured before it is copied.
        repeated = {chunk.path_in_schema for chunk in chunks if chunk.has_dictionary_page}
        table = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data), read_dictionary=repeated)
        sizes = (_unpacked(column) for batch in table.iter_batches(256) for column in batch)
        if any(total > 2 * MAX_FILE_BYTES for total in itertools.accumulate(sizes)):
            raise too_large
        about = json.loads((table.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
        labels = {
            column: {number: Label(name, number) for number, name in enumerate(feature["names"])}
            for column, feature in about.get("info", {}).get("features", {}).items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
        rows = (row for batch in table.iter_batches(256) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            row |= {column: labels[column].get(row[column]) for column in labels.keys() & row}
            yield f"row {number}", Pairs(row.items())
    except UsageError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, KeyError) as error:
        raise UsageError(
            f"{file} cannot be read as Parquet ({one_line(error)}); save it again"
        ) from None


def _unpacked(array: Any) -> int:
    """The bytes that an Arrow array would take as Python's values."""
    import pyarrow.compute

    size = _VALUE_BYTES * len(array)
    kind = array.type
    if pyarrow.types.is_struct(kind):
        return size + sum(map(_unpacked, array.flatten()))
    if pyarrow.types.is_nested(kind):
        return size + _unpacked(array.values)
    if pyarrow.types.is_dictionary(kind):
        lengths = pyarrow.compute.binary_length(array.dictionary).take(array.indices)
        return size + (lengths.sum().as_py() or 0)
    return size + array.nbytes


def _json_records(file: str, text: str, fits: Fits) -> Records:
    """Values one after another, of which each is a record or holds a list of them."""
    decode = json.JSONDecoder(object_pairs_hook=Pairs).raw_decode
    at = 0
    line = 1
    # Parsed JSON is many times its text, so only small values are parsed without counting.
    is_small = functools.cache(lambda: sum(map(text.count, ",[{")) <= MAX_JSON_VALUES)
    for count in itertools.count():
        start = _SEPARATORS.match(text, at).end()  # type: ignore[union-attr]
        if start == len(text):
            return
        line += text.count("\n", at, start)
        if count > MAX_RECORDS or not (is_small() or _SHORT_LINE.match(text, start)):
            raise UsageError(f"{file} holds too many values; split it, or save it as JSON Lines")
        try:
            value, at = decode(text, start)
        except (ValueError, RecursionError) as error:
            cause = "a number too long, or nesting too deep"
            if isinstance(error, json.JSONDecodeError):
                cause = f"{error.msg}: line {error.lineno}, column {error.colno}"
                cause = (
                    "it is never closed, as if the file were cut short"
                    if error.pos >= len(text.rstrip())
                    else cause
                )
            raise UsageError(
                f"{file}, line {line}: not valid JSON ({cause}); "
                "write one JSON object a line, with straight double quotes"
            ) from None
        if not count and _SEPARATORS.fullmatch(text, at):
            value = _unwrapped(file, value, fits)
        if type(value) is list:
            yield from ((f"line {line}, record {n}", record) for n, record in enumerate(value, 1))
        else:
            yield f"line {line}", value
        line += text.count("\n", start, at)


def _unwrapped(file: str, whole: Any, fits: Fits) -> Any:
    """The records that a file's only object keeps under one key."""
    if not isinstance(whole, Pairs) or fits([key for key, _ in whole]):
        return whole
    lists = {k: v for k, v in whole if type(v) is list and v and isinstance(v[0], Pairs)}
    if len(lists) > 1:
        keys = one_line(", ".join(map(repr, lists)), 100)
        raise UsageError(f"{file} has records under each of {keys}; save one of them as a file")
    return next(iter(lists.values()), whole)


def _decoded(file: str, data: bytes) -> str:
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "ignore").count("\n") + 1
        raise UsageError(
            f"{file}, line {line}: the text is neither UTF-8 nor UTF-16, so its characters "
            "could be misread; save it as UTF-8"
        ) from error
