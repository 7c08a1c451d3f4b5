"""Embedding prompts on each rank: admitting one, and putting its rows into the forward pass.

The rows replace part of the output of the model's embedding module. That serves every decoder alike, whereas
`inputs_embeds` is an argument that some of upstream's models ignore or fail on.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import torch

from ...prompts.rows import Rows, embed_with_rows
from ...seams import features, forward, names, schedule, shapes
from ...seams.scopes import NOTHING, Scope, shadowed
from . import NATIVE_NGRAM_BAN, PATCH, ROWS_KEY

if TYPE_CHECKING:
    from ...seams.engine import Batch, Executor, ModelEngine, Request


@PATCH.on(schedule.VALIDATING)
def admit(executor: Executor, request: Request) -> Scope:
    """Moves the rows to `request.ext`, and exempts their positions from the token range check."""
    data = request.py_multimodal_data or {}
    if not isinstance(rows := data.get(ROWS_KEY), Rows):
        return NOTHING
    del data[ROWS_KEY]  # or each of the request's passes would go down upstream's multimodal path
    _check_engine(executor, request, rows)
    is_first_stage = executor.model_engine.mapping.is_first_pp_rank()
    request.ext.embeddings = rows if is_first_stage else Rows(rows.positions, torch.empty(len(rows), 0))
    token_ids = np.delete(request.get_tokens(0), rows.positions)
    return shapes.with_range_check(
        request, lambda limit: bool(((token_ids >= 0) & (token_ids < limit)).all())
    )


@PATCH.on(forward.FORWARD)
def with_rows(engine: ModelEngine, batch: Batch) -> Scope:
    for request in batch.context_requests:
        if request.ext.embeddings is not None:
            return _rows_in_pass(engine, batch)
    return NOTHING


@contextlib.contextmanager
def _rows_in_pass(engine: ModelEngine, batch: Batch) -> Iterator[None]:
    embedding = features.embedding_of(engine.model)
    assert embedding is not None  # checked on admission
    look_up, chunks = embedding.forward, _chunks(batch.context_requests)

    def embed(token_ids: torch.Tensor) -> torch.Tensor:
        if engine.mapping.is_first_pp_rank():
            return embed_with_rows(look_up, token_ids, chunks)
        # A later stage discards the result, but one that keeps the table still does the lookup.
        return look_up(token_ids.clamp(max=embedding.num_embeddings - 1))

    with shadowed(embedding, forward=embed), shapes.prefill_outside_graphs(engine):
        yield
    policy = engine.llm_args.scheduler_config.capacity_scheduler_policy
    if policy != names.CapacitySchedulerPolicy["MAX_UTILIZATION"]:  # which may prefill a request again
        for request in batch.context_requests:
            if request.is_last_context_chunk:
                request.ext.embeddings = None


def _chunks(context_requests: list[Request]) -> list[Rows]:
    """A pass's tokens start with each context request's chunk, which begins after any reused blocks."""
    chunks, offset = [], 0
    for request in context_requests:
        begin = request.context_current_position
        end = min(begin + request.context_chunk_size, request.get_num_tokens(0))
        if request.ext.embeddings is not None:
            chunks.append(request.ext.embeddings.chunk(begin, end, offset))
        offset += end - begin
    return chunks


def _check_engine(executor: Executor, request: Request, rows: Rows) -> None:
    """What the caller's process can't see. Every rank comes to the same answer."""
    model = executor.model_engine.model
    embedding = features.embedding_of(model)
    if embedding is None or not model.model_config.is_generation:
        raise ValueError(
            f"Embedding prompts are not supported with {type(model).__name__}: "
            "they need a generating decoder with one token embedding table"
        )
    if (hidden_size := rows.values.shape[1]) != embedding.embedding_dim:
        raise ValueError(
            f"The embeddings have hidden size {hidden_size}, "
            f"but the model's hidden size is {embedding.embedding_dim}"
        )
    is_native = type(executor.sampler).__name__ == "TRTLLMSampler"  # 1.4 has no such class
    if is_native and any(request.sampling_config.no_repeat_ngram_size or ()):
        raise ValueError(f"Embedding prompts are not supported with {NATIVE_NGRAM_BAN}")  # chosen by "auto"
