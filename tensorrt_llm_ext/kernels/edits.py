# mypy: allow-untyped-defs, allow-incomplete-defs
"""Edits of logits in one launch each. Torch takes several, which cost the host more than the device."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from .launch import Kernel

_BLOCK = 1024


@triton.jit
def _scaled(scores, penalty, inverse):
    return tl.where(scores < 0, scores * penalty, scores * inverse)


@triton.jit
def penalize_rows(
    logits, first_row, vocab, shared, shared_count, own, own_count, penalty, inverse, BLOCK: tl.constexpr
):
    row = logits + (first_row + tl.program_id(0)).to(tl.int64) * vocab
    columns = tl.arange(0, BLOCK)
    # A beam's own tokens may repeat, or be shared ones too. So they are read first and written last.
    is_own = columns < own_count
    places = row + tl.load(own + tl.program_id(0) * own_count + columns, is_own, 0)
    scores = tl.load(places, is_own)
    tl.debug_barrier()
    for start in range(0, shared_count, BLOCK):
        is_shared = start + columns < shared_count
        common = row + tl.load(shared + start + columns, is_shared, 0)
        tl.store(common, _scaled(tl.load(common, is_shared), penalty, inverse), is_shared)
    tl.debug_barrier()
    tl.store(places, _scaled(scores, penalty, inverse), is_own)


@triton.jit
def mask_rows(logits, vocab, sent, rows, mask_bits, BLOCK: tl.constexpr):
    row, mask = tl.load(sent + tl.program_id(0)), tl.load(sent + rows + tl.program_id(0))
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    bits = mask.to(tl.int64) * mask_bits + tokens
    words = tl.load(sent + 2 * rows + (bits >> 5), tokens < vocab, -1)
    tl.store(logits + row.to(tl.int64) * vocab + tokens, -float("inf"), (words >> (bits & 31)) & 1 == 0)


class EditKernels:
    """One device's, for contiguous float32 logits [rows, vocab]. They compile when it is made."""

    MOST_OWN = _BLOCK

    def __init__(self, device: torch.device) -> None:
        self._penalize, self._mask = (
            Kernel(f, num_warps=8, BLOCK=_BLOCK) for f in (penalize_rows, mask_rows)
        )
        self._index = device.index
        zeros = torch.zeros((3, 1), dtype=torch.int64, device=device)
        self.penalize(zeros.float(), 0, zeros[0], zeros, 1.0)
        self.mask(zeros.float(), zeros.int(), 1)

    def penalize(
        self, logits: torch.Tensor, first_row: int, shared: torch.Tensor, own: torch.Tensor, penalty: float
    ) -> None:
        """shared: int64 [count], all distinct. own: int64 [beams, count]."""
        beams, own_count = own.shape
        # To multiply by the inverse is how torch divides by a number on a GPU.
        self._penalize.launch(
            (beams, 1, 1), self._stream(),
            logits, first_row, logits.shape[1], shared, shared.shape[0], own, own_count, penalty, 1 / penalty,
        )  # fmt: skip

    def mask(self, logits: torch.Tensor, sent: torch.Tensor, rows: int) -> None:
        """sent: int32, the rows' numbers, then their masks' numbers, then masks of ceil(vocab / 8) bytes."""
        vocab = logits.shape[1]
        self._mask.launch(
            (rows, -(-vocab // _BLOCK), 1), self._stream(), logits, vocab, sent, rows, vocab + -vocab % 8
        )

    def _stream(self) -> int | None:
        return None if self._index is None else triton.runtime.driver.active.get_current_stream(self._index)
