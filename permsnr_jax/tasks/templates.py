"""prompt.template and prompt.item: sandboxed Jinja. A record's text is only ever a value."""

import contextlib
import functools
import re
from collections.abc import Mapping
from typing import Any

import jinja2
import jinja2.meta
import jinja2.sandbox

from permsnr_jax.config.limits import MAX_PROMPT_CHARACTERS, limited_template_steps
from permsnr_jax.errors import UsageError, one_line

_LOOPS = re.compile(r"\{%\W*(?:for|macro)\b")
_SINGLE_BRACES = re.compile(r"(?<![\w}^])\{([A-Za-z_]\w+)\}")  # unlike LaTeX's \boxed{answer}
_TOO_LONG = f"it makes a text past the limit of {MAX_PROMPT_CHARACTERS} characters"


class TemplateError(UsageError):
    """A template does not suit a record."""


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**"))  # one of these can take hours, or all the memory

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        sizes = [abs(x) if isinstance(x, int | float) else len(x) for x in (left, right)]
        repeats = not (isinstance(left, int | float) and isinstance(right, int | float))
        if (repeats or operator == "**") and sizes[0] * sizes[1] > MAX_PROMPT_CHARACTERS:
            raise OverflowError(_TOO_LONG)
        return super().call_binop(context, operator, left, right)


def _shown(value: Any) -> Any:
    if value is None:
        raise jinja2.UndefinedError("a value that it shows is empty")
    return value


_JINJA = _Sandbox(undefined=jinja2.StrictUndefined, keep_trailing_newline=True, finalize=_shown)
_compiled = functools.cache(_JINJA.from_string)


def variables(template: str | None, field: str) -> set[str]:
    """The names that it looks up."""
    try:
        _compiled(template or "")
        return jinja2.meta.find_undeclared_variables(_JINJA.parse(template or ""))
    except jinja2.TemplateSyntaxError as error:
        raise UsageError(f"{field} is not valid Jinja ({one_line(error)}); correct it") from None
    except (RecursionError, SyntaxError, MemoryError):  # Python's compiler has limits of its own
        raise UsageError(f"{field} is nested too deep; simplify it") from None


def single_braced(template: str | None) -> str | None:
    """The first name that is written as for Python's format, which Jinja takes for text."""
    tokens = _JINJA.lex(template or "")
    texts = (text for _, kind, text in tokens if kind == "data")
    return next((found[1] for text in texts if (found := _SINGLE_BRACES.search(text))), None)


def render(template: str, values: Mapping[str, Any], field: str) -> str:
    text = ""
    try:
        with limited_template_steps() if _LOOPS.search(template) else contextlib.nullcontext():
            for piece in _compiled(template).generate(values):
                if len(text := text + piece) > MAX_PROMPT_CHARACTERS:
                    raise OverflowError(_TOO_LONG)
        text.encode()
    except UnicodeEncodeError:
        raise TemplateError(f"{field} shows half of a Unicode character; retype it") from None
    except Exception as error:  # a template can compute, and so fail in any way
        known = one_line(", ".join(values), 150)
        raise TemplateError(f"{field} fails ({one_line(error, 100)}); it can use {known}") from None
    return text
