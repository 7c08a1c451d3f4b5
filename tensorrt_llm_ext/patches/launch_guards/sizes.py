"""Checks a scheduled pass of beams against the buffers that it will index, since no kernel checks anything.

It reads host state alone, which is the same on every rank, so every rank ends the same requests.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ... import settings
from ...scheduling.limits import LaunchLimits, Limit
from ...seams import names, schedule, shapes, startup
from ...seams.requests import end_with_error, has_beams, is_complete
from ...telemetry import logger
from . import PATCH
from .values import value_fault

if TYPE_CHECKING:
    from ...seams.engine import Batch, Executor, ModelEngine, Request


@PATCH.on(startup.EXECUTOR_BUILT)
def read_limits(executor: Executor, chunk_unit: int | None) -> None:
    if (inheritance := executor.ext.inheritance) is None:
        return
    engine, cache, search = executor.model_engine, executor.kv_cache_manager, inheritance.state
    executor.ext.limits = LaunchLimits(
        slots=Limit(search.slots, "search state"),
        beams=Limit(search.max_width, "search state"),
        rows=min(
            Limit(shapes.block_table_rows(executor), "table of block offsets"),
            Limit(engine.batch_size, "model engine's batch"),
        ),
        tokens=Limit(len(engine.input_ids_cuda), "buffer of input tokens"),
        positions=min(
            Limit(min(cache.max_attention_window_vec), "KV cache's sliding window"),
            Limit(cache.max_blocks_per_seq * cache.tokens_per_block, "table of block offsets"),
            Limit(search.max_len - 1, "table of ancestors"),  # the step that follows writes one further on
        ),
        workspace_address=_workspace_address(engine),
        checks_values=any(executor.dist.allgather(settings.read().check)),
    )


@PATCH.on(schedule.LAUNCHING)
def screen(executor: Executor, batch: Batch) -> None:
    """Takes out of `batch`, and ends with an error, each beam request that would make a bad launch."""
    state = executor.ext
    if state.limits is None or not state.searches:
        return
    faults = {request.py_request_id: text for request, text in _size_faults(executor, batch, state.limits)}
    if state.limits.checks_values and any(map(has_beams, batch.generation_requests)):
        faults = _with_value_faults(executor, batch, faults)
    if not faults:
        return
    for request in batch.all_requests():
        if text := faults.get(request.py_request_id):
            message = f"Request {request.py_request_id} was stopped before launch: {text}."
            state.counts["guard_trips"] += 1
            logger.error(message)
            end_with_error(executor, request, message)
    shapes.fill_batch(batch, batch, lambda request: not is_complete(request))


def _size_faults(executor: Executor, batch: Batch, limits: LaunchLimits) -> Iterator[tuple[Request, str]]:
    """Plain requests are the engine's own business, and only take up room here."""
    beams = list(filter(has_beams, batch.generation_requests))
    rows = tokens = len(batch.generation_requests) - len(beams)
    if batch.context_requests:
        slots = executor.resource_manager.get_resource_manager(names.ResourceManagerType["SEQ_SLOT_MANAGER"])
        taken = len(slots.slot_manager.slot_mapping)
        for request in batch.context_requests:
            rows, tokens, taken = (
                rows + 1,
                tokens + request.context_chunk_size,
                taken + (request.seq_slot is None),
            )
            if has_beams(request) and (
                text := limits.beams.exceeded_by(request.ext.width, "beams")
                or limits.slots.exceeded_by(taken, "slots")
            ):
                yield request, text
    moved = bool(beams) and _workspace_address(executor.model_engine) != limits.workspace_address
    for request in beams:
        width = request.ext.width
        if text := (
            limits.rows.exceeded_by(rows + width, "rows")
            or limits.tokens.exceeded_by(tokens + width, "tokens")
            or limits.positions.exceeded_by(_attended_length(executor, request), "positions")
            or ("the attention workspace has moved since the graphs were captured" if moved else None)
        ):
            yield request, text
        else:
            rows, tokens = rows + width, tokens + width


def _with_value_faults(executor: Executor, batch: Batch, faults: dict[int, str]) -> dict[int, str]:
    found = {
        request.py_request_id: text
        for request in filter(has_beams, batch.generation_requests)
        if request.py_request_id not in faults
        and (text := value_fault(executor, request, _attended_length(executor, request)))
    }
    # Unlike sizes, values may be wrong on one rank alone.
    for rank, of_rank in enumerate(executor.dist.allgather(found)):
        faults = {key: f"on rank {rank}, {text}" for key, text in of_rank.items()} | faults
    return faults


def _attended_length(executor: Executor, request: Request) -> int:
    """The positions that each of its beams reads. Under overlap, its last pass's token may not be in yet."""
    return request.get_num_tokens(0) + (
        executor.previous_batch is not None and request.py_batch_idx is not None
    )


def _workspace_address(engine: ModelEngine) -> int:
    workspace = None if engine.attn_metadata is None else engine.attn_metadata.cuda_graph_workspace
    return 0 if workspace is None else workspace.data_ptr()
