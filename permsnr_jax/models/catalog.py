"""What can be said of a model from its name alone. A study itself always reads the real files."""

import re
import zlib
from collections.abc import Mapping, Sequence

import numpy as np

_SIZE = re.compile(r"(?<![\d.x])(\d+(?:\.\d+)?)([BM])(?![A-Za-z0-9])", re.IGNORECASE)
_ANCESTORS = {
    r"qwen2\.5|ace(instruct|math)": "Qwen2.5",
    r"qwen3": "Qwen3",
    r"qwen2": "Qwen2",
    r"smollm": "SmolLM",
    r"llama": "Llama",
    r"mistral": "Mistral",
    r"gemma": "Gemma",
    r"gpt2": "GPT-2",
}


def rough_tokens(messages: Sequence[Mapping[str, str]]) -> np.ndarray:
    """Stands in for a tokenizer that cannot be had: a token a word, digit or mark."""
    text = (
        "".join(f"<{message['role']}\n{message['content']}>\n" for message in messages) + "<reply\n"
    )
    pieces = re.findall(r" ?[^\W\d]+|\d| ?[^\w\s]+|\s", text)
    return np.array([zlib.crc32(piece.encode()) % 32_000 for piece in pieces], np.int32)


def short_name(model: str) -> str:
    """Without the organisation, the parent folders or the revision."""
    return re.split(r"[/\\]", model.partition("@")[0].rstrip("/\\"))[-1]


def nominal_size(model: str) -> float | None:
    """The parameter count that the name states, as in Qwen2.5-3B (paper, Appendix C)."""
    match = _SIZE.search(short_name(model))
    return float(match[1]) * {"B": 1e9, "M": 1e6}[match[2].upper()] if match else None


def ancestry(model: str) -> str:
    """The family that the name suggests; failing that, the name's first word."""
    name = short_name(model)
    for pattern, family in _ANCESTORS.items():
        if re.search(pattern, name, re.IGNORECASE):
            return family
    return re.split(r"[-_ ]", name)[0] or name
