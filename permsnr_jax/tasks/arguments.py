"""Whether a key accepts a call's arguments, by the rules of BFCL's checker."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from permsnr_jax.tasks.items import Items
from permsnr_jax.tasks.status import Status, status_of


def are_accepted(given: Mapping[str, Any], accepted: Mapping[str, Any]) -> bool:
    """`accepted` lists each parameter's values, and "" among them means that it may be left out."""
    if not given.keys() <= accepted.keys():
        return False
    for name, listed in accepted.items():
        values = listed if isinstance(listed, list) else [listed]
        if not (any(_is_like(given[name], v) for v in values) if name in given else "" in values):
            return False
    return True


def _is_like(value: Any, wanted: Any) -> bool:
    if isinstance(wanted, dict):
        return isinstance(value, dict) and are_accepted(value, wanted)
    if isinstance(wanted, list):
        return (
            isinstance(value, list)
            and len(value) == len(wanted)
            and all(map(_is_like, value, wanted))
        )
    if isinstance(wanted, str):
        return isinstance(value, str) and _loosely(value) == _loosely(wanted)
    return value == wanted and isinstance(value, bool) == isinstance(wanted, bool)


def _loosely(text: str) -> str:
    return re.sub(r"[ ,./_*^-]", "", text).lower().replace("'", '"')


def spelt(row: Mapping[str, Any]) -> str | None:
    """A marked response's arguments, as a text that is equal for equal values.

    Those that cannot be read are a value too, unless the response was cut off.
    """
    if row["extracted"] is None or (row["arguments"] is None and not row["finished"]):
        return None
    return json.dumps(row["arguments"], sort_keys=True)


def change_alone(rows: Sequence[Mapping[str, Any]]) -> bool | None:
    """Of one problem's marked responses: whether only the arguments differ.

    It is None unless two of them are calls.
    """
    calls = [row for row in rows if row["extracted"] is not None]
    if len(calls) < 2:
        return None
    names = {row["extracted"] for row in rows if status_of(row, Items.TOOLS) is Status.ANSWERED}
    return len(names) == 1 and len(set(map(spelt, calls)) - {None}) > 1
