"""The two forms in which a caller gives embeddings: `mixed_prompt(...)`, and a dict with `prompt_embeds`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeGuard


@dataclass(frozen=True, eq=False)
class MixedPrompt:
    """What `mixed_prompt` returns. It holds the parts as given: they are checked and copied at submit."""

    parts: tuple[Any, ...]


def mixed_prompt(*parts: Any) -> MixedPrompt:
    """A prompt for `LLM.generate`, made of any number of parts in any order.

    A part is text, token ids, or embeddings: a `[rows, hidden]` tensor or NumPy array, on any device and
    in any float dtype. A row stands where the output of the model's input embedding module would.
    Each text part is tokenised on its own. A prompt that starts with text gets the tokenizer's BOS,
    unless `add_special_tokens` is off.
    """
    return MixedPrompt(parts)


def is_embedding_prompt(prompt: object) -> TypeGuard[MixedPrompt | dict[str, Any]]:
    """Whether `prompt` is in one of the two forms, and so is for `resolve_prompt`."""
    if isinstance(prompt, dict):
        return prompt.get("prompt_embeds") is not None or prompt.get("prompt_embeds_mask") is not None
    return isinstance(prompt, MixedPrompt)
