"""Checks a scheduled pass of beams against the buffers that it will index, since no kernel checks anything.

It reads host state alone, which is the same on every rank, so every rank ends the same requests.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from tensorrt_llm._torch.pyexecutor.llm_request import LlmRequest, LlmRequestState
from tensorrt_llm._torch.pyexecutor.resource_manager import ResourceManagerType

from ..telemetry import counts, logger
from ..versions import adapters
from .failures import end_with_error
from .launch_values import value_fault
from .requests import has_beams, rows_of

#: A size, and the buffer that has it.
Limit = tuple[int, str]


class LaunchGuard:
    """Belongs to one warmed-up executor. The buffers' sizes are read once: graphs hold their addresses."""

    def __init__(self, executor: Any) -> None:
        engine, cache = executor.model_engine, executor.kv_cache_manager
        self._engine, self._cache, self._sampler = engine, cache, executor.sampler
        state = executor.sampler.searcher.state
        managers = executor.resource_manager
        self._slots = managers.get_resource_manager(ResourceManagerType.SEQ_SLOT_MANAGER).slot_manager
        self._workspace_address = self._graph_workspace_address()
        self.checks_values = any(executor.dist.allgather(os.environ.get("TLLM_EXT_CHECK") == "1"))

        self.most_slots: Limit = state.slots, "search state"
        self.most_beams: Limit = state.max_width, "search state"
        self.most_rows: Limit = min(
            (cache.host_kv_cache_block_offsets.shape[1], "table of block offsets"),
            (engine.batch_size, "model engine's batch"),
        )
        self.most_tokens: Limit = len(engine.input_ids_cuda), "buffer of input tokens"
        # The step that follows the pass writes one position further on.
        self.longest: Limit = min(
            (min(cache.max_attention_window_vec), "KV cache's sliding window"),
            (cache.max_blocks_per_seq * cache.tokens_per_block, "table of block offsets"),
            (state.max_len - 1, "table of ancestors"),
        )

    def screen(self, executor: Any, batch: Any) -> None:
        """Takes out of `batch`, and ends with an error, each request that would make a bad launch."""
        if not self._sampler.searches:
            return
        lagging = executor.previous_batch is not None
        faults = {request.py_request_id: text for request, text in self._shape_faults(batch, lagging)}
        if self.checks_values and any(map(has_beams, batch.generation_requests)):
            faults = self._with_value_faults(executor, batch, lagging, faults)
        if not faults:
            return
        for request in batch.all_requests():
            if text := faults.get(request.py_request_id):
                message = f"Request {request.py_request_id} was stopped before launch: {text}."
                counts["guard_trips"] += 1
                logger.error(message)
                end_with_error(executor, request, message)
        adapters.keep_in_batch(batch, lambda request: request.state != LlmRequestState.GENERATION_COMPLETE)

    def _shape_faults(self, batch: Any, lagging: bool) -> Iterator[tuple[LlmRequest, str]]:
        """Plain requests are the engine's own business, and only take up room here."""
        rows = len(batch.context_requests)
        tokens = sum(request.context_chunk_size for request in batch.context_requests)
        taken = len(self._slots.slot_mapping)
        for request in batch.context_requests:
            taken += request.seq_slot is None
            if has_beams(request) and (
                text := _exceeds(rows_of(request), "beams", self.most_beams)
                or _exceeds(taken, "slots", self.most_slots)
            ):
                yield request, text
        beams = list(filter(has_beams, batch.generation_requests))
        plain = len(batch.generation_requests) - len(beams)
        rows, tokens = rows + plain, tokens + plain
        moved = bool(beams) and self._graph_workspace_address() != self._workspace_address
        for request in beams:
            width = rows_of(request)
            if text := (
                _exceeds(rows + width, "rows", self.most_rows)
                or _exceeds(tokens + width, "tokens", self.most_tokens)
                or _exceeds(attended_length(request, lagging), "positions", self.longest)
                or ("the attention workspace has moved since the graphs were captured" if moved else None)
            ):
                yield request, text
            else:
                rows, tokens = rows + width, tokens + width

    def _graph_workspace_address(self) -> int:
        workspace = getattr(self._engine.attn_metadata, "cuda_graph_workspace", None)
        return 0 if workspace is None else workspace.data_ptr()

    def _with_value_faults(
        self, executor: Any, batch: Any, lagging: bool, faults: dict[int, str]
    ) -> dict[int, str]:
        found = {
            request.py_request_id: text
            for request in filter(has_beams, batch.generation_requests)
            if request.py_request_id not in faults
            and (
                text := value_fault(
                    request, attended_length(request, lagging), self._engine.rows.inheritance, self._cache
                )
            )
        }
        # Unlike shapes, values may be wrong on one rank alone.
        for rank, of_rank in enumerate(executor.dist.allgather(found)):
            faults = {key: f"on rank {rank}, {text}" for key, text in of_rank.items()} | faults
        return faults


def attended_length(request: LlmRequest, lagging: bool) -> int:
    """The positions that a generation request reads. `lagging`: the last pass's tokens are not yet in."""
    # The sampler adds a token to all beams at once, so the first stands for them all.
    return request.get_num_tokens(0) + (lagging and request.py_batch_idx is not None)


def _exceeds(needed: int, unit: str, limit: Limit) -> str | None:
    if needed <= limit[0]:
        return None
    return f"it needs {needed} {unit} in the {limit[1]}, which has room for {limit[0]}"
