"""What tells two spans apart in a prefix cache, where their placeholder ids are the same."""

from __future__ import annotations

import struct

import torch
from blake3 import blake3

from .rows import Span

# Below this size, starting threads costs more than they save.
_THREADED_FROM_BYTES = 1 << 22


def span_hash(span: Span) -> list[int]:
    """256 bits of the span's place, dtype, shape and bytes, as eight signed 32-bit words."""
    values = span.values
    hasher = blake3(
        f"prompt_embeds {span.start} {values.dtype} {tuple(values.shape)}".encode(),
        max_threads=blake3.AUTO if values.nbytes >= _THREADED_FROM_BYTES else 1,
    )
    hasher.update(values.contiguous().view(torch.uint8).flatten().numpy().data)
    return list(struct.unpack(">8i", hasher.digest()))
