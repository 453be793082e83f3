"""prompt.template and prompt.item: sandboxed Jinja. A record's text is only ever a value."""

import functools
from collections.abc import Mapping
from typing import Any

import jinja2
import jinja2.meta
import jinja2.sandbox

from permsnr_jax.errors import UsageError, one_line


class TemplateError(UsageError):
    """A template does not suit a record."""


def _shown(value: Any) -> Any:
    if value is None:
        raise jinja2.UndefinedError("a value that it shows is empty")
    return value


_JINJA = jinja2.sandbox.ImmutableSandboxedEnvironment(
    undefined=jinja2.StrictUndefined, keep_trailing_newline=True, finalize=_shown
)
_compiled = functools.cache(_JINJA.from_string)


def variables(template: str | None, field: str) -> set[str]:
    """The names that it looks up."""
    try:
        _compiled(template or "")
        return jinja2.meta.find_undeclared_variables(_JINJA.parse(template or ""))
    except jinja2.TemplateSyntaxError as error:
        raise UsageError(f"{field} is not valid Jinja ({one_line(error)}); correct it") from None


def render(template: str, values: Mapping[str, Any], field: str) -> str:
    try:
        return _compiled(template).render(values)
    except Exception as error:  # a template can compute, and so fail in any way
        known = one_line(", ".join(values), 150)
        raise TemplateError(f"{field} fails ({one_line(error, 100)}); it can use {known}") from None
