"""What several patches ask of a request or a batch, or do to one."""

from __future__ import annotations

from typing import TYPE_CHECKING

from . import names, shapes

if TYPE_CHECKING:
    from .engine import Batch, Executor, Request


def has_beams(request: Request) -> bool:
    return request.ext.width > 1


def is_plain(request: Request) -> bool:
    return request.ext.width == 1


def is_complete(request: Request) -> bool:
    return request.state == names.LlmRequestState.GENERATION_COMPLETE


def gets_token(request: Request) -> bool:
    """Not an unfinished prefill, nor a finished request that the overlap scheduler still runs."""
    return request.is_last_context_chunk if request.is_context_init_state else not is_complete(request)


def family_id(request: Request) -> int:
    """The id that the samples of one request (`n` above 1) share."""
    return request.parent_request_id if request.is_child else request.py_request_id


def first_rows(batch: Batch) -> list[tuple[Request, int]]:
    """Each request, and the first of the logits' rows that its next token is drawn from."""
    rows, end = [], 0
    for request in batch.context_requests:
        end += request.context_chunk_size if request.py_return_context_logits else 1
        rows.append((request, end - 1))
    for request in batch.generation_requests:
        rows.append((request, end))
        end += request.ext.width
    return rows


def end_with_error(executor: Executor, request: Request, message: str) -> None:
    """Ends an active request with all its sampled siblings, unless it has ended already."""
    family = [other for other in executor.active_requests if family_id(other) == family_id(request)]
    if not family:
        return
    executor.ext.counts["failed_requests"] += 1
    # The client forgets a request at its first error, and a second response would end its reader thread.
    for sibling in family[1:]:
        sibling.state = names.LlmRequestState.GENERATION_COMPLETE
        executor.active_requests.remove(sibling)
        executor._terminate_request(sibling)
    shapes.answer_with_error(executor, family[0], message)
