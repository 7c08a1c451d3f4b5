"""Which rows of a pass's logits belong to which request."""

from __future__ import annotations

from typing import Any

import torch
from tensorrt_llm._torch.pyexecutor.llm_request import LlmRequestState

from ..processors.edits import row_index
from .requests import rows_of


def request_rows(batch: Any) -> list[tuple[Any, int]]:
    """Each request, and the first of the rows that its next token is drawn from."""
    rows, end = [], 0
    for request in batch.context_requests:
        end += request.context_chunk_size if request.py_return_context_logits else 1
        rows.append((request, end - 1))
    for request in batch.generation_requests:
        rows.append((request, end))
        end += rows_of(request)
    return rows


def gets_token(request: Any) -> bool:
    """Not for an unfinished prefill, nor for a finished request that the overlap scheduler still runs."""
    if request.is_context_init_state:
        return request.is_last_context_chunk
    return request.state != LlmRequestState.GENERATION_COMPLETE


def drop_unwanted_context_rows(batch: Any, logits: torch.Tensor) -> torch.Tensor:
    """Leaves one row for a prompt that returns no context logits, which is what sampling counts on.

    Once any prompt asks for context logits, the model returns a row for every token of every prompt.
    """
    contexts = batch.context_requests
    if not any(request.py_return_context_logits for request in contexts):
        return logits
    spans, end = [], 0
    for request in contexts:
        end += request.context_chunk_size
        spans.append(
            range(end - (request.context_chunk_size if request.py_return_context_logits else 1), end)
        )
    generation_rows = sum(request.sampling_config.beam_width for request in batch.generation_requests)
    if sum(map(len, spans)) == end or len(logits) < end + generation_rows:
        return logits
    return logits[row_index([*spans, range(end, len(logits))], logits.device)]
