"""The function that a response calls, in each family's spelling."""

import re
from collections.abc import Sequence

from permsnr_jax.tasks.thinking import without_thinking

_NAME = r"([\w.:/-]*\w)"
_CALL = re.compile(
    rf"""["']name["']\s*:\s*["']{_NAME}["']\s*,\s*["'](?:arguments|parameters)["']"""
    r"""|(?:<function=|<invoke name="|\bto=functions\.|\bcall:|\[TOOL_CALLS\]|sep\uff5c>"""
    rf"|<tool_call>\s*){_NAME}"
)
# These could also be an argument or a remark, so they count only with a name that was offered.
_LOOSE_CALLS = (
    re.compile(rf"""["']name["']\s*:\s*["']{_NAME}["'](?!\s*,\s*["']description)"""),
    re.compile(rf"(?:^[ \t]*|[\[>]|\), ?|print\(|^\w+ = ){_NAME}\(", re.M),
)


def safe_name(name: str) -> str:
    """OpenAI's API takes no dot in a name, and BFCL's names have them."""
    return re.sub(r"[^\w-]", "_", name, flags=re.ASCII)


def offered_name(name: str, offered: Sequence[object]) -> str | None:
    spellings = {safe_name(str(tool)): str(tool) for tool in offered}
    names = (name, name.removeprefix("functions."))
    return next(filter(None, (spellings.get(safe_name(form)) for form in names)), None)


def called(response: str, offered: Sequence[object]) -> str | None:
    """Several functions are one answer, whatever the order of their calls."""
    text = without_thinking(response)
    stated = (match[1] or match[2] for match in _CALL.finditer(text))
    names = {offered_name(name, offered) or name for name in stated}
    for form in _LOOSE_CALLS:
        names = names or set(filter(None, (offered_name(n, offered) for n in form.findall(text))))
    return " + ".join(sorted(names)) or None
