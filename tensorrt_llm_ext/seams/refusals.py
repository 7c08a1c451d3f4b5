"""Ends a request alone, and tells a bad request from a fault of ours."""

from __future__ import annotations

import dis
from typing import TYPE_CHECKING

from ..telemetry import logger
from . import names
from .source import Site

if TYPE_CHECKING:
    from .api import Submission, Worker
    from .state import EngineState

NEEDS = (
    Site(
        "executor.rpc_worker_mixin:RpcWorkerMixin.fetch_responses",
        (),
        ("_response_queue",),
        "orchestrator_type",
    ),
)

#: Starts the message of a request that a fault of ours has ended.
OUR_FAULT = "Internal error in tensorrt_llm_ext"


class refusing:
    """Turns any exception into a `RequestError`, since any other in a worker would shut the engine down.

    A class, since every request passes through several.
    """

    def __init__(self, state: EngineState) -> None:
        self._counts = state.counts

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            refused = _is_refusal(error)
            self._counts["refusals" if refused else "internal_errors"] += 1
            raise names.RequestError(str(error) if refused else our_fault(error)) from error


def our_fault(error: Exception) -> str:
    """Logs it, and returns what to tell the client."""
    logger.error("%s. Please report it.", OUR_FAULT, exc_info=error)
    return f"{OUR_FAULT}, whose log has the traceback: {type(error).__name__}: {error}"


def _is_refusal(error: Exception) -> bool:
    """A check refuses with a `raise` statement. The same types, raised by the interpreter, are accidents."""
    if isinstance(error, ImportError):  # an extra that the request needs
        return True
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    meant = last is not None and dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return meant and isinstance(error, (ValueError, TypeError))


def forget_refused(worker: Worker, request: Submission, message: str) -> None:
    """The worker would keep a refused request's result, and under the rpc orchestrator never answer it."""
    if (responses := getattr(worker, "_response_queue", None)) is not None:
        responses.put([names.ErrorResponse(request.id, message, request.id)])
    elif worker.result_queue is not None or worker.postproc_queues is not None:
        return  # sending the error drops it
    worker._results.pop(request.id, None)
