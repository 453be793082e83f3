"""report.html: one file that works offline."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

import jinja2

from permsnr_jax import __version__
from permsnr_jax.report.render.table import Table

_MOST_ROWS = 200  # of a table that the page shows


@dataclass(frozen=True)
class Picture:
    name: str
    caption: str
    png: bytes
    pdf: bytes


@dataclass(frozen=True)
class Part:
    """A section, as the page shows it."""

    key: str
    heading: str
    sentences: Sequence[str]
    tables: Sequence[Table]
    pictures: Sequence[Picture]


def _base64(data: str | bytes) -> str:
    raw = data.encode(errors="backslashreplace") if isinstance(data, str) else data
    return base64.b64encode(raw).decode()


def render_page(**parts: Any) -> str:
    """The parts are those that page.html names."""
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["base64"] = _base64
    template, script = (
        resources.files(__package__).joinpath(name).read_text(encoding="utf-8")
        for name in ("page.html", "grid.js")
    )
    page = environment.from_string(template)
    return page.render(**parts, version=__version__, most_rows=_MOST_ROWS, script=script)
