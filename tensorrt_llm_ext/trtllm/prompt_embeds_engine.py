"""Embedding prompts on each rank: admitting one, and putting its rows into the forward pass.

The rows replace part of the output of the model's embedding module. That serves every decoder alike, whereas
`inputs_embeds` is an argument that some of upstream's models ignore or fail on.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from tensorrt_llm._torch.modules.embedding import Embedding
from tensorrt_llm._torch.pyexecutor.sampler import TRTLLMSampler
from tensorrt_llm.llmapi.llm_args import CapacitySchedulerPolicy

from ..prompts.rows import Rows, embed_with_rows
from ..versions import adapters

#: In `py_multimodal_data`, which upstream sends to every rank and gives to every child request.
ROWS_KEY = "prompt_embeds"
NATIVE_NGRAM_BAN = "no_repeat_ngram_size under TRTLLMSampler: it would index the logits with placeholder ids"


def carries_rows(request: Any) -> bool:
    return isinstance((request.py_multimodal_data or {}).get(ROWS_KEY), Rows)


@contextlib.contextmanager
def admitting(executor: Any, request: Any) -> Iterator[None]:
    """Moves the rows to `request.py_prompt_rows`, and exempts their positions from the token range check."""
    # Left where they are, they would send each of the request's passes down upstream's multimodal path.
    rows = request.py_multimodal_data.pop(ROWS_KEY)
    _check_engine(executor, request, rows)
    token_ids = np.delete(request.get_tokens(0), rows.positions)

    def tokens_are_in_range(vocab_size: int) -> bool:
        return bool(((token_ids >= 0) & (token_ids < vocab_size)).all())

    with _shadowed(request, "check_token_id_range", tokens_are_in_range):
        yield
    if not executor.model_engine.mapping.is_first_pp_rank():
        rows = Rows(rows.positions, torch.empty(len(rows), 0))
    request.py_prompt_rows = rows


def has_rows(batch: Any) -> bool:
    return any(hasattr(request, "py_prompt_rows") for request in batch.context_requests)


@contextlib.contextmanager
def rows_in_pass(engine: Any, batch: Any) -> Iterator[None]:
    """Round the pass of a batch that `has_rows`. Having context requests, it runs in no CUDA graph."""
    embedding = _embedding_of(engine.model)
    assert embedding is not None  # checked on admission
    look_up = embedding.forward
    chunks = _chunks(batch.context_requests)

    def embed(token_ids: torch.Tensor) -> torch.Tensor:
        if engine.mapping.is_first_pp_rank():
            return embed_with_rows(look_up, token_ids, chunks)
        # A later stage discards the result, but one that keeps the table still does the lookup.
        return look_up(token_ids.clamp(max=embedding.num_embeddings - 1))

    with _shadowed(embedding, "forward", embed), adapters.context_run_eagerly(engine, batch):
        yield
    if not _may_prefill_again(engine):
        for request in batch.context_requests:
            if hasattr(request, "py_prompt_rows") and request.is_last_context_chunk:
                del request.py_prompt_rows


def _chunks(context_requests: list[Any]) -> list[Rows]:
    """A pass's tokens start with each context request's chunk, which begins after any reused blocks."""
    chunks, offset = [], 0
    for request in context_requests:
        begin = request.context_current_position
        end = min(begin + request.context_chunk_size, request.get_num_tokens(0))
        if hasattr(request, "py_prompt_rows"):
            chunks.append(request.py_prompt_rows.chunk(begin, end, offset))
        offset += end - begin
    return chunks


def _may_prefill_again(engine: Any) -> bool:
    policy = engine.llm_args.scheduler_config.capacity_scheduler_policy
    return policy == CapacitySchedulerPolicy.MAX_UTILIZATION


def _check_engine(executor: Any, request: Any, rows: Rows) -> None:
    """What the caller's process can't see. Every rank comes to the same answer."""
    model = executor.model_engine.model
    embedding = _embedding_of(model)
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
    if isinstance(executor.sampler, TRTLLMSampler) and any(
        request.sampling_config.no_repeat_ngram_size or ()
    ):
        raise ValueError(f"Embedding prompts are not supported with {NATIVE_NGRAM_BAN}")  # chosen by "auto"


def _embedding_of(model: Any) -> Embedding | None:
    decoder = getattr(model, "model", None)
    children = decoder.children() if isinstance(decoder, torch.nn.Module) else ()
    tables = [child for child in children if isinstance(child, Embedding)]
    return tables[0] if len(tables) == 1 else None


@contextlib.contextmanager
def _shadowed(owner: Any, method: str, replacement: Any) -> Iterator[None]:
    """Unlike `Swapped`, leaves no bound method on the instance, which would be a reference cycle."""
    own = vars(owner).get(method)
    setattr(owner, method, replacement)
    try:
        yield
    finally:
        if own is None:
            delattr(owner, method)
        else:
            setattr(owner, method, own)
