# mypy: allow-untyped-defs, allow-incomplete-defs
"""`Inheritance.in_torch` as three kernels: deal out the lanes, point the rows at their blocks, and copy."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import numpy as np
import torch
import triton
import triton.language as tl

from ..beams import state as columns
from ..transfer import upload
from .launch import Kernel

if TYPE_CHECKING:
    from ..beams.inheritance import Inheritance, Place

_INTEGERS = tl.constexpr(columns.INTEGERS)
_STEP = tl.constexpr(columns.STEP)
_PROMPT_LEN = tl.constexpr(columns.PROMPT_LEN)
# What the kernels know of each beam. The host gives the first four.
_FIELDS = tl.constexpr(12)
_SLOT, _FIRST_ROW, _WIDTH, _BEAM = (tl.constexpr(field) for field in range(4))
_FIRST_CHILD, _FREED, _SOURCE, _TARGET, _COLUMN, _START, _END = (
    tl.constexpr(field) for field in range(4, 11)
)


@triton.jit
def deal_lanes(
    starts, beams, integers, table, max_width, max_len, lanes, lane_columns,
    BEAMS: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    """Grid: (requests,). `starts` holds the index of each request's first beam in `beams`."""
    beams += tl.load(starts + tl.program_id(0)) * _FIELDS
    slot = tl.load(beams + _SLOT).to(tl.int64)
    step = tl.load(integers + slot * _INTEGERS + _STEP)
    position = tl.load(integers + slot * _INTEGERS + _PROMPT_LEN) + step - 1
    beam = tl.arange(0, BEAMS)
    exists = beam < tl.load(beams + _WIDTH)
    parent = tl.load(table + (slot * max_width + beam) * max_len + position - 1, exists, other=0)

    tl.store(beams + beam * _FIELDS + _FIRST_CHILD, BEAMS, exists)
    tl.debug_barrier()
    tl.atomic_min(beams + parent * _FIELDS + _FIRST_CHILD, beam, exists)
    tl.debug_barrier()
    childless = tl.load(beams + beam * _FIELDS + _FIRST_CHILD, exists, other=0, volatile=True) == BEAMS
    younger = exists & (tl.load(beams + parent * _FIELDS + _FIRST_CHILD, volatile=True) != beam)
    tl.store(beams + (tl.cumsum(childless.to(tl.int32), 0) - 1) * _FIELDS + _FREED, beam, childless)
    tl.debug_barrier()
    turn = tl.cumsum(younger.to(tl.int32), 0) - 1
    freed = tl.load(beams + turn * _FIELDS + _FREED, younger, other=0, volatile=True)

    lanes += (slot * lane_columns + position // TOKENS) * max_width
    dealt = (position % TOKENS > 0) & (step > 1)
    source = tl.where(dealt, tl.load(lanes + parent), parent)
    target = tl.where(dealt, tl.load(lanes + tl.where(younger, freed, parent)), beam)
    tl.debug_barrier()
    tl.store(lanes + beam, target, exists)
    tl.store(beams + beam * _FIELDS + _SOURCE, source, exists)
    tl.store(beams + beam * _FIELDS + _TARGET, target, exists)


@triton.jit
def point_rows(
    beams, integers, table, max_width, max_len, lanes, lane_columns, writers,
    own, own_rows, offsets, rows, offset_columns, pools, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Grid: (beams,). `own` is a copy of the first `own_rows` rows of `offsets`."""
    record = beams + tl.program_id(0) * _FIELDS
    slot, first_row = tl.load(record + _SLOT).to(tl.int64), tl.load(record + _FIRST_ROW).to(tl.int64)
    beam, target = tl.load(record + _BEAM), tl.load(record + _TARGET)
    step = tl.load(integers + slot * _INTEGERS + _STEP)
    prompt_len = tl.load(integers + slot * _INTEGERS + _PROMPT_LEN)
    position = prompt_len + step - 1
    column, filled = position // TOKENS, position % TOKENS
    table += (slot * max_width + beam) * max_len

    # Histories that have parted never meet again, so what differs is one run of positions.
    tokens = tl.arange(0, TOKENS)
    writers += (slot * max_width + target) * TOKENS + tokens
    wanted = tl.load(table + column * TOKENS + tokens, tokens <= filled, other=0)
    stale = (tokens < filled) & ((tl.load(writers) != wanted) | (step == 1))
    start = tl.min(tl.where(stale & (tl.load(record + _SOURCE) != target), tokens, filled), 0)
    tl.debug_barrier()
    tl.store(writers, wanted, tokens <= filled)
    tl.store(record + _COLUMN, column)
    tl.store(record + _START, start)
    tl.store(record + _END, filled)

    first = (prompt_len - 1) // TOKENS  # all lanes share the columns before it
    while first <= column:
        each = first + tl.arange(0, COLUMNS)
        held = each <= column
        end = tl.minimum(each * TOKENS + TOKENS - 1, position)
        generated = held & (end >= prompt_len)
        writer = tl.load(table + end, generated, other=0)
        lane = tl.load(lanes + (slot * lane_columns + each) * max_width + writer, generated, other=0)
        plane = 0
        while plane < 2 * pools:
            pool, half = plane // 2, plane % 2
            source = own + ((pool * own_rows + first_row + lane) * 2 + half) * offset_columns
            row = offsets + ((pool * rows + first_row + beam) * 2 + half) * offset_columns
            tl.store(row + each, tl.load(source + each, held), held)
            plane += 1
        first += COLUMNS


@triton.jit
def copy_open_blocks(
    beams, own, own_start, offset_columns, pool, heads, words, TOKENS: tl.constexpr, WORDS: tl.constexpr
):
    """Grid: (beams, 2 × layers). A block is [heads, TOKENS, words], and a beam copies one run per head."""
    record = beams + tl.program_id(0) * _FIELDS
    start = tl.load(record + _START)
    run = (tl.load(record + _END) - start) * words
    if run > 0:
        half = tl.program_id(1) % 2
        first_row = (own_start + tl.load(record + _FIRST_ROW)).to(tl.int64)
        own += (first_row * 2 + half) * offset_columns + tl.load(record + _COLUMN)
        pool += (tl.program_id(1) - half).to(tl.int64) * heads * TOKENS * words + start * words
        source = tl.load(own + tl.load(record + _SOURCE) * 2 * offset_columns).to(tl.int64)
        target = tl.load(own + tl.load(record + _TARGET) * 2 * offset_columns).to(tl.int64)
        done = 0
        while done < heads * run:
            each = done + tl.arange(0, WORDS)
            inside = each < heads * run
            word = each // run * TOKENS * words + each % run
            values = tl.load(pool + source * heads * TOKENS * words + word, inside)
            tl.store(pool + target * heads * TOKENS * words + word, values, inside)
            done += WORDS


@functools.cache
def _kernels(device: torch.device, beams: int, tokens: int) -> tuple[Kernel, Kernel, Kernel]:
    """Each is loaded on the device of its first launch."""
    return (
        Kernel(deal_lanes, num_warps=1 if beams <= 64 else 8, BEAMS=beams, TOKENS=tokens),
        Kernel(point_rows, num_warps=1, TOKENS=tokens, COLUMNS=32),
        Kernel(copy_open_blocks, num_warps=4, TOKENS=tokens, WORDS=1024),
    )


class TritonInheritance:
    def __init__(self, inheritance: Inheritance) -> None:
        self._device = inheritance.lanes.device
        beams = triton.next_power_of_2(inheritance.state.max_width)
        self._deal, self._point, self._copy = _kernels(self._device, beams, inheritance.block_size)
        self._places: tuple[Place, ...] = ()

    @classmethod
    def compiled(cls, inheritance: Inheritance) -> TritonInheritance:
        """Compiles and loads the kernels, so that no pass waits for that."""
        kernels = cls(inheritance)
        kernels._launch(inheritance, inheritance.lanes.new_zeros(1, 1, 2, 1), *_layout((), kernels._device))
        return kernels

    def __call__(self, inheritance: Inheritance, offsets: torch.Tensor, places: tuple[Place, ...]) -> None:
        if places != self._places:
            self._places, self._layout = places, _layout(places, self._device)
        self._launch(inheritance, offsets, *self._layout)

    def _launch(
        self,
        inheritance: Inheritance,
        offsets: torch.Tensor,
        starts: torch.Tensor,
        beams: torch.Tensor,
        rows: int,
    ) -> None:
        state, lanes = inheritance.state, inheritance.lanes
        on_gpu = self._device.type == "cuda"
        stream = triton.runtime.driver.active.get_current_stream(self._device.index) if on_gpu else None
        search = (state.integers, state.table, state.max_width, state.max_len, lanes, lanes.shape[1])
        own = offsets[:, :rows].clone(memory_format=torch.contiguous_format)
        pools, all_rows, _, offset_columns = offsets.shape
        self._deal.launch((len(starts), 1, 1), stream, starts, beams, *search)
        self._point.launch(
            (len(beams), 1, 1), stream, beams, *search, inheritance.writers,
            own, rows, offsets, all_rows, offset_columns, pools,
        )  # fmt: skip
        for index, pool in enumerate(inheritance.pools):
            _, layers, _, heads, _, words = pool.shape
            grid = (len(beams), 2 * layers, 1)
            if pool.numel():
                self._copy.launch(grid, stream, beams, own, index * rows, offset_columns, pool, heads, words)


def _layout(places: tuple[Place, ...], device: torch.device) -> tuple[torch.Tensor, torch.Tensor, int]:
    """The index of each request's first beam, the records [beams, fields], and the rows that they span."""
    requests = np.array(places, np.int32).reshape(-1, 3)
    widths = requests[:, 2]
    starts = np.cumsum(widths, dtype=np.int32) - widths
    beams = np.zeros((widths.sum(), _FIELDS.value), np.int32)
    beams[:, :3] = requests.repeat(widths, axis=0)
    beams[:, _BEAM.value] = np.arange(len(beams)) - starts.repeat(widths)
    both = upload(np.concatenate((beams.ravel(), starts)), device)
    rows = int((requests[:, 1] + widths).max(initial=1))
    return both[beams.size :], both[: beams.size].view(beams.shape), rows
