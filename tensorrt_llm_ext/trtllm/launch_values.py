"""The checks of `TLLM_EXT_CHECK=1`: the values that a pass of beams will follow. They wait for the device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from tensorrt_llm._torch.pyexecutor.llm_request import LlmRequest

from ..beams.state import BeamState


def value_faults(
    requests: Sequence[LlmRequest], lengths: Sequence[int], state: BeamState, cache: Any
) -> dict[int, str]:
    """Messages by request id, for generation requests of one width that attend to `lengths` positions."""
    if not requests:
        return {}
    width = requests[0].sampling_config.beam_width
    tables = state.table[[request.py_seq_slot for request in requests], :width].cpu().numpy()
    faults = {
        request.py_request_id: _table_fault(table, request.py_prompt_len, length)
        or _block_fault(cache, request, width, length)
        for request, table, length in zip(requests, tables, lengths, strict=True)
    }
    return {request_id: text for request_id, text in faults.items() if text}


def _table_fault(table: np.ndarray, prompt_len: int, length: int) -> str | None:
    """table: [width, positions]. Only beam 0 has the prompt, and a slot is wholly reset for each request."""
    width, positions = len(table), np.arange(table.shape[1])
    highest = np.where((positions >= prompt_len) & (positions < length), width - 1, 0)  # [positions]
    bad = np.argwhere((table < 0) | (table > highest))
    if not len(bad):
        return None
    beam, position = bad[0]
    return (
        f"the indirection table {list(table.shape)} holds {table[beam, position]} for beam {beam} at "
        f"position {position}, outside 0 to {highest[position]}"
    )


def _block_fault(cache: Any, request: LlmRequest, width: int, length: int) -> str | None:
    needed = -(-(length - 1) // cache.tokens_per_block)  # the newest token has yet to be given its place
    for window in set(cache.max_attention_window_vec):
        blocks = cache.impl.get_cache_block_ids(request.py_request_id, window)  # [beam][position]
        if len(blocks) != width or min(map(len, blocks)) < needed:
            return f"its block offsets are [{len(blocks)}, {len(blocks[0])}], but must be [{width}, {needed}]"
    return None
