"""The records of a user's file, each with its place: JSON, JSON Lines, CSV, TSV or Parquet."""

import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

from permsnr_jax.config.limits import MAX_FILE_BYTES, MAX_PROBLEMS, MAX_RECORD_CHARACTERS
from permsnr_jax.errors import UsageError, one_line

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_SEPARATORS = re.compile(r"[\s,\ufeff\x1a]*")
_ADDRESS = re.compile(
    r"hf://datasets/(?P<repo_id>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?/(?P<filename>.+)"
)


class MisnamedError(UsageError):
    """A file's content is not what its name says."""


def read_records(file: str) -> Iterator[tuple[str, Any]]:
    """The name's ending gives the format. A table's rows, and JSON's objects, come as `Pairs`."""
    suffix = PurePath(file).suffix.lower()
    if suffix == ".parquet":
        return _parquet_records(file, _read_bytes(file))
    text = _decoded(file, _read_bytes(file))
    if suffix in _DELIMITERS:
        if re.match(r'\s*\[?\s*\{\s*"', text):
            raise MisnamedError(
                f"{file} holds JSON, and its name says that it is a table; rename it to "
                f"{PurePath(file).with_suffix('.jsonl').name}"
            )
        return _table_records(file, text, _DELIMITERS[suffix])
    return ((f"line {line}", record) for line, record in _json_records(file, text))


def _table_records(file: str, text: str, delimiter: str) -> Iterator[tuple[str, Any]]:
    rows = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True)
    header: list[str] = []
    try:
        for number, row in enumerate(filter(None, rows), 1):
            if number > 10 * MAX_PROBLEMS:
                raise csv.Error("too many rows")
            if not "".join(row).strip():
                continue
            if not header:
                header = row
            elif "".join(row[len(header) :]).strip():
                raise csv.Error(f"it has {len(row)} cells, and the first row has {len(header)}")
            else:
                cells = zip(header, row, strict=False)
                yield f"line {rows.line_num}", Pairs((k, v) for k, v in cells if k)
    except csv.Error as error:
        raise UsageError(
            f"{file}, line {rows.line_num}: {one_line(error)}; the first row must name the "
            f"columns, with {delimiter!r} between them; quote a cell that holds one"
        ) from None


def _parquet_records(file: str, data: bytes) -> Iterator[tuple[str, Any]]:
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data))
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        if sum(group.total_byte_size for group in groups) > 2 * MAX_FILE_BYTES:
            raise OSError(f"it unpacks to over {MAX_FILE_BYTES >> 19} MiB")
        rows = (row for batch in table.iter_batches(256) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield f"row {number}", Pairs(row.items())
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise UsageError(
            f"{file} cannot be read as Parquet ({one_line(error)}); save it again"
        ) from None


def _read_bytes(file: str) -> bytes:
    try:
        path = _fetched(file) if file.startswith("hf://") else Path(file).expanduser()
        with path.open("rb") as stream:
            too_large = path.stat().st_size > MAX_FILE_BYTES
            data = b"" if too_large else stream.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(
            f"task.file {file}: {error.strerror}; give a readable local file, or hf://datasets/..."
        ) from error
    if too_large or len(data) > MAX_FILE_BYTES:
        raise _too_large(file)
    return data


def _too_large(file: str) -> UsageError:
    return UsageError(f"{file} is over the limit of {MAX_FILE_BYTES >> 20} MiB; split it")


def _fetched(address: str) -> Path:
    from huggingface_hub import hf_hub_download

    form = "hf://datasets/ORG/NAME[@REVISION]/PATH"
    if not (found := _ADDRESS.fullmatch(address)):
        raise UsageError(f"task.file is {address}; write it as {form}")
    try:
        options: dict[str, Any] = {**found.groupdict(), "repo_type": "dataset"}
        if hf_hub_download(**options, dry_run=True).file_size <= MAX_FILE_BYTES:
            return Path(hf_hub_download(**options))
    except Exception as error:  # the client's own errors, and those of its HTTP library
        raise UsageError(
            f"task.file {address} cannot be fetched ({one_line(error, 150)}); check the address, "
            "the network and HF_TOKEN"
        ) from error
    raise _too_large(address)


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


class Pairs(list[tuple[str, Any]]):
    """A JSON object with its repeated keys kept."""


def _json_records(file: str, text: str) -> Iterator[tuple[int, Any]]:
    """Each value with the line that it starts on, whether or not an array surrounds them."""
    decoder = json.JSONDecoder(object_pairs_hook=Pairs)
    at, line, counted, in_array, brackets = 0, 1, 0, False, 0
    start, window = 0, text[: 2 * MAX_RECORD_CHARACTERS]  # parsed JSON is many times its text
    while (at := _SEPARATORS.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, at), at
        if text[at] == "]["[not in_array]:
            if brackets > 2 * MAX_PROBLEMS:
                raise UsageError(f"{file} holds over {MAX_PROBLEMS:,} arrays; write one, or none")
            at, in_array, brackets = at + 1, not in_array, brackets + 1
            continue
        if at - start > MAX_RECORD_CHARACTERS:
            start, window = at, text[at : at + 2 * MAX_RECORD_CHARACTERS]
        try:
            record, end = decoder.raw_decode(window, at - start)
        except (ValueError, RecursionError) as error:
            cause = "a number too long, or nesting too deep"
            if isinstance(error, json.JSONDecodeError):
                placed = json.JSONDecodeError(error.msg, text, start + error.pos)
                cause = f"{error.msg}: line {placed.lineno}, column {placed.colno}"
                ran_out = error.msg.startswith("Unterminated") or error.pos > len(window) - 16
                if ran_out and start + len(window) < len(text):
                    cause = f"no end within the limit of {MAX_RECORD_CHARACTERS:,} characters"
            raise UsageError(
                f"{file}, line {line}: not valid JSON ({cause}); "
                "write one JSON object a line, with straight double quotes"
            ) from None
        at = start + end
        yield line, record
    if in_array:
        raise UsageError(f"{file}, line {line}: the array is never closed; is the file cut short?")
