"""Puts embeddings inside a model's chat template."""

from __future__ import annotations

import re
import uuid
from collections.abc import Iterable, Mapping
from typing import Any

from .forms import MixedPrompt


def chat_prompt(
    tokenizer: Any, messages: Iterable[Mapping[str, object]], **template_options: object
) -> MixedPrompt:
    """A prompt for `LLM.generate`: the messages in the chat template of `tokenizer`, such as `llm.tokenizer`.

    A message's `content` is text, or a list of the parts that `mixed_prompt` takes. `template_options` go to
    `apply_chat_template`; `add_generation_prompt` is on unless `continue_final_message` is.
    Only the template makes special tokens: in a message, their spelling is plain text.
    """
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # TensorRT-LLM wraps the one of Hugging Face
    if tokenizer is None:
        raise ValueError("chat_prompt needs a tokenizer with a chat template, and got None")
    marks = _Marks(tokenizer)
    options = {
        "add_generation_prompt": not template_options.get("continue_final_message"),
        **template_options,
    }
    options |= {name: marks.escaped(options[name]) for name in ("tools", "documents") if name in options}
    rendered = tokenizer.apply_chat_template(list(map(marks.message, messages)), tokenize=False, **options)

    opening, *rest = marks.pattern.split(rendered)
    if lost := len(marks.parts) - len(set(filter(None, rest[::2]))):
        raise ValueError(f"The chat template leaves out {lost} of the messages' parts that are not text")
    parts = [tokenizer.encode(opening, add_special_tokens=False)]
    for index, text in zip(rest[::2], rest[1::2], strict=True):
        if index:
            parts.append(marks.parts[int(index)])
        parts.append(_continuation(tokenizer, text))
    return MixedPrompt(tuple(parts))


def as_plain_texts(tokenizer: Any, texts: Iterable[str]) -> list[str | list[int]]:
    """Each as it is, or if it spells a special token, as the ids of ordinary tokens."""
    marks = _Marks(tokenizer)

    def plain(text: str) -> str | list[int]:
        opening, *rest = marks.pattern.split(str(marks.escaped(text)))[::2]
        ids = [token for piece in rest for token in _continuation(tokenizer, piece)]
        return tokenizer.encode(opening, add_special_tokens=False) + ids if rest else text

    return list(map(plain, texts))


class _Marks:
    """Marks the places where the rendered text is cut: at each part that is not text, with its index, and
    after the first character of what would be read as a special token. No client can guess a mark.
    """

    def __init__(self, tokenizer: Any) -> None:
        special_tokens = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
        self._secret = uuid.uuid4().hex
        self._special = re.compile(f"(?={'|'.join(map(re.escape, special_tokens)) or '(?!)'}).", re.DOTALL)
        self.pattern = re.compile(f"x{self._secret}([0-9]*)x")
        self.parts: list[object] = []

    def message(self, message: object) -> dict[str, object]:
        if not isinstance(message, Mapping):
            raise TypeError(f"A message must be a dict with role and content, not {type(message).__name__}")
        fields = dict(message)
        if (content := fields.get("content")) is not None:
            parts = map(_unwrapped, content if isinstance(content, (list, tuple)) else [content])
            fields["content"] = "".join(map(self._text_of, parts))
        return {name: self.escaped(value) for name, value in fields.items()}

    def _text_of(self, part: object) -> str:
        if isinstance(part, str):
            return part
        self.parts.append(part)
        return f"x{self._secret}{len(self.parts) - 1}x"

    def escaped(self, value: object) -> object:
        if isinstance(value, str):
            return self._special.sub(rf"\g<0>x{self._secret}x", value)
        if isinstance(value, Mapping):
            return {self.escaped(key): self.escaped(entry) for key, entry in value.items()}
        return list(map(self.escaped, value)) if isinstance(value, (list, tuple)) else value


def _unwrapped(part: object) -> object:
    if not isinstance(part, Mapping):
        return part
    if part.get("type") != "text" or not isinstance(part.get("text"), str):
        raise ValueError(
            f'A dict in a message\'s content must be {{"type": "text", "text": ...}}, got the type '
            f"{part.get('type')!r}; give embeddings as a tensor or a NumPy array"
        )
    return part["text"]


def _continuation(tokenizer: Any, text: str) -> list[int]:
    """Some tokenizers put a space before a text, so this one is tokenized behind another."""
    for lead in ("\n", "0"):  # one of them may merge with the text's start
        known, joined = (tokenizer.encode(each, add_special_tokens=False) for each in (lead, lead + text))
        if joined[: len(known)] == known:
            return joined[len(known) :]
    return tokenizer.encode(text, add_special_tokens=False)
