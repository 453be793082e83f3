"""The blocks in which models think before they answer, in each family's spelling."""

import re

_NAMES = "think|thinking|thought|reasoning|seed:think"
_OPENS = re.compile(
    rf"<(?:{_NAMES})>|\[THINK\]|\u25c1think\u25b7|<\|begin_of_thought\|>"
    r"|<\|channel\|>\s*(?:analysis|commentary)\s*<\|message\|>|<\|channel>thought",
    re.I,
)
_CLOSES = re.compile(
    rf"</(?:{_NAMES})>|\[/THINK\]|\u25c1/think\u25b7|<\|end_of_thought\|>"
    r"|<\|channel\|>\s*final\s*(?:<\|constrain\|>\s*)?\w*<\|message\|>|<channel\|>"
    r"|(?:<\|channel\|>\w+|<\|start\|>assistant)(?= to=functions\.)",  # gpt-oss's calls
    re.I,
)
_CHANNEL_OF_CALL = re.compile(r"(to=functions\.[^<]{1,200})<\|channel\|>\w+")  # it is no thinking


def without_thinking(text: str) -> str:
    text = _CHANNEL_OF_CALL.sub(r"\1", text)
    text = _CLOSES.sub("</think>", _OPENS.sub("<think>", text))
    text = re.sub(r"<think>.*?(?:</think>|\Z)", "\n", text, flags=re.S)
    # A template can open the block itself, which leaves only its end in the response.
    return text.rpartition("</think>")[2]


def shows_thinking(text: str) -> bool:
    return bool(_OPENS.search(text) or _CLOSES.search(text))


def holds_thoughts(text: str) -> bool:
    """An empty block, as a model writes with its thinking turned off, holds none."""
    without_tags = _CLOSES.sub("", _OPENS.sub("", text))
    return without_tags.split() != without_thinking(text).split()


def ends_unopened_thinking(text: str) -> bool:
    end = _CLOSES.search(text)
    return bool(end and not _OPENS.search(text, 0, end.start()))


def closing(prompt: str) -> str:
    """What ends the block that a prompt's last words open, or nothing."""
    end = prompt[-100:].rstrip()
    opening = next((found[0] for found in _OPENS.finditer(end) if found.end() == len(end)), "")
    irregular = {
        "<|begin_of_thought|>": "<|end_of_thought|>",
        "<|channel>thought": "<channel|>",
        "<|channel|>analysis<|message|>": "<|end|><|start|>assistant<|channel|>final<|message|>",
    }
    return opening and irregular.get(opening, f"{opening[0]}/{opening[1:]}")
