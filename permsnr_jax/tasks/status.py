"""Whether a response holds an answer, and if not, why. docs/method.md has the rules."""

import enum
from collections.abc import Mapping
from typing import Any

from permsnr_jax.tasks.items import Items


class Status(enum.StrEnum):
    ANSWERED = "answered"
    CUT_OFF = "cut_off"  # it reached the token limit before it declared an answer
    UNREADABLE = "unreadable"
    WITHHELD = "withheld"  # by the server or the chat template, so no accuracy counts it


class Withheld(enum.StrEnum):
    """Why a prompt got no response."""

    FILTERED = "filtered"  # by the server's filter, or by a refusal that it marks as one
    REFUSED = "refused"  # the server rejects the request
    FAILED = "failed"  # the server fails on it, so a later run tries again
    TEMPLATE = "template"  # the chat template fails on it


def status_of(row: Mapping[str, Any], items: Items) -> Status:
    """Of a marked response or a forced choice."""
    if "withheld" in row:
        return Status.WITHHELD
    if row["extracted"] is not None:
        return Status.ANSWERED
    if not row.get("finished", True):
        return Status.CUT_OFF
    return Status.ANSWERED if items is Items.TOOLS else Status.UNREADABLE  # no call is a choice
