"""Turns an embedding prompt into token ids and rows, or refuses it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from . import checks
from .forms import MixedPrompt
from .rows import Rows

_DICT_KEYS = ("prompt_embeds", "prompt_embeds_mask", "prompt_token_ids")


@dataclass(frozen=True)
class ModelInput:
    """What a model takes."""

    #: Also the placeholder: the id at every embedded position.
    vocab_size: int
    hidden_size: int
    dtype: torch.dtype
    #: The most positions that a prompt may have. None leaves that check to the host.
    max_length: int | None = None


class ResolvedPrompt(NamedTuple):
    token_ids: list[int]
    #: A copy, in the model's dtype. None if the prompt turns out to be all tokens.
    rows: Rows | None


class _Layout(NamedTuple):
    token_ids: list[int]
    #: The caller's tensors in order, by the name that an error gives them.
    tensors: dict[str, torch.Tensor]


def resolve_prompt(
    prompt: MixedPrompt | dict[str, Any],
    model: ModelInput,
    tokenizer: Any = None,
    add_special_tokens: bool = True,
    device: torch.device | str = "cpu",
) -> ResolvedPrompt:
    """Raises ValueError or TypeError for a bad prompt. The result shares no memory with the caller.

    Rows that are all on `device` already stay there; any others go to the host.
    """
    if isinstance(prompt, MixedPrompt):
        token_ids, tensors = _lay_out_parts(prompt.parts, model, tokenizer, add_special_tokens)
    else:
        token_ids, tensors = _lay_out_dict(prompt, model)
    if not token_ids:
        raise ValueError("The prompt is empty: it needs at least one token or embedding row")
    if model.max_length is not None and len(token_ids) > model.max_length:
        raise ValueError(
            f"The prompt has {len(token_ids)} positions (tokens and embedding rows), "
            f"over the limit of {model.max_length}"
        )
    positions = np.flatnonzero(np.array(token_ids) == model.vocab_size)
    if not len(positions):
        return ResolvedPrompt(token_ids, None)
    return ResolvedPrompt(token_ids, Rows(positions, _snapshot(tensors, model, torch.device(device))))


def _lay_out_parts(parts: tuple[Any, ...], model: ModelInput, tokenizer: Any, add_special: bool) -> _Layout:
    token_ids: list[int] = []
    tensors = {}
    for index, part in enumerate(parts):
        name = f"Part {index} of the prompt"
        if isinstance(part, str):
            if tokenizer is None:
                raise ValueError(f"{name} is text, but this LLM has no tokenizer: give token ids")
            encoded = tokenizer.encode(part, add_special_tokens=False)
            token_ids += checks.as_token_ids(encoded, name, model.vocab_size)
        elif checks.holds_token_ids(part):
            token_ids += checks.as_token_ids(checks.as_list(part, name), name, model.vocab_size)
        elif isinstance(part, (torch.Tensor, np.ndarray)):
            tensors[name] = checks.as_rows(part, name, model.hidden_size)
            token_ids += [model.vocab_size] * len(part)
        else:
            raise TypeError(
                f"{name} must be text, a list of token ids, a tensor or a NumPy array, "
                f"not {type(part).__name__}"
            )
    if add_special and parts:
        starts_with_text, ends_with_text = isinstance(parts[0], str), isinstance(parts[-1], str)
        if starts_with_text or ends_with_text:
            opening, closing = _special_tokens(tokenizer)
            token_ids = opening * starts_with_text + token_ids + closing * ends_with_text
    return _Layout(token_ids, tensors)


def _special_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    """What the tokenizer puts before and after a text."""
    plain, framed = (list(tokenizer.encode("a", add_special_tokens=add)) for add in (False, True))
    for start in range(len(framed)):
        if framed[start : start + len(plain)] == plain:
            return framed[:start], framed[start + len(plain) :]
    raise ValueError("Cannot tell which special tokens this tokenizer adds: set add_special_tokens=False")


def _lay_out_dict(prompt: dict[str, Any], model: ModelInput) -> _Layout:
    given = {key: value for key, value in prompt.items() if value is not None}
    if "prompt_embeds" not in given:
        raise ValueError("prompt_embeds_mask needs prompt_embeds")
    if others := [key for key in given if key not in _DICT_KEYS]:
        raise ValueError(
            f"prompt_embeds cannot be combined with {', '.join(others)}: "
            "it goes with prompt_token_ids and prompt_embeds_mask, and mixed_prompt() takes text"
        )
    rows = checks.as_rows(given["prompt_embeds"], "prompt_embeds", model.hidden_size)
    token_ids = [model.vocab_size] * len(rows)
    if "prompt_token_ids" in given:
        token_ids = checks.as_list(given["prompt_token_ids"], "prompt_token_ids")
    mask = _mask_of(given, len(token_ids), len(rows))
    text_positions = np.flatnonzero(~mask).tolist()
    laid_out = np.full(len(token_ids), model.vocab_size)
    laid_out[text_positions] = checks.as_token_ids(
        (token_ids[position] for position in text_positions), "prompt_token_ids", model.vocab_size
    )
    return _Layout(laid_out.tolist(), {"prompt_embeds": rows})


def _mask_of(given: dict[str, Any], length: int, row_count: int) -> np.ndarray:
    if "prompt_embeds_mask" not in given:
        if length != row_count:
            raise ValueError(
                f"prompt_embeds has {row_count} rows for {length} prompt_token_ids: "
                "prompt_embeds_mask must say where they go"
            )
        return np.ones(length, dtype=bool)
    mask = checks.as_mask(given["prompt_embeds_mask"], "prompt_embeds_mask")
    if "prompt_token_ids" not in given and not mask.all():
        raise ValueError("prompt_embeds_mask leaves positions to tokens, but there are no prompt_token_ids")
    if mask.sum() != row_count:
        raise ValueError(
            f"prompt_embeds_mask is True at {mask.sum()} positions, but prompt_embeds has {row_count} rows"
        )
    if len(mask) != length:
        raise ValueError(f"prompt_embeds_mask has length {len(mask)}, but prompt_token_ids has {length}")
    return mask


def _snapshot(tensors: dict[str, torch.Tensor], model: ModelInput, device: torch.device) -> torch.Tensor:
    """[rows, hidden]. The copy is what gets checked, so that a later write by the caller changes nothing."""
    lengths = [len(tensor) for tensor in tensors.values()]
    stays = all(tensor.device == device for tensor in tensors.values())
    values = torch.empty(
        sum(lengths), model.hidden_size, dtype=model.dtype, device=device if stays else "cpu"
    )
    for (name, tensor), copy in zip(tensors.items(), values.split(lengths), strict=True):
        checks.check_finite(copy.copy_(tensor), tensor, name)
    return values
