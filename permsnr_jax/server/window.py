"""Whether a server reads a prompt whole. Some cut it to their context, and say nothing."""

import contextlib
import logging
import math
import threading
from collections.abc import Callable

from permsnr_jax.errors import ModelError
from permsnr_jax.server.client import PROMPT_ERRORS
from permsnr_jax.tasks.items import Messages

log = logging.getLogger(__name__)

_SHORTEST_WINDOW = 500  # tokens; no server cuts a shorter prompt
_PADDING = "one two three four " * 100  # 400 tokens or more
_LEAST_GROWTH = 200  # tokens; a router's providers count a little differently
_MARGIN = 1.02  # the orderings of a problem differ by a few tokens


class Window:
    """Threads may share it."""

    def __init__(self) -> None:
        self._turn = threading.Lock()
        self._characters = self._tokens = 0  # the most that have been read whole
        self._round_counts: set[int] = set()

    def check(self, messages: Messages, tokens: int, count: Callable[[Messages], int]) -> None:
        """Raises unless the count of tokens grows with the prompt. `count` asks the server.

        It asks only about a prompt that is the longest so far, or has a window's usual size.
        """
        characters = sum(len(message["content"]) for message in messages)
        with self._turn:
            if not tokens and not self._characters and characters > 4 * _SHORTEST_WINDOW:
                self._characters = characters
                log.warning("the server counts no tokens, so make sure that it cuts no prompt")
            if tokens < _SHORTEST_WINDOW:
                return
            is_longer = characters > _MARGIN * self._characters or tokens > _MARGIN * self._tokens
            is_round = abs(tokens - 2 ** round(math.log2(tokens))) <= 4
            if not is_longer and (not is_round or tokens in self._round_counts):
                return
            with contextlib.suppress(*PROMPT_ERRORS):  # a server that refuses it does not cut it
                if count(_padded(messages)) < tokens + _LEAST_GROWTH:
                    raise ModelError(
                        f"the server reads only about {tokens:,} tokens of a prompt; give it a "
                        "longer context, as with OLLAMA_CONTEXT_LENGTH"
                    )
            self._characters = max(self._characters, characters)
            self._tokens = max(self._tokens, tokens)
            self._round_counts.add(tokens)


def _padded(messages: Messages) -> Messages:
    """At its start, which is the part that a server drops."""
    first = next(message for message in messages if message["role"] == "user")
    return [m | {"content": _PADDING + m["content"]} if m is first else m for m in messages]
