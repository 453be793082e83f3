"""Messages to tokens and tokens to text, as the checkpoint's tokenizer and template say."""

import datetime
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from numbers import Integral
from typing import Any

import jinja2
import numpy as np

from permsnr_jax.errors import ModelError, UsageError, one_line
from permsnr_jax.io import files
from permsnr_jax.models.checkpoint import Checkpoint, has_tokenizer
from permsnr_jax.models.config_keys import parsed

Messages = Sequence[Mapping[str, str]]
Prompt = Messages | str | Sequence[int] | np.ndarray

# Templates that print today's date get this one, which Llama 3.1 has built in.
TEMPLATE_DATE = "26 Jul 2024"

_CLOCK_CALL = re.compile(r"""strftime_now\(\s*(["'])([^"']*)\1\s*\)""")
_PROBE = "Zq7Probe"
_TEXTS_AT_ONCE = 256  # the tokenizer keeps over 100 bytes a token until a call returns


class TooLongError(ModelError):
    """A prompt is past the model's context length."""


class Chat:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._arch = checkpoint.outline
        self._tokenizer = _load_tokenizer(checkpoint)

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
        return "template" if keeps_system else "template, system folded"

    def render(self, messages: Messages) -> str:
        if self.style == "no template":  # paper B.3
            return "\n".join(message["content"] for message in messages)
        if self.style != "template" and len(messages) > 1 and messages[0]["role"] == "system":
            system, first, *rest = messages
            messages = [{**first, "content": f"{system['content']}\n{first['content']}"}, *rest]
        return self._apply_template(messages)

    def encode(self, prompts: Sequence[Prompt], called: str = "") -> list[np.ndarray]:
        """Token ids for each prompt. Nothing is truncated: a prompt that is too long is refused."""
        if isinstance(prompts, str | Mapping):
            raise UsageError("prompts must be a list of prompts; wrap a single one in a list")
        encoded: dict[int, Any] = {}
        texts: dict[bool, dict[int, str]] = {True: {}, False: {}}  # by "add special tokens"
        for index, prompt in enumerate(prompts):
            if isinstance(prompt, str):
                texts[not self._starts_with_bos(prompt)][index] = prompt
            elif _is_conversation(prompt):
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
            for start in range(0, len(indices), _TEXTS_AT_ONCE):
                some = indices[start : start + _TEXTS_AT_ONCE]
                batch = self._tokenizer(
                    [group[i] for i in some], add_special_tokens=special, verbose=False
                )
                encoded.update(zip(some, map(np.array, batch["input_ids"]), strict=True))
        return [self._checked(called or f"prompt {i}", encoded[i]) for i in range(len(encoded))]

    def token_spans(
        self, conversations: Sequence[Messages], parts: Sequence[Sequence[str]]
    ) -> list[list[tuple[int, int]]]:
        """For each conversation, the tokens that overlap each given part of its last message."""
        spans = []
        for messages, own_parts in zip(conversations, parts, strict=True):
            text = self.render(messages)
            special = self.style == "no template" and not self._starts_with_bos(text)
            encoded = self._tokenizer(
                text, add_special_tokens=special, return_offsets_mapping=True, verbose=False
            )
            starts, stops = np.array(encoded["offset_mapping"]).T
            message = messages[-1]["content"].strip()  # templates often trim it
            found = []
            for part in map(str.strip, own_parts):
                start = text.rfind(message) + message.rfind(part)
                inside = np.flatnonzero((stops > start) & (starts < start + len(part)))
                if message not in text or not len(inside):
                    raise ModelError(
                        "the chat template rewrites the user's text, so parts of it cannot be "
                        "pooled; drop rules and question from controls.poolings"
                    )
                found.append((int(inside[0]), int(inside[-1]) + 1))
            spans.append(found)
        return spans

    def reply_tokens(self, text: str) -> np.ndarray:
        """What the model would sample to say `text` and end its turn."""
        tokens = self._tokenizer(text, add_special_tokens=False)["input_ids"]
        endings = (self.end_of_turn, self._tokenizer.eos_token_id, *self.stop_tokens)
        return np.array([*tokens, *[t for t in endings if t is not None][:1]], np.int32)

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
        exchange = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _PROBE}]
        try:
            ending = self._apply_template(exchange, reply=False).partition(_PROBE)[2].strip()
        except ModelError:
            return None
        tokens = self._tokenizer(ending, add_special_tokens=False)["input_ids"]
        tokens = [token for token in tokens if self.decode([token]).strip()]
        return tokens[0] if tokens and tokens[0] in self._tokenizer.added_tokens_decoder else None

    @cached_property
    def _template(self) -> str:
        """The shipped template, with each look at the clock replaced by the pinned date."""
        day = datetime.datetime.strptime(TEMPLATE_DATE, "%d %b %Y")
        shipped = self._tokenizer.get_chat_template()
        template = _CLOCK_CALL.sub(lambda call: repr(day.strftime(call[2])), shipped)
        if "strftime_now(" in template:
            raise ModelError(
                "the chat template reads the clock in a way that cannot be pinned; "
                "give strftime_now a literal format"
            )
        return template

    def _apply_template(self, messages: Messages, reply: bool = True) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                list(messages),
                tokenize=False,
                add_generation_prompt=reply,
                chat_template=self._template,
                date_string=TEMPLATE_DATE,
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise ModelError(
                f"the chat template fails ({one_line(error)}); correct the template or the messages"
            ) from error

    def _starts_with_bos(self, text: str) -> bool:
        return bool(self._tokenizer.bos_token) and text.startswith(self._tokenizer.bos_token)

    def _checked(self, called: str, prompt: Any) -> np.ndarray:
        tokens = np.asarray(prompt, np.int64)
        if not len(tokens):
            raise UsageError(f"{called} is empty; give it at least one token")
        if len(tokens) > self._arch.context:
            raise TooLongError(
                f"{called} has {len(tokens)} tokens, past the context length of "
                f"{self._arch.context}; use shorter prompts or a model with a longer context"
            )
        if len(outside := tokens[(tokens < 0) | (tokens >= self._arch.vocabulary)]):
            raise ModelError(
                f"{called} has token id {outside[0]}, outside the vocabulary of "
                f"{self._arch.vocabulary}; use the tokenizer that belongs to these weights"
            )
        return tokens.astype(np.int32)


def _is_conversation(prompt: Any) -> bool:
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


def _load_tokenizer(checkpoint: Checkpoint) -> Any:
    from transformers import AutoTokenizer

    folder, options = checkpoint.tokenizer.folder, {}
    # Without these, transformers builds an empty tokenizer instead of failing.
    if not has_tokenizer(folder):
        raise ModelError("it has no tokenizer.json; set tokenizer to a hub id or a folder")
    if not (folder / "config.json").exists():  # the model's type can decide the tokenizer's class
        options["config"] = parsed(checkpoint.config)
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False, local_files_only=True, **options
        )
        # Multimodal checkpoints may keep the template with their processor alone.
        if not tokenizer.chat_template and (folder / "chat_template.json").exists():
            tokenizer.chat_template = files.read_json(folder / "chat_template.json")[
                "chat_template"
            ]
    except Exception as error:  # the tokenizers library raises plain Exception
        raise ModelError(
            f"the tokenizer cannot be loaded ({one_line(error)}); download its files again"
        ) from error
    return tokenizer
