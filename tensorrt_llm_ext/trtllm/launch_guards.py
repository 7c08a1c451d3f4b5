"""Checks a scheduled pass against the buffers that it will index, since the native kernels check nothing.

It reads host state alone, which is the same on every rank, so every rank ends the same requests.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

import torch
from tensorrt_llm._torch.attention_backend.trtllm import TrtllmAttentionMetadata
from tensorrt_llm._torch.pyexecutor.llm_request import LlmRequest, LlmRequestState
from tensorrt_llm._torch.pyexecutor.resource_manager import ResourceManagerType

from ..telemetry import counts, logger
from ..versions import adapters
from .failures import end_with_error
from .launch_values import value_faults
from .requests import pass_width, rows_of

Fault = tuple[LlmRequest, str]


def size_attention_for_beams(metadata: Any) -> None:
    """The attention op sizes its semaphores and workspace by requests, but indexes them by beams."""
    if type(metadata) is TrtllmAttentionMetadata:
        most_rows = min(metadata.max_num_sequences, metadata.max_num_tokens)
        metadata.max_num_requests = max(metadata.max_num_requests, most_rows)


class LaunchGuard:
    """Belongs to one warmed-up executor. The buffers' sizes are read once: graphs hold their addresses."""

    def __init__(self, executor: Any) -> None:
        engine, cache = executor.model_engine, executor.kv_cache_manager
        self._engine, self._cache, self._passes = engine, cache, engine.width_passes
        self._state = state = executor.sampler.searcher.state
        managers = executor.resource_manager
        self._slots = managers.get_resource_manager(ResourceManagerType.SEQ_SLOT_MANAGER).slot_manager
        self._table_address = engine.cache_indirection_attention.data_ptr()
        self._workspace_address = self._graph_workspace_address()
        self.checks_values = any(executor.dist.allgather(os.environ.get("TLLM_EXT_CHECK") == "1"))

        # Each limit is the smallest of its kind: (size, the buffer that has it).
        stores = {"token store": state.tokens, "score store": state.scores, "indirection table": state.table}
        slots = [(len(store), name) for name, store in stores.items()]
        self.most_slots = min((executor.sampler.plain.max_num_sequences, "sampler's stores"), *slots)
        self.most_beams = min((store.shape[1], name) for name, store in stores.items())
        self.most_rows = min(
            (cache.host_kv_cache_block_offsets.shape[1], "table of block offsets"),
            (engine.batch_size * engine.max_beam_width, "attention op's metadata and workspace"),
        )
        self.most_tokens = len(engine.input_ids_cuda), "buffer of input tokens"
        self.longest = min(
            (cache.max_seq_len, "KV cache's window"),
            (cache.max_blocks_per_seq * cache.tokens_per_block, "table of block offsets"),
        )
        # The step that follows the pass writes one position further on.
        self.longest_beam_prompt = min(self.longest, (state.table.shape[2] - 1, "indirection table"))
        window = min(cache.max_attention_window_vec), "KV cache's sliding window"
        self.longest_beam = min(self.longest_beam_prompt, window, key=lambda limit: limit[0])

    def screen(self, executor: Any, batch: Any) -> None:
        """Takes out of `batch`, and ends with an error, each request that would make a bad launch."""
        lagging = executor.previous_batch is not None
        faults = {request.py_request_id: text for request, text in self._shape_faults(batch, lagging)}
        if self.checks_values and pass_width(batch) > 1:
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

    def _shape_faults(self, batch: Any, lagging: bool) -> Iterator[Fault]:
        generating, width = batch.generation_requests, pass_width(batch)
        if generating and (text := self._pass_fault(width, len(generating))):
            yield from ((request, text) for request in generating)
            generating = []
        limit = min(self.most_rows, self.most_tokens, (self._engine.batch_size * width, "indirection table"))
        fitting = limit[0] // width
        for request in generating[fitting:]:
            yield request, _exceeds(len(generating) * width, "rows", limit)
        generating = generating[:fitting]

        longest, slots = self.longest if width == 1 else self.longest_beam, self.most_slots[0]
        for request in generating:
            if (own_width := rows_of(request)) != width:
                yield request, f"it has {own_width} beams, but the indirection table is packed for {width}"
            elif (length := attended_length(request, lagging)) > longest[0]:
                yield request, _exceeds(length, "positions", longest)
            elif request.py_seq_slot >= slots:
                yield request, _exceeds(request.py_seq_slot + 1, "slots", self.most_slots)
        if batch.context_requests:
            yield from self._context_faults(batch.context_requests, len(generating) * width)

    def _context_faults(self, requests: list[LlmRequest], rows: int) -> Iterator[Fault]:
        tokens, taken = rows, len(self._slots.slot_mapping)
        for request in requests:
            width, chunk = request.sampling_config.beam_width, request.context_chunk_size
            new_slot = request.seq_slot is None
            needs = (
                (width, "beams", self.most_beams),
                (request.prompt_len, "positions", self.longest if width == 1 else self.longest_beam_prompt),
                (taken + new_slot, "slots", self.most_slots),
                (rows + 1, "rows", self.most_rows),
                (tokens + chunk, "tokens", self.most_tokens),
            )
            if need := next((need for need in needs if need[0] > need[2][0]), None):
                yield request, _exceeds(*need)
            else:
                rows, tokens, taken = rows + 1, tokens + chunk, taken + new_slot

    def _pass_fault(self, width: int, size: int) -> str | None:
        """A fault in what all the generation requests of a pass share."""
        if width > 1:
            table, length = self._passes.tables[width], self._state.table.shape[2]
            packed = table.stride() == (width * length, length, 1) and table.data_ptr() == self._table_address
            if not (packed and table.dtype == torch.int32 and table.shape[1:] == (width, length)):
                return (
                    f"the indirection table must be packed int32 [requests, {width}, {length}] at the "
                    f"address that graphs hold, but is {table.dtype} {list(table.shape)} with strides "
                    f"{table.stride()}"
                )
        sizes = self._passes.graph_sizes.get(width)
        if not sizes or size > sizes[-1]:
            return None
        padding = self._passes.padding_requests.get(width)
        if padding is not None and (beams := padding.sampling_config.beam_width) != width:
            return f"the graph's padding request has {beams} beams, but the pass has {width}"
        if self._graph_workspace_address() != self._workspace_address:
            return f"the attention workspace has moved since the graphs of width {width} were captured"
        return None

    def _graph_workspace_address(self) -> int:
        workspace = getattr(self._engine.attn_metadata, "cuda_graph_workspace", None)
        return 0 if workspace is None else workspace.data_ptr()

    def _with_value_faults(
        self, executor: Any, batch: Any, lagging: bool, faults: dict[int, str]
    ) -> dict[int, str]:
        sound = [request for request in batch.generation_requests if request.py_request_id not in faults]
        lengths = [attended_length(request, lagging) for request in sound]
        found = value_faults(sound, lengths, self._state, self._cache)
        # Unlike shapes, values may be wrong on one rank alone.
        for rank, of_rank in enumerate(executor.dist.allgather(found)):
            faults = {key: f"on rank {rank}, {text}" for key, text in of_rank.items()} | faults
        return faults


def attended_length(request: LlmRequest, lagging: bool) -> int:
    """The positions that a generation request reads. `lagging`: the last pass's tokens are not yet in."""
    # The sampler adds a token to all beams at once, so the first stands for them all.
    return request.get_num_tokens(0) + (lagging and request.py_batch_idx is not None)


def _exceeds(needed: int, unit: str, limit: tuple[int, str]) -> str:
    return f"it needs {needed} {unit} in the {limit[1]}, which has room for {limit[0]}"
