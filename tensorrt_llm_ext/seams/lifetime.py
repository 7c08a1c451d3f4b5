"""Where an engine ends: its loop, the worker that sends its responses, and the proxy that receives them."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from . import names
from .hooks import Hook, shape, tell, wraps
from .source import EXECUTOR, PYEXECUTOR, Site, SourceTree

if TYPE_CHECKING:
    from concurrent.futures import Future

    from .engine import Executor
    from .state import EngineState

    class Queue(Protocol):
        def put(self, item: object) -> None: ...

    class Waiting(Protocol):
        """`GenerationResult`."""

        queue: Queue

    class Front(Protocol):
        """What an `LLM` submits to: a proxy, or a worker in its own process."""

        ext: EngineState
        doing_shutdown: bool
        _results: dict[int, Waiting]

    class Sender(Front, Protocol):
        """`BaseWorker`."""

        engine: object
        result_queue: Queue | None
        postproc_queues: list[Queue] | None

    class Helper(Protocol):
        """`AwaitResponseHelper`."""

        worker: Sender

    class Intracomm(Protocol):
        rank: int
        size: int

        def Iprobe(self, *, tag: int) -> bool: ...
        def Recv(self, buffer: bytearray, *, tag: int) -> None: ...
        def Send(self, buffer: bytes, dest: int, tag: int) -> None: ...


_PROXY = "executor.proxy:GenerationExecutorProxy"
_RPC_MIXIN = "executor.rpc_proxy_mixin:RpcExecutorMixin"
#: The client id of the response that tells an rpc proxy of the end.
_NOBODY = -1
_DETECTS_HANGS = (
    Site(f"{EXECUTOR}.shutdown", mentions=("hang_detector",)),
    Site(f"{PYEXECUTOR}.hang_detector:HangDetector.detected", mentions=("_detected",)),
)

#: In the loop's thread: this has ended it.
LOOP_FAILED: Hook[Callable[[Executor, BaseException], None]] = Hook(
    needs=(
        Site(f"{EXECUTOR}._event_loop_wrapper", mentions=("_executor_loop_cleanup",)),
        Site(f"{EXECUTOR}.shutdown", mentions=("shutdown_event", "worker_thread")),
    )
)
#: In the worker, at least ten times a second: stands for its sending of these responses, which may be none.
SENDING: Hook[Callable[[Sender, list[object], Callable[[list[object]], None]], None]] = Hook()
#: In the caller's process: no more responses will come.
CLOSED: Hook[Callable[[Front], None]] = Hook()
#: Whether it takes no more requests, which is also what the server's health route asks.
IS_DOWN: Hook[Callable[[Front], bool]] = Hook()


def ends_ranks_itself(tree: SourceTree) -> bool:
    return tree.has(Site(f"{EXECUTOR}._event_loop_wrapper", mentions=("hard_kill_on_rank_crash",)))


def ended(executor: Any) -> threading.Event:
    return executor.shutdown_event


@shape(*_DETECTS_HANGS)
def has_hung(executor: Any) -> bool:
    return executor.is_shutdown and executor.hang_detector.detected()


@has_hung.otherwise()
def _cannot_tell(executor: Any) -> bool:
    return False


@shape(*_DETECTS_HANGS)
def abandon_loop(executor: Any) -> None:
    """Lets `shutdown` return without the loop's thread, which may wait for a dead rank for ever."""
    executor.hang_detector._detected = True
    executor.shutdown_event.set()


@abandon_loop.otherwise()
def _join_another_thread(executor: Any) -> None:
    (finished := threading.Thread()).start()
    executor.worker_thread = finished
    executor.shutdown_event.set()


def is_closing(front: Front) -> bool:
    by_rpc: threading.Event | None = getattr(front, "_shutdown_event", None)
    return front.doing_shutdown or (by_rpc is not None and by_rpc.is_set())


def close_responses(worker: Sender, queues: list[Queue], cause: str) -> None:
    """Tells the proxy that no more will come."""
    is_rpc = hasattr(worker, "_response_queue")
    while queues:  # a postprocess worker is gone after this, and telling it again at shutdown would block
        queues.pop().put([names.ErrorResponse(_NOBODY, cause, _NOBODY)] if is_rpc else None)


def fail_waiting(front: Front, message: str) -> None:
    """Every result that is still waiting raises."""
    while True:
        try:
            client_id, result = front._results.popitem()
        except KeyError:  # several threads may be at it
            return
        try:
            result.queue.put(names.ErrorResponse(client_id, message, client_id))
        except names.EventLoopShutdownError:  # it has been queued, but nothing waits for it
            continue


@wraps(Site(f"{EXECUTOR}._executor_loop_cleanup", mentions=("shutdown_event",)), LOOP_FAILED)
def _clean_up(clean_up: Callable[[], None], executor: Executor) -> None:
    if (error := sys.exc_info()[1]) is not None:  # it is called in a `finally`
        tell(LOOP_FAILED, executor, error)
    clean_up()


@wraps(Site("executor.base_worker:AwaitResponseHelper.responses_handler", ("responses",)), SENDING)
def _send(send: Callable[[list[object]], None], helper: Helper, responses: list[object]) -> None:
    (handler,) = SENDING.handlers
    handler(helper.worker, responses, send)


@wraps(Site(f"{_RPC_MIXIN}.handle_responses", ("responses",), ("_results",), "RpcExecutorMixin"), CLOSED)
def _receive_by_rpc(receive: Callable[[list[Any]], object], proxy: Front, responses: list[Any]) -> None:
    for notice in [each for each in responses if getattr(each, "client_id", None) == _NOBODY]:
        proxy.ext.death = notice.error_msg
        responses.remove(notice)
    receive(responses)
    if proxy.ext.death:
        tell(CLOSED, proxy)


@wraps(Site(f"{_PROXY}.dispatch_result_task", mentions=("_results",)), CLOSED, plain=True)
def _dispatch(dispatch: Callable[[], bool], proxy: Front) -> bool:
    if not (goes_on := dispatch()):
        tell(CLOSED, proxy)
    return goes_on


@wraps(Site("executor.rpc_proxy:GenerationExecutorRpcProxy.shutdown", only_with="orchestrator_type"), CLOSED)
@wraps(Site(f"{_PROXY}.shutdown", mentions=("mpi_futures",)), CLOSED)
@wraps(Site("executor.worker:GenerationExecutorWorker.shutdown", mentions=("doing_shutdown",)), CLOSED)
def _shut_down(shut_down: Callable[[], None], front: Front) -> None:
    try:
        shut_down()
    finally:
        # `__del__` also calls it: after a failed start, and at exit, when this module has been emptied.
        if getattr(front, "_results", None):
            tell(CLOSED, front)


@wraps(Site(f"{_PROXY}.pre_shutdown", mentions=("mpi_futures", "put_noblock")), CLOSED)
def _tell_ranks(tell_ranks: Callable[[], None], proxy: Any) -> None:
    """Upstream tells the first rank to end only if no other has ended already."""
    futures: list[Future[object]] = proxy.mpi_futures if proxy.workers_started else []
    is_first_call, some_have_ended = not proxy.doing_shutdown, any(future.done() for future in futures)
    tell_ranks()
    if is_first_call and some_have_ended and not all(future.done() for future in futures):
        proxy.request_queue.put_noblock(None, retry=4)


@wraps(Site("executor.executor:GenerationExecutor.is_shutdown", mentions=("doing_shutdown",)), IS_DOWN)
def _is_down(is_down: Callable[[], bool], front: Front) -> bool:
    return is_down() or any(handler(front) for handler in IS_DOWN.handlers)
