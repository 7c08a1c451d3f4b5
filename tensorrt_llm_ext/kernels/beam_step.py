"""The beam step as three Triton kernels: scan the logits, select the beams, advance the table.

It gives the torch step's results, up to the rounding of each row's log-sum-exp.
"""

from __future__ import annotations

import functools
import weakref

import numpy as np
import torch
import triton
from torch import Tensor

from ..beams import news
from ..beams.options import SearchOptions
from ..beams.state import BeamState, StepBatch
from ..beams.torch_step import torch_step
from .beam_scan import CHUNK, FAN, TERMS, scan_logits
from .beam_select import advance_table, select_beams
from .launch import Kernel

#: Per request. Ranking them takes quadratic time, so the torch step takes larger searches.
MOST_CANDIDATES = 4096
#: With `MOST_CANDIDATES` this keeps a candidate's id within int32.
MOST_TOKENS = 2**20


@functools.cache
def _kernels(dtype: torch.dtype, device: torch.device, beams: int, positions: int) -> tuple[Kernel, ...]:
    """Compiled for the dtype, and loaded on the device, of their first launch."""
    # Larger blocks take about 20 µs off a step of width 128, and add 7 µs to one of width 8.
    warps, depth = (16, 8) if beams > 32 else (8, 4)
    # Programmatic dependent launch, from Hopper on, closes the gaps between the kernels.
    early = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)
    return (
        Kernel(scan_logits, num_warps=4, EARLY=early),
        Kernel(
            select_beams, num_warps=warps, starts_early=early, THREADS=32 * warps, DEPTH=depth, EARLY=early
        ),
        Kernel(advance_table, num_warps=4, starts_early=early, BEAMS=beams, POSITIONS=positions, EARLY=early),
    )


class TritonStep:
    """For logits of one dtype and states of one `max_width`. Its first call compiles; no later one does."""

    def __init__(self, max_width: int, dtype: torch.dtype, device: torch.device) -> None:
        masks, mask_of_beam = (
            torch.zeros(1, dtype=each, device=device) for each in (torch.bool, torch.int32)
        )
        self._no_masks = (0, masks, mask_of_beam)
        self._max_width, self._dtype, self._device = max_width, dtype, masks.device  # with its index
        beams = triton.next_power_of_2(min(max_width, MOST_CANDIDATES // 2))
        self._positions = max(8, 1024 // beams)
        self._scan, self._select, self._advance = _kernels(dtype, self._device, beams, self._positions)
        self._on_gpu = device.type == "cuda"
        self._current_stream = triton.runtime.driver.active.get_current_stream if self._on_gpu else None
        self._mailboxes = _Mailboxes(pinned=self._on_gpu)
        self._workspace = _Workspace((0, 0, 0, 0), device)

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
        if (shape := (size, width, vocab, batch.most_candidates)) != self._workspace.shape:
            self._workspace = _Workspace(shape, self._device)
        space = self._workspace

        row_stride, column_stride = logits.stride()
        if column_stride != 1 or row_stride >= 2**31:
            logits, row_stride = logits.contiguous(), vocab
        shared: tuple[Tensor | int, ...]
        shared = (logits, row_stride, vocab, layout, state.scores, state.floats, state.max_width)
        shared += (space.records, space.record_size)
        self._scan.launch((space.chunks, width, size), stream, *shared)

        # The device is busy from here on, so the rest of the host's work costs nothing on a large step.
        mailbox, blocks = self._mailboxes.take((size, news.FIELDS, width))
        masks = (1, batch.endings.masks, batch.endings.mask_of_beam) if batch.endings else self._no_masks
        self._select.launch(
            (size, 1, 1), stream, *shared, width, state.integers, state.tokens, state.pool,
            state.ending_ids, state.ending_ids.shape[1], *masks,
            space.keys, space.keys_per_request, space.sources, mailbox,
        )  # fmt: skip
        self._advance.launch(
            (batch.most_steps // self._positions + 1, size, 1), stream,
            layout, state.integers, space.sources, width, state.table, state.max_width, state.max_len,
        )  # fmt: skip
        return blocks

    def check(self) -> None:
        """Compiles the kernels, and raises unless they agree with the torch step on a small search."""
        width, vocab_size = min(self._max_width, 2), CHUNK.value + 100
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
    """What the kernels pass to one another: about 2% of the size of float32 logits."""

    def __init__(self, shape: tuple[int, int, int, int], device: torch.device) -> None:
        self.shape = shape
        size, width, vocab, candidates = shape
        self.chunks = -(-vocab // CHUNK.value)
        # Whole cache lines, so that the scan never writes part of one for a tile.
        self.record_size = -(-(self.chunks * (FAN.value + 2) + TERMS.value) // 32) * 32
        self.keys_per_request = candidates + max(candidates * FAN.value, width * self.chunks)
        self.records = torch.empty(size * width * self.record_size, dtype=torch.float32, device=device)
        self.keys = torch.empty(size * self.keys_per_request, dtype=torch.int64, device=device)
        self.sources = torch.empty(size * width, dtype=torch.int32, device=device)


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
