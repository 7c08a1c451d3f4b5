"""Aborts that come before a request generates: in the queue, or between the chunks of its prefill."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from tensorrt_llm._torch.pyexecutor.llm_request import LlmRequest
from tensorrt_llm._torch.pyexecutor.request_utils import merge_requests_to_llm_requests

from .requests import family_id


def activate_aborted(executor: Any) -> None:
    """Call just before cancellations are handled. Active requests are then answered, and never scheduled."""
    aborted = set(executor.canceled_req_ids)
    items = [item for item in executor.waiting_queue if item.id in aborted]
    requests = merge_requests_to_llm_requests(items, executor._should_exclude_last_generation_logits())
    for request in requests:
        # This sets up what its answer is made from. That it could not have run no longer matters.
        with contextlib.suppress(Exception):
            executor._validate_request(request)
    executor.active_requests.extend(requests)
    for request in executor.active_requests:
        if family_id(request) in aborted:
            _fill_in_results(request, executor.model_engine.model.config)


def owes_blocks(executor: Any, request: LlmRequest) -> bool:
    """The cache offers all of a prompt's blocks for reuse after its first chunk, so the rest must follow."""
    return (
        executor.enable_kv_cache_reuse
        and request.is_context_init_state
        and not request.is_first_context_chunk
    )


def _fill_in_results(request: LlmRequest, config: Any) -> None:
    """The threads that read an answer raise if what the request asked for is absent, rather than empty."""
    result = request.py_result
    if request.py_return_log_probs and not result.log_probs:
        result.set_log_probs([[]], [0.0])
    if request.py_return_context_logits and result.context_logits is None:
        result._context_logits.seq_length = 0  # or room would be made for the whole prompt
        result.append_context_logits(torch.empty(0, config.get_text_config().vocab_size))
