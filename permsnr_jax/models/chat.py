"""Messages to tokens and tokens to text, as the checkpoint's tokenizer and template say."""

import bisect
import contextlib
import copy
import datetime
import functools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple

import jinja2
import numpy as np

from permsnr_jax.config.limits import limited_template_steps
from permsnr_jax.errors import ModelError, UsageError, one_line
from permsnr_jax.models.checkpoint import Checkpoint
from permsnr_jax.models.tokenizer import TokenizerFiles, load_tokenizer
from permsnr_jax.tasks.items import split_tools

Messages = Sequence[Mapping[str, Any]]
Tools = list[dict[str, Any]] | None
Prompt = Messages | str | Sequence[int] | np.ndarray
Keywords = Iterable[tuple[str, Any]]

# Templates that print today's date get this one, which Llama 3.1 has built in.
TEMPLATE_DATE = "26 Jul 2024"

GAP = "\ue001items\ue001"  # in a message, it stands for the items of a set

_CLOCK_CALL = re.compile(r"""strftime_now\(\s*(["'])([^"']*)\1\s*\)""")
_PROBE = "Zq7Probe"
_EXCHANGE = ({"role": "user", "content": "Hello"}, {"role": "assistant", "content": _PROBE})
_MASK = "\ue000"  # a private-use character
_RECENT_TOKENS = 64
_TEXTS_AT_ONCE = 256  # the tokenizer keeps over 100 bytes a token until a call returns


# Never change it: results that were begun with its centres must grow with them.
_ORDINARY_TEXT = (
    "The ferry leaves at 7:40, and the crossing takes 25 minutes. If the wind is strong, then it "
    "stays in the harbour. Every passenger who has a bicycle pays 3 more.\n"
    "Question: which of these is true on a calm day?\nA. It arrives before eight.\n"
    "B. It arrives at 8:05.\nLet us take one step at a time. First, x = 40 + 25 = 65. An hour has "
    "60 minutes, so 5 are left over, and the answer is B.\n"
    "Later that week, the town wrote to ask why the old bridge had never been mended."
)


class UnreadablePromptError(ModelError):
    """A prompt is past the model's context length, or its template has no place for tools."""


class UnrenderableError(ModelError):
    """The chat template fails on some messages, or changes their words."""


class Piece(NamedTuple):
    """Text that was tokenised by itself."""

    tokens: list[int]
    offsets: list[tuple[int, int]]  # of each token's characters
    text: str

    def span(self, part: str, start: int = 0, stop: int | None = None) -> tuple[int, int] | None:
        """The tokens that overlap the last occurrence of a part between those characters."""
        at = self.text.rfind(part := part.strip(), start, stop)
        inside = [i for i, (a, b) in enumerate(self.offsets) if b > at and a < at + len(part)]
        return (inside[0], inside[-1] + 1) if inside and at >= 0 else None


class Chat:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._keywords: dict[str, Any] = {}
        self._checkpoint = checkpoint
        self._arch = checkpoint.outline
        self._source = TokenizerFiles.of(checkpoint)
        _ = self._tokenizer

    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self._source)

    def __getstate__(self) -> dict[str, Any]:
        """Another process loads the tokenizer only if it uses it."""
        return {name: value for name, value in vars(self).items() if name != "_tokenizer"}

    def using(self, template_kwargs: Keywords, template: bool = True) -> "Chat":
        other = copy.copy(self)
        other._tokenizer = self._tokenizer
        other._keywords = dict(template_kwargs)
        if not template:
            other.style = "no template"
        return other

    @cached_property
    def style(self) -> str:
        """How messages become text: "template", "template, system folded" or "no template"."""
        if not self._tokenizer.chat_template:
            return "no template"
        probe = [{"role": "system", "content": _PROBE}, {"role": "user", "content": "Hello"}]
        try:
            keeps_system = _PROBE in self._apply_template(probe)
        except ModelError:
            keeps_system = False
            # Raises if the template fails without a system message too.
            self._apply_template([probe[0] | {"role": "user"}])
        return "template" if keeps_system else "template, system folded"

    def render(self, messages: Messages) -> str:
        tools, messages = split_tools(messages)
        if tools and not self._takes_tools:
            raise UnreadablePromptError(
                "it has no chat template that shows tools; use a model that can call functions"
            )
        if self.style == "no template":  # paper B.3
            return "\n".join(message["content"] for message in messages)
        if self.style != "template" and len(messages) > 1 and messages[0]["role"] == "system":
            system, first, *rest = messages
            messages = [{**first, "content": f"{system['content']}\n{first['content']}"}, *rest]
        text = self._apply_template(list(map(_with_parsed_calls, messages)), tools=tools)
        for message in messages:
            if message["role"] == "user" and not holds_words(text, message["content"]):
                raise UnrenderableError(
                    "the chat template drops or rewrites a part of the user's message; correct "
                    "the template, or remove the text that it acts on"
                )
        return text

    @cached_property
    def _takes_tools(self) -> bool:
        """Found with a probe, because a template silently ignores tools if it lacks them."""
        if self.style == "no template":
            return False
        parameters = {"type": "object", "properties": {}, "required": []}
        function = {"name": _PROBE, "description": "Greets.", "parameters": parameters}
        tools = [{"type": "function", "function": function}]
        return _PROBE in self._apply_template(_EXCHANGE[:1], tools=tools)

    def as_read(self, messages: Messages) -> str:
        """The text of the very tokens that the model gets."""
        return self.decode(self.encode([messages])[0].tolist())

    def encode(self, prompts: Sequence[Prompt], called: str = "") -> list[np.ndarray]:
        """Token ids for each prompt. Nothing is truncated: a prompt that is too long is refused."""
        if isinstance(prompts, str | Mapping):
            raise UsageError("prompts must be a list of prompts; wrap a single one in a list")
        encoded: dict[int, Any] = {}
        texts: dict[bool, dict[int, str]] = {True: {}, False: {}}  # by "add special tokens"
        for index, prompt in enumerate(prompts):
            if isinstance(prompt, str):
                texts[not self._starts_with_bos(prompt)][index] = prompt
            elif is_conversation(prompt) and self._spells_special(prompt):
                encoded[index] = self._with_offsets(prompt).tokens  # type: ignore[arg-type]
            elif is_conversation(prompt):
                text = self.render(prompt)  # type: ignore[arg-type]
                # A template writes BOS itself where the model wants one.
                texts[self.style == "no template" and not self._starts_with_bos(text)][index] = text
            elif _is_token_list(prompt):
                encoded[index] = prompt
            else:
                raise UsageError(
                    f"prompt {index} is not a list of messages (each with a role and content), "
                    "a string or a list of token ids; pass a list of those"
                )
        for special, group in texts.items():
            indices = list(group)
            start_tokens = self.added_to_text[0] if special else []
            for start in range(0, len(indices), _TEXTS_AT_ONCE):
                some = indices[start : start + _TEXTS_AT_ONCE]
                batch = self._tokenizer(
                    [group[i] for i in some], add_special_tokens=False, verbose=False
                )
                tokens = (np.array(start_tokens + ids) for ids in batch["input_ids"])
                encoded.update(zip(some, tokens, strict=True))
        return [self._checked(called or f"prompt {i}", encoded[i]) for i in range(len(encoded))]

    def ordinary_text(self) -> np.ndarray:
        """The tokens whose mean key is a model's centre. They depend on no study."""
        tokens = self._tokenizer(_ORDINARY_TEXT, verbose=False)["input_ids"]
        return np.array(tokens[: self._arch.context], np.int32)

    def token_spans(
        self, conversations: Sequence[Messages], parts: Sequence[Sequence[str]]
    ) -> list[list[tuple[int, int]]]:
        """For each conversation, the tokens that overlap each given part of its last message."""
        spans = []
        for messages, message_parts in zip(conversations, parts, strict=True):
            piece = self._with_offsets(messages)
            message = messages[-1]["content"].strip()  # templates often trim it
            start = piece.text.rfind(message)
            found = [piece.span(part, start, start + len(message)) for part in message_parts]
            if start < 0 or not all(found):
                raise ModelError(
                    "the chat template rewrites the user's text, so parts of it cannot be "
                    "pooled; drop rules and question from controls.poolings"
                )
            spans.append(list(filter(None, found)))
        return spans

    @cached_property
    def added_to_text(self) -> tuple[list[int], list[int]]:
        """The tokenizer's special tokens before and after a text. A prompt gets only the former."""
        tokens = self._tokenizer(":", return_special_tokens_mask=True)
        is_added = [*tokens["special_tokens_mask"], 0]
        ids = tokens["input_ids"]
        first = is_added.index(0)
        return ids[:first], ids[first + is_added[:-1].count(0) :]

    @cached_property
    def _special(self) -> re.Pattern[str]:
        added = self._tokenizer.added_tokens_decoder.values()
        spellings = sorted((token.content for token in added if token.special), key=len)
        return re.compile("|".join(map(re.escape, reversed(spellings))) or "(?!)")

    def _spells_special(self, messages: Any) -> bool:
        return any(self._special.search(message["content"]) for message in messages)

    def _hidden(self, content: str) -> str:
        return self._special.sub(lambda found: _MASK * len(found[0]), content)

    def _both_ways(self, messages: Messages) -> tuple[str, str]:
        """The text, and the same with the special tokens that a message spells masked."""
        text = self.render(messages)
        masked = self.render([{**m, "content": self._hidden(m["content"])} for m in messages])
        if self.style != "no template" and len(masked) != len(text):
            raise UnrenderableError(
                "its template acts on a special token in the prompt; remove that"
            )
        return text, masked

    def _with_offsets(self, messages: Messages) -> Piece:
        return self._piece(*self._both_ways(messages), is_first=True)

    def _piece(self, text: str, masked: str, is_first: bool = False) -> Piece:
        """Only the template's special tokens are control tokens: a message's stay text."""

        def tokenised(start: int, stop: int, **options: bool) -> list[tuple[int, tuple[int, int]]]:
            encoding = self._tokenizer(
                text[start:stop], return_offsets_mapping=True, verbose=False, **options
            )
            places = [(start + first, start + last) for first, last in encoding["offset_mapping"]]
            return list(zip(encoding["input_ids"], places, strict=True))

        if self.style == "no template" or masked == text:
            adds = is_first and self.style == "no template" and not self._starts_with_bos(masked)
            found = [(token, (0, 0)) for token in self.added_to_text[0] if adds]
            found += tokenised(
                0, len(text), add_special_tokens=False, split_special_tokens=masked != text
            )
        else:
            found = []
            start = 0
            for control in [*self._special.finditer(masked), None]:
                stop = control.start() if control else len(text)
                found += tokenised(start, stop, add_special_tokens=False, split_special_tokens=True)
                if control:
                    found.append(
                        (self._tokenizer.convert_tokens_to_ids(control[0]), control.span())
                    )
                    start = control.end()
        return Piece([token for token, _ in found], [place for _, place in found], text)

    def encode_set(
        self, messages: Messages, items: Sequence[str], separator: str
    ) -> tuple[np.ndarray, list[Piece]]:
        """The tokens, and their pieces: the text before GAP, each item, and the rest.

        Each item has the separator after it, which the last takes from the rest if it can.
        """
        text, masked = self._both_ways(messages)
        if text.count(GAP) != 1:
            raise ModelError(
                "its chat template repeats or hides the items; drop set: from its name"
            )
        start, stop = text.index(GAP), text.index(GAP) + len(GAP)
        stop += len(separator) if text.startswith(separator, stop) else 0
        pieces = [self._piece(text[:start], masked[:start], is_first=True)]
        pieces += [self._piece(item + separator, self._hidden(item + separator)) for item in items]
        pieces.append(self._piece(text[stop:], masked[stop:]))
        if not pieces[-1].tokens:
            raise ModelError(
                "set attention needs text after the items, where they all meet; add prompt.suffix"
            )
        return self._checked("a prompt", [t for piece in pieces for t in piece.tokens]), pieces

    def holds(self, stops: Sequence[str], tokens: Sequence[int]) -> bool:
        """Whether a stop string has just appeared. Only then is the whole response decoded."""
        texts = (self.decode(part) for part in (tokens[-_RECENT_TOKENS:], tokens))
        return all(any(stop in text for stop in stops) for text in texts)

    def response(
        self, tokens: list[int], finished: bool, stops: Sequence[str]
    ) -> tuple[str, list[int], bool]:
        """Up to the first stop string. The token that completes one counts as a stop token does."""

        def ends(count: int) -> list[int]:
            text = self.decode(tokens[:count])
            return [text.index(stop) for stop in stops if stop in text]

        if not stops or not ends(len(tokens)):
            return self.decode(tokens), tokens, finished
        count = bisect.bisect(range(len(tokens)), False, key=lambda count: bool(ends(count)))
        return self.decode(tokens[:count])[: min(ends(count))], tokens[: count - 1], True

    def following_tokens(self, before: str, text: str) -> list[int]:
        """The tokens of `text` after `before`. Tokenised alone, it might gain a leading space."""
        for context in (before, ":", ""):  # try the next if `text` merges with a context's end
            short, long = self._tokenizer(
                [context, context + text], add_special_tokens=False, verbose=False
            )["input_ids"]
            if long[: len(short)] == short:
                break
        return self._checked(f"the choice {text.strip()!r}", long[len(short) :]).tolist()

    @cached_property
    def reply_opening(self) -> str:
        """What the template writes between a prompt and an assistant's words, such as a space."""
        prompt = self._apply_template(_EXCHANGE[:1])
        start, _ = self._around_reply
        if start.startswith(prompt):
            return start.removeprefix(prompt)
        return " " if prompt.endswith(":") else ""

    @cached_property
    def reply_ending(self) -> list[int]:
        """The token with which the model would end its turn, if it has one."""
        endings = (self.end_of_turn, self._tokenizer.eos_token_id, *self.stop_tokens)
        return [token for token in endings if token is not None][:1]

    def obeys(self, keyword: str, value: Any) -> bool:
        """Whether the template reads this variable, or has no thinking for it to turn off."""
        template = "" if self.style == "no template" else self._template()
        if (keyword, value) == ("enable_thinking", False) and "think" not in template:
            return True
        tokens = jinja2.Environment().lex(template)
        return any((kind, word) == ("name", keyword) for _, kind, word in tokens)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)

    @cached_property
    def stop_tokens(self) -> tuple[int, ...]:
        listed = self._checkpoint.generation_config.get("eos_token_id")
        tokens = {*(listed if isinstance(listed, list) else [listed])}
        tokens |= {self._tokenizer.eos_token_id, self.end_of_turn}
        return tuple(sorted(token for token in tokens if token is not None))

    @cached_property
    def end_of_turn(self) -> int | None:
        """The control token that the template writes after an assistant's words."""
        if self.style == "no template":
            return None
        ending = self._around_reply[1].strip()
        if "<|channel|>" in self._around_reply[0]:  # with <|end|>, gpt-oss only ends its thinking
            ending = ending.replace("<|end|>", "<|return|>")
        tokens = self._tokenizer(ending, add_special_tokens=False)["input_ids"]
        tokens = [token for token in tokens if self.decode([token]).strip()]
        return tokens[0] if tokens and tokens[0] in self._tokenizer.added_tokens_decoder else None

    @cached_property
    def _around_reply(self) -> tuple[str, str]:
        """A short exchange before and after the assistant's words, if the template shows those."""
        with contextlib.suppress(ModelError):
            start, words, end = self._apply_template(_EXCHANGE, reply=False).partition(_PROBE)
            if words:
                return start, end
        return "", ""

    def _template(self, tools: Tools = None) -> str:
        """The chat template. Some checkpoints ship a separate one for tools."""
        return _with_pinned_date(self._tokenizer.get_chat_template(tools=tools))

    @cached_property
    def _wants_parts(self) -> bool:
        """Whether the template takes a message only as a list of parts, as multimodal ones do."""
        for content in (_PROBE, _parts(_PROBE)):
            with contextlib.suppress(ModelError):
                if _PROBE in self._applied([{"role": "user", "content": content}], True):
                    return content != _PROBE
        return False

    def _apply_template(self, messages: Messages, reply: bool = True, tools: Tools = None) -> str:
        if self._wants_parts:
            messages = [{**m, "content": _parts(m["content"])} for m in messages]
        return self._applied(messages, reply, tools)

    def _applied(self, messages: Messages, reply: bool, tools: Tools = None) -> str:
        is_probe = _PROBE in f"{messages} {tools}"
        try:
            with limited_template_steps() if is_probe else contextlib.nullcontext():
                return self._tokenizer.apply_chat_template(
                    list(messages),
                    tokenize=False,
                    add_generation_prompt=reply,
                    chat_template=self._template(tools),
                    tools=tools,
                    **{"date_string": TEMPLATE_DATE} | self._keywords,
                )
        except (
            jinja2.TemplateError,
            TypeError,
            ValueError,
            ArithmeticError,
            RecursionError,
            SyntaxError,
        ) as error:
            raise UnrenderableError(
                f"the chat template fails ({one_line(error)}); correct the template or the messages"
            ) from error

    def _starts_with_bos(self, text: str) -> bool:
        return bool(self._tokenizer.bos_token) and text.startswith(self._tokenizer.bos_token)

    def _checked(self, called: str, prompt: Any) -> np.ndarray:
        tokens = np.asarray(prompt, np.int64)
        if not len(tokens):
            raise UsageError(f"{called} is empty; give it at least one token")
        if len(tokens) > self._arch.context:
            raise UnreadablePromptError(
                f"{called} has {len(tokens)} tokens, past the context length of "
                f"{self._arch.context}; use shorter prompts or a model with a longer context"
            )
        if len(outside := tokens[(tokens < 0) | (tokens >= self._arch.vocabulary)]):
            raise ModelError(
                f"{called} has token id {outside[0]}, outside the vocabulary of "
                f"{self._arch.vocabulary}; use the tokenizer that belongs to these weights"
            )
        return tokens.astype(np.int32)


def check_keywords(keywords: Keywords, chats: Iterable[Chat]) -> None:
    """Refuses a keyword that no template reads, because templates silently ignore a typo."""
    unread = dict(keywords)
    is_known = False
    for chat in chats if unread else ():
        is_known = True
        unread = {name: value for name, value in unread.items() if not chat.obeys(name, value)}
        if not unread:
            return
    if is_known:
        raise UsageError(
            f"template_kwargs has {next(iter(unread))}, which no model's chat template reads; "
            "correct its spelling, or drop it"
        )


@functools.cache
def _with_pinned_date(shipped: str) -> str:
    """A template with each look at the clock replaced."""
    day = datetime.datetime.strptime(TEMPLATE_DATE, "%d %b %Y")
    template = _CLOCK_CALL.sub(lambda call: repr(day.strftime(call[2])), shipped)
    if "strftime_now(" in template:
        raise ModelError(
            "the chat template reads the clock in a way that cannot be pinned; "
            "give strftime_now a literal format"
        )
    return template


def _with_parsed_calls(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """OpenAI's form has an earlier call's arguments as text, and templates take an object."""
    if "tool_calls" not in message:
        return message
    calls = copy.deepcopy(message["tool_calls"])
    for call in calls:
        with contextlib.suppress(KeyError, TypeError, ValueError):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return {**message, "tool_calls": calls}


def holds_words(text: str, part: str) -> bool:
    """Templates may change the spacing of a message."""
    return part in text or "".join(part.split()) in "".join(text.split())


def _parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def is_conversation(prompt: Any) -> bool:
    return (
        isinstance(prompt, Sequence)
        and len(prompt) > 0
        and all(
            isinstance(message, Mapping)
            and all(isinstance(message.get(key), str) for key in ("role", "content"))
            for message in prompt
        )
    )


def _is_token_list(prompt: Any) -> bool:
    if hasattr(prompt, "__array__"):
        array = np.asarray(prompt)
        return array.ndim == 1 and array.dtype.kind in "iu"
    return isinstance(prompt, Sequence) and all(isinstance(token, Integral) for token in prompt)
