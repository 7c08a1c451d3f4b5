"""The checks of `TLLM_EXT_CHECK=1`: the values that inheritance will follow. They wait for the device."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ...beams.state import PROMPT_LEN, STEP

if TYPE_CHECKING:
    from ...seams.engine import Cache, Executor, Request


def value_fault(executor: Executor, request: Request, length: int) -> str | None:
    """What is wrong for a beam request that is about to attend to `length` positions."""
    inheritance = executor.ext.inheritance
    assert inheritance
    slot, width, state = request.py_seq_slot, request.ext.width, inheritance.state
    step, prompt_len = state.integers[slot, [STEP, PROMPT_LEN]].tolist()
    if prompt_len + step != length:
        return f"the search state has reached position {prompt_len + step}, but the request {length}"
    # The columns that earlier passes have dealt lanes for.
    first, last = prompt_len // inheritance.block_size, (length - 2) // inheritance.block_size
    lanes = inheritance.lanes[slot, first : last + 1 if step > 1 else 0, :width].cpu().numpy()
    return (
        _table_fault(state.table[slot, :width].cpu().numpy(), prompt_len, length)
        or _lane_fault(lanes, first)
        or _block_fault(executor.kv_cache_manager, request, width, length)
    )


def _table_fault(table: np.ndarray, prompt_len: int, length: int) -> str | None:
    """table: [width, positions]. It names the copies' sources. Only beam 0 has the prompt."""
    width, positions = len(table), np.arange(table.shape[1])
    highest = np.where((positions >= prompt_len) & (positions < length), width - 1, 0)  # [positions]
    bad = np.argwhere((table < 0) | (table > highest))
    if not len(bad):
        return None
    beam, position = bad[0]
    return (
        f"the table of ancestors {list(table.shape)} holds {table[beam, position]} for beam {beam} at "
        f"position {position}, outside 0 to {highest[position]}"
    )


def _lane_fault(lanes: np.ndarray, first_column: int) -> str | None:
    """lanes: [columns, width]. They name the copies' targets."""
    for column, dealt in enumerate(lanes.tolist(), first_column):
        if sorted(dealt) != list(range(len(dealt))):
            return f"its beams must each have a block of their own in column {column}, but have {dealt}"
    return None


def _block_fault(cache: Cache, request: Request, width: int, length: int) -> str | None:
    needed = -(-(length - 1) // cache.tokens_per_block)  # the newest token has yet to be given its place
    for window in set(cache.max_attention_window_vec):
        blocks = cache.impl.get_cache_block_ids(request.py_request_id, window)  # [beam][position]
        if len(blocks) != width or min(map(len, blocks)) < needed:
            return f"its block offsets are [{len(blocks)}, {len(blocks[0])}], but must be [{width}, {needed}]"
    return None
