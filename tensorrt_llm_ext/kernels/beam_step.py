"""The beam step in Triton: scan the logits, select the beams, advance the table.

Those are three launches for narrow requests. Wide ones spread the selection over the GPU, in eight more.
It gives the torch step's results, up to the rounding of each row's log-sum-exp.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from ..beams import news
from ..beams.options import SearchOptions
from ..beams.state import BeamState, StepBatch
from ..beams.torch_step import torch_step
from .beam_candidates import LEVELS, SIZES, list_children, prepare_beams, rank_children
from .beam_scan import CHUNK, FAN, TERMS, scan_logits
from .beam_select import advance_table, rank_pool, select_beams
from .launch import Kernel, can_start_early
from .sort_keys import MOST_SHARES

#: Per request. The torch step takes larger searches.
MOST_CANDIDATES = 4096
#: With `MOST_CANDIDATES` this keeps a candidate's id within int32.
MOST_TOKENS = 2**20
#: Up to this width one program selects a request's beams, which is quicker than more launches.
NARROW = 128
#: For each program of a wide step: the beams that it prepares, the parents that it lists the children of,
#: and the candidates that it ranks.
_BEAMS, _PARENTS, _CANDIDATES = 8, 32, 16


class _Kernels:
    """For steps of up to this width. Each is compiled and loaded at its first launch."""

    def __init__(self, width: int, early: bool) -> None:
        def kernel(function: Any, warps: int, **constants: Any) -> Kernel:
            return Kernel(function, warps, early, **constants, EARLY=early)

        wide, beams = width > NARROW, triton.next_power_of_2(width)
        # Larger blocks pay only beyond width 32, and add 7 µs to a step of width 8.
        warps, depth = (16, 8) if beams > 32 else (8, 4)
        lanes = 1024 if wide else 128
        self.positions = max(8, 1024 // beams)
        self.scan = Kernel(scan_logits, 4, EARLY=early)
        self.select = kernel(select_beams, warps, WIDE=wide, LANES=lanes, THREADS=32 * warps, DEPTH=depth)
        self.advance = kernel(advance_table, 16 if beams > 256 else 4, BEAMS=beams, POSITIONS=self.positions)
        self.prepare = kernel(prepare_beams, 4, ROWS=_BEAMS)
        self.list_children = kernel(list_children, 8, THREADS=256, DEPTH=_PARENTS * FAN.value // 256)
        self.rank_children = kernel(rank_children, 4, THREADS=128, DEPTH=16)
        self.rank_pool = kernel(rank_pool, 4, THREADS=128, DEPTH=8)


@functools.cache
def _kernels(dtype: torch.dtype, device: torch.device, width: int) -> _Kernels:
    """A kernel keeps the dtype and the device of its first launch."""
    return _Kernels(width, can_start_early(device))


class TritonStep:
    """For logits of one dtype and states of one `max_width`. `check` compiles all that it needs."""

    def __init__(self, max_width: int, dtype: torch.dtype, device: torch.device) -> None:
        masks, mask_of_beam = (
            torch.zeros(1, dtype=each, device=device) for each in (torch.bool, torch.int32)
        )
        self._no_masks = (0, masks, mask_of_beam)
        self._max_width, self._dtype, self._device = max_width, dtype, masks.device  # with its index
        self._narrow, self._wide = (
            _kernels(dtype, self._device, min(max_width, limit)) for limit in (NARROW, MOST_CANDIDATES // 2)
        )
        self._on_gpu = device.type == "cuda"
        self._current_stream = triton.runtime.driver.active.get_current_stream if self._on_gpu else None
        self._mailboxes = _Mailboxes(pinned=self._on_gpu)
        self._workspace = _Workspace(device)

    @staticmethod
    def takes(logits: Tensor, batch: StepBatch) -> bool:
        return batch.most_candidates <= MOST_CANDIDATES and logits.shape[1] <= MOST_TOKENS

    def __call__(self, state: BeamState, logits: Tensor, batch: StepBatch) -> np.ndarray:
        """As `torch_step`, but the news is on the host, complete once the current stream has got here."""
        stream = None
        if self._current_stream is not None:
            if torch.cuda.current_device() != self._device.index:
                with torch.cuda.device(self._device):
                    return self(state, logits, batch)
            stream = self._current_stream(self._device.index)
        layout, width, vocab = batch.layout, batch.width, logits.shape[1]
        size = layout.shape[1]
        kernels, space = self._wide if width > NARROW else self._narrow, self._workspace
        if (shape := (size, width, vocab, batch.most_candidates)) != space.shape:
            space.fit(shape)

        row_stride, column_stride = logits.stride()
        if column_stride != 1 or row_stride >= 2**31:
            logits, row_stride = logits.contiguous(), vocab
        shared: tuple[Tensor | int, ...]
        shared = (logits, row_stride, vocab, layout, state.scores, state.floats, state.max_width)
        shared += (space.records, space.record_size)
        kernels.scan.launch((space.chunks, width, size), stream, *shared)

        # The device is busy from here on, so the rest of the host's work costs nothing on a large step.
        if width > NARROW:
            shares = (min(-(-batch.most_candidates // _CANDIDATES), MOST_SHARES.value), size, 1)
            lists = (layout, state.integers, width, *space.lists)
            records = (space.records, space.record_size)
            kernels.prepare.launch(
                (-(-width // _BEAMS), size, 1), stream,
                vocab, layout, state.scores, state.integers, state.max_width,
                *records, width, space.lists[-1],
            )  # fmt: skip
            for level in range(LEVELS.value):
                parents = batch.most_candidates if level else width * space.groups
                kernels.list_children.launch(
                    (-(-parents // _PARENTS), size, 1), stream,
                    level, logits, row_stride, vocab, state.floats, *records, *lists,
                )  # fmt: skip
                kernels.rank_children.launch(shares, stream, level, *lists)
        mailbox, blocks = self._mailboxes.take((size, news.FIELDS, width))
        masks = (1, batch.endings.masks, batch.endings.mask_of_beam) if batch.endings else self._no_masks
        kernels.select.launch(
            (size, 1, 1), stream, *shared, width, state.integers, state.tokens, state.pool,
            state.ending_ids, state.ending_ids.shape[1], *masks, *space.lists, space.sources, mailbox,
        )  # fmt: skip
        if width > NARROW:
            kernels.rank_pool.launch(shares, stream, state.pool, state.max_width, *lists)
        kernels.advance.launch(
            (batch.most_steps // kernels.positions + 1, size, 1), stream,
            layout, state.integers, space.sources, width, state.table, state.max_width, state.max_len,
        )  # fmt: skip
        return blocks

    def check(self) -> None:
        """Compiles the kernels, and raises unless they agree with the torch step on a small search."""
        self._check(min(self._max_width, 2))
        if self._max_width > NARROW:
            self._check(NARROW + 1)

    def _check(self, width: int) -> None:
        vocab_size = CHUNK.value + 100
        ours, reference = (BeamState(1, self._max_width, 3, self._device) for _ in range(2))
        for state in (ours, reference):
            state.reset([(0, SearchOptions(width, width), 1, 2)])
        # Coarse values, so that no two candidates differ only by rounding.
        logits = (torch.arange(width * vocab_size, device=self._device) * 7919 % 101).to(self._dtype) / 4
        logits = logits.view(width, vocab_size)
        layout = torch.tensor([[0], [0], [width]], dtype=torch.int32, device=self._device)
        batch = StepBatch(width, layout, most_steps=0, most_candidates=2 * width)
        found = self(ours, logits, batch)
        expected = torch_step(reference, logits, batch).cpu().numpy()  # waits for both
        if not (
            (found[:, news.TOKEN] == expected[:, news.TOKEN]).all()
            and torch.allclose(ours.scores, reference.scores, atol=1e-4)
            and torch.equal(ours.table, reference.table)
        ):
            raise RuntimeError("its results differ from the torch step's")


class _Workspace:
    """What the kernels pass to one another: 2% of the size of float32 logits, and 1 KB per candidate."""

    def __init__(self, device: torch.device) -> None:
        self.shape = (0, 0, 0, 0)
        self.records = torch.empty(0, dtype=torch.float32, device=device)
        self._keys = torch.empty(0, dtype=torch.int64, device=device)
        self._sizes, self.sources = (torch.empty(0, dtype=torch.int32, device=device) for _ in range(2))

    def fit(self, shape: tuple[int, int, int, int]) -> None:
        self.shape = shape
        size, width, vocab, candidates = shape
        self.chunks = -(-vocab // CHUNK.value)
        self.groups = 1 << ((self.chunks - 1) // FAN.value).bit_length()
        # Whole cache lines, so that the scan never writes part of one for a tile.
        self.record_size = -(-(self.chunks * (FAN.value + 2) + TERMS.value) // 32) * 32
        list_size = max(candidates * FAN.value, width * self.chunks)
        self.records = _at_least(self.records, size * width * self.record_size)
        self.sources = _at_least(self.sources, size * width)
        self._keys = _at_least(self._keys, size * (candidates + 2 * list_size))
        self._sizes = _at_least(self._sizes, size * SIZES.value)
        self.lists = (self._keys, candidates, list_size, self._sizes)


def _at_least(buffer: Tensor, size: int) -> Tensor:
    return buffer if buffer.numel() >= size else buffer.new_empty(size)


class _Mailboxes:
    """Pinned memory that the kernel writes the news into, which saves a copy.

    Several steps' news can be unread at once. A mailbox is used again once its array has been dropped, and
    is never freed: torch doesn't know that a kernel may still be about to write to it.
    """

    def __init__(self, pinned: bool) -> None:
        self._pinned = pinned
        self._boxes: list[tuple[Tensor, np.ndarray]] = []
        self._readers: list[weakref.ref[np.ndarray]] = []

    def take(self, shape: tuple[int, int, int]) -> tuple[Tensor, np.ndarray]:
        size = shape[0] * shape[1] * shape[2]
        for index, (tensor, memory) in enumerate(self._boxes):
            if memory.size >= size and self._readers[index]() is None:
                blocks = memory[:size].reshape(shape)
                self._readers[index] = weakref.ref(blocks)
                return tensor, blocks
        capacity = max(4096, triton.next_power_of_2(size))
        tensor = torch.empty(capacity, dtype=torch.int32, device="cpu", pin_memory=self._pinned)
        memory = tensor.numpy()
        blocks = memory[:size].reshape(shape)
        self._boxes.append((tensor, memory))
        self._readers.append(weakref.ref(blocks))
        return tensor, blocks
