"""Where the executor takes requests in, picks the next pass, and cancels. Every rank does all this alike."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from .hooks import Hook, tell, within, wraps
from .refusals import refusing
from .scopes import Scope
from .source import EXECUTOR, Site, SourceTree, names_in, returns_a_value

if TYPE_CHECKING:
    from .engine import Batch, Executor, Request

_MARK_IN_FLIGHT = Site(f"{EXECUTOR}._add_inflight_ids", ("scheduled_requests",), ("is_last_context_chunk",))

#: Round upstream's checks of a new request. An error ends that request alone.
VALIDATING: Hook[Callable[[Executor, Request], Scope]] = Hook("prompt_embeds", "mixed_widths")
#: It has passed them. Its processors follow its search.
VALIDATED: Hook[Callable[[Executor, Request], None]] = Hook("beam_sampler", "logits_processors")
#: With the requests that have just become active, before scheduling.
ACTIVATED: Hook[Callable[[Executor, list[Request]], None]] = Hook()
#: Before the loop sorts the batch. In a pipeline only the first stage calls it.
SCHEDULED: Hook[Callable[[Executor, Batch], None]] = Hook(
    needs=(Site(f"{EXECUTOR}._executor_loop_overlap", mentions=("previous_batch", "py_batch_idx")),)
)
#: The batch is final on every rank, and has taken no resource yet.
LAUNCHING: Hook[Callable[[Executor, Batch], None]] = Hook(
    needs=tuple(
        Site(f"{EXECUTOR}._executor_loop{kind}", mentions=("_can_queue", "prepare_resources"))
        for kind in ("", "_overlap", "_pp")
    )
)
#: In a pipeline: the loop's list of prompts on their last chunk, and a function that would make it again.
LAST_CHUNKS_LISTED: Hook[Callable[[Executor, list[Request], Callable[[], list[Request]]], None]] = Hook()
#: Before the executor looks at `canceled_req_ids`.
CANCELLING: Hook[Callable[[Executor], None]] = Hook()
#: False puts the cancellation off until after the next pass.
MAY_CANCEL: Hook[Callable[[Executor, Request], bool]] = Hook()


def lists_last_chunks(tree: SourceTree) -> bool:
    function = tree.find(_MARK_IN_FLIGHT.target)
    return (
        function is None or returns_a_value(function) or "context_requests_last_chunk" in names_in(function)
    )


@wraps(Site(f"{EXECUTOR}._validate_request", ("request",), ("max_beam_width",)), VALIDATING, VALIDATED)
def _validate(validate: Callable[[Request], None], executor: Executor, request: Request) -> None:
    with refusing(executor.ext):
        scope = within(VALIDATING, executor, request)
    with scope:
        validate(request)
    with refusing(executor.ext):
        tell(VALIDATED, executor, request)


@wraps(Site(f"{EXECUTOR}._fetch_and_activate_new_requests", mentions=("active_requests",)), ACTIVATED)
def _activate(activate: Callable[[], list[Request]], executor: Executor) -> list[Request]:
    new_requests = activate()
    tell(ACTIVATED, executor, new_requests)
    return new_requests


@wraps(Site(f"{EXECUTOR}._schedule", mentions=("generation_requests",)), SCHEDULED)
def _schedule(schedule: Callable[[], tuple[Batch, ...]], executor: Executor) -> tuple[Batch, ...]:
    scheduled = schedule()
    tell(SCHEDULED, executor, scheduled[0])
    return scheduled


@wraps(Site(f"{EXECUTOR}._can_queue", ("scheduled_batch",)), LAUNCHING)
def _can_queue(can_queue: Callable[[Batch], object], executor: Executor, scheduled_batch: Batch) -> object:
    tell(LAUNCHING, executor, scheduled_batch)
    return can_queue(scheduled_batch)


@wraps(_MARK_IN_FLIGHT, LAST_CHUNKS_LISTED)
def _mark_in_flight(
    mark: Callable[[Batch], list[Request]], executor: Executor, scheduled_requests: Batch
) -> list[Request]:
    last_chunks = mark(scheduled_requests)
    tell(LAST_CHUNKS_LISTED, executor, last_chunks, lambda: mark(scheduled_requests))
    return last_chunks


@wraps(
    Site(
        f"{EXECUTOR}._handle_canceled_requests", (), ("canceled_req_ids", "waiting_queue", "finish_by_reason")
    ),
    CANCELLING,
)
def _cancel(cancel: Callable[[], None], executor: Executor) -> None:
    if executor.canceled_req_ids:
        tell(CANCELLING, executor)
    cancel()


@wraps(Site(f"{EXECUTOR}._try_cancel_request", ("request",)), MAY_CANCEL)
def _try_cancel(try_cancel: Callable[[Request], bool], executor: Executor, request: Request) -> bool:
    return all(may_cancel(executor, request) for may_cancel in MAY_CANCEL.handlers) and try_cancel(request)
