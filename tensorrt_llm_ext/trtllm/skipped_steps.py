"""Keeps a request right when it sits out a pass under the overlap scheduler."""

from __future__ import annotations

from typing import Any

from tensorrt_llm._torch.pyexecutor.llm_request import LlmRequestState


def note_skipped_steps(executor: Any, under_way: list[Any], batch: Any) -> None:
    """Call after scheduling `batch`, and before it is sorted. `under_way` holds the previous pass."""
    # Drafters, and attention data parallelism with its put-off updates, use the index in their own ways.
    if not under_way or executor.model_engine.spec_config is not None or executor.enable_attention_dp:
        return
    runs = {request.py_request_id for request in batch.generation_requests}
    for request in under_way:
        runs_again = request.py_request_id in runs
        if not runs_again:
            # The engine takes an index to mean that the request's newest token has yet to reach the host.
            request.py_batch_idx = None
        if request.py_return_generation_logits and request.state == LlmRequestState.GENERATION_IN_PROGRESS:
            # A result leaves out the newest logits, taking them to belong to the pass that is under way.
            request.set_exclude_last_generation_logits(runs_again)
