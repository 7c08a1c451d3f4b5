"""Reads and checks the token ids and texts that users hand to the built-in processors."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from .rule import Context, RuleError

_ID_LIMIT = 2**31


def as_list(values: Any, what: str) -> list[Any]:
    if isinstance(values, (str, bytes)) or not isinstance(values, Iterable):
        raise TypeError(f"{what} must be a list, got {type(values).__name__}")
    return values.tolist() if hasattr(values, "tolist") else list(values)


def as_ids(values: Any, what: str) -> np.ndarray:
    """int64 [count]."""
    return np.array(as_id_list(values, what), dtype=np.int64)


def as_id_list(values: Any, what: str) -> list[int]:
    try:
        ids = list(map(operator.index, as_list(values, what)))
    except TypeError as error:
        raise TypeError(f"{what} must be a list of token ids: {error}") from None
    if ids and not 0 <= min(ids) <= max(ids) < _ID_LIMIT:
        wrong = min(ids) if min(ids) < 0 else max(ids)
        raise ValueError(f"{what} must be token ids from 0 to 2**31 - 1, got {wrong}")
    return ids


def texts_and_sequences(values: Iterable[object], what: str) -> tuple[list[str], list[list[int]]]:
    entries = as_list(values, what)
    sequences = [as_list(entry, f"each of {what}") for entry in entries if not isinstance(entry, str)]
    as_ids(itertools.chain.from_iterable(sequences), what)
    return [entry for entry in entries if isinstance(entry, str)], sequences


def in_vocabulary(token_ids: tuple[int, ...], context: Context) -> np.ndarray:
    """int64 [count]. Without the placeholders of embedded positions, and any other id that has no logit."""
    ids = np.array(token_ids, dtype=np.int64)
    return ids[ids < context.vocab_size]


def check_in_vocabulary(highest_id: int, context: Context) -> None:
    if highest_id >= context.vocab_size:
        raise RuleError(f"token id {highest_id} is outside the vocabulary of {context.vocab_size}")


def end_id(context: Context) -> int:
    if context.end_id is None:
        raise RuleError("a constraint needs an end token to finish with; set end_id")
    check_in_vocabulary(context.end_id, context)
    return context.end_id


def encode(tokenizer: Any, texts: list[str], what: str) -> list[list[int]]:
    if tokenizer is None:
        raise ValueError(f"{what} holds text, and the engine has no tokenizer; give token ids")
    if callable(tokenizer):
        return tokenizer(texts, add_special_tokens=False)["input_ids"]
    return [tokenizer.encode(text, add_special_tokens=False) for text in texts]
