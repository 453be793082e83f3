"""The tokens that a model would write next, to give each of a problem's choices as its answer."""

import functools
import itertools
import re
from collections.abc import Callable, Sequence

import numpy as np

from permsnr_jax.errors import ModelError
from permsnr_jax.models.chat import Chat
from permsnr_jax.tasks import thinking
from permsnr_jax.tasks.problem import Answer, Setting, gap_after

Tokens = tuple[np.ndarray, ...]  # of each choice

_CONTEXT = 100  # characters at a prompt's end


def choice_tokens(chat: Chat, setting: Setting) -> list[Tokens]:
    """For each problem. Under task.score=loglik a choice stands alone, and else after `Answer:`."""
    spelt = functools.cache(
        functools.partial(_alone if setting.score == "loglik" else _stated, chat)
    )
    found = []
    for problem in setting.problems:
        prompt = chat.render(problem.messages(setting.orderings[0]))
        found.append(spelt(*_ending(chat, prompt), problem.choices))
    return found


def lone_choices(chat: Chat) -> Callable[[str, tuple[Answer, ...]], Tokens]:
    """The same as under task.score=loglik, from a prompt's text and its choices."""
    spelt = functools.cache(functools.partial(_alone, chat))
    return lambda prompt, choices: spelt(*_ending(chat, prompt), choices)


def _ending(chat: Chat, prompt: str) -> tuple[str, str]:
    """The prompt's last word, and the text that opens a reply.

    A choice's tokens depend on nothing earlier, so most prompts can share one cached result.
    """
    end = prompt[-_CONTEXT:]
    return re.findall(r"\S*\s*\Z", end)[0], _opening(chat, end)


def leaving_thought(prompt: str) -> str:
    """An answer that is given at once must first leave any thinking that the prompt has opened."""
    return f"\n{end}\n\n" if (end := thinking.closing(prompt)) else ""


def _opening(chat: Chat, prompt: str) -> str:
    """What stands between a prompt and the first word of a reply."""
    if leaving := leaving_thought(prompt):
        return leaving
    return gap_after(prompt) if chat.style == "no template" else chat.reply_opening


def _stated(chat: Chat, before: str, opening: str, choices: Sequence[Answer]) -> Tokens:
    if chat.style == "no template":  # the line is a text of its own
        before, opening = "", opening.lstrip(" ")
    lines = (chat.following_tokens(before, f"{opening}Answer: {choice}") for choice in choices)
    return tuple(np.array([*line, *chat.reply_ending], np.int32) for line in lines)


def _alone(chat: Chat, before: str, opening: str, choices: Sequence[Answer]) -> Tokens:
    """The tokens of each choice on its own.

    A choice that is a prefix of another is never the less likely, so then all get an end token.
    """
    texts = [f"{opening}{choice}" for choice in choices]
    tokens = [chat.following_tokens(before, text) for text in texts]
    if _one_starts_another(tokens):
        tokens = [_with_end(chat, before, text) for text in texts]
    if _one_starts_another(tokens):
        raise ModelError("its tokenizer cannot tell the choices apart; give them other labels")
    return tuple(np.array(choice, np.int32) for choice in tokens)


def _with_end(chat: Chat, before: str, text: str) -> list[int]:
    """The end of the turn or, in bare text, the line break that follows a worked example."""
    tokens = chat.following_tokens(before, text)
    if chat.style == "no template":
        # With a word after it, because a tokenizer splits a blank line by what follows.
        longer = chat.following_tokens(before, f"{text}\n\nA")
        for index in range(len(tokens) - 1, len(longer)):
            if "\n" in chat.decode([longer[index]]):
                return longer[: index + 1]
    return [*tokens, *chat.reply_ending]


def _one_starts_another(sequences: Sequence[list[int]]) -> bool:
    return any(
        second[: len(first)] == first for first, second in itertools.pairwise(sorted(sequences))
    )
