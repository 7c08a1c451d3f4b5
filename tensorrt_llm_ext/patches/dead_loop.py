"""When an engine's loop dies on any rank, results raise, health fails, and shutdown ends.

The dying rank tells the others. The first rank answers each request with the cause, and then closes its
stream of responses, as upstream's worker does when it ends. The caller's process fails whatever is left.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

from ..seams import lifetime, names, schedule, startup, submit
from ..seams.requests import family_id
from ..telemetry import logger
from .record import Finding, Patch, State
from .trial import NARROW, Ask, Failed, Skipped, Trial

if TYPE_CHECKING:
    from ..seams.api import Llm, Result
    from ..seams.engine import Executor, Request
    from ..seams.lifetime import Front, Intracomm, Sender

    Send = Callable[[list[object]], None]

PATCH = Patch(
    name="dead_loop",
    fault=(
        "Once the executor's loop has died, or the engine has been shut down, waiting results hang; health "
        "checks still pass; and shutdown with requests in flight never returns."
    ),
    report="none known",
    remove_when="the end of a loop on any rank reaches the proxy, which fails its results and its health",
    can_change_tokens=False,
    probe=lambda tree: (
        Finding(State.ALREADY_UPSTREAM, "a loop's end reaches the proxy")
        if lifetime.ends_ranks_itself(tree)
        else None
    ),
)

#: Apart from upstream's tags. A message this small is sent without waiting for its receiver.
_TAG, _BYTES = 31_999, 200
_POLL_S = 0.25
_STOPPED = "The engine has stopped"


@PATCH.on(startup.READY)
def watch_other_ranks(executor: Executor, tokenizer: object) -> None:
    if _has_peers(executor):
        ranks = names.mpi_comm()
        while _news_from(ranks):  # of an earlier engine on these ranks
            pass
        threading.Thread(target=_watch, args=(executor, ranks), name="dead_loop_watch", daemon=True).start()


def _has_peers(executor: Executor) -> bool:
    mapping = executor.dist.mapping
    return mapping.tp_size * mapping.pp_size > 1 and names.mpi_comm().size > 1


def _watch(executor: Executor, ranks: Intracomm) -> None:
    while not lifetime.ended(executor).wait(_POLL_S):
        if cause := _news_from(ranks):
            executor.ext.death = executor.ext.death or cause
            lifetime.abandon_loop(executor)


def _news_from(ranks: Intracomm) -> str | None:
    if not ranks.Iprobe(tag=_TAG):
        return None
    ranks.Recv(message := bytearray(_BYTES), tag=_TAG)
    return message.decode(errors="ignore").rstrip("\0")


@PATCH.on(lifetime.LOOP_FAILED)
def announce(executor: Executor, error: BaseException) -> None:
    state = executor.ext
    state.counts["dead_loops"] += 1
    cause = f"{_STOPPED}: its loop ended on rank {names.mpi_rank()} with {type(error).__name__}: {error}"
    state.death = state.death or cause
    if _has_peers(executor):
        ranks = names.mpi_comm()
        for rank in set(range(ranks.size)) - {ranks.rank}:
            ranks.Send(cause.encode(errors="replace")[:_BYTES], rank, _TAG)
        lifetime.abandon_loop(executor)


@PATCH.on(lifetime.SENDING)
def answer_all_after_death(worker: Sender, responses: list[object], send: Send) -> None:
    if (state := getattr(worker.engine, "ext", None)) is None:  # the C++ executor
        send(responses)
        return
    if state.death_is_told:
        time.sleep(_POLL_S)  # upstream would spin
        return
    try:
        send(responses)  # after a death, what was finished in time
    except names.EventLoopShutdownError:  # they are queued, and an asyncio loop that asked for one has ended
        pass
    except Exception as error:  # the rest of them is lost
        logger.exception("Responses could not be sent")
        state.death = state.death or f"{_STOPPED}: sending responses raised {type(error).__name__}: {error}"
    if cause := state.death or (lifetime.has_hung(worker.engine) and f"{_STOPPED}: its loop hangs"):
        state.death_is_told = True
        _close(worker, send, cause)


def _close(worker: Sender, send: Send, cause: str) -> None:
    if queues := worker.postproc_queues or ([worker.result_queue] if worker.result_queue else []):
        send([names.ErrorResponse(each, cause, each) for each in list(worker._results)])
        lifetime.close_responses(worker, queues, cause)
    else:
        worker.ext.death = cause
        fail_waiting(worker)


@PATCH.on(schedule.ACTIVATED)
def wind_down(executor: Executor, new_requests: list[Request]) -> None:
    """A loop that is told to end with requests in flight serves them, and then waits for more for ever."""
    if not executor.is_shutdown:
        return
    unread = {*map(family_id, executor.active_requests), *(item.id for item in executor.waiting_queue)}
    executor.canceled_req_ids.extend(unread.difference(executor.canceled_req_ids))
    if unread and executor.dist.rank == 0:
        executor.executor_request_queue.enqueue_shutdown_request()


@PATCH.on(lifetime.CLOSED)
def fail_waiting(front: Front) -> None:
    state = front.ext
    reason = "it has been shut down" if lifetime.is_closing(front) else "its workers' log has the cause"
    state.death = state.death or f"{_STOPPED}: {reason}"
    lifetime.fail_waiting(front, state.death)


@PATCH.on(lifetime.IS_DOWN)
def is_dead(front: Front) -> bool:
    return front.ext.death is not None


@PATCH.on(submit.SUBMITTED)
def fail_latecomer(llm: Llm, prompt: object, result: Result) -> None:
    """The engine may have died since `LLM` asked."""
    if (front := cast("Front | None", llm._executor)) is not None and is_dead(front):
        fail_waiting(front)


@PATCH.verified_on(NARROW, needs=())
def case(trial: Trial) -> str:
    trial.serve([Ask(trial.prompt(0))])
    if trial.count("dead_loops"):
        raise Failed("a loop that serves requests has been taken for dead")
    raise Skipped("a sound loop is not taken for dead, but none is killed here")
