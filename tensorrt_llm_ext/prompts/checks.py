"""Checks of the pieces of an embedding prompt. `name` is what the caller knows the piece by."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch


def as_rows(value: Any, name: str, hidden_size: int) -> torch.Tensor:
    """`value` as a `[rows, hidden]` float tensor. It may share the caller's memory."""
    if not isinstance(value, (torch.Tensor, np.ndarray)):
        raise TypeError(f"{name} must be a tensor or a NumPy array, not {type(value).__name__}")
    if not _is_float(value):
        raise ValueError(
            f"{name} has dtype {value.dtype}, but embeddings need a floating-point dtype "
            "(integer token ids go in a flat list)"
        )
    if value.ndim != 2:
        raise ValueError(
            f"{name} has rank {value.ndim} (shape {list(value.shape)}), "
            f"but embeddings have rank 2: [rows, {hidden_size}]"
        )
    if value.shape[1] != hidden_size:
        raise ValueError(
            f"{name} has hidden size {value.shape[1]}, but the model's hidden size is {hidden_size}"
        )
    if isinstance(value, np.ndarray):
        # Torch takes no foreign byte order, dtype of an extension, negative stride or read-only array.
        if value.dtype not in (np.float16, np.float32, np.float64):
            value = value.astype(np.float64)
        if min(value.strides) < 0 or not value.flags.behaved:
            value = value.copy()
        return torch.from_numpy(value)
    if value.layout != torch.strided or value.is_meta:
        raise ValueError(f"{name} must be a dense tensor that holds data, not a sparse or meta tensor")
    return value.detach()


def check_finite(copy: torch.Tensor, given: torch.Tensor, name: str) -> None:
    """`copy` is `given` in the model's dtype, where a finite value may have overflowed."""
    # A sum carries any NaN or infinity, and is several times quicker to get. It may also overflow.
    if copy.sum().isfinite() or copy.isfinite().all():
        return
    row, column = (~copy.isfinite()).nonzero()[0].tolist()
    value = given[row, column].double()
    if value.isfinite():
        raise ValueError(
            f"{name} holds {value.item():g} in row {row}, which is infinity in the model's dtype "
            f"{copy.dtype} (at most {torch.finfo(copy.dtype).max:g})"
        )
    raise ValueError(f"{name} holds {'NaN' if value.isnan() else 'infinity'} in row {row}")


def as_list(value: Any, name: str) -> list[Any]:
    if isinstance(value, (torch.Tensor, np.ndarray)):
        if value.ndim != 1:
            raise ValueError(f"{name} must be flat, but has shape {list(value.shape)}")
        return value.tolist()
    if not isinstance(value, (list, tuple, range)):
        raise TypeError(f"{name} must be a list, a tensor or a NumPy array, not {type(value).__name__}")
    return list(value)


def as_token_ids(values: Iterable[Any], name: str, vocab_size: int) -> list[int]:
    try:
        token_ids = list(map(operator.index, values))
    except TypeError as error:
        raise TypeError(
            f"{name} must hold integer token ids ({error}); embeddings go in a tensor or a NumPy array"
        ) from None
    if token_ids and not 0 <= min(token_ids) <= max(token_ids) < vocab_size:
        stray = next(token_id for token_id in token_ids if not 0 <= token_id < vocab_size)
        raise ValueError(f"{name} holds token id {stray}, out of range for a vocabulary of {vocab_size}")
    return token_ids


def as_mask(value: Any, name: str) -> np.ndarray:
    flags = as_list(value, name)
    # A list of positions is the likely mistake; 0 and 1 can only mean False and True.
    if not all(isinstance(flag, (int, np.integer, np.bool_)) and flag in (0, 1) for flag in flags):
        raise ValueError(f"{name} must hold one boolean for each position of the prompt")
    return np.array(flags, dtype=bool)


def holds_token_ids(part: Any) -> bool:
    """Whether a part that is not text is meant as token ids."""
    if isinstance(part, (torch.Tensor, np.ndarray)):
        return part.ndim == 1 and not _is_float(part)
    return isinstance(part, (list, tuple, range))


def _is_float(value: torch.Tensor | np.ndarray) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_floating_point()
    return "float" in value.dtype.name  # also the bfloat16 and float8 of ml_dtypes
