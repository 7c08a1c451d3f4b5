"""A prompt's embedding rows, and how they enter a forward pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from ..transfer import upload


class Span(NamedTuple):
    """A run of embedded positions, with a token or an end of the prompt on either side."""

    start: int
    values: torch.Tensor  # [length, hidden]


@dataclass(frozen=True, eq=False)
class Rows:
    """Embedding rows, and the place of each in a prompt or in a batch."""

    positions: np.ndarray  # [rows] int64, ascending
    values: torch.Tensor  # [rows, hidden]

    def __len__(self) -> int:
        return len(self.positions)

    def __deepcopy__(self, memo: dict[int, object]) -> Rows:
        """Nothing writes to rows, so the samples of one request (`n` above 1) share them."""
        return self

    def chunk(self, begin: int, end: int, offset: int = 0) -> Rows:
        """The rows of prompt positions [begin, end), placed as if `begin` were at `offset`. A view."""
        first, last = np.searchsorted(self.positions, (begin, end))
        return Rows(self.positions[first:last] + (offset - begin), self.values[first:last])

    def spans(self) -> list[Span]:
        firsts = [0, *(np.flatnonzero(np.diff(self.positions) > 1) + 1).tolist()]
        return [
            Span(int(self.positions[first]), self.values[first:last])
            for first, last in zip(firsts, [*firsts[1:], len(self)], strict=True)
        ]


def embed_with_rows(
    embed: Callable[[torch.Tensor], torch.Tensor], token_ids: torch.Tensor, chunks: Sequence[Rows]
) -> torch.Tensor:
    """`embed(token_ids)`, with the chunks' rows in their places. Never waits for the device.

    `token_ids` has any shape, and the chunks' positions index it flattened. The ids at those positions are
    not looked up. Rows on the host are copied for this pass alone, so the device holds none afterwards.
    """
    device = token_ids.device
    places = upload(np.concatenate([chunk.positions for chunk in chunks]), device)
    safe_ids = token_ids.flatten().index_fill(0, places, 0).view(token_ids.shape)
    embeddings = embed(safe_ids).contiguous()  # [*token_ids.shape, hidden]
    flat = embeddings.view(-1, embeddings.shape[-1])
    for chunk, chunk_places in zip(chunks, places.split([len(chunk) for chunk in chunks]), strict=True):
        flat.index_copy_(0, chunk_places, _on(device, chunk.values).to(flat.dtype))
    return embeddings


def _on(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    if device.type == "cuda" and tensor.is_cpu:
        # A copy of this size from pageable memory could wait for the stream.
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
