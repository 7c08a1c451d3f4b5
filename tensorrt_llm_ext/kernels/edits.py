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


@triton.jit
def merge_pools(logits, first_row, vocab, sent, BLOCK: tl.constexpr):
    row = logits + (first_row + tl.program_id(0)).to(tl.int64) * vocab
    pools, pool = sent + tl.load(sent + tl.program_id(0)), tl.program_id(1)
    if pool + 1 < tl.load(pools):
        first, stop, columns = tl.load(pools + pool), tl.load(pools + pool + 1), tl.arange(0, BLOCK)
        maxima = tl.full((BLOCK,), -float("inf"), tl.float32)
        for start in range(first, stop, BLOCK):
            is_in = start + columns < stop
            scores = tl.load(row + tl.load(pools + start + columns, is_in, 0), is_in, -float("inf"))
            maxima = tl.where(scores > maxima, scores, maxima)
        best = tl.max(maxima)
        sums, winners = tl.zeros((BLOCK,), tl.float32), tl.full((BLOCK,), vocab, tl.int32)
        for start in range(first, stop, BLOCK):
            is_in = start + columns < stop
            tokens = tl.load(pools + start + columns, is_in, 0)
            scores = tl.load(row + tokens, is_in, 0)
            # The best may be infinite. A NaN ties with it, and makes the sum NaN.
            sums += tl.where(is_in, tl.where(scores == best, 1.0, tl.exp(scores - best)), 0.0)
            winners = tl.where(is_in & ~(scores < best), tl.minimum(winners, tokens), winners)
            tl.store(row + tokens, -float("inf"), is_in)
        tl.debug_barrier()
        tl.store(row + tl.min(winners), best + tl.log(tl.sum(sums)))


class EditKernels:
    """One device's, for contiguous float32 logits [rows, vocab]. They compile when it is made."""

    MOST_OWN = _BLOCK

    def __init__(self, device: torch.device) -> None:
        self._penalize, self._mask, self._merge = (
            Kernel(f, num_warps=8, BLOCK=_BLOCK) for f in (penalize_rows, mask_rows, merge_pools)
        )
        self._index = device.index
        zeros = torch.zeros((3, 1), dtype=torch.int64, device=device)
        self.penalize(zeros.float(), 0, zeros[0], zeros, 1.0)
        self.mask(zeros.float(), zeros.int(), 1)
        self.merge(zeros.float(), range(1), zeros.int(), 1)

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

    def merge(self, logits: torch.Tensor, rows: range, sent: torch.Tensor, most_pools: int) -> None:
        """sent: int32, where in it each row's pools start, then pools from `packed_pools`."""
        self._merge.launch(
            (len(rows), most_pools, 1), self._stream(), logits, rows.start, logits.shape[1], sent
        )

    def _stream(self) -> int | None:
        return None if self._index is None else triton.runtime.driver.active.get_current_stream(self._index)
