"""task.answers_file: keys that are published apart from their problems, as BFCL's are."""

from collections.abc import Callable
from typing import Any

from permsnr_jax.errors import UsageError
from permsnr_jax.tasks.cells import Pairs
from permsnr_jax.tasks.records import Records, open_records


def joined(records: Callable[[], Records], file: str) -> Callable[[], Records]:
    """Each record with the columns that the file has for its id."""
    by_id: dict[str | None, Pairs] = {}
    for place, row in open_records(file, lambda names: "id" in map(str.lower, names), False)():
        if _id(row) is None or by_id.setdefault(_id(row), row) != row:
            raise UsageError(f"{file}, {place}: its id is missing or repeated; give it its own")
    if not any(_id(record) in by_id for _, record in records()):
        raise UsageError(f"task.answers_file has the id of no problem; check that {file} is theirs")

    def with_key(record: Any) -> Any:
        added = [pair for pair in by_id.get(_id(record), ()) if pair[0].strip().lower() != "id"]
        return Pairs([*record, *added]) if added else record

    return lambda: ((place, with_key(record)) for place, record in records())


def _id(record: Any) -> str | None:
    pairs = record if isinstance(record, Pairs) else []
    return next((str(value).strip() for key, value in pairs if key.strip().lower() == "id"), None)
