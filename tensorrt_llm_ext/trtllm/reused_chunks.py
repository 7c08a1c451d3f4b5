"""Keeps a pipeline from running a request again before its first token has come round the ring.

The loop notes which prompts end in a pass before it looks for blocks to reuse. Reuse can then move a first
chunk on to the end of its prompt.
"""

from __future__ import annotations

from typing import Any


def note_finishing_prompts(executor: Any, batch: Any, finishing: list[Any]) -> None:
    """Call once the pass has its cache. `finishing` is the loop's list, which is brought up to date."""
    finishing[:] = [request for request in batch.context_requests if request.is_last_context_chunk]
    for request in finishing:
        executor.inflight_req_ids.insert(request.request_id)
