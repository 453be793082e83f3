"""What can be said of a model from its name alone. A study itself always reads the real files."""

import os
import re
import zlib
from collections.abc import Mapping, Sequence

import numpy as np

SET = "set:"  # before a name: its items are read with set attention
SERVER = "server:"  # before the name of a model at server.url

_SIZE = re.compile(r"(?<![\d.])(?=(\d+(?:[._]\d+)?)([BM])(?![A-Za-z0-9]))", re.IGNORECASE)
_MOST_ROUNDING = 4 / 3  # Llama-3.2-1B has 1.24 billion parameters, and gemma-2-2b 2.61
_NO_DEEPER_THAN_A_HUB_ID = re.compile(r"(?!\.\./)[^/~][^/]*(/[^/@]+)?(@\S+)?")
_STEP = re.compile(
    r"(?<![A-Za-z0-9])(?:checkpoint|ckpt|(?:global_)?step)[-_]?(\d+)(?![A-Za-z0-9.])"
)
_ANCESTORS = {
    r"qwen2\.5|ace(instruct|math)": "Qwen2.5",
    r"qwen3": "Qwen3",
    r"qwen2": "Qwen2",
    r"pythia": "Pythia",
    r"olmo": "OLMo",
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


def split_prefix(model: str) -> tuple[str, str]:
    """Any `set:`, `random:` or `server:` at the start of a name, and what it applies to."""
    source = re.sub(r"^(?:set:|random:|server:)+", "", model)
    return model.removesuffix(source) if source else model, source


def short_name(model: str) -> str:
    """Without the organisation, the parent folders or the revision."""
    return re.split(r"[/\\]", split_prefix(model)[1].partition("@")[0].rstrip("/\\"))[-1]


def run_and_step(model: str) -> tuple[str, int | None]:
    """`run/checkpoint-2` and `org/name@step2` are step 2 of `run` and of `org/name`."""
    path = os.path.normpath(model) if "://" not in model else model
    if match := _STEP.search(path, path.rfind("/") + 1):
        return path[: match.start()].rstrip("/@-_") or ".", int(match[1])
    return path, None


def labels(models: Sequence[str]) -> list[str]:
    """The shortest unique end of each model's path. A training checkpoint keeps its run's name."""
    parts = {model: model.rstrip("/").split("/") for model in models}

    def label(model: str) -> str:
        segments = parts[model]
        least = 2 if _STEP.match(segments[-1]) else 1
        lengths = range(least, len(segments))
        unique = (
            n for n in lengths if sum(other[-n:] == segments[-n:] for other in parts.values()) == 1
        )
        return re.sub(
            r"(@[0-9a-f]{7})[0-9a-f]{33}$",
            r"\1",
            "/".join(segments[-next(unique, len(segments)) :]),
        )

    return list(map(label, models))


def public_names(models: Sequence[str]) -> dict[str, str]:
    """Names that are safe to publish: a local path keeps only the folders that make it unique."""
    paths = [split_prefix(model)[1] for model in models]
    return {
        model: model
        if _NO_DEEPER_THAN_A_HUB_ID.fullmatch(path)
        else model.removesuffix(path) + label
        for model, path, label in zip(models, paths, labels(paths), strict=True)
    }


def nominal_size(model: str, parameters: int) -> float:
    """The size in the name, as in Qwen2.5-3B (paper, Appendix C), if the count bears it out."""
    stated = [
        float(f"{number.replace('_', '.')}e{9 if unit in 'Bb' else 6}")
        for number, unit in _SIZE.findall(short_name(model))
    ]
    near = [s for s in stated if parameters / _MOST_ROUNDING <= s <= parameters * _MOST_ROUNDING]
    return min(near, key=lambda size: abs(size - parameters), default=float(parameters))


def ancestry(model: str) -> str:
    """The family that the name suggests; failing that, the name's first word."""
    name = short_name(model)
    for pattern, family in _ANCESTORS.items():
        if re.search(pattern, name, re.IGNORECASE):
            return family
    return re.split(r"[-_ ]", name)[0] or name
