"""Embeddings as a server's clients send them: base64 of a .npy or safetensors file."""

from __future__ import annotations

import base64
import io
from collections.abc import Sequence

import numpy as np
import torch

#: Of one request's files together.
MAX_BYTES = 128 * 2**20
_FORMATS = "base64 of a .npy or safetensors file"


def decode_all(values: Sequence[object], name: str) -> list[torch.Tensor | np.ndarray]:
    """Each as [rows, hidden], if it is a batch of one. Raises `ValueError`."""
    texts = [value for value in values if isinstance(value, str)]
    if len(texts) < len(values):
        raise ValueError(f"{name} must be one string: {_FORMATS}")
    if (size := sum(len(text) * 3 // 4 - text[-2:].count("=") for text in texts)) > MAX_BYTES:
        raise ValueError(f"{name} holds {size:,} bytes, and the limit for a request is {MAX_BYTES:,}")
    arrays = (_decode(text, name) for text in texts)
    return [array[0] if array.ndim == 3 and len(array) == 1 else array for array in arrays]


def _decode(text: str, name: str) -> torch.Tensor | np.ndarray:
    import safetensors.torch

    try:
        data = base64.b64decode(text.replace("\r", "").replace("\n", ""), validate=True)
    except ValueError as error:
        raise ValueError(f"{name} must be {_FORMATS}, and is not base64: {error}") from None
    is_npy, is_safetensors = data.startswith(np.lib.format.MAGIC_PREFIX), data[4:9] == b"\0\0\0\0{"
    if not (is_npy or is_safetensors):
        is_pickle = data.startswith((b"\x80", b"PK"))  # torch.save puts its pickle in a zip file
        found = "a pickle or a zip file, as torch.save writes: that can run code, and is never read"
        raise ValueError(f"{name} must be {_FORMATS}, and is {found if is_pickle else 'neither'}")
    try:
        if is_npy:
            return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
        tensors = safetensors.torch.load(data)
    except Exception as error:  # of many kinds, for a damaged header
        raise ValueError(f"{name} is no sound {'.npy' if is_npy else 'safetensors'} file: {error}") from None
    if len(tensors) != 1:
        raise ValueError(f"{name} must hold one tensor, and holds {len(tensors)}")
    return tensors.popitem()[1]
